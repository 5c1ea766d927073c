"""An engine whose processes are Ray actors, which end with the process that made them."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from tropism.cluster import remote
from tropism.cluster.remote import Engine, ProcessLost, Remote, WorkerContext
from tropism.utils.credentials import redact, redacting_errors
from tropism.utils.errors import TropismError
from tropism.utils.optional import require_extra

_RELEASE_SECONDS = 10.0
"""Ray takes a moment to report that the resources of an actor which has ended are free."""


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[Engine]:
    """Connect to Ray. A connection or a local Ray that is started here is shut down on exit.

    Without an address, use the current connection, else `RAY_ADDRESS`, else a new local Ray.
    """
    require_extra("ray", "A Ray cluster", "ray")
    import ray

    if ray.is_initialized():
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise TropismError(
                f"Ray is connected already, so cluster={redact(address)!r} cannot apply. Pass "
                "cluster='ray' to use that connection, or call ray.shutdown() first."
            )
        yield _RayEngine()
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    try:
        with _loopback_only() if address == "local" else redacting_errors([address]):
            options = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, logging_level="WARNING", **options)  # type: ignore[arg-type]
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise TropismError(f"Cannot reach Ray at {redact(address)!r}: {error}") from error
    try:
        yield _RayEngine()
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _loopback_only() -> Iterator[None]:
    """Make a Ray that starts in this block listen only on loopback, and contact no other host.

    No public option does that. By default, Ray finds its own address by routing to a public one,
    and its API server queries cloud metadata services, even with usage statistics off.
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
    """The actor class. Ray shows its name in the process list and before a simulator's output."""

    def __init__(self, variables: Mapping[str, str], path: list[str]) -> None:
        remote.prepare_process(variables, path)
        self._context = WorkerContext()

    def answer(self, payload: bytes) -> bytes:
        return remote.answer(self._context, payload)

    def close(self) -> None:
        self._context.close()


def _free_capacity(gpus: int) -> int:
    """Return the number of actors, each with one CPU and `gpus` GPUs, that the cluster can add."""
    import ray

    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        free = ray.available_resources()
        free_cpus, free_gpus = (int(free.get(kind, 0)) for kind in ("CPU", "GPU"))
        if capacity := min(free_cpus, free_gpus // gpus) if gpus else free_cpus:
            return capacity
        if time.monotonic() >= deadline:
            break
        time.sleep(0.2)
    kind, total = "GPU" if free_cpus else "CPU", ray.cluster_resources()
    raise TropismError(
        f"Ray cannot place a process: it has {total.get(kind, 0):g} {kind}s, and none is free. "
        f"End the work that holds them, or add a node with {kind}s."
    )


class _RayEngine(Engine):
    def __init__(self) -> None:
        import ray

        self._actor_class: Any = ray.remote(TropismWorker)

    @property
    def cores(self) -> int:
        return _free_capacity(gpus=0)

    def pool_size(self, wanted: int | None, gpus: int) -> int:
        # An actor beyond the free resources would wait for ever, because idle actors keep theirs.
        capacity = _free_capacity(gpus)
        return min(wanted or capacity, capacity)

    def start(self, variables: Mapping[str, str], *, cores: float, gpus: int = 0) -> Remote:
        cls = self._actor_class.options(num_cpus=cores, num_gpus=gpus, scheduling_strategy="SPREAD")
        return _Actor(cls.remote(dict(variables), list(map(str, sys.path))))


class _Actor(Remote):
    def __init__(self, actor: Any) -> None:
        self._actor, self._started = actor, actor.__ray_ready__.remote()

    def wait_until_placed(self, seconds: float) -> bool:
        import ray

        return bool(ray.wait([self._started], timeout=seconds)[0])

    def _exchange(self, payload: bytes) -> bytes:
        import ray

        try:
            return ray.get(self._actor.answer.remote(payload))
        except ray.exceptions.RayError as error:
            self.end()
            lines = [line.strip() for line in str(error).splitlines() if ": " not in line[:16]]
            raise ProcessLost(f"Ray reports: {' '.join(lines).rstrip('.')}") from None

    def end(self, grace: float = 0.0) -> None:
        import ray

        if grace and self.wait_until_placed(0):
            ray.wait([self._actor.close.remote()], timeout=grace)
        ray.kill(self._actor)
