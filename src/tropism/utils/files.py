"""Atomic file writes, and errors for writes that fail."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from tropism.utils.errors import TropismError


@contextlib.contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, to a `TropismError` that names the path."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. What was saved earlier is unchanged."
        raise TropismError(message) from error


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that, even after a crash, it holds all the old bytes or all the new."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
