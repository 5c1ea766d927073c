"""What several seeds say about one setting (Agarwal et al. 2021)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tropism.core.types import HostArray

_QUANTILE = 0.975
"""It leaves 2.5% on each side of an interval."""


def interquartile_mean(scores: HostArray) -> Any:
    """Along the last axis: the mean without the lowest and the highest quarter."""
    count = scores.shape[-1]
    middle = np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)
    return np.where(np.isnan(scores).any(-1), np.nan, middle)


def _winsorized_variance(scores: HostArray, cut: int) -> float:
    """Return the variance after the `cut` scores at each end are moved to their neighbour."""
    ordered = np.sort(scores)
    return float(np.clip(ordered, ordered[cut], ordered[-1 - cut]).var(ddof=1))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The runs of one setting."""

    label: str
    """What tells this setting from the others."""
    scores: Sequence[float]
    """A mean return for each seed, or NaN if it has no whole episodes to show."""
    horizon: int | None = None
    """If episodes were cut, the steps within which the returns were earned. Otherwise None."""

    @property
    def interquartile_mean(self) -> float:
        return float(interquartile_mean(np.array(self.scores)))

    @property
    def margin(self) -> float:
        """Half the width of the interval. It is infinite for one seed.

        It is that of Student's interval for a trimmed mean (Yuen 1974). With few seeds, that one is
        too narrow when the middle scores happen to tie, as they do at a task's best score. So it
        is at least Student's for the mean, in which one score in ten at each end is winsorized.
        """
        from scipy.special import stdtrit

        scores, count = np.array(self.scores, float), len(self.scores)
        if count < 2:
            return math.inf
        kept = count - 2 * (count // 4)
        trimmed = _winsorized_variance(scores, count // 4) * (count - 1) / (kept * (kept - 1))
        whole = _winsorized_variance(scores, count // 10) / count
        quantiles = stdtrit([kept - 1, count - 1], _QUANTILE)
        return float(np.max(quantiles * np.sqrt([trimmed, whole])))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the interquartile mean."""
        return self.interquartile_mean - self.margin, self.interquartile_mean + self.margin

    def __repr__(self) -> str:
        if missing := sum(map(math.isnan, self.scores)):
            listed = ", ".join(f"{x:.6g}" for x in self.scores)
            return f"{self.label}: {missing} of {len(self.scores)} seeds have no score ({listed})"
        figure = f"return (cut at {self.horizon:,} steps)" if self.horizon else "return"
        if len(self.scores) == 1:
            return f"{self.label}: {figure} {self.scores[0]:.6g} with one seed"
        interval = "{:.6g} to {:.6g}".format(*self.interval)
        return (
            f"{self.label}: interquartile mean {figure} {self.interquartile_mean:.6g} over "
            f"{len(self.scores)} seeds (95% interval {interval})"
        )
