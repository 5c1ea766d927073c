"""A study's saved description, and the check that a call of `tune` matches it."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tropism.algorithms import Algorithm, algorithm_name
from tropism.core.settings import flatten_settings
from tropism.envs import env_spec
from tropism.experiments.search_space import SearchSpace
from tropism.utils.errors import TropismError, warn
from tropism.utils.literals import read_value

_Json = Mapping[str, Any]

_REMEDY = "Give the same to continue it, or choose another folder."


def settings_to_json(settings: Algorithm) -> dict[str, Any]:
    """Return all the settings, so that a saved file means the same if a default changes."""
    return {"algorithm": algorithm_name(settings), **settings.to_json()}


def reconcile(
    saved: _Json | None, current: _Json, space: SearchSpace, folder: Path
) -> dict[str, Any]:
    """Return the description to save, or raise if the folder holds a different study.

    `current` describes the environment and the arguments of the call. A study keeps the defaults
    that it began with, so `space` is modified if one of those has changed since.
    """
    unset = _left_at_default(space.base)
    if saved is not None:
        _require_same_environment(saved, current, folder)
        _adopt_saved_defaults(saved, space, unset, folder)
        space.adopt_labels(saved["space"])
    description = json.loads(json.dumps({**current, "space": space.to_json()}))
    for name in [x for x in description if x not in env_spec.KEYS]:
        if saved is not None and saved[name] != description[name]:
            raise _mismatch_error(folder, name, saved[name], description[name])
    return {**description, "algorithm": settings_to_json(space.base), "left_at_default": unset}


def _mismatch_error(folder: Path, name: str, old: Any, new: Any) -> TropismError:
    return TropismError(f"{folder} holds a study with {name}={old}, and not {new}. {_REMEDY}")


def _require_same_environment(saved: _Json, current: _Json, folder: Path) -> None:
    if env_spec.is_same_env(saved, current):
        return
    old, new = env_spec.format_env(saved), env_spec.format_env(current)
    unknown = saved["env_kwargs"] == env_spec.UNKNOWN_ARGUMENTS
    same_name = old == new or (unknown and saved["env_name"] == current["env_name"])
    if "env_digest" not in saved and same_name:
        message = (
            f"The study in {folder} knows its environment only as {old}, so this one is assumed "
            "to be the same. From now on it is identified by its digest."
        )
        warn(message, stacklevel=6)
    elif old == new:
        raise TropismError(
            f"{folder} holds a study of another environment. Both are {new}, but their code or the "
            f"values that they hold are not known to be equal. {_REMEDY}"
        )
    else:
        raise TropismError(
            f"{folder} holds a study of another environment: {old}, and not {new}. {_REMEDY}"
        )


def _left_at_default(settings: Algorithm) -> list[str]:
    required = {
        x.name: getattr(settings, x.name)
        for x in dataclasses.fields(settings)
        if x.default is dataclasses.MISSING and x.default_factory is dataclasses.MISSING
    }
    defaults = dict(flatten_settings(type(settings)(**required).to_json()))
    values = flatten_settings(settings.to_json())
    return [k for k, x in values if defaults.get(k) == x and k.partition(".")[0] not in required]


def _adopt_saved_defaults(saved: _Json, space: SearchSpace, unset: list[str], folder: Path) -> None:
    old = dict(flatten_settings(saved["algorithm"]))
    new = dict(flatten_settings(settings_to_json(space.base)))
    for name in old | new:
        if old.get(name) == new.get(name) or (name in unset and name not in old):
            continue
        if name not in unset or name not in saved["left_at_default"]:
            raise _mismatch_error(folder, name, old.get(name), new.get(name))
        space.set_base(name, read_value(old[name]))
