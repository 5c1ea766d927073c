"""Saves and loads an agent or a team as one file. docs/saving.md describes the format."""

import dataclasses
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tropism.agent.learner import Learner
from tropism.agent.pool import Pool
from tropism.agent.team_layout import TeamLayout
from tropism.agent.team_learner import (
    AnyLearner,
    FixedAgent,
    RandomAgent,
    TeamLearner,
    group_settings,
)
from tropism.algorithms import CATALOG, Algorithm, algorithm_name
from tropism.core.jit_arguments import Flattened
from tropism.core.pytrees import map_nodes
from tropism.core.settings import custom_fields
from tropism.core.types import HostArray
from tropism.data.buffers import Buffer, join_buffers, split_buffers
from tropism.data.rollout import RolloutArrays
from tropism.spaces import capacity
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import Space
from tropism.spaces.teams import Membership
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


def restore_rollout(store: RolloutArrays, arrays: ResumeState) -> bool:
    """Copy a rollout's saved steps to its start. Return False, copying none, if they do not fit."""
    store.resize(capacity.of_saved(store.tables, arrays))
    for name, array in naming.name_arrays(store.steps).items():
        if name not in arrays or array[: len(arrays[name])].shape != arrays[name].shape:
            return False
    sources = jax.tree.leaves(naming.from_names(store.steps, arrays))
    for array, source in zip(store.arrays, sources, strict=True):
        array[: len(source)] = source
    return True


def describe(learner: AnyLearner) -> dict[str, Any]:
    """Return the algorithm's name and its resolved settings, as plain data."""
    settings, requested = learner.algorithm.to_json(), learner.requested.to_json()
    automatic = [name for name, x in requested.items() if x is None and settings[name] is not None]
    algorithm = algorithm_name(learner.algorithm)
    return {"algorithm": algorithm, "settings": settings, "automatic": automatic}


def contents(
    learner: AnyLearner, *, replay: bool, progress: ResumeState | None = None
) -> tuple[dict[str, HostArray], dict[str, Any]]:
    """Return the arrays and the header of a learner's file. `progress` is the resume state."""
    state = learner.state if replay else split_buffers(learner.state)[1]
    arrays, header = naming.name_arrays(state), _header(learner, replay=replay)
    if isinstance(learner, TeamLearner):
        pool = {number: [x.tree() for x in xs] for number, xs in learner.pool.actors.items()}
        fixed = [split_buffers(x.learner.state)[1] for x in _saved_agents(learner).values()]
        arrays |= naming.name_arrays({"pool": pool, "fixed": fixed})
    for name, value in (progress or {}).items():
        if isinstance(value, np.ndarray):
            arrays[_RESUME_PREFIX + name] = value
        else:
            header.setdefault("progress", {})[name] = value
    return arrays, header


def _header(learner: AnyLearner, *, replay: bool) -> dict[str, Any]:
    header = {"version": metadata.version("tropism"), **describe(learner)}
    header |= {"envs": learner.envs, "replay": replay}
    if isinstance(learner, Learner):
        problem = learner.problem
        return header | {
            "observation_space": problem.observations.to_json(),
            "action_space": problem.actions.to_json(),
            "masked": sorted(learner.masked),
            **({"membership": problem.membership} if problem.membership else {}),
            **{name: getattr(learner, name) for name in _COUNTERS},
        }
    pool, agents = learner.pool, _saved_agents(learner).items()
    team = {
        "layout": learner.layout._asdict(),
        "groups": [_header(group, replay=replay) for group in learner.groups],
        "pool": {"kept": [*pool.actors], "steps": pool.steps, "games": [*pool.games.items()]},
        "fixed": [[k, x if isinstance(x, RandomAgent) else None] for k, x in learner.fixed.items()],
        "fixed_agents": [[k, _header(x.learner, replay=False), *x[1:]] for k, x in agents],
    }
    return header | {"team": team} | {name: getattr(learner, name) for name in _COUNTERS[:4]}


def _saved_agents(team: TeamLearner) -> dict[Any, FixedAgent]:
    """Return the fixed agents that a file can hold, which are those without users' code."""
    agents = {name: x for name, x in team.fixed.items() if isinstance(x, FixedAgent)}
    return {name: x for name, x in agents.items() if not custom_fields(describe(x.learner))}


def save(learner: AnyLearner, path: Path, resume_state: ResumeState, *, replay: bool) -> None:
    tensor_file.write_arrays(path, *contents(learner, replay=replay, progress=resume_state))


def read(path: Path, algorithm: Algorithm | None) -> tuple[AnyLearner, ResumeState]:
    if path.is_dir():
        return restore(*RunFolder(path).read_newest(), algorithm)
    return restore(path, *tensor_file.read_arrays(path), algorithm)


def restore(
    path: Path, arrays: dict[str, HostArray], header: dict[str, Any], algorithm: Algorithm | None
) -> tuple[Any, ResumeState]:
    """Rebuild a learner and its resume state from the arrays and the header of a file."""
    try:
        build = _build_team if "team" in header else _build_learner
        learner = build(header, algorithm, path)
        resume_state = dict(header.get("progress", {}))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise TropismError(f"{path} does not hold an agent that Tropism saved: {error!r}") from None
    for name in [name for name in arrays if name.startswith(_RESUME_PREFIX)]:
        resume_state[name.removeprefix(_RESUME_PREFIX)] = arrays.pop(name)
    fill = _fill_team if isinstance(learner, TeamLearner) else _fill_learner
    if not fill(learner, arrays, header):  # type: ignore[arg-type]
        resume_state = {k: x for k, x in resume_state.items() if not k.startswith(_EPISODE_KEYS)}
    return learner, resume_state


