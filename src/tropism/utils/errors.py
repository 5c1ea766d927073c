"""The errors and warnings that Tropism raises. Importing this module does not import JAX."""

import difflib
from collections.abc import Iterable


class TropismError(Exception):
    """Base of every error that is the caller's to fix. The message says how."""


class Diverged(TropismError):
    """One run's numbers are no longer finite. Among many runs, the others go on."""


class TropismWarning(UserWarning):
    """Something went on, but perhaps not as the caller meant."""


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them all."""
    names = [str(option) for option in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
