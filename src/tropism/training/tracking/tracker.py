"""The MLflow runs of one call of `train`, `resume`, `train_many` or `tune`."""

import collections
import contextlib
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tropism.metrics.accumulator import MetricsRow
from tropism.metrics.thinning import Thinner
from tropism.storage.runs import RunFolder, versions
from tropism.training.tracking.client import OpenRun, Point, RunRequest
from tropism.training.tracking.sender import Sender
from tropism.training.tracking.target import Target
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError, TropismWarning, outside_stacklevel, warn

_BATCH_POINTS = 900
"""MLflow takes up to 1,000 metrics and tags in one request."""
_UPLOAD_BYTES_PER_SECOND = 1e6

Writers = Mapping[str, Callable[[Path], object]]
"""By the name of an artifact, a function that writes it to a path."""


def status_after(error: BaseException | None) -> str:
    """Return MLflow's status for a run that ended with this exception, or with none."""
    return "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"


class Tracker(contextlib.AbstractContextManager["Tracker"]):
    """Sends runs in the background, and warns once if that fails. Its exit ends them.

    `arguments` are the environment's, whose credentials are masked wherever they occur.
    `folder` is one that `resume` can send later.
    """

    def __init__(
        self, target: Target, arguments: Any, folder: RunFolder | None, *, progress: bool
    ) -> None:
        self._folder = folder
        self.target, self._arguments, self._progress = target, arguments, progress
        self.runs: list[TrackedRun] = []
        self.failure: str | None = None
        """The cause of a loss that the sender does not try to make up for."""
        self._warned = False
        self._stack = contextlib.ExitStack()
        self.sender = Sender(target)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            try:
                for run in reversed(self.runs):
                    run.finish(status_after(error))
            finally:
                self.sender.close()
        if cause := self.failure or self.sender.failure:
            # A warning that a filter makes an error must not replace the run's own exception.
            with contextlib.suppress(*([TropismWarning] if error else [])):
                self._warn(cause, "so it lacks some or all of the results.")
        elif self._progress and self.runs and (opened := self.runs[0].opened):
            where = f"{self.target.store}, as {opened.run_id}"
            if self.target.store.startswith(("http://", "https://")):
                page = f"experiments/{opened.experiment_id}/runs/{opened.run_id}"
                where = f"{self.target.store}/#/{page}"
            print(f"MLflow has the run: {where}", file=sys.stderr)

    def warn_if_failing(self) -> None:
        if cause := self.sender.failure:
            with contextlib.suppress(TropismWarning):  # If it is an error, the exit raises it.
                self._warn(cause, "and gets the results only if it recovers before training ends.")

    def _warn(self, cause: str, consequence: str) -> None:
        if self._warned:
            return
        cause = textwrap.shorten(self.redact(cause), 400).rstrip(".")
        remedy = "Check the server and its URI."
        if self._folder is not None:
            remedy += f" To send the results later: {self._folder.resume_command} --mlflow URI"
        warn(
            f"MLflow is failing at {self.target.store} ({cause}), {consequence} Training and "
            f"local results are not affected. {remedy}",
            stacklevel=outside_stacklevel(),
        )
        self._warned = True

    def redact(self, text: str) -> str:
        return self.target.redact(redact(text, self._arguments))

    def write(self, writers: Writers) -> list[Path]:
        """Write artifacts into a folder that lasts until the tracker's exit."""
        try:
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            for name, write in writers.items():
                write(folder / name)
        except (OSError, TropismError) as error:
            self.failure = f"the files to upload could not be written: {error}"
            return []
        return [folder / name for name in writers]


