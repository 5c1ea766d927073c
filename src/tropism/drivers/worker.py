"""What runs in a worker's process: the host driver, with a stand-in for the learner."""

import dataclasses
import time
from typing import Any, NamedTuple

from tropism.agent.collector import Share
from tropism.agent.saving import Progress
from tropism.agent.update import Clock
from tropism.cluster.remote import Home
from tropism.core.flattened import Bare
from tropism.data.trajectory import Trajectory
from tropism.drivers.host import HostDriver
from tropism.envs.restartable import Tended
from tropism.envs.source import Portable
from tropism.metrics.accumulator import Tally
from tropism.policy.actor import Actor
from tropism.spaces.space import Problem


class Orders(NamedTuple):
    """What holds for one rollout, in all workers."""

    weights: list[Any]
    masked: set[str]


class Report(NamedTuple):
    """A worker's answer to each call. From its `progress`, another can take over."""

    steps: int
    """Since the last report."""
    masked: set[str]
    progress: Progress
    crashes: list[tuple[int, str]]
    """The lane, counted over all workers, and the traceback."""
    rows: Trajectory | None = None
    tally: Tally | None = None
    """These two come once its share of the rollout is complete."""
    afresh: str | None = None
    """Why some episodes could not be taken up where they were."""


@dataclasses.dataclass
class Understudy:
    """It has the policy alone, and keeps a rollout where a learner would learn from it."""

    problem: Problem
    rollout_shape: tuple[int, int]
    reads_next_mask: bool
    clock: Clock
    rollouts: int
    masked: set[str]
    seed: int
    steps: int = 0
    rows: Trajectory | None = None
    bare_actor: Any = None

    def follow(self, orders: Orders) -> None:
        self.bare_actor = Bare(orders.weights, self.bare_actor.form)
        self.masked |= orders.masked

    def env_seed(self) -> int:
        return self.seed

    def learn(self, trajectory: Trajectory, tally: Tally) -> None:
        self.rows = trajectory
        self.rollouts += 1


def make(home: Home, source: Portable, lanes: int, step_seconds: float) -> tuple[Any, Any]:
    """The first call. It returns the spaces."""
    envs = home.kept["envs"] = Tended(source, lanes, step_seconds)
    home.callback(envs.close)
    return envs.observation_space, envs.action_space


def conflict(home: Home) -> str | None:
    """Between the first call and the second: why two copies cannot run in one worker."""
    envs: Tended = home.kept["envs"]
    return envs.conflict()


def begin(
    home: Home,
    learner: Understudy,
    actor: Actor,
    share: Share,
    resumable: bool,
    progress: Progress | None,
) -> Report:
    """The second call. Without `progress` it starts new episodes."""
    learner.bare_actor = Bare.of(actor)
    envs: Tended = home.kept["envs"]
    worker = home.kept["worker"] = _Worker(envs, learner, share, resumable)
    afresh = None
    if progress is None:
        worker.driver.start()
    else:
        afresh = worker.driver.restore(progress)
    envs.on_crash = worker.crashed
    return worker.report()._replace(afresh=afresh)


def take_over(home: Home, making: tuple[Any, ...], beginning: tuple[Any, ...]) -> Report:
    """Both of the first calls, for a worker that replaces another."""
    make(home, *making)
    return begin(home, *beginning)._replace(afresh=None)


def advance(home: Home, orders: Orders | None, seconds: float) -> Report:
    """Play until the rollout's share is complete, or a simulator crashes, or the time is up."""
    worker: _Worker = home.kept["worker"]
    if orders is not None:
        worker.learner.follow(orders)
    until = time.monotonic() + seconds
    tallies = worker.driver.run(1, 1, lambda: bool(worker.crashes) or time.monotonic() >= until)
    return worker.report(*tallies)


def finish(home: Home) -> Report:
    """End the rollout's share where it stands."""
    worker: _Worker = home.kept["worker"]
    return worker.report(*worker.driver.finish())


class _Worker:
    def __init__(self, envs: Tended, learner: Understudy, share: Share, resumable: bool) -> None:
        self.learner, self._envs, self._first = learner, envs, share.first
        self.driver = HostDriver(learner, envs, share, resumable=resumable)
        self.crashes: list[tuple[int, str]] = []
        envs.next_seed = learner.seed

    def crashed(self, lane: int, traceback: str) -> None:
        self.driver.cut(lane)
        self.crashes.append((self._first + lane, traceback))
        self._envs.next_seed += self.learner.problem.envs  # The same episode might crash again.

    def report(self, tally: Tally | None = None) -> Report:
        self._envs.rest()
        learner, progress = self.learner, self.driver.progress()
        report = Report(learner.steps, learner.masked, progress, self.crashes, learner.rows, tally)
        learner.steps, learner.rows, self.crashes = 0, None, []
        return report
