"""From a network's features to a distribution over the whole action."""

import abc
import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core.flat import consecutive
from tropism.core.types import Scalar
from tropism.nn import distributions
from tropism.nn.distributions import Distribution
from tropism.nn.joint import Mixture
from tropism.nn.layers import Dense
from tropism.nn.tree import Tree
from tropism.spaces.groups import Group, groups_of, most_options
from tropism.spaces.leaf import BoxLeaf, DiscreteLeaf, Leaf
from tropism.spaces.space import ActionSpace

Family = Literal["gaussian", "squashed", "beta"]


class Head(eqx.Module):
    """Anything that supplies a distribution over the action vector, for any batch axes."""

    @abc.abstractmethod
    def __call__(
        self, features: Float[Array, "*B size"], mask: Bool[Array, "*B options"]
    ) -> Distribution: ...


def option_table(leaf: DiscreteLeaf, x: Array, fill: float | bool) -> Array:
    """`[..., options]` as `[..., elements, most options]`, with short rows filled out."""
    counts = leaf.counts.ravel()
    widest = counts.max()
    if (counts == widest).all():
        return x.reshape(*x.shape[:-1], leaf.size, widest)
    exists = np.arange(widest) < counts[:, None]
    index = (counts.cumsum() - counts)[:, None] + np.arange(widest)
    return jnp.where(exists, x[..., np.where(exists, index, 0)], fill)


def _discrete(leaf: Leaf, logits: Array, legal: Array) -> Distribution:
    if isinstance(leaf, DiscreteLeaf):
        tables = option_table(leaf, logits, 0.0), option_table(leaf, legal, False)
        return distributions.Categorical(*tables)
    return distributions.Bernoulli(logits, legal)


class UniformHead(Head):
    """Every legal action alike, whatever the features."""

    actions: ActionSpace = eqx.field(static=True)
    bins: int | None = eqx.field(static=True, default=None)

    @property
    def noise_size(self) -> int:
        return sum(leaf.size * most_options(leaf) for leaf in self.actions.leaves)

    def __call__(self, features: Array, mask: Array) -> Distribution:
        def joined(group: Group) -> Distribution:
            leaf = group.leaf
            zeros = jnp.zeros((*mask.shape[:-1], leaf.mask_size or leaf.size), jnp.float32)
            if isinstance(leaf, BoxLeaf):
                return distributions.Uniform(zeros, self.bins)
            return _discrete(leaf, zeros, group.take(mask, self.actions.mask_slices))

        return distributions.Product(tuple(map(joined, groups_of(self.actions))), self.actions)


class TanhHead(Head):
    """One action, all of whose parts are bounded numbers."""

    output: Dense | Tree

    def __init__(self, inputs: int, actions: ActionSpace, key: PRNGKeyArray) -> None:
        self.output = Dense(inputs, actions.size, gain=0.0, key=key)

    def __call__(self, features: Array, mask: Array) -> Distribution:
        return distributions.Deterministic(jnp.tanh(self.output(features)))


class ProductHead(Head):
    """One dense layer that parameterises an independent distribution for each leaf.

    The layer starts at zero. The first policy therefore ignores its observations, and its rollout
    can warm the normaliser up and still be exactly on-policy.

    A Gaussian's deviation starts at `std` and ignores the state. With None it is an output.
    With `mixes`, a tree in the layer's place gives a mixture over its leaves.
    """

    output: Dense | Tree
    log_std: dict[str, Float[Array, " size"]]
    actions: ActionSpace = eqx.field(static=True)
    family: Family = eqx.field(static=True)
    mixes: bool = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        actions: ActionSpace,
        family: Family,
        std: Scalar | None,
        key: PRNGKeyArray,
        mixes: bool = True,
    ) -> None:
        self.actions = actions
        self.mixes = mixes
        self.family = family
        self.log_std = {
            leaf.name: jnp.full(leaf.size, jnp.log(std), jnp.float32)
            for leaf in actions.leaves
            if isinstance(leaf, BoxLeaf) and family != "beta" and std is not None
        }
        self.output = Dense(inputs, sum(map(self.output_size, actions.leaves)), gain=0.0, key=key)

    def output_size(self, leaf: Leaf) -> int:
        return leaf.mask_size or leaf.size * (1 if leaf.name in self.log_std else 2)

    def __call__(self, features: Array, mask: Array) -> Distribution:
        if not (isinstance(tree := self.output, Tree) and self.mixes):
            return self.given(self.output(features), mask)
        weights, outputs = tree.levels(features)[-1], tree.leaves(features)
        outputs, mask = (
            jnp.broadcast_to(x, (*weights.shape, x.shape[-1]))
            for x in (outputs, mask[..., None, :])
        )
        return Mixture(weights, tree.reached(features), self.given(outputs, mask))

    def given(self, outputs: Array, mask: Array) -> distributions.Product:
        """The distribution for these outputs of the last layer."""
        groups = tuple(self._joined(group, outputs, mask) for group in groups_of(self.actions))
        return distributions.Product(groups, self.actions)

    def _joined(self, group: Group, outputs: Array, mask: Array) -> Distribution:
        pieces = consecutive(map(self.output_size, self.actions.leaves))
        if not isinstance(group.leaf, BoxLeaf):
            legal = group.take(mask, self.actions.mask_slices)
            return _discrete(group.leaf, group.take(outputs, pieces), legal)
        x = group.take(outputs, pieces, blocks=1 if self.log_std else 2)
        if self.family == "beta":
            # Starts as Beta(2, 2), and grows fast enough to become as narrow as a Gaussian can.
            alpha, beta = jnp.split(1 + jax.nn.softplus(x + math.log(math.e - 1)) ** 2, 2, -1)
            return distributions.Beta(alpha, beta)
        if self.log_std:
            log_std = jnp.concatenate([self.log_std[leaf.name] for leaf in group.members])
            log_std = jnp.broadcast_to(log_std.clip(-20.0, 20.0), x.shape)
        else:
            x, log_std = jnp.split(x, 2, -1)
            log_std = log_std.clip(-10.0, 2.0)
        gaussian = distributions.Gaussian(x, log_std)
        return distributions.SquashedGaussian(gaussian) if self.family == "squashed" else gaussian
