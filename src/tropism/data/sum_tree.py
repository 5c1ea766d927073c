"""A sum tree, which samples indices by weight and updates weights in logarithmic time."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_FAN_OUT = 16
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
        return self.levels[0][index // _FAN_OUT, index % _FAN_OUT]

    def set(self, index: Int[Array, " n"], weight: Float[Array, " n"]) -> Self:
        """Set the weights at `index`, skipping negative indices. A repeated one gets its largest.

        Which of several writes to one place comes last is left to chance on a GPU.
        """
        levels: list[Array] = []
        for level in self.levels:
            index, column = jnp.divmod(index, _FAN_OUT)
            row = jnp.where(index < 0, len(level), index)
            written = level.at[row, column].set(weight, mode="drop")
            levels.append(written if levels else written.at[row, column].max(weight, mode="drop"))
            weight = levels[-1].at[row].get(mode="clip").sum(1)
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
