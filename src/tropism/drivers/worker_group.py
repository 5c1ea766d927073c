"""The workers of one training: starting them, calling them, and replacing those that are lost."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

from tropism.cluster.factory import is_spark, open_engine, read_cluster
from tropism.cluster.pool import end_all
from tropism.cluster.remote import (
    Engine,
    ProcessLost,
    Remote,
    RemoteError,
    Reply,
    last_line,
    request,
)
from tropism.drivers import worker
from tropism.envs import shared_state
from tropism.envs.restartable import ONE_EACH
from tropism.envs.source import EnvSource
from tropism.utils.credentials import redact, redacting_errors
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.limits import HOST_ENVS, require_at_most
from tropism.utils.parsing import read_count, read_number

_STEP_SECONDS = 600.0
_RESTARTS, _RESTARTS_EACH = 10, 3
"""By default so many, and more for each worker: a lost node takes all of its own with it."""
_START_SECONDS, _LONGEST_TIMER = 600.0, 1e6
_MARGIN_SECONDS = 30.0
"""A worker ends itself if a step takes too long. One that is silent for this much more is ended."""
_GRACE_SECONDS = 5.0

_LIGHT = {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}


@dataclasses.dataclass
class WorkerConfig:
    """The fields are `train`'s arguments."""

    workers: int = 0
    cluster: str | None = None
    overlap: bool = False
    step_seconds: float | None = None
    max_restarts: int | None = None

    def __post_init__(self) -> None:
        self.workers = read_count("workers", self.workers, minimum=0)
        self.cluster = read_cluster(self.cluster)
        if is_spark(self.cluster):
            raise TropismError(
                "Spark runs whole trainings, and cannot hold the workers of one. Use it with "
                "train_many or tune, or train with cluster='ray'."
            )
        if self.overlap not in (True, False):
            raise TropismError(f"overlap must be True or False, got {self.overlap!r}.")
        self.step_seconds = read_number("step_seconds", self.step_seconds, 0.001)
        if self.max_restarts is not None:
            self.max_restarts = read_count("max_restarts", self.max_restarts, minimum=0)
        given = [name for name, x in vars(self).items() if x is not None and x is not False]
        if not self.workers and given[1:]:
            raise TropismError(f"{given[1]} applies to workers. Add workers=N, or --workers N.")


