"""From format 1 to 2: an algorithm's state.

Format 1 had a mean and a variance for each field, and for the rewards. A migrated policy
standardises its inputs exactly as it did before, until its next update.
"""

import dataclasses
import re
from typing import Any

import numpy as np

from tropism.algorithms.common.rewards import RewardTransform
from tropism.core.flat import Flat
from tropism.core.robust_moments import RobustMeanStd
from tropism.core.types import HostArray
from tropism.nn.normalization import FieldStatistics, Normalizer, Scaling
from tropism.spaces.space import ActionSpace, Problem, Space, space_from_json
from tropism.storage.naming import name_arrays

Arrays = dict[str, HostArray]

_CLIP = 10.0
_RANGE_STDS = 3.0
"""Format 1 saved no range, so it is assumed to be this many standard deviations about the mean."""
_MOMENTS = ("count", "mean", "variance")


def agent(header: dict[str, Any], arrays: Arrays) -> None:
    problem = Problem(
        Space(space_from_json(header["observation_space"])),
        ActionSpace(space_from_json(header["action_space"])),
        header["envs"],
    )
    header["settings"]["network"]["missing"] = {}
    _widen_observations(problem.observations, arrays)
    for name in [name for name in arrays if name.startswith("networks/changes/statistics/")]:
        arrays[name.replace("statistics/", "", 1)] = arrays.pop(name)
    for prefix in {name.partition("statistics/observation")[0] for name in arrays} - {*arrays}:
        _convert_normalizer(problem.observations, prefix, arrays)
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
        fields.append(FieldStatistics(_to_robust(count, mean - origin, variance, *bounds), scaling))
    for name in name_arrays(fields[0]) if fields else ():
        parts = [name_arrays(field)[name] for field in fields]
        arrays[f"{prefix}numbers/{name}"] = np.concatenate(parts, dtype=np.float32)


def _to_robust(
    count: Any, mean: Any, variance: Any, low: Any = -np.inf, high: Any = np.inf
) -> RobustMeanStd:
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
        ordinary, prefixes = _to_robust(count[None], mean[None], variance[None]), [""]
        values |= {"steps": count, "ordinary": ordinary, "mean": mean, "std": np.sqrt(variance)}
    rewards = dataclasses.replace(rewards, body=Flat.of(rewards.statistics._replace(**values), np))
    for prefix in prefixes:
        arrays.update({f"{prefix}rewards/{k}": x for k, x in name_arrays(rewards).items()})


def _is_critic(name: str, arrays: Arrays) -> bool:
    return name.endswith("/scale/count") and name.removesuffix("scale/count") + "carry" in arrays
