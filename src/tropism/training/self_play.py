"""Selects the policy of a run of self-play by its rating, since its mean return says nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from tropism.agent.checkpointer import Checkpointer
from tropism.agent.core import Core
from tropism.agent.saving import ResumeState, add_prefix, strip_prefix
from tropism.agent.selection import Selection, pack, snapshot, unpack, version
from tropism.agent.team_learner import TeamLearner
from tropism.drivers.multi_agent.matchmaking import margin
from tropism.metrics.accumulator import EpisodeWindow, MetricsAccumulator
from tropism.metrics.significance import is_significant_gain, mean, summarize
from tropism.policy.team import TeamPolicy
from tropism.storage import naming
from tropism.training.averaging import averaged_learner, can_average, interpolate, parameters_of
from tropism.training.config import Envs, RunConfig
from tropism.training.diagnosis import MIN_STEPS
from tropism.training.evaluator import STEP_SHARE, Evaluator
from tropism.training.limit_checks import Measured, unmet_warnings
from tropism.utils.errors import TropismError

_RISK = 0.01
_AVERAGED_SHARE = 0.33
"""Where a policy must sample, its weights are averaged over about this share of the run."""
_MOST_GAMES = 300
"""The most fresh games on each side between a best rated policy and the last."""


class _Rated(NamedTuple):
    number: int
    """The policy's number in the pool."""
    learner: Any


