"""The distribution of a soft decision tree: a leaf is drawn, and then an action from it."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tropism.nn.distributions import Distribution, Product

_TINY = 1e-12
"""Its square must be a float32 too, for the second derivatives that TRPO takes."""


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
