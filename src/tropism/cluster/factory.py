"""Creation of an engine from what a user passes as `cluster`."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from tropism.cluster import ray_engine, spark_engine
from tropism.cluster.local import LocalEngine
from tropism.cluster.pool import Pool
from tropism.cluster.remote import Engine
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError

_SPARK = re.compile(r"spark|yarn|local(\[.+\])?|(spark|k8s)://.+")
_RAY = re.compile(r"ray|auto|ray://.+|[^/\s]+:\d+")


def read_cluster(cluster: Any) -> str | None:
    """Validate and normalise the `cluster` argument. Return None for local processes."""
    if cluster is None:
        return None
    text = str(cluster).strip()
    text = text.lower() if text.isalpha() else text
    if text == "processes":
        return None
    if not (_SPARK.fullmatch(text) or _RAY.fullmatch(text)):
        raise TropismError(
            "cluster must be 'processes', 'ray', a Ray address such as 'ray://host:10001', 'spark' "
            f"or a Spark master such as 'spark://host:7077', got {redact(repr(cluster))}."
        )
    return text


def is_spark(cluster: str | None) -> bool:
    return bool(_SPARK.fullmatch(cluster or ""))


def open_engine(cluster: str | None) -> contextlib.AbstractContextManager[Engine]:
    if cluster is None:
        return contextlib.nullcontext(LocalEngine())
    if is_spark(cluster):
        return spark_engine.connect(None if cluster == "spark" else cluster)
    return ray_engine.connect(None if cluster == "ray" else cluster)


@contextlib.contextmanager
def open_pool(cluster: str | None, size: int | None, device: str | None) -> Iterator[Pool]:
    """Open a pool on a cluster. If `device` names a GPU, each job claims one."""
    gpus = int(str(device).lower().startswith(("gpu", "cuda")))
    with open_engine(cluster) as engine, Pool(engine, size, gpus=gpus) as pool:
        yield pool
