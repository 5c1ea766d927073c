"""Values for the options of an action's discrete parts, and a head that plays the best."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core.flat import consecutive
from tropism.nn.distributions import Deterministic, Distribution
from tropism.nn.heads import Head, option_table
from tropism.nn.layers import Dense
from tropism.nn.tree import Tree
from tropism.spaces.groups import Group, groups_of, in_action_order, most_options
from tropism.spaces.leaf import BinaryLeaf, BoxLeaf, DiscreteLeaf, Leaf
from tropism.spaces.space import ActionSpace

BranchValues = list[Array]
"""For each group of leaves with options, an array `[..., elements, options]`."""


@dataclasses.dataclass(frozen=True)
class ActionBranches:
    """The action as independent branches, one for each element, each with a few options.

    A bit has two options. A number has `bins`, evenly spaced over -1..1, or without them no branch.
    """

    actions: ActionSpace
    bins: int | None = None

    @property
    def _groups(self) -> list[Group]:
        return [group for group in groups_of(self.actions) if self.output_size(group.leaf)]

    def _columns(self, leaf: Leaf) -> int:
        return (
            most_options(leaf)
            if isinstance(leaf, DiscreteLeaf)
            else self.output_size(leaf) // leaf.size
        )

    def output_size(self, leaf: Leaf) -> int:
        if isinstance(leaf, BoxLeaf):
            return leaf.size * (self.bins or 0)
        return leaf.mask_size * (2 if isinstance(leaf, BinaryLeaf) else 1)

    @property
    def width(self) -> int:
        return sum(map(self.output_size, self.actions.leaves))

    def tables(self, x: Float[Array, "*B width"]) -> BranchValues:
        def of(leaf: Leaf, own: Array) -> Array:
            if isinstance(leaf, DiscreteLeaf):
                return option_table(leaf, own, 0.0)
            return own.reshape(*x.shape[:-1], leaf.size, -1)

        pieces = consecutive(map(self.output_size, self.actions.leaves))
        return [of(group.leaf, group.take(x, pieces)) for group in self._groups]

    def by_name(self, tables: BranchValues) -> dict[str, Array]:
        """Return each leaf's own table."""
        found = {}
        for group, table in zip(self._groups, tables, strict=True):
            pieces = consecutive(leaf.size for leaf in group.members)
            for leaf, piece in zip(group.members, pieces, strict=True):
                found[leaf.name] = table[..., piece, : self._columns(leaf)]
        return found

    def centered(self, tables: BranchValues) -> BranchValues:
        """Subtract from each branch its mean over the columns of its leaf's own table."""
        found = []
        for group, table in zip(self._groups, tables, strict=True):
            columns = [np.full((x.size, 1), self._columns(x), np.float32) for x in group.members]
            found.append(table - table.sum(-1, keepdims=True) / np.concatenate(columns))
        return found

    def legal(self, mask: Bool[Array, "*B options"]) -> BranchValues:
        def of(leaf: Leaf, flags: Array) -> Array:
            if isinstance(leaf, DiscreteLeaf):
                return option_table(leaf, flags, False)
            if isinstance(leaf, BinaryLeaf):
                return flags[..., None] | np.array([True, False])
            return np.ones((leaf.size, self.bins or 0), bool)  # type: ignore[return-value]

        return [
            of(group.leaf, group.take(mask, self.actions.mask_slices)) for group in self._groups
        ]

    def best(self, values: BranchValues, mask: Array) -> Float[Array, "*B action"]:
        """The legal action of the highest value. Every part must have options."""
        parts = []
        for group, table, legal in zip(self._groups, values, self.legal(mask), strict=True):
            index = jnp.where(legal, table, -jnp.inf).argmax(-1).astype(jnp.float32)
            parts.append(
                index * (2 / (table.shape[-1] - 1)) - 1
                if isinstance(group.leaf, BoxLeaf)
                else index
            )
        return in_action_order(self.actions, parts)

    def chosen(self, values: BranchValues, action: Array) -> list[Float[Array, "*B elements"]]:
        """The values of the action's options."""
        found = []
        for group, table in zip(self._groups, values, strict=True):
            index, count = group.take(action, self.actions.slices), table.shape[-1]
            if isinstance(group.leaf, BoxLeaf):
                index = ((index.clip(-1, 1) + 1) * (count - 1) / 2).round()
            found.append(jnp.where(index[..., None] == np.arange(count), table, 0.0).sum(-1))
        return found

    def regret(self, values: BranchValues, action: Array, mask: Array) -> Float[Array, "*B"]:
        """How much more than the action the best legal one is worth."""
        regret = jnp.zeros(action.shape[:-1], jnp.float32)
        parts = zip(values, self.chosen(values, action), self.legal(mask), strict=True)
        for table, chosen, legal in parts:
            regret += jnp.where(legal, table - chosen[..., None], 0.0).max(-1).sum(-1)
        return regret

    def total(self, values: BranchValues, action: Float[Array, "*B action"]) -> Float[Array, "*B"]:
        """Their sum over the branches."""
        zeros = jnp.zeros(action.shape[:-1], jnp.float32)
        return sum((x.sum(-1) for x in self.chosen(values, action)), zeros)


class QHead(Head):
    """An action's value is the sum over its branches, so the best is the best of each.

    With `dueling` (Wang et al. 2016), a state's value is added, and each branch is centred on its
    mean. Masks apply afterwards, so no value is ever infinite.
    """

    output: Dense | Tree
    options: ActionBranches = eqx.field(static=True)
    dueling: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, options: ActionBranches, dueling: bool, key: PRNGKeyArray
    ) -> None:
        self.output = Dense(inputs, 1 + options.width, gain=0.1, key=key)
        self.options = options
        self.dueling = dueling

    def __call__(self, features: Array, mask: Array) -> Distribution:
        return Deterministic(
            self.options.best(self.options.tables(self.output(features)[..., 1:]), mask)
        )

    def values(self, features: Array) -> tuple[Float[Array, "*B"], BranchValues]:
        """What all actions share, and what each option adds."""
        return self.given(self.output(features))

    def given(self, x: Array) -> tuple[Float[Array, "*B"], BranchValues]:
        """The same, from the outputs of the last layer."""
        tables = self.options.tables(x[..., 1:])
        if not self.dueling:
            return jnp.zeros(x.shape[:-1], jnp.float32), tables
        return x[..., 0], self.options.centered(tables)

    def value(self, features: Array, action: Array) -> Float[Array, "*B"]:
        shared, tables = self.values(features)
        return shared + self.options.total(tables, action)
