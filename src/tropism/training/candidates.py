"""Keeps the policies of a run that may turn out to be better than its last one."""

import dataclasses
import math
from typing import Any

import jax

from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection, pack, snapshot, unpack, version
from tropism.agent.team_learner import AnyLearner
from tropism.metrics.accumulator import EpisodeStats, MetricsAccumulator
from tropism.metrics.significance import (
    exceeds,
    is_significant_gain,
    mean,
    mean_length,
    paired_differences,
    standard_error,
    summarize,
    with_min_variance,
)

_INTERVAL_EPISODES, _INTERVAL_SHARE = 8, 1 / 16
"""The minimum length of an interval: in episodes, and as a share of the steps before it."""

_EVALUATION_RISK = 0.002
"""The significance level for evaluations. It is low because the best of many is biased upwards."""

_SAVED_CANDIDATES = ("start", "peak", "top", "opening")
_SAVED_VALUES = ("origin", "next_step", "from_scratch", "longest", "open_steps", "evaluated")


@dataclasses.dataclass(eq=False)
class Candidate:
    learner: AnyLearner
    """A snapshot of the run's learner."""
    training: EpisodeStats = dataclasses.field(default_factory=EpisodeStats)
    """The episodes of the training interval that began with this policy."""
    evaluation: list[float] | None = None
    """The policy's returns on the fixed evaluation episodes."""


