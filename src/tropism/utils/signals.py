"""Context managers that defer Ctrl-C and SIGTERM, for example until a checkpoint is saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DUPLICATE_SECONDS = 1.0
"""A second signal within this time is ignored, since launchers forward duplicates."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM to the end of the block, and yield the list of those caught.

    A second Ctrl-C takes effect at once, so that the user can stop a simulator that hangs.
    """
    caught: list[int] = []
    previous: dict[int, Any] = {}
    first_time, pid = 0.0, os.getpid()

    def deliver(number: int, frame: FrameType | None) -> None:
        if not callable(previous[number]):
            raise SystemExit(128 + number)
        previous[number](number, frame)

    def catch(number: int, frame: FrameType | None) -> None:
        nonlocal first_time
        if os.getpid() != pid:  # A simulator has forked this child, which must not wait.
            signal.signal(number, previous[number])
            signal.raise_signal(number)
        elif not caught:
            caught.append(number)
            first_time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > first_time + _DUPLICATE_SECONDS:
            deliver(number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, catch)
    try:
        yield caught
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler)
    if caught:
        deliver(caught[0], None)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C to the end of the block, however often it is pressed."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: caught.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        previous(*caught[0])
