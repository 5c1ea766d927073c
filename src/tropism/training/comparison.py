"""Compares a run's candidates with its last policy on fresh episodes, and selects one."""

import dataclasses
import math
from collections.abc import Callable

from tropism.agent.selection import Selection, version
from tropism.agent.team_learner import AnyLearner
from tropism.evaluation.runner import Episode
from tropism.metrics.accumulator import EpisodeStats
from tropism.metrics.significance import (
    exceeds,
    is_significant_gain,
    lower_bound,
    mean,
    mean_length,
    paired_differences,
    summarize,
    with_min_variance,
)
from tropism.training.candidates import Candidate, Candidates

_RISK, _EARLY_RISK, _DROP_RISK = 0.01, 0.001, 0.1
"""The levels of the paired t-tests that select a rival, end the comparison early, and drop one."""
_START_RISK, _START_STEPS = 0.25, 5000
"""The more lenient level for a trained start, and the steps without progress before it applies."""
_MIN_EPISODES = 5
_MAX_MULTIPLE = 10
"""The comparison runs at most this many times `eval_episodes` while a rival's lead is unclear."""

Runner = Callable[[AnyLearner, int, float], tuple[list[Episode], int]]
"""Maps a learner, a first episode's number and a step budget to episodes and the steps taken."""


@dataclasses.dataclass
class Comparison:
    """Runs the last policy and its rivals, which are earlier ones, on the same whole episodes."""

    candidates: Candidates
    learner: AnyLearner
    steps_used: int = 0

    def __post_init__(self) -> None:
        self.last = Candidate(self.learner, self.candidates.final)
        self.rivals = self.candidates.rivals(self.learner)
        self.episodes: dict[Candidate, list[Episode]] = {x: [] for x in (self.last, *self.rivals)}
        self._variance = self.candidates.penalty_variance(self.learner) if self.rivals else 0.0

    def returns(self, candidate: Candidate) -> list[float]:
        return [episode.total for episode in self.episodes[candidate]]

    def _gain(self, rival: Candidate) -> EpisodeStats:
        gain = paired_differences(self.returns(rival), self.returns(self.last))
        return with_min_variance(gain, self._variance)

    def _is_favoured(self, rival: Candidate) -> bool:
        """Return whether the rival is a trained start that this run has not clearly improved on."""
        candidates = self.candidates
        first = candidates.intervals[0] if candidates.intervals else self.last.training
        trained = self.learner.steps - candidates.origin >= _START_STEPS
        progress = exceeds(self.last.training, first, 2)
        return rival is candidates.start and rival.learner.updates > 0 and trained and not progress

    def run(
        self, runner: Runner, budget: float, count: int, *, report: bool, stop: Callable[[], bool]
    ) -> None:
        """Compare within `budget` steps. With `report`, run `count` episodes even with no rival."""
        active = self._rivals_within(budget)
        if not (active or report) or not mean_length(self.last.training) <= budget:
            return
        minimum = count if report else min(count, _MIN_EPISODES)
        while (active or len(self.episodes[self.last]) < minimum) and not stop():
            if not self._run_next(runner, self.last, budget - self.steps_used):
                return
            for rival in list(active):
                share = (budget - self.steps_used) / len(active)  # An episode may never end.
                if not self._run_next(runner, rival, share):
                    active.remove(rival)
            active = self._remaining_rivals(active, max(count, 3))

    def _rivals_within(self, budget: float) -> list[Candidate]:
        """Return as many rivals as can run a few episodes each within the budget."""
        typical = mean_length(self.last.training)
        lengths = [mean_length(x.training) if x.training.episodes else typical for x in self.rivals]
        alone = 2 if lengths and self._is_favoured(self.rivals[0]) else 3
        for count in range(len(lengths), 0, -1):
            episodes = _MIN_EPISODES if count > 1 else alone
            if not episodes * (typical + sum(lengths[:count])) > budget:
                return self.rivals[:count]
        return []

    def _run_next(self, runner: Runner, candidate: Candidate, budget: float) -> bool:
        if budget < 1:
            return False
        episodes, steps = runner(candidate.learner, len(self.episodes[candidate]), budget)
        self.steps_used += steps
        if complete := bool(episodes) and all(episode.ended for episode in episodes):
            self.episodes[candidate] += episodes
        return complete

    def _remaining_rivals(self, active: list[Candidate], episodes: int) -> list[Candidate]:
        count = len(self.episodes[self.last])
        active = [x for x in active if not self._is_behind(x, count >= episodes)]
        leader = max(active, key=lambda x: mean(self._gain(x)), default=None)
        if leader is None or count >= _MAX_MULTIPLE * episodes:
            return []
        risk = _EARLY_RISK if count % episodes else _RISK
        decided = count >= _MIN_EPISODES and is_significant_gain(self._gain(leader), risk)
        return [] if decided else active

    def _is_behind(self, rival: Candidate, enough: bool) -> bool:
        gain = self._gain(rival)
        tied = gain.episodes >= _MIN_EPISODES and not gain.squared_deviations
        droppable = enough or tied or not rival.learner.updates
        loss = gain._replace(returns=-gain.returns)
        return mean(gain) <= 0 and (droppable or is_significant_gain(loss, _DROP_RISK))

    def select(self) -> tuple[Candidate, Selection]:
        """Select the last policy, unless a rival is significantly better."""
        known_better = self.candidates.known_better(self.learner)
        recorded = {version(x.learner): reason for x, reason in reversed(known_better.items())}
        chosen, best = self.last, -math.inf
        reason = "no earlier one is known to be better"
        if self.rivals:
            reason += ", though none could be compared with it on fresh episodes"
        if any(self._gain(rival).episodes >= 3 for rival in self.rivals):
            reason = "no earlier one was better beyond the noise on fresh episodes"
        for rival in self.rivals:
            gain, record = self._gain(rival), recorded.get(version(rival.learner))
            favoured = self._is_favoured(rival) and lower_bound(gain, _START_RISK) > 0
            if gain.episodes >= 3 or favoured:
                supported = is_significant_gain(gain, _RISK) or record or favoured
                if supported and mean(gain) > max(best, 0):
                    chosen, best, reason = rival, mean(gain), self._reason(rival, gain.episodes)
            elif record and chosen is self.last:
                chosen, reason = rival, record
        training = chosen.training, self.last.training
        return chosen, Selection.of(chosen.learner, self.learner, reason, *training)

    def _reason(self, rival: Candidate, count: int) -> str:
        score, last = (mean(summarize(self.returns(x)[:count])) for x in (rival, self.last))
        return f"on {count} fresh episodes it returned {score:.4g}, and the last policy {last:.4g}"
