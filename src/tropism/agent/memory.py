"""Refuses settings that cannot fit in memory, before anything is allocated."""

import math
from typing import Any

import jax

from tropism.core.buffers import split_buffers
from tropism.core.errors import TropismError
from tropism.core.limits import host_memory
from tropism.core.spaces import Problem


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def require_memory(
    shapes: Any, problem: Problem, rollout_steps: int, kept_by: str, runs: int, device: Any
) -> None:
    """`shapes` describes an algorithm's state. The estimate is a floor: it leaves out activations.

    Each part counts twice, for its copy while it is updated or saved.
    """
    buffers, rest = split_buffers(shapes)
    leaves = problem.observations.leaves
    row = 2 * sum(leaf.size * leaf.storage.itemsize for leaf in leaves) + 4 * problem.actions.size
    parts = [
        (2 * _bytes(buffers), "the stored experience", kept_by),
        (2 * _bytes(rest), "the networks", "network.hidden or network.recurrent_size"),
        (2 * row * rollout_steps, "a rollout", "envs, rollout_steps or update_every"),
    ]
    needed = runs * sum(part[0] for part in parts)
    available = (device.memory_stats() or {}).get("bytes_limit") or host_memory()
    if needed > available:
        size, what, setting = max(parts)
        fewer = ", or train fewer at once" * (runs > 1)
        raise TropismError(
            f"These settings need at least {needed:,} bytes of memory, {runs * size:,} of them for "
            f"{what}, and there are {available:,}. Lower {setting}{fewer}."
        )
