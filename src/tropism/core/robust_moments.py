"""A running mean and variance that exclude outliers."""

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
"""A value is called "far" if it is more than this many standard deviations from the mean."""

_SIGNAL_SHARE = 0.1
"""Far values stop counting as outliers once they are this share of the distinct values."""
_SHARE_WINDOW = 6000
"""The approximate number of recent values over which the share of far values is measured."""

Vector = Float[Array, " n"]
Batch = Float[Array, "n batch"]
Flags = Bool[Array, "n batch"]


class RobustMeanStd(eqx.Module):
    """The running mean and variance of `n` quantities, equal to the usual ones without outliers.

    A far value is excluded, unless far values are common and varied, as when a machine is switched
    on. Only distinct values count towards that: those that repeat neither an extreme nor the
    previous value. So a code such as -9999 stays excluded, however often it occurs.

    Of two values either may be the outlier, so both count until a third occurs. The quartiles of
    that batch then define what is far, so even the first value can be recognised as an outlier.
    """

    seen: Vector
    count: Vector
    """The weight of the included values, which `mean` and `variance` describe."""
    mean: Vector
    variance: Vector
    least: Vector
    most: Vector
    """The range of the included values."""
    lowest: Vector
    highest: Vector
    """The range of all values."""
    distinct: Vector
    far: Vector
    far_log_distance: Vector
    """Decaying sums: of distinct values, of the far ones among them, and of their log distances."""
    varied: Vector
    """1 once three different values have occurred, and 0 before."""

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
        low = jnp.minimum(self.mean - radius, self.least)
        return low, jnp.maximum(self.mean + radius, self.most)

    @functools.partial(jax.jit, static_argnames="sparse")
    def update(self, x: Batch, valid: Flags, keep: Scalar = 1.0, *, sparse: bool = True) -> Self:
        """Merge in the valid values, after scaling the weight of the past by `keep`.

        With `sparse`, far values need only be common among the distinct values, which suits a
        quantity that mostly holds one value. Without it, they must be common among all values.
        """
        num_valid, lowest, highest = _reduce([valid], x, valid)
        lowest, highest = _union((lowest, highest), (self.lowest, self.highest), self.seen > 0)
        first_changed = (self.varied[:, None] == 0) | (x.shape[1] < 2)
        previous = jnp.pad(x[:, :-1], [(0, 0), (1, 0)])
        changed = jnp.where(jnp.arange(x.shape[1]) == 0, first_changed, x != previous)
        distinct = valid & changed & (x > lowest[:, None]) & (x < highest[:, None])
        num_distinct = distinct.sum(1, jnp.float32)
        # If the third value is a new extreme, an earlier one becomes the value in the middle.
        earlier = self.lowest, self.highest
        inner = [(self.seen > 0) & (end > lowest) & (end < highest) for end in earlier]
        starting = (self.varied == 0) & ((num_distinct > 0) | inner[0] | inner[1])
        varied = starting | (self.varied > 0)
        bounds = jnp.where(varied, jnp.stack(self.ordinary), jnp.stack([lowest, highest]))

        def with_first_range() -> Array:
            low, high = quartiles(x, distinct, num_distinct.astype(jnp.int32))
            low = jnp.where(num_distinct > 0, low, jnp.where(inner[0], *earlier))
            high = jnp.where(num_distinct > 0, high, jnp.where(inner[1], *earlier[::-1]))
            spread = jnp.where(high > low, high - low, jnp.minimum(low - lowest, highest - low))
            first_range = jnp.stack([low - CLIP * spread, high + CLIP * spread])
            return jnp.where(starting, first_range, bounds)

        low, high = jax.lax.cond(max_over_runs(starting.any()), with_first_range, lambda: bounds)
        center = jnp.where(starting, (low + high) / 2, jnp.where(varied, self.mean, lowest))
        centered, inside = x - center[:, None], (x >= low[:, None]) & (x <= high[:, None])

        far = distinct & ~inside
        num_far, log_distance = _reduce([far, jnp.log(jnp.where(far, abs(centered) + 1e-30, 1.0))])
        decay = jnp.maximum(1 - num_valid * (1 / _SHARE_WINDOW), 0.0)
        distinct_count = decay * self.distinct + (num_distinct if sparse else num_valid)
        far_count = decay * self.far + num_far
        log_distance += decay * self.far_log_distance
        allowed = _SIGNAL_SHARE * distinct_count
        common = jnp.maximum(far_count - allowed - 1, 0.0) ** 2 > 4 * allowed  # Beyond chance.
        radius = jnp.where(common, 3 * jnp.exp(log_distance / jnp.maximum(far_count, 1)), 0.0)
        included = valid & (inside | (abs(centered) < radius[:, None]))

        # Sums about the centre are exact enough for 1e5 +- 10, and means cannot overflow.
        centered, each = jnp.where(included, centered, 0.0), 1 / x.shape[1]
        terms = [included, centered * each, centered * each * centered]
        added, first, second, least, most = _reduce(terms, x, included)
        past = jnp.where(starting & ((self.least < low) | (self.most > high)), 0.0, keep)
        old = past * self.count
        # When the past is down-weighted, its range shrinks towards the mean too.
        ends = [end + (1 - past) * (self.mean - end) for end in (self.least, self.most)]
        least, most = _union((least, most), ends, old > 0)
        count, rescale = old + added, x.shape[1] / jnp.maximum(added, 1)
        new, offset = added / jnp.maximum(count, 1e-30), first * rescale
        shift = jnp.where(old > 0, center - self.mean + offset, 0.0)
        mean = jnp.where(old > 0, self.mean + new * shift, center + offset)
        variance = new * jnp.maximum(second * rescale - offset**2, 0.0)
        variance += (1 - new) * (self.variance + new * shift**2)
        return type(self)(
            seen=past * self.seen + num_valid,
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


def quartiles(x: Batch, valid: Flags, count: Array) -> tuple[Vector, Vector]:
    """Return the lower and upper quartiles of the valid values, rounded towards the median."""
    ordered = jnp.where(valid, x, jnp.inf).sort(1, stable=False)
    rank = jnp.minimum((count + 2) // 4, (count - 1) // 2)
    values = jnp.take_along_axis(ordered, jnp.stack([rank, count - 1 - rank], 1), 1, mode="clip")
    values = jnp.where(count[:, None] > 0, values, 0.0)
    return values[:, 0], values[:, 1]


def _reduce(terms: list[Array], x: Batch | None = None, where: Flags | None = None) -> list[Vector]:
    """Sum each term, and append the minimum and maximum of `x` if it is given.

    This is one kernel, because each reduction takes long to compile.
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
    """Return the range that covers the new one and, where known, the old one, or 0 if empty."""
    low = jnp.where(known, jnp.minimum(new[0], old[0]), new[0])
    high = jnp.where(known, jnp.maximum(new[1], old[1]), new[1])
    return jnp.where(low <= high, low, 0.0), jnp.where(low <= high, high, 0.0)
