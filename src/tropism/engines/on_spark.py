"""Calls as Spark jobs of one task each. No `Home` lasts from one call to the next."""

import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tropism.core.errors import TropismError
from tropism.core.extras import require_extra
from tropism.engines.remote import Engine, Home, Lost, Remote, also_import_from, answer

_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
_UNSEEN = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}


@contextlib.contextmanager
def connected(master: str | None) -> Iterator[Engine]:
    """With no master: the session that is active, or that of `spark-submit`, or a new local one."""
    require_extra("spark", "A Spark cluster", "pyspark")
    from pyspark.sql import SparkSession

    if (active := SparkSession.getActiveSession()) is not None:
        if master not in (None, active.sparkContext.master):
            raise TropismError(
                f"A Spark session is active already, so cluster={master!r} cannot apply. Pass "
                "cluster='spark' to use that session, or stop it first."
            )
        yield _Spark(active.sparkContext)
        return
    if master is None and "PYSPARK_GATEWAY_PORT" not in os.environ:
        master = "local[*]"
    builder = SparkSession.builder.appName("Tropism")
    builder = builder if master is None else builder.master(master)
    if local := str(master).startswith("local"):
        builder = builder.config(map={**_LOOPBACK, **_UNSEEN})
    try:
        session = builder.getOrCreate()
    except Exception as error:  # Java's come as a class of Py4J's, and a missing Java as another.
        raise TropismError(f"Cannot start Spark, which needs Java 17 or later: {error}") from error
    with session:
        if local:
            session.sparkContext.pythonExec = sys.executable
        yield _Spark(session.sparkContext)


def _task(variables: Mapping[str, str], path: list[str], asked: bytes) -> bytes:
    os.environ.update(variables)
    also_import_from(path)
    with Home() as home:
        return answer(home, asked)


class _Spark(Engine):
    def __init__(self, context: Any) -> None:
        self._context = context

    @property
    def cores(self) -> int:
        return self._context.defaultParallelism

    def start(self, variables: Mapping[str, str], *, cores: float, gpus: int = 0) -> Remote:
        return _Jobs(self._context, variables)


class _Jobs(Remote):
    def __init__(self, context: Any, variables: Mapping[str, str]) -> None:
        self._context, self._group = context, f"tropism-{secrets.token_hex(4)}"
        self._task = functools.partial(_task, dict(variables), list(map(str, sys.path)))

    def _exchange(self, asked: bytes) -> bytes:
        from py4j.protocol import Py4JError

        try:
            self._context.setJobGroup(self._group, "Tropism", interruptOnCancel=True)
            return self._context.parallelize([asked], 1).map(self._task).collect()[0]
        except Py4JError as error:
            lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
            raise Lost(f"Spark reports: {' '.join(lines[1:4])}") from None

    def end(self, grace: float = 0.0) -> None:
        self._context.cancelJobGroup(self._group)
