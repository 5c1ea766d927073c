"""Limits, far above real use, beyond which input is refused before it costs time or memory.

docs/troubleshooting.md lists them. Importing this module does not import JAX.
"""

import contextlib
import sys
from pathlib import Path

from tropism.utils.errors import TropismError

NESTING = 32
FIELDS = 4096
NUMBERS = 2**25
"""In one observation or action, with a choice counted by its options."""
HOST_ENVS = 4096
SETTINGS_BYTES = 2**20
INFO_FIELDS = 100
"""Further numeric fields of `info` are not refused, but left out of the metrics."""


def require_at_most(what: str, count: int, limit: int, remedy: str) -> None:
    if count > limit:
        raise TropismError(f"{what}: {count:,}, and the limit is {limit:,}. {remedy}")


def host_memory() -> int:
    """The bytes that this process could ever have: the machine's, or less under a cap."""
    import psutil

    caps = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        caps.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
        with contextlib.suppress(OSError, ValueError):  # A container's. Without one it is "max".
            caps.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(cap for cap in caps if cap > 0)
