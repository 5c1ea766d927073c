"""`read_log`: the episodes in a table with one row for each step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tropism.data.log_columns import Row, matching
from tropism.utils.errors import TropismError, warn
from tropism.utils.optional import require_extra

Columns = str | Sequence[str] | Mapping[str, str | Sequence[str]]


def read_log(
    source: Any,
    *,
    observations: Columns,
    actions: Columns,
    reward: str | None = None,
    episode: str | None = None,
    time: str | bool | None = None,
    terminated: str | bool | None = None,
    info: Columns = (),
    missing: Sequence[str] = (),
    decimal: str | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
) -> list[dict[str, Any]]:
    """Read a log as episodes for `imitate`, `Agent.experience` and `estimate`.

    A row holds an observation, the action taken on it, and the reward that followed. An episode's
    last row may leave the action empty, and then holds only its final observation.

    Args:
        source: A CSV, Parquet or Excel file, or a DataFrame.
        observations: The names of columns. They fill the fields of the same names, or a space
            without names in their order. A dict gives each field's column or list of columns.
        actions: The same, for the action.
        reward: The column of rewards. Only `imitate` can do without one.
        episode: The column that labels episodes. Without it, the log is one episode.
        time: The column that orders the rows, and shows gaps. By default it is one that holds
            dates, or is named like time or step. With False, the rows are taken as they stand.
        terminated: Whether episodes end for good, or are only cut off; or a column with that flag.
            By default they do if there is an `episode` column. The last row of one that is cut off
            gives only its final observation.
        info: Further columns, such as the costs that `limits` names.
        missing: The observed columns in which a cell that is no number is a missing reading.
        decimal: `"."` or `","`. It is needed only if the numbers leave it open.
        day_first: Whether dates have the day before the month, if they leave that open.
        sheet: The sheet of a workbook, if several have these columns.
        encoding: That of a CSV file.
    """
    require_extra("logs", "Reading a log", "pandas")
    import pandas as pd

    from tropism.storage.logs import order
    from tropism.storage.logs.table import open_table
    from tropism.storage.logs.values import NumberReader

    if decimal not in (None, ".", ","):
        raise TropismError(f'decimal must be "." or ",", got {decimal!r}.')
    given = {"observations": observations, "actions": actions, "info": info, "missing": missing}
    fields = {kind: _read_fields(kind, x) for kind, x in given.items()}
    seen, taken, noted, optional = ([*_columns(fields[kind])] for kind in given)
    if not (seen and taken):
        raise TropismError("observations and actions each need at least one column.")
    outcomes = [*noted, *(x for x in (reward, terminated) if isinstance(x, str))]
    numeric = list(dict.fromkeys([*seen, *taken, *outcomes]))
    names = [*numeric, *(x for x in (episode, time) if isinstance(x, str))]
    table = open_table(source, names, sheet, encoding)
    cells = {name: table.column(name) for name in names}
    numbers = NumberReader(table, [cells[name] for name in numeric], decimal)
    values = pd.DataFrame({name: numbers.lenient(cells[name]) for name in numeric})

    labels = pd.Series(0, values.index)
    if episode is not None:
        labels = order.read_labels(table, cells[episode])
    clock = cells[time] if isinstance(time, str) else None
    if clock is None and time is not False:
        clock = order.find_clock(table, labels, episode and cells[episode].name)
    if clock is not None:
        pieces = order.divide_by_time(
            table, labels, clock, values, numbers, day_first, guessed=time is None
        )
    else:
        used = {x.name for x in cells.values()}
        others = [table.at(i) for i, x in enumerate(table.header) if x not in used and time is None]
        pieces = order.divide_by_place(table, labels, cells.get(episode or ""), others)

    final = values.index.isin([x.rows[-1] for x in pieces if x.is_last])
    final &= np.all([cells[name].isna() for name in taken], 0)
    for name in numeric:
        bad, advice = values[name].isna(), "Correct it, or delete the row."
        if name in seen:
            if matching(name, optional) and not bad.all():  # But not a number in an unknown form.
                bad &= cells[name].astype(str).str.match(r"[+-]?[.,]?\d").eq(True)
            elif not bad.all():
                advice += f" If it is a missing reading, give missing=[{name!r}]."
        elif name == terminated:
            bad = (bad & cells[name].notna()) | ~values[name].fillna(0).isin([0, 1])
        table.refuse(cells[name], bad & (name in seen or ~final), f"is no valid number. {advice}")
    if gaps := [x.rows[0] for x in pieces if x.first_step]:
        assert clock is not None
        warn(
            f"{table.locate(gaps[0], clock.name)}: time has passed without rows, at this and "
            f"{len(gaps) - 1} other places. The episode is split there, so that no step spans a "
            "gap. If steps do differ in length, sort the rows and give time=False.",
            stacklevel=2,
        )
    if isinstance(terminated, str) and not (flags := values[terminated] == 1).all():
        rows = [row for piece in pieces for row in piece.rows]
        again = (
            flags[rows]
            & flags[rows].groupby(labels).shift(fill_value=False)
            & ~final[values.index.get_indexer(rows)]
        )
        for row in again.index[again][:1]:
            place = table.locate(row, cells[terminated].name)
            warn(
                f"{place}: the flag is still on, so this row is an episode of one step.",
                stacklevel=2,
            )
    ends = episode is not None if terminated is None else terminated
    builder = _Builder(values, final, fields, reward, ends, labelled=episode is not None)
    if not (episodes := [x for piece in pieces for x in builder.episodes(*piece)]):
        raise TropismError(f"{table.source} holds no whole step, with the observation after it.")
    return episodes


def _read_fields(kind: str, given: Any) -> dict[str, Any]:
    """Return each field's column or list of columns."""
    given = [given] if isinstance(given, str) else given
    try:
        fields = dict(given) if isinstance(given, Mapping) else {name: name for name in given}
        if all(isinstance(x, str) for x in _columns(fields)) and not isinstance(given, set):
            return fields
    except TypeError:
        pass
    raise TropismError(f"{kind} must be a list of the names of columns, or a dict, got {given!r}.")


