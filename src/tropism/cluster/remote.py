"""Calling a function in another process, in the same way on every engine.

Importing this module does not import JAX, so that a process can first say how JAX is to start.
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

_UNSENDABLE = (
    "The environment or the settings cannot be sent to another process: {}. Pass an id, or a "
    "function that makes the environment and holds nothing that is open, such as a file, a socket "
    "or a lock."
)
_UNLOADABLE = (
    "Another process cannot load the environment or the settings: {}. Make their module importable "
    "there. On a cluster, install it on every node, with the same Tropism as here."
)

SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Several processes may use one GPU, so by default none claims its memory in advance."""
PLACEMENT_SECONDS = 300.0
"""How long a cluster that runs none of Tropism's processes may take to start one."""


class ProcessLost(Exception):
    """The process has ended, or does not answer. The argument says what is known."""


class RemoteError(RuntimeError):
    """The function raised something other than a `TropismError`. This holds its traceback."""


def last_line(traceback: str) -> str:
    return traceback.strip().splitlines()[-1].rstrip(".")


def pack(value: Any) -> bytes:
    from tropism.cluster import pickling

    try:
        return pickling.dumps(value)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise TropismError(_UNSENDABLE.format(error)) from error


def unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise TropismError(_UNLOADABLE.format(f"{type(error).__name__}: {error}")) from error


class WorkerContext(contextlib.ExitStack):
    """What a process keeps between calls, and closes at its end. Each function gets it first."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[str, Any] = {}


class Reply(NamedTuple):
    value: Any
    error: Exception | None
    warned: list[tuple[str, type[Warning]]]

    def result(self) -> Any:
        """As if the function had run here."""
        for message, category in self.warned:
            warnings.warn(message, category, stacklevel=1)
        if self.error is not None:
            raise self.error
        return self.value


def request(function: Callable[..., Any], *arguments: Any) -> bytes:
    return pack((function, arguments))


def sendable(error: Exception) -> Exception:
    if isinstance(error, TropismError):
        return error
    lines = traceback.format_exception(error)
    return RemoteError(f"This happened in another process:\n\n{''.join(lines)}")


def answer(home: WorkerContext, asked: bytes) -> bytes:
    """The other process's side of a call. Only Tropism's own warnings are passed back."""
    value, warned, show = None, list[tuple[str, type[Warning]]](), warnings.showwarning
    error: Exception | None = None

    def note(message: Any, category: type[Warning], *rest: Any) -> None:
        if category is TropismWarning:
            warned.append((str(message), category))
        else:
            show(message, category, *rest)

    warnings.showwarning = note  # type: ignore[assignment]
    try:
        function, arguments = unpack(asked)
        value = function(home, *arguments)
    except Exception as caught:
        error = sendable(caught)
    finally:
        warnings.showwarning = show
    return pickle.dumps(Reply(value, error, warned))


def prepare_process(variables: Mapping[str, str], path: list[str]) -> None:
    """Set up a process that a cluster has started.

    `path` has the caller's folders, which exist here too if this machine shares its files.
    """
    os.environ.update({**SHARED_GPU, **os.environ, **variables})
    sys.path += [folder for folder in path if folder not in sys.path]


class Remote(abc.ABC):
    """One other process. One thread at a time may call it, and any thread may end it."""

    def call(self, asked: bytes) -> Reply:
        """Wait for the answer to a `request`, or raise `ProcessLost`."""
        return pickle.loads(self._exchange(asked))

    def wait_until_placed(self, seconds: float) -> bool:
        """Wait at most this long, and return whether the engine has found room for the process."""
        return True

    @abc.abstractmethod
    def _exchange(self, asked: bytes) -> bytes: ...

    @abc.abstractmethod
    def end(self, grace: float = 0.0) -> None:
        """It has so many seconds to close its `WorkerContext`. A call in progress raises `ProcessLost`."""


class Engine(abc.ABC):
    shares_files = False
    """Whether its processes are sure to see this one's files."""

    @property
    @abc.abstractmethod
    def cores(self) -> int:
        """How many processes it can keep busy. If it can place none, it raises a `TropismError`."""

    def pool_size(self, wanted: int | None, gpus: int) -> int:
        """Return how many jobs to run at a time, if each claims a core and this many GPUs."""
        return wanted or self.cores

    @abc.abstractmethod
    def start(self, variables: Mapping[str, str], *, cores: float, gpus: int = 0) -> Remote:
        """A process with these environment variables, which claims this much of the engine."""
