"""Writes a run folder as training goes, for `train` and for the user's own loop alike."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any, Self

from tropism.agent import saving, selection
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.algorithms import Algorithm
from tropism.metrics.accumulator import MetricsRow
from tropism.storage import tensor_file
from tropism.storage.runs import RunFolder, versions
from tropism.utils.errors import TropismError
from tropism.utils.files import writing

_SECONDS, _COST = 60.0, 0.01
"""By default a checkpoint is taken this often, or as rarely as keeps it to this share of time."""

_FLUSH_SECONDS = 5.0


class Checkpointer:
    """Holds the folder's lock until it is closed. Begin with `create`, or `read` and `reopen`."""

    def __init__(self, run: RunFolder, seconds: float | None) -> None:
        self.run = run
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(run.locked())
        self._began = self._flushed = time.monotonic()
        self.pace(seconds)
        self._rows = 0
        self._whole = True

    def pace(self, seconds: float | None) -> None:
        """Set the time between checkpoints."""
        self._seconds = seconds
        self._due = time.monotonic() + (_SECONDS if seconds is None else seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Events are made again from the metrics on resuming.
            self._stack.close()

    def create(
        self, learner: Learner, description: Mapping[str, Any], progress: ResumeState | None = None
    ) -> None:
        self.run.require_unused()
        self.checkpoint(learner, progress or {})
        description = {**description, "seed": learner.seed, **saving.describe(learner)}
        self.run.write_description({**description, "versions": versions()})
        self._start_log([])

    def read(self, algorithm: Algorithm | None) -> tuple[Learner, ResumeState]:
        """The newest whole checkpoint. Nothing in the folder changes."""
        return saving.restore(*self.run.read_newest(), algorithm)

    def reopen(self, learner: Learner, progress: ResumeState) -> MetricsRow:
        """Take the folder back to the checkpoint that was read, and return its last row."""
        self._began -= progress.get("seconds", 0.0)
        with writing(self.run.folder):
            self.run.rewind(learner.steps)
        rows = self.run.rewind_rows(learner.steps, learner.updates, progress.get("rows"))
        self._start_log(rows)
        return rows[-1] if rows else {}

    def _start_log(self, rows: list[MetricsRow]) -> None:
        from tropism.metrics.tensorboard import TensorBoardWriter

        with writing(self.run.folder):
            self._events = TensorBoardWriter(self.run.folder, self.elapsed)
            self._stack.callback(self._events.close)
            for row in rows:
                self._events.add(row)
        self._rows = len(rows)

    @property
    def elapsed(self) -> float:
        """Seconds of training, over all the times that the run was resumed."""
        return time.monotonic() - self._began

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def log(self, row: MetricsRow) -> None:
        whole, self._whole = self._whole, False
        self.run.add_row(row)
        self._rows += 1
        with writing(self.run.folder):
            self._events.add(row)
            if self._rows == 1 or time.monotonic() >= self._flushed + _FLUSH_SECONDS:
                self._events.flush()
                self._flushed = time.monotonic()
        self._whole = whole

    def checkpoint(self, learner: Learner, progress: ResumeState) -> None:
        """Once a row could not be logged, none is taken: resuming from it would leave a gap."""
        began = time.monotonic()
        try:
            if self._whole:
                progress = {**progress, "rows": self._rows, "seconds": self.elapsed}
                contents = saving.contents(learner, replay=learner.steps > 0, progress=progress)
                self.run.add_checkpoint(learner.steps, *contents)
        finally:
            now = time.monotonic()
            frugal = max(_SECONDS, (now - began) / _COST)
            self._due = now + (frugal if self._seconds is None else self._seconds)

    def save_best(self, best: Learner, at: int, reason: str, longest: int = 0) -> None:
        """Write the policy that is the best after `at` steps, as an agent of its own."""
        about = {"best": {"at": at, "reason": reason}, "longest_episode": longest}
        saving.save(best, self.run.best, about, replay=False)

    def discard(self) -> None:
        """Remove a run that failed before its first step."""
        from tropism.metrics.tensorboard import PATTERN

        self.close()
        for events in self.run.folder.glob(PATTERN):
            events.unlink()
        self.run.remove()


def read_best(run: RunFolder, learner: Learner) -> tuple[Learner, dict[str, Any]] | None:
    """Return the run's best policy as a snapshot, with when and why it was written.

    It returns None if the file is missing, damaged, or was not written by this learner's run.
    """
    with contextlib.suppress(TropismError, KeyError):
        arrays, header = tensor_file.read_arrays(run.best)
        return selection.from_arrays(header, learner, arrays), header["progress"]["best"]
    return None
