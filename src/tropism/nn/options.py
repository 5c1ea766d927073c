"""Values for the options of an action's discrete parts, and a head that plays the best."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core.distributions import Certain, Distribution
from tropism.core.leaves import Bits, Box, Choice, Leaf
from tropism.core.spaces import ActionSpace, consecutive
from tropism.nn.heads import Head, option_table
from tropism.nn.layers import Dense
from tropism.nn.tree import Tree

Tables = list[Array]
"""For each leaf with options, an array `[..., elements, options]`."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The action as independent branches, one for each element, each with a few options.

    A bit has two options. A number has `bins`, evenly spaced over -1..1, or without them no branch.
    """

    actions: ActionSpace
    bins: int | None = None

    @property
    def _parts(self) -> list[tuple[Leaf, slice, slice]]:
        parts = zip(self.actions.leaves, self.actions.slices, self.actions.mask_slices, strict=True)
        return [part for part in parts if self.bins or not isinstance(part[0], Box)]

    @property
    def names(self) -> list[str]:
        return [leaf.name for leaf, _, _ in self._parts]

    def width_of(self, leaf: Leaf) -> int:
        if isinstance(leaf, Box):
            return leaf.size * (self.bins or 0)
        return leaf.mask_size * (2 if isinstance(leaf, Bits) else 1)

    @property
    def width(self) -> int:
        return sum(self.width_of(leaf) for leaf, _, _ in self._parts)

    def tables(self, x: Float[Array, "*B width"]) -> Tables:
        leaves = [leaf for leaf, _, _ in self._parts]
        return [
            option_table(leaf, x[..., piece], 0.0)
            if isinstance(leaf, Choice)
            else x[..., piece].reshape(*x.shape[:-1], leaf.size, -1)
            for leaf, piece in zip(leaves, consecutive(map(self.width_of, leaves)), strict=True)
        ]

    def legal(self, mask: Bool[Array, "*B options"]) -> Tables:
        def of(leaf: Leaf, flags: Array) -> Array:
            if isinstance(leaf, Choice):
                return option_table(leaf, flags, False)
            if isinstance(leaf, Bits):
                return flags[..., None] | np.array([True, False])
            return np.ones((leaf.size, self.bins or 0), bool)  # type: ignore[return-value]

        return [of(leaf, mask[..., piece]) for leaf, _, piece in self._parts]

    def best(self, values: Tables, mask: Array) -> Float[Array, "*B action"]:
        """The legal action of the highest value. Every part must have options."""
        parts = []
        for (leaf, _, _), table, legal in zip(self._parts, values, self.legal(mask), strict=True):
            index = jnp.where(legal, table, -jnp.inf).argmax(-1).astype(jnp.float32)
            parts.append(
                index * (2 / (table.shape[-1] - 1)) - 1 if isinstance(leaf, Box) else index
            )
        return jnp.concatenate(parts, -1)

    def chosen(self, values: Tables, action: Array) -> list[Float[Array, "*B elements"]]:
        """The values of the action's options."""
        found = []
        for (leaf, piece, _), table in zip(self._parts, values, strict=True):
            index, count = action[..., piece], table.shape[-1]
            if isinstance(leaf, Box):
                index = ((index.clip(-1, 1) + 1) * (count - 1) / 2).round()
            found.append(jnp.where(index[..., None] == np.arange(count), table, 0.0).sum(-1))
        return found

    def total(self, values: Tables, action: Float[Array, "*B action"]) -> Float[Array, "*B"]:
        """Their sum over the branches."""
        zeros = jnp.zeros(action.shape[:-1], jnp.float32)
        return sum((x.sum(-1) for x in self.chosen(values, action)), zeros)


class QHead(Head):
    """An action's value is the sum over its branches, so the best is the best of each.

    With `dueling` (Wang et al. 2016), a state's value is added, and each branch is centred on its
    mean. Masks apply afterwards, so no value is ever infinite.
    """

    output: Dense | Tree
    options: Options = eqx.field(static=True)
    dueling: bool = eqx.field(static=True)

    def __init__(self, inputs: int, options: Options, dueling: bool, key: PRNGKeyArray) -> None:
        self.output = Dense(inputs, 1 + options.width, gain=0.1, key=key)
        self.options = options
        self.dueling = dueling

    def __call__(self, features: Array, mask: Array) -> Distribution:
        return Certain(self.options.best(self.options.tables(self.output(features)[..., 1:]), mask))

    def values(self, features: Array) -> tuple[Float[Array, "*B"], Tables]:
        """What all actions share, and what each option adds."""
        return self.given(self.output(features))

    def given(self, x: Array) -> tuple[Float[Array, "*B"], Tables]:
        """The same, from the outputs of the last layer."""
        tables = self.options.tables(x[..., 1:])
        if not self.dueling:
            return jnp.zeros(x.shape[:-1], jnp.float32), tables
        return x[..., 0], [table - table.mean(-1, keepdims=True) for table in tables]

    def value(self, features: Array, action: Array) -> Float[Array, "*B"]:
        shared, tables = self.values(features)
        return shared + self.options.total(tables, action)
