"""Steps Gymnasium environments from Python."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from tropism.agent.collector import Client, Collector, Share
from tropism.agent.saving import Progress
from tropism.drivers.action_log import Journal
from tropism.envs.host import EnvList, HostEnvs, refuse_running_statistics
from tropism.metrics.accumulator import Tally


class HostDriver:
    """It can pause, and be saved, after any step of any one environment."""

    def __init__(self, learner: Client, envs: HostEnvs, share: Share, *, resumable: bool) -> None:
        self._learner, self._envs = learner, envs
        self._collector = Collector(learner, envs.size, share, together=True)
        self._journal = None
        if resumable and isinstance(envs, EnvList):
            self._journal = Journal(envs, self._collector)
        self._rollouts_left = 0
        self._turn = 0
        """How many lanes have taken the step in progress."""
        self._lagging: list[int] = []
        """After an exception amid a step, the lanes that have yet to take it."""

    def start(self) -> None:
        refuse_running_statistics(self._envs)
        self._reset()

    def _reset(self) -> None:
        self._envs.reset(self._learner.env_seed(), self)

    def started(self, lane: int, observation: Any, info: Any, mask: Any) -> None:
        self._collector.show(lane, self._collector.read(lane, observation, info, mask))
        if self._journal:
            self._journal.started(lane)

    def stepped(
        self,
        lane: int,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        mask: Any,
    ) -> None:
        self._collector.record(lane, observation, reward, terminated, truncated, info, mask)
        if self._journal:
            self._journal.stepped(lane)
            self._turn = lane + 1

    def cut(self, lane: int) -> None:
        self._collector.cut(lane)

    @property
    def amid_row(self) -> bool:
        return self._collector.tally.steps > 0

    def run(self, per_row: int, most: int, should_pause: Callable[[], bool]) -> Iterator[Tally]:
        collector, clock, paused = self._collector, time.perf_counter, False
        times = collector.tally.times
        self._rollouts_left = self._rollouts_left if self.amid_row else per_row
        self._catch_up()
        while self._rollouts_left and not paused:
            began = clock()
            self._envs.restart(self)
            if max(collector.filled) < collector.length:
                restarted = clock()
                actions = collector.act()
                acted = clock()
                self._envs.step(actions, self)
                self._turn = 0
                times["acting"] += acted - restarted
                began += acted - restarted
            times["environment"] += clock() - began
            if max(collector.filled) == collector.length:
                self._rollouts_left -= 1
                collector.flush()
            paused = should_pause()
        if not self._rollouts_left:
            yield from self.finish()

    def _catch_up(self) -> None:
        while self._lagging:
            assert isinstance(self._envs, EnvList)
            lane = self._lagging[0]
            self._envs.step_lane(lane, self._collector.pending_action(lane), self)
            del self._lagging[0]
        self._turn = 0

    def finish(self) -> Iterator[Tally]:
        if self.amid_row:
            self._collector.flush()
            tally = self._collector.take_tally()
            tally.seconds = sum(tally.times.values())
            yield tally

    def progress(self) -> Progress:
        lagging = self._lagging or list(range(self._turn or self._envs.size, self._envs.size))
        return {
            **self._collector.progress(),
            **(self._journal.progress() if self._journal else {}),
            "rollouts_left": self._rollouts_left,
            "lagging": lagging,
        }

    def restore(self, progress: Progress) -> str | None:
        envs, collector = self._envs, self._collector
        if not collector.restore(progress):
            self._reset()
            return "the checkpoint holds no rollout that fits them"
        self._rollouts_left = progress.get("rollouts_left", 1)
        if not (self._journal and isinstance(envs, EnvList)):
            for lane in range(envs.size):
                collector.cut(lane)
            self._reset()
            return "a vector environment's episodes cannot be played again"
        lost = self._journal.replay(progress)
        for lane in lost:
            collector.cut(lane)
            envs.start_again(lane, {"seed": self._learner.env_seed() + lane}, self)
        self._lagging = [lane for lane in progress.get("lagging", ()) if lane not in lost]
        return next(iter(lost.values()), None)
