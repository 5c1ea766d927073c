"""Size limits, checked before input costs time or RAM. docs/troubleshooting.md lists them."""

import contextlib
import sys
from pathlib import Path

from tropism.utils.errors import TropismError

# Each limit is far above what real problems need.
NESTING = 32
FIELDS = 4096
NUMBERS = 2**25
"""The most elements in one observation or action. A discrete one counts once for each option."""
ITEMS = 2**17
"""The most items in one set, or edges in one graph."""
PAIRS = 2**20
"""The most pairs of options of two joint choices."""
HOST_ENVS = 4096
SETTINGS_BYTES = 2**20
LOG_BYTES = 2**29
C_STACK_BYTES = 2**22
INFO_FIELDS = 100
"""The most numeric fields of `info` in the metrics. Further ones are ignored, with no error."""


def require_at_most(what: str, count: int, limit: int, remedy: str) -> None:
    if count > limit:
        raise TropismError(f"{what}: {count:,}, and the limit is {limit:,}. {remedy}")


def host_memory() -> int:
    """Return the bytes of RAM that this process may use, given any process or container limit."""
    import psutil

    caps = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        caps.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
        with contextlib.suppress(OSError, ValueError):  # The file holds "max" if there is no limit.
            caps.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(cap for cap in caps if cap > 0)
