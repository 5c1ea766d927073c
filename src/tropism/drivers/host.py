"""The driver that steps Gymnasium environments from Python."""

import time
from collections.abc import Callable
from typing import Any

from tropism.agent.collector import Collector, EnvShard, LearnerLike
from tropism.agent.saving import ResumeState
from tropism.drivers.action_log import ActionLog
from tropism.envs.goals import goal_functions
from tropism.envs.host import HostEnvs, refuse_running_statistics
from tropism.envs.vector.replayable import Replayable
from tropism.metrics.accumulator import Intervals
from tropism.spaces.validation import TimeStep

_SLOW_ROLLOUT_SECONDS = 0.3
"""Once the first rollout has taken this long, its update is compiled while it goes on."""


class HostDriver:
    """Steps environments on the host. It can pause and be saved after any environment's step."""

    def __init__(
        self, learner: LearnerLike, envs: HostEnvs, shard: EnvShard, *, resumable: bool
    ) -> None:
        self._learner, self._envs = learner, envs
        goals = goal_functions(envs) if learner.relabelled_copies else None
        self.collector = Collector(learner, envs.size, shard, goals, together=True)
        self._action_log = None
        if resumable and isinstance(envs, Replayable):
            self._action_log = ActionLog(envs, self.collector)
        self.stepped: Any = self._record_and_log if self._action_log else self.collector.record
        self._rollouts_left = 0
        self._compiled = False
        self._num_stepped = 0
        """The number of environments that have taken the step in progress."""
        self._lagging: list[int] = []
        """The environments that have not taken a step that an exception interrupted."""

    def start(self) -> None:
        refuse_running_statistics(self._envs)
        self._reset()

    def _reset(self) -> None:
        self._envs.reset(self._learner.env_seed(), self)

    def started(self, env_index: int, step: TimeStep) -> None:
        checked = self.collector.check_observation(
            env_index, step.observation, step.info, step.mask
        )
        self.collector.set_observation(env_index, checked)
        if self._action_log:
            self._action_log.started(env_index)

    def _record_and_log(self, env_index: int, step: TimeStep) -> None:
        assert self._action_log
        self.collector.record(env_index, step)
        self._action_log.stepped(env_index)
        self._num_stepped = env_index + 1

    @property
    def row_in_progress(self) -> bool:
        return self.collector.accumulator.steps > 0

    def run(self, per_row: int, max_rollouts: int, should_pause: Callable[[], bool]) -> Intervals:
        collector, clock, paused = self.collector, time.perf_counter, False
        times = collector.accumulator.times
        if not self.row_in_progress:
            self._rollouts_left = per_row
            collector.merge(per_row)
        self._step_lagging()
        envs, filled = self._envs, max(collector.filled)
        while self._rollouts_left and not paused:
            began = clock()
            envs.restart(self)
            if filled < collector.length:
                restarted = clock()
                actions = collector.act()
                acting = clock() - restarted
                envs.step(actions, self)
                self._num_stepped, filled = 0, max(collector.filled)
                times["acting"] += acting
                began += acting
            times["environment"] += clock() - began
            if filled == collector.length:
                self._update()
                self._compiled, filled = True, 0
            elif not self._compiled and times["environment"] > _SLOW_ROLLOUT_SECONDS:
                collector.compile_ahead()
                self._compiled = True
            paused = should_pause()
        if not self._rollouts_left:
            yield from self.finish()

    def _update(self) -> None:
        """Learn from the full rollout. After an exception, it counts only if it was used up."""
        collector = self.collector
        try:
            collector.flush()
        finally:
            if not any(collector.filled):
                self._rollouts_left = max(self._rollouts_left - collector.rollouts, 0)
                collector.merge(self._rollouts_left)

    def _step_lagging(self) -> None:
        while self._lagging:
            assert isinstance(self._envs, Replayable)
            env_index = self._lagging[0]
            self._envs.step_env(env_index, self.collector.pending_action(env_index), self)
            del self._lagging[0]
        self._num_stepped = 0

    def finish(self) -> Intervals:
        if self.row_in_progress:
            self.collector.flush()
            accumulator = self.collector.take_accumulator()
            accumulator.seconds = sum(accumulator.times.values())
            yield accumulator

    def resume_state(self) -> ResumeState:
        size = self._envs.size
        lagging = self._lagging or list(range(self._num_stepped or size, size))
        return {
            **self.collector.resume_state(),
            **(self._action_log.resume_state() if self._action_log else {}),
            "rollouts_left": self._rollouts_left,
            "lagging": lagging,
        }

    def restore(self, saved: ResumeState) -> str | None:
        envs, collector = self._envs, self.collector
        if not collector.restore(saved):
            self._reset()
            return "the checkpoint holds no rollout that fits them"
        self._rollouts_left = saved.get("rollouts_left", 1)
        if not (self._action_log and isinstance(envs, Replayable)):
            for env_index in range(envs.size):
                collector.truncate(env_index)
            self._reset()
            return "this vector environment's episodes cannot be played again"
        failures = self._action_log.replay(saved)
        for env_index in failures:
            collector.truncate(env_index)
            envs.reset_to(env_index, {"seed": self._learner.env_seed() + env_index}, self)
        self._lagging = [i for i in saved.get("lagging", ()) if i not in failures]
        return next(iter(failures.values()), None)
