"""Means and variances that ignore padding, for one batch or running over many."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tropism.core.types import Scalar


def mean(x: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Float[Array, ""]:
    """The mean over the valid rows, and 0 if there are none."""
    return jnp.where(valid, x, 0.0).sum() / jnp.maximum(valid.sum(), 1)


def variance(x: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Float[Array, ""]:
    return mean((x - mean(x, valid)) ** 2, valid)


def standardize(x: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Float[Array, "*rows"]:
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
        """Never so small that rounding error in the data would pass for variation."""
        return jnp.maximum(jnp.sqrt(self.variance), jnp.maximum(1e-6 * jnp.abs(self.mean), 1e-12))

    def standardize(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return (x - self.mean) / self.std

    def update(
        self, x: Float[Array, "..."], valid: Bool[Array, "*rows"], keep: Scalar = 1.0
    ) -> Self:
        """Merge in the valid rows of `x`, after scaling the weight of the past by `keep`.

        Axes of `x` between the rows and this object's shape, such as an image's pixels, are pooled.
        """
        x = x.reshape(valid.size, -1, *self.mean.shape)
        valid = valid.reshape(-1)
        rows = valid.sum()
        weight = jnp.broadcast_to(valid[:, None] / (jnp.maximum(rows, 1) * x.shape[1]), x.shape[:2])

        def total(x: Array) -> Array:
            """As a product, because XLA sums over a leading axis slowly on a CPU."""
            return jnp.tensordot(weight, x, 2, precision="highest")

        # Measuring from one of the values keeps float32 exact enough for 1e5 +- 10.
        origin = x[valid.argmax(), 0]
        offset = total(x - origin)
        batch_mean = origin + offset
        batch_variance = total((x - origin - offset) ** 2)

        count = keep * self.count + rows
        new = jnp.where(rows > 0, rows / count, 0.0)
        old = 1 - new
        shift = batch_mean - self.mean
        merged = old * self.variance + new * batch_variance + old * new * shift**2
        moved = jnp.where(self.count > 0, self.mean + new * shift, new * batch_mean)
        return type(self)(count, moved, merged)
