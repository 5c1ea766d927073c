"""Keeps the policies of a run that may turn out to be better than its last one."""

import dataclasses
import math
from typing import Any

import jax

from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection, pack, snapshot, unpack, version
from tropism.metrics.accumulator import EpisodeStats, MetricsAccumulator
from tropism.metrics.significance import (
    exceeds,
    gains,
    mean,
    mean_length,
    positive,
    standard_error,
    summarize,
    with_variance,
)

_STRETCH_EPISODES = 8
_STRETCH_SHARE = 1 / 16
"""A stretch holds at least that many episodes, and this share of the steps before it."""

_EVALUATION_RISK = 0.002
"""The highest of many evaluations is flattered by luck, so it must win clearly."""

_SLOTS = ("start", "peak", "top", "opening")
_PLAIN = ("origin", "next_step", "from_scratch", "longest", "open_steps", "evaluated")


@dataclasses.dataclass(eq=False)
class Candidate:
    learner: Learner
    """A snapshot."""
    training: EpisodeStats = dataclasses.field(default_factory=EpisodeStats)
    """The episodes of the stretch of training that began with it."""
    evaluation: list[float] | None = None
    """Its returns on the episodes that every evaluation plays."""


class Candidates:
    """Divides training into stretches, and credits each to the policy with which it began.

    Returns lag behind the policy that earned them, and a policy that collapses does so within a
    stretch, so the first policy of a stretch is the safe one to credit. Stretches end at step
    counts that do not depend on the clock, so a seed always gives the same candidates.
    """

    def __init__(self, learner: Learner, selection: Selection | None, spacing: int = 0) -> None:
        """`selection` is the agent's own. Later stretches last at least `spacing` steps."""
        self._spacing = spacing
        self.origin = learner.steps
        self.longest = 0
        self.begin(learner, selection)
        self.from_scratch = not self.start.learner.updates
        """Whether the first stretch shows what random play earns."""

    def begin(self, learner: Learner, selection: Selection | None) -> None:
        """Forget all scores, and start from the selected policy."""
        self.start = Candidate(snapshot((selection and selection.earlier) or learner))
        self._before = selection.training if selection else (EpisodeStats(), EpisodeStats())
        self.opening = Candidate(snapshot(learner))
        """The policy with which the open stretch began."""
        self.peak: Candidate | None = None
        """The policy with the highest training return."""
        self.top: Candidate | None = None
        """The policy with the highest evaluation."""
        self.evaluated: tuple[int, list[float]] = (0, [])
        """The step and the returns of the latest evaluation."""
        self.stretches: list[EpisodeStats] = []
        self.next_step, self.open_steps, self.from_scratch = learner.steps + 1, 0, False

    def add(self, accumulator: MetricsAccumulator) -> None:
        self.opening.training = self.opening.training.merged(accumulator.ended)
        self.open_steps += accumulator.steps
        self.longest = max(self.longest, accumulator.longest)

    def offer(self, learner: Learner) -> bool:
        """End the open stretch if that is due, and return whether it was."""
        if learner.steps < self.next_step:
            return False
        done = learner.steps - self.origin
        self.next_step = learner.steps + max(
            int(done * _STRETCH_SHARE), min(done, self._spacing), 1
        )
        ended = self.opening
        if ended.training.episodes < _STRETCH_EPISODES:
            return False
        self.stretches.append(ended.training)
        if self.peak is None or _merit(ended) >= _merit(self.peak):
            self.peak = ended
        self.opening, self.open_steps = Candidate(snapshot(learner)), 0
        return True

    def add_evaluation(self, learner: Learner, returns: list[float]) -> None:
        self.evaluated = learner.steps, returns
        if self.top is None or _evaluation(self.top) <= mean(summarize(returns)):
            self.top = Candidate(snapshot(learner), evaluation=returns)

    @property
    def final(self) -> EpisodeStats:
        """The latest episodes of training. There are none if episodes have ceased to end."""
        latest = self.opening.training
        if latest.episodes >= _STRETCH_EPISODES or not self.stretches:
            return latest
        latest = self.stretches[-1].merged(latest)
        return latest if self.open_steps <= 2 * latest.lengths + self._spacing else EpisodeStats()

    def rivals(self, learner: Learner) -> list[Candidate]:
        """Return the candidates other than the last policy, the most promising first."""
        trained = self.start.learner.updates > 0
        found = [*self.proven(learner), self.start if trained else None, self.top]
        if len(self.stretches) > 1:
            found += [self.peak, self.start]
        distinct: dict[tuple[int, int], Candidate] = {}
        for candidate in filter(None, found):
            distinct.setdefault(version(candidate.learner), candidate)
        distinct.pop(version(learner), None)
        return list(distinct.values())

    def penalty_variance(self, learner: Learner) -> float:
        """Return the variance that rare penalties add to a return, which few episodes can miss."""
        if (rewards := learner.rewards) is None:
            return 0.0
        length = mean_length(self.final) if self.final.episodes else self.longest
        return length * float(jax.device_get(rewards).penalty_variance)

    def proven(self, learner: Learner) -> dict[Candidate, str]:
        """Return those that the records show to beat the last policy, best first, with reasons."""
        found, final, (step, latest) = [], self.final, self.evaluated
        self.start.training, variance = self._carried(), self.penalty_variance(learner)
        for candidate in filter(None, (self.peak, self.start)):
            if exceeds(with_variance(candidate.training, variance), final):
                score = mean(candidate.training)
                reason = (
                    f"training returned {score:.4g} just after it, and {mean(final):.4g} at the end"
                )
                found.append((score, candidate, reason))
        if self.peak is None or self.peak.learner.steps < step:  # Or else it has improved since.
            for candidate in filter(None, (self.top, self.start)):
                gain = with_variance(gains(candidate.evaluation or [], latest), variance)
                if positive(gain, _EVALUATION_RISK):
                    score, now = _evaluation(candidate), mean(summarize(latest))
                    reason = f"its evaluation was {score:.4g}, and the latest one {now:.4g}"
                    found.append((score, candidate, reason))
        found.sort(key=lambda x: -x[0])
        return {x: reason for _, x, reason in found if version(x.learner) != version(learner)}

    def _carried(self) -> EpisodeStats:
        """Return what the starting policy earned earlier, if training goes on as it left off.

        The environment may be another one, in which the earlier returns mean nothing.
        """
        earned, ending = self._before
        first = self.stretches[0] if self.stretches else self.opening.training
        if abs(mean(first) - mean(ending)) < (mean(earned) - mean(ending)) / 2:
            return earned
        return EpisodeStats()

    def select(self, learner: Learner) -> Selection:
        """Select a policy by the records alone."""
        for candidate, reason in self.proven(learner).items():
            return Selection.of(candidate.learner, learner, reason, candidate.training, self.final)
        return Selection.of(learner, learner, "no earlier one is known to be better")

    def rescore(self, learner: Learner) -> None:
        """Forget all scores, since the task has changed. The best candidate becomes the start."""
        kept = next(iter(self.rivals(learner)), self.start)
        self.begin(learner, None)
        self.start = Candidate(kept.learner)

    def progress(self, learner: Learner) -> ResumeState:
        saved: ResumeState = {}
        about: dict[str, Any] = {name: getattr(self, name) for name in _PLAIN}
        for name in _SLOTS:
            if (x := getattr(self, name)) is not None:
                about[name] = pack(x.learner, learner, saved), x.training, x.evaluation
        about |= {"stretches": self.stretches, "before": self._before}
        return {**saved, "candidates": about}

    def restore(self, learner: Learner, progress: ResumeState) -> None:
        about = progress["candidates"]
        for name in _PLAIN:
            setattr(self, name, about[name])
        for name in about.keys() & _SLOTS:
            counts, training, evaluation = about[name]
            kept = unpack(counts, learner, progress)
            setattr(self, name, Candidate(kept, EpisodeStats(*training), evaluation))
        self.stretches = [EpisodeStats(*x) for x in about["stretches"]]
        self._before = EpisodeStats(*about["before"][0]), EpisodeStats(*about["before"][1])


def _merit(candidate: Candidate) -> float:
    """Take a standard error off the training return, so that a short, lucky stretch counts less."""
    return mean(candidate.training) - standard_error(candidate.training)


def _evaluation(candidate: Candidate) -> float:
    return mean(summarize(candidate.evaluation)) if candidate.evaluation else -math.inf