def _columns(fields: Mapping[str, Any]) -> list[str]:
    return [name for x in fields.values() for name in ([x] if isinstance(x, str) else x)]


class _Builder:
    """Makes episodes from the numbers of rows. `final` flags those with only an observation."""

    def __init__(
        self,
        values: Any,
        final: Any,
        fields: dict[str, dict[str, Any]],
        reward: str | None,
        ends: str | bool,
        *,
        labelled: bool,
    ) -> None:
        self._rows, self._final = values.to_dict("index"), set(values.index[final])
        self._fields, self._reward, self._ends, self._labelled = fields, reward, ends, labelled

    def _row(self, kind: str, number: int) -> Row:
        cells = self._rows[number]
        row = Row(
            (name, cells[x] if isinstance(x, str) else [cells[column] for column in x])
            for name, x in self._fields[kind].items()
        )
        row.number = number
        return row

    def episodes(self, rows: list[int], first_step: int, is_last: bool) -> list[dict[str, Any]]:
        """Return the episodes in consecutive rows. A flag that ends one starts the next."""
        episodes, start, flag = [], 0, self._ends
        for end, number in enumerate(rows, 1):
            last = end == len(rows)
            ended = (
                self._rows[number][flag] == 1
                if isinstance(flag, str)
                else flag and last and is_last
            )
            if last or (ended and rows[end] not in self._final):
                if isinstance(flag, str) and number in self._final and end - start > 1:
                    ended |= self._rows[rows[end - 2]][flag] == 1
                own = rows[start:end] + [number] * (ended and number not in self._final)
                if len(own) > 1:
                    episodes.append(self._episode(own, bool(ended), 0 if start else first_step))
                start = end
        return episodes

    def _episode(self, rows: list[int], terminated: bool, first_step: int) -> dict[str, Any]:
        episode: dict[str, Any] = {
            "observations": [self._row("observations", x) for x in rows],
            "actions": [self._row("actions", x) for x in rows[:-1]],
            "terminated": terminated,
        }
        if self._reward is not None:
            episode["rewards"] = [self._rows[x][self._reward] for x in rows[:-1]]
        if self._fields["info"]:
            episode["infos"] = [{}, *(dict(self._row("info", x)) for x in rows[:-1])]
        if first_step and (self._labelled or isinstance(self._ends, str)):
            episode["first_step"] = first_step
        return episode
