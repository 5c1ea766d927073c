"""A set whose size varies, stored as one float32 array with a row for each item."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.core.pytrees import consecutive
from tropism.core.types import AnyArray
from tropism.spaces.leaf import Leaf, all_true, as_numeric
from tropism.spaces.sets import Items, ItemSet
from tropism.utils import limits
from tropism.utils.errors import TropismError

Checks = list[Array] | None
"""In compiled code, which cannot raise, the list to which validity flags are added. Else None."""
Columns = tuple[int, Sequence[Any]]
"""A number of items, and for each leaf of the item a sequence of its values."""


class Table(ItemSet):
    """A row holds a 1, the item's `indices`, and its leaves' stored values. Padding is zeros.

    A set within the items has a table of its own, whose `owner` index is the row of this one.
    """

    def __init__(
        self, name: str, item: Any, indices: tuple[str, ...], *, ordered: bool, single: bool = False
    ) -> None:
        """With `single`, a value has at most one item."""
        super().__init__(name, item, ordered)
        self.indices, self.inner, self.single = indices, bool(indices), single
        self.leaves: list[Leaf] = [leaf for leaf in item.leaves if not leaf.tables]
        sizes = [1 + len(indices), *(math.prod(leaf.stored_shape) for leaf in self.leaves)]
        self._columns, self.width = consecutive(sizes)[1:], sum(sizes)

    @property
    def tables(self) -> tuple["Table", ...]:
        """This table, and then all those within its items."""
        return self, *(table for leaf in self.item.leaves for table in leaf.tables)

    def columns(self, value: Any, *, stacked: bool) -> Columns:
        """Split a user's items by leaf. They may be listed one by one, or stacked by field."""
        item = self.item
        if hasattr(value, "keys") and not len(value):
            return 0, [()] * len(item.leaves)
        if hasattr(value, "columns") and not isinstance(item.tree, dict):  # A data frame.
            value = value.to_numpy()
            value = value[:, 0] if value.shape[1] == 1 and not item.leaves[0].shape else value
            stacked = False
        listed = isinstance(value, list) and all(isinstance(x, tuple) for x in value)
        by_field = (
            isinstance(item.tree, tuple) and stacked and not listed and _length(self.name, value)
        )
        if item.nested and (by_field or hasattr(value, "keys")):
            parts = item.split(value)
            counts = {x.name: _length(x.name, p) for x, p in zip(item.leaves, parts, strict=True)}
            if len(set(counts.values())) > 1:
                raise TropismError(f"The fields of {self.name} need one length, but have {counts}.")
            return max(counts.values(), default=0), parts
        count = _length(self.name, value)
        self._require_within_limit(count)
        if not (item.nested and count):
            return count, [value] * len(item.leaves)
        parts = []
        try:
            for one in value:
                parts.append(item.split(one))
        except TropismError as error:
            raise TropismError(f"In item {len(parts)}, {error}") from None
        return count, list(zip(*parts, strict=True))

    def read(
        self, groups: Sequence[Columns], checks: Checks, links: Sequence[AnyArray] = ()
    ) -> list[AnyArray]:
        """Validate the items of each owner, and return an array for each of `tables`."""
        counts, parts = [count for count, _ in groups], groups[0][1] if groups else ()
        self._require_within_limit(total := sum(counts))
        if len(groups) != 1:
            parts = [[x for _, p in groups for x in p[i]] for i in range(len(self.item.leaves))]
        indices = [np.repeat(np.arange(len(groups)), counts)] if "owner" in self.indices else links
        stored, inner = [], []
        for leaf, values in zip(self.item.leaves, parts, strict=True):
            if leaf.tables:
                inner += leaf.read_tables(list(values), checks)
            else:
                stored.append(_read_column(leaf, values, total, checks))
        xp = np if checks is None else jnp
        return [self.rows([xp.ones(total, np.float32), *indices, *stored], xp), *inner]

    @staticmethod
    def rows(columns: Sequence[AnyArray], xp: Any) -> AnyArray:
        """Join the flags of presence, the indices and the leaves' stored values."""
        flat = [x.reshape(x.shape[0], math.prod(x.shape[1:])) for x in columns]
        return xp.concatenate(flat, 1, dtype=np.float32)

    def _require_within_limit(self, count: int) -> None:
        limits.require_at_most(f"Items in {self.name}", count, limits.ITEMS, "Observe fewer.")

    def unpack(self, observation: Mapping[str, Array]) -> Items:
        rows = observation[self.name]
        fields = {
            leaf.name: rows[..., at].reshape(rows.shape[:-1] + leaf.stored_shape)
            for leaf, at in zip(self.leaves, self._columns, strict=True)
        }
        indices = {name: rows[..., i].astype(jnp.int32) for i, name in enumerate(self.indices, 1)}
        return Items(fields, rows[..., 0] > 0, indices)


def _length(name: str, value: Any) -> int:
    if (
        isinstance(value, str | bytes | Mapping)
        or not hasattr(value, "__len__")
        or not getattr(value, "ndim", 1)
    ):
        raise TropismError(f"{name} must be a sequence of items, got {reprlib.repr(value)}.")
    return len(value)


def _read_column(leaf: Leaf, values: Any, count: int, checks: Checks) -> AnyArray:
    """Validate one leaf's values for all the items, and return their stored form."""
    xp: Any = np if checks is None else jnp
    if not count:
        return xp.zeros((0, *leaf.stored_shape), np.float32)
    try:
        array = as_numeric(leaf.name, values, xp)
    except TropismError:  # The values are ragged, or one of them has a message of its own.
        array = None
    if array is None or array.shape[1:] != leaf.shape:
        array = xp.stack([_item_array(leaf, x, i, xp) for i, x in enumerate(values)])
    accepted = leaf.accepts(array)
    if checks is not None:
        checks.append(jnp.all(accepted))
    elif not all_true(accepted):
        index = int(accepted.reshape(count, -1).all(1).argmin())
        message = leaf.bad_value_message(reprlib.repr(array[index].tolist()))
        raise TropismError(f"In item {index}, {message}")
    return leaf.stored(array)


def _item_array(leaf: Leaf, value: Any, index: int, xp: Any) -> AnyArray:
    try:
        return leaf.to_array(value, xp)
    except TropismError as error:
        raise TropismError(f"In item {index}, {error}") from None
