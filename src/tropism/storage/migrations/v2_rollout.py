"""From format 1 to 2: the unfinished rollout and row in a checkpoint."""

import math
from typing import Any

from tropism.core.leaves import HostArray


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


def _unrecorded(episodes: int, lengths: float) -> dict[str, float]:
    """Format 1 did not count these. The longest episode is at least as long as the mean."""
    unknown = math.nan if episodes else 0
    longest = math.ceil(lengths / max(episodes, 1))
    return {"squared_deviations": unknown, "terminated": unknown, "longest": longest}
