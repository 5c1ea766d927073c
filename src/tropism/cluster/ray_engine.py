"""Processes as Ray actors, which end with the process that made them."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from tropism.cluster.remote import (
    Engine,
    ProcessLost,
    Remote,
    WorkerContext,
    answer,
    prepare_process,
)
from tropism.utils.credentials import redact, redacting_errors
from tropism.utils.errors import TropismError
from tropism.utils.optional import require_extra

_RELEASE_SECONDS = 10.0
"""Ray takes a moment to report that the resources of an actor which has ended are free."""


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[Engine]:
    """With no address: the Ray that is connected, or that `RAY_ADDRESS` names, or a new local one.

    A connection that is made here ends here, and a local Ray with it.
    """
    require_extra("ray", "A Ray cluster", "ray")
    import ray

    if ray.is_initialized():
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise TropismError(
                f"Ray is connected already, so cluster={redact(address)!r} cannot apply. Pass "
                "cluster='ray' to use that connection, or call ray.shutdown() first."
            )
        yield _Ray()
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    try:
        with _kept_private() if address == "local" else redacting_errors([address]):
            options = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, logging_level="WARNING", **options)  # type: ignore[arg-type]
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise TropismError(f"Cannot reach Ray at {redact(address)!r}: {error}") from error
    try:
        yield _Ray()
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _kept_private() -> Iterator[None]:
    """A Ray that starts in this block listens on loopback alone, and contacts nobody.

    No public option does that. Left alone, Ray finds its own address by way of a public one, and
    its API server asks the clouds' metadata services where it runs, even with statistics off.
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


class TropismWorker:
    """Ray shows this name in its process list and before each line that a simulator prints."""

    def __init__(self, variables: Mapping[str, str], path: list[str]) -> None:
        prepare_process(variables, path)
        self._home = WorkerContext()

    def answer(self, asked: bytes) -> bytes:
        return answer(self._home, asked)

    def close(self) -> None:
        self._home.close()


def _free_places(gpus: int) -> int:
    """Return for how many actors of one CPU and this many GPUs the cluster has room."""
    import ray

    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        free = ray.available_resources()
        cpus, cards = (int(free.get(kind, 0)) for kind in ("CPU", "GPU"))
        if places := min(cpus, cards // gpus) if gpus else cpus:
            return places
        if time.monotonic() >= deadline:
            break
        time.sleep(0.2)
    kind, total = "GPU" if cpus else "CPU", ray.cluster_resources()
    raise TropismError(
        f"Ray cannot place a process: it has {total.get(kind, 0):g} {kind}s, and none is free. "
        f"End the work that holds them, or add a node with {kind}s."
    )


class _Ray(Engine):
    def __init__(self) -> None:
        import ray

        self._kind: Any = ray.remote(TropismWorker)

    @property
    def cores(self) -> int:
        return _free_places(gpus=0)

    def pool_size(self, wanted: int | None, gpus: int) -> int:
        """An actor beyond the free resources would wait for ever, since idle ones keep theirs."""
        places = _free_places(gpus)
        return min(wanted or places, places)

    def start(self, variables: Mapping[str, str], *, cores: float, gpus: int = 0) -> Remote:
        placed = self._kind.options(num_cpus=cores, num_gpus=gpus, scheduling_strategy="SPREAD")
        return _Actor(placed.remote(dict(variables), list(map(str, sys.path))))


class _Actor(Remote):
    def __init__(self, actor: Any) -> None:
        self._actor, self._started = actor, actor.__ray_ready__.remote()

    def wait_until_placed(self, seconds: float) -> bool:
        import ray

        return bool(ray.wait([self._started], timeout=seconds)[0])

    def _exchange(self, asked: bytes) -> bytes:
        import ray

        try:
            return ray.get(self._actor.answer.remote(asked))
        except ray.exceptions.RayError as error:
            self.end()
            said = " ".join(
                line.strip() for line in str(error).splitlines() if ": " not in line[:16]
            )
            raise ProcessLost(f"Ray reports: {said.rstrip('.')}") from None

    def end(self, grace: float = 0.0) -> None:
        import ray

        if grace and self.wait_until_placed(0):
            ray.wait([self._actor.close.remote()], timeout=grace)
        ray.kill(self._actor)
