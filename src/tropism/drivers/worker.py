"""What runs in a worker's process: the host driver, with a stand-in for the learner."""

import dataclasses
import time
from typing import Any, NamedTuple

from tropism.agent.collector import EnvShard
from tropism.agent.saving import ResumeState
from tropism.agent.update import Counters
from tropism.cluster.remote import WorkerContext
from tropism.core.flattened import Flattened
from tropism.data.trajectory import Trajectory
from tropism.drivers.host import HostDriver
from tropism.envs.restartable import RestartableEnvs
from tropism.envs.source import EnvSource
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.policy.actor import Actor
from tropism.spaces.space import Problem


class WeightUpdate(NamedTuple):
    """What holds for one rollout, in all workers."""

    weights: list[Any]
    masked: set[str]


class WorkerReport(NamedTuple):
    """A worker's answer to each call. From its `progress`, another can take over."""

    steps: int
    """Since the last report."""
    masked: set[str]
    progress: ResumeState
    crashes: list[tuple[int, str]]
    """The lane, counted over all workers, and the traceback."""
    rows: Trajectory | None = None
    accumulator: MetricsAccumulator | None = None
    """These two come once its share of the rollout is complete."""
    afresh: str | None = None
    """Why some episodes could not be taken up where they were."""


@dataclasses.dataclass
class LearnerProxy:
    """It has the policy alone, and keeps a rollout where a learner would learn from it."""

    problem: Problem
    rollout_shape: tuple[int, int]
    reads_next_mask: bool
    counters: Counters
    rollouts: int
    masked: set[str]
    seed: int
    steps: int = 0
    rows: Trajectory | None = None
    flattened_actor: Any = None

    def follow(self, orders: WeightUpdate) -> None:
        self.flattened_actor = Flattened(orders.weights, self.flattened_actor.form)
        self.masked |= orders.masked

    def env_seed(self) -> int:
        return self.seed

    def learn(self, trajectory: Trajectory, accumulator: MetricsAccumulator) -> None:
        self.rows = trajectory
        self.rollouts += 1


def make(
    home: WorkerContext, source: EnvSource, lanes: int, step_seconds: float
) -> tuple[Any, Any]:
    """The first call. It returns the spaces."""
    envs = home.kept["envs"] = RestartableEnvs(source, lanes, step_seconds)
    home.callback(envs.close)
    return envs.observation_space, envs.action_space


def conflict(home: WorkerContext) -> str | None:
    """Between the first call and the second: why two copies cannot run in one worker."""
    envs: RestartableEnvs = home.kept["envs"]
    return envs.conflict()


def begin(
    home: WorkerContext,
    learner: LearnerProxy,
    actor: Actor,
    share: EnvShard,
    resumable: bool,
    progress: ResumeState | None,
) -> WorkerReport:
    """The second call. Without `progress` it starts new episodes."""
    learner.flattened_actor = Flattened.of(actor)
    envs: RestartableEnvs = home.kept["envs"]
    worker = home.kept["worker"] = _Worker(envs, learner, share, resumable)
    afresh = None
    if progress is None:
        worker.driver.start()
    else:
        afresh = worker.driver.restore(progress)
    envs.on_crash = worker.crashed
    return worker.report()._replace(afresh=afresh)


def take_over(
    home: WorkerContext, making: tuple[Any, ...], beginning: tuple[Any, ...]
) -> WorkerReport:
    """Both of the first calls, for a worker that replaces another."""
    make(home, *making)
    return begin(home, *beginning)._replace(afresh=None)


def advance(home: WorkerContext, orders: WeightUpdate | None, seconds: float) -> WorkerReport:
    """Play until the rollout's share is complete, or a simulator crashes, or the time is up."""
    worker: _Worker = home.kept["worker"]
    if orders is not None:
        worker.learner.follow(orders)
    until = time.monotonic() + seconds
    accumulators = worker.driver.run(
        1, 1, lambda: bool(worker.crashes) or time.monotonic() >= until
    )
    return worker.report(*accumulators)


def finish(home: WorkerContext) -> WorkerReport:
    """End the rollout's share where it stands."""
    worker: _Worker = home.kept["worker"]
    return worker.report(*worker.driver.finish())


class _Worker:
    def __init__(
        self, envs: RestartableEnvs, learner: LearnerProxy, share: EnvShard, resumable: bool
    ) -> None:
        self.learner, self._envs, self._first = learner, envs, share.first
        self.driver = HostDriver(learner, envs, share, resumable=resumable)
        self.crashes: list[tuple[int, str]] = []
        envs.next_seed = learner.seed

    def crashed(self, env_index: int, traceback: str) -> None:
        self.driver.cut(env_index)
        self.crashes.append((self._first + env_index, traceback))
        self._envs.next_seed += self.learner.problem.envs  # The same episode might crash again.

    def report(self, accumulator: MetricsAccumulator | None = None) -> WorkerReport:
        self._envs.rest()
        learner, progress = self.learner, self.driver.progress()
        report = WorkerReport(
            learner.steps, learner.masked, progress, self.crashes, learner.rows, accumulator
        )
        learner.steps, learner.rows, self.crashes = 0, None, []
        return report
