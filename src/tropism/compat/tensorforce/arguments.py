"""Reads Tensorforce's specifications, so that every argument is used, warned of or refused."""

import itertools
import json
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tropism.utils.errors import TropismError, suggest, warn
from tropism.utils.limits import NESTING

_REQUIRED: Any = object()


def warn_inexact(argument: str, how: str) -> None:
    """Warn, at the user's own line, that an argument is only approximated."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    internal = itertools.takewhile(lambda file: Path(__file__).parent in Path(file).parents, files)
    warn(f"{argument} is approximated: {how}.", stacklevel=len(list(internal)) + 1)


def unsupported_error(what: str, instead: str) -> TropismError:
    return TropismError(f"Tropism does not translate {what}. {instead}.")


def from_file(value: Any) -> Any:
    """Return the contents of the JSON file that the value names, or else the value itself."""
    if not (isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith(".json"))):
        return value
    try:
        return json.loads(Path(value).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TropismError(f"Cannot read {value}: {error}") from None


def read_spec(value: Any, key: str, overrides: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the kind and the arguments, from a JSON file, a dict, or a kind by itself.

    The kind in a file or a dict may itself be a file or a dict. Outer arguments take precedence.
    """
    arguments = dict(overrides)
    for _ in range(NESTING):
        if not isinstance(value := from_file(value), Mapping):
            return value, arguments
        arguments = {**value, **arguments}
        value = arguments.pop(key if key in arguments else "type", None)
    raise TropismError(f"The files that specify the {key} name each other in a circle.")


class Arguments:
    """Keyword arguments that are consumed one by one. `finish` refuses any that remain."""

    def __init__(self, owner: str, arguments: Mapping[str, Any]) -> None:
        if not isinstance(arguments, Mapping):
            raise TropismError(f"{owner} must be a dict, got {arguments!r}.")
        self._owner, self._unused, self._known = owner, dict(arguments), list[str]()

    def __contains__(self, name: str) -> bool:
        return self._unused.get(name) is not None

    def take(self, name: str, default: Any = _REQUIRED) -> Any:
        self._known.append(name)
        if (value := self._unused.pop(name, default)) is _REQUIRED:
            raise TropismError(f"{self._owner} needs the argument {name}.")
        return value

    def approximate(self, name: str, how: str, default: Any = None) -> None:
        """Consume an argument, and warn unless it is None or the default."""
        if self.take(name, default) not in (default, None):
            warn_inexact(name, how)

    def refuse(self, name: str, instead: str, default: Any = None) -> None:
        """Consume an argument, and raise unless it is None or the default."""
        if (value := self.take(name, default)) not in (default, None):
            raise unsupported_error(f"{name}={value!r}", instead)

    def finish(self) -> None:
        for name in self._unused:
            hint = suggest(name, self._known)
            raise TropismError(f"{self._owner} has no argument {name!r}. {hint}")
