"""An engine that runs each call as a Spark job of one task, with a new `WorkerContext`."""

import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tropism.cluster import remote
from tropism.cluster.remote import PLACEMENT_SECONDS, Engine, ProcessLost, Remote, WorkerContext
from tropism.utils.credentials import redact, redacting_errors
from tropism.utils.errors import TropismError
from tropism.utils.optional import require_extra

_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
_NO_UI = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}


@contextlib.contextmanager
def connect(master: str | None) -> Iterator[Engine]:
    """Connect to Spark. Only a context that is created here is configured or stopped.

    Without a master, use the running Spark, else that of `spark-submit`, else a new local one.
    """
    require_extra("spark", "A Spark cluster", "pyspark")
    from pyspark import SparkConf, SparkContext
    from pyspark.sql import is_remote

    if is_remote():
        raise TropismError(
            "A Spark Connect session cannot run trainings. Stop it, and pass a master such as "
            "cluster='spark://host:7077', or use spark-submit."
        )
    # A process has one context. The active session belongs to a thread, and may not exist at all.
    if (running := SparkContext._active_spark_context) is not None:
        if master not in (None, running.master):
            raise TropismError(
                f"Spark is running already, so cluster={redact(master)!r} cannot apply. Pass "
                "cluster='spark' to use that session, or stop it first."
            )
        yield _SparkEngine(running)
        return
    if master is None and "PYSPARK_GATEWAY_PORT" not in os.environ:
        master = "local[*]"
    local = str(master).startswith("local")
    try:
        with redacting_errors([master]):
            # Settings that Java is started with would apply to the user's later sessions too.
            SparkContext._ensure_initialized()
            settings = SparkConf().setAll(list({**_LOOPBACK, **_NO_UI}.items()) if local else [])
            context = SparkContext(master, "Tropism", conf=settings)
    except Exception as error:  # Errors in Java and a missing Java raise unrelated classes.
        raise TropismError(f"Cannot start Spark, which needs Java 17 or later: {error}") from error
    with context:
        if local:
            context.pythonExec = sys.executable
        yield _SparkEngine(context)


def _task(variables: Mapping[str, str], path: list[str], payload: Any, _: object) -> bytes | None:
    """Run the broadcast request, or return None if Spark is retrying a failed task."""
    from pyspark import TaskContext

    task: Any = TaskContext.get()
    if task.attemptNumber():  # The pool has its own retries, which Spark's would multiply.
        return None
    if gpus := task.resources().get("gpu"):  # Spark assigns them, but leaves all visible.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus.addresses), **variables}
    remote.prepare_process(variables, path)
    with WorkerContext() as context:
        return remote.answer(context, payload.value)


def _ping(context: WorkerContext) -> None:
    """Do nothing, to check that an executor accepts tasks."""


class _SparkEngine(Engine):
    def __init__(self, context: Any) -> None:
        self._context = context

    @property
    def cores(self) -> int:
        return self._context.defaultParallelism

    def pool_size(self, wanted: int | None, gpus: int) -> int:
        # Spark queues jobs for ever if it has no executor, so check that it can run one.
        probe = self.start({}, cores=1)
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(probe.call, remote.request(_ping)).result(PLACEMENT_SECONDS)
            except TimeoutError:
                raise TropismError(
                    f"Spark has not run a task in {PLACEMENT_SECONDS:g} seconds. See that it has "
                    "workers with the free cores and memory that an executor asks for."
                ) from None
            except ProcessLost as lost:
                raise TropismError(
                    f"Spark cannot run a task: {lost}. Its executors' Python needs Tropism."
                ) from None
            finally:
                probe.end()
        return super().pool_size(wanted, gpus)

    def start(self, variables: Mapping[str, str], *, cores: float, gpus: int = 0) -> Remote:
        return _JobGroup(self._context, variables)


class _JobGroup(Remote):
    def __init__(self, context: Any, variables: Mapping[str, str]) -> None:
        self._context, self._group = context, f"tropism-{secrets.token_hex(4)}"
        self._task = functools.partial(_task, dict(variables), list(map(str, sys.path)))

    def _exchange(self, payload: bytes) -> bytes:
        from py4j.protocol import Py4JError

        try:
            return self._run(payload)
        except Py4JError as error:
            lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
            report = f"Spark reports: {' '.join(lines[1:4])}"
            if "spark.driver.maxResultSize" in report:
                raise TropismError(
                    "A run is too large to come back. Raise spark.driver.maxResultSize in a "
                    f"session of your own, or lower replay_capacity. {report}"
                ) from None
            raise ProcessLost(report) from None

    def _run(self, payload: bytes) -> bytes:
        # A task's own data may not exceed spark.rpc.message.maxSize, but a broadcast may.
        broadcast = self._context.broadcast(payload)
        try:
            self._context.setJobGroup(self._group, "Tropism", interruptOnCancel=True)
            job = self._context.parallelize([None], 1).map(functools.partial(self._task, broadcast))
            reply = job.collect()[0]
        finally:
            broadcast.destroy()
        if reply is None:
            raise ProcessLost("Spark reports that its task failed, and the executor's log says why")
        return reply

    def end(self, grace: float = 0.0) -> None:
        # This also cancels a job that is still being broadcast, which PySpark's API cannot do.
        self._context._jsc.sc().cancelJobGroupAndFutureJobs(self._group)