class Candidates:
    """Divides training into intervals, and credits each one's returns to its first policy.

    Returns lag behind the policy, which can collapse within an interval, so the first policy is
    the safe one to credit. Intervals end at step counts, so a seed gives the same candidates.
    """

    def __init__(self, learner: AnyLearner, selection: Selection | None, spacing: int = 0) -> None:
        """Start from the agent's `selection`. Later intervals last at least `spacing` steps."""
        self._spacing = spacing
        self.origin = learner.steps
        """The step at which the run began."""
        self.longest = 0
        """The length of the longest training episode."""
        self.begin(learner, selection)
        self.from_scratch = not self.start.learner.updates
        """Whether the first interval shows the return of an untrained policy."""

    def begin(self, learner: AnyLearner, selection: Selection | None) -> None:
        """Discard all scores, and start from the selected policy."""
        self.start = Candidate(snapshot((selection and selection.earlier) or learner))
        self._previous_run = selection.training if selection else (EpisodeStats(), EpisodeStats())
        self.opening = Candidate(snapshot(learner))
        """The policy with which the current interval began."""
        self.peak: Candidate | None = None
        """The policy with the highest training return."""
        self.top: Candidate | None = None
        """The policy with the highest evaluation."""
        self.evaluated: tuple[int, list[float]] = (0, [])
        """The step and the returns of the latest evaluation."""
        self.intervals: list[EpisodeStats] = []
        self.next_step, self.open_steps, self.from_scratch = learner.steps + 1, 0, False

    def add(self, accumulator: MetricsAccumulator) -> None:
        self.opening.training = self.opening.training.merge(accumulator.episode_stats)
        self.open_steps += accumulator.steps
        self.longest = max(self.longest, accumulator.longest)

    def end_interval_if_due(self, learner: AnyLearner) -> bool:
        """End the current interval if it is long enough, and return whether it ended."""
        if learner.steps < self.next_step:
            return False
        done = learner.steps - self.origin
        length = max(int(done * _INTERVAL_SHARE), min(done, self._spacing), 1)
        self.next_step = learner.steps + length
        ended = self.opening
        if ended.training.episodes < _INTERVAL_EPISODES:
            return False
        self.intervals.append(ended.training)
        if self.peak is None or _training_score(ended) >= _training_score(self.peak):
            self.peak = ended
        self.opening, self.open_steps = Candidate(snapshot(learner)), 0
        return True

    def add_evaluation(self, learner: AnyLearner, returns: list[float]) -> None:
        self.evaluated = learner.steps, returns
        if self.top is None or _evaluation_score(self.top) <= mean(summarize(returns)):
            self.top = Candidate(snapshot(learner), evaluation=returns)

    @property
    def final(self) -> EpisodeStats:
        """The latest training episodes, or none if no episode has ended for a long time."""
        latest = self.opening.training
        if latest.episodes >= _INTERVAL_EPISODES or not self.intervals:
            return latest
        latest = self.intervals[-1].merge(latest)
        return latest if self.open_steps <= 2 * latest.lengths + self._spacing else EpisodeStats()

    def rivals(self, learner: AnyLearner) -> list[Candidate]:
        """Return the candidates other than the last policy, the most promising first."""
        trained = self.start.learner.updates > 0
        ordered = [*self.known_better(learner), self.start if trained else None, self.top]
        if len(self.intervals) > 1:
            ordered += [self.peak, self.start]
        distinct: dict[tuple[int, int], Candidate] = {}
        for candidate in filter(None, ordered):
            distinct.setdefault(version(candidate.learner), candidate)
        distinct.pop(version(learner), None)
        return list(distinct.values())

    def penalty_variance(self, learner: AnyLearner) -> float:
        """Return the variance that rare penalties add to a return, which few episodes can miss."""
        if (rewards := learner.rewards) is None:
            return 0.0
        length = mean_length(self.final) if self.final.episodes else self.longest
        return length * float(jax.device_get(rewards).penalty_variance)

    def known_better(self, learner: AnyLearner) -> dict[Candidate, str]:
        """Return the candidates whose recorded returns beat the last policy's, best first.

        Each one maps to the reason for selecting it.
        """
        better, final, (step, latest) = [], self.final, self.evaluated
        self.start.training, variance = self._start_returns(), self.penalty_variance(learner)
        for candidate in filter(None, (self.peak, self.start)):
            if exceeds(with_min_variance(candidate.training, variance), final):
                score = mean(candidate.training)
                text = f"training returned {score:.4g} just after it, and {mean(final):.4g}"
                better.append((score, candidate, f"{text} at the end"))
        if self.peak is None or self.peak.learner.steps < step:  # No higher peak has come since.
            for candidate in filter(None, (self.top, self.start)):
                gain = paired_differences(candidate.evaluation or [], latest)
                if is_significant_gain(with_min_variance(gain, variance), _EVALUATION_RISK):
                    score, now = _evaluation_score(candidate), mean(summarize(latest))
                    reason = f"its evaluation was {score:.4g}, and the latest one {now:.4g}"
                    better.append((score, candidate, reason))
        better.sort(key=lambda x: -x[0])
        return {x: reason for _, x, reason in better if version(x.learner) != version(learner)}

    def _start_returns(self) -> EpisodeStats:
        """Return the starting policy's returns in the previous run, if this run continues it.

        The environment may have changed, which would make those returns meaningless.
        """
        selected, final = self._previous_run
        first = self.intervals[0] if self.intervals else self.opening.training
        continues = abs(mean(first) - mean(final)) < (mean(selected) - mean(final)) / 2
        return selected if continues else EpisodeStats()

    def select(self, learner: AnyLearner) -> Selection:
        """Select a policy by the recorded returns, without running further episodes."""
        for candidate, reason in self.known_better(learner).items():
            return Selection.of(candidate.learner, learner, reason, candidate.training, self.final)
        return Selection.of(learner, learner, "no earlier one is known to be better")

    def reset_scores(self, learner: AnyLearner) -> None:
        """Discard all scores, since the task has changed. The best candidate becomes the start."""
        best = next(iter(self.rivals(learner)), self.start)
        self.begin(learner, None)
        self.start = Candidate(best.learner)

    def resume_state(self, learner: AnyLearner) -> ResumeState:
        saved: ResumeState = {}
        header: dict[str, Any] = {name: getattr(self, name) for name in _SAVED_VALUES}
        for name in _SAVED_CANDIDATES:
            if (x := getattr(self, name)) is not None:
                header[name] = pack(x.learner, learner, saved), x.training, x.evaluation
        header |= {"stretches": self.intervals, "before": self._previous_run}
        return {**saved, "candidates": header}

    def restore(self, learner: AnyLearner, saved: ResumeState) -> None:
        header = saved["candidates"]
        for name in _SAVED_VALUES:
            setattr(self, name, header[name])
        for name in header.keys() & _SAVED_CANDIDATES:
            counts, training, evaluation = header[name]
            restored = unpack(counts, learner, saved)
            setattr(self, name, Candidate(restored, EpisodeStats(*training), evaluation))
        self.intervals = [EpisodeStats(*x) for x in header["stretches"]]
        self._previous_run = EpisodeStats(*header["before"][0]), EpisodeStats(*header["before"][1])


def _training_score(candidate: Candidate) -> float:
    """Return the mean training return less one standard error, to discount lucky intervals."""
    return mean(candidate.training) - standard_error(candidate.training)


def _evaluation_score(candidate: Candidate) -> float:
    return mean(summarize(candidate.evaluation)) if candidate.evaluation else -math.inf
