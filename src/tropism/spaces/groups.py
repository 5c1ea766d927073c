"""Like leaves of an action, joined so that one kernel computes them all.

XLA compiles several kernels for each array, so an action of 100 leaves would take minutes if each
were computed by itself. A group is computed as the one leaf that has all its members' elements.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from tropism.core.flat import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import ActionSpace

_FEW = 8
"""Up to this many leaves are computed one by one, which saves rearranging them."""
_PADDING = 4
"""Choices are joined while padding them to the widest multiplies their options by at most this."""


@dataclasses.dataclass(frozen=True)
class Group:
    """`leaf` has the elements of all the `members`, whose places in the action are `places`."""

    leaf: Leaf
    members: tuple[Leaf, ...]
    places: tuple[int, ...]

    @property
    def pieces(self) -> Iterator[tuple[Leaf, slice]]:
        """Each member, with the slice of its elements among the group's."""
        return zip(self.members, consecutive(leaf.size for leaf in self.members), strict=True)

    def mask(self, actions: ActionSpace, mask: AnyArray) -> AnyArray:
        """Return the group's flags from the mask of the whole action."""
        return self.take(mask, actions.mask_slices)

    def take(self, x: AnyArray, pieces: Sequence[slice], blocks: int = 1) -> AnyArray:
        """Return the group's share of a last axis that has one of the `pieces` for each leaf.

        Each piece may consist of several equal `blocks`, such as its means and then its deviations.
        The result then has the first blocks of all members, then the second ones, and so on.
        """
        if len(self.places) == 1:
            return x[..., pieces[self.places[0]]]
        own = [index.reshape(blocks, index.size // blocks) for index in self.indices(pieces)]
        return take(x, np.concatenate(own, 1).ravel())

    def indices(self, pieces: Sequence[slice]) -> list[HostArray]:
        """Return the indices in each member's piece."""
        return [np.arange(pieces[place].start, pieces[place].stop) for place in self.places]


def take(x: AnyArray, index: HostArray) -> AnyArray:
    """Return `x[..., index]`, as a slice if the indices are consecutive."""
    start = int(index[0]) if index.size else 0
    if (np.diff(index) == 1).all():
        return x[..., start : start + index.size]
    return x[..., index]


def most_options(leaf: Leaf) -> int:
    """Return the most mask flags that one element of the leaf has, or 1 if it has none."""
    return int(leaf.option_counts().max()) if leaf.mask_size > leaf.size else 1


@functools.lru_cache(maxsize=256)
def groups_of(actions: ActionSpace) -> tuple[Group, ...]:
    """Return the action's groups, in the order of their first members."""
    leaves = actions.leaves
    if len(leaves) <= _FEW:
        return tuple(_group(leaves, [place]) for place in range(len(leaves)))
    by_kind: dict[type, list[int]] = {}
    for place, leaf in enumerate(leaves):
        by_kind.setdefault(type(leaf), []).append(place)
    found = [sorted(part) for places in by_kind.values() for part in _by_width(leaves, places)]
    return tuple(_group(leaves, places) for places in sorted(found))


def in_action_order(actions: ActionSpace, by_group: Sequence[AnyArray]) -> AnyArray:
    """Join one array `[..., elements]` for each group into an action vector."""
    order = np.concatenate(
        [x for group in groups_of(actions) for x in group.indices(actions.slices)]
    )
    return take(jnp.concatenate(by_group, -1), np.argsort(order))


def _by_width(leaves: Sequence[Leaf], places: list[int]) -> list[list[int]]:
    """Divide the places into lists of similar width, from the widest down."""
    found: list[list[int]] = []
    widest = spare = 0
    for place in sorted(places, key=lambda place: -most_options(leaves[place])):
        size, width = leaves[place].size, most_options(leaves[place])
        if not found or spare + size * (_PADDING * width - widest) < 0:
            found.append([])
            widest, spare = width, 0
        found[-1].append(place)
        spare += size * (_PADDING * width - widest)
    return found


def _group(leaves: Sequence[Leaf], places: list[int]) -> Group:
    members = tuple(leaves[place] for place in places)
    leaf = members[0].merged(members) if len(members) > 1 else members[0]
    return Group(leaf, members, tuple(places))
