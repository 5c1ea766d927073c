"""From format 1 to 2: the unfinished rollout and row in a checkpoint."""

from typing import Any

from tropism.core.leaves import HostArray


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass
