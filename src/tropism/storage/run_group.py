"""The folder of `train_many`. It has one writer, and its runs are created atomically."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from tropism.storage.runs import RunFolder
from tropism.utils.files import reporting_write_errors


class RunGroup:
    def __init__(self, folder: Path) -> None:
        self._run = RunFolder(folder)
        self._folder = self._run.folder
        self._creating, self._created = self._folder / ".creating", self._folder / ".created"

    @property
    def exists(self) -> bool:
        return bool(self._run.subruns) or self._created.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the write lock, and finish moving any runs that a killed process left staged."""
        with self._run.locked():
            self._publish()
            yield

    @contextlib.contextmanager
    def creating(self) -> Iterator[Path]:
        """Yield a folder in which to create runs. They are moved into place once all exist."""
        shutil.rmtree(self._creating, ignore_errors=True)
        try:
            yield self._creating
            with reporting_write_errors(self._folder):
                self._creating.rename(self._created)
        finally:
            shutil.rmtree(self._creating, ignore_errors=True)
        self._publish()

    def _publish(self) -> None:
        with reporting_write_errors(self._folder):
            for run in sorted(self._created.glob("*")):
                if (target := self._folder / run.name).exists():  # The user's files in it stay.
                    shutil.copytree(run, target, dirs_exist_ok=True)
                else:
                    run.rename(target)
        shutil.rmtree(self._created, ignore_errors=True)
