"""What an agent has learned so far, and the counters that go with it."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from tropism.agent import learning
from tropism.agent.memory import require_memory
from tropism.algorithms import Algorithm
from tropism.core import schedules
from tropism.core.buffers import join_buffers, split_buffers
from tropism.core.errors import TropismError, TropismWarning
from tropism.core.flat import Flat
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory
from tropism.policy.actor import Actor
from tropism.reports.tally import Tally

T = TypeVar("T")

PATIENCE = 5
"""This many updates in a row that are not finite end training."""


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits until the end."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: caught.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        usual(*caught[0])


@dataclasses.dataclass
class Learner:
    """Drivers produce trajectories for it; it knows none of them."""

    requested: Algorithm
    """The settings as given. `algorithm` has them resolved for the problem."""
    problem: Problem
    seed: int
    steps: int = 0
    rollouts: int = 0
    updates: int = 0
    budget: int | None = None
    """The total of steps that schedules without a length were bound to, if there were any."""
    masked: set[str] = dataclasses.field(default_factory=set)
    """The action leaves that have had a mask, and so must go on having one."""

    def __post_init__(self) -> None:
        self._skipped = 0
        self._buffers = self._rest = None
        self.reseed(self.seed)
        self._resolve()

    def _resolve(self) -> None:
        self.algorithm = self.requested.resolve(self.problem)
        if self.budget is not None:
            self.algorithm = schedules.bind(self.algorithm, self.budget)
        self.timetable = schedules.Timetable.of(self.algorithm)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self._key = np.random.SeedSequence(seed).generate_state(2)

    def require_memory(self) -> Any:
        """Refuse a state that cannot fit, or else return its shapes."""
        shapes = learning.initial_state.eval_shape(self.timetable, self.problem, self.clock)
        rollout = math.prod(self.rollout_shape)
        require_memory(shapes, self.problem, rollout, self.algorithm.buffer_setting)
        return shapes

    def initial_state(self) -> Any:
        self.require_memory()
        return learning.initial_state(self.timetable, self.problem, self.clock)

    def bind(self, budget: int) -> None:
        if schedules.unbound(self.algorithm):
            self.budget = self.steps + budget
            self._resolve()

    def regroup(self, envs: int) -> None:
        """Prepare for trajectories from this many environments."""
        if envs != self.problem.envs:
            problem = dataclasses.replace(self.problem, envs=envs)
            dataclasses.replace(self, problem=problem).require_memory()  # It may refuse.
            self.problem = problem
            self._resolve()
            self.state = self.algorithm.regroup(self.state, envs)

    @property
    def state(self) -> Any:
        return join_buffers(self._buffers, self._rest)

    @state.setter
    def state(self, state: Any) -> None:
        self._buffers, self._rest = split_buffers(state)

    @property
    def actor(self) -> Actor:
        return self.algorithm.policy(self._rest)

    def run(self, program: Callable[..., tuple[Any, Any, T]], *arguments: Any) -> T:
        """Replace the state by `program(buffers, rest, *arguments)`, and return its third result.

        The program uses the buffers up, so call this, and `account`, in an `uninterrupted` block.
        """
        self._buffers, self._rest, result = program(self._buffers, self._rest, *arguments)
        return result

    @property
    def rollout_shape(self) -> tuple[int, int]:
        return self.algorithm.rollout_length(self.problem.envs), self.problem.envs

    @property
    def clock(self) -> learning.Clock:
        rollouts = np.uint32(self.rollouts % 2**32)
        return learning.Clock(self._key, rollouts, np.float32(self.steps))  # type: ignore[arg-type]

    def env_seed(self) -> int:
        """Hashed, so that neighbouring seeds, and successive calls of `train`, share no stream."""
        entropy = np.random.SeedSequence(self.seed, spawn_key=(self.steps,))
        return int(entropy.generate_state(1)[0] >> 2)

    def learn(self, trajectory: Trajectory, tally: Tally) -> None:
        """Update from a trajectory whose steps have been counted already."""
        began = time.perf_counter()
        metrics = self.run(learning.learn_in_place, self.timetable, trajectory, self.clock)
        self.account(1, metrics, tally)
        tally.times["update"] += time.perf_counter() - began

    def account(self, rollouts: int, metrics: Flat, tally: Tally) -> None:
        """Count rollouts, given the sums of their updates' metrics."""
        totals = np.asarray(metrics.vector).tolist()
        sums = metrics.structure.unflatten(totals)
        applied = int(sums.pop("applied"))
        self.rollouts += rollouts
        updates = int(sums.pop("updates"))
        self.updates += updates
        tally.add_updates(updates, sums)
        skipped_before = self._skipped
        self._skipped = 0 if applied else skipped_before + rollouts
        advice = "The agent keeps its last good weights. Lower learning_rate."
        if self._skipped >= PATIENCE:
            raise TropismError(
                f"At step {self.steps}, {self._skipped} updates in a row were not finite. {advice}"
            )
        if applied < rollouts and not skipped_before:
            message = f"An update was not finite, so it was skipped. {advice}"
            warnings.warn(message, TropismWarning, stacklevel=2)
