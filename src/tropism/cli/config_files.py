"""Settings files and `KEY=VALUE` options, as nested dicts."""

import copy
import json
import re
import secrets
import time
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tropism.utils.errors import TropismError
from tropism.utils.limits import NESTING, SETTINGS_BYTES, require_at_most
from tropism.utils.literals import read_value
from tropism.utils.parsing import POINT_BETWEEN_THOUSANDS, read_count

_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{NESTING + 1}}}"""
)
"""The TOML parser's time and memory grow with the square of the parts in a dotted key."""


def read_file(path: Path, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    if (suffix := path.suffix.lower()) not in (".toml", ".json"):
        raise TropismError(f"The name of the settings file {path} must end in .toml or .json.")
    try:
        size = path.stat().st_size
        require_at_most(f"Bytes in {path}", size, SETTINGS_BYTES, "Is it a settings file?")
        text = path.read_text(encoding="utf-8-sig")
        if suffix == ".json":
            settings = json.loads(text, parse_float=parse_float, object_pairs_hook=_without_repeats)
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
    return _with_nones(settings)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice.")
        table[key] = value
    return table


def _float_or_text(text: str) -> float | str:
    """Keep 100.000 as text, which a float setting reads and a whole number refuses."""
    ambiguous = POINT_BETWEEN_THOUSANDS.fullmatch(text) and float(text).is_integer()
    return text if ambiguous else float(text)


def _with_nones(value: Any, depth: int = 0) -> Any:
    """TOML has no null, so the string "none" stands for it."""
    if isinstance(value, dict):
        require_at_most("Levels of nesting in the settings", depth, NESTING, "Flatten them.")
        return {key: _with_nones(inner, depth + 1) for key, inner in value.items()}
    return None if isinstance(value, str) and value.lower() == "none" else value


def split(assignment: str) -> tuple[str, str]:
    """Return the key and the text of `KEY=VALUE`."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():  # It is not shown, since it may be a credential.
        raise TropismError("Each --set and --env-arg takes KEY=VALUE, as one word.")
    return key.strip(), text


def reach(table: dict[str, Any], path: list[str]) -> tuple[dict[str, Any], str]:
    """Return the inner table that holds the path's last key, made if need be, and that key."""
    require_at_most("Levels of nesting in a key", len(path), NESTING, "Flatten it.")
    for parent in path[:-1]:
        if not isinstance(table.get(parent), dict):
            table[parent] = {}
        table = table[parent]
    return table, path[-1]


def assign(base: dict[str, Any], assignments: Iterable[str] | None) -> dict[str, Any]:
    """Return a copy of the settings with each `KEY=VALUE` applied.

    The first two parts of a dotted key name settings. The rest is one key of a mapping, such as the
    path of a field in `network.missing.sensors.flow`.
    """
    result = copy.deepcopy(base)
    for assignment in assignments or ():
        key, text = split(assignment)
        parts, text = key.split(".", 2), text.strip()
        table, name = reach(result, [x.replace("-", "_") for x in parts[:2]] + parts[2:])
        value = read_value(text, calls=True)
        table[name] = _float_or_text(text) if isinstance(value, float) else value
    return result


def settings_and_plan(
    config: Path | None, changes: Iterable[str] | None, flags: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The algorithm, and the run's `steps`, `seed` and `envs`. A flag wins over the others."""
    settings = assign(read_file(config, _float_or_text) if config else {}, changes)
    plan: dict[str, Any] = {"algorithm": "ppo", "steps": 100_000, "seed": 0, "envs": None}
    for name, flag in flags.items():
        plan[name] = settings.pop(name, plan[name])
        plan[name] = plan[name] if flag is None else flag
    plan["steps"] = read_count("steps", plan["steps"])

    from tropism.algorithms import algorithm_class

    return algorithm_class(str(plan.pop("algorithm")))(**settings), plan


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
