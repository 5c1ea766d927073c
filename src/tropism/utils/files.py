"""Writing a file so that nothing is lost."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from tropism.utils.errors import TropismError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a full disk, and the like, as the user's to fix."""
    try:
        yield
    except OSError as error:
        raise TropismError(
            f"Cannot write {path}: {error.strerror}. What was saved earlier is unchanged."
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    """Afterwards `path` holds all of the old bytes or all of the new, whatever happens."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
