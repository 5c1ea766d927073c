"""Compares a run's candidates with its last policy on fresh episodes, and selects one."""

import dataclasses
import math
from collections.abc import Callable

from tropism.agent.learner import Learner
from tropism.agent.selection import Selection, version
from tropism.evaluation.runner import Episode
from tropism.metrics.accumulator import EpisodeStats
from tropism.metrics.significance import (
    exceeds,
    gains,
    lower_bound,
    mean,
    mean_length,
    positive,
    summarize,
    with_variance,
)
from tropism.training.candidates import Candidate, Candidates

_RISK, _EARLY_RISK, _DROP_RISK = 0.01, 0.001, 0.1
"""The levels of the paired t-tests that select a rival, end the comparison early, and drop one."""
_START_RISK, _START_STEPS = 0.25, 5000
"""A trained start needs less to win, if so many steps of training have shown no progress."""
_FEWEST = 5
_MOST = 10
"""While a rival leads within the noise, it plays up to this many times `eval_episodes`."""

Play = Callable[[Learner, int, float], tuple[list[Episode], int]]
"""Plays a policy's fresh episodes from a given one on, within a number of simulator steps. It
returns one episode or more, and the steps that they took."""


@dataclasses.dataclass
class Comparison:
    """All policies play the same episodes in turn. An episode that was cut counts for nothing."""

    candidates: Candidates
    learner: Learner
    spent: int = 0

    def __post_init__(self) -> None:
        self.last = Candidate(self.learner, self.candidates.final)
        self.rivals = self.candidates.rivals(self.learner)
        self.played: dict[Candidate, list[Episode]] = {x: [] for x in (self.last, *self.rivals)}
        self._variance = self.candidates.penalty_variance(self.learner) if self.rivals else 0.0

    def returns(self, candidate: Candidate) -> list[float]:
        return [episode.total for episode in self.played[candidate]]

    def _gain(self, rival: Candidate) -> EpisodeStats:
        return with_variance(gains(self.returns(rival), self.returns(self.last)), self._variance)

    def _is_favoured(self, rival: Candidate) -> bool:
        """Return whether it is a trained start that training is not known to have improved."""
        candidates = self.candidates
        first = candidates.stretches[0] if candidates.stretches else self.last.training
        trained = self.learner.steps - candidates.origin >= _START_STEPS
        progress = exceeds(self.last.training, first, 2)
        return rival is candidates.start and rival.learner.updates > 0 and trained and not progress

    def run(
        self, play: Play, budget: float, episodes: int, *, report: bool, stop: Callable[[], bool]
    ) -> None:
        """Play within `budget` steps. With `report`, the last policy is evaluated in any case."""
        playing = self._affordable(budget)
        if not (playing or report) or not mean_length(self.last.training) <= budget:
            return
        least = episodes if report else min(episodes, _FEWEST)
        while (playing or len(self.played[self.last]) < least) and not stop():
            if not self._play(play, self.last, budget - self.spent):
                return
            for rival in list(playing):  # One that never ends must leave steps for the others.
                if not self._play(play, rival, (budget - self.spent) / len(playing)):
                    playing.remove(rival)
            playing = self._undecided(playing, max(episodes, 3))

    def _affordable(self, budget: float) -> list[Candidate]:
        """Return as many rivals as can play a few episodes each."""
        usual = mean_length(self.last.training)
        lengths = [mean_length(x.training) if x.training.episodes else usual for x in self.rivals]
        count = len(lengths)
        alone = 2 if count and self._is_favoured(self.rivals[0]) else 3
        while count and (_FEWEST if count > 1 else alone) * (usual + sum(lengths[:count])) > budget:
            count -= 1
        return self.rivals[:count]

    def _play(self, play: Play, candidate: Candidate, budget: float) -> bool:
        if budget < 1:
            return False
        episodes, steps = play(candidate.learner, len(self.played[candidate]), budget)
        self.spent += steps
        if whole := bool(episodes) and all(episode.ended for episode in episodes):
            self.played[candidate] += episodes
        return whole

    def _undecided(self, playing: list[Candidate], episodes: int) -> list[Candidate]:
        count = len(self.played[self.last])
        playing = [x for x in playing if not self._is_behind(x, count >= episodes)]
        leader = max(playing, key=lambda x: mean(self._gain(x)), default=None)
        if leader is None or count >= _MOST * episodes:
            return []
        risk = _EARLY_RISK if count % episodes else _RISK
        return [] if count >= _FEWEST and positive(self._gain(leader), risk) else playing

    def _is_behind(self, rival: Candidate, enough: bool) -> bool:
        gain = self._gain(rival)
        tied = gain.episodes >= _FEWEST and not gain.squared_deviations
        hopeless = enough or tied or not rival.learner.updates
        loss = gain._replace(returns=-gain.returns)
        return mean(gain) <= 0 and (hopeless or positive(loss, _DROP_RISK))

    def select(self) -> tuple[Candidate, Selection]:
        """The last policy gives way only to one that is better beyond the noise."""
        proven = self.candidates.proven(self.learner)
        recorded = {version(x.learner): reason for x, reason in reversed(proven.items())}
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
                if (positive(gain, _RISK) or record or favoured) and mean(gain) > max(best, 0):
                    chosen, best, reason = rival, mean(gain), self._result(rival, gain.episodes)
            elif record and chosen is self.last:
                chosen, reason = rival, record
        training = chosen.training, self.last.training
        return chosen, Selection.of(chosen.learner, self.learner, reason, *training)

    def _result(self, rival: Candidate, count: int) -> str:
        own, last = (mean(summarize(self.returns(x)[:count])) for x in (rival, self.last))
        return f"on {count} fresh episodes it returned {own:.4g}, and the last policy {last:.4g}"
