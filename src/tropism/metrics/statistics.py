"""Summary statistics over the seeds of one setting (Agarwal et al. 2021)."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tropism.core.types import HostArray
from tropism.utils.html import html_table

_QUANTILE = 0.975
"""The quantile for a two-sided 95% interval."""
_LISTED_SCORES = 10


def _winsorized_variance(scores: HostArray, tail: int) -> float:
    """Return the variance after clipping the `tail` most extreme scores at each end."""
    ordered = np.sort(scores)
    return float(np.clip(ordered, ordered[tail], ordered[-1 - tail]).var(ddof=1))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """The scores of one setting over several seeds."""

    label: str
    """A label that distinguishes this setting from the others."""
    scores: Sequence[float]
    """The mean return of each seed, or NaN if it completed no episode."""
    horizon: int | None = None
    """The step limit of the returns if episodes were truncated, or else None."""

    @property
    def interquartile_mean(self) -> float:
        """The mean of the scores without the lowest and the highest quarter."""
        scores, count = np.sort(self.scores), len(self.scores)
        middle = scores[count // 4 : count - count // 4].mean()
        return math.nan if np.isnan(scores).any() else float(middle)

    @property
    def margin(self) -> float:
        """Half the width of `interval`. It is infinite for one seed.

        It comes from Student's interval for a trimmed mean (Yuen 1974). With few seeds, that is too
        narrow when the middle scores tie, as they do at a task's best score. So it is at least as
        wide as Student's interval for the mean, with a tenth of the scores at each end winsorized.
        """
        from scipy.special import stdtrit

        scores, count = np.array(self.scores, float), len(self.scores)
        if count < 2:
            return math.inf
        kept = count - 2 * (count // 4)
        trimmed = _winsorized_variance(scores, count // 4) * (count - 1) / (kept * (kept - 1))
        winsorized = _winsorized_variance(scores, count // 10) / count
        quantiles = stdtrit([kept - 1, count - 1], _QUANTILE)
        return float(np.max(quantiles * np.sqrt([trimmed, winsorized])))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the interquartile mean."""
        return self.interquartile_mean - self.margin, self.interquartile_mean + self.margin

    def _repr_html_(self) -> str:
        return summary_table([self])

    def __repr__(self) -> str:
        if missing := sum(map(math.isnan, self.scores)):
            listed = ", ".join(f"{x:.6g}" for x in self.scores)
            return f"{self.label}: {missing} of {len(self.scores)} seeds have no score ({listed})"
        quantity = f"return (cut at {self.horizon:,} steps)" if self.horizon else "return"
        if len(self.scores) == 1:
            return f"{self.label}: {quantity} {self.scores[0]:.6g} with one seed"
        interval = "{:.6g} to {:.6g}".format(*self.interval)
        return (
            f"{self.label}: interquartile mean {quantity} {self.interquartile_mean:.6g} over "
            f"{len(self.scores)} seeds (95% interval {interval})"
        )


def summary_table(summaries: Sequence[Summary]) -> str:
    """Return an HTML table with a row for each setting."""
    rows = []
    for x in summaries:
        known = math.isfinite(x.margin) and math.isfinite(x.interquartile_mean)
        interval = "{:.6g} to {:.6g}".format(*x.interval) if known else ""
        scores = [f"{score:.6g}" for score in x.scores[:_LISTED_SCORES]]
        scores += ["..."] * (len(x.scores) > _LISTED_SCORES)
        rows.append([x.label, len(x.scores), x.interquartile_mean, interval, ", ".join(scores)])
    notes = [x for x in summaries if x.horizon or any(map(math.isnan, x.scores))]
    header = "settings", "seeds", "interquartile mean return", "95% interval", "each seed's return"
    return html_table(header, rows, notes)
