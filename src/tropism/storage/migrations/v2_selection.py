"""From format 1 to 2: the choice of a run's best policy."""

from typing import Any

from tropism.core.leaves import HostArray


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    """A run's best policy had only its score. A checkpoint had no candidates, and needs none."""
    if "evaluation" in header:
        reason = f"its evaluation was {header.pop('evaluation'):.4g}"
        header.setdefault("progress", {})["best"] = {"at": header["steps"], "reason": reason}


def run(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    pass
