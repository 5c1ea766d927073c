"""Packs of an observation's leaves of the same kind, which are checked and stored as one array.

Each array costs NumPy calls at every step, and XLA kernels in every program. So an observation of
many leaves is packed as it is read, and whatever follows handles a pack as a single leaf.
"""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.spaces.leaf import Leaf

_FEW = 8
"""Up to this many leaves are stored one by one, which saves rearranging them."""


class Pack:
    """Leaves merged into one `leaf`, which has the name of the first of these `members`."""

    def __init__(self, leaves: Sequence[Leaf], indices: Sequence[int]) -> None:
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for i in indices:
            by_shape.setdefault(leaves[i].shape, []).append(i)
        self.members = tuple(leaves[i] for same in by_shape.values() for i in same)
        first, self._index = self.members[0], indices[0]
        self.leaf = first.merged(self.members) if len(indices) > 1 else first
        self._same_shape = [_Stack(leaves, same) for same in by_shape.values()]

    def read(self, parts: Sequence[Any]) -> HostArray:
        """Do what `Leaf.read` does, given a user's value for each leaf of the space."""
        if len(self.members) == 1:
            return self.leaf.read(parts[self._index])
        pieces = [stack(parts) for stack in self._same_shape]
        return self.leaf.read(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))


class _Stack:
    """Joins the values of leaves of one shape into a vector, usually in a single NumPy call."""

    def __init__(self, leaves: Sequence[Leaf], indices: Sequence[int]) -> None:
        self._leaves = [leaves[i] for i in indices]
        only = slice(indices[0], indices[0] + 1)
        self._select = operator.itemgetter(*indices if len(indices) > 1 else [only])
        first = self._leaves[0]
        self._shapes = (first.shape, ()) if first.size == 1 else (first.shape,)

    def __call__(self, parts: Sequence[Any]) -> HostArray:
        values = self._select(parts)
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            array = np.array(values)
            if array.shape[1:] in self._shapes and array.dtype.kind in "biuf":
                return array.ravel()
        pairs = zip(self._leaves, values, strict=True)
        return np.concatenate([leaf.to_array(x, np).ravel() for leaf, x in pairs])


def packs_of(leaves: Sequence[Leaf]) -> tuple[Pack, ...]:
    """Return the packs of the leaves of a fixed size, in the order of their first members."""
    by_kind: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if leaf.tables:
            continue
        packs = len(leaves) > _FEW and leaf.packable
        kind = type(leaf), leaf.storage, repr(leaf.missing)
        by_kind.setdefault(kind if packs else i, []).append(i)
    return tuple(Pack(leaves, indices) for indices in by_kind.values())
