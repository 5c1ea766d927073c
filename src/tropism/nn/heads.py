"""Policy heads, which turn a network's features into a distribution over the action vector."""

import abc
from typing import Any, ClassVar, Literal, Self, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core.pytrees import consecutive
from tropism.core.types import AnyArray, Scalar
from tropism.nn.distributions import Deterministic, Distribution
from tropism.nn.joint import Mixture, Product
from tropism.nn.layers import Dense
from tropism.nn.leaf_networks import network_for
from tropism.nn.pointers import ItemOutput, option_widths
from tropism.nn.tree import Tree
from tropism.spaces.actions import ActionSpace
from tropism.spaces.groups import Group, groups_of, noise_options
from tropism.spaces.leaf import Leaf

Family = Literal["gaussian", "squashed", "beta"]


class Head(eqx.Module):
    """Maps features and an action mask, with any batch axes, to a distribution over actions."""

    output = cast(Any, None)
    """The last layer: a `Dense`, a `Tree` or an `ItemOutput`, or None in a head without one."""
    stochastic: ClassVar[bool] = False
    outputs_q_values: ClassVar[bool] = False

    def __call__(self, features: Any, mask: Array) -> Distribution:
        return self.from_outputs(self.output(features) if self.output else features, mask)

    @abc.abstractmethod
    def from_outputs(self, outputs: Array, mask: Bool[Array, "*B options"]) -> Distribution:
        """Return the distribution for these outputs of the last layer."""

    @property
    def output_slices(self) -> tuple[slice, ...]:
        """The slice of the last layer's outputs that belongs to each leaf of the action."""
        raise NotImplementedError

    def for_items(self, actions: ActionSpace, item_size: int, key: PRNGKeyArray) -> Self:
        """Return the head with a last layer that reads the items, if the action refers to any."""
        if not actions.pointers:
            return self
        kind = {"q_values": self.outputs_q_values, "dueling": getattr(self, "dueling", False)}
        output = ItemOutput(self.output, actions, self.output_slices, item_size, key, **kind)
        return eqx.tree_at(lambda head: head.output, self, output)

    def with_std(self, std: Float[AnyArray, " action"]) -> Self:
        """Set the standard deviations that are parameters of the head, if it has any."""
        return self


class UniformHead(Head):
    """Gives all legal actions the same probability, whatever the features."""

    actions: ActionSpace = eqx.field(static=True)
    bins: int | None = eqx.field(static=True, default=None)

    @property
    def noise_size(self) -> int:
        return sum(leaf.size * noise_options(leaf) for leaf in self.actions.leaves)

    def from_outputs(self, outputs: Array, mask: Array) -> Distribution:
        def uniform(group: Group) -> Distribution:
            return network_for(group.leaf).uniform(group.mask(self.actions, mask), self.bins)

        return Product(tuple(map(uniform, groups_of(self.actions))), self.actions)


class TanhHead(Head):
    """Outputs one deterministic action, all of whose parts are continuous and bounded."""

    output: Dense | Tree
    actions: ActionSpace = eqx.field(static=True)
    family: ClassVar[Family] = "squashed"

    def __init__(self, inputs: int, actions: ActionSpace, key: PRNGKeyArray) -> None:
        self.output, self.actions = Dense(inputs, actions.size, gain=0.0, key=key), actions

    @property
    def output_slices(self) -> tuple[slice, ...]:
        return self.actions.slices

    def from_outputs(self, outputs: Array, mask: Array) -> Distribution:
        return Deterministic(jnp.tanh(outputs))


class ProductHead(Head):
    """Parameterises an independent distribution for each leaf with one dense layer.

    The layer starts at zero. The first policy therefore ignores its observations, and its rollout
    can initialise the normaliser and still be exactly on-policy.

    A Gaussian's standard deviation is a parameter that starts at `std`, or an output if `std` is
    None. With `mixes`, a tree as the last layer gives a mixture over its leaves.
    """

    output: Dense | Tree
    log_std: dict[str, Float[Array, " size"]]
    """By leaf name. All items share one, if the leaf has a row for each."""
    actions: ActionSpace = eqx.field(static=True)
    family: Family = eqx.field(static=True)
    mixes: bool = eqx.field(static=True)
    stochastic: ClassVar[bool] = True

    def __init__(
        self,
        inputs: int,
        actions: ActionSpace,
        family: Family,
        std: Scalar | None,
        key: PRNGKeyArray,
        mixes: bool = True,
    ) -> None:
        self.actions, self.family, self.mixes = actions, family, mixes
        self.log_std = {
            leaf.name: jnp.full(leaf.size // (leaf.mask_size or 1), jnp.log(std), jnp.float32)
            for leaf in actions.leaves
            if leaf.continuous and family != "beta" and std is not None
        }
        self.output = Dense(inputs, self.output_slices[-1].stop, gain=0.0, key=key)

    def _parameter_count(self, leaf: Leaf) -> int:
        return 2 if leaf.continuous and not self.log_std else 1

    @property
    def output_slices(self) -> tuple[slice, ...]:
        leaves = self.actions.leaves
        return consecutive(network_for(x).output_size * self._parameter_count(x) for x in leaves)

    def __call__(self, features: Any, mask: Array) -> Distribution:
        if not (isinstance(tree := self.output, Tree) and self.mixes):
            product = self.from_outputs(self.output(features), mask)
            return product.narrowed(option_widths(self.actions, features))
        weights = tree.reach_by_level(features)[-1]
        arrays = tree.leaves(features), mask[..., None, :]
        outputs, mask = (jnp.broadcast_to(x, (*weights.shape, x.shape[-1])) for x in arrays)
        return Mixture(weights, tree.leaf_one_hot(features), self.from_outputs(outputs, mask))

    def from_outputs(self, outputs: Array, mask: Array) -> Product:
        pieces, parts = self.output_slices, []
        for group in groups_of(self.actions):
            legal, log_std = group.mask(self.actions, mask), None
            x = group.take(outputs, pieces, self._parameter_count(group.leaf))
            if group.leaf.name in self.log_std:
                log_std = jnp.concatenate([self.log_std[leaf.name] for leaf in group.members])
            parts.append(network_for(group.leaf).distribution(x, legal, self.family, log_std))
        return Product(tuple(parts), self.actions)

    def with_std(self, std: AnyArray) -> Self:
        parts = zip(self.actions.leaves, self.actions.slices, strict=True)
        log_std = {
            leaf.name: np.log(std[at].reshape(leaf.mask_size or 1, -1).max(0), dtype="f")
            for leaf, at in parts
            if leaf.name in self.log_std
        }
        return eqx.tree_at(lambda head: head.log_std, self, log_std) if log_std else self
