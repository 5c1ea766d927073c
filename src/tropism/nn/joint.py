"""Distributions over the whole action: a product over its leaves, and a mixture of products."""

import operator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core.flat import consecutive
from tropism.nn.distributions import Categorical, Distribution
from tropism.spaces.groups import Group, groups_of, in_action_order, most_options, take
from tropism.spaces.space import ActionSpace

_TINY = 1e-12
"""Its square must be a float32 too, for the second derivatives that TRPO takes."""


class Product(Distribution):
    """The leaves of an action are independent. Each group of like leaves is one distribution."""

    groups: tuple[Distribution, ...]
    actions: ActionSpace = eqx.field(static=True)

    @property
    def _pairs(self) -> list[tuple[Group, Distribution]]:
        return list(zip(groups_of(self.actions), self.groups, strict=True))

    @property
    def parts(self) -> tuple[Distribution, ...]:
        """A distribution for each leaf. With many leaves, `groups` compiles much faster."""
        found = {}
        for group, whole in self._pairs:
            for place, (leaf, piece) in zip(group.places, group.pieces, strict=True):
                columns = [slice(most_options(leaf))] if isinstance(whole, Categorical) else []
                found[place] = jax.tree.map(operator.itemgetter((..., piece, *columns)), whole)
        return tuple(found[place] for place in range(len(found)))

    def probabilities_by_leaf(self) -> dict[str, Array]:
        parts: Any = zip(self.actions.leaves, self.parts, strict=True)
        return {leaf.name: part.probabilities for leaf, part in parts if part.discrete}

    @property
    def size(self) -> int:
        return self.actions.size

    @property
    def _noise_sizes(self) -> list[int]:
        """Each leaf takes the noise that it would take alone, so the groups change no sample."""
        sizes = [leaf.size * most_options(leaf) for leaf in self.actions.leaves]
        for group, whole in self._pairs:
            for place in () if isinstance(whole, Categorical) else group.places:
                sizes[place] *= whole.noise_size // whole.size
        return sizes

    @property
    def noise_size(self) -> int:
        return sum(self._noise_sizes)

    def split_noise(self, noise: Array) -> list[Array]:
        """Return the noise from which each of the `groups` draws its share of a sample."""
        pieces, found = consecutive(self._noise_sizes), []
        for group, whole in self._pairs:
            if isinstance(whole, Categorical):
                # An option that only pads is illegal, so it may repeat another's noise.
                options = np.arange(most_options(group.leaf))
                tables = [
                    index.reshape(leaf.size, -1).take(options, 1, mode="clip")
                    for leaf, index in zip(group.members, group.indices(pieces), strict=True)
                ]
                found.append(take(noise, np.concatenate(tables).ravel()))
            else:
                found.append(group.take(noise, pieces, whole.noise_size // whole.size))
        return found

    def sample(self, noise: Array) -> Array:
        pieces = zip(self.groups, self.split_noise(noise), strict=True)
        return in_action_order(self.actions, [whole.sample(own) for whole, own in pieces])

    def mode(self) -> Array:
        return in_action_order(self.actions, [whole.mode() for whole in self.groups])

    def log_prob(self, action: Array) -> Array:
        slices = self.actions.slices
        return _total([whole.log_prob(group.take(action, slices)) for group, whole in self._pairs])

    def entropy(self) -> Array:
        return _total([whole.entropy() for whole in self.groups])

    def kl(self, other: Self) -> Array:
        return _total([a.kl(b) for a, b in zip(self.groups, other.groups, strict=True)])


def _total(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


class Mixture(Distribution):
    """Its entropy and divergence have no closed form, so those of the leaves stand in.

    The entropy is the leaves' mean, which is a lower bound, and does not reward blurred gates. The
    divergence is that of the pair of leaf and action, which is an upper bound.
    """

    weights: Float[Array, "*B leaves"]
    best: Float[Array, "*B leaves"]
    """1 at the leaf that a deterministic policy follows, and 0 at the others."""
    leaves: Product
    """With the leaves as its last batch axis."""

    @property
    def size(self) -> int:
        return self.leaves.size

    @property
    def noise_size(self) -> int:
        return 1 + self.leaves.noise_size

    def probabilities_by_leaf(self) -> dict[str, Array]:
        found = self.leaves.probabilities_by_leaf().items()
        return {k: (self.weights[..., None, None] * x).sum(-3) for k, x in found}

    def _at(self, leaf: Array) -> Product:
        def pick(x: Array) -> Array:
            chosen = leaf.reshape(leaf.shape + (1,) * (x.ndim - leaf.ndim))
            return (x * chosen).sum(leaf.ndim - 1).astype(x.dtype)

        return jax.tree.map(pick, self.leaves)

    def sample(self, noise: Array) -> Array:
        """By the inverse of the leaves' cumulative weights, which never yields a weight of 0."""
        total = self.weights.cumsum(-1)
        passed = (total >= noise[..., :1] * total[..., -1:]) & (self.weights > 0)
        leaf = jax.nn.one_hot(passed.argmax(-1), passed.shape[-1], dtype=jnp.float32)
        return self._at(leaf).sample(noise[..., 1:])

    def mode(self) -> Array:
        return self._at(self.best).mode()

    def log_prob(self, action: Array) -> Array:
        joint = jnp.log(self.weights + _TINY) + self.leaves.log_prob(action[..., None, :])
        return jax.nn.logsumexp(joint, -1)

    def entropy(self) -> Array:
        return (self.weights * self.leaves.entropy()).sum(-1)

    def kl(self, other: Self) -> Array:
        routing = jnp.log(self.weights + _TINY) - jnp.log(other.weights + _TINY)
        return (self.weights * (routing + self.leaves.kl(other.leaves))).sum(-1)
