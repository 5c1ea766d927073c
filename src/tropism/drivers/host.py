"""Steps Gymnasium environments from Python."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from tropism.agent.collector import Collector
from tropism.agent.learner import Learner
from tropism.envs.host import HostEnvs
from tropism.reports.tally import Tally


class HostDriver:
    def __init__(self, learner: Learner, envs: HostEnvs) -> None:
        self._envs = envs
        self._collector = Collector(learner, envs.size, together=True)
        self.stepped: Callable[..., None] = self._collector.record
        envs.reset(learner.env_seed(), self)

    def started(self, lane: int, observation: Any, info: Any, mask: Any) -> None:
        self._collector.show(lane, self._collector.read(lane, observation, info, mask))

    def run(self, per_row: int, most: int, should_stop: Callable[[], bool]) -> Iterator[Tally]:
        collector, rollouts, stop = self._collector, per_row, False
        began = time.perf_counter()
        while rollouts and not stop:
            while max(collector.filled) < collector.length and not stop:
                self._envs.restart(self)
                self._envs.step(collector.act(), self)
                stop = should_stop()
            collector.flush()
            rollouts -= 1
        collector.tally.seconds = time.perf_counter() - began
        yield collector.take_tally()
