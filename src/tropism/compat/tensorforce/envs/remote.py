"""Tensorforce's `remote="multiprocessing"`: an environment in a process of its own."""

import functools
from collections.abc import Callable
from typing import Any

from tropism.cluster.local import LocalEngine
from tropism.cluster.remote import ProcessLost, WorkerContext, request
from tropism.utils.errors import TropismError

_GRACE_SECONDS = 5.0


def _create(context: WorkerContext, factory: Callable[[], Any]) -> None:
    context.objects["environment"] = environment = factory()
    context.callback(environment.close)


def _call_method(context: WorkerContext, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return getattr(context.objects["environment"], name)(*args, **kwargs)


def _get_attribute(context: WorkerContext, name: str) -> tuple[bool, Any]:
    """Return whether the attribute is a method, and else its value (AttributeError if missing)."""
    value = getattr(context.objects["environment"], name, AttributeError)
    return (True, None) if callable(value) and value is not AttributeError else (False, value)


class RemoteMixin:
    """A proxy for the environment that `factory` creates in another process."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        message = request(_create, factory)
        vars(self)["_remote"] = LocalEngine().start({}, cores=1)
        try:
            self._send(message)
        except BaseException:
            self.close()
            raise

    def _send(self, message: bytes) -> Any:
        try:
            return self._remote.call(message).result()
        except ProcessLost as lost:
            raise TropismError(
                f"An environment was lost: {lost}. tropism.train(..., workers=N) replaces those."
            ) from None

    def _forward(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._send(request(_call_method, name, args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name[0] == "_":
            raise AttributeError(name)
        is_method, value = self._send(request(_get_attribute, name))
        if value is AttributeError:
            raise AttributeError(name)
        return functools.partial(self._forward, name) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._forward("__setattr__", name, value)

    def episode_return(self, parallel: int | None = None) -> float | None:
        return self._forward("episode_return", parallel)

    states = functools.partialmethod(_forward, "states")
    actions = functools.partialmethod(_forward, "actions")

    def max_episode_timesteps(self) -> int | None:
        return self._forward("max_episode_timesteps")

    def reset(self, num_parallel: int | None = None) -> Any:
        return self._forward("reset", num_parallel)

    def execute(self, actions: Any) -> Any:
        return self._forward("execute", actions)

    def close(self) -> None:
        self._remote.end(_GRACE_SECONDS)
