"""A check that settings fit in RAM or device memory, made before anything is allocated."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from tropism.utils.errors import TropismError
from tropism.utils.limits import host_memory


class MemoryNeed(NamedTuple):
    """The bytes that one part of the work takes, and the setting that lowers them."""

    size: int
    what: str
    setting: str


def bytes_of(shapes: Any) -> int:
    """Return the bytes of a tree of arrays, which may be given by their shapes alone."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def activation_bytes(networks: Any) -> int:
    """Return the bytes that one example takes in the widest layer of these networks."""
    return 4 * max((x.shape[1] for x in jax.tree.leaves(networks) if x.ndim == 2), default=0)


def require_fits(needs: Sequence[MemoryNeed], device: Any, runs: int = 1) -> None:
    """Raise an error that names the largest need, if the device cannot hold them all."""
    needed = runs * sum(need.size for need in needs)
    available = (device.memory_stats() or {}).get("bytes_limit") or host_memory()
    if needed > available:
        size, what, setting = max(needs)
        advice = f"Lower {setting}, or train fewer at once." if runs > 1 else f"Lower {setting}."
        raise TropismError(
            f"These settings need at least {needed:,} bytes of memory, {runs * size:,} of them for "
            f"{what}, and there are {available:,}. {advice}"
        )
