"""Keeps what FMUs log and print, to show it with a failure and nowhere else.

OpenModelica's FMUs print their solver's settings in every episode, and the text of a failed
assertion, to standard output. That would drown the progress, and corrupt a command's JSON.
"""

import atexit
import collections
import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

_WARNING = 1
"""FMI's lowest status that is not a success."""
_TAIL_BYTES = 1000

_lines = collections.deque[str](maxlen=3)


def clear() -> None:
    _lines.clear()


def _add(text: bytes) -> None:
    for line in text.decode(errors="replace").splitlines():
        if (words := " ".join(line.lstrip("| ").split())) and words not in _lines:
            _lines.append(words)


def logger(*arguments: Any) -> None:
    """Receive a message, as the callback of either version of FMI."""
    status, _, message = arguments[-3:]
    if status >= _WARNING and message:
        _add(message)


@functools.cache
def _output_file(process: int) -> IO[bytes]:
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    atexit.register(file.close)
    return file


@contextlib.contextmanager
def capturing_output() -> Iterator[None]:
    file, original = _output_file(os.getpid()), os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
        if size := file.tell():
            file.seek(max(size - _TAIL_BYTES, 0))
            _add(file.read())
            file.seek(0)
            file.truncate()


def explain(error: object) -> str:
    """Describe an error, with the last lines that were logged or printed since `clear`."""
    return f"{error} Its log ends with: {' '.join(_lines)}" if _lines else str(error)
