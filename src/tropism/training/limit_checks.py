"""Judges policies by their measured costs, for a run with `limits`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from tropism.agent.team_learner import AnyLearner
from tropism.core.types import HostArray
from tropism.evaluation.runner import Episode
from tropism.metrics import significance
from tropism.metrics.accumulator import EpisodeStats
from tropism.metrics.significance import is_significant_gain, paired_differences

_TOLERANCE = 0.015
"""A measured cost counts as within its limit up to this share above it, if that is only noise."""
_RISK = 0.02
"""The level of the paired test by which another policy replaces the preferred one."""
_RIVAL_SHARE = 0.15
"""The share of the final episodes that each rival of the preferred policy gets."""
_FEWEST_EPISODES = 3
SLACK = 0.05
"""A limit of which this share is unused is not what holds a policy back."""

Blend = Callable[[AnyLearner, AnyLearner, float], AnyLearner]
"""Returns the first policy, with its weights moved this share of the way to the second's."""

_DESCRIPTIONS = {
    "between": "its weights lie between the average and a policy that was within the limits",
    "averaged": "it averages the last policies",
    "last": "it did better than their average, in return or in keeping the limits",
    "earlier": "it did better than the last ones, in return or in keeping the limits",
    "starting": "training did not improve on it",
}


class Measured(NamedTuple):
    """A policy with the returns and the costs of its episodes."""

    learner: AnyLearner
    limits: Mapping[str, float]
    returns: list[float]
    costs: HostArray
    """A row for each episode, and a column for each limit."""

    @classmethod
    def of(
        cls, learner: AnyLearner, limits: Mapping[str, float], episodes: Sequence[Episode]
    ) -> Self:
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

    def may_be_within(self) -> bool:
        """Return whether each cost's excess is small, and no more than noise would explain."""
        limits = np.array([*self.limits.values()])
        return bool(
            all(self.means - limits <= 2 * np.minimum(self.errors, _TOLERANCE * abs(limits)))
        )

    def rank(self) -> tuple[float, float]:
        """Return a key by which the best policy comes first: within the limits, then by return."""
        return float(self.excess().sum()), -float(np.mean(self.returns))

    def describe(self) -> str:
        pairs = zip(self.limits.items(), self.means, strict=True)
        costs = ", ".join(f"{name} {x:.4g} (limit {limit:.4g})" for (name, limit), x in pairs)
        mean = np.mean(self.returns)
        return f"on {self.episodes} fresh episodes it returned {mean:.4g}, with {costs}"


def choose(
    named: Mapping[str, AnyLearner],
    measure: Callable[[AnyLearner, int], Measured],
    episodes: int,
    blend: Blend | None = None,
) -> tuple[Measured, str]:
    """Choose among policies within a total of `episodes`. Return the choice and the reason.

    The first is kept if it is within the limits, unless another is clearly within them and better.
    An excess that may be noise does not make it give way to a policy that is clearly worse.
    """
    (name, learner), *rivals = named.items()
    each = int(_RIVAL_SHARE * episodes)
    rivals = rivals if each >= _FEWEST_EPISODES else []
    count = episodes - each * len(rivals)
    chosen = measure(learner, count if count >= _FEWEST_EPISODES else 0)
    if chosen.episodes < _FEWEST_EPISODES:
        return chosen, f"{_DESCRIPTIONS[name]}, and its costs could not be measured"
    first = chosen
    for other_name, other_learner in rivals:
        if (other := measure(other_learner, each)).episodes < _FEWEST_EPISODES:
            continue
        if chosen.excess().any():
            better = other.excess(strict=True).sum() < chosen.excess().sum()
            loss = paired_differences(chosen.returns, other.returns)
            better &= not (chosen.may_be_within() and is_significant_gain(loss, _RISK))
        else:
            gain = paired_differences(other.returns, chosen.returns)
            better = not other.excess(strict=True).any() and is_significant_gain(gain, _RISK)
        name, chosen = (other_name, other) if better else (name, chosen)
    if first.excess().any() and not chosen.excess().any():
        between = _interpolate(first, chosen, lambda x: measure(x, each), blend)
        name, chosen = ("between", between) if between else (name, chosen)
    reason = f"{_DESCRIPTIONS[name]}, and {chosen.describe()}"
    if chosen is not first:
        reason += f". As for the average of the last policies, {first.describe()}"
    return chosen, reason


