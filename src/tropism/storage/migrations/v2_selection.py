"""From format 1 to 2: the choice of a run's best policy."""

from typing import Any

from tropism.core.types import HostArray


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    """Mark a distilled tree as trained, and turn a best policy's score into a reason.

    Checkpoints had no candidates, and need none, because `resume` then starts from the best policy.
    """
    visited = any(name.endswith("/visits") and x.any() for name, x in arrays.items())
    if visited and not header.get("steps"):
        header["updates"] = header.get("updates") or 1
    if "evaluation" in header:
        reason = f"its evaluation was {header.pop('evaluation'):.4g}"
        header.setdefault("progress", {})["best"] = {"at": header["steps"], "reason": reason}


def run(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    """Mark the settings of a user's own loop as unreliable: format 1 kept only its first ones."""
    if header.get("steps") is None and not header.keys() & {"distilled", "imitated"}:
        header["settings_apply"] = False