def _fill_learner(learner: Learner, arrays: dict[str, HostArray], header: dict[str, Any]) -> bool:
    """Give the learner its saved state, and return whether its episodes can continue."""
    capacities = capacity.of_saved(learner.problem.observations.tables, arrays)
    shapes = capacity.resize(learner.require_memory(), capacities)
    setting = learner.algorithm.buffer_setting
    saved_size = header["settings"].get(setting)
    if header.get("replay") and saved_size != getattr(learner.algorithm, setting, None):
        as_saved = learner.requested.replace(**{setting: saved_size})
        saved_shapes = dataclasses.replace(learner, requested=as_saved).require_memory()
        state = fill_state(capacity.resize(saved_shapes, capacities), arrays)
        learner.state = map_nodes(Buffer, lambda old, new: old.resize_like(new), state, shapes)
        return False  # Resizing truncates the stored episodes.
    if header.get("replay"):
        learner.state = fill_state(shapes, arrays)
    else:
        buffers, rest = split_buffers(shapes)
        empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), buffers)
        learner.state = join_buffers(empty, fill_state(rest, arrays))
    return True


def _fill_team(team: TeamLearner, arrays: dict[str, HostArray], header: dict[str, Any]) -> bool:
    saved, continues = header["team"], True
    for i, (learner, own) in enumerate(zip(team.groups, saved["groups"], strict=True)):
        continues &= _fill_learner(learner, strip_prefix(f"{i}/", arrays), own)
    for i, (name, own, *_) in enumerate(saved["fixed_agents"]):
        _fill_learner(team.fixed[name].learner, strip_prefix(f"fixed/{i}/", arrays), own)
    actors = [learner.actor for learner in team.groups]
    for number in saved["pool"]["kept"]:
        filled = fill_state(actors, strip_prefix(f"pool/{number}/", arrays))
        team.pool.actors[number] = list(map(Flattened.of, filled))
    return continues


def fill_state(shapes: Any, arrays: dict[str, HostArray]) -> Any:
    """Build a state from saved arrays. The state of exploration starts anew if it was not saved."""
    blank = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
    initial = {k: np.array(x) for k, x in naming.name_arrays(blank).items() if _OPTIONAL.search(k)}
    needed = {k: x for k, x in arrays.items() if k in initial or not _OPTIONAL.search(k)}
    return naming.fill(shapes, initial | needed)


def _settings(header: dict[str, Any], algorithm: Algorithm | None, path: Path) -> Algorithm:
    """Return the given settings, completed by those that shape the state, or else the saved."""
    saved = header["settings"]
    if algorithm is not None:
        kept = {name: saved[name] for name in _KEPT_IF_UNSET if name in saved}
        return algorithm.with_saved({**kept, "network": saved["network"]})
    if custom := custom_fields({"algorithm": header["algorithm"], **saved}):
        raise TropismError(
            f"{path} was trained with your own {' and '.join(custom)}, and files hold no code. "
            "Pass the settings again: tropism.load(path, algorithm=...)."
        )
    if header["algorithm"] not in CATALOG:
        raise TropismError(f"{path} needs the algorithm {header['algorithm']}. Upgrade Tropism.")
    return CATALOG[header["algorithm"]](**saved)


def _build_team(header: dict[str, Any], algorithm: Algorithm | None, path: Path) -> TeamLearner:
    saved, settings = header["team"], _settings(header, algorithm, path)
    layout = TeamLayout(**saved["layout"])
    per_group: list[Algorithm | None] = [None] * len(layout.groups)
    if algorithm is not None:
        firsts = [
            (x[0], own) for x, own in zip(layout.groups.values(), saved["groups"], strict=True)
        ]
        keys = "observation_space", "action_space"
        observations, actions = (
            {name: space_from_json(own[key]) for name, own in firsts} for key in keys
        )
        settings = layout.with_defaults(settings, header["envs"], actions.values())
        per_group = [
            x for x, _ in group_settings(settings, layout, observations, actions, header["envs"])
        ]
    groups = [_build_learner(*pair, path) for pair in zip(saved["groups"], per_group, strict=True)]
    games = {tuple(key): tuple(x) for key, x in saved["pool"]["games"]}
    pool = Pool({}, saved["pool"]["steps"], games)
    fixed: dict[Any, Any] = {name: x and RandomAgent(*x) for name, x in saved["fixed"]}
    for name, own, *role in saved["fixed_agents"]:
        fixed[name] = FixedAgent(_build_learner(own, None, path), *role)
    return TeamLearner(settings, layout, groups, header["seed"], header["updates"], pool, fixed)


def _build_learner(header: dict[str, Any], algorithm: Algorithm | None, path: Path) -> Learner:
    saved, settings = header["settings"], _settings(header, algorithm, path)
    problem = Problem(
        Space(space_from_json(header["observation_space"])),
        ActionSpace(space_from_json(header["action_space"])),
        header["envs"],
        membership=Membership(*header["membership"]) if "membership" in header else None,
    )
    counters = {name: header[name] for name in _COUNTERS}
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
    reading = "missing", "codes", "images", "sets", "ordered", "pointers", "joint", "critic_only"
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
