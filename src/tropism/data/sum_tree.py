"""A sum tree, which samples indices by weight and updates weights in logarithmic time."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_BITS = 4
_FAN_OUT = 2**_BITS
_PREFIX_SUM = np.triu(np.ones((_FAN_OUT, _FAN_OUT), np.float32), 1)
"""Multiplying a row by this gives the sum before each of its weights."""


class SumTree(eqx.Module):
    """Weights in rows of 16 at `levels[0]`, with the row sums of each level in the next."""

    levels: tuple[Float[Array, "rows fan"], ...]

    @classmethod
    def of(cls, weights: Float[Array, " size"]) -> Self:
        levels: list[Array] = []
        while not levels or len(weights) > 1:
            levels.append(jnp.pad(weights, (0, -len(weights) % _FAN_OUT)).reshape(-1, _FAN_OUT))
            weights = levels[-1].sum(1)
        return cls(tuple(levels))

    @property
    def total(self) -> Float[Array, ""]:
        return self.levels[-1].sum()

    def __getitem__(self, index: Int[Array, "..."]) -> Float[Array, "..."]:
        return self.levels[0].ravel()[index]

    def set(self, index: Int[Array, " n"], weight: Float[Array, " n"]) -> Self:
        """Set the weights at `index`, skipping negative indices. A repeated one gets its largest.

        Which of several writes to one place comes last is left to chance on a GPU.
        """
        levels: list[Array] = []
        for level in self.levels:
            at = jnp.where(index < 0, level.size, index)
            written = level.ravel().at[at].set(weight, mode="drop")
            written = written if levels else written.at[at].max(weight, mode="drop")
            levels.append(written.reshape(level.shape))
            index >>= _BITS
            weight = levels[-1].at[index].get(mode="clip").sum(1)
        return type(self)(tuple(levels))

    def draw(self, uniform: Float[Array, "levels n"]) -> Int[Array, " n"]:
        """Draw `n` indices. Rounding never selects a weight of 0, unless all weights are 0.

        Each level uses its own random numbers, because one float32 cannot select among millions.
        """
        index = jnp.zeros(uniform.shape[1], jnp.int32)
        for level, fraction in zip(reversed(self.levels), uniform, strict=True):
            weights = level[index]
            # A product is quicker than cumsum. At its default precision a GPU would keep 10 bits.
            before = jnp.matmul(weights, _PREFIX_SUM, precision="highest")
            point = fraction * (before[:, -1] + weights[:, -1])
            reached = (weights > 0) & (before <= point[:, None])
            index = index * _FAN_OUT + jnp.where(reached, jnp.arange(_FAN_OUT), 0).max(1)
        return index
