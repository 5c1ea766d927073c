"""From format 1 to 2: an algorithm's state and settings."""

from typing import Any

from tropism.core.leaves import HostArray


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass
