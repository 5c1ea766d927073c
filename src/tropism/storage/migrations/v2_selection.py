"""From format 1 to 2: the choice of a run's best policy."""

from typing import Any

from tropism.core.types import HostArray


def agent(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    """A run's best policy had only its score, and a distilled tree counted as untrained.

    A checkpoint had no candidates. It needs none, since `resume` then starts from the best policy.
    """
    visited = any(name.endswith("/visits") and x.any() for name, x in arrays.items())
    if visited and not header.get("steps"):
        header["updates"] = header.get("updates") or 1
    if "evaluation" in header:
        reason = f"its evaluation was {header.pop('evaluation'):.4g}"
        header.setdefault("progress", {})["best"] = {"at": header["steps"], "reason": reason}


def run(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    """A user's own loop kept its first settings here, even if it went on with others."""
    if header.get("steps") is None and not header.keys() & {"distilled", "imitated"}:
        header["settings_apply"] = False
