"""The interface for calling a function in another process, which is the same on every engine.

This module does not import JAX, so that a new process can configure JAX first.
"""

import abc
import contextlib
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tropism.utils.errors import TropismError, TropismWarning

SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Several processes may use one GPU, so by default none preallocates device memory."""
PLACEMENT_SECONDS = 300.0
"""How long a cluster that runs none of Tropism's processes may take to start one."""


class ProcessLost(Exception):
    """The process has ended or does not respond. The message gives the known cause."""


class RemoteError(RuntimeError):
    """A remote exception other than a `TropismError`. The message holds its traceback."""


def last_line(traceback: str) -> str:
    return traceback.strip().splitlines()[-1].rstrip(".")


def pack(value: Any) -> bytes:
    from tropism.cluster import pickling

    try:
        return pickling.dumps(value)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise TropismError(
            f"The environment or the settings cannot be sent to another process: {error}. Pass an "
            "id, or a function that makes the environment and holds nothing that is open, such as "
            "a file, a socket or a lock."
        ) from error


def unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise TropismError(
            "Another process cannot load the environment or the settings: "
            f"{type(error).__name__}: {error}. Make their module importable there. On a cluster, "
            "install it on every node, with the same Tropism as here."
        ) from error


class WorkerContext(contextlib.ExitStack):
    """A remote function's first argument: objects kept between calls, and closed on exit."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: dict[str, Any] = {}


class Reply(NamedTuple):
    """The outcome of a remote call: its value or its exception, and the warnings it issued."""

    value: Any
    error: Exception | None
    warned: list[tuple[str, type[Warning]]]

    def result(self) -> Any:
        """Issue the call's warnings, and then return its value or raise its exception."""
        for message, category in self.warned:
            warnings.warn(message, category, stacklevel=1)
        if self.error is not None:
            raise self.error
        return self.value


def request(function: Callable[..., Any], *arguments: Any) -> bytes:
    return pack((function, arguments))


def to_picklable(error: Exception) -> Exception:
    """Return a `TropismError` unchanged, and any other exception as a picklable `RemoteError`."""
    if isinstance(error, TropismError):
        return error
    lines = traceback.format_exception(error)
    return RemoteError(f"This happened in another process:\n\n{''.join(lines)}")


def answer(context: WorkerContext, payload: bytes) -> bytes:
    """Run a request, and return the pickled `Reply`. Only Tropism's warnings are sent back."""
    value, recorded, show = None, list[tuple[str, type[Warning]]](), warnings.showwarning
    error: Exception | None = None

    def record_warning(message: Any, category: type[Warning], *rest: Any) -> None:
        if category is TropismWarning:
            recorded.append((str(message), category))
        else:
            show(message, category, *rest)

    warnings.showwarning = record_warning  # type: ignore[assignment]
    try:
        function, arguments = unpack(payload)
        value = function(context, *arguments)
    except Exception as caught:
        error = to_picklable(caught)
    finally:
        warnings.showwarning = show
    return pickle.dumps(Reply(value, error, recorded))


def prepare_process(variables: Mapping[str, str], path: list[str]) -> None:
    """Set the environment variables and the import path of a process that a cluster has started.

    `path` is the caller's `sys.path`, whose folders exist here if the machines share their files.
    """
    os.environ.update({**SHARED_GPU, **os.environ, **variables})
    sys.path += [folder for folder in path if folder not in sys.path]


class Remote(abc.ABC):
    """A handle to another process. One thread at a time may call it, and any thread may end it."""

    def call(self, payload: bytes) -> Reply:
        """Send a `request` and wait for its reply, or raise `ProcessLost`."""
        return pickle.loads(self._exchange(payload))

    def wait_until_placed(self, seconds: float) -> bool:
        """Wait at most this long, and return whether the engine has found room for the process."""
        return True

    @abc.abstractmethod
    def _exchange(self, payload: bytes) -> bytes: ...

    @abc.abstractmethod
    def end(self, grace: float = 0.0) -> None:
        """End the process, with `grace` seconds to clean up. An open call raises `ProcessLost`."""


class Engine(abc.ABC):
    """A source of processes: this machine, Ray or Spark."""

    shares_files = False
    """Whether the engine's processes are sure to see the files of this process."""

    @property
    @abc.abstractmethod
    def cores(self) -> int:
        """The number of processes that can run at once. Raises `TropismError` if that is none."""

    def pool_size(self, wanted: int | None, gpus: int) -> int:
        """Return how many jobs to run at a time, if each claims a core and this many GPUs."""
        return wanted or self.cores

    @abc.abstractmethod
    def start(self, variables: Mapping[str, str], *, cores: float, gpus: int = 0) -> Remote:
        """Start a process with these environment variables, claiming these cores and GPUs."""
