"""The keys of an environment's `metadata` and `info` that Tropism gives a meaning."""

from collections.abc import Mapping
from typing import Any

SEED_EVERY_RESET = "seed_every_reset"
"""Whether each reset gets a seed."""
ONE_PER_PROCESS = "one_per_process"
"""Whether a process can hold only one running copy."""
UNITS = "units"
"""The unit of each field and action part, by its full name."""
SOLVER_FAILED = "solver_failed"
"""In `info`, whether the episode was cut short because the simulator failed."""


def declared(env: Any, key: str) -> Any:
    """Return what an environment, or its class, declares under a key, or else None."""
    metadata = getattr(env, "metadata", None)
    return metadata.get(key) if isinstance(metadata, Mapping) else None
