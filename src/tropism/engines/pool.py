"""Runs whole jobs on an engine, several at a time."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from tropism.core.errors import TropismError
from tropism.engines.remote import Engine, Lost, Remote, Reply, request

_ATTEMPTS = 3
_JOBS_EACH = 20
"""A process takes further jobs, for its compiled programs, but can hold only so many of those."""
_GRACE_SECONDS = 30.0


def end_all(remotes: Iterable[Remote], grace: float) -> None:
    """Side by side, so that the grace is waited out at most once."""
    enders = [threading.Thread(target=remote.end, args=[grace]) for remote in remotes]
    for ender in enders:
        ender.start()
    for ender in enders:
        ender.join()


class Pool:
    """A job whose process is lost is started again. Leaving the pool ends those still running."""

    def __init__(self, engine: Engine, size: int | None, *, gpus: int = 0) -> None:
        self.size, self.running = size or engine.cores, 0
        self._engine, self._gpus, self.shares_files = engine, gpus, engine.shares_files
        self._threads, self._own = ThreadPoolExecutor(self.size), threading.local()
        self._remotes: set[Remote] = set()
        self._lock, self._open = threading.Lock(), True
        self._finished = queue.SimpleQueue[tuple[Any, Any]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._open = False
        self._threads.shutdown(wait=False, cancel_futures=True)
        end_all(list(self._remotes), _GRACE_SECONDS)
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

    def _run(self, asked: bytes) -> Reply:
        own, reason = vars(self._own), None
        for _ in range(_ATTEMPTS):
            if own.get("jobs") == _JOBS_EACH:
                self._retire(own)
            with self._lock:
                if not self._open:
                    break
                if not own:
                    own.update(remote=self._engine.start({}, cores=1, gpus=self._gpus), jobs=0)
                    self._remotes.add(own["remote"])
            own["jobs"] += 1
            try:
                return own["remote"].call(asked)
            except Lost as lost:
                reason = lost
                self._retire(own)
        error = TropismError(
            f"A run was lost {_ATTEMPTS} times: {reason}. Its simulator may have crashed, or "
            "memory have run out; try fewer processes."
        )
        return Reply(None, error, [])

    def _retire(self, own: dict[str, Any]) -> None:
        own["remote"].end()
        self._remotes.discard(own["remote"])
        own.clear()
