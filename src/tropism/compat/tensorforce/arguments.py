"""Reads specifications so that no argument can go unnoticed."""

import itertools
import json
import os
import sys
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tropism.utils.errors import TropismError, TropismWarning, suggest
from tropism.utils.limits import NESTING

_REQUIRED: Any = object()


def approximated(argument: str, how: str) -> None:
    """The warning points at the user's own line."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda file: Path(file).parent == Path(__file__).parent, files)
    level = len(list(ours)) + 1
    warnings.warn(f"{argument} is approximated: {how}.", TropismWarning, stacklevel=level)


def refusal(what: str, instead: str) -> TropismError:
    return TropismError(f"Tropism does not translate {what}. {instead}.")


def from_file(value: Any) -> Any:
    """What a JSON file holds, if the value names one, and otherwise the value."""
    if not (isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith(".json"))):
        return value
    try:
        return json.loads(Path(value).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TropismError(f"Cannot read {value}: {error}") from None


def specified(value: Any, key: str, more: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The kind and the arguments, from a JSON file, a dict, or a kind by itself.

    The kind in a file or a dict may again be a file or a dict, whose arguments the outer overrides.
    """
    given = dict(more)
    for _ in range(NESTING):
        if not isinstance(value := from_file(value), Mapping):
            return value, given
        given = {**value, **given}
        value = given.pop(key if key in given else "type", None)
    raise TropismError(f"The files that specify the {key} name each other in a circle.")


class Arguments:
    """Each must be taken, or `finish` refuses it."""

    def __init__(self, owner: str, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise TropismError(f"{owner} must be a dict, got {given!r}.")
        self._owner, self._left, self._known = owner, dict(given), list[str]()

    def __contains__(self, name: str) -> bool:
        return self._left.get(name) is not None

    def take(self, name: str, default: Any = _REQUIRED) -> Any:
        self._known.append(name)
        if (value := self._left.pop(name, default)) is _REQUIRED:
            raise TropismError(f"{self._owner} needs the argument {name}.")
        return value

    def approximate(self, name: str, how: str, usual: Any = None) -> None:
        if self.take(name, usual) not in (usual, None):
            approximated(name, how)

    def refuse(self, name: str, instead: str, usual: Any = None) -> None:
        if (value := self.take(name, usual)) not in (usual, None):
            raise refusal(f"{name}={value!r}", instead)

    def finish(self) -> None:
        for name in self._left:
            hint = suggest(name, self._known)
            raise TropismError(f"{self._owner} has no argument {name!r}. {hint}")
