"""From format 1 to 2: an algorithm's state.

Format 1 had a mean and a variance for each field, and for the rewards. The policy that comes of
this migration standardises its inputs exactly as it did, until it next learns.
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
_REACH = 3.0
"""The range of the values was not kept. It is taken to be this many deviations about the mean."""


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
        _normalizer(problem.observations, prefix, arrays)
    _rewards(problem, header["settings"]["network"], arrays)


def _widen_observations(space: Space, arrays: Arrays) -> None:
    """Stored observations of a wide field gain a remainder, which is 0."""
    wide = {name for name, leaf in space.boxes.items() if leaf.wide}
    for name, array in arrays.items():
        found = re.search(r"(?:^|/)(?:next_)?observation/(.*)", name, re.DOTALL)
        if found and found[1] in wide:
            arrays[name] = np.stack([array, np.zeros_like(array)], -1)


def _normalizer(space: Space, prefix: str, arrays: Arrays) -> None:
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
        fields.append(FieldStatistics(_robust(count, mean - origin, variance, *bounds), scaling))
    for name in name_arrays(fields[0]) if fields else ():
        parts = [name_arrays(field)[name] for field in fields]
        arrays[f"{prefix}numbers/{name}"] = np.concatenate(parts, dtype=np.float32)


_MOMENTS = ("count", "mean", "variance")


def _robust(
    count: Any, mean: Any, variance: Any, low: Any = -np.inf, high: Any = np.inf
) -> RobustMeanStd:
    reach, zero = _REACH * np.sqrt(variance), 0 * mean
    ends = np.clip(low, mean - reach, mean), np.clip(high, mean, mean + reach)
    varied = (count > 0) & (variance > 0)
    return RobustMeanStd(count, count, mean, variance, *ends, *ends, zero, zero, zero, varied)


def _rewards(problem: Problem, network: dict[str, Any], arrays: Arrays) -> None:
    """An on-policy critic had no statistics of the rewards, and now starts to keep them."""
    parts = {"lstm": 2, "gru": 1, None: 0}[network["recurrent"]]
    rewards = RewardTransform.initial(problem, parts * network["recurrent_size"])
    # The lengths of its episodes are not known to be equal, so no constant is ever subtracted.
    found: dict[str, Any] = {"shortest": 1.0, "longest": 2.0}
    prefixes = [name.removesuffix("scale/count") for name in arrays if _is_critic(name, arrays)]
    if "rewards/count" in arrays:
        count, mean, variance = (arrays.pop(f"rewards/{x}") for x in _MOMENTS)
        ordinary, prefixes = _robust(count[None], mean[None], variance[None]), [""]
        found |= {"steps": count, "ordinary": ordinary, "mean": mean, "std": np.sqrt(variance)}
    rewards = dataclasses.replace(rewards, body=Flat.of(rewards.statistics._replace(**found), np))
    for prefix in prefixes:
        arrays.update({f"{prefix}rewards/{k}": x for k, x in name_arrays(rewards).items()})


def _is_critic(name: str, arrays: Arrays) -> bool:
    return name.endswith("/scale/count") and name.removesuffix("scale/count") + "carry" in arrays
