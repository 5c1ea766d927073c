"""The vector that a team's critics read, and its policies do not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tropism.agent.team_layout import TeamLayout
from tropism.core.pytrees import consecutive
from tropism.core.types import HostArray
from tropism.spaces import paths
from tropism.spaces.leaf import LARGEST, Leaf
from tropism.spaces.space import MASK_KEY, Space
from tropism.utils.errors import TropismError

MOST_VALUES = 1024
"""A larger state, such as a picture, would cost more to store with every step than it is worth."""
_MOST_LISTED = 8
"""The observations of a larger group are averaged, so that no cost grows with its square."""


def _shared_leaves(space: Space) -> list[Leaf]:
    leaves = (x for x in space.plain if x in space.given and x.image_axis is None)
    return [x for x in leaves if not paths.covers(MASK_KEY, x.name)]


def _width(space: Space) -> int:
    return sum(x.mask_size if x.single_choice else x.size for x in _shared_leaves(space))


def observed_size(spaces: Sequence[Space], members: Sequence[int]) -> int:
    """Return the size of the state that is made of the observations of these groups."""
    pairs = zip(spaces, members, strict=True)
    return sum(_width(space) * (count if count <= _MOST_LISTED else 1) for space, count in pairs)


class CriticState:
    """Holds each environment's `state()`, or else its agents' latest observations."""

    def __init__(self, layout: TeamLayout, spaces: Sequence[Space], envs: int) -> None:
        self.values = np.zeros((envs, layout.state_size), np.float32)
        self._spaces, self._observed = spaces, layout.state == "observations"
        self._members = [len(x) for x in layout.groups.values()]
        self._leaves = list(map(_shared_leaves, spaces))
        groups = list(zip(spaces, self._members, strict=True))
        self._slices = consecutive(observed_size([space], [count]) for space, count in groups)
        widths = [_width(space) * self._observed for space in spaces]
        self._latest = [
            np.zeros((envs, n, x), np.float32) for n, x in zip(self._members, widths, strict=True)
        ]

    def check(self, state: HostArray | None) -> None:
        if state is None or len(state) != self.values.shape[1]:
            size = "none" if state is None else len(state)
            raise TropismError(
                f"The team's critics read {self.values.shape[1]} values from the environment's "
                f"state(), but it gave {size}. Keep its size fixed."
            )

    def set(self, states: dict[int, HostArray]) -> None:
        for env, state in states.items():
            self.values[env] = state
        if not (usable := abs(self.values) <= LARGEST).all():
            self.values[~usable] = 0

    def observe(self, group: int, columns: list[int], arrays: list[HostArray]) -> None:
        """Take in the stored observations of some columns of a group."""
        if not (self._observed and self._leaves[group]):
            return
        fields, parts = self._spaces[group].fields(arrays), []
        for leaf in self._leaves[group]:
            if leaf.single_choice:
                parts.append(fields[leaf.name].reshape(-1, 1) == np.arange(leaf.mask_size))
            else:
                x: Any = fields[leaf.name]
                if leaf.missing is not None or leaf.stored_shape != leaf.shape:
                    x = np.nan_to_num(leaf.as_floats(x))
                parts.append(x.reshape(len(columns), -1))
        latest = self._latest[group]
        latest.reshape(-1, latest.shape[-1])[columns] = np.concatenate(parts, 1)
        self._publish(group)

    def forget(self, group: int, columns: Any) -> None:
        """Clear the observations of agents that have left."""
        if self._observed and (latest := self._latest[group]).size:
            latest.reshape(-1, latest.shape[-1])[columns] = 0
            self._publish(group)

    def _publish(self, group: int) -> None:
        latest = self._latest[group]
        listed = self._members[group] <= _MOST_LISTED
        self.values[:, self._slices[group]] = (
            latest.reshape(len(latest), -1) if listed else latest.mean(1)
        )

    def arrays(self) -> dict[str, HostArray]:
        """Return the arrays that a checkpoint holds, and restores in place."""
        return {"values": self.values, **{f"latest/{i}": x for i, x in enumerate(self._latest)}}
