"""New processes on this machine, which take calls on their standard input.

`multiprocessing` would import the user's main script again in each, and could not carry the classes
of a notebook. These start from nothing, and get their functions by value.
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

_ORPHAN_SECONDS = 30.0
"""How long a process whose parent has gone may take to close."""


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    size = int.from_bytes(pipe.read(8))
    if not size or len(data := pipe.read(size)) < size:
        raise EOFError
    return data


def _signal_group(leader: int, *, gently: bool) -> None:
    """A process, and where there are groups, those that its simulator has started."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGTERM if gently else signal.SIGKILL)


class Local(Engine):
    shares_files = True

    @property
    def cores(self) -> int:
        import psutil

        affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none.
        return len(affinity()) if affinity else os.cpu_count() or 1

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
        """A simulator's own children would otherwise stay, and might hold the pipe open."""
        self._status = self._process.wait()
        _signal_group(self._process.pid, gently=False)

    def _exchange(self, asked: bytes) -> bytes:
        try:
            _send(self._process.stdin, asked)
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
    """The pipe closes however the parent ends."""
    with contextlib.suppress(EOFError):
        while True:
            calls.put(_receive(pipe))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    _signal_group(os.getpid(), gently=False)


def _leave(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + number)


def _serve() -> None:
    inward, outward = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a simulator prints goes to standard error.
    sys.stdout = sys.stderr
    calls = queue.SimpleQueue[bytes]()
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_listen, args=[inward, calls], daemon=True).start()
    try:
        with contextlib.suppress(BrokenPipeError), WorkerContext() as home:
            while True:
                _send(outward, answer(home, calls.get()))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _signal_group(os.getpid(), gently=True)


if __name__ == "__main__":
    _serve()
