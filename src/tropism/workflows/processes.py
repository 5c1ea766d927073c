"""Calls functions in new processes, several at a time.

`multiprocessing` would import the user's main script again in each, and could not carry the classes
of a notebook. These start from nothing, and get their function by value.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

from tropism.core.errors import TropismError
from tropism.workflows import sending

_POLL_SECONDS, _GRACE_SECONDS = 0.05, 30.0


def cores() -> int:
    import psutil

    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none.
    return len(affinity()) if affinity else os.cpu_count() or 1


def run_all(jobs: Sequence[Callable[[], Any]], most: int) -> Generator[tuple[int, Any], None, None]:
    """Each job's number and result, as they finish. An error in one stops the others."""
    try:
        waiting = list(enumerate(map(sending.dumps, jobs)))
    except (pickle.PicklingError, TypeError) as error:
        raise TropismError(
            f"The environment or the settings cannot be sent to another process: {error}. Pass an "
            "id, or a function that makes the environment and holds nothing that is open."
        ) from error
    # Several processes may share a GPU, so none may claim its memory in advance.
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    running: dict[int, subprocess.Popen[bytes]] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            while waiting or running:
                while waiting and len(running) < most:
                    number, job = waiting.pop(0)
                    (file := Path(folder, str(number))).write_bytes(job)
                    command = [sys.executable, "-P", "-m", __name__, str(file)]
                    running[number] = subprocess.Popen(
                        command, stdin=subprocess.PIPE, env=variables
                    )
                time.sleep(_POLL_SECONDS)
                for number in [n for n, process in running.items() if process.poll() is not None]:
                    code = _end(running.pop(number))
                    yield number, _result(Path(folder, f"{number}.result"), code)
        finally:
            for process in running.values():
                process.terminate()
            for process in running.values():
                _end(process)


def _end(process: subprocess.Popen[bytes]) -> int:
    with process, contextlib.suppress(subprocess.TimeoutExpired):
        try:
            process.wait(_GRACE_SECONDS)
        finally:
            process.kill()
    return process.returncode


def _result(file: Path, code: int) -> Any:
    if code or not file.exists():
        raise TropismError(
            f"A run's process ended with status {code}. Its simulator may have crashed, or memory "
            "have run out; try fewer processes."
        )
    result, error = pickle.loads(file.read_bytes())
    file.unlink()
    if error is not None:
        raise error
    return result


def _leave_with_the_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # The parent holds the other end, and never writes.
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(file: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and ends this one.
    threading.Thread(target=_leave_with_the_parent, args=[os.dup(0)], daemon=True).start()
    outcome: tuple[Any, Exception | None]
    try:
        outcome = pickle.loads(file.read_bytes())(), None
    except TropismError as error:
        outcome = None, error
    except Exception:
        outcome = None, RuntimeError(f"A run failed in its process.\n\n{traceback.format_exc()}")
    file.with_suffix(".result").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
