"""The migrations from format 1 to format 2.

Format 1 had a mean and a variance for each field, and for the rewards. A migrated policy
standardises its inputs exactly as it did before, until its next update.

Format 1 had no digest of the environment. It held the arguments, credentials included, as a JSON
object, or as the text of a Python literal, or as null if one of them was not plain data.
"""

import ast
import dataclasses
import math
import re
from typing import Any

import numpy as np

from tropism.algorithms.common.rewards import RewardTransform
from tropism.core.pytrees import Flat
from tropism.core.robust_moments import RobustMeanStd
from tropism.core.settings import flatten_settings
from tropism.core.types import HostArray
from tropism.envs import env_spec
from tropism.nn.normalization import FieldStatistics, Normalizer, Scaling
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import Space
from tropism.storage.naming import name_arrays
from tropism.utils.credentials import redact

Arrays = dict[str, HostArray]

_CLIP = 10.0
_RANGE_STDS = 3.0
"""Format 1 saved no range, so it is assumed to be this many standard deviations about the mean."""
_MOMENTS = ("count", "mean", "variance")


def state(header: dict[str, Any], arrays: Arrays) -> None:
    """Convert an algorithm's stored observations, normalisers and reward statistics."""
    observations = Space(space_from_json(header["observation_space"]))
    actions = ActionSpace(space_from_json(header["action_space"]))
    problem = Problem(observations, actions, header["envs"])
    header["settings"]["network"]["missing"] = {}
    _widen_observations(observations, arrays)
    for name in [name for name in arrays if name.startswith("networks/changes/statistics/")]:
        arrays[name.replace("statistics/", "", 1)] = arrays.pop(name)
    for prefix in {name.partition("statistics/observation")[0] for name in arrays} - {*arrays}:
        _convert_normalizer(observations, prefix, arrays)
    _convert_rewards(problem, header["settings"]["network"], arrays)


def _widen_observations(space: Space, arrays: Arrays) -> None:
    """Add a remainder of 0 to the stored observations of each wide field."""
    wide = {name for name, leaf in space.boxes.items() if leaf.wide}
    for name, array in arrays.items():
        match = re.search(r"(?:^|/)(?:next_)?observation/(.*)", name, re.DOTALL)
        if match and match[1] in wide:
            arrays[name] = np.stack([array, np.zeros_like(array)], -1)


def _convert_normalizer(space: Space, prefix: str, arrays: Arrays) -> None:
    blank, fields = Normalizer.initial(space, enabled=True), []
    for leaf in space.boxes.values():
        old = {x: arrays.pop(f"{prefix}statistics/{leaf.name}/{x}") for x in _MOMENTS}
        if leaf.name in blank.pixels:
            arrays.update({f"{prefix}pixels/{leaf.name}/{x}": old[x] for x in _MOMENTS})
            continue
        count, mean, variance = (np.broadcast_to(old[x], leaf.shape).ravel() for x in _MOMENTS)
        scale = np.maximum(np.sqrt(variance), np.maximum(np.float32(1e-6) * abs(mean), 1e-12))
        origin = mean * leaf.wide
        scaling = Scaling(origin, mean - origin, scale, 0 * mean - _CLIP, 0 * mean + _CLIP)
        bounds = (end.ravel() - origin for end in leaf.bounds[:2])
        moments = _to_robust(count, mean - origin, variance, *bounds)
        fields.append(FieldStatistics(moments, 0 * mean, scaling))
    for name in name_arrays(fields[0]) if fields else ():
        parts = [name_arrays(field)[name] for field in fields]
        arrays[f"{prefix}numbers/{name}"] = np.concatenate(parts, dtype=np.float32)


def _to_robust(count: Any, mean: Any, variance: Any, low: Any, high: Any) -> RobustMeanStd:
    radius, zero = _RANGE_STDS * np.sqrt(variance), 0 * mean
    ends = np.clip(low, mean - radius, mean), np.clip(high, mean, mean + radius)
    varied = (count > 0) & (variance > 0)
    return RobustMeanStd(count, count, mean, variance, *ends, *ends, zero, zero, zero, varied)


def _convert_rewards(problem: Problem, network: dict[str, Any], arrays: Arrays) -> None:
    """Convert the reward statistics. An on-policy critic had none, and gets initial ones."""
    parts = {"lstm": 2, "gru": 1, None: 0}[network["recurrent"]]
    rewards = RewardTransform.initial(problem, parts * network["recurrent_size"])
    # The episodes are not known to be of equal length, so no constant is ever subtracted.
    values: dict[str, Any] = {"shortest": 1.0, "longest": 2.0}
    prefixes = [name.removesuffix("scale/count") for name in arrays if _is_critic(name, arrays)]
    if "rewards/count" in arrays:
        count, mean, variance = (arrays.pop(f"rewards/{x}") for x in _MOMENTS)
        ordinary = _to_robust(count[None], mean[None], variance[None], -np.inf, np.inf)
        prefixes = [""]
        values |= {"steps": count, "ordinary": ordinary, "mean": mean, "std": np.sqrt(variance)}
    rewards = dataclasses.replace(rewards, body=Flat.of(rewards.statistics._replace(**values), np))
    for prefix in prefixes:
        arrays.update({f"{prefix}rewards/{k}": x for k, x in name_arrays(rewards).items()})


