"""Like leaves of an action, joined so that one kernel computes them all.

XLA compiles several kernels for each array, so an action of 100 leaves would take minutes if each
were computed by itself. A group is computed as the one leaf that has all its members' elements.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tropism.core.types import AnyArray, HostArray
from tropism.spaces.leaf import BinaryLeaf, BoxLeaf, DiscreteLeaf, Leaf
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
    """Return the options of a choice's widest element, or 1 for another kind of leaf."""
    return int(leaf.counts.max()) if isinstance(leaf, DiscreteLeaf) else 1


@functools.lru_cache(maxsize=256)
def groups_of(actions: ActionSpace) -> tuple[Group, ...]:
    """Return the action's groups, in the order of their first members."""
    leaves = actions.leaves
    if len(leaves) <= _FEW:
        return tuple(_group(leaves, [place]) for place in range(len(leaves)))
    boxes, bits, choices = (
        [place for place, leaf in enumerate(leaves) if isinstance(leaf, kind)]
        for kind in (BoxLeaf, BinaryLeaf, DiscreteLeaf)
    )
    found = [sorted(places) for places in (boxes, bits, *_by_width(leaves, choices)) if places]
    return tuple(_group(leaves, places) for places in sorted(found))


def in_action_order(actions: ActionSpace, by_group: Sequence[AnyArray]) -> AnyArray:
    """Join one array `[..., elements]` for each group into an action vector."""
    order = np.concatenate(
        [x for group in groups_of(actions) for x in group.indices(actions.slices)]
    )
    return take(jnp.concatenate(by_group, -1), np.argsort(order))


def _by_width(leaves: Sequence[Leaf], choices: list[int]) -> list[list[int]]:
    """Divide the places of the choices into lists of similar width, from the widest down."""
    found: list[list[int]] = []
    widest = spare = 0
    for place in sorted(choices, key=lambda place: -most_options(leaves[place])):
        size, width = leaves[place].size, most_options(leaves[place])
        if not found or spare + size * (_PADDING * width - widest) < 0:
            found.append([])
            widest, spare = width, 0
        found[-1].append(place)
        spare += size * (_PADDING * width - widest)
    return found


def _group(leaves: Sequence[Leaf], places: list[int]) -> Group:
    members = tuple(leaves[place] for place in places)
    leaf, size = members[0], sum(member.size for member in members)
    if len(members) == 1:
        return Group(leaf, members, tuple(places))
    if isinstance(leaf, BoxLeaf):
        leaf = BoxLeaf(leaf.name, spaces.Box(-1, 1, (size,)))
    elif isinstance(leaf, BinaryLeaf):
        leaf = BinaryLeaf(leaf.name, spaces.MultiBinary(size))
    else:
        counts = [member.counts.ravel() for member in members if isinstance(member, DiscreteLeaf)]
        leaf = DiscreteLeaf(leaf.name, spaces.MultiDiscrete(np.concatenate(counts)))
    return Group(leaf, members, tuple(places))
