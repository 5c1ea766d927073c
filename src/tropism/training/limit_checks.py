"""Judges policies by their measured costs, for a run with `limits`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from tropism.agent.learner import Learner
from tropism.core.types import HostArray
from tropism.evaluation.runner import Episode
from tropism.metrics.significance import is_significant_gain, paired_differences

_TOLERANCE = 0.015
"""A measured cost counts as within its limit up to this share above it, if that is only noise."""
_RISK = 0.02
"""The level of the paired test by which another policy replaces the preferred one."""
_RIVAL_SHARE = 0.15
"""The share of the final episodes that each rival of the preferred policy gets."""
_FEWEST_EPISODES = 3

_DESCRIPTIONS = {
    "averaged": "it averages the last policies",
    "last": "it did better than their average",
    "earlier": "it did better than the last ones",
    "starting": "training did not improve on it",
}


class Measured(NamedTuple):
    """A policy with the returns and the costs of its episodes."""

    learner: Learner
    limits: Mapping[str, float]
    returns: list[float]
    costs: HostArray
    """A row for each episode, and a column for each limit."""

    @classmethod
    def of(cls, learner: Learner, limits: Mapping[str, float], episodes: Sequence[Episode]) -> Self:
        costs = np.array([[x.sums.get(name, 0.0) for name in limits] for x in episodes])
        return cls(learner, limits, [x.total for x in episodes], costs.reshape(-1, len(limits)))

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def means(self) -> HostArray:
        return self.costs.mean(0)

    @property
    def errors(self) -> HostArray:
        return self.costs.std(0, ddof=1) / np.sqrt(self.episodes)

    def excess(self, *, strict: bool = False) -> HostArray:
        """Return how far each cost is above its limit, relative to it, or 0 if it is within.

        With `strict`, it must be a standard error within.
        """
        limits = np.array([*self.limits.values()])
        allowed = -self.errors if strict else np.minimum(self.errors, _TOLERANCE * abs(limits))
        above = np.maximum(self.means - limits - allowed - 1e-6 * abs(limits), 0)
        return above / np.where(limits == 0, 1, abs(limits))

    def rank(self) -> tuple[float, float]:
        """Return a key by which the best policy comes first: within the limits, then by return."""
        return float(self.excess().sum()), -float(np.mean(self.returns))

    def describe(self) -> str:
        pairs = zip(self.limits.items(), self.means, strict=True)
        costs = ", ".join(f"{name} {x:.4g} (limit {limit:.4g})" for (name, limit), x in pairs)
        mean = np.mean(self.returns)
        return f"on {self.episodes} fresh episodes it returned {mean:.4g}, with {costs}"


def choose(
    named: Mapping[str, Learner], measure: Callable[[Learner, int], Measured], episodes: int
) -> tuple[Measured, str]:
    """Choose among policies within a total of `episodes`. Return the choice and the reason.

    The first is kept if it is within the limits, unless another is clearly within them and better.
    """
    (name, learner), *rivals = named.items()
    each = int(_RIVAL_SHARE * episodes)
    rivals = rivals if each >= _FEWEST_EPISODES else []
    count = episodes - each * len(rivals)
    chosen = measure(learner, count if count >= _FEWEST_EPISODES else 0)
    if chosen.episodes < _FEWEST_EPISODES:
        return chosen, f"{_DESCRIPTIONS[name]}, and its costs could not be measured"
    for other_name, other_learner in rivals:
        if (other := measure(other_learner, each)).episodes < _FEWEST_EPISODES:
            continue
        if chosen.excess().any():
            better = other.excess(strict=True).sum() < chosen.excess().sum()
        else:
            gain = paired_differences(other.returns, chosen.returns)
            better = not other.excess(strict=True).any() and is_significant_gain(gain, _RISK)
        name, chosen = (other_name, other) if better else (name, chosen)
    return chosen, f"{_DESCRIPTIONS[name]}, and {chosen.describe()}"


def unmet_warnings(chosen: Measured, training_costs: HostArray | None) -> list[str]:
    """Return a warning for each limit that the policy is not known to meet."""
    limits = chosen.limits
    if chosen.episodes >= _FEWEST_EPISODES:
        costs, unmet, source = (
            chosen.means,
            chosen.excess() > 0,
            f"{chosen.episodes} fresh episodes",
        )
        notes = [f" ± {error:.2g}" for error in chosen.errors]
    elif training_costs is not None:
        bounds = np.array([*limits.values()])
        costs, unmet = training_costs, training_costs > bounds + 2 * _TOLERANCE * abs(bounds)
        source, notes = "the last training episodes", [""] * len(limits)
    else:
        return [
            "No episode has ended, so the limits, which bound an episode's sum, have had no "
            "effect. Give the environment a time limit, or train for longer."
        ]
    return [
        f"The limit of {limit:.4g} on {name} was not met. The nearest that the policy came is "
        f"{cost:.4g}{note} an episode, over {source}. Train for longer, or check that the limit "
        "can be met at all."
        for (name, limit), cost, note, broken in zip(
            limits.items(), costs, notes, unmet, strict=True
        )
        if broken
    ]
