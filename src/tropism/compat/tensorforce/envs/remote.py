"""Tensorforce's `remote="multiprocessing"`: an environment in a process of its own."""

import functools
from typing import Any

from tropism.cluster.local import Local
from tropism.cluster.remote import ProcessLost, WorkerContext, request
from tropism.compat.tensorforce.environment import Environment
from tropism.utils.errors import TropismError

_GRACE_SECONDS = 5.0


def _create(home: WorkerContext, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    home.kept["environment"] = environment = Environment.create(*arguments, **keywords)
    home.callback(environment.close)


def _use(
    home: WorkerContext, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    return getattr(home.kept["environment"], name)(*arguments, **keywords)


def _look(home: WorkerContext, name: str) -> tuple[bool, Any]:
    """Whether the attribute is a method, and otherwise its value."""
    found = getattr(home.kept["environment"], name, AttributeError)
    return (True, None) if callable(found) and found is not AttributeError else (False, found)


class InAProcess(Environment):
    """Other attributes and methods are those of the environment over there."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        asked = request(_create, arguments, keywords)
        vars(self)["_remote"] = Local().start({}, cores=1)
        try:
            self._call(asked)
        except BaseException:
            self.close()
            raise

    def _call(self, asked: bytes) -> Any:
        try:
            return self._remote.call(asked).result()
        except ProcessLost as lost:
            raise TropismError(
                f"An environment was lost: {lost}. tropism.train(..., workers=N) replaces those."
            ) from None

    def _ask(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(request(_use, name, arguments, keywords))

    def __getattr__(self, name: str) -> Any:
        method, value = (
            (False, AttributeError) if name[0] == "_" else self._call(request(_look, name))
        )
        if value is AttributeError:
            raise AttributeError(name)
        return functools.partial(self._ask, name) if method else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("__setattr__", name, value)

    def episode_return(self, parallel: int | None = None) -> float | None:
        return self._ask("episode_return", parallel)

    states = functools.partialmethod(_ask, "states")
    actions = functools.partialmethod(_ask, "actions")

    def max_episode_timesteps(self) -> int | None:
        return self._ask("max_episode_timesteps")

    def reset(self, num_parallel: int | None = None) -> Any:
        return self._ask("reset", num_parallel)

    def execute(self, actions: Any) -> Any:
        return self._ask("execute", actions)

    def close(self) -> None:
        self._remote.end(_GRACE_SECONDS)
