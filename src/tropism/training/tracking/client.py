"""The calls to MLflow, which run in a process of their own. This module imports no JAX."""

import contextlib
import hashlib
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tropism.cluster.remote import WorkerContext
from tropism.utils.errors import TropismError

Point = tuple[str, float, int, int]
"""A metric's name and value, the time in milliseconds, and the step."""

_STEPS_TAG = "tropism.steps"
"""The tag that says up to which step a run has its metrics."""
_PARENT_TAG, _DEFAULT_EXPERIMENT = "mlflow.parentRunId", "0"
_NAME_LENGTH, _TEXT_LENGTH = 250, 6000


class RunRequest(NamedTuple):
    """What decides which MLflow run is used, or describes a new one."""

    earlier: str | None
    """The run to continue, if it still exists."""
    active: str | None
    parent: str | None
    experiment: str | None
    experiment_id: str | None
    name: str | None
    start_time: int
    first_step: int


class OpenRun(NamedTuple):
    run_id: str
    experiment_id: str
    sent_steps: int = -1
    """The step up to which an earlier call has sent the metrics."""


def legal_name(name: str) -> str:
    """Return a name that MLflow accepts. A changed one ends in a digest, so it stays unique."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    legal = "/".join(re.sub(r"^\.\.|[. ]$|^$", "_", part) for part in parts)
    if legal == name and len(name) <= _NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:6]
    return f"{legal[: _NAME_LENGTH - 7]}-{digest}"


def _legal_entries(entries: Mapping[str, str]) -> dict[str, str]:
    return {
        legal_name(name): text.encode(errors="replace").decode().replace("\0", "?")[:_TEXT_LENGTH]
        for name, text in entries.items()
    }


class Client:
    """Each method is safe to call again after it has failed."""

    def __init__(self, uri: str | None, working_folder: str, program: str) -> None:
        silent = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):  # MLflow prints URIs with their credentials.
            os.dup2(silent, stream)
        os.chdir(working_folder)
        sys.argv = [program]  # MLflow tags a run with this program and its git commit.
        import mlflow
        from mlflow.tracking.context.registry import resolve_tags

        self._uri, self._tags = uri or mlflow.get_tracking_uri(), resolve_tags()
        self._scheme = urlsplit(self._uri).scheme
        self._client: Any = None
        if self._scheme == "sqlite":  # Creating the database is part of starting.
            with contextlib.suppress(Exception):  # `open_run` tries again, and reports the cause.
                self._connect()

    def _connect(self) -> None:
        import mlflow

        self._client = self._client or mlflow.MlflowClient(self._uri)

    def open_run(self, request: RunRequest) -> OpenRun:
        """Continue the earlier run, or else use the active one, or else create one."""
        self._connect()
        if earlier := self._find(request.earlier):
            self._client.update_run(request.earlier, status="RUNNING")
            return OpenRun(earlier.info.run_id, earlier.info.experiment_id, _sent_steps(earlier))
        parent, outer = request.parent, self._find(request.parent or request.active)
        if outer and (parent or not request.experiment):
            experiment = outer.info.experiment_id
        else:
            experiment = self._experiment_id(request)
        if outer and not parent and outer.info.experiment_id == experiment:
            if _sent_steps(outer) <= request.first_step:
                return OpenRun(outer.info.run_id, experiment)
            parent = outer.info.run_id  # It already has another agent's values for these steps.
        tags = {**self._tags, **({_PARENT_TAG: parent} if parent else {})}
        created = self._client.create_run(experiment, request.start_time, tags, request.name)
        return OpenRun(created.info.run_id, experiment)

    def _find(self, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment_id(self, request: RunRequest) -> str:
        if request.experiment_id and not request.experiment:
            return request.experiment_id
        if not (name := request.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return _DEFAULT_EXPERIMENT
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def describe(self, run_id: str, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        """Set parameters and tags. MLflow never changes a parameter, so a new value is a tag."""
        from mlflow.entities import Param, RunTag

        old, params = self._client.get_run(run_id).data, _legal_entries(params)
        changed = {
            f"changed.{name}": x
            for name, x in params.items()
            if old.params.get(name, x) != x or f"changed.{name}" in old.tags
        }
        self._client.log_batch(
            run_id,
            params=[Param(name, x) for name, x in params.items() if name not in old.params],
            tags=[RunTag(*x) for x in _legal_entries({**tags, **changed}).items()],
            synchronous=True,
        )

    def log(self, run_id: str, points: Sequence[Point], steps: int | None) -> None:
        """Add metrics, and record that the run now has them all up to `steps`."""
        from mlflow.entities import Metric, RunTag

        # In a store of files, `return` and `return/random` would be a file and a folder.
        slash = "." if self._scheme in ("", "file") else "/"
        metrics = [Metric(legal_name(x[0]).replace("/", slash), *x[1:]) for x in points]
        tags = [] if steps is None else [RunTag(_STEPS_TAG, str(steps))]
        self._client.log_batch(run_id, metrics=metrics, tags=tags, synchronous=True)

    def finish(self, run_id: str, files: Sequence[str], status: str | None) -> str | None:
        """Upload the files and set the status. If only an upload fails, return the cause."""
        failure = None
        try:
            for path in files:
                self._client.log_artifact(run_id, path)
        except Exception as error:
            failure = f"the files could not be uploaded: {_cause(error)}"
        if status is not None:
            self._client.set_terminated(run_id, status, round(time.time() * 1000))
        return failure


def _sent_steps(run: Any) -> int:
    with contextlib.suppress(KeyError, ValueError):
        return int(run.data.tags[_STEPS_TAG])
    return -1


def _cause(error: BaseException) -> str:
    """Return the operating system's words for a network error, or else the error's own."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, TimeoutError) or (isinstance(inner, OSError) and inner.strerror):
            return inner.strerror or "no answer came"
        inner = inner.__cause__ or inner.__context__
    return str(error) or type(error).__name__


def call(context: WorkerContext, method: str, *arguments: Any) -> Any:
    """Call a method of the process's `Client`, or create that with the method `"start"`."""
    try:
        if method == "start":
            context.objects["client"] = Client(*arguments)
            return None
        return getattr(context.objects["client"], method)(*arguments)
    except Exception as error:
        raise TropismError(_cause(error)) from None
