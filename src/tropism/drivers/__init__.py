"""Drivers run environments and feed the learner. They know no algorithm by name."""

from collections.abc import Callable, Iterator
from typing import Protocol

from tropism.agent.learner import Learner
from tropism.drivers.compiled import CompiledDriver
from tropism.drivers.host import HostDriver
from tropism.envs.host import HostEnvs
from tropism.envs.opening import Compiled
from tropism.reports.tally import Tally


class Driver(Protocol):
    def run(self, per_row: int, most: int, should_stop: Callable[[], bool]) -> Iterator[Tally]:
        """Gather and learn from `per_row` rollouts, asking as often as it can whether to stop.

        A driver may go on to further rows, up to `most` rollouts in all. Each row has a tally.
        """


def driver_for(learner: Learner, envs: HostEnvs | Compiled) -> Driver:
    """A driver that has started a new episode in every environment."""
    if isinstance(envs, Compiled):
        return CompiledDriver(learner, envs.env, envs.size)
    return HostDriver(learner, envs)
