"""Detects problems in a run that raised no error, and writes a warning for each."""

import math

from tropism.agent.team_learner import AnyLearner
from tropism.evaluation.runner import Episode
from tropism.metrics.accumulator import EpisodeStats
from tropism.metrics.significance import (
    STANDARD_ERRORS,
    exceeds,
    mean,
    mean_length,
    pool_stats,
    standard_deviation,
    summarize,
)
from tropism.training.candidates import Candidate
from tropism.training.comparison import Comparison

MIN_STEPS, _STEPS_TO_LEARN = 5_000, 15_000
"""The shortest run that is diagnosed, and the shortest in which progress is expected."""
MIN_EPISODES = 20


class Diagnosis:
    """The checks on a finished run. Each reports only a significant and large difference."""

    def __init__(
        self, comparison: Comparison, chosen: Candidate, *, same_task: bool, time_limit: int
    ) -> None:
        """Set `same_task` if the comparison ran in the same kind of environment as training."""
        self._candidates = comparison.candidates
        self._intervals, self._final = self._candidates.intervals, comparison.last.training
        self._chosen, self._last_is_used = chosen, chosen is comparison.last
        self._fresh: list[Episode] = comparison.episodes[chosen] if same_task else []
        self._returns = summarize(episode.total for episode in self._fresh)
        self._steps = comparison.learner.steps - self._candidates.origin
        self._time_limit, self._learner = time_limit, comparison.learner

    @property
    def _enough_data(self) -> bool:
        return self._steps >= MIN_STEPS and len(self._intervals) > 1

    def findings(self) -> list[str]:
        if message := self._constant_reward_warning():
            return [message]
        if not self._enough_data:
            return []
        stalled = self._early_ending_warning() or self._no_progress_warning()
        messages = [self.collapse_warning(), stalled, self._determinism_warning()]
        if any(messages) or self._chosen.learner.updates:
            return [message for message in messages if message]
        return [
            "The untrained policy did better than the last one, so it is used, and training has "
            "achieved nothing. Train for longer, or with a lower learning_rate."
        ]

    def _return_scale(self, high: EpisodeStats) -> float:
        """Return the scale against which a drop from the return `high` is judged."""
        if self._candidates.from_scratch and not self._never_improved:
            return mean(high) - mean(self._intervals[0])
        return abs(mean(high))

    @property
    def _never_improved(self) -> bool:
        """Whether training never rose above the return of its first interval."""
        peak = self._candidates.peak
        return peak is None or not exceeds(peak.training, self._intervals[0])

    def collapse_warning(self) -> str | None:
        peak, final = self._candidates.peak, self._final
        if not self._enough_data or peak is None or not exceeds(peak.training, final):
            return None
        high, low = mean(peak.training), mean(final)
        large = max(self._return_scale(peak.training) / 2, standard_deviation(peak.training))
        if high - low < large:
            return None
        if self._last_is_used and not mean(self._returns) < (high + low) / 2:
            return None  # Fresh episodes show no harm to the deterministic policy.
        if self._last_is_used:
            outcome = (
                "The last policy is still used, since it did no worse on fresh episodes, so "
                "the environment may have changed. A run folder keeps the policy of the peak as "
                "best.safetensors."
            )
        else:
            outcome = (
                f"The best policy, of step {self._chosen.learner.steps:,}, is used, but further "
                "training continues from the last one."
            )
        return (
            f"Training ended far below its peak: the return fell from {high:.4g} after step "
            f"{peak.learner.steps:,} to {low:.4g}. {outcome} To prevent such a fall, lower "
            "learning_rate or let it decay, and check that the rewards do not drift."
        )

    def _determinism_warning(self) -> str | None:
        sampling, fresh = self._chosen.training, self._returns
        if fresh.episodes < 3 or not sampling.episodes:
            return None
        gap, spread = mean(sampling) - mean(fresh), standard_deviation(sampling)
        error = math.sqrt(1 / fresh.episodes + 1 / sampling.episodes)
        noise = max(spread, standard_deviation(fresh)) * error
        large = max(spread, self._return_scale(sampling) / 2, 0.1 * abs(mean(sampling)))
        if not gap > max(STANDARD_ERRORS * noise, large):
            return None
        return (
            f"The deterministic policy returns {mean(fresh):.4g}, far less than the "
            f"{mean(sampling):.4g} of the sampling one in training. It relies on chance to leave a "
            "loop, or to make up for what it cannot see. Use agent.policy(deterministic=False), or "
            "--stochastic, or make it recurrent with Network(recurrent='lstm')."
        )

    def _constant_reward_warning(self) -> str | None:
        episodes = pool_stats([*self._intervals, self._candidates.opening.training])
        if self._steps < MIN_STEPS or not self._candidates.from_scratch:
            return None
        return constant_reward(self._learner, episodes, self._steps)

    def _no_progress_warning(self) -> str | None:
        peak, first = self._candidates.peak, self._intervals[0]
        late = pool_stats(self._intervals[len(self._intervals) // 2 :])
        if not self._candidates.from_scratch or peak is None:
            return None
        if not can_show_progress(first, self._steps):
            return None
        if late.episodes < MIN_EPISODES or not self._never_improved:
            return None
        # The first interval alone may be lucky, so the first quarter is compared too.
        early = pool_stats(self._intervals[: len(self._intervals) // 4 + 1])
        recent = late, self._final, self._returns
        if exceeds(late, early, 2) or any(exceeds(x, first, 2) for x in recent):
            return None
        if standard_deviation(first) > 3 * standard_deviation(late):
            return None  # It may have learned within the first interval.
        if standard_deviation(pool_stats(self._intervals)) > 3 * standard_deviation(peak.training):
            return None  # Rare, large rewards would hide any progress.
        return (
            f"After {self._steps:,} steps the policy is no better than random play, as far as the "
            f"returns show: they averaged {mean(first):.4g} at the start and {mean(late):.4g} in "
            "the later part. Train for longer, check that the observation shows which action is "
            "best, and if random play rarely reaches a reward, set explore=True."
        )

    def _early_ending_warning(self) -> str | None:
        training = self._chosen.training if self._chosen.training.episodes else self._final
        if not (mean(training) < 0 and training.terminated >= 0.8 * training.episodes):
            return None
        length, horizon = mean_length(training), max(self._time_limit, self._candidates.longest)
        too_long = length > 0.7 * horizon
        if too_long or not (self._episodes_shrank() or self._ends_in_penalty(horizon)):
            return None
        return (
            "The policy seems to end episodes early to escape negative rewards: "
            f"{training.terminated / training.episodes:.0%} of them terminate, after {length:.3g} "
            f"steps on average, though they can last {horizon:,}. Unless that is the goal, add a "
            "constant that makes each step's reward positive, or make the penalty for terminating "
            "larger than the cost of all the remaining steps."
        )

    def _episodes_shrank(self) -> bool:
        """Return whether the return rose through shorter episodes, while step rewards fell.

        Where ending soon is the goal, the reward per step stays the same or improves.
        """
        early, rest = EpisodeStats(), list(self._intervals)
        while rest and early.episodes < MIN_EPISODES:
            early = early.merge(rest.pop(0))
        rate = early.returns / early.lengths
        for later in (pool_stats(rest[i : i + 3]) for i in range(len(rest))):
            margin = 1.1 if mean_length(later) >= 2 else 0.999  # No goal is one step away.
            worse = later.returns / later.lengths < margin * rate
            shorter = mean_length(later) < 0.7 * mean_length(early)
            if later.episodes >= MIN_EPISODES and worse and shorter and exceeds(later, early):
                return True
        return False

    def _ends_in_penalty(self, horizon: int) -> bool:
        """Return whether fresh episodes have negative step rewards, and end in a large penalty."""
        overall = pool_stats(self._intervals)
        survivable = self._time_limit > 0 or overall.terminated < overall.episodes
        if not survivable or len(self._fresh) < 5 or self._steps < 2 * MIN_STEPS:
            return False
        lengths = [episode.length for episode in self._fresh]
        before = sum(episode.total - episode.last_reward for episode in self._fresh)
        rate = before / max(sum(lengths) - len(lengths), 1)
        failed = [x.terminated and x.last_reward < 3 * rate < 0 for x in self._fresh]
        varied = min(lengths) < self._candidates.longest  # The policy cannot affect a fixed length.
        return varied and sum(failed) >= 0.8 * len(failed) and max(lengths) < horizon


def can_show_progress(first: EpisodeStats, steps: int) -> bool:
    """Return whether a run is long enough to learn, and its `first` episodes came before that."""
    return steps >= _STEPS_TO_LEARN and first.lengths <= steps / 4


def constant_reward(learner: AnyLearner, episodes: EpisodeStats, steps: int) -> str | None:
    """Warn if all rewards were equal, unless the length of an episode gave a signal."""
    if episodes.episodes > 1 and not standard_deviation(episodes) <= 1e-6 * abs(mean(episodes)):
        return None
    extremes = learner.reward_range
    if extremes is None and episodes.episodes >= MIN_EPISODES and not mean(episodes):
        extremes = 0.0, 0.0
    if extremes is None:
        return None
    only_lowest = extremes[0] == extremes[1]
    if learner.relabelled_copies and episodes.episodes >= MIN_EPISODES:
        # The range includes relabelled rewards, so the returns must show what was really met.
        per_step = mean(episodes) / mean_length(episodes)
        only_lowest = math.isclose(per_step, extremes[0], rel_tol=1e-6)
    if not only_lowest:
        return None
    seen = f"Every reward was {extremes[0]:.4g}" if extremes[0] else "No reward was met"
    remedy = "Set explore=True, which adds a bonus for reaching new observations"
    if learner.algorithm.explore:
        remedy = "Train for longer"
    return (
        f"{seen} in {steps:,} steps, so the policy has learned nothing about the task. "
        f"{remedy}, or reward progress towards the goal."
    )
