"""A watchdog that ends a training process whose simulator hangs, so that its pool can continue.

A thread samples the stack of the training thread, which adds no work to a step. Only the time
within one call of a simulator counts, so compiling, learning and long runs never time out.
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
_CHECKS_PER_LIMIT = 10
_GIL_SECONDS = 60.0
"""Extra time allowed to code that holds the GIL, which blocks the watchdog's thread."""
_MAX_SECONDS = 1e6
_HUNG_STATUS = 124  # The exit status of the `timeout` command.


def read_seconds(step_seconds: Any) -> float:
    return min(read_number("step_seconds", step_seconds, 0.001) or STEP_SECONDS, _MAX_SECONDS)


def _simulator_call(frame: FrameType | None) -> object:
    """Identify the simulator call that `tropism.envs` is waiting for, or return None."""
    callee = None
    while frame is not None:
        if (module := frame.f_globals.get("__name__", "")).startswith("tropism."):
            return (frame, frame.f_lasti, callee) if module.startswith("tropism.envs.") else None
        frame, callee = frame.f_back, frame
    return None


def _watch(thread_id: int, seconds: float, done: threading.Event) -> None:
    call, since = None, time.monotonic()
    while True:
        faulthandler.dump_traceback_later(2 * seconds + _GIL_SECONDS, exit=True, file=2)
        if done.wait(seconds / _CHECKS_PER_LIMIT):
            faulthandler.cancel_dump_traceback_later()
            return
        current = _simulator_call(sys._current_frames().get(thread_id))
        if current is None or current != call:
            call, since = current, time.monotonic()
        elif time.monotonic() - since > seconds:
            os.write(2, f"The simulator has hung for step_seconds={seconds:g}:\n".encode())
            faulthandler.dump_traceback(2)
            os._exit(_HUNG_STATUS)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End the process if making, resetting, stepping or closing an environment takes longer."""
    done = threading.Event()
    arguments = threading.get_ident(), seconds, done
    watcher = threading.Thread(target=_watch, args=arguments, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
