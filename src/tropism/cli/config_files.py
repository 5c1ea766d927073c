"""The settings of a run, from a file and from `KEY=VALUE` options."""

import copy
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tropism.utils.errors import TropismError
from tropism.utils.limits import NESTING, require_at_most
from tropism.utils.literals import read_value
from tropism.utils.parsing import POINT_BETWEEN_THOUSANDS, read_count
from tropism.utils.settings_files import read_file


def _float_or_text(text: str) -> float | str:
    """Parse a float, but keep 100.000 as text, which only a float setting accepts."""
    ambiguous = POINT_BETWEEN_THOUSANDS.fullmatch(text) and float(text).is_integer()
    return text if ambiguous else float(text)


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
    config: Path | None, changes: Iterable[str] | None, flags: dict[str, Any], env: str = ""
) -> tuple[Any, dict[str, Any]]:
    """Return the algorithm, and the run's options, which are the other keys of `flags`.

    A flag overrides `--set`, which overrides the settings file.
    """
    from tropism.envs.fmu import factory as fmu

    from_file = read_file(config, _float_or_text) if config else {}
    if config and fmu.names_an_fmu(env) and config.resolve() == fmu.settings_path(env).resolve():
        from_file.pop(fmu.TABLE, None)  # The environment reads it.
    if fmu.TABLE in (settings := apply_assignments(from_file, changes)):
        raise TropismError(
            f"The table [{fmu.TABLE}] belongs in a TOML file beside the FMU, with the same name, "
            "such as plant.toml for plant.fmu. Every command then finds it."
        )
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
