"""Draws indices in proportion to weights, and changes weights, in logarithmic time."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_FAN = 16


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

    def draw(self, uniform: Float[Array, " n"]) -> Int[Array, " n"]:
        """Never an index of weight 0, whatever the rounding, unless all are."""
        index, point = jnp.zeros(len(uniform), jnp.int32), uniform * self.total
        for level in reversed(self.levels):
            weights = level[index]
            before = weights @ jnp.triu(jnp.ones((_FAN, _FAN)), 1)
            reached = (weights > 0) & (before <= point[:, None])
            column = jnp.where(reached, jnp.arange(_FAN), 0).max(1)
            # A fused multiply-add can take it just below 0.
            point = jnp.maximum(point - jnp.take_along_axis(before, column[:, None], 1)[:, 0], 0.0)
            index = index * _FAN + column
        return index
