"""A running mean and variance on which outliers have no influence."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tropism.core.devices import most_of_any_run
from tropism.core.schedules import Scalar

CLIP = 10.0
"""A value that is more than this many standard deviations from the mean is far."""

_SIGNAL_SHARE = 0.1
"""Far values are data, and no outliers, once they are this share of the distinct values."""
_SHARE_HALF_LIFE = 4096

Vector = Float[Array, " n"]


class RobustMoments(eqx.Module):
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

    def update(
        self, x: Float[Array, "n rows"], valid: Bool[Array, "n rows"], keep: Scalar = 1.0
    ) -> Self:
        """Take in the valid values, after scaling the weight of the past by `keep`."""
        lowest, highest = _widened(self.lowest, self.highest, self.seen > 0, x, valid)
        distinct = valid & _within(x, lowest, highest, strictly=True) & (x != jnp.roll(x, 1, 1))
        rows, distinct_rows = _sums(valid, distinct)
        starting = (self.varied == 0) & (distinct_rows > 0)
        varied = starting | (self.varied > 0)

        def first_range() -> tuple[Array, Array]:
            low, high = _quartiles(x, distinct)
            spread = jnp.where(high > low, high - low, jnp.minimum(low - lowest, highest - low))
            return low - CLIP * spread, high + CLIP * spread

        low, high = self.ordinary
        first = jax.lax.cond(most_of_any_run(starting.any()), first_range, lambda: (low, high))
        low = jnp.select([starting, varied], [first[0], low], lowest)
        high = jnp.select([starting, varied], [first[1], high], highest)

        center = jnp.where(starting, (low + high) / 2, self.mean)
        distance, far = abs(x - center[:, None]), distinct & ~_within(x, low, high)
        far_rows, log_distance = _sums(far, jnp.log(jnp.where(far, distance + 1e-30, 1.0)))
        fade = 0.5 ** (rows / _SHARE_HALF_LIFE)
        distinct_count, far_count = fade * self.distinct + distinct_rows, fade * self.far + far_rows
        log_distance += fade * self.far_log_distance
        allowed = _SIGNAL_SHARE * distinct_count
        common = far_count > allowed + 2 * jnp.sqrt(allowed) + 1
        reach = jnp.where(common, 3 * jnp.exp(log_distance / jnp.maximum(far_count, 1)), 0.0)
        taken = valid & (_within(x, low, high) | (distance < reach[:, None]))

        tainted = starting & ((self.least < low) | (self.most > high))
        past = jnp.where(tainted, 0.0, keep)
        old = past * self.count
        # A short memory forgets the old range too.
        ends = (end + (1 - past) * (self.mean - end) for end in (self.least, self.most))
        least, most = _widened(*ends, old > 0, x, taken)
        count, mean, variance = _merged(old, self.mean, self.variance, x, taken, least)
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


def _quartiles(x: Float[Array, "n rows"], valid: Bool[Array, "n rows"]) -> tuple[Vector, Vector]:
    """The lower and upper quartile of the valid values, each rounded towards the median."""
    ordered, count = jnp.where(valid, x, jnp.inf).sort(1), valid.sum(1)
    cut = jnp.minimum((count + 2) // 4, (count - 1) // 2)
    found = jnp.take_along_axis(ordered, jnp.stack([cut, count - 1 - cut], 1), 1, mode="clip")
    found = jnp.where(count[:, None] > 0, found, 0.0)
    return found[:, 0], found[:, 1]


def _within(x: Array, low: Vector, high: Vector, *, strictly: bool = False) -> Array:
    if strictly:
        return (x > low[:, None]) & (x < high[:, None])
    return (x >= low[:, None]) & (x <= high[:, None])


def _sums(*terms: Array) -> list[Vector]:
    """In one kernel, since each one costs time to compile."""
    return list(jnp.stack([term.astype(jnp.float32) for term in terms]).sum(-1))


def _widened(
    low: Vector, high: Vector, known: Array, x: Array, valid: Array
) -> tuple[Vector, Vector]:
    """A range that also holds the valid values. It is 0 to 0 while it holds nothing."""
    found = jnp.where(valid, jnp.stack([-x, x]), -jnp.inf).max(-1)
    found = jnp.maximum(found, jnp.where(known, jnp.stack([-low, high]), -jnp.inf))
    found = jnp.where(jnp.isfinite(found), found, 0.0)
    return -found[0], found[1]


def _merged(
    count: Vector, mean: Vector, variance: Vector, x: Array, valid: Array, origin: Vector
) -> tuple[Vector, Vector, Vector]:
    """Measuring from an origin among the values keeps float32 exact enough for 1e5 +- 10."""
    x = jnp.where(valid, x - origin[:, None], 0.0)
    rows, total = _sums(valid, x)
    size = jnp.maximum(rows, 1)
    squares = (jnp.where(valid, x - (total / size)[:, None], 0.0) ** 2 / size[:, None]).sum(-1)
    batch_mean, new = origin + total / size, rows / jnp.maximum(count + rows, 1e-30)
    shift = jnp.where(count > 0, batch_mean - mean, 0.0)
    variance = (1 - new) * variance + new * squares + (1 - new) * new * shift**2
    return count + rows, jnp.where(count > 0, mean + new * shift, batch_mean), variance
