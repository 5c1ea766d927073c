"""Groups of an action's leaves of the same kind, so that one kernel computes each group.

XLA compiles several kernels for each array, so an action of 100 leaves would take minutes if each
were computed by itself. A group is computed as a single leaf with all its members' elements.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from tropism.core.pytrees import consecutive, take
from tropism.core.types import AnyArray, HostArray
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Leaf

_FEW = 8
"""Up to this many leaves are computed one by one, which saves rearranging them."""
_MAX_PADDING = 4
"""The largest factor by which padding to the widest member may multiply the options of a group."""


@dataclasses.dataclass(frozen=True)
class Group:
    """Leaves merged into one `leaf`. `leaf_indices` holds the `members`' indices in the action."""

    leaf: Leaf
    members: tuple[Leaf, ...]
    leaf_indices: tuple[int, ...]

    @property
    def pieces(self) -> Iterator[tuple[Leaf, slice]]:
        """Each member, with the slice of its elements among the group's."""
        return zip(self.members, consecutive(leaf.size for leaf in self.members), strict=True)

    def mask(self, actions: ActionSpace, mask: AnyArray) -> AnyArray:
        """Return the group's flags from the mask of the whole action."""
        return self.take(mask, actions.mask_slices)

    def take(self, x: AnyArray, pieces: Sequence[slice], blocks: int = 1) -> AnyArray:
        """Return the group's part of the last axis, in which each leaf has one of the `pieces`.

        Each piece may consist of several equal `blocks`, such as its means and then its deviations.
        The result then has the first blocks of all members, then the second ones, and so on.
        """
        if len(self.leaf_indices) == 1:
            return x[..., pieces[self.leaf_indices[0]]]
        indices = [index.reshape(blocks, index.size // blocks) for index in self.indices(pieces)]
        return take(x, np.concatenate(indices, 1).ravel())

    def indices(self, pieces: Sequence[slice]) -> list[HostArray]:
        """Return, for each member, the indices that its slice among `pieces` covers."""
        return [np.arange(pieces[i].start, pieces[i].stop) for i in self.leaf_indices]


def most_options(leaf: Leaf) -> int:
    """Return the largest number of mask flags for one element of the leaf, or 1 without any."""
    return int(leaf.option_counts().max()) if leaf.mask_size > leaf.size else 1


def noise_options(leaf: Leaf) -> int:
    """Return the noise values that a uniform draw of one element takes. A pointer takes one."""
    return 1 if leaf.targets else most_options(leaf)


@functools.lru_cache(maxsize=256)
def groups_of(actions: ActionSpace) -> tuple[Group, ...]:
    """Return the action's groups, in the order of their first members."""
    leaves = actions.leaves
    if len(leaves) <= _FEW:
        return tuple(_make_group(leaves, [i]) for i in range(len(leaves)))
    by_kind: dict[type | int, list[int]] = {}
    for i, leaf in enumerate(leaves):
        by_kind.setdefault(i if leaf.axes else type(leaf), []).append(i)
    parts = [sorted(part) for same in by_kind.values() for part in _split_by_width(leaves, same)]
    return tuple(_make_group(leaves, indices) for indices in sorted(parts))


def in_action_order(actions: ActionSpace, by_group: Sequence[AnyArray]) -> AnyArray:
    """Join one array `[..., elements]` for each group into an action vector."""
    order = [x for group in groups_of(actions) for x in group.indices(actions.slices)]
    return take(jnp.concatenate(by_group, -1), np.argsort(np.concatenate(order)))


def _split_by_width(leaves: Sequence[Leaf], indices: list[int]) -> list[list[int]]:
    """Partition leaf indices into lists with similar numbers of options, the widest first."""
    parts: list[list[int]] = []
    widest = spare = 0
    for i in sorted(indices, key=lambda i: -most_options(leaves[i])):
        size, width = leaves[i].size, most_options(leaves[i])
        if not parts or spare + size * (_MAX_PADDING * width - widest) < 0:
            parts.append([])
            widest, spare = width, 0
        parts[-1].append(i)
        spare += size * (_MAX_PADDING * width - widest)
    return parts


def _make_group(leaves: Sequence[Leaf], indices: list[int]) -> Group:
    members = tuple(leaves[i] for i in indices)
    leaf = members[0].merged(members) if len(members) > 1 else members[0]
    return Group(leaf, members, tuple(indices))
