"""Saves and loads a learner as one file. docs/saving.md describes the format."""

import dataclasses
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tropism.agent.learner import Learner
from tropism.algorithms import CATALOG, Algorithm, algorithm_name
from tropism.core.pytrees import map_nodes
from tropism.core.settings import custom_fields
from tropism.core.types import HostArray
from tropism.data.buffers import Buffer, join_buffers, split_buffers
from tropism.spaces import capacity
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import Space
from tropism.storage import naming, tensor_file
from tropism.storage.runs import RunFolder
from tropism.utils.errors import TropismError

_COUNTERS = ("seed", "steps", "rollouts", "updates", "budget", "planned_after", "planned_steps")
_PLANNED = {"learning_rate", "explore_weight"}
_KEPT_IF_UNSET: tuple[str, ...] = ("correlated_noise", "explore", "hindsight", "scale_values")
_KEPT_IF_UNSET += ("limits", "max_action_change")
"""The settings that shape the state. Like the network's, they stay as saved unless given anew."""

ResumeState = dict[str, Any]
"""What a checkpoint holds beside the agent. Each value is a NumPy array, or data for JSON."""

_RESUME_PREFIX = "progress/"
_EPISODE_KEYS = ("rollout/", "lanes/", "workers", "hindsight/")
_OPTIONAL = re.compile(r"(^|/)(novelty|persistence|multipliers)/[^.]*$|/slots/novelty$")
"""The arrays of `explore`, `correlated_noise` and `limits`, which a saved agent may switch."""


def add_prefix(prefix: str, entries: ResumeState) -> ResumeState:
    return {prefix + name: x for name, x in entries.items()}


def strip_prefix(prefix: str, entries: ResumeState) -> ResumeState:
    """Return only the entries whose names start with `prefix`, and remove it from those names."""
    return {name.removeprefix(prefix): x for name, x in entries.items() if name.startswith(prefix)}


def describe(learner: Learner) -> dict[str, Any]:
    """Return the algorithm's name and its resolved settings, as plain data."""
    settings, requested = learner.algorithm.to_json(), learner.requested.to_json()
    automatic = [name for name, x in requested.items() if x is None and settings[name] is not None]
    algorithm = algorithm_name(learner.algorithm)
    return {"algorithm": algorithm, "settings": settings, "automatic": automatic}


def contents(
    learner: Learner, *, replay: bool, progress: ResumeState | None = None
) -> tuple[dict[str, HostArray], dict[str, Any]]:
    """Return the arrays and the header of a learner's file. `progress` is the resume state."""
    header = {
        "version": metadata.version("tropism"),
        **describe(learner),
        "observation_space": learner.problem.observations.to_json(),
        "action_space": learner.problem.actions.to_json(),
        "envs": learner.problem.envs,
        "replay": replay,
        "masked": sorted(learner.masked),
        **{name: getattr(learner, name) for name in _COUNTERS},
    }
    state = learner.state if replay else split_buffers(learner.state)[1]
    arrays = naming.name_arrays(state)
    for name, value in (progress or {}).items():
        if isinstance(value, np.ndarray):
            arrays[_RESUME_PREFIX + name] = value
        else:
            header.setdefault("progress", {})[name] = value
    return arrays, header


def save(learner: Learner, path: Path, resume_state: ResumeState, *, replay: bool) -> None:
    tensor_file.write_arrays(path, *contents(learner, replay=replay, progress=resume_state))


def read(path: Path, algorithm: Algorithm | None) -> tuple[Learner, ResumeState]:
    if path.is_dir():
        return restore(*RunFolder(path).read_newest(), algorithm)
    return restore(path, *tensor_file.read_arrays(path), algorithm)


