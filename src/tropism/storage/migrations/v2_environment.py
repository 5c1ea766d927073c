"""From format 1 to 2: the description of an environment."""

from typing import Any

from tropism.core.leaves import HostArray


def run(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass


def study(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass


def dataset(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass
