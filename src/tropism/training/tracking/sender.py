"""A queue of calls to MLflow, which a thread makes in order and repeats after a failure."""

import collections
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tropism.cluster.local import LocalEngine
from tropism.cluster.remote import ProcessLost, request
from tropism.training.tracking import client
from tropism.training.tracking.target import Target

_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_PATIENCE = 5.0
"""How long `close` waits for an answer, unless the user has set MLflow's timeout."""
_SECONDS_PER_CALL = 1.0
"""Each answer extends the wait by this much, so a slower server uses the patience up."""
_START_SECONDS = 120.0
"""The longest wait for the process to import MLflow, which does not depend on the server."""
_ATTEMPTS = 3
"""This many failures in a row are reported, and end the wait of `close`."""
_IDLE_SECONDS, _LONGEST_PAUSE, _POLL_SECONDS = 1.0, 30.0, 0.05


class Sender:
    """Runs tasks in order, in a thread. A task uses `call`, and must be safe to run again."""

    def __init__(self, target: Target) -> None:
        timeout = os.environ.get(_TIMEOUT_VARIABLE, "")
        self._patience = float(timeout) if timeout.isdigit() else _PATIENCE
        variables = {
            _TIMEOUT_VARIABLE: timeout or "30",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # Its own retries take minutes.
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        self.failure: str | None = None
        """Why calls keep failing, or None while they succeed. It may hold a credential."""
        self._tasks = collections.deque[Callable[[], None]]()
        self._closing, self._ended = threading.Event(), threading.Event()
        self._deadline = time.monotonic() + _START_SECONDS
        self._in_call = False
        self._thread = threading.Thread(target=self._work, args=[target], daemon=True)
        try:
            self._process = LocalEngine().start(variables, cores=0)
        except OSError as error:
            self.failure = f"no process could be started: {error.strerror}"
        else:
            self._thread.start()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)

    def call(self, method: str, *arguments: Any, extra_seconds: float = 0.0) -> Any:
        """Call a method of the `Client`. Only tasks may do this."""
        if not self._closing.is_set():
            self._deadline = time.monotonic() + self._patience
        self._deadline += extra_seconds
        self._in_call = True
        try:
            value = self._process.call(request(client.call, method, *arguments)).result()
        finally:
            self._in_call = False
        self._deadline = min(self._deadline + _SECONDS_PER_CALL, time.monotonic() + self._patience)
        return value

    def _work(self, target: Target) -> None:
        try:
            start = target.uri, str(target.working_folder), sys.argv[0] if sys.argv else ""
            self.call("start", *start, extra_seconds=_START_SECONDS)
            self._run_tasks()
        except Exception as error:
            self.failure = str(error)

    def _run_tasks(self) -> None:
        failures = 0
        while not self._ended.is_set():
            closing, pause = self._closing.is_set(), _IDLE_SECONDS
            try:
                while self._tasks:
                    self._tasks[0]()
                    self._tasks.popleft()
                    failures, self.failure = 0, None
            except ProcessLost:
                raise
            except Exception as error:
                failures += 1
                pause = min(_IDLE_SECONDS * 2 ** min(failures - 2, 8), _LONGEST_PAUSE)
                if failures >= _ATTEMPTS:
                    self.failure = str(error)
            if closing and (self.failure or not self._tasks):
                return
            if closing:
                self._ended.wait(pause / 4)
            else:
                self._closing.wait(pause)

    def close(self) -> None:
        """Wait for the tasks while the server keeps up, and end the process."""
        if self._thread.ident is None:
            return
        try:
            if not self._in_call:  # Otherwise the time that the call has already taken counts.
                self._deadline = max(self._deadline, time.monotonic() + self._patience)
            self._closing.set()
            while self._thread.is_alive() and time.monotonic() < self._deadline:
                self._thread.join(_POLL_SECONDS)
        finally:
            slow = f"it answers too slowly, and {_TIMEOUT_VARIABLE} sets the seconds to wait"
            failure = self.failure or (slow if self._tasks else None)
            self._ended.set()
            self._closing.set()
            self._process.end()
            self._thread.join(self._patience)
            self.failure = failure
