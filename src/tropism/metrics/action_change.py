"""Measures how much continuous actions change between steps, for the metrics of training."""

from collections.abc import Sequence

import numpy as np

from tropism.core.types import AnyArray, HostArray
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Leaf


def measured_parts(actions: ActionSpace) -> dict[Leaf, slice]:
    """Return the continuous parts and their places. The items of a set differ between steps."""
    pairs = zip(actions.leaves, actions.slices, strict=True)
    return {leaf: piece for leaf, piece in pairs if leaf.continuous and not leaf.targets}


def action_changes(parts: dict[Leaf, slice], series: AnyArray, scaled: bool) -> dict[str, AnyArray]:
    """Return each part's mean absolute change along `[time, envs, size]`, in the user's units."""
    changes, batch = {}, series.shape[:2]
    for leaf, piece in parts.items():
        values = leaf.to_user(series[..., piece].reshape(batch + leaf.shape), scaled)
        values = values.reshape(*batch, -1)
        changes[leaf.name] = abs(values[1:] - values[:-1]).sum(-1) / leaf.size
    return changes


class ChangeCounter:
    """Sums the changes over rollouts on the host, each of which continues the previous one."""

    def __init__(self, actions: ActionSpace, envs: int) -> None:
        self.parts = measured_parts(actions)
        self.last = np.zeros((envs, actions.size if self.parts else 0), np.float32)

    def add(
        self, executed: HostArray, counted: HostArray, filled: Sequence[int], scaled: bool
    ) -> dict[str, float]:
        series = np.concatenate([self.last[None], executed])
        self.last = series[filled, np.arange(len(filled))]
        changes = action_changes(self.parts, series, scaled)
        return {name: float(x[counted].sum()) for name, x in changes.items()}
