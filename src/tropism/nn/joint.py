"""Distributions over the whole action: a product over its leaves, and a mixture of products."""

import operator
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core.pytrees import consecutive, take
from tropism.nn.distributions import Categorical, Distribution
from tropism.spaces.actions import ActionSpace
from tropism.spaces.groups import Group, groups_of, in_action_order, most_options, noise_options

_TINY = 1e-12
"""Added before a logarithm. Its square must fit a float32 too, for TRPO's second derivatives."""


class Product(Distribution):
    """Independent distributions over an action's leaves, one for each group of similar leaves."""

    groups: tuple[Distribution, ...]
    actions: ActionSpace = eqx.field(static=True)

    @property
    def _pairs(self) -> list[tuple[Group, Distribution]]:
        return list(zip(groups_of(self.actions), self.groups, strict=True))

    @property
    def parts(self) -> tuple[Distribution, ...]:
        """A distribution for each leaf. With many leaves, `groups` compiles much faster."""
        parts = {}
        for group, dist in self._pairs:
            if len(group.members) == 1:
                parts[group.leaf_indices[0]] = dist
                continue
            for i, (leaf, piece) in zip(group.leaf_indices, group.pieces, strict=True):
                columns = [slice(most_options(leaf))] if isinstance(dist, Categorical) else []
                parts[i] = jax.tree.map(operator.itemgetter((..., piece, *columns)), dist)
        return tuple(parts[i] for i in range(len(parts)))

    def narrowed(self, widths: Mapping[str, int]) -> Self:
        """Keep only this many first options of the named choices, whose other ones are illegal."""
        groups = list(self.groups)
        for i, group in enumerate(groups_of(self.actions)):
            if width := widths.get(group.leaf.name):
                groups[i] = jax.tree.map(operator.itemgetter((..., slice(width))), groups[i])
        return type(self)(tuple(groups), self.actions)

    def probabilities_by_leaf(self) -> dict[str, Array]:
        parts: Any = zip(self.actions.leaves, self.parts, strict=True)
        return {leaf.name: part.probabilities for leaf, part in parts if part.discrete}

    @property
    def size(self) -> int:
        return self.actions.size

    @property
    def _noise_sizes(self) -> list[int]:
        """The noise size of each leaf on its own, so that grouping does not change the samples."""
        sizes = [leaf.size * noise_options(leaf) for leaf in self.actions.leaves]
        for group, dist in self._pairs:
            for i in () if isinstance(dist, Categorical) else group.leaf_indices:
                sizes[i] *= dist.noise_size // dist.size
        return sizes

    @property
    def noise_size(self) -> int:
        return sum(self._noise_sizes)

    def split_noise(self, noise: Array) -> list[Array]:
        """Return the noise from which each of the `groups` draws its share of a sample."""
        pieces, noises = consecutive(self._noise_sizes), []
        for group, dist in self._pairs:
            if isinstance(dist, Categorical):
                # A padding option is illegal, so it may reuse another option's noise.
                options = np.arange(noise_options(group.leaf))
                members = zip(group.members, group.indices(pieces), strict=True)
                tables = [i.reshape(x.size, -1).take(options, 1, mode="clip") for x, i in members]
                noises.append(take(noise, np.concatenate(tables).ravel()))
            else:
                noises.append(group.take(noise, pieces, dist.noise_size // dist.size))
        return noises

    def sample(self, noise: Array) -> Array:
        pieces = zip(self.groups, self.split_noise(noise), strict=True)
        return in_action_order(self.actions, [dist.sample(part) for dist, part in pieces])

    def mode(self) -> Array:
        return in_action_order(self.actions, [dist.mode() for dist in self.groups])

    def log_prob(self, action: Array) -> Array:
        slices = self.actions.slices
        return _sum([dist.log_prob(group.take(action, slices)) for group, dist in self._pairs])

    def entropy(self) -> Array:
        return _sum([dist.entropy() for dist in self.groups])

    def kl(self, other: Self) -> Array:
        return _sum([a.kl(b) for a, b in zip(self.groups, other.groups, strict=True)])


def _sum(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


class Mixture(Distribution):
    """A mixture over a tree's leaves. Bounds replace its entropy and KL, which are intractable.

    The entropy is the weighted mean over leaves: a lower bound, which does not reward uncertain
    gates. The KL divergence is that of the joint distribution of leaf and action: an upper bound.
    """

    weights: Float[Array, "*B leaves"]
    best: Float[Array, "*B leaves"]
    """A one-hot vector for the leaf that a deterministic policy follows."""
    leaves: Product
    """The distributions of the tree's leaves, which are its last batch axis."""

    @property
    def size(self) -> int:
        return self.leaves.size

    @property
    def noise_size(self) -> int:
        return 1 + self.leaves.noise_size

    def probabilities_by_leaf(self) -> dict[str, Array]:
        tables = self.leaves.probabilities_by_leaf().items()
        return {k: (self.weights[..., None, None] * x).sum(-3) for k, x in tables}

    def _select_leaf(self, leaf: Array) -> Product:
        def pick(x: Array) -> Array:
            chosen = leaf.reshape(leaf.shape + (1,) * (x.ndim - leaf.ndim))
            return (x * chosen).sum(leaf.ndim - 1).astype(x.dtype)

        return jax.tree.map(pick, self.leaves)

    def sample(self, noise: Array) -> Array:
        # Inverse transform sampling, which never picks a leaf of weight 0.
        total = self.weights.cumsum(-1)
        passed = (total >= noise[..., :1] * total[..., -1:]) & (self.weights > 0)
        leaf = jax.nn.one_hot(passed.argmax(-1), passed.shape[-1], dtype=jnp.float32)
        return self._select_leaf(leaf).sample(noise[..., 1:])

    def mode(self) -> Array:
        return self._select_leaf(self.best).mode()

    def log_prob(self, action: Array) -> Array:
        joint = jnp.log(self.weights + _TINY) + self.leaves.log_prob(action[..., None, :])
        return jax.nn.logsumexp(joint, -1)

    def entropy(self) -> Array:
        return (self.weights * self.leaves.entropy()).sum(-1)

    def kl(self, other: Self) -> Array:
        routing = jnp.log(self.weights + _TINY) - jnp.log(other.weights + _TINY)
        return (self.weights * (routing + self.leaves.kl(other.leaves))).sum(-1)
