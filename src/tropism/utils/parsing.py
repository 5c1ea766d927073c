"""Parsing and validation of numeric arguments."""

import math
import numbers
import re
from decimal import Decimal

from tropism.utils.errors import TropismError

_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e\+?\d{1,2})?) ?([km]?)")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
POINT_BETWEEN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
"""Text such as 100.000, which is a hundred in some countries and a hundred thousand in others."""
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6}


def read_count(name: str, value: object, *, minimum: int = 1) -> int:
    """Parse `1e6`, `"1_000_000"`, `"1,000,000"` or `"1M"` as an int of at least `minimum`."""
    text = str(value).strip().lower().replace("_", "")
    if isinstance(value, str) and POINT_BETWEEN_THOUSANDS.fullmatch(text):
        raise TropismError(
            f"{name} is {value!r}, where a point may be a decimal point or separate thousands. "
            f"If you mean {text.replace('.', '_')}, write that."
        )
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    if match := _NUMBER.fullmatch(text):
        number = Decimal(match[1]) * _SUFFIXES[match[2]]
        if number == int(number) and number >= minimum:
            return int(number)
    raise TropismError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


def read_number(name: str, value: object, minimum: float = -math.inf) -> float | None:
    """Return a finite number of at least `minimum` as a float, and None unchanged."""
    if value is None:
        return None
    if not (isinstance(value, numbers.Real) and minimum <= float(value) < math.inf):
        bound = f" of at least {minimum}" if math.isfinite(minimum) else ""
        raise TropismError(f"{name} must be a finite number{bound}, got {value!r}.")
    return float(value)
