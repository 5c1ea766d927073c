"""Finds the table in a CSV, Parquet or Excel file, or in a data frame."""

import contextlib
import csv
import dataclasses
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tropism.data.log_columns import matching
from tropism.utils.errors import TropismError, suggest
from tropism.utils.limits import LOG_BYTES, require_at_most
from tropism.utils.optional import require_extra

_HEADER_ROWS, _DELIMITERS = 100, ",;\t|"
_EXCEL = (".xlsx", ".xlsm", ".xls", ".ods")


@dataclasses.dataclass
class Table:
    """The rows below a header. The frame's index is their numbers, and an empty cell is NA."""

    source: str
    header: list[str]
    cells: pd.DataFrame
    delimiter: str | None = None

    def column(self, name: str) -> pd.Series:
        places = matching(name, self.header)
        if not places:
            raise TropismError(
                f"{self.source} has no column {name!r}. {suggest(name, self.header)}"
            )
        if len(places) > 1:
            both = " and ".join(f"{self.header[i]!r} (column {i + 1})" for i in places[:2])
            raise TropismError(f"In {self.source}, {name!r} may be {both}. Rename one of them.")
        return self.at(places[0])

    def at(self, place: int) -> pd.Series:
        return self.cells.iloc[:, place].rename(self.header[place])

    def locate(self, row: Any, column: Any) -> str:
        return f"In {self.source}, row {row}, column {column!r}"

    def refuse(self, column: pd.Series, bad: Any, problem: str) -> None:
        """Raise for the first bad cell, if there is one."""
        for row, cell in column[bad].head(1).items():
            shown = "the empty cell" if pd.isna(cell) is True else repr(str(cell)[:60])
            raise TropismError(f"{self.locate(row, column.name)}: {shown} {problem}")


def open_table(source: Any, names: Sequence[str], sheet: str | None, encoding: str) -> Table:
    """Return the table whose header has the most of these names."""
    if isinstance(source, pd.DataFrame):
        return _from_frame("the data frame", source, names, 0)
    if not isinstance(source, str | os.PathLike):
        raise TropismError(f"A log must be a file's path or a DataFrame, got {type(source)}.")
    path = Path(source).expanduser()
    try:
        require_at_most(f"Bytes in {path}", path.stat().st_size, LOG_BYTES, "Split it.")
        if path.suffix.lower() in (".parquet", ".pq"):
            require_extra("logs", "Reading Parquet", "pyarrow")
            return _from_frame(str(path), pd.read_parquet(path), names, 1)
        if path.suffix.lower() in _EXCEL:
            return _from_workbook(path, names, sheet)
        return _from_text(str(path), path.read_text(encoding, errors="replace"), names)
    except TropismError:
        raise
    except Exception as error:  # Each of pandas' engines has errors of its own.
        raise TropismError(f"Cannot read {path}: {error}") from error


def _from_frame(source: str, frame: pd.DataFrame, names: Sequence[str], first: int) -> Table:
    if isinstance(frame.index, pd.DatetimeIndex) or any(frame.index.names):
        frame = frame.reset_index(drop=all(x in frame.columns for x in frame.index.names))
    return _tidy(source, frame.columns, frame, first, names)


def _score(row: Iterable[Any], names: Sequence[str]) -> int:
    cells = [x for x in row if not pd.isna(x)]
    return sum(bool(matching(name, cells)) for name in names[:20])


def _from_text(source: str, text: str, names: Sequence[str]) -> Table:
    lines, best = text.split("\n"), (0, 0, ",")
    for number, line in enumerate(lines[:_HEADER_ROWS]):
        for delimiter in _DELIMITERS:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                best = max(best, (_score(cells, names), -number, delimiter))
    score, start, delimiter = best[0], -best[1], best[2]
    undecoded = any(x in "".join(lines[: start + 1 if score else _HEADER_ROWS]) for x in "\ufffd\0")
    if not score or (undecoded and score < len(names[:20])):
        hint = ' Give its encoding, such as encoding="cp1252" or "utf-16".' if undecoded else ""
        raise TropismError(
            f"None of the first {_HEADER_ROWS} rows of {source} is a header with the columns "
            f"{', '.join(names)}. It begins with {text[:80]!r}.{hint}"
        )
    width = 1 + max(line.count(delimiter) for line in lines[start:])
    frame = pd.read_csv(
        io.StringIO("\n".join(lines[start:])),
        sep=delimiter,
        names=range(width),
        dtype=object,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    header = frame.iloc[0].tolist()
    table = _tidy(source, header, frame.iloc[1:], start + 2, names)
    last = max(i for i, name in enumerate(table.header) if name)
    for place in range(last + 1, width):
        advice = "lies beyond the header. Perhaps a number in this row has a decimal comma."
        table.refuse(column := table.at(place).rename(place + 1), column.notna(), advice)
    return dataclasses.replace(table, delimiter=delimiter)


def _from_workbook(path: Path, names: Sequence[str], sheet: str | None) -> Table:
    require_extra("logs", "Reading a workbook", "openpyxl")
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False)
    if sheet is not None and sheet not in sheets:
        raise TropismError(f"{path} has no sheet {sheet!r}. {suggest(sheet, sheets)}")
    found = [
        (_score(row, names), -number, name)
        for name in ([sheet] if sheet else sheets)
        for number, row in enumerate(sheets[name].head(_HEADER_ROWS).to_numpy())
    ]
    score, start, chosen = max(found, default=(0, 0, ""))
    if not score:
        raise TropismError(f"No sheet of {path} has a header with the columns {', '.join(names)}.")
    if len(rivals := dict.fromkeys(name for x, _, name in found if x == score)) > 1:
        raise TropismError(f"{path} has such columns in {list(rivals)}. Choose one with sheet=.")
    frame = sheets[chosen].iloc[-start:]
    return _tidy(f"{path}, sheet {chosen!r}", frame.iloc[0], frame.iloc[1:], 2 - start, names)


def _tidy(
    source: str, header: Iterable[Any], frame: pd.DataFrame, first: int, names: Sequence[str]
) -> Table:
    """Drop empty rows, repeated headers and a row of units. Rows are numbered from `first`."""
    labels = ["" if pd.isna(x) else str(x).strip() for x in header]
    frame = frame.set_axis(range(len(labels)), axis=1).set_axis(range(first, first + len(frame)))
    for place in frame.columns:
        if pd.api.types.is_string_dtype(frame[place].dtype) or frame[place].dtype == "category":
            frame[place] = frame[place].astype(object).map(_stripped).astype(object)
    named = sorted({i for name in names for i in matching(name, labels)})
    frame = frame.dropna(how="all")
    if named:
        repeats = frame[named].astype(object).eq([labels[i] for i in named]).all(axis=1)
        frame = frame[~repeats]
        units = frame[named].head(1).astype(str).to_numpy().ravel()
        if len(set(map(str, units))) > 1 and not any(map(_is_value, units)):  # Unlike Bad, Bad.
            frame = frame.iloc[1:]
    if frame.empty:
        raise TropismError(f"{source} has no rows below its header.")
    return Table(source, labels, frame)


def _stripped(cell: Any) -> Any:
    return (cell.strip() or None) if isinstance(cell, str) else cell


def _is_value(cell: Any) -> bool:
    """Return whether a cell may be a number or a flag, unlike a unit such as m3/h or 1/s."""
    text = str(cell).casefold()
    return text in ("true", "false", "yes", "no", "on", "off") or (
        text.lstrip("+-\u2212.,")[:1].isdigit() and not text.startswith("1/")
    )
