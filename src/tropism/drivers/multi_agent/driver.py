"""The driver that steps environments of several agents, and updates a team."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tropism.agent.saving import ResumeState, add_prefix, strip_prefix
from tropism.agent.team_learner import TeamLearner
from tropism.drivers.multi_agent.action_log import TeamActionLog
from tropism.drivers.multi_agent.collector import TeamCollector
from tropism.drivers.multi_agent.matchmaking import Matchmaker
from tropism.drivers.multi_agent.probe import OppositionWatch
from tropism.envs.multi_agent.batch import JointEnvs, Results
from tropism.envs.multi_agent.joint import TURN
from tropism.envs.rng_state import ResetState
from tropism.metrics.accumulator import EpisodeStats, Intervals, MetricsAccumulator
from tropism.metrics.info import InfoCounter
from tropism.spaces.costs import CostReader
from tropism.spaces.validation import TimeStep, locate_error
from tropism.utils.errors import TropismError
from tropism.utils.signals import uninterrupted

_PREFIX = "rollout/"


class TeamDriver:
    """Steps all environments once at a time. It can pause and be saved between two such steps."""

    def __init__(self, team: TeamLearner, envs: JointEnvs, *, resumable: bool) -> None:
        team.prepare_for_host(envs.size)
        self._team, self._envs, size = team, envs, envs.size
        envs.reads_state = team.layout.state == "state"
        self._collector = TeamCollector(team, size)
        self._log = TeamActionLog(envs, self._collector) if resumable else None
        self._matchmaker = Matchmaker(team, size) if team.layout.self_play else None
        self._watch = OppositionWatch(team.layout)
        self._accumulator, self._info = (
            MetricsAccumulator(restarts=envs.restarts),
            InfoCounter(size),
        )
        self._costs = CostReader(names) if (names := team.groups[0].problem.costs) else None
        self._returns = [0.0] * size
        self._to_reset: dict[int, ResetState | None] = {}
        self._time = self._rollouts_left = 0
        """The steps of each environment in this rollout, and the rollouts left in this row."""

    def start(self) -> None:
        seed = self._team.env_seed()
        self._to_reset = {env: {"seed": seed + env} for env in range(self._envs.size)}
        self._reset()

    @property
    def row_in_progress(self) -> bool:
        return self._accumulator.steps > 0

    def run(self, per_row: int, max_rollouts: int, should_pause: Callable[[], bool]) -> Intervals:
        if not self.row_in_progress:
            self._rollouts_left = per_row
        clock, times, paused = time.perf_counter, self._accumulator.times, False
        while self._rollouts_left and not paused:
            if self._time < self._team.rollout_shape[0]:
                began = clock()
                self._reset()
                restarted = clock()
                tables = self._collector.act(self._time)
                actions = self._collector.to_user(tables, dict(enumerate(self._collector.acting)))
                acting = clock() - restarted
                self._record(tables, self._envs.step(actions))
                times["acting"] += acting
                times["environment"] += clock() - began - acting
            if self._time == self._team.rollout_shape[0]:
                self._update()
            paused = should_pause()
        if not self._rollouts_left:
            yield from self.finish()

    def _reset(self) -> None:
        while self._to_reset:
            results = self._envs.reset(self._to_reset)
            turns = {env: x.info[TURN] for env, x in results.items() if x is not None}
            checked = self._collector.check(turns, started=True)
            with uninterrupted():
                games = self._matchmaker
                players = {env: games.start_game(env) for env in turns} if games else {}
                self._collector.start(turns, checked, players)
                for env in turns:
                    del self._to_reset[env]
                    self._returns[env] = 0.0
                    self._info.flags[env].clear()
                self._abandon_crashed(results)

    def _abandon_crashed(self, results: Results) -> None:
        if crashed := [env for env, step in results.items() if step is None]:
            self._accumulator.restarts = (self._accumulator.restarts or 0) + 1
        for env in crashed:
            self._abandon(env)

    def _abandon(self, env: int) -> None:
        self._collector.abandon(env)
        self._to_reset[env] = {"seed": self._team.env_seed(self._envs.restarts or 0) + env}

    def _record(self, tables: list[Any], results: Results) -> None:
        steps = {env: step for env, step in results.items() if step is not None}
        turns = {env: step.info[TURN] for env, step in steps.items()}
        checked, costs = self._collector.check(turns, started=False), self._read_costs(steps)
        with uninterrupted():
            self._abandon_crashed(results)
            self._collector.record(turns, checked, costs)
            if self._log:
                self._log.stepped(tables)
            for env, step in steps.items():
                self._count(env, step)
            self._time += 1
            self._team.steps += len(results)
            self._accumulator.steps += len(results)

    def _read_costs(self, steps: Mapping[int, TimeStep]) -> Any:
        if self._costs is None:
            return None
        costs = np.zeros((self._envs.size, len(self._team.algorithm.limits)), np.float32)
        for env, step in steps.items():
            try:
                costs[env] = self._costs(step.info, done=step.terminated or step.truncated)
            except TropismError as error:
                raise locate_error(error, env, self._collector.lengths[env] + 1) from None
        return costs

    def _count(self, env: int, step: TimeStep) -> None:
        accumulator, done = self._accumulator, step.terminated or step.truncated
        accumulator.rewards += step.reward
        self._returns[env] += step.reward
        if len(step.info) > 1:
            self._info.add(env, step.info, done, accumulator)
        if not done:
            games, length = self._matchmaker, self._collector.lengths[env]
            if games and (players := games.after_opening(env, length)):
                self._collector.hand_over(env, players)
            return
        self._to_reset[env], returns = None, step.info[TURN].returns
        length, groups = self._collector.lengths[env], self._team.layout.groups
        accumulator.add_episodes(
            EpisodeStats(1, self._returns[env], length, 0.0, step.terminated, length)
        )
        self._info.end_episode(env, accumulator)
        self._watch.add(returns)
        if self._matchmaker:
            self._matchmaker.end_game(env, returns, length, accumulator)
        elif len(groups) > 1:
            for label, names in groups.items():
                accumulator.add_mean(f"return/{label}", sum(returns[x] for x in names) / len(names))

    def _update(self) -> None:
        with uninterrupted():
            self._time, self._rollouts_left = 0, max(self._rollouts_left - 1, 0)
            if self._matchmaker:
                self._matchmaker.choose_earlier_self()
            self._collector.flush(self._accumulator)
        self._info.warn_once()

    def finish(self) -> Intervals:
        if self.row_in_progress:
            if self._time:
                self._update()
            accumulator = self._accumulator
            self._accumulator = MetricsAccumulator(restarts=accumulator.restarts and 0)
            accumulator.seconds = sum(accumulator.times.values())
            if self._matchmaker:
                self._matchmaker.end_row(accumulator)
            self._watch.warn_once()
            yield accumulator

    def resume_state(self) -> ResumeState:
        saved = self._collector.resume_state() | (self._log.resume_state() if self._log else {})
        saved |= {
            "time": self._time,
            "rollouts_left": self._rollouts_left,
            "returns": self._returns,
        }
        saved |= {"to_reset": [*self._to_reset.items()], "info": vars(self._info)}
        saved["games"] = self._matchmaker and self._matchmaker.resume_state()
        saved["unseen_costs"] = self._costs and self._costs.unseen
        return add_prefix(_PREFIX, saved) | {"tally": vars(self._accumulator)}

    def restore(self, saved: ResumeState) -> str | None:
        own = strip_prefix(_PREFIX, saved)
        if not (self._log and self._collector.restore(own)):
            self.start()
            return "the checkpoint holds no rollout that fits them"
        self._accumulator = MetricsAccumulator.from_json(saved["tally"])
        self._time, self._rollouts_left = own["time"], own["rollouts_left"]
        self._returns, self._to_reset = own["returns"], dict(own["to_reset"])
        vars(self._info).update(own["info"])
        if self._matchmaker:
            self._matchmaker.restore(own["games"])
        if self._costs and own["unseen_costs"] is not None:
            self._costs.unseen = own["unseen_costs"]
        failures = self._log.replay(own, self._returns, self._to_reset)
        for env in failures:
            self._abandon(env)
        return next(iter(failures.values()), None)
