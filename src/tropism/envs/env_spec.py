"""Descriptions of environments, for run folders, studies, data sets and plots.

A description is JSON data with the keys in `KEYS`. In `env_kwargs`, a value of a type that JSON
lacks, or one that was left out, is an object with one key, such as `{"$tuple": [0, 2]}`.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tropism.envs.digest import digest
from tropism.envs.fmu import factory as fmu
from tropism.utils.credentials import MASK, is_credential, named_items, redact
from tropism.utils.errors import TropismError
from tropism.utils.limits import NESTING

KEYS = ("env", "env_name", "env_kwargs", "env_digest")

_WITHHELD, _UNSAVED = "$withheld", "$unsaved"
"""The first marks a credential, and the second an object that is not plain data."""
_ALL_ARGUMENTS = "set of arguments"
UNKNOWN_ARGUMENTS = {_ALL_ARGUMENTS: {_UNSAVED: "unknown"}}
"""The `env_kwargs` of an environment for which not even the names of the arguments were saved."""
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$path": Path,
    "$bytes": bytes.fromhex,
    "$complex": complex,
    "$array": lambda x: np.array(x["values"], x["dtype"]),
}
_MAX_ARRAY_SIZE = 1000


def describe(env: Any, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Describe an environment. The key `env` holds an id or None, and `env_name` only a label."""
    identity: Any
    if fmu.names_an_fmu(env):
        name, identity = env, fmu.from_files(env).version
    elif isinstance(env, str):
        name, spec = env, gymnasium.registry.get(env)
        identity = env, spec and (spec.entry_point, spec.kwargs, spec.max_episode_steps)
    else:
        name = getattr(env, "__qualname__", type(getattr(env, "unwrapped", env)).__name__)
        identity = env
    return {
        "env": env if isinstance(env, str) else None,
        "env_name": name,
        "env_kwargs": encode(kwargs or {}),
        "env_digest": digest((identity, dict(kwargs or {}))),
    }


def needs_import(env: str) -> bool:
    """Return whether opening an id loads code of its choice: an FMU, or not just PettingZoo."""
    return fmu.names_an_fmu(env) or (":" in env and not re.fullmatch(r"pettingzoo:[\w/-]+", env))


def encode(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments as JSON data, without their credentials."""
    return {name: _encode(name, x, 0) for name, x in kwargs.items()}


def _encode(name: Any, value: Any, depth: int) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    kind = type(value)
    if is_credential(name, value):
        return {_WITHHELD: MASK}
    if isinstance(value, str | bytes | Path):
        text = os.fsdecode(value)
        if (redacted := redact(text)) != text:
            return {_WITHHELD: redacted}
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Path):
        return {"$path": str(value)}
    if kind in (bytes, complex):
        return {"$bytes": value.hex()} if kind is bytes else {"$complex": str(value)}
    if kind is np.ndarray and value.dtype.kind in "biuf" and 0 < value.size <= _MAX_ARRAY_SIZE:
        return {"$array": {"values": value.tolist(), "dtype": value.dtype.name}}
    if depth > NESTING or not (isinstance(value, dict) or kind in (list, tuple, set)):
        return {_UNSAVED: kind.__name__}
    items = [_encode(*x, depth + 1) for x in named_items(value)]
    if kind is list:
        return items
    if kind in (tuple, set):
        return {"$tuple": items} if kind is tuple else {"$set": sorted(items, key=repr)}
    keys = [_encode(None, x, depth + 1) for x in value]
    if all(isinstance(x, str) and not x.startswith("$") for x in keys):
        return dict(zip(keys, items, strict=True))
    return {"$dict": [list(x) for x in zip(keys, items, strict=True)]}


class _Absent:
    """A placeholder for a value that the description left out."""

    def __init__(self, tag: str, text: str) -> None:
        self.tag, self.text = tag, text

    def __repr__(self) -> str:
        return f"<{self.text}>" if self.tag == _UNSAVED else self.text


def _decode(description: Mapping[str, Any]) -> dict[str, Any]:
    def untag(entry: dict[str, Any]) -> Any:
        tag = next(iter(entry), "")
        if tag in (_WITHHELD, _UNSAVED):
            return _Absent(tag, entry[tag])
        return _DECODERS[tag](entry[tag]) if tag in _DECODERS else entry

    try:
        return json.loads(json.dumps({**description.get("env_kwargs", {})}), object_hook=untag)
    except (KeyError, TypeError, ValueError) as error:
        raise TropismError(f"The saved env_kwargs cannot be read: {error}.") from None


def _find_absent(value: Any, path: str = "") -> Iterator[tuple[str, _Absent]]:
    """Yield each value that was left out, with the dotted name under which it can be given."""
    if isinstance(value, _Absent):
        yield path, value
    elif isinstance(value, dict):
        for name, part in value.items():
            yield from _find_absent(name, path)
            yield from _find_absent(part, f"{path}.{name}" if path else name)
    elif isinstance(value, list | tuple | set):
        for part in value:
            yield from _find_absent(part, path)


def _merge(saved: Any, overrides: Any) -> Any:
    if not (isinstance(saved, dict) and type(overrides) is dict):
        return overrides
    return saved | {name: _merge(saved.get(name), x) for name, x in overrides.items()}


def restore_arguments(
    description: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return the saved arguments, deep-merged with the overrides. Raise if any is missing."""
    merged = _merge(_decode(description), dict(overrides or {}))
    if overrides:
        merged.pop(_ALL_ARGUMENTS, None)
    absent, requests = dict(_find_absent(merged)), []
    if secret := [name for name, x in absent.items() if x.tag == _WITHHELD]:
        options = " ".join(f"--env-arg {name}=..." for name in secret)
        requests.append(
            f"Credentials are never saved, so these arguments were withheld: {', '.join(secret)}. "
            f"Give them again in env_kwargs, or on the command line: {options}"
        )
    if unsaved := [name for name, x in absent.items() if x.tag == _UNSAVED]:
        requests.append(
            f"The environment's {', '.join(unsaved)} was not plain data, and was not saved. "
            "Give it again in Python, in env_kwargs."
        )
    if requests:
        raise TropismError("\n".join(requests))
    return merged


def withheld_names(description: Mapping[str, Any]) -> list[str]:
    """Return the dotted names of the arguments that hold a credential."""
    absent = _find_absent(_decode(description))
    return list(dict.fromkeys(name for name, x in absent if x.tag == _WITHHELD))


def format_arguments(description: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each argument, for a message or a legend."""
    return {name: repr(x) for name, x in _decode(description).items()}


def format_env(description: Mapping[str, Any]) -> str:
    """Return the environment as a call, such as `motor:Plant(price=2.0, api_key=***)`."""
    name = description.get("env") or description.get("env_name") or "the environment"
    listed = ", ".join(f"{k}={x}" for k, x in format_arguments(description).items())
    return f"{name}({listed})" if listed else str(name)


def is_same_env(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two described environments are known to be equal, credentials aside."""
    if first.get("env_digest") and second.get("env_digest"):
        return bool(first["env_digest"] == second["env_digest"])
    by_id = all(
        isinstance(x.get("env"), str)
        and all(absent.tag == _WITHHELD for _, absent in _find_absent(_decode(x)))
        for x in (first, second)
    )
    return by_id and all(first.get(x) == second.get(x) for x in ("env", "env_kwargs"))
