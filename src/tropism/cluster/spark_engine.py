"""Calls as Spark jobs of one task each. No `WorkerContext` lasts from one call to the next."""

import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tropism.cluster.remote import (
    PLACEMENT_SECONDS,
    Engine,
    ProcessLost,
    Remote,
    WorkerContext,
    answer,
    prepare_process,
    request,
)
from tropism.utils.credentials import redact, redacting_errors
from tropism.utils.errors import TropismError
from tropism.utils.optional import require_extra

_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
_UNSEEN = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}


@contextlib.contextmanager
def connected(master: str | None) -> Iterator[Engine]:
    """With no master: the Spark that is running, or that of `spark-submit`, or a new local one.

    Only a context that is made here is changed or stopped.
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
        yield _Spark(running)
        return
    if master is None and "PYSPARK_GATEWAY_PORT" not in os.environ:
        master = "local[*]"
    local = str(master).startswith("local")
    try:
        with redacting_errors([master]):
            # Settings that Java is started with would apply to the user's later sessions too.
            SparkContext._ensure_initialized()
            settings = SparkConf().setAll(list({**_LOOPBACK, **_UNSEEN}.items()) if local else [])
            context = SparkContext(master, "Tropism", conf=settings)
    except Exception as error:  # Java's come as a class of Py4J's, and a missing Java as another.
        raise TropismError(f"Cannot start Spark, which needs Java 17 or later: {error}") from error
    with context:
        if local:
            context.pythonExec = sys.executable
        yield _Spark(context)


def _task(variables: Mapping[str, str], path: list[str], asked: Any, _: object) -> bytes | None:
    """Answer the broadcast call, or return None if Spark is trying a failed task again.

    The pool tries again itself, and Spark's tries would multiply with its own.
    """
    from pyspark import TaskContext

    task: Any = TaskContext.get()
    if task.attemptNumber():
        return None
    if gpus := task.resources().get("gpu"):  # Spark assigns them, but leaves all visible.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus.addresses), **variables}
    prepare_process(variables, path)
    with WorkerContext() as home:
        return answer(home, asked.value)


def _nothing(home: WorkerContext) -> None:
    """This call only shows that an executor takes tasks."""


class _Spark(Engine):
    def __init__(self, context: Any) -> None:
        self._context = context

    @property
    def cores(self) -> int:
        return self._context.defaultParallelism

    def pool_size(self, wanted: int | None, gpus: int) -> int:
        """Spark queues the jobs that it has no room for, for ever if it has no executor."""
        probe = self.start({}, cores=1)
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(probe.call, request(_nothing)).result(PLACEMENT_SECONDS)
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
        return _Jobs(self._context, variables)


class _Jobs(Remote):
    def __init__(self, context: Any, variables: Mapping[str, str]) -> None:
        self._context, self._group = context, f"tropism-{secrets.token_hex(4)}"
        self._task = functools.partial(_task, dict(variables), list(map(str, sys.path)))

    def _exchange(self, asked: bytes) -> bytes:
        from py4j.protocol import Py4JError

        try:
            return self._run(asked)
        except Py4JError as error:
            lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
            said = f"Spark reports: {' '.join(lines[1:4])}"
            if "spark.driver.maxResultSize" in said:
                raise TropismError(
                    "A run is too large to come back. Raise spark.driver.maxResultSize in a "
                    f"session of your own, or lower replay_capacity. {said}"
                ) from None
            raise ProcessLost(said) from None

    def _run(self, asked: bytes) -> bytes:
        # A task's own data may not exceed spark.rpc.message.maxSize, but a broadcast may.
        shared = self._context.broadcast(asked)
        try:
            self._context.setJobGroup(self._group, "Tropism", interruptOnCancel=True)
            job = self._context.parallelize([None], 1).map(functools.partial(self._task, shared))
            answered = job.collect()[0]
        finally:
            shared.destroy()
        if answered is None:
            raise ProcessLost("Spark reports that its task failed, and the executor's log says why")
        return answered

    def end(self, grace: float = 0.0) -> None:
        """A job that is still being broadcast is cancelled too. PySpark has no call for that."""
        self._context._jsc.sc().cancelJobGroupAndFutureJobs(self._group)
