"""The interface of a driver, and the choice of one for a kind of environment."""

from collections.abc import Callable, Iterator
from typing import Protocol

from tropism.agent.collector import EnvShard
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.drivers.compiled import CompiledDriver
from tropism.drivers.distributed import DistributedDriver
from tropism.drivers.host import HostDriver
from tropism.drivers.worker_group import WorkerGroup
from tropism.envs.factory import CompiledEnvs
from tropism.envs.host import HostEnvs
from tropism.metrics.accumulator import MetricsAccumulator


class Driver(Protocol):
    """It begins with `start` or with `restore`."""

    def start(self) -> None:
        """Start a new episode in every environment."""

    def restore(self, progress: ResumeState) -> str | None:
        """Go on from a checkpoint. If some episodes had to start afresh, it says why."""

    def progress(self) -> ResumeState:
        """What `restore` needs."""

    def run(
        self, per_row: int, most: int, should_pause: Callable[[], bool]
    ) -> Iterator[MetricsAccumulator]:
        """Gather and learn from the `per_row` rollouts of a row of metrics, and yield its tally.

        A driver may go on to further rows, up to `most` rollouts in all. One that can pause amid a
        row asks whether to, and takes that row up again in the next call.
        """

    @property
    def row_in_progress(self) -> bool: ...

    def finish(self) -> Iterator[MetricsAccumulator]:
        """If it is amid a row, learn from the steps so far, and end the row there."""


def driver_for(
    learner: Learner, envs: HostEnvs | CompiledEnvs | WorkerGroup, *, resumable: bool
) -> Driver:
    if isinstance(envs, CompiledEnvs):
        return CompiledDriver(learner, envs.env, envs.size)
    learner.prepare_for_host(envs.size)
    if isinstance(envs, WorkerGroup):
        return DistributedDriver(learner, envs, resumable=resumable)
    return HostDriver(learner, envs, EnvShard(), resumable=resumable)