class TrackedRun:
    """One MLflow run. Its methods only queue work, so they neither wait nor fail.

    A `folder` records the run's id. `seconds` is the time that the run took before this call.
    """

    def __init__(
        self,
        tracker: Tracker,
        params: Mapping[str, str],
        *,
        name: str | None = None,
        folder: RunFolder | None = None,
        parent: "TrackedRun | None" = None,
        first_step: int = 0,
        seconds: float = 0.0,
    ) -> None:
        self._tracker, self._sender, self._folder = tracker, tracker.sender, folder
        self.opened: OpenRun | None = None
        self._start_time, self._thinner = time.time() - seconds, Thinner()
        self._rows = collections.deque[MetricsRow]()
        self._rows_queued = self._finished = False
        target = tracker.target
        name = name if parent else target.run_name or name
        request = RunRequest(
            earlier=None if parent else target.earlier_run,
            active=None if parent else target.active_run,
            parent=None,
            experiment=target.experiment,
            experiment_id=target.experiment_id,
            name=name and tracker.redact(name),
            start_time=round(self._start_time * 1000),
            first_step=first_step,
        )

        def open_run() -> None:
            outer = parent._open.run_id if parent else None
            self.opened = self._sender.call("open_run", request._replace(parent=outer))

        with contextlib.suppress(TropismError):  # The task below writes it again.
            self._record(request.earlier)
        tracker.runs.append(self)
        self._sender.submit(open_run)
        self._sender.submit(lambda: self._record(self._open.run_id))
        self.describe(params, {**{f"version.{k}": x for k, x in versions().items()}, **target.tags})

    @property
    def _open(self) -> OpenRun:
        assert self.opened, "Tasks run in order, and the first one opens the run."
        return self.opened

    def _record(self, run_id: str | None) -> None:
        if self._folder is not None:
            self._folder.write_tracking({**self._tracker.target.to_json(), "run_id": run_id})

    def describe(self, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        hide = self._tracker.redact
        safe = [{hide(name): hide(x) for name, x in texts.items()} for texts in (params, tags)]
        self._sender.submit(lambda: self._sender.call("describe", self._open.run_id, *safe))

    def log(self, row: MetricsRow, *, last: bool = False) -> None:
        if kept := self._thinner.thin(row, last=last):
            self._rows.append(kept)
            if not self._rows_queued:
                self._rows_queued = True
                self._sender.submit(self._send_rows)
        self._tracker.warn_if_failing()

    def _send_rows(self) -> None:
        """Send the waiting rows in batches. A row leaves the queue only once it has arrived."""
        self._rows_queued = False
        while self._rows:
            count, points = 0, list[Point]()
            while count < len(self._rows):
                if points and len(points) + len(self._rows[count]) > _BATCH_POINTS:
                    break
                points += self._points(self._rows[count])
                count += 1
            if points:
                self._sender.call("log", self._open.run_id, points, points[-1][-1])
            for _ in range(count):
                self._rows.popleft()

    def _points(self, row: MetricsRow) -> list[Point]:
        steps = int(row["steps"] or 0)
        if steps <= self._open.sent_steps:
            return []
        when = round((self._start_time + (row["seconds"] or 0)) * 1000)
        return [(name, float(x or 0), when, steps) for name, x in row.items() if name != "steps"]

    def log_results(self, results: Mapping[str, float], steps: int) -> None:
        """Add metrics that have one value for the whole run."""
        points = [(name, float(x), round(time.time() * 1000), steps) for name, x in results.items()]
        self._sender.submit(lambda: self._sender.call("log", self._open.run_id, points, None))

    def finish(self, status: str, writers: Writers | None = None) -> None:
        """Upload any artifacts, and end the run unless it is the user's active one."""
        if self._finished:
            return
        self._finished, tracker = True, self._tracker
        paths = tracker.write(writers) if writers else []
        seconds = sum(x.stat().st_size for x in paths) / _UPLOAD_BYTES_PER_SECOND

        def send() -> None:
            run_id = self._open.run_id
            arguments = (
                list(map(str, paths)),
                None if run_id == tracker.target.active_run else status,
            )
            failure = self._sender.call("finish", run_id, *arguments, extra_seconds=seconds)
            tracker.failure = tracker.failure or failure

        self._sender.submit(send)
