"""Q-values for the options of an action's discrete parts, and a head that picks the best."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core.pytrees import consecutive
from tropism.nn.distributions import Deterministic, Distribution
from tropism.nn.heads import Head
from tropism.nn.layers import Dense
from tropism.nn.leaf_networks import network_for, option_table
from tropism.nn.pointers import option_widths
from tropism.nn.tree import Tree
from tropism.spaces.actions import ActionSpace
from tropism.spaces.groups import Group, groups_of, in_action_order
from tropism.spaces.leaf import Leaf

BranchValues = list[Array]
"""One array `[..., elements, options]` for each group of leaves that has options."""


@dataclasses.dataclass(frozen=True)
class ActionBranches:
    """An action as independent branches, one for each element, each with a few options.

    A binary element has two options. A continuous one has `bins` options, evenly spaced over -1..1,
    or no branch if `bins` is None.
    """

    actions: ActionSpace
    bins: int | None = None

    @property
    def _groups(self) -> list[Group]:
        return [group for group in groups_of(self.actions) if self._option_count(group.leaf)]

    def _option_count(self, leaf: Leaf) -> int:
        return int(leaf.option_counts(self.bins).max())

    @property
    def slices(self) -> tuple[slice, ...]:
        """The slice of the vector of values that belongs to each leaf of the action."""
        return consecutive(int(leaf.option_counts(self.bins).sum()) for leaf in self.actions.leaves)

    @property
    def width(self) -> int:
        return self.slices[-1].stop

    def tables(self, x: Float[Array, "*B width"]) -> BranchValues:
        """Arrange a vector of all options' values by group, element and option."""
        pieces = self.slices
        parts = ((group.leaf, group.take(x, pieces)) for group in self._groups)
        return [option_table(leaf.option_counts(self.bins), part, 0.0) for leaf, part in parts]

    def narrowed(self, tables: BranchValues, features: Any) -> BranchValues:
        """Drop the options of items beyond the capacity of the batch, which are all illegal."""
        widths = option_widths(self.actions, features)
        pairs = zip(self._groups, tables, strict=True)
        return [x[..., : widths[g.leaf.name]] if g.leaf.name in widths else x for g, x in pairs]

    def by_name(self, tables: BranchValues) -> dict[str, Array]:
        """Split the groups' tables into one table for each leaf, keyed by its name."""
        return {
            leaf.name: table[..., piece, : self._option_count(leaf)]
            for group, table in zip(self._groups, tables, strict=True)
            for leaf, piece in group.pieces
        }

    def subtract_mean(self, tables: BranchValues) -> BranchValues:
        """Subtract from each branch its mean over the columns of its leaf's own table."""
        centered = []
        for group, table in zip(self._groups, tables, strict=True):
            counts = [np.full((x.size, 1), self._option_count(x), "f") for x in group.members]
            centered.append(table - table.sum(-1, keepdims=True) / np.concatenate(counts))
        return centered

    def legal(self, mask: Bool[Array, "*B options"], values: BranchValues) -> BranchValues:
        """Flag the legal ones among the options that `values` holds."""
        flags = []
        for group, table in zip(self._groups, values, strict=True):
            legal = network_for(group.leaf).legal_options(group.mask(self.actions, mask), self.bins)
            flags.append(legal[..., : table.shape[-1]])
        return flags

    def best(self, values: BranchValues, mask: Array) -> Float[Array, "*B action"]:
        """Return the legal action of the highest value. Every leaf must have options."""
        parts = []
        for group, table, legal in zip(self._groups, values, self.legal(mask, values), strict=True):
            index = jnp.where(legal, table, -jnp.inf).argmax(-1).astype(jnp.float32)
            parts.append(network_for(group.leaf).option_to_action(index, table.shape[-1]))
        return in_action_order(self.actions, parts)

    def chosen_values(self, values: BranchValues, action: Array) -> list[Float[Array, "*B branch"]]:
        """Return the values of the options that the action takes."""
        chosen = []
        for group, table in zip(self._groups, values, strict=True):
            part, count = group.take(action, self.actions.slices), table.shape[-1]
            index = network_for(group.leaf).action_to_option(part, count)
            chosen.append(jnp.where(index[..., None] == np.arange(count), table, 0.0).sum(-1))
        return chosen

    def regret(self, values: BranchValues, action: Array, mask: Array) -> Float[Array, "*B"]:
        """Return the value of the best legal action minus the value of `action`."""
        regret = jnp.zeros(action.shape[:-1], jnp.float32)
        parts = zip(
            values, self.chosen_values(values, action), self.legal(mask, values), strict=True
        )
        for table, chosen, legal in parts:
            regret += jnp.where(legal, table - chosen[..., None], 0.0).max(-1).sum(-1)
        return regret

    def total(self, values: BranchValues, action: Float[Array, "*B action"]) -> Float[Array, "*B"]:
        """Return the sum over branches of the values of the options that the action takes."""
        zeros = jnp.zeros(action.shape[:-1], jnp.float32)
        return sum((x.sum(-1) for x in self.chosen_values(values, action)), zeros)


class QHead(Head):
    """Outputs Q-values as a sum over branches, so the greedy action maximises each branch.

    With `dueling` (Wang et al. 2016), a state value is added, and each branch is centred on its
    mean. Masks apply afterwards, so no value is ever infinite.
    """

    output: Dense | Tree
    gain: Float[Array, ""] | None
    """A factor on the state value, which sums many rewards. No optimiser changes it."""
    branches: ActionBranches = eqx.field(static=True)
    dueling: bool = eqx.field(static=True)
    outputs_q_values: ClassVar[bool] = True

    def __init__(
        self,
        inputs: int,
        branches: ActionBranches,
        dueling: bool,
        key: PRNGKeyArray,
        gain: bool = False,
    ) -> None:
        self.output = Dense(inputs, 1 + branches.width, gain=0.1, key=key)
        self.gain = jnp.ones((), jnp.float32) if gain and dueling else None
        self.branches, self.dueling = branches, dueling

    def __call__(self, features: Any, mask: Array) -> Distribution:
        tables = self.branches.tables(self.output(features)[..., 1:])
        return Deterministic(self.branches.best(self.branches.narrowed(tables, features), mask))

    def from_outputs(self, outputs: Array, mask: Array) -> Distribution:
        return Deterministic(self.branches.best(self.branches.tables(outputs[..., 1:]), mask))

    @property
    def output_slices(self) -> tuple[slice, ...]:
        return tuple(slice(1 + piece.start, 1 + piece.stop) for piece in self.branches.slices)

    def values(self, features: Any) -> tuple[Float[Array, "*B"], BranchValues]:
        """Return the state value (0 without `dueling`) and the value that each option adds."""
        return self.values_from_outputs(self.output(features), features)

    def values_from_outputs(
        self, x: Array, features: Any = None
    ) -> tuple[Float[Array, "*B"], BranchValues]:
        """Return the state value and the options' values, given the last layer's outputs."""
        tables = self.branches.tables(x[..., 1:])
        tables = tables if features is None else self.branches.narrowed(tables, features)
        if not self.dueling:
            return jnp.zeros(x.shape[:-1], jnp.float32), tables
        gain = 1.0 if self.gain is None else jax.lax.stop_gradient(self.gain)
        return gain * x[..., 0], self.branches.subtract_mean(tables)

    def value(self, features: Array, action: Array) -> Float[Array, "*B"]:
        state_value, tables = self.values(features)
        return state_value + self.branches.total(tables, action)