def _is_critic(name: str, arrays: Arrays) -> bool:
    return name.endswith("/scale/count") and name.removesuffix("scale/count") + "carry" in arrays


def rollout(header: dict[str, Any], arrays: Arrays) -> None:
    """Convert a checkpoint's unfinished rollout and row of metrics."""
    progress = header.get("progress", {})
    for name, value in progress.items():
        if name.rpartition("/")[2] == "tally" or name.startswith("tallies/"):
            value.update(_missing_statistics(value["episodes"], value["lengths"]))
    for name in [name for name in progress if name.rpartition("/")[2] == "filled"]:
        collector = name.removesuffix("filled")
        progress |= {f"{collector}info": {}, f"{collector}cuts": 0}
    for interval in progress.get("recent", ()):
        interval.extend(_missing_statistics(interval[0], interval[2]).values())
    if count := sum(name.startswith("progress/lanes/") for name in arrays):
        _widen_env_states(Space(space_from_json(header["observation_space"])), count, arrays)


def _widen_env_states(space: Space, count: int, arrays: Arrays) -> None:
    """Add a remainder of 0 to a compiled environment's observations of each wide field.

    The arrays are numbered: those of the state, then the fields in order of name, then five more.
    """
    leaves = sorted(space.leaves, key=lambda leaf: leaf.name)
    for index, leaf in enumerate(leaves, count - 5 - len(leaves)):
        if leaf.name in space.boxes and space.boxes[leaf.name].wide:
            name = f"progress/lanes/{index}"
            arrays[name] = np.stack([arrays[name], np.zeros_like(arrays[name])], -1)


def _missing_statistics(episodes: int, lengths: float) -> dict[str, float]:
    """Return the episode statistics that format 1 lacked. The mean length bounds the longest."""
    unknown = math.nan if episodes else 0
    longest = math.ceil(lengths / max(episodes, 1))
    return {"squared_deviations": unknown, "terminated": unknown, "longest": longest}


def selection(header: dict[str, Any], arrays: Arrays) -> None:
    """Mark a distilled tree as trained, and turn a best policy's score into a reason.

    Checkpoints had no candidates, and need none, because `resume` then starts from the best policy.
    """
    visited = any(name.endswith("/visits") and x.any() for name, x in arrays.items())
    if visited and not header.get("steps"):
        header["updates"] = header.get("updates") or 1
    if "evaluation" in header:
        reason = f"its evaluation was {header.pop('evaluation'):.4g}"
        header.setdefault("progress", {})["best"] = {"at": header["steps"], "reason": reason}


def run_selection(header: dict[str, Any], arrays: Arrays) -> None:
    """Mark the settings of a user's own loop as unreliable: format 1 kept only its first ones."""
    if header.get("steps") is None and not header.keys() & {"distilled", "imitated"}:
        header["settings_apply"] = False


_DEFAULTS = {
    "network.activation": ["tanh"],
    "network.layer_norm": ["false"],
    "huber": ["10.0"],
    "network.hidden": ["[64, 64]"],
    "learning_rate": [
        "linear(0.001, 0.0003, 200000)",
        "exponential(0.001, 0.0002, 100000)",
        "exponential(0.001, 0.0001, 100000)",
    ],
    "gae_lambda": ["0.9"],
    "epochs": ["10"],
    "n_step": ["1", "3"],
    "target_rate": ["0.01"],
    "initial_temperature": ["0.2"],
    "target_entropy": ["-1.0"],
}
"""Format 1's defaults for the settings whose current default may differ."""


def redact_env_kwargs(header: dict[str, Any], arrays: Arrays) -> None:
    saved = header.get("env_kwargs", {})
    try:
        kwargs = ast.literal_eval(saved) if isinstance(saved, str) else saved
        header["env_kwargs"] = env_spec.encode(kwargs)
    except (AttributeError, SyntaxError, TypeError, ValueError):
        header["env_kwargs"] = dict(env_spec.UNKNOWN_ARGUMENTS)


def run_environment(header: dict[str, Any], arrays: Arrays) -> None:
    if cluster := header.get("staffing", {}).get("cluster"):
        header["staffing"]["cluster"] = redact(cluster)


def study(header: dict[str, Any], arrays: Arrays) -> None:
    """Derive a study's `env` from its label, an id or a name, and list its default settings."""
    name = header["env_name"]
    header["env"] = None if re.fullmatch(r"[\w.<>]+", name) else name
    settings = dict(flatten_settings(header["algorithm"]))
    header["left_at_default"] = [k for k, x in _DEFAULTS.items() if settings.get(k) in x]
