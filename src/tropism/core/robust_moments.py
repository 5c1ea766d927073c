"""A running mean and variance on which outliers have no influence."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tropism.core.devices import max_over_runs
from tropism.core.types import Scalar

CLIP = 10.0
"""A value that is more than this many standard deviations from the mean is far."""

_SIGNAL_SHARE = 0.1
"""Far values are data, and no outliers, once they are this share of the distinct values."""
_SHARE_MEMORY = 6000
"""That share is among about this many of the latest values."""

Vector = Float[Array, " n"]


class RobustMeanStd(eqx.Module):
    """The moments of `n` quantities. For data without outliers they are the ordinary ones.

    A far value is left out, unless far values are common and varied, as when a machine is switched
    on. Only distinct values count towards that: those that repeat neither an extreme nor the value
    before. So a code such as -9999 stays out, however often it comes.

    With two values nothing tells which is the outlier, so both count until a third comes. The
    quartiles of that batch then decide what is far, and so an outlier may come first.
    """

    seen: Vector
    count: Vector
    """Of the values that were taken in, which `mean` and `variance` describe."""
    mean: Vector
    variance: Vector
    least: Vector
    most: Vector
    """The range of the values that were taken in."""
    lowest: Vector
    highest: Vector
    """The range of all values."""
    distinct: Vector
    far: Vector
    far_log_distance: Vector
    """Recent sums over distinct values: their number, the far ones, and those ones' distances."""
    varied: Vector
    """1 once there has been a third value."""

    @classmethod
    def initial(cls, size: int) -> Self:
        return cls(*[jnp.zeros(size, jnp.float32)] * len(cls.__dataclass_fields__))

    @property
    def std(self) -> Vector:
        return jnp.sqrt(self.variance)

    @property
    def ordinary(self) -> tuple[Vector, Vector]:
        """The range outside which a value is an outlier."""
        radius = CLIP * self.std
        return (
            jnp.minimum(self.mean - radius, self.least),
            jnp.maximum(self.mean + radius, self.most),
        )

    @functools.partial(jax.jit, static_argnames="sparse")
    def update(
        self,
        x: Float[Array, "n rows"],
        valid: Bool[Array, "n rows"],
        keep: Scalar = 1.0,
        *,
        sparse: bool = True,
    ) -> Self:
        """Take in the valid values, after scaling the weight of the past by `keep`.

        With `sparse`, a quantity that mostly holds one value may have its data in the others.
        Without it, far values must be common among all values, and not just the distinct ones.
        """
        rows, lowest, highest = _reduce([valid], x, valid)
        lowest, highest = _union((lowest, highest), (self.lowest, self.highest), self.seen > 0)
        opening = (self.varied[:, None] == 0) | (x.shape[1] < 2)
        changed = jnp.concatenate([opening, x[:, 1:] != x[:, :-1]], 1)
        distinct = valid & changed & (x > lowest[:, None]) & (x < highest[:, None])
        distinct_rows = distinct.sum(1, jnp.float32)
        # If the third value is a new extreme, an earlier one becomes the value in the middle.
        earlier = self.lowest, self.highest
        inner = [(self.seen > 0) & (end > lowest) & (end < highest) for end in earlier]
        starting = (self.varied == 0) & ((distinct_rows > 0) | inner[0] | inner[1])
        varied = starting | (self.varied > 0)

        def first_range() -> Array:
            low, high = quartiles(x, distinct, distinct_rows.astype(jnp.int32))
            low = jnp.where(distinct_rows > 0, low, jnp.where(inner[0], *earlier))
            high = jnp.where(distinct_rows > 0, high, jnp.where(inner[1], *earlier[::-1]))
            spread = jnp.where(high > low, high - low, jnp.minimum(low - lowest, highest - low))
            return jnp.stack([low - CLIP * spread, high + CLIP * spread])

        gate = jnp.where(varied, jnp.stack(self.ordinary), jnp.stack([lowest, highest]))
        low, high = jax.lax.cond(
            max_over_runs(starting.any()),
            lambda: jnp.where(starting, first_range(), gate),
            lambda: gate,
        )
        center = jnp.where(starting, (low + high) / 2, jnp.where(varied, self.mean, lowest))
        centered, inside = x - center[:, None], (x >= low[:, None]) & (x <= high[:, None])

        far = distinct & ~inside
        far_rows, log_distance = _reduce([far, jnp.log(jnp.where(far, abs(centered) + 1e-30, 1.0))])
        fade = jnp.maximum(1 - rows * (1 / _SHARE_MEMORY), 0.0)
        distinct_count = fade * self.distinct + (distinct_rows if sparse else rows)
        far_count = fade * self.far + far_rows
        log_distance += fade * self.far_log_distance
        allowed = _SIGNAL_SHARE * distinct_count
        common = jnp.maximum(far_count - allowed - 1, 0.0) ** 2 > 4 * allowed  # Beyond chance.
        reach = jnp.where(common, 3 * jnp.exp(log_distance / jnp.maximum(far_count, 1)), 0.0)
        taken = valid & (inside | (abs(centered) < reach[:, None]))

        # Sums about the centre are exact enough for 1e5 +- 10, and means cannot overflow.
        centered, each = jnp.where(taken, centered, 0.0), 1 / x.shape[1]
        terms = [taken, centered * each, centered * each * centered]
        added, first, second, least, most = _reduce(terms, x, taken)
        past = jnp.where(starting & ((self.least < low) | (self.most > high)), 0.0, keep)
        old = past * self.count
        # A short memory forgets the old range too.
        ends = [end + (1 - past) * (self.mean - end) for end in (self.least, self.most)]
        least, most = _union((least, most), ends, old > 0)
        count, per_row = old + added, x.shape[1] / jnp.maximum(added, 1)
        new, offset = added / jnp.maximum(count, 1e-30), first * per_row
        shift = jnp.where(old > 0, center - self.mean + offset, 0.0)
        mean = jnp.where(old > 0, self.mean + new * shift, center + offset)
        variance = new * jnp.maximum(second * per_row - offset**2, 0.0)
        variance += (1 - new) * (self.variance + new * shift**2)
        return type(self)(
            seen=past * self.seen + rows,
            count=count,
            mean=mean,
            variance=variance,
            least=least,
            most=most,
            lowest=lowest,
            highest=highest,
            distinct=distinct_count,
            far=far_count,
            far_log_distance=log_distance,
            varied=varied.astype(jnp.float32),
        )


