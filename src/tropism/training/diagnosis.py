"""Finds what went wrong in a run that raised no error, and says what to do about it."""

import math

from tropism.evaluation.runner import Episode
from tropism.metrics.accumulator import EpisodeStats
from tropism.metrics.significance import (
    STANDARD_ERRORS,
    deviation,
    exceeds,
    mean,
    mean_length,
    pooled,
    summarize,
)
from tropism.training.candidates import Candidate, Candidates
from tropism.training.comparison import Comparison

_FEWEST_STEPS, _STEPS_TO_LEARN = 5_000, 15_000
"""Nothing is said of a run below the first, and no progress is expected below the second."""
_FEWEST_EPISODES = 20


class Diagnosis:
    """Each finding needs a difference that is both beyond the noise and large."""

    def __init__(
        self, comparison: Comparison, chosen: Candidate, *, same_task: bool, time_limit: int
    ) -> None:
        """`same_task` says whether the fresh episodes came from the environment of training."""
        self._candidates: Candidates = comparison.candidates
        self._stretches, self._final = self._candidates.stretches, comparison.last.training
        self._chosen, self._last_is_used = chosen, chosen is comparison.last
        self._fresh: list[Episode] = comparison.played[chosen] if same_task else []
        self._returns = summarize(episode.total for episode in self._fresh)
        self._steps = comparison.learner.steps - self._candidates.origin
        self._time_limit = time_limit

    @property
    def _applies(self) -> bool:
        return self._steps >= _FEWEST_STEPS and len(self._stretches) > 1

    def findings(self) -> list[str]:
        if not self._applies:
            return []
        found = [self.fall(), self._ending_early() or self._no_progress(), self._determinism()]
        return [message for message in found if message] or self._untrained()

    def _untrained(self) -> list[str]:
        if self._chosen.learner.updates:
            return []
        return [
            "The untrained policy did better than the last one, so it is used, and training has "
            "achieved nothing. Train for longer, or with a lower learning_rate."
        ]

    def _scale(self, high: EpisodeStats) -> float:
        """Return the size beside which a loss from this return is large or small."""
        if self._candidates.from_scratch and not self._flat:
            return mean(high) - mean(self._stretches[0])
        return abs(mean(high))

    @property
    def _flat(self) -> bool:
        """Whether training never rose above its first stretch."""
        peak = self._candidates.peak
        return peak is None or not exceeds(peak.training, self._stretches[0])

    def fall(self) -> str | None:
        peak, final = self._candidates.peak, self._final
        if not self._applies or peak is None or not exceeds(peak.training, final):
            return None
        high, low = mean(peak.training), mean(final)
        if high - low < max(self._scale(peak.training) / 2, deviation(peak.training)):
            return None
        if self._last_is_used and not mean(self._returns) < (high + low) / 2:
            return None  # Fresh episodes show no harm to the deterministic policy.
        if self._last_is_used:
            outcome = (
                "The last policy is used all the same, since it did no worse on fresh episodes, so "
                "the environment may have changed. A run folder keeps the policy of the peak as "
                "best.safetensors."
            )
        else:
            outcome = (
                f"The best policy, of step {self._chosen.learner.steps:,}, is used, but training "
                "on continues from the last one."
            )
        return (
            f"Training ended far below its peak: the return fell from {high:.4g} after step "
            f"{peak.learner.steps:,} to {low:.4g}. {outcome} To prevent such a fall, lower "
            "learning_rate or let it decay, and check that the rewards do not drift."
        )

    def _determinism(self) -> str | None:
        sampling, fresh = self._chosen.training, self._returns
        if fresh.episodes < 3 or not sampling.episodes:
            return None
        gap, spread = mean(sampling) - mean(fresh), deviation(sampling)
        noise = max(spread, deviation(fresh)) * math.sqrt(
            1 / fresh.episodes + 1 / sampling.episodes
        )
        large = max(spread, self._scale(sampling) / 2, 0.1 * abs(mean(sampling)))
        if not gap > max(STANDARD_ERRORS * noise, large):
            return None
        return (
            f"The deterministic policy returns {mean(fresh):.4g}, far less than the "
            f"{mean(sampling):.4g} of the sampling one in training. It relies on chance to leave a "
            "loop, or to make up for what it cannot see. Use agent.policy(deterministic=False), or "
            "--stochastic, or give it a memory with Network(recurrent='lstm')."
        )

    def _no_progress(self) -> str | None:
        peak, first = self._candidates.peak, self._stretches[0]
        late = pooled(self._stretches[len(self._stretches) // 2 :])
        if not self._candidates.from_scratch or self._steps < _STEPS_TO_LEARN or peak is None:
            return None
        if late.episodes < _FEWEST_EPISODES or not self._flat:
            return None
        early = pooled(self._stretches[: len(self._stretches) // 4 + 1])  # The first may be lucky.
        if exceeds(late, early, 2) or any(
            exceeds(x, first, 2) for x in (late, self._final, self._returns)
        ):
            return None
        if first.lengths > self._steps / 4 or deviation(first) > 3 * deviation(late):
            return None  # It may have learned within the first stretch.
        if deviation(pooled(self._stretches)) > 3 * deviation(peak.training):
            return None  # Rare, large rewards would hide any progress.
        return (
            f"After {self._steps:,} steps the policy is no better than random play, as far as the "
            f"returns show: they averaged {mean(first):.4g} at the start and {mean(late):.4g} in "
            "the later part. Train for longer, check that the observation tells which action pays, "
            "and if random play never meets a reward, reward progress towards it."
        )

    def _ending_early(self) -> str | None:
        training = self._chosen.training if self._chosen.training.episodes else self._final
        if not (mean(training) < 0 and training.terminated >= 0.8 * training.episodes):
            return None
        length, horizon = mean_length(training), max(self._time_limit, self._candidates.longest)
        if length > 0.7 * horizon or not (self._shortened() or self._ends_in_a_penalty(horizon)):
            return None
        return (
            "The policy seems to end episodes early to escape negative rewards: "
            f"{training.terminated / training.episodes:.0%} of them terminate, after {length:.3g} "
            f"steps on average, though they can last {horizon:,}. Unless that is the goal, add a "
            "constant that makes each step's reward positive, or make the penalty for terminating "
            "larger than the cost of all the remaining steps."
        )

    def _shortened(self) -> bool:
        """Return whether the return rose through shorter episodes, while their steps got worse.

        Where ending soon is the goal, the reward per step stays the same or improves.
        """
        early, rest = EpisodeStats(), list(self._stretches)
        while rest and early.episodes < _FEWEST_EPISODES:
            early = early.merged(rest.pop(0))
        rate = early.returns / early.lengths
        for later in (pooled(rest[i : i + 3]) for i in range(len(rest))):
            margin = 1.1 if mean_length(later) >= 2 else 0.999  # No goal is one step away.
            worse = later.returns / later.lengths < margin * rate
            shorter = mean_length(later) < 0.7 * mean_length(early)
            if later.episodes >= _FEWEST_EPISODES and worse and shorter and exceeds(later, early):
                return True
        return False

    def _ends_in_a_penalty(self, horizon: int) -> bool:
        """Return whether fresh episodes pay for each step, and then end in a failure."""
        everything = pooled(self._stretches)
        survivable = self._time_limit > 0 or everything.terminated < everything.episodes
        if not survivable or len(self._fresh) < 5 or self._steps < 2 * _FEWEST_STEPS:
            return False
        lengths = [episode.length for episode in self._fresh]
        before = sum(episode.total - episode.last_reward for episode in self._fresh)
        rate = before / max(sum(lengths) - len(lengths), 1)
        failed = [x.terminated and x.last_reward < 3 * rate < 0 for x in self._fresh]
        varied = min(lengths) < self._candidates.longest  # The policy has no say in a fixed length.
        return varied and sum(failed) >= 0.8 * len(failed) and max(lengths) < horizon