def restore(
    path: Path, arrays: dict[str, HostArray], header: dict[str, Any], algorithm: Algorithm | None
) -> tuple[Learner, ResumeState]:
    """Rebuild a learner and its resume state from the arrays and the header of a file."""
    try:
        learner = _build_learner(header, algorithm, path)
        resume_state = dict(header.get("progress", {}))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise TropismError(f"{path} does not hold an agent that Tropism saved: {error!r}") from None
    for name in [name for name in arrays if name.startswith(_RESUME_PREFIX)]:
        resume_state[name.removeprefix(_RESUME_PREFIX)] = arrays.pop(name)
    capacities = capacity.of_saved(learner.problem.observations.tables, arrays)
    shapes = capacity.resize(learner.require_memory(), capacities)
    setting = learner.algorithm.buffer_setting
    saved_size = header["settings"].get(setting)
    if header.get("replay") and saved_size != getattr(learner.algorithm, setting, None):
        as_saved = learner.requested.replace(**{setting: saved_size})
        saved_shapes = dataclasses.replace(learner, requested=as_saved).require_memory()
        state = fill_state(capacity.resize(saved_shapes, capacities), arrays)
        learner.state = map_nodes(Buffer, lambda old, new: old.resize_like(new), state, shapes)
        # Resizing truncates the stored episodes, so those in progress cannot continue.
        resume_state = {k: x for k, x in resume_state.items() if not k.startswith(_EPISODE_KEYS)}
    elif header.get("replay"):
        learner.state = fill_state(shapes, arrays)
    else:
        buffers, rest = split_buffers(shapes)
        empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), buffers)
        learner.state = join_buffers(empty, fill_state(rest, arrays))
    return learner, resume_state


def fill_state(shapes: Any, arrays: dict[str, HostArray]) -> Any:
    """Build a state from saved arrays. The state of exploration starts anew if it was not saved."""
    blank = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
    initial = {k: np.array(x) for k, x in naming.name_arrays(blank).items() if _OPTIONAL.search(k)}
    needed = {k: x for k, x in arrays.items() if k in initial or not _OPTIONAL.search(k)}
    return naming.fill(shapes, initial | needed)


def _build_learner(header: dict[str, Any], algorithm: Algorithm | None, path: Path) -> Learner:
    saved = header["settings"]
    if algorithm is not None:
        kept = {name: saved[name] for name in _KEPT_IF_UNSET if name in saved}
        algorithm = algorithm.with_saved({**kept, "network": saved["network"]})
    elif custom := custom_fields({"algorithm": header["algorithm"], **saved}):
        raise TropismError(
            f"{path} was trained with your own {' and '.join(custom)}, and files hold no code. "
            "Pass the settings again: tropism.load(path, algorithm=...)."
        )
    elif header["algorithm"] not in CATALOG:
        raise TropismError(f"{path} needs the algorithm {header['algorithm']}. Upgrade Tropism.")

    problem = Problem(
        Space(space_from_json(header["observation_space"])),
        ActionSpace(space_from_json(header["action_space"])),
        header["envs"],
    )
    counters = {name: header[name] for name in _COUNTERS}
    settings = algorithm or CATALOG[header["algorithm"]](**saved)
    learner = Learner(settings, problem, masked=set(header["masked"]), **counters)
    if algorithm is None:  # The saved values hold until the number of environments changes.
        learner.requested = settings.replace(**dict.fromkeys(header["automatic"]))
    else:  # A default schedule that was passed back unchanged still follows a longer run.
        given, automatic = settings.to_json(), _PLANNED.intersection(header["automatic"])
        same = [name for name in automatic if given.get(name) == saved[name]]
        learner.requested = settings.replace(**dict.fromkeys(same))
        _require_same_state(saved, learner, problem.observations, path)
        if settings.explore and not saved["explore"]:
            learner.planned_after, learner.planned_steps = learner.steps, None
            learner.replace_settings(learner.requested)
    return learner


def _require_same_state(saved: dict[str, Any], learner: Learner, space: Space, path: Path) -> None:
    """Raise if the saved arrays would not fit the learner's settings, or give another policy."""
    given = learner.algorithm.to_json()
    names = ["distribution", "scale_actions", "hindsight", "scale_values", "max_action_change"]
    names += ["scale_rewards"] if saved.get("scale_values") else []  # It decides on `QHead.gain`.
    pairs = {name: (saved.get(name), given.get(name)) for name in names}
    reading = "missing", "codes", "images", "sets", "ordered", "pointers", "joint"
    for name in ("activation", "critic_action_gain", *reading):
        pairs[f"network.{name}"] = saved["network"].get(name), given["network"].get(name)
    if saved.get("limits") and given["limits"]:  # Their values may change.
        pairs["limits on"] = sorted(saved["limits"]), sorted(given["limits"])
    pairs["network.ignore"] = list(space.ignored), list(learner.problem.observations.ignored)
    for name, (saved_value, given_value) in pairs.items():
        if saved_value != given_value:
            raise TropismError(
                f"{path} was trained with {name}={saved_value!r}, not {given_value!r}. "
                "Pass the settings that the agent was trained with."
            )
