"""Holds Ctrl-C and SIGTERM back until a checkpoint has been taken."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

_ECHO_SECONDS = 1.0
"""Launchers pass a signal on to a process that got it already, so a quick second one is an echo."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of signals caught, and acts on the first at the end.

    A second Ctrl-C acts at once, so that a simulator that hangs can be left.
    """
    caught: list[int] = []
    usual: dict[int, Any] = {}
    first, process = 0.0, os.getpid()

    def deliver(number: int, frame: FrameType | None) -> None:
        if not callable(usual[number]):
            raise SystemExit(128 + number)
        usual[number](number, frame)

    def catch(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if os.getpid() != process:  # A simulator has forked this child, which must not wait.
            signal.signal(number, usual[number])
            signal.raise_signal(number)
        elif not caught:
            caught.append(number)
            first = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > first + _ECHO_SECONDS:
            deliver(number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                usual[number] = signal.signal(number, catch)
    try:
        yield caught
    finally:
        for known, handler in usual.items():
            signal.signal(known, handler)
    if caught:
        deliver(caught[0], None)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits until the end."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: caught.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        usual(*caught[0])
