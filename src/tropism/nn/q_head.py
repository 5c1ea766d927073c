"""Values for the options of an action's discrete parts, and a head that plays the best."""

import dataclasses
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core.flat import consecutive
from tropism.nn.distributions import Deterministic, Distribution
from tropism.nn.heads import Head
from tropism.nn.layers import Dense
from tropism.nn.leaf_networks import network_for, option_table
from tropism.nn.tree import Tree
from tropism.spaces.groups import Group, groups_of, in_action_order
from tropism.spaces.leaf import Leaf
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
        return [group for group in groups_of(self.actions) if self._columns(group.leaf)]

    def _columns(self, leaf: Leaf) -> int:
        return int(leaf.option_counts(self.bins).max())

    @property
    def slices(self) -> tuple[slice, ...]:
        """The values that belong to each leaf of the action."""
        return consecutive(int(leaf.option_counts(self.bins).sum()) for leaf in self.actions.leaves)

    @property
    def width(self) -> int:
        return self.slices[-1].stop

    def tables(self, x: Float[Array, "*B width"]) -> BranchValues:
        """Arrange a vector of all options' values by group, element and option."""
        pieces = self.slices
        return [
            option_table(group.leaf.option_counts(self.bins), group.take(x, pieces), 0.0)
            for group in self._groups
        ]

    def by_name(self, tables: BranchValues) -> dict[str, Array]:
        """Return each leaf's own table."""
        return {
            leaf.name: table[..., piece, : self._columns(leaf)]
            for group, table in zip(self._groups, tables, strict=True)
            for leaf, piece in group.pieces
        }

    def centered(self, tables: BranchValues) -> BranchValues:
        """Subtract from each branch its mean over the columns of its leaf's own table."""
        found = []
        for group, table in zip(self._groups, tables, strict=True):
            columns = [np.full((x.size, 1), self._columns(x), np.float32) for x in group.members]
            found.append(table - table.sum(-1, keepdims=True) / np.concatenate(columns))
        return found

    def legal(self, mask: Bool[Array, "*B options"]) -> BranchValues:
        return [
            network_for(group.leaf).legal_options(group.mask(self.actions, mask), self.bins)
            for group in self._groups
        ]

    def best(self, values: BranchValues, mask: Array) -> Float[Array, "*B action"]:
        """Return the legal action of the highest value. Every leaf must have options."""
        parts = []
        for group, table, legal in zip(self._groups, values, self.legal(mask), strict=True):
            index = jnp.where(legal, table, -jnp.inf).argmax(-1).astype(jnp.float32)
            parts.append(network_for(group.leaf).option_to_action(index, table.shape[-1]))
        return in_action_order(self.actions, parts)

    def chosen(self, values: BranchValues, action: Array) -> list[Float[Array, "*B elements"]]:
        """Return the values of the options that the action takes."""
        found = []
        for group, table in zip(self._groups, values, strict=True):
            part, count = group.take(action, self.actions.slices), table.shape[-1]
            index = network_for(group.leaf).action_to_option(part, count)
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
    outputs_q_values: ClassVar[bool] = True

    def __init__(
        self, inputs: int, options: ActionBranches, dueling: bool, key: PRNGKeyArray
    ) -> None:
        self.output = Dense(inputs, 1 + options.width, gain=0.1, key=key)
        self.options = options
        self.dueling = dueling

    def given(self, outputs: Array, mask: Array) -> Distribution:
        return Deterministic(self.options.best(self.options.tables(outputs[..., 1:]), mask))

    @property
    def output_slices(self) -> tuple[slice, ...]:
        return tuple(slice(1 + piece.start, 1 + piece.stop) for piece in self.options.slices)

    def values(self, features: Array) -> tuple[Float[Array, "*B"], BranchValues]:
        """What all actions share, and what each option adds."""
        return self.values_given(self.output(features))

    def values_given(self, x: Array) -> tuple[Float[Array, "*B"], BranchValues]:
        """The same, from the outputs of the last layer."""
        tables = self.options.tables(x[..., 1:])
        if not self.dueling:
            return jnp.zeros(x.shape[:-1], jnp.float32), tables
        return x[..., 0], self.options.centered(tables)

    def value(self, features: Array, action: Array) -> Float[Array, "*B"]:
        shared, tables = self.values(features)
        return shared + self.options.total(tables, action)
