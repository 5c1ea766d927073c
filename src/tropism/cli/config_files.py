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


def _float_or_text(text: str) -> float | str:
    """Parse a float, but keep 100.000 as text, which only a float setting accepts."""
    ambiguous = POINT_BETWEEN_THOUSANDS.fullmatch(text) and float(text).is_integer()
    return text if ambiguous else float(text)


def _replace_nones(value: Any, depth: int = 0) -> Any:
    """Replace each string "none" with None, since TOML has no null."""
    if isinstance(value, dict):
        require_at_most("Levels of nesting in the settings", depth, NESTING, "Flatten them.")
        return {key: _replace_nones(inner, depth + 1) for key, inner in value.items()}
    return None if isinstance(value, str) and value.lower() == "none" else value


def split_assignment(assignment: str) -> tuple[str, str]:
    """Return the key and the text of `KEY=VALUE`."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():  # The message omits it, since it may be a credential.
        raise TropismError("Each --set and --env-arg takes KEY=VALUE, as one word.")
    return key.strip(), text


def parent_table(table: dict[str, Any], path: list[str]) -> tuple[dict[str, Any], str]:
    """Return the table that holds the path's last key, creating it if needed, and that key."""
    require_at_most("Levels of nesting in a key", len(path), NESTING, "Flatten it.")
    for parent in path[:-1]:
        if not isinstance(table.get(parent), dict):
            table[parent] = {}
        table = table[parent]
    return table, path[-1]


def apply_assignments(base: dict[str, Any], assignments: Iterable[str] | None) -> dict[str, Any]:
    """Return a copy of the settings with each `KEY=VALUE` applied.

    The first two parts of a dotted key name settings. The rest is one key of a mapping, such as the
    path of a field in `network.missing.sensors.flow`.
    """
    result = copy.deepcopy(base)
    for assignment in assignments or ():
        key, text = split_assignment(assignment)
        parts, text = key.split(".", 2), text.strip()
        table, name = parent_table(result, [x.replace("-", "_") for x in parts[:2]] + parts[2:])
        value = read_value(text, calls=True)
        table[name] = _float_or_text(text) if isinstance(value, float) else value
    return result


def read_settings(
    config: Path | None, changes: Iterable[str] | None, flags: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the algorithm, and the run's options, which are the other keys of `flags`.

    A flag overrides `--set`, which overrides the settings file.
    """
    settings = apply_assignments(read_file(config, _float_or_text) if config else {}, changes)
    options: dict[str, Any] = {"algorithm": "ppo", "steps": 100_000, "seed": 0, "envs": None}
    for name, flag in flags.items():
        configured = settings.pop(name, options.get(name))
        options[name] = configured if flag is None else flag
    options["steps"] = read_count("steps", options["steps"])

    from tropism.algorithms import algorithm_class

    return algorithm_class(str(options.pop("algorithm")))(**settings), options


def read_network(changes: Iterable[str] | None) -> Any:
    """Return the `Network` that assignments such as `network.ordered=route` describe."""
    from tropism.nn.network import Network

    settings = apply_assignments({}, changes)
    network = settings.pop("network", {})
    if settings or not isinstance(network, dict):
        raise TropismError("Here --set takes only settings of the network: network.NAME=VALUE.")
    return Network(**network)


def new_run_folder(env: str) -> Path:
    """Return a path under runs/. A random suffix separates runs started in the same second."""
    name = re.sub(r"[^\w.-]+", "-", env.rpartition(":")[2]).strip("-.")
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def read_names(assignments: Iterable[str] | None) -> dict[str, str | list[str]]:
    """Parse `FIELD=NAME` (renames a field) and `FIELD=NAME,NAME` (names elements or options)."""
    names: dict[str, str | list[str]] = {}
    for assignment in assignments or ():
        field, equals, text = assignment.partition("=")
        if not equals:
            raise TropismError(f"Expected FIELD=NAMES, got {assignment!r}.")
        words = [word.strip() for word in text.split(",")]
        names[field.strip()] = words if len(words) > 1 else words[0]
    return names
