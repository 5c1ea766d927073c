"""Reads a settings file, in TOML or JSON, as nested dicts."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tropism.utils.errors import TropismError
from tropism.utils.limits import NESTING, SETTINGS_BYTES, require_at_most

_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{NESTING + 1}}}"""
)
"""A dotted key that is too long. The TOML parser's time and RAM are quadratic in its parts."""


def read_file(path: Path, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    if (suffix := path.suffix.lower()) not in (".toml", ".json"):
        raise TropismError(f"The name of the settings file {path} must end in .toml or .json.")
    try:
        size = path.stat().st_size
        require_at_most(f"Bytes in {path}", size, SETTINGS_BYTES, "Is it a settings file?")
        text = path.read_text(encoding="utf-8-sig")
        if suffix == ".json":
            settings = json.loads(text, parse_float=parse_float, object_pairs_hook=_unique_keys)
        elif _LONG_KEY.search(text):
            raise TropismError(f"A key in {path} has over {NESTING} levels of nesting. Flatten it.")
        elif not (settings := tomllib.loads(text, parse_float=parse_float)):
            raise TropismError(f"{path} holds no settings. Add some, or leave the file out.")
    except OSError as error:
        raise TropismError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise TropismError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise TropismError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None
    if not isinstance(settings, dict):
        raise TropismError(f"{path} must hold one object, with a key for each setting.")
    return _replace_nones(settings)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice.")
        table[key] = value
    return table


def _replace_nones(value: Any, depth: int = 0) -> Any:
    """Replace each string "none" with None, since TOML has no null."""
    if isinstance(value, dict):
        require_at_most("Levels of nesting in the settings", depth, NESTING, "Flatten them.")
        return {key: _replace_nones(inner, depth + 1) for key, inner in value.items()}
    return None if isinstance(value, str) and value.lower() == "none" else value
