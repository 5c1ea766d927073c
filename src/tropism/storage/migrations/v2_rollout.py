"""From format 1 to 2: the unfinished rollout and row in a checkpoint."""

import math
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.spaces.space import Space, space_from_json


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    progress = header.get("progress", {})
    for name, value in progress.items():
        if name.rpartition("/")[2] == "tally" or name.startswith("tallies/"):
            value.update(_unrecorded(value["episodes"], value["lengths"]))
    for name in [name for name in progress if name.rpartition("/")[2] == "filled"]:
        collector = name.removesuffix("filled")
        progress |= {f"{collector}info": {}, f"{collector}cuts": 0}
    for stretch in progress.get("recent", ()):
        stretch.extend(_unrecorded(stretch[0], stretch[2]).values())
    if count := sum(name.startswith("progress/lanes/") for name in arrays):
        _widen_lanes(Space(space_from_json(header["observation_space"])), count, arrays)


def _widen_lanes(space: Space, count: int, arrays: dict[str, HostArray]) -> None:
    """A compiled environment's observations of a wide field gain a remainder, which is 0.

    The arrays are numbered: the state's, the fields in the order of their names, and five more.
    """
    leaves = sorted(space.leaves, key=lambda leaf: leaf.name)
    for number, leaf in enumerate(leaves, count - 5 - len(leaves)):
        if leaf.name in space.boxes and space.boxes[leaf.name].wide:
            name = f"progress/lanes/{number}"
            arrays[name] = np.stack([arrays[name], np.zeros_like(arrays[name])], -1)


def _unrecorded(episodes: int, lengths: float) -> dict[str, float]:
    """Format 1 did not count these. The longest episode is at least as long as the mean."""
    unknown = math.nan if episodes else 0
    longest = math.ceil(lengths / max(episodes, 1))
    return {"squared_deviations": unknown, "terminated": unknown, "longest": longest}
