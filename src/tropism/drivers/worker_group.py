"""Starts the workers of one run, calls them, and replaces those that are lost."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

from tropism.cluster import remote
from tropism.cluster.factory import is_spark, open_engine, read_cluster
from tropism.cluster.pool import end_all
from tropism.cluster.remote import Engine, ProcessLost, Remote, RemoteError, Reply, request
from tropism.drivers import worker
from tropism.envs import shared_state, watchdog
from tropism.envs.restartable import ONE_PER_WORKER
from tropism.envs.source import EnvSource
from tropism.utils.credentials import redact, redacting_errors
from tropism.utils.errors import TropismError, warn
from tropism.utils.limits import HOST_ENVS, require_at_most
from tropism.utils.parsing import read_count, read_number

_RESTARTS, _RESTARTS_PER_WORKER = 10, 3
"""The default `max_restarts`: a base, and more for each worker, since a lost node loses several."""
_START_SECONDS, _MAX_TIMEOUT = 600.0, 1e6
_MARGIN_SECONDS = 30.0
"""A worker exits if a step takes too long. One that is silent for this much longer is killed."""
_GRACE_SECONDS = 5.0

_ENVIRON = {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}


@dataclasses.dataclass
class WorkerConfig:
    """The arguments of `train` that configure workers."""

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
    """A connection to one worker. A dedicated thread makes its calls in order."""

    def __init__(self, index: int, env_indices: range, process: Remote) -> None:
        self.index, self.env_indices, self.remote = index, env_indices, process
        self._thread = futures.ThreadPoolExecutor(1)
        self._deadline = math.inf

    def submit(self, message: bytes, seconds: float) -> futures.Future[Reply]:
        return self._thread.submit(self._call, self.remote, message, seconds)

    def _call(self, process: Remote, message: bytes, seconds: float) -> Reply:
        began = time.monotonic()
        self._deadline = began + seconds
        try:
            return process.call(message)
        except ProcessLost as lost:
            elapsed = time.monotonic() - began
            reason = "it did not answer" if elapsed >= seconds else lost
            return Reply(None, ProcessLost(reason, elapsed), [])
        finally:
            self._deadline = math.inf

    def kill_if_overdue(self) -> None:
        if time.monotonic() > self._deadline:
            self.remote.end()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class WorkerGroup:
    """The workers of one run. It represents the environments, which exist only in the workers."""

    repeatable = True

    def __init__(
        self, engine: Engine, source: EnvSource, size: int, config: WorkerConfig, kwargs: Any
    ) -> None:
        self._kwargs = kwargs  # The environment's arguments, to redact credentials from warnings.
        self.size, self.source, self.overlap = size, source, config.overlap
        self.step_seconds = watchdog.read_seconds(config.step_seconds)
        self._start_seconds = max(_START_SECONDS, self.step_seconds)
        default = _RESTARTS + _RESTARTS_PER_WORKER * config.workers
        self._max_restarts = default if config.max_restarts is None else config.max_restarts
        self._engine, self._num_workers, self.restarts = engine, config.workers, 0
        self.handles: list[WorkerHandle] = []

    def start(self) -> None:
        # With fewer cores than workers, each claims a share that packs into whole cores.
        share = math.floor(1e4 / math.ceil(self._num_workers / self._engine.cores)) / 1e4
        bounds = [self.size * index // self._num_workers for index in range(self._num_workers + 1)]
        for index in range(self._num_workers):
            process = self._engine.start(_ENVIRON, cores=share)
            self.handles.append(WorkerHandle(index, range(*bounds[index : index + 2]), process))
        self.observation_space, self.action_space = self.make_envs(self.handles)[0]
        self._multiple_per_worker = self.size > self._num_workers
        if self._multiple_per_worker and (reason := self._conflict()):
            raise TropismError(f"{reason}. {ONE_PER_WORKER}")

    def can_evaluate(self) -> bool:
        """Return whether a worker can run an extra environment. Call it before training."""
        return self._multiple_per_worker or self._conflict() is None

    def _conflict(self) -> str | None:
        """Return why two copies of the environment cannot share a worker, or None if they can."""
        handle = self.handles[-1]  # No other has more environments.
        calls = 4 * shared_state.MAX_CALLS * shared_state.MAX_ROUNDS
        seconds = min(self._start_seconds + calls * self.step_seconds, _MAX_TIMEOUT)
        try:
            return self.reply(handle.submit(request(worker.conflict), seconds)).result()
        except ProcessLost as lost:
            self.replace(handle, lost, 0)
            self.make_envs([handle])
            return None

    def close(self) -> None:
        end_all([handle.remote for handle in self.handles], _GRACE_SECONDS)
        for handle in self.handles:
            handle.close()

    def make_envs(self, handles: list[WorkerHandle]) -> list[Any]:
        messages = {x: request(worker.make, *self._make_args(x)) for x in handles}
        calls = {x: x.submit(messages[x], self._start_seconds) for x in handles}
        return self.wait_for_startup(calls)

    def _make_args(self, handle: WorkerHandle) -> worker.Args:
        return self.source, len(handle.env_indices), self.step_seconds

    def take_over(self, handle: WorkerHandle, begin_args: worker.Args) -> futures.Future[Reply]:
        """Submit a replacement worker's first call."""
        message = request(worker.take_over, self._make_args(handle), begin_args)
        return handle.submit(message, self._start_seconds + self.timeout(handle))

    def timeout(self, handle: WorkerHandle) -> float:
        """Return the extra time that a call gets to recreate, reset and step each environment."""
        return 3 * len(handle.env_indices) * self.step_seconds + _MARGIN_SECONDS

    def wait(self, calls: Iterable[futures.Future[Reply]], seconds: float = 0.2) -> None:
        """Wait until a call completes or `seconds` pass, and kill any overdue worker."""
        futures.wait(calls, seconds, futures.FIRST_COMPLETED)
        for handle in self.handles:
            handle.kill_if_overdue()

    def reply(self, call: futures.Future[Reply]) -> Reply:
        while not call.done():
            self.wait([call])
        return call.result()

    def wait_for_startup(self, calls: dict[WorkerHandle, futures.Future[Reply]]) -> list[Any]:
        """Return the calls' results. A worker lost at startup suggests a mistake, so it raises."""
        results = []
        for handle, call in calls.items():
            try:
                results.append(self.reply(call).result())
            except ProcessLost as lost:
                raise TropismError(
                    f"Worker {handle.index} could not start: {self._describe_loss(lost)}. Try the "
                    "environment without workers. A cluster needs free CPUs, and Tropism on each "
                    "node."
                ) from None
        return results

    def _describe_loss(self, lost: ProcessLost) -> str:
        reason, seconds = lost.args
        if seconds >= self.step_seconds:
            return f"{reason}, perhaps because a step took over step_seconds={self.step_seconds:g}"
        return str(reason)

    def count_crash(self, subject: str, traceback: str) -> None:
        self._count_restart(f"{subject} raised {remote.last_line(traceback)}", traceback)

    def _count_restart(self, message: str, traceback: str = "") -> None:
        """Count a restart and warn of it, or raise if `max_restarts` allows no more."""
        if self.restarts >= self._max_restarts:
            raise TropismError(
                f"{message}, and max_restarts={self._max_restarts} allows no more. Fix the "
                f"simulator, or raise max_restarts.\n\n{traceback}".strip()
            )
        self.restarts += 1
        warn(
            f"{redact(message, self._kwargs)}. Its episodes are truncated, and it restarts "
            f"({self.restarts} of at most {self._max_restarts} restarts)."
        )

    def replace(self, handle: WorkerHandle, error: ProcessLost | RemoteError, steps: int) -> None:
        """Replace a failed worker's process. The new one's first call must be `take_over`."""
        prefix = f"At step {steps:,}, worker {handle.index}"
        if isinstance(error, ProcessLost):
            self._count_restart(f"{prefix} was lost: {self._describe_loss(error)}")
        else:
            self.count_crash(prefix, str(error))
        handle.remote.end()
        handle.remote = self._engine.start(_ENVIRON, cores=0)  # A lost node's cores are gone.

    def call_first_worker(self, steps: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function of `steps` steps in worker 0. The next rollout replaces it if lost."""
        seconds = self._start_seconds + steps * self.step_seconds
        return self.reply(self.handles[0].submit(request(function, *arguments), seconds)).result()


@contextlib.contextmanager
def open_workers(
    source: Any, count: int | None, default: int, kwargs: Any, config: WorkerConfig
) -> Iterator[WorkerGroup]:
    """Open environments in workers, like `open_envs`. By default they are shared out evenly."""
    workers = config.workers
    size = count or math.ceil(default / workers) * workers
    require_at_most("Environments on the host", size, HOST_ENVS, "Lower envs or workers.")
    if size < workers:
        raise TropismError(
            f"There are {size} environments in all, which cannot keep workers={workers} busy. "
            "Raise envs, or lower workers."
        )
    env_source = EnvSource.of(source, kwargs)
    with redacting_errors(kwargs), open_engine(config.cluster) as engine:
        group = WorkerGroup(engine, env_source, size, config, kwargs)
        with contextlib.closing(group):
            group.start()
            yield group