class WorkerHandle:
    """One worker's place. A thread of its own waits for each answer, in the order of asking."""

    def __init__(self, number: int, lanes: range, remote: Remote) -> None:
        self.number, self.lanes, self.remote = number, lanes, remote
        self._thread = futures.ThreadPoolExecutor(1)
        self._deadline = math.inf

    def ask(self, asked: bytes, seconds: float) -> futures.Future[Reply]:
        return self._thread.submit(self._call, self.remote, asked, seconds)

    def _call(self, remote: Remote, asked: bytes, seconds: float) -> Reply:
        began = time.monotonic()
        self._deadline = began + seconds
        try:
            return remote.call(asked)
        except ProcessLost as lost:
            silent = time.monotonic() - began
            why = "it did not answer" if silent >= seconds else lost
            return Reply(None, ProcessLost(why, silent), [])
        finally:
            self._deadline = math.inf

    def watch(self) -> None:
        if time.monotonic() > self._deadline:
            self.remote.end()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class WorkerGroup:
    """It stands for the environments, which exist in the workers alone."""

    repeatable = True

    def __init__(
        self, engine: Engine, source: EnvSource, size: int, staffing: WorkerConfig, kwargs: Any
    ) -> None:
        """`kwargs` are the environment's arguments, whose credentials no warning may show."""
        self._kwargs = kwargs
        self.size, self.source, self.overlap = size, source, staffing.overlap
        self.step_seconds = min(staffing.step_seconds or _STEP_SECONDS, _LONGEST_TIMER)
        self._start_seconds = max(_START_SECONDS, self.step_seconds)
        usual = _RESTARTS + _RESTARTS_EACH * staffing.workers
        self._most = usual if staffing.max_restarts is None else staffing.max_restarts
        self._engine, self._workers, self.restarts = engine, staffing.workers, 0
        self.hands: list[WorkerHandle] = []

    def start(self) -> None:
        # With fewer cores than workers, each claims a share that packs into whole cores.
        share = math.floor(1e4 / math.ceil(self._workers / self._engine.cores)) / 1e4
        ends = [self.size * number // self._workers for number in range(self._workers + 1)]
        for number in range(self._workers):
            remote = self._engine.start(_LIGHT, cores=share)
            self.hands.append(WorkerHandle(number, range(ends[number], ends[number + 1]), remote))
        asked = {hand: request(worker.make, *self._making(hand)) for hand in self.hands}
        spaces = self.all_of({x: x.ask(asked[x], self._start_seconds) for x in self.hands})
        self.observation_space, self.action_space = spaces[0]
        self._crowded = self.size > self._workers
        if self._crowded and (reason := self._conflict()):
            raise TropismError(f"{reason}. {ONE_EACH}")

    def can_evaluate(self) -> bool:
        """Whether a worker can run a further copy beside its own. Call it before training."""
        return self._crowded or self._conflict() is None

    def _conflict(self) -> str | None:
        hand = self.hands[-1]  # No other has more environments.
        calls = 4 * shared_state.MOST_CALLS * shared_state.MOST_ROUNDS
        seconds = min(self._start_seconds + calls * self.step_seconds, _LONGEST_TIMER)
        try:
            reason: str | None = self.reply(hand.ask(request(worker.conflict), seconds)).result()
        except ProcessLost as lost:
            self.replace(hand, lost, 0)
            asked = request(worker.make, *self._making(hand))
            self.all_of({hand: hand.ask(asked, self._start_seconds)})
            return None
        return reason

    def close(self) -> None:
        end_all([hand.remote for hand in self.hands], _GRACE_SECONDS)
        for hand in self.hands:
            hand.close()

    def _making(self, hand: WorkerHandle) -> tuple[Any, ...]:
        return self.source, len(hand.lanes), self.step_seconds

    def take_over(self, hand: WorkerHandle, beginning: tuple[Any, ...]) -> futures.Future[Reply]:
        """The first call of a replacement."""
        asked = request(worker.take_over, self._making(hand), beginning)
        return hand.ask(asked, self._start_seconds + self.patience(hand))

    def patience(self, hand: WorkerHandle) -> float:
        """Beyond a call's own time, each environment may be made anew, reset and stepped."""
        return 3 * len(hand.lanes) * self.step_seconds + _MARGIN_SECONDS

    def wait(self, calls: Iterable[futures.Future[Reply]], seconds: float = 0.2) -> None:
        """Until one is answered, or for so long."""
        futures.wait(calls, seconds, futures.FIRST_COMPLETED)
        for hand in self.hands:
            hand.watch()

    def reply(self, call: futures.Future[Reply]) -> Reply:
        while not call.done():
            self.wait([call])
        return call.result()

    def all_of(self, calls: dict[WorkerHandle, futures.Future[Reply]]) -> list[Any]:
        """Before training has begun, when a fault is more likely a mistake than bad luck."""
        found = []
        for hand, call in calls.items():
            try:
                found.append(self.reply(call).result())
            except ProcessLost as lost:
                raise TropismError(
                    f"Worker {hand.number} could not start: {self._why(lost)}. Try the environment "
                    "without workers. A cluster needs free CPUs, and Tropism on each node."
                ) from None
        return found

    def _why(self, lost: ProcessLost) -> str:
        reason, seconds = lost.args
        slow = f", perhaps because a step took over step_seconds={self.step_seconds:g}"
        return f"{reason}{slow * (seconds >= self.step_seconds)}"

    def count(self, what: str, traceback: str = "") -> None:
        """Allow one more restart, or else end training."""
        if self.restarts >= self._most:
            raise TropismError(
                f"{what}, and max_restarts={self._most} allows no more. Mend the simulator, or "
                f"raise that.\n\n{traceback}".strip()
            )
        self.restarts += 1
        warnings.warn(
            f"{redact(what, self._kwargs)}. Its episodes are cut, and it starts anew "
            f"({self.restarts} of at most {self._most} restarts).",
            TropismWarning,
            stacklevel=1,
        )

    def replace(self, hand: WorkerHandle, error: ProcessLost | RemoteError, steps: int) -> None:
        """Give it a new process, whose first call must be `take_over`."""
        if isinstance(error, ProcessLost):
            self.count(f"At step {steps:,}, worker {hand.number} was lost: {self._why(error)}")
        else:
            what = f"At step {steps:,}, worker {hand.number} raised {last_line(str(error))}"
            self.count(what, str(error))
        hand.remote.end()
        hand.remote = self._engine.start(_LIGHT, cores=0)  # A lost node's cores are gone.

    def borrow(self, steps: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of so many steps in the first worker. The next rollout sees to a loss."""
        seconds = self._start_seconds + steps * self.step_seconds
        return self.reply(self.hands[0].ask(request(function, *arguments), seconds)).result()


@contextlib.contextmanager
def open_workers(
    source: Any, count: int | None, default: int, kwargs: Any, staffing: WorkerConfig
) -> Iterator[WorkerGroup]:
    """As `open_envs`. By default each worker gets as many environments as every other."""
    workers = staffing.workers
    size = count or math.ceil(default / workers) * workers
    require_at_most("Environments on the host", size, HOST_ENVS, "Lower envs or workers.")
    if size < workers:
        raise TropismError(
            f"There are {size} environments in all, which cannot keep workers={workers} busy. "
            "Raise envs, or lower workers."
        )
    portable = EnvSource.of(source, kwargs)
    with redacting_errors(kwargs), open_engine(staffing.cluster) as engine:
        group = WorkerGroup(engine, portable, size, staffing, kwargs)
        try:
            group.start()
            yield group
        finally:
            group.close()
