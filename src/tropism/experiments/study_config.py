"""What a study is of, and whether a call of `tune` may go on with the study in its folder."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tropism.algorithms import CATALOG, Algorithm
from tropism.core.settings import flattened
from tropism.envs import env_spec
from tropism.experiments.search_space import SearchSpace
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.literals import read_value

_REMEDY = "Give the same to go on with it, or choose another folder."


def as_file(settings: Algorithm) -> dict[str, Any]:
    """Return all the settings, so that the file means the same if a default changes."""
    names = {kind: name for name, kind in CATALOG.items()}
    name = names.get(type(settings), {"custom": type(settings).__name__})
    return {"algorithm": name, **settings.to_json()}


def agree(
    saved: Mapping[str, Any] | None, asked: Mapping[str, Any], space: SearchSpace, folder: Path
) -> dict[str, Any]:
    """Return the plan to save, or raise if the folder's study is another one.

    `asked` describes the environment and the arguments of the call. A study keeps the defaults
    that it began with, so `space` is changed if one of those has changed since.
    """
    unset = _left_at_default(space.base)
    if saved is not None:
        _require_same_environment(saved, asked, folder)
        _take_up_settings(saved, space, unset, folder)
        space.adopt_labels(saved["space"])
    plan = json.loads(json.dumps({**asked, "space": space.to_json()}))
    for name in [x for x in plan if x not in env_spec.KEYS]:
        if saved is not None and saved[name] != plan[name]:
            raise _differs(folder, name, saved[name], plan[name])
    return {**plan, "algorithm": as_file(space.base), "left_at_default": unset}


def _differs(folder: Path, name: str, saved: Any, asked: Any) -> TropismError:
    return TropismError(f"{folder} holds a study with {name}={saved}, and not {asked}. {_REMEDY}")


def _require_same_environment(
    saved: Mapping[str, Any], asked: Mapping[str, Any], folder: Path
) -> None:
    if env_spec.same(saved, asked):
        return
    then, now = env_spec.shown(saved), env_spec.shown(asked)
    unknown = saved["env_kwargs"] == env_spec.UNKNOWN_ARGUMENTS
    if "env_digest" not in saved and (
        then == now or (unknown and saved["env_name"] == asked["env_name"])
    ):
        warnings.warn(
            f"The study in {folder} knows its environment only as {then}, so it takes this one "
            "for the same. From now on it will know it by its digest.",
            TropismWarning,
            stacklevel=6,
        )
    elif then == now:
        raise TropismError(
            f"{folder} holds a study of another environment. Both are {now}, but their code or the "
            f"values that they hold are not known to be equal. {_REMEDY}"
        )
    else:
        raise TropismError(
            f"{folder} holds a study of another environment: {then}, and not {now}. {_REMEDY}"
        )


def _left_at_default(settings: Algorithm) -> list[str]:
    required = {
        x.name: getattr(settings, x.name)
        for x in dataclasses.fields(settings)
        if x.default is dataclasses.MISSING and x.default_factory is dataclasses.MISSING
    }
    defaults = dict(flattened(type(settings)(**required).to_json()))
    own = flattened(settings.to_json())
    return [k for k, x in own if defaults.get(k) == x and k.partition(".")[0] not in required]


def _take_up_settings(
    saved: Mapping[str, Any], space: SearchSpace, unset: list[str], folder: Path
) -> None:
    then, now = dict(flattened(saved["algorithm"])), dict(flattened(as_file(space.base)))
    for name in then | now:
        if then.get(name) == now.get(name) or (name in unset and name not in then):
            continue
        if name not in unset or name not in saved["left_at_default"]:
            raise _differs(folder, name, then.get(name), now.get(name))
        space.fix(name, read_value(then[name]))
