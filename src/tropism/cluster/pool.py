"""A pool that runs jobs, such as complete training runs, in an engine's processes."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from tropism.cluster.remote import PLACEMENT_SECONDS, Engine, ProcessLost, Remote, Reply, request
from tropism.utils.errors import TropismError

_ATTEMPTS = 3
_JOBS_PER_PROCESS = 20
"""A process is reused for its compiled programs, but can hold only a limited number of them."""
_GRACE_SECONDS, _POLL_SECONDS = 30.0, 1.0


def end_all(remotes: Iterable[Remote], grace: float) -> None:
    """End processes in parallel, so that the grace period passes at most once."""
    threads = [threading.Thread(target=remote.end, args=[grace]) for remote in remotes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class Pool(contextlib.AbstractContextManager["Pool"]):
    """A pool of processes that retries a job whose process is lost. Exiting ends running jobs."""

    def __init__(self, engine: Engine, size: int | None, *, gpus: int = 0) -> None:
        self.size, self.running = engine.pool_size(size, gpus), 0
        self._engine, self._gpus, self.shares_files = engine, gpus, engine.shares_files
        self._threads = ThreadPoolExecutor(self.size)
        self._jobs: dict[Remote, int] = {}
        """The number of jobs each process has taken, which is 0 while it waits to be placed."""
        self._idle: list[Remote] = []
        self._lock, self._open = threading.Lock(), True
        self._finished = queue.SimpleQueue[tuple[Any, Any]]()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._open, remotes = False, list(self._jobs)
        self._threads.shutdown(wait=False, cancel_futures=True)
        end_all(remotes, _GRACE_SECONDS)
        self._threads.shutdown()

    def submit(self, label: Any, function: Callable[..., Any], *arguments: Any) -> None:
        future = self._threads.submit(self._run, request(function, *arguments))
        future.add_done_callback(lambda done: self._finished.put((label, done)))
        self.running += 1

    def next(self) -> tuple[Any, Reply]:
        """Wait for any job, and return its label and its reply."""
        label, future = self._finished.get()
        self.running -= 1
        return label, future.result()

    def _run(self, payload: bytes) -> Reply:
        for _ in range(_ATTEMPTS):
            remote = self._acquire()
            try:
                reply = remote.call(payload)
            except ProcessLost as lost:
                reason = str(lost)
                self._retire(remote)
                continue
            if self._jobs[remote] == _JOBS_PER_PROCESS:
                self._retire(remote)
            else:
                with self._lock:
                    self._idle.append(remote)
            return reply
        error = TropismError(
            f"A run was lost {_ATTEMPTS} times: {reason}. Its simulator may have crashed or taken "
            "longer than step_seconds, or memory may have run out; try fewer processes."
        )
        return Reply(None, error, [])

    def _acquire(self) -> Remote:
        """Return an idle process or a new one, whichever is ready first.

        A cluster may place fewer processes than it reported room for. The jobs then share those.
        """
        with self._lock:
            if not self._open:
                raise CancelledError
            if idle := self._take_idle():
                return idle
            new = self._engine.start({}, cores=1, gpus=self._gpus)
            self._jobs[new] = 0
        waiting_since = time.monotonic()
        while not new.wait_until_placed(_POLL_SECONDS):
            with self._lock:
                idle, others_running = self._take_idle(), any(self._jobs.values())
            if idle:
                self._retire(new)
                return idle
            if others_running:
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since >= PLACEMENT_SECONDS:
                raise TropismError(
                    f"The cluster has not placed a process in {PLACEMENT_SECONDS:g} seconds. Each "
                    "needs a free CPU, and a free GPU on the same node if device names one."
                )
        with self._lock:
            self._jobs[new] = 1
        return new

    def _take_idle(self) -> Remote | None:
        """Take an idle process for a job, if there is one. The caller must hold the lock."""
        if not self._idle:
            return None
        self._jobs[self._idle[-1]] += 1
        return self._idle.pop()

    def _retire(self, remote: Remote) -> None:
        remote.end()
        with self._lock:
            del self._jobs[remote]
