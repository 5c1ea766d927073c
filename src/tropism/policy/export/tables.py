"""The inputs of an exported policy for the sets whose size varies. docs/export.md lists them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.core.types import HostArray
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import Space
from tropism.spaces.tables import Table

UNLIMITED = 2**31 - 1
_MOST_RANDOM_ITEMS = 8


class TableInputs:
    """The names of a table's inputs, and the limits on their values."""

    def __init__(
        self,
        table: Table,
        space: Space,
        actions: ActionSpace,
        dtype: Callable[[Leaf], np.dtype[Any]],
        index_dtype: Any,
    ) -> None:
        self._dtype, self.index_dtype = dtype, index_dtype
        self.table, self.count = table, f"count.{table.name}"
        self.index = {1: f"owner.{table.name}", 2: f"links.{table.name}"}.get(len(table.indices))
        """The input that holds the rows of `outer` to which each item belongs, if any."""
        inside = (x for x in space.sets.values() if table is x.edges or table in x.children)
        self.outer = next((x.name for x in inside), None)
        axes = (axis for leaf in actions.leaves for axis in leaf.axes if axis.target == table.name)
        rooms = [axis.size - axis.extra for axis in axes]
        self.most = min(rooms, default=1 if table.single and not table.inner else UNLIMITED)

    @property
    def arrays(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape for one item and the dtype of each input, apart from the count."""
        shape = (2,) * (len(self.table.indices) - 1)
        index = {self.index: (shape, self.index_dtype)} if self.index else {}
        return index | {leaf.name: (leaf.shape, self._dtype(leaf)) for leaf in self.table.leaves}

    def presence(self, count: Array, rows: Any) -> tuple[Array, Array]:
        """Return which rows hold items, and whether the count is valid. The last row is padding."""
        used = jnp.minimum(count.clip(0, self.most), jnp.asarray(rows - 1, jnp.int32))
        return jnp.ones(rows, jnp.int32).cumsum() <= used, used == count

    def assemble(self, present: Array, outer: Array, *columns: Array) -> tuple[Array, Array]:
        """Return the stored table, and whether its indices are rows in which `outer` is true."""
        valid, arrays = jnp.array(True), list(columns)
        if self.index:
            given = arrays[0].reshape(present.shape[0], -1)
            arrays[0] = given.clip(0, jnp.maximum(outer.sum() - 1, 0))
            valid = ((arrays[0] == given) & outer.any() | ~present[:, None]).all()
        return jnp.where(present[:, None], Table.rows([present, *arrays], jnp), 0.0), valid

    def random(
        self, rng: np.random.Generator, scalings: Any, feed: Mapping[str, Any], batch: int
    ) -> dict[str, HostArray]:
        """Draw inputs like those of training, given those of the outer tables."""
        rows = int(rng.integers(1, min(self.most, _MOST_RANDOM_ITEMS) + 1))
        drawn = {self.count: rng.integers(rows + 1, size=batch)}
        if self.index:
            outer = feed[f"count.{self.outer}"]
            drawn[self.count] *= outer > 0
            shares = rng.random((*self.arrays[self.index][0], rows, batch))
            drawn[self.index] = np.sort((shares * outer).T.astype(np.int64), 1)
        for leaf in self.table.leaves:
            values = leaf.random_values(rng, batch * rows, scalings[leaf.name])
            values = values.astype(leaf.dtype).astype(self._dtype(leaf))
            drawn[leaf.name] = values.reshape(batch, rows, *leaf.shape)
        return drawn

    def stored(self, feed: Mapping[str, HostArray], episode: int) -> HostArray:
        """Return one episode's rows of the table, computed on the host."""
        count = feed[self.count][episode]
        given = {name: feed[name][episode, :count] for name in self.arrays}
        index = [given[self.index]] if self.index else []
        values = (leaf.stored(given[leaf.name]) for leaf in self.table.leaves)
        return Table.rows([np.ones(count), *index, *values], np)
