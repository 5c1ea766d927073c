"""Ends the process of a whole training whose simulator hangs, so that its pool can go on.

A thread looks at the training's stack now and then, so a step costs nothing more. Only the time
within one call of a simulator counts: compiling, learning and a long run are never too slow.
"""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tropism.utils.parsing import read_number

STEP_SECONDS = 600.0
_LOOKS = 10
"""The thread looks this often within the limit."""
_LOCK_SECONDS = 60.0
"""The further time for which code may hold the interpreter's lock, and so stop the thread."""
_LONGEST = 1e6
_HUNG = 124
"""The exit status, which is that of the `timeout` command."""


def read_seconds(step_seconds: Any) -> float:
    return min(read_number("step_seconds", step_seconds, 0.001) or STEP_SECONDS, _LONGEST)


def _simulator_call(frame: FrameType | None) -> object:
    """Return what identifies the call that `tropism.envs` is waiting for, if there is one."""
    called = None
    while frame is not None:
        if (module := frame.f_globals.get("__name__", "")).startswith("tropism."):
            return (frame, frame.f_lasti, called) if module.startswith("tropism.envs.") else None
        frame, called = frame.f_back, frame
    return None


def _watch(thread: int, seconds: float, done: threading.Event) -> None:
    call, since = None, time.monotonic()
    while True:
        faulthandler.dump_traceback_later(2 * seconds + _LOCK_SECONDS, exit=True, file=2)
        if done.wait(seconds / _LOOKS):
            faulthandler.cancel_dump_traceback_later()
            return
        if (now := _simulator_call(sys._current_frames().get(thread))) is None or now != call:
            call, since = now, time.monotonic()
        elif time.monotonic() - since > seconds:
            os.write(2, f"The simulator has hung for step_seconds={seconds:g}:\n".encode())
            faulthandler.dump_traceback(2)
            os._exit(_HUNG)


@contextlib.contextmanager
def limit(seconds: float) -> Iterator[None]:
    """End the process if making, resetting, stepping or closing an environment takes longer."""
    done = threading.Event()
    watcher = threading.Thread(
        target=_watch, args=[threading.get_ident(), seconds, done], daemon=True
    )
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
