"""An engine of subprocesses on this machine, which receive calls on their standard input.

`multiprocessing` would import the user's main script again in each, and could not send the classes
of a notebook. These processes start as fresh interpreters, and receive their functions by value.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import IO, Any

from tropism.cluster.remote import SHARED_GPU, Engine, ProcessLost, Remote, WorkerContext, answer
from tropism.utils.runtime import available_cores

_ORPHAN_SECONDS = 30.0
"""How long a process may take to close after its parent has exited."""


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    size = int.from_bytes(pipe.read(8))
    if not size or len(data := pipe.read(size)) < size:
        raise EOFError
    return data


def _signal_group(leader: int, *, graceful: bool) -> None:
    """Signal a process and, where process groups exist, the children that its simulator started."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGTERM if graceful else signal.SIGKILL)


class LocalEngine(Engine):
    shares_files = True

    @property
    def cores(self) -> int:
        return available_cores()

    def start(self, variables: Mapping[str, str], *, cores: float, gpus: int = 0) -> Remote:
        return _Process(variables)


class _Process(Remote):
    def __init__(self, variables: Mapping[str, str]) -> None:
        variables = {**SHARED_GPU, **os.environ, **variables}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**variables, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # So Ctrl-C reaches only the parent, which ends this one.
        )
        self._status: int | None = None
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def _reap(self) -> None:
        """Wait for the process, and kill its children, which might otherwise hold the pipe open."""
        self._status = self._process.wait()
        _signal_group(self._process.pid, graceful=False)

    def _exchange(self, payload: bytes) -> bytes:
        try:
            _send(self._process.stdin, payload)
            return _receive(self._process.stdout)
        except (EOFError, OSError, ValueError):
            self.end(grace=1.0)
            raise ProcessLost(f"its process ended with status {self._status}") from None

    def end(self, grace: float = 0.0) -> None:
        self._process.terminate()
        self._reaper.join(grace)
        self._process.kill()
        self._reaper.join()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()


def _listen(pipe: IO[bytes], calls: queue.SimpleQueue[bytes]) -> None:
    """Queue incoming calls. Exit when the pipe closes, as it does however the parent ends."""
    with contextlib.suppress(EOFError):
        while True:
            calls.put(_receive(pipe))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    _signal_group(os.getpid(), graceful=False)


def _exit_on_signal(signum: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + signum)


def _serve() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a simulator prints goes to standard error.
    sys.stdout = sys.stderr
    calls = queue.SimpleQueue[bytes]()
    signal.signal(signal.SIGTERM, _exit_on_signal)
    threading.Thread(target=_listen, args=[requests, calls], daemon=True).start()
    try:
        with contextlib.suppress(BrokenPipeError), WorkerContext() as context:
            while True:
                _send(replies, answer(context, calls.get()))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _signal_group(os.getpid(), graceful=True)


if __name__ == "__main__":
    _serve()
