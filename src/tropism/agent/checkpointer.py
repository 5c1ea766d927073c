"""Writes checkpoints and metrics to a run folder, for `train` and for the user's own loop."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from tropism.agent import saving, selection
from tropism.agent.saving import ResumeState
from tropism.agent.team_learner import AnyLearner
from tropism.metrics.accumulator import MetricsRow
from tropism.storage import tensor_file
from tropism.storage.runs import RunFolder, versions
from tropism.utils.errors import TropismError
from tropism.utils.files import reporting_write_errors

_DEFAULT_SECONDS, _MAX_TIME_SHARE = 60.0, 0.01
"""The default time between checkpoints, extended to keep them within this share of the time."""

_FLUSH_SECONDS = 5.0


class Checkpointer(contextlib.AbstractContextManager["Checkpointer"]):
    """Writes a run folder, locked until `close`. Start with `create` or `reopen`."""

    def __init__(self, run: RunFolder, seconds: float | None) -> None:
        self.run = run
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(run.locked())
        self._start_time = self._last_flush = time.monotonic()
        self.set_interval(seconds)
        self._rows = 0
        self._log_intact = True

    def set_interval(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._due = time.monotonic() + (_DEFAULT_SECONDS if seconds is None else seconds)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Resuming rebuilds the events from the metrics.
            self._stack.close()

    def create(
        self, learner: AnyLearner, description: Mapping[str, Any], state: ResumeState | None = None
    ) -> None:
        """Start a new run in the folder, with a first checkpoint and a description."""
        self.run.require_unused()
        self.checkpoint(learner, state or {})
        description = {**description, "seed": learner.seed, **saving.describe(learner)}
        self.run.write_description({**description, "versions": versions()})
        self._start_log([])

    def reopen(self, learner: AnyLearner, saved: ResumeState) -> MetricsRow:
        """Rewind the folder to a restored checkpoint, and return its last row of metrics."""
        self._start_time -= saved.get("seconds", 0.0)
        with reporting_write_errors(self.run.folder):
            self.run.rewind(learner.steps)
        rows = self.run.rewind_rows(learner.steps, learner.updates, saved.get("rows"))
        self._start_log(rows)
        return rows[-1] if rows else {}

    def _start_log(self, rows: list[MetricsRow]) -> None:
        from tropism.metrics.tensorboard import TensorBoardWriter

        with reporting_write_errors(self.run.folder):
            self._events = TensorBoardWriter(self.run.folder, self.elapsed)
            self._stack.callback(self._events.close)
            for row in rows:
                self._events.add(row)
        self._rows = len(rows)

    @property
    def elapsed(self) -> float:
        """Seconds of training, including those before the run was resumed."""
        return time.monotonic() - self._start_time

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def log(self, row: MetricsRow) -> None:
        intact, self._log_intact = self._log_intact, False
        self.run.add_row(row)
        self._rows += 1
        with reporting_write_errors(self.run.folder):
            self._events.add(row)
            if self._rows == 1 or time.monotonic() >= self._last_flush + _FLUSH_SECONDS:
                self._events.flush()
                self._last_flush = time.monotonic()
        self._log_intact = intact

    def checkpoint(self, learner: AnyLearner, state: ResumeState) -> None:
        """Write a checkpoint, unless a row failed to be logged: resuming would leave a gap."""
        began = time.monotonic()
        try:
            if self._log_intact:
                state = {**state, "rows": self._rows, "seconds": self.elapsed}
                contents = saving.contents(learner, replay=learner.steps > 0, progress=state)
                self.run.add_checkpoint(learner.steps, *contents)
        finally:
            now = time.monotonic()
            default = max(_DEFAULT_SECONDS, (now - began) / _MAX_TIME_SHARE)
            self._due = now + (default if self._seconds is None else self._seconds)

    def save_best(self, best: AnyLearner, at: int, reason: str, longest: int = 0) -> None:
        """Save the best policy after `at` steps as a separate agent file."""
        state = {"best": {"at": at, "reason": reason}, "longest_episode": longest}
        saving.save(best, self.run.best, state, replay=False)

    def discard(self) -> None:
        """Remove a run that failed before its first step."""
        from tropism.metrics.tensorboard import PATTERN

        self.close()
        for events in self.run.folder.glob(PATTERN):
            events.unlink()
        self.run.remove()


def read_best(run: RunFolder, learner: AnyLearner) -> tuple[AnyLearner, dict[str, Any]] | None:
    """Return a snapshot of the run's best policy, and when and why it was written.

    Return None if the file is missing, damaged, or was not written by this learner's run.
    """
    with contextlib.suppress(TropismError, KeyError):
        arrays, header = tensor_file.read_arrays(run.best)
        return selection.from_arrays(header, learner, arrays), header["progress"]["best"]
    return None
