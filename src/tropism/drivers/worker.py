"""The functions that run in a worker process: a host driver with a proxy for the learner."""

import dataclasses
import sys
import time
from typing import Any, NamedTuple

from tropism.agent.collector import EnvShard
from tropism.agent.saving import ResumeState
from tropism.agent.update import Counters, count_rollouts
from tropism.cluster.remote import WorkerContext
from tropism.core.jit_arguments import Flattened
from tropism.data.trajectory import Trajectory
from tropism.drivers.host import HostDriver
from tropism.envs.restartable import RestartableEnvs
from tropism.envs.source import EnvSource
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem

Args = tuple[Any, ...]


class WeightUpdate(NamedTuple):
    """The weights and the masked action leaves that all workers use for one rollout."""

    weights: list[Any]
    masked: set[str]


class WorkerReport(NamedTuple):
    """A worker's reply to each call. A replacement can continue from its `resume_state`."""

    steps: int
    """The steps taken since the last report."""
    masked: set[str]
    resume_state: ResumeState
    crashes: list[tuple[int, str]]
    """Each crashed environment's index among all workers, and its traceback."""
    batch: Trajectory | None = None
    """The shard's steps. This and `accumulator` are set once the shard is complete."""
    accumulator: MetricsAccumulator | None = None
    restart_reason: str | None = None
    """Why some episodes could not be restored, if so."""


@dataclasses.dataclass
class LearnerProxy:
    """Replaces the learner in a worker. It has only the actor, and `learn` stores the rollout."""

    problem: Problem
    rollout_shape: tuple[int, int]
    mergeable_rollouts: int
    reads_next_mask: bool
    relabelled_copies: int
    counters: Counters
    rollouts: int
    masked: set[str]
    seed: int
    steps: int = 0
    batch: Trajectory | None = None
    flattened_actor: Any = None
    updates: int = sys.maxsize
    """The driver asks for just as many rollouts as it wants merged."""

    def env_seed(self) -> int:
        return self.seed

    def compile_ahead(self, batch: Trajectory, accumulator: MetricsAccumulator) -> None:
        pass

    def learn(self, batch: Trajectory, accumulator: MetricsAccumulator) -> None:
        self.batch = batch
        self.rollouts += int(count_rollouts(batch, self.rollout_shape[0], self.mergeable_rollouts))


def make(context: WorkerContext, source: EnvSource, size: int, timeout: float) -> tuple[Any, Any]:
    """Create `size` environments and return their spaces. This is a worker's first call."""
    envs = context.objects["envs"] = RestartableEnvs(source, size, timeout)
    context.callback(envs.close)
    return envs.observation_space, envs.action_space


def conflict(context: WorkerContext) -> str | None:
    """Return why two environments cannot share this worker, or None. Call it before `begin`."""
    return context.objects["envs"].conflict()


def begin(
    context: WorkerContext,
    learner: LearnerProxy,
    actor: Actor,
    shard: EnvShard,
    resumable: bool,
    resume_state: ResumeState | None,
) -> WorkerReport:
    """Create the driver after `make`, and restore its episodes or start new ones."""
    learner.flattened_actor = Flattened.of(actor)
    envs: RestartableEnvs = context.objects["envs"]
    worker = context.objects["worker"] = _Worker(envs, learner, shard, resumable)
    restart_reason = None
    if resume_state is None:
        worker.driver.start()
    else:
        restart_reason = worker.driver.restore(resume_state)
    envs.on_crash = worker.on_crash
    return worker.report()._replace(restart_reason=restart_reason)


def take_over(context: WorkerContext, make_args: Args, begin_args: Args) -> WorkerReport:
    """Call `make` and `begin`, in a worker that replaces another."""
    make(context, *make_args)
    return begin(context, *begin_args)._replace(restart_reason=None)


def advance(
    context: WorkerContext, update: WeightUpdate | None, seconds: float, rollouts: int
) -> WorkerReport:
    """Step until the shard is complete, a simulator crashes, or `seconds` have passed."""
    worker: _Worker = context.objects["worker"]
    if update is not None:
        learner = worker.learner
        learner.flattened_actor = Flattened(update.weights, learner.flattened_actor.treedef)
        learner.masked |= update.masked
    until = time.monotonic() + seconds
    metrics = worker.driver.run(
        rollouts, rollouts, lambda: bool(worker.crashes) or time.monotonic() >= until
    )
    return worker.report(*metrics)


def finish(context: WorkerContext) -> WorkerReport:
    """End the shard's rollout at its current step."""
    worker: _Worker = context.objects["worker"]
    return worker.report(*worker.driver.finish())


class _Worker:
    def __init__(
        self, envs: RestartableEnvs, learner: LearnerProxy, shard: EnvShard, resumable: bool
    ) -> None:
        self.learner, self._envs, self._first = learner, envs, shard.first
        self.driver = HostDriver(learner, envs, shard, resumable=resumable)
        self.crashes: list[tuple[int, str]] = []
        envs.next_seed = learner.seed

    def on_crash(self, env_index: int, traceback: str) -> None:
        self.driver.collector.truncate(env_index)
        self.crashes.append((self._first + env_index, traceback))
        self._envs.next_seed += self.learner.problem.envs  # The same episode might crash again.

    def report(self, accumulator: MetricsAccumulator | None = None) -> WorkerReport:
        self._envs.disarm_watchdog()
        learner, state = self.learner, self.driver.resume_state()
        steps, batch, crashes = learner.steps, learner.batch, self.crashes
        learner.steps, learner.batch, self.crashes = 0, None, []
        return WorkerReport(steps, learner.masked, state, crashes, batch, accumulator)