def _interpolate(
    above: Measured,
    within: Measured,
    measure: Callable[[AnyLearner], Measured],
    blend: Blend | None,
) -> Measured | None:
    """Try the policy between two that should just keep the limits. Return it if it is better."""

    def change(other: Measured) -> HostArray:  # Paired episodes measure this far more finely.
        count = min(other.episodes, above.episodes)
        return (other.costs[:count] - above.costs[:count]).mean(0)

    excess, broken = above.means - [*above.limits.values()], above.excess() > 0
    share = np.max((excess + above.errors)[broken] / (-change(within)[broken]).clip(1e-30))
    if blend is None or share >= 1:
        return None
    between = measure(blend(above.learner, within.learner, float(share)))
    if between.episodes < _FEWEST_EPISODES or (excess + change(between) > 0).any():
        return None
    gain = paired_differences(between.returns, within.returns)
    return between if is_significant_gain(gain, _RISK) else None


def unmet_warnings(chosen: Measured, training_costs: HostArray | None) -> list[str]:
    """Return a warning for each limit that the policy is not known to meet."""
    bounds, measured = np.array([*chosen.limits.values()]), chosen.episodes >= _FEWEST_EPISODES
    if measured:
        costs, errors, unmet = chosen.means, chosen.errors, chosen.excess() > 0
    elif training_costs is not None:
        costs, errors = training_costs, 0 * bounds
        unmet = costs > bounds + 2 * _TOLERANCE * abs(bounds)
    else:
        return [
            "No episode has ended, so the limits, which bound an episode's sum, have had no "
            "effect. Give the environment a time limit, or train for longer."
        ]
    source = f"{chosen.episodes} fresh episodes" if measured else "the last training episodes"
    messages = []
    for i, name in enumerate(chosen.limits):
        cost = f"{costs[i]:.4g}{f' ± {errors[i]:.2g}' if measured else ''} an episode"
        subject = f"The limit of {bounds[i]:.4g} on {name}"
        if unmet[i] and bounds[i] and costs[i] - 2 * errors[i] < bounds[i]:
            messages.append(
                f"{subject} may not be met: the policy has {cost}, over {source}. Measure more "
                "episodes with evaluate, or train with a slightly lower limit."
            )
        elif unmet[i]:
            messages.append(
                f"{subject} was not met. The nearest that the policy came is {cost}, over "
                f"{source}. Train for longer, or check that the limit can be met at all."
            )
    return messages


def shortfall_warning(chosen: Measured, training: EpisodeStats, costs: HostArray) -> str | None:
    """Warn if the policy earns far less than the last ones did in training, at these costs."""
    fresh = significance.summarize(chosen.returns)
    if chosen.episodes < _FEWEST_EPISODES or not significance.exceeds(training, fresh):
        return None
    high, low = significance.mean(training), significance.mean(fresh)
    if high - low < max(significance.standard_deviation(training), 0.25 * abs(high)):
        return None
    used = ", ".join(f"{name} {x:.4g}" for name, x in zip(chosen.limits, costs, strict=True))
    return (
        f"The selected policy returns {low:.4g}, far less than the {high:.4g} of the sampling one "
        f"in training, which had {used}. Training found no good deterministic policy within the "
        "limits. Train for longer, or add the budget that is left to the observation, or "
        "measure agent.policy(deterministic=False, last=True)."
    )


def no_progress_warning(chosen: Measured, first: EpisodeStats) -> str | None:
    """Warn if the policy earns no more than the `first` episodes did, and no limit explains it.

    Random play may earn more by breaking a limit. So this needs a policy that leaves every limit
    unused, or that earns nothing at all.
    """
    if chosen.episodes < _FEWEST_EPISODES or np.mean(chosen.returns) > significance.mean(first):
        return None
    limits = np.array([*chosen.limits.values()])
    unused = all(chosen.means + 2 * chosen.errors < limits - SLACK * abs(limits))
    if not unused and any(chosen.returns):
        return None
    return (
        "The policy earns no more than random play, which returned "
        f"{significance.mean(first):.4g} at the start: {chosen.describe()}. The costs may have "
        "ended exploration before it found the reward. Train with a looser limit first, and then "
        "tighten it, or train for longer."
    )
