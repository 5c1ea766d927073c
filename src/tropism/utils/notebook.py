"""Detects a Jupyter kernel, and turns an interrupt there into an early return."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_cell_was_interrupted = False


def kernel_shell() -> Any:
    """Return IPython's shell if this process is a notebook's kernel, and otherwise None."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if getattr(shell, "kernel", None) is not None else None


def _forget_interrupt(*details: object) -> None:
    global _cell_was_interrupted
    _cell_was_interrupted = False
    kernel_shell().events.unregister("pre_run_cell", _forget_interrupt)


@contextlib.contextmanager
def returning_on_interrupt(explain: Callable[[KeyboardInterrupt], str | None]) -> Iterator[None]:
    """In a notebook, end the block quietly on an interrupt, so that its result can be assigned.

    `explain` returns the message to print, or None if there is no result yet. A further block in
    the same cell raises the interrupt, since otherwise a loop could never be stopped.
    """
    global _cell_was_interrupted
    if _cell_was_interrupted:
        raise KeyboardInterrupt("This cell was interrupted, so it starts no further training.")
    try:
        yield
    except KeyboardInterrupt as error:
        if (shell := kernel_shell()) is None or (message := explain(error)) is None:
            raise
        _cell_was_interrupted = True
        shell.events.register("pre_run_cell", _forget_interrupt)
        print(message, file=sys.stderr)