class RatingSelector:
    """Does for self-play what `PolicySelector` does for any other run.

    The best of many ratings is too high, and a policy may gain its rating by exploiting the pool.
    So a best rated policy replaces the last only if it also beats that in fresh games. Where
    moves are hidden, the average of the last policies takes the place of the last.
    """

    within_limits = True

    def __init__(
        self, core: Core[Any], envs: Envs, config: RunConfig, stack: ExitStack, *, has_folder: bool
    ) -> None:
        for name in ("target_return", "eval_every", "eval_env"):
            if getattr(config, name) is not None:
                raise TropismError(
                    f"In self-play the mean return says nothing, so leave {name} out. Each row of "
                    "metrics has a rating and return/random, on which a callback can stop."
                )
        self._core, self._config = core, config
        self._learner: TeamLearner = core.learner
        self._origin, self._episodes = self._learner.steps, 0
        self._evaluator = Evaluator(config, envs, stack) if config.eval_episodes else None
        self._best: list[_Rated] = []
        """The last two policies to join the pool with the best rating. A newcomer's rating comes
        from its predecessors' games, so the latest may have collapsed already."""
        self._average: Any = None
        self.checkpointer: Checkpointer | None = None
        self.finished = self.had_rivals = False
        self.findings: list[str] = []

    @property
    def next_step(self) -> int:
        return self._learner.steps + 1

    def add(self, accumulator: MetricsAccumulator) -> None:
        self._episodes += accumulator.episodes
        self._update_average(accumulator.steps)
        self._core.longest_episode = max(self._core.longest_episode, accumulator.longest)

    def end_row(self, recent: EpisodeWindow, stop: Callable[[], bool]) -> list[float]:
        """Keep the policy if it has just joined the pool with the best rating, or finish."""
        pool, best = self._learner.pool, self._best
        if pool.steps[-1] == self._learner.steps:
            ratings, newest = pool.ratings(), len(pool.steps) - 1
            if newest in ratings and all(ratings[newest] >= ratings[x.number] for x in best):
                self._best = [*best[-1:], _Rated(newest, snapshot(self._learner))]
        return self.finish(stop) if self._learner.steps >= self._config.steps else []

    def _update_average(self, steps: int) -> None:
        learner = self._learner
        if learner.layout.hidden_moves and can_average(learner):
            weight = steps / max(_AVERAGED_SHARE * (learner.steps - self._origin), 1)
            now, keeps = parameters_of(learner), self._average is not None and weight < 1
            self._average = interpolate(self._average, now, weight) if keeps else now

    def _usual(self) -> tuple[TeamLearner, str]:
        """Return the policy to use unless another beats it, and the reason."""
        if self._average is None:
            return self._learner, "no earlier one with a higher rating beat it"
        reason = "it averages the last policies, which circle around the best mixture of moves"
        return averaged_learner(self._learner, self._average), reason

    def finish(self, stop: Callable[[], bool]) -> list[float]:
        last, ratings = self._learner, self._learner.pool.ratings()
        (chosen, reason), rating = self._usual(), ratings[max(ratings)] if ratings else 0.0
        earlier = (x for x in self._best if version(x.learner) != version(last))
        rivals = [(x.learner, ratings[x.number]) for x in earlier if ratings[x.number] > rating]
        share, winners = 0.7 / max(len(rivals), 1), []
        for rival, rival_rating in rivals or [(last, rating)]:
            margins = [] if rival is chosen or stop() else self._margins(rival, chosen, share)
            if is_significant_gain(lead := summarize(margins), _RISK):
                winners.append((mean(lead), rival_rating, lead.episodes, rival))
        if winners:
            gain, rival_rating, rounds, rival = max(winners, key=lambda winner: winner[:2])
            if not self._unmet_limits(rival):
                beaten = "the last policy" if chosen is last else "the average of the last policies"
                chosen, rating = rival, rival_rating
                reason = f"it led {beaten} by {gain:.3g} in {rounds} rounds of fresh games"
        reason = f"{reason}. Its rating is {rating:.3g}, where random play has 0"
        self._core.selection = Selection.of(chosen, last, reason)
        self.finished = self.had_rivals = True
        self.findings = self._unmet_limits(chosen) + self._warnings(rating)
        return []

    def _games(self, policy: TeamPolicy, share: float) -> list[Any]:
        if self._evaluator is None:
            return []
        budget, longest = (
            share * STEP_SHARE * (self._learner.steps - self._origin),
            self._core.longest_episode,
        )
        return self._evaluator.run_unseen_episodes(
            policy, 0, _MOST_GAMES, longest, budget, finished=True
        )

    def _margins(self, first: TeamLearner, second: TeamLearner, share: float) -> list[float]:
        """Return the first policy's mean margin in each round, in which it plays every side.

        Both sample their actions, or every round of a game without chance would be the same.
        """
        layout, own, other = first.layout, first.policy(0), second.policy(1)
        by_side = []
        for side in layout.sides:
            lineup = other.replace({name: own[name] for name in side}, 1)
            games = self._games(lineup, share / len(layout.sides))
            by_side.append([margin(game.by_agent, side, layout.names) for game in games])
        return [sum(x) / len(x) for x in zip(*by_side, strict=False)]

    def _unmet_limits(self, learner: TeamLearner) -> list[str]:
        if not (limits := dict(sorted(learner.algorithm.limits.items()))):
            return []
        games = self._games(learner.policy(0 if learner.layout.hidden_moves else None), 0.3)
        return unmet_warnings(Measured.of(learner, limits, games), None)

    def _warnings(self, rating: float) -> list[str]:
        team = self._learner
        if team.steps - self._origin < MIN_STEPS:
            return []
        if not self._episodes:
            return ["No game has ended, so no policy was rated. Give the games a time limit."]
        if team.layout.hidden_moves and any(x.actor.sample_noise_size == 0 for x in team.groups):
            return [
                "The game has simultaneous moves or hidden state, so a policy that does not choose "
                f"at random can be exploited. {type(team.algorithm).__name__} cannot learn how "
                "often to choose each action. Use PPO or SAC."
            ]
        if rating <= 0 and not team.layout.hidden_moves:
            return [
                f"After {team.steps:,} steps the policy is no better than random play. Train for "
                "longer, and check that the observation shows which action is best."
            ]
        return []

    def selection(self) -> Selection:
        final = self._core.selection if self.finished else None
        reason = "the run did not reach the games that compare it with earlier ones"
        return final or Selection.of(self._usual()[0], self._learner, reason)

    def write_best(self, selection: Selection) -> None:
        assert self.checkpointer is not None
        best, longest = selection.earlier or self._learner, self._core.longest_episode
        self.checkpointer.save_best(best, self._learner.steps, selection.reason, longest)

    def resume_state(self, selection: Selection) -> ResumeState:
        saved = selection.resume_state(self._learner)
        rated = [[x.number, pack(x.learner, self._learner, saved)] for x in self._best]
        saved["self_play"] = {"origin": self._origin, "episodes": self._episodes, "rated": rated}
        saved |= add_prefix("average/", naming.name_arrays(self._average))
        return saved | {"longest_episode": self._core.longest_episode}

    def restore(self, state: ResumeState, checkpointer: Checkpointer, *, same_task: bool) -> None:
        if saved := state.get("self_play"):
            self._origin, self._episodes = saved["origin"], saved["episodes"]
            if arrays := strip_prefix("average/", state):
                self._average = naming.fill(parameters_of(self._learner), arrays)
            rated = saved["rated"] if same_task else []
            self._best = [_Rated(number, unpack(x, self._learner, state)) for number, x in rated]
