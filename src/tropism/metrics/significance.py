"""Tests whether a difference between returns is statistically significant."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tropism.metrics.accumulator import EpisodeStats

CONFIDENCE = 0.95
STANDARD_ERRORS = 4.0
"""Two intervals of training differ if their means are this many standard errors apart. It is high
because the interval in question is the highest or the lowest of up to a few hundred."""


def pool_stats(samples: Iterable[EpisodeStats]) -> EpisodeStats:
    return functools.reduce(EpisodeStats.merge, samples, EpisodeStats())


def summarize(returns: Iterable[float]) -> EpisodeStats:
    return pool_stats(EpisodeStats(1, x) for x in returns)


def mean(sample: EpisodeStats) -> float:
    return sample.returns / sample.episodes if sample.episodes else math.nan


def mean_length(sample: EpisodeStats) -> float:
    return sample.lengths / sample.episodes if sample.episodes else math.nan


def standard_deviation(sample: EpisodeStats) -> float:
    """Return the standard deviation of one return, which is infinite if it is not known."""
    if sample.episodes < 2 or math.isnan(sample.squared_deviations):
        return math.inf
    return math.sqrt(sample.squared_deviations / (sample.episodes - 1))


def standard_error(sample: EpisodeStats) -> float:
    return standard_deviation(sample) / math.sqrt(max(sample.episodes, 1))


def with_min_variance(sample: EpisodeStats, minimum: float) -> EpisodeStats:
    """Return the sample with its variance raised to at least `minimum`."""
    squares = max(sample.squared_deviations, (sample.episodes - 1) * minimum)
    return sample._replace(squared_deviations=squares)


def exceeds(first: EpisodeStats, second: EpisodeStats, errors: float = STANDARD_ERRORS) -> bool:
    """Return whether the first mean exceeds the second by more than `errors` standard errors."""
    noise = errors * math.hypot(standard_error(first), standard_error(second))
    rounding = 1e-5 * abs(mean(first))  # Compiled environments sum in float32.
    return mean(first) - mean(second) > noise + rounding


def lower_bound(sample: EpisodeStats, risk: float) -> float:
    """Return Student's one-sided lower bound on the true mean, wrong with probability `risk`."""
    if sample.episodes < 2:
        return -math.inf
    from scipy.special import stdtrit

    return mean(sample) + float(stdtrit(sample.episodes - 1, risk)) * standard_error(sample)


def paired_differences(first: Sequence[float], second: Sequence[float]) -> EpisodeStats:
    """Summarise the paired differences in return, over the episodes that both policies ran."""
    count = min(len(first), len(second))
    return summarize(np.subtract(first[:count], second[:count]).tolist())


def is_significant_gain(gain: EpisodeStats, risk: float) -> bool:
    """Return whether a mean gain is significantly above 0. Two episodes may agree by chance."""
    return gain.episodes >= 3 and mean(gain) > 0 and lower_bound(gain, risk) > 0


def interval(values: Any, subtracted: Any = None) -> tuple[float, float, float]:
    """Return a mean with Student's interval, or Welch's for its difference to another sample."""
    from scipy.special import stdtrit

    samples = [np.asarray(x, float) for x in (values, subtracted) if x is not None]
    if min(map(len, samples)) < 1:
        return math.nan, math.nan, math.nan
    center = float(samples[0].mean() - sum(x.mean() for x in samples[1:]))
    if min(map(len, samples)) < 2:
        return center, math.nan, math.nan
    variances = np.array([x.var(ddof=1) / len(x) for x in samples])
    if not (total := variances.sum()):
        return center, center, center
    freedom = 1 / sum(
        (v / total) ** 2 / (len(x) - 1) for v, x in zip(variances, samples, strict=True)
    )
    radius = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
    return center, center - radius, center + radius
