"""What several seeds say about one setting (Agarwal et al. 2021)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tropism.core.leaves import HostArray

_RESAMPLES = 4000


def interquartile_mean(scores: HostArray) -> Any:
    """Along the last axis: the mean without the lowest and the highest quarter."""
    count = scores.shape[-1]
    middle = np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)
    return np.where(np.isnan(scores).any(-1), np.nan, middle)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The runs of one setting."""

    label: str
    """What tells this setting from the others."""
    scores: Sequence[float]
    """A mean return for each seed, or NaN if it finished no episode."""

    @property
    def interquartile_mean(self) -> float:
        return float(interquartile_mean(np.array(self.scores)))

    @functools.cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% percentile bootstrap interval. With under ten seeds it is too narrow."""
        resampled = np.random.default_rng(0).choice(self.scores, (_RESAMPLES, len(self.scores)))
        low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
        return float(low), float(high)

    def __repr__(self) -> str:
        if len(self.scores) == 1:
            return f"{self.label}: return {self.scores[0]:.6g} with one seed"
        interval = "{:.6g} to {:.6g}".format(*self.interval)
        return (
            f"{self.label}: interquartile mean return {self.interquartile_mean:.6g} over "
            f"{len(self.scores)} seeds (95% interval {interval})"
        )
