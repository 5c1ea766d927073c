"""Draws indices in proportion to weights, and changes weights, in logarithmic time."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_FAN = 16
_BEFORE = np.triu(np.ones((_FAN, _FAN), np.float32), 1)
"""Multiplying a row by this gives the sum before each of its weights."""


class SumTree(eqx.Module):
    """`levels[0]` holds the weights, in rows of 16. Each later level holds the last one's sums."""

    levels: tuple[Float[Array, "rows fan"], ...]

    @classmethod
    def of(cls, weights: Float[Array, " size"]) -> Self:
        levels: list[Array] = []
        while not levels or len(weights) > 1:
            levels.append(jnp.pad(weights, (0, -len(weights) % _FAN)).reshape(-1, _FAN))
            weights = levels[-1].sum(1)
        return cls(tuple(levels))

    @property
    def total(self) -> Float[Array, ""]:
        return self.levels[-1].sum()

    def __getitem__(self, index: Int[Array, "..."]) -> Float[Array, "..."]:
        return self.levels[0][index // _FAN, index % _FAN]

    def set(self, index: Int[Array, " n"], weight: Float[Array, " n"]) -> Self:
        """A negative index is skipped. Sums are recomputed, so repeated indices do no harm."""
        levels = []
        for level in self.levels:
            index, column = jnp.divmod(index, _FAN)
            row = jnp.where(index < 0, len(level), index)
            levels.append(level.at[row, column].set(weight, mode="drop"))
            weight = levels[-1].at[row].get(mode="clip").sum(1)
        return type(self)(tuple(levels))

    def draw(self, uniform: Float[Array, "levels n"]) -> Int[Array, " n"]:
        """Draw `n` indices. None has the weight 0, whatever the rounding, unless all have.

        Each level takes its own numbers, because one float32 cannot choose among millions of slots.
        """
        index = jnp.zeros(uniform.shape[1], jnp.int32)
        for level, fraction in zip(reversed(self.levels), uniform, strict=True):
            weights = level[index]
            # A product is quicker than cumsum. At its default precision a GPU would keep 10 bits.
            before = jnp.matmul(weights, _BEFORE, precision="highest")
            point = fraction * (before[:, -1] + weights[:, -1])
            reached = (weights > 0) & (before <= point[:, None])
            index = index * _FAN + jnp.where(reached, jnp.arange(_FAN), 0).max(1)
        return index
