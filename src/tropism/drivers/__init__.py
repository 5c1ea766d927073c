"""Drivers run environments and feed the learner. They know no algorithm by name."""

from collections.abc import Callable
from typing import Protocol

from tropism.agent.learner import Learner
from tropism.drivers.compiled import CompiledDriver
from tropism.drivers.host import HostDriver
from tropism.envs.host import HostEnvs
from tropism.envs.opening import Compiled
from tropism.reports.tally import Tally


class Driver(Protocol):
    def run(self, rollouts: int, should_stop: Callable[[], bool]) -> Tally:
        """Gather and learn from this many rollouts, asking as often as it can whether to stop."""


def driver_for(learner: Learner, envs: HostEnvs | Compiled) -> Driver:
    """A driver that has started a new episode in every environment."""
    if isinstance(envs, Compiled):
        return CompiledDriver(learner, envs.env, envs.size)
    return HostDriver(learner, envs)
