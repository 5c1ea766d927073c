"""Settings files and `KEY=VALUE` options, as nested dicts."""

import ast
import contextlib
import copy
import json
import re
import secrets
import time
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tropism.core.counts import read_count
from tropism.core.errors import TropismError
from tropism.core.limits import NESTING, SETTINGS_BYTES, require_at_most

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def read_file(path: Path) -> dict[str, Any]:
    readers = {".toml": tomllib.loads, ".json": json.loads}
    if path.suffix.lower() not in readers:
        raise TropismError(f"The name of the settings file {path} must end in .toml or .json.")
    try:
        size = path.stat().st_size
        require_at_most(f"Bytes in {path}", size, SETTINGS_BYTES, "Is it a settings file?")
        settings = readers[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise TropismError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise TropismError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise TropismError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None
    if not isinstance(settings, dict):
        raise TropismError(f"{path} must hold one object, with a key for each setting.")
    return _with_nones(settings)


def _with_nones(value: Any, depth: int = 0) -> Any:
    """TOML has no null, so the string "none" stands for it."""
    if isinstance(value, dict):
        require_at_most("Levels of nesting in the settings", depth, NESTING, "Flatten them.")
        return {key: _with_nones(inner, depth + 1) for key, inner in value.items()}
    return None if isinstance(value, str) and value.lower() == "none" else value


def assign(base: dict[str, Any], assignments: Iterable[str] | None) -> dict[str, Any]:
    """A copy of `base` with each `KEY=VALUE` applied. Dots in a key reach into tables."""
    result = copy.deepcopy(base)
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise TropismError(f"Expected KEY=VALUE, got {assignment!r}.")
        *parents, name = key.strip().replace("-", "_").split(".")
        table = result
        for parent in parents:
            if not isinstance(table.get(parent), dict):
                table[parent] = {}
            table = table[parent]
        table[name] = read_value(text.strip())
    return result


def read_value(text: str) -> Any:
    """A Python, TOML or JSON literal, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (ast.literal_eval, lambda text: tomllib.loads(f"x = {text}")["x"], json.loads):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text)
            json.dumps(value)  # Leaves dates, sets and the like as text.
            return value
    return text


def settings_and_plan(
    config: Path | None, changes: Iterable[str] | None, flags: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The algorithm, and the run's `steps`, `seed` and `envs`. A flag wins over the others."""
    settings = assign(read_file(config) if config else {}, changes)
    plan: dict[str, Any] = {"algorithm": "ppo", "steps": 100_000, "seed": 0, "envs": None}
    for name, flag in flags.items():
        plan[name] = settings.pop(name, plan[name])
        plan[name] = plan[name] if flag is None else flag
    plan["steps"] = read_count("steps", plan["steps"])

    from tropism.algorithms import named

    return named(str(plan.pop("algorithm")))(**settings), plan


def new_run_folder(env: str) -> Path:
    """The random ending keeps apart runs that a shell loop starts in the same second."""
    name = re.sub(r"[^\w.-]+", "-", env.rpartition(":")[2]).strip("-.")
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def read_names(assignments: Iterable[str] | None) -> dict[str, str | list[str]]:
    """`FIELD=NAME` renames a field, and `FIELD=NAME,NAME` names its elements or its options."""
    names: dict[str, str | list[str]] = {}
    for assignment in assignments or ():
        field, equals, text = assignment.partition("=")
        if not equals:
            raise TropismError(f"Expected FIELD=NAMES, got {assignment!r}.")
        words = [word.strip() for word in text.split(",")]
        names[field.strip()] = words if len(words) > 1 else words[0]
    return names
