"""From format 1 to 2: the unfinished rollout and row of metrics in a checkpoint."""

import math
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.spaces.space import Space, space_from_json


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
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


def _widen_env_states(space: Space, count: int, arrays: dict[str, HostArray]) -> None:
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
