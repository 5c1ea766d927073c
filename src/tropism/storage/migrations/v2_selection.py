"""From format 1 to 2: the choice of a run's best policy."""

from typing import Any

from tropism.core.leaves import HostArray


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass


def run(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass
