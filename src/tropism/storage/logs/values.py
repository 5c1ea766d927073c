"""Reads a log's numbers and times, however a spreadsheet or a historian wrote them."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from tropism.storage.logs.table import Table

_FLAGS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_SPACES = "[ '\u2019\u00a0\u202f\u2009]"
_CLOCK = r"(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([AaPp][Mm])?"
DAY = 86_400.0


def _pattern(decimal: str) -> str:
    group = re.escape("," if decimal == "." else ".")
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d{{0,2}}(?:{_SPACES}\d{{3}})+)"
    return rf"[+-]?{whole}(?:{re.escape(decimal)}\d*)?(?:e[+-]?\d+)?"


def _as_text(column: pd.Series) -> pd.Series:
    """Return the cells that are text, in a plain form."""
    text = column[column.map(type).eq(str)].astype(object) if column.dtype == object else column[:0]
    return text.astype(object).str.casefold().str.replace("\u2212", "-").replace(_FLAGS)


class NumberReader:
    """Reads numbers with the decimal mark that their column shows, or else the whole table."""

    def __init__(self, table: Table, columns: Collection[pd.Series], decimal: str | None) -> None:
        self._table, self._given = table, decimal
        self._marks = {mark for column in columns for mark in self._evidence(_as_text(column))}

    @staticmethod
    def _evidence(text: pd.Series) -> dict[str, pd.Series]:
        """Return, for each decimal mark, the cells that only it explains, if there are any."""
        text = text[text.str.contains("[.,]").astype(bool)]
        dot, comma = (text.str.fullmatch(_pattern(x)).astype(bool) for x in ".,")
        cells = {".": text[dot & ~comma], ",": text[comma & ~dot]}
        return {mark: x for mark, x in cells.items() if len(x)}

    def _decimal(self, column: pd.Series, text: pd.Series) -> str:
        own = self._evidence(text)
        if len(own) > 1:
            rare = min(own.values(), key=len).index
            advice = "has another decimal mark than the rest of its column. Correct it."
            self._table.refuse(column, rare, advice)
        if len(marks := own or self._marks) == 1:
            return next(iter(marks))
        unclear = text[text.str.fullmatch(r"[+-]?\d{1,3}[.,]\d{3}").astype(bool)]
        if self._table.delimiter in (",", None):
            unclear = unclear[unclear.str.contains(",").astype(bool)]
        advice = 'may have a decimal mark or a thousands separator. Give decimal="," or ".".'
        self._table.refuse(column, unclear.index, advice)
        return "."

    def lenient(self, column: pd.Series) -> pd.Series:
        """Return a column as floats, with NaN for each cell that is no finite number."""
        if column.dtype.kind in "mM":
            return pd.Series(np.nan, column.index, name=column.name)
        text = _as_text(column)
        others = column.drop(text.index)
        if others.dtype == object:
            advice = "is several values. Give each a column of its own."
            self._table.refuse(others, others.map(np.ndim).astype(bool), advice)
        numbers = pd.to_numeric(others, errors="coerce").astype(float)
        if len(text):
            decimal = self._given or self._decimal(column, text)
            text = text[text.str.fullmatch(_pattern(decimal)) & text.str.match(r"[+-]?[.,]?\d")]
            text = text.str.replace(f"{_SPACES}|[{',' if decimal == '.' else '.'}]", "", regex=True)
            numbers = pd.concat([numbers, text.str.replace(",", ".").map(float).astype(float)])
        return numbers.where(np.isfinite(numbers)).reindex(column.index).rename(column.name)


def read_times(
    table: Table, column: pd.Series, numbers: NumberReader, day_first: bool | None
) -> tuple[list[pd.Series], bool]:
    """Return the possible readings of a column as seconds, and whether it has times of day."""
    table.refuse(column, column.isna(), "must hold the row's time.")
    if column.dtype.kind == "m":
        return [column.dt.total_seconds()], False
    text = column.astype(str).astype(object)
    if column.dtype.kind != "M" and (plain := numbers.lenient(column)).notna().mean() > 0.5:
        table.refuse(column, plain.isna(), "is no number, unlike the other times.")
        return [plain], False
    advice = "has lost its hours, as a spreadsheet saves a time with fractions. Save it in full."
    table.refuse(column, text.str.fullmatch(r"\d+:\d\d[.,]\d+").astype(bool), advice)
    if text.str.fullmatch(_CLOCK).all():
        parts = text.str.replace(",", ".").str.extract(_CLOCK)
        hours, minutes, seconds = (parts[i].astype(float).fillna(0) for i in range(3))
        half = parts[3].fillna("").str.upper()
        hours = hours.where(half == "", hours % 12 + 12 * (half == "PM"))
        return [3600 * hours + 60 * minutes + seconds], True
    readings = [_seconds(text, "ISO8601")]
    if readings[0].isna().all():
        dotted = bool(re.match(r"\d+\.\d+\.", text.iloc[0]))
        orders = [day_first] if day_first is not None else [True] if dotted else [False, True]
        text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
        readings = [_in_order(text, x) for x in orders]
    best = min(readings, key=lambda x: x.isna().sum())
    table.refuse(column, best.isna(), "is no time like the others. Write it as 2024-12-31 23:59.")
    return [x for x in readings if x.notna().all()], False


def _in_order(text: pd.Series, day_first: bool) -> pd.Series:
    """Read dates with the day before or after the month, in up to a few forms."""
    seconds = pd.Series(np.nan, text.index)
    for _ in range(4):  # Spreadsheets leave out midnight, and fractions of a second that are 0.
        for first in text[seconds.isna()].head(1):
            with warnings.catch_warnings(action="ignore"):
                form = guess_datetime_format(first, dayfirst=day_first) or _short_form(
                    first, day_first
                )
            swapped = (
                "%m" in form and "%d" in form and (form.index("%d") < form.index("%m")) != day_first
            )
            if not swapped or form.startswith("%Y"):
                form = re.sub(r"^(%Y.)%d(.)%m", r"\1%m\2%d", form)
                seconds = seconds.fillna(_seconds(text, form))
    return seconds


def _short_form(text: str, day_first: bool) -> str:
    """Return the format of a date with a two-digit year or AM and PM, which pandas cannot guess."""
    pattern = r"\d+([./-])(\d+|[a-z]{3})\1(\d+)( \d+:\d+)?(:\d+)?( ?[AP]M)?"
    if (match := re.fullmatch(pattern, text, re.IGNORECASE)) is None:
        return "ISO8601"
    mark, middle, year, clock, seconds, half = match.groups("")
    start = ["%d", "%b"] if middle.isalpha() else ["%d", "%m"] if day_first else ["%m", "%d"]
    date = mark.join([*start, "%y" if len(year) < 3 else "%Y"])
    hours = " %I:%M" if half else " %H:%M"
    return date + (clock and hours) + (seconds and ":%S") + (half and half[:-2] + "%p")


def _seconds(text: pd.Series, form: Any) -> pd.Series:
    times = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    return (times - pd.Timestamp(2000, 1, 1, tz="UTC")).dt.total_seconds()
