"""The errors and warnings that Tropism raises."""

import difflib
import sys
import warnings
from collections.abc import Iterable


class TropismError(Exception):
    """The base of all errors that the caller can fix. The message says how."""


class Diverged(TropismError):
    """An error for a run with non-finite values. Other runs of the same call continue."""


class UndeclaredPair(TropismError):
    """An error for a mask of pairs that the settings did not expect, with the `parts` it covers."""

    parts: tuple[str, ...] = ()


class TropismWarning(UserWarning):
    """A warning that execution continued, but perhaps not as the caller intended."""


def warn(message: str, stacklevel: int = 1) -> None:
    """Issue a `TropismWarning`. `stacklevel` counts from the caller, as in `warnings.warn`."""
    warnings.warn(message, TropismWarning, stacklevel=stacklevel + 1)


def outside_stacklevel() -> int:
    """Return the `stacklevel` of the user's code, for a caller whose depth in Tropism varies."""
    level, frame = 1, sys._getframe(1)
    inside = ("tropism", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in inside:
        level, frame = level + 1, frame.f_back
    return level


def suggest(name: object, known: Iterable[object]) -> str:
    """Return a sentence that suggests the known name nearest to `name`, or lists them all."""
    names = [str(option) for option in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
