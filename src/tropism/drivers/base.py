"""The interface of a driver, and the choice of one for a kind of environment."""

from collections.abc import Callable, Iterator
from typing import Protocol

from tropism.agent.collector import Share
from tropism.agent.learner import Learner
from tropism.agent.saving import Progress
from tropism.drivers.compiled import CompiledDriver
from tropism.drivers.distributed import SpreadDriver
from tropism.drivers.host import HostDriver
from tropism.drivers.worker_group import Crew
from tropism.envs.factory import Compiled
from tropism.envs.host import HostEnvs
from tropism.metrics.accumulator import Tally


class Driver(Protocol):
    """It begins with `start` or with `restore`."""

    def start(self) -> None:
        """Start a new episode in every environment."""

    def restore(self, progress: Progress) -> str | None:
        """Go on from a checkpoint. If some episodes had to start afresh, it says why."""

    def progress(self) -> Progress:
        """What `restore` needs."""

    def run(self, per_row: int, most: int, should_pause: Callable[[], bool]) -> Iterator[Tally]:
        """Gather and learn from the `per_row` rollouts of a row of metrics, and yield its tally.

        A driver may go on to further rows, up to `most` rollouts in all. One that can pause amid a
        row asks whether to, and takes that row up again in the next call.
        """

    @property
    def amid_row(self) -> bool: ...

    def finish(self) -> Iterator[Tally]:
        """If it is amid a row, learn from the steps so far, and end the row there."""


def driver_for(learner: Learner, envs: HostEnvs | Compiled | Crew, *, resumable: bool) -> Driver:
    if isinstance(envs, Compiled):
        return CompiledDriver(learner, envs.env, envs.size)
    learner.prepare_for_host(envs.size)
    if isinstance(envs, Crew):
        return SpreadDriver(learner, envs, resumable=resumable)
    return HostDriver(learner, envs, Share(), resumable=resumable)
