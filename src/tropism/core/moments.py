"""Means and variances that ignore padding, for one batch or running over many."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tropism.core.types import Scalar


def mean(x: Float[Array, "*B"], valid: Bool[Array, "*B"]) -> Float[Array, ""]:
    """Return the mean of the valid elements, or 0 if there are none."""
    return jnp.where(valid, x, 0.0).sum() / jnp.maximum(valid.sum(), 1)


def variance(x: Float[Array, "*B"], valid: Bool[Array, "*B"]) -> Float[Array, ""]:
    return mean((x - mean(x, valid)) ** 2, valid)


def standardize(x: Float[Array, "*B"], valid: Bool[Array, "*B"]) -> Float[Array, "*B"]:
    return (x - mean(x, valid)) / (jnp.sqrt(variance(x, valid)) + 1e-6)


class RunningMeanStd(eqx.Module):
    """A running mean and variance for each element of an array."""

    count: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @classmethod
    def initial(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(*(jnp.full(s, v, jnp.float32) for s, v in [((), 0), (shape, 0), (shape, 1)]))

    @property
    def std(self) -> Float[Array, "*shape"]:
        """The standard deviation, with a floor so that rounding error is not amplified."""
        return jnp.maximum(jnp.sqrt(self.variance), jnp.maximum(1e-6 * jnp.abs(self.mean), 1e-12))

    def standardize(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return (x - self.mean) / self.std

    def update(self, x: Float[Array, "..."], valid: Bool[Array, "*B"], keep: Scalar = 1.0) -> Self:
        """Merge in the valid samples of `x`, after scaling the weight of the past by `keep`.

        Axes between the batch axes and this object's shape, such as an image's pixels, are pooled.
        """
        x = x.reshape(valid.size, -1, *self.mean.shape)
        valid = valid.reshape(-1)
        added = valid.sum()
        weight = valid[:, None] / (jnp.maximum(added, 1) * x.shape[1])
        weight = jnp.broadcast_to(weight, x.shape[:2])

        def average(x: Array) -> Array:
            """Average with a dot product, because XLA sums over a leading axis slowly on a CPU."""
            return jnp.tensordot(weight, x, 2, precision="highest")

        # Subtracting one of the values keeps float32 exact enough for 1e5 +- 10.
        pivot = x[valid.argmax(), 0]
        offset = average(x - pivot)
        batch_mean = pivot + offset
        batch_variance = average((x - pivot - offset) ** 2)

        count = keep * self.count + added
        new = jnp.where(added > 0, added / count, 0.0)
        old = 1 - new
        shift = batch_mean - self.mean
        new_variance = old * self.variance + new * batch_variance + old * new * shift**2
        new_mean = jnp.where(self.count > 0, self.mean + new * shift, new * batch_mean)
        return type(self)(count, new_mean, new_variance)
