"""Sets of items in an observation, whose items a network reads with one encoder."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Int

from tropism.spaces.leaf import Leaf, array_module
from tropism.utils.errors import TropismError


class Items(NamedTuple):
    """A batch of one set's items. Its arrays have an axis of items after the batch axes."""

    fields: Mapping[str, Any]
    present: Bool[Array, "*B items"]
    """False for padding, which follows the last item."""
    indices: dict[str, Int[Array, "*B items"]]
    """The `owner` of an item within another set's items, or an edge's `source` and `target`."""


class ItemSet:
    """A set, whose `item` is the `Space` of one item."""

    edges: "ItemSet | None" = None
    """For the nodes of a graph, its edges."""
    inner = False
    """Whether it is part of another set: its edges, or a field of its items."""

    def __init__(self, name: str, item: Any, ordered: bool) -> None:
        self.name, self.item, self.ordered = name, item, ordered

    @property
    def children(self) -> list["ItemSet"]:
        """The sets that are fields of this one's items."""
        return [table for leaf in self.item.leaves for table in leaf.own_tables]

    def unpack(self, observation: Mapping[str, Array]) -> Items:
        """Return the items of stored observations, with their fields in the stored form."""
        raise NotImplementedError


class FixedSet(ItemSet):
    """Fields that `Network.sets` declares to share a first axis of items."""

    def __init__(self, name: str, item: Any, ordered: bool, members: Sequence[Leaf]) -> None:
        super().__init__(name, item, ordered)
        self.members, self.count = tuple(members), members[0].shape[0]
        if any(leaf.shape[0] != self.count for leaf in members):
            sizes = ", ".join(f"{leaf.name} has {leaf.shape[0]}" for leaf in members)
            raise TropismError(
                f"The fields of the set {name} need the same number of items along their first "
                f"axis, but {sizes}. Make them separate sets."
            )

    def unpack(self, observation: Mapping[str, Array]) -> Items:
        first = self.members[0]
        shape = *observation[first.name].shape[: -len(first.stored_shape)], self.count
        leaves = self.item.leaves
        fields = {x.name: observation[x.name].reshape(shape + x.stored_shape) for x in leaves}
        return Items(fields, array_module(fields[first.name]).ones(shape, bool), {})


def one_item(name: str, space: Any) -> spaces.Space[Any]:
    """Return a space that holds each entry along the first axis of a field's space."""
    if isinstance(space, spaces.Box) and space.shape:
        dtype: Any = space.dtype
        return spaces.Box(np.asarray(space.low.min(0)), np.asarray(space.high.max(0)), dtype=dtype)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(space.shape[1:] or 1)
    if isinstance(space, spaces.MultiDiscrete) and (space.start == space.start[0]).all():
        counts, start = space.nvec.max(0), space.start[0]
        return (
            spaces.MultiDiscrete(counts, start=start)
            if counts.ndim
            else spaces.Discrete(counts, start=start)
        )
    raise TropismError(
        f"{name} is {space}, which has no first axis of alike items, so it cannot be in a set. "
        "Use a Box, a MultiBinary or a MultiDiscrete. A Sequence is a set by itself."
    )
