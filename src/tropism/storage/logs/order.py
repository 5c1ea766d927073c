"""Puts a log's rows in order, and divides them into episodes."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tropism.data.log_columns import matching, without_unit
from tropism.storage.logs.table import Table
from tropism.storage.logs.values import DAY, NumberReader, read_times
from tropism.utils.errors import TropismError

_CLOCKS = r"(date_?time|time_?stamp|time|date|time_?step|step)(_(s|ms|sec|min|h|utc))?"
_LOWER_CASE_CLOCK = r"t([ _]?[(\[]?(s|ms|min|h)[)\]]?)?"
"""A capital T is a temperature."""
_DATE_OR_TIME = r"\d{1,4}([-./])\w{1,3}\1\d{1,4}\b.*|\d+:\d\d.*"
_REGULAR_SHARE = 0.7
"""Nearly all of a clock's intervals are alike. A guessed one needs this share of them to be."""
_GAP = 1.5
"""An interval above this many times the median one is a gap."""


class Piece(NamedTuple):
    """The numbers of consecutive rows of one episode."""

    rows: list[int]
    first_step: int
    """How many steps of the episode came before a gap that precedes these rows."""
    is_last: bool


def read_labels(table: Table, column: pd.Series) -> pd.Series:
    """Return each row's episode as a rank, with the numbers in labels ordered by their values."""
    table.refuse(column, column.isna(), "must name the row's episode.")
    text = column.astype(str).astype(object).str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
    first = text.groupby(text.str.casefold()).transform("first")
    table.refuse(column, text != first, "differs from an earlier episode only in letter case.")
    ranked = sorted(text.unique(), key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(30), x))
    return text.map({label: rank for rank, label in enumerate(ranked)})


def _is_named_clock(name: str) -> bool:
    return bool(re.fullmatch(_CLOCKS, without_unit(name)) or re.fullmatch(_LOWER_CASE_CLOCK, name))


def find_clock(table: Table, labels: pd.Series, episode: Any) -> pd.Series | None:
    """Return the column that is named like a time or holds times, and varies in an episode."""
    named = {}
    for place, name in enumerate(table.header):
        column = table.at(place)
        holds_times = column.dtype.kind == "m" or re.fullmatch(_DATE_OR_TIME, str(column.iloc[0]))
        if name != episode and (holds_times or _is_named_clock(name)):
            named[without_unit(name)] = column
    if "date" in named and "time" in named and ":" in str(named["time"].iloc[0]):
        date, time = named.pop("date"), named["time"]
        table.refuse(date, date.isna(), "must hold the row's date.")
        named["time"] = date.astype(str).str.removesuffix(" 00:00:00") + " " + time.astype(str)
        named["time"] = named["time"].astype(object).rename(time.name)
    counts = {name: x.groupby(labels).nunique().sum() for name, x in named.items()}
    varying = [name for name, count in counts.items() if count > len(labels) / 2]
    ranks = {name: (_is_named_clock(named[name].name), counts[name]) for name in varying}
    return named[max(varying, key=ranks.__getitem__)] if varying else None


def _is_regular(times: pd.Series, labels: pd.Series, tolerance: float) -> bool:
    intervals = times.sort_values().groupby(labels).diff().dropna()
    alike = (intervals - intervals.median()).abs() <= tolerance * intervals.median()
    return bool(intervals.median() > 0 and alike.sum() >= _REGULAR_SHARE * len(intervals))


def _refuse_disorder(table: Table, column: pd.Series, times: pd.Series, labels: pd.Series) -> None:
    problem = (
        "is less than in the row above. If this column orders the rows, name it as time=. "
        "Or else name the one that does, or keep the rows as they stand with time=False."
    )
    table.refuse(column, times.groupby(labels).diff() < 0, problem)


def divide_by_place(table: Table, labels: pd.Series, episode: Any, others: Any) -> list[Piece]:
    """Take the rows in the table's order, unless that order is in doubt."""
    advice = "Name the column that orders the rows as time=."
    if episode is not None:
        resumes = labels.duplicated() & labels.ne(labels.shift())
        table.refuse(episode, resumes, f"comes again after other episodes. {advice}")
    for column in others:
        counts = pd.to_numeric(column, errors="coerce").astype(float)
        counts_down = re.search("left|remain|to_go", without_unit(column.name))
        if counts.notna().all() and _is_regular(counts, labels, 0.01) and not counts_down:
            _refuse_disorder(table, column, counts, labels)
        totals = column.tail(2).astype(str).str.fullmatch("totals?|sum|average|mean", case=False)
        table.refuse(
            column, totals.index[totals.eq(True)], "marks a row that is no step. Delete it."
        )
    return [Piece(x.index.tolist(), 0, True) for _, x in labels.groupby(labels, sort=False)]


def divide_by_time(
    table: Table,
    labels: pd.Series,
    clock: pd.Series,
    values: pd.DataFrame,
    numbers: NumberReader,
    day_first: bool | None,
    *,
    guessed: bool,
) -> list[Piece]:
    """Sort each episode by time, drop the rows that repeat another, and split it at gaps.

    A clock that is only `guessed` may not reorder the rows if it is irregular, or is a reading.
    """
    readings, of_day = read_times(table, clock, numbers, day_first)
    results, doubts = [], []
    for times in readings:
        times = _past_midnight(table, clock, times, labels) if of_day else times
        keys = pd.DataFrame({"episode": labels, "time": times})
        keys = keys[~pd.concat([keys, values], axis=1, ignore_index=True).duplicated()]
        advice = (
            "is also the time of another row of this episode, with other values. Name the column "
            "of episodes, remove one row, or if the clocks changed add the times' UTC offsets."
        )
        table.refuse(clock, keys.index[keys.duplicated()], advice)
        results.append(_pieces(keys, dated=not of_day))
        is_reading = any(matching(name, [clock.name]) for name in values)
        doubts.append(is_reading or not _is_regular(keys["time"], keys["episode"], _GAP - 1))
    if guessed and all(doubts):
        _refuse_disorder(table, clock, times, labels)
    if results[0] != results[-1]:
        differs = (readings[0] != readings[-1]).idxmax()
        raise TropismError(
            f"{table.locate(differs, clock.name)}: {clock[differs]!r} may have the day or the "
            "month first, which changes the episodes. Give day_first=True or False."
        )
    return results[0]


def _past_midnight(table: Table, clock: pd.Series, times: pd.Series, labels: pd.Series) -> Any:
    """Add a day to times of day after each midnight, if the rows are in order."""
    intervals = times.groupby(labels).diff().fillna(0)
    if (intervals % DAY < DAY / 2).all():
        return times + DAY * (intervals < 0).groupby(labels).cumsum()
    wraps = times.sort_values().groupby(labels).diff() > DAY / 2
    table.refuse(clock, wraps.index[wraps], "may be before or after midnight. Add the dates.")
    return times


def _pieces(keys: pd.DataFrame, *, dated: bool) -> list[Piece]:
    start = keys.groupby("episode")["time"].transform("min") if dated else 0
    keys = keys.assign(start=start).sort_values(["start", "episode", "time"])
    usual, pieces = keys.groupby("episode")["time"].diff().median(), []
    for _, episode in keys.groupby("episode", sort=False):
        times = episode["time"].to_numpy()
        cuts = [0, *(np.flatnonzero(np.diff(times) > _GAP * usual) + 1), len(times)]
        for first, end in itertools.pairwise(cuts):
            before = round((times[first] - times[0]) / usual) if first else 0
            pieces.append(Piece(episode.index[first:end].tolist(), before, bool(end == len(times))))
    return pieces