def quartiles(x: Array, valid: Array, count: Array) -> tuple[Vector, Vector]:
    """The lower and upper quartile of the valid values, each rounded towards the median."""
    ordered = jnp.where(valid, x, jnp.inf).sort(1, stable=False)
    cut = jnp.minimum((count + 2) // 4, (count - 1) // 2)
    found = jnp.take_along_axis(ordered, jnp.stack([cut, count - 1 - cut], 1), 1, mode="clip")
    found = jnp.where(count[:, None] > 0, found, 0.0)
    return found[:, 0], found[:, 1]


def _reduce(terms: list[Array], x: Array | None = None, where: Array | None = None) -> list[Vector]:
    """The sums of the terms, and then any lowest and highest `x`.

    It is one kernel, because each takes long to compile.
    """
    parts = [(term.astype(jnp.float32), 0.0, jnp.add) for term in terms]
    if x is not None and where is not None:
        parts.append((jnp.where(where, x, jnp.inf), np.inf, jnp.minimum))
        parts.append((jnp.where(where, x, -jnp.inf), -np.inf, jnp.maximum))
    operands, starts, operations = zip(*parts, strict=True)

    def combine(a: Any, b: Any) -> Any:
        return tuple(operation(p, q) for operation, p, q in zip(operations, a, b, strict=True))

    return list(jax.lax.reduce(operands, tuple(map(np.float32, starts)), combine, (1,)))


def _union(new: Sequence[Vector], old: Sequence[Vector], known: Array) -> tuple[Vector, Vector]:
    """The range that holds the new one and, where it is known, the old. An empty one is 0."""
    low = jnp.where(known, jnp.minimum(new[0], old[0]), new[0])
    high = jnp.where(known, jnp.maximum(new[1], old[1]), new[1])
    return jnp.where(low <= high, low, 0.0), jnp.where(low <= high, high, 0.0)
