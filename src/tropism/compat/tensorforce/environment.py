"""Tensorforce's `Environment`."""

import functools
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from tropism.compat.tensorforce.arguments import refusal, specified
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count

SOCKETS = "Run the environments on Ray: tropism.train(..., workers=N, cluster='ray')"
ADAPTERS = "Pass a Gymnasium environment, or 'gym' and its id"


class Environment:
    """A subclass defines `states`, `actions`, `reset` and `execute`."""

    @staticmethod
    def create(
        environment: Any = None,
        max_episode_timesteps: int | None = None,
        reward_shaping: Callable[..., Any] | None = None,
        remote: str | None = None,
        blocking: bool = False,
        host: Any = None,
        port: Any = None,
        **kwargs: Any,
    ) -> "Environment":
        """From a class, an instance, a dict, a JSON file, `"gym"` or `"custom_cartpole"`."""
        kind, given = specified(environment, "environment", kwargs)
        remote, _ = given.pop("remote", remote), given.pop("blocking", blocking)
        if remote not in (None, "multiprocessing") or host is not None or port is not None:
            raise refusal("environments behind sockets", SOCKETS)
        if remote is not None:
            from tropism.compat.tensorforce.envs.remote import InAProcess

            longest = given.pop("max_episode_timesteps", None)
            return InAProcess(kind, max_episode_timesteps or longest, reward_shaping, **given)
        longest = given.pop("max_episode_timesteps", None)
        longest, shaping = max_episode_timesteps or longest, given.pop("reward_shaping", None)
        if isinstance(shaping := reward_shaping or shaping, str):
            instead = "Pass a function of states, actions, terminal, reward and next_states"
            raise refusal("reward_shaping as text", instead)
        if isinstance(kind, _Limited):
            if longest and kind._longest not in (None, longest):
                raise TropismError(
                    f"max_episode_timesteps is given twice, as {kind._longest} and as {longest}."
                )
            if longest in (None, kind._longest) and not (shaping or given):
                return kind
        return _Limited(_made(kind, given), longest, shaping)

    def states(self) -> Any:
        raise NotImplementedError

    def actions(self) -> Any:
        raise NotImplementedError

    def max_episode_timesteps(self) -> int | None:
        return None

    def is_vectorizable(self) -> bool:
        return False

    def num_actors(self) -> int:
        return 1

    def episode_return(self, parallel: int | None = None) -> float | None:
        """What a `Runner` reports for the episode that has ended, if not its summed rewards."""
        return None

    def reset(self, num_parallel: int | None = None) -> Any:
        """The first states. With `num_parallel`, the instances' indices come before them."""
        raise NotImplementedError

    def execute(self, actions: Any) -> Any:
        """The next states, the terminal (2 for a time limit) and the reward.

        In parallel, the indices come first, and they and the states leave out those that ended.
        """
        raise NotImplementedError

    def close(self) -> None:
        pass

    def to_gymnasium(self) -> gymnasium.Env[Any, Any]:
        """The same environment behind Gymnasium's interface, with its masks in `info`."""
        return self._as_gymnasium

    @functools.cached_property
    def _as_gymnasium(self) -> gymnasium.Env[Any, Any]:
        from tropism.compat.tensorforce.envs.gym_bridge import AsGymnasium

        return AsGymnasium(Environment.create(self))


def _made(kind: Any, given: Mapping[str, Any]) -> Environment:
    from tropism.compat.tensorforce.envs.cartpole import CartPole
    from tropism.compat.tensorforce.envs.gym_bridge import FromGymnasium

    if isinstance(kind, Environment):
        if given:
            raise TropismError(f"The environment is made already, and cannot take {list(given)}.")
        return kind
    if kind in ("gym", "openai_gym", "default", None) and "level" in given:
        kind = FromGymnasium
    elif isinstance(kind, str) and "." not in kind and "level" in given:
        raise refusal(f"the adapter {kind!r}", ADAPTERS)
    elif kind == "custom_cartpole":
        kind = CartPole
    elif isinstance(kind, str) and ("." in kind or _is_module(kind)):
        kind = _imported(kind)
    if isinstance(kind, type) and issubclass(kind, Environment):
        return kind(**given)
    if isinstance(kind, str | gymnasium.Env) or (
        isinstance(kind, type) and issubclass(kind, gymnasium.Env)
    ):
        return FromGymnasium(kind, **given)
    raise TropismError(f"{kind!r} is not an environment. Pass a subclass of Environment.")


def _is_module(name: str) -> bool:
    """Whether a module has this name, and no Gymnasium environment does."""
    registered = any(spec.name == name for spec in gymnasium.registry.values())
    return name.isidentifier() and not registered and importlib.util.find_spec(name) is not None


def _imported(name: str) -> Any:
    """Return what the name stands for. A module stands for the one environment that it defines."""
    try:
        found = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise TropismError(f"Cannot import the environment {name!r}: {error}.") from None
    if not inspect.ismodule(found):
        return found
    classes = {
        x
        for _, x in inspect.getmembers(found, inspect.isclass)
        if issubclass(x, Environment | gymnasium.Env) and f"{x.__module__}.".startswith(f"{name}.")
    }
    classes -= {base for x in classes for base in x.__mro__[1:]}
    if len(classes) != 1:
        names = sorted(x.__name__ for x in classes)
        raise TropismError(
            f"The module {name} defines {len(names)} environments, {names}. Name one, as in "
            f"'{name}.Class'."
        )
    return classes.pop()


class _Limited(Environment):
    """Adds the time limit and the reward's shaping. Other attributes are the environment's."""

    _OWN = ("_inner", "_shaping", "_longest", "_age", "_several", "_states")

    def __init__(self, inner: Environment, longest: int | None, shaping: Any) -> None:
        self._inner, self._shaping = inner, shaping
        longest = longest or inner.max_episode_timesteps()
        self._longest = None if longest is None else read_count("max_episode_timesteps", longest)
        self._age: int | None = None
        if inner.max_episode_timesteps() is None:  # Programs ask for the limit from within.
            vars(inner)["max_episode_timesteps"] = self.max_episode_timesteps

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":  # While it is being unpickled.
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            vars(self)[name] = value
        else:
            setattr(self._inner, name, value)

    def states(self) -> Any:
        return self._inner.states()

    def actions(self) -> Any:
        return self._inner.actions()

    def max_episode_timesteps(self) -> int | None:
        return self._longest

    def is_vectorizable(self) -> bool:
        return self._inner.is_vectorizable()

    def num_actors(self) -> int:
        return self._inner.num_actors()

    def episode_return(self, parallel: int | None = None) -> float | None:
        return self._inner.episode_return(**{} if parallel is None else {"parallel": parallel})

    def close(self) -> None:
        self._inner.close()

    def reset(self, num_parallel: int | None = None) -> Any:
        self._age, self._several = 0, num_parallel is not None or self.num_actors() > 1
        if self._several and self._shaping:
            raise refusal("reward_shaping in parallel", "Shape the reward in execute")
        self._states = self._inner.reset(**{"num_parallel": num_parallel} if num_parallel else {})
        return self._states

    def execute(self, actions: Any) -> Any:
        if self._age is None or self._age == self._longest:
            raise TropismError("execute was called outside an episode. Call reset first.")
        self._age += 1
        result, late = self._inner.execute(actions), self._age == self._longest
        if not (isinstance(result, tuple | list) and len(result) == 3 + self._several):
            names = "the indices, " * self._several + "the states, the terminal and the reward"
            raise TropismError(f"execute must return {names}, got {result!r}.")
        *parallel, states, terminal, reward = result
        if self._several:
            terminal = np.asarray(terminal, int)
            if late:
                return parallel[0][:0], None, np.where(terminal, terminal, 2), reward
            return parallel[0], states, terminal, reward
        if self._shaping is not None:
            shaped = self._shaping(self._states, actions, terminal, reward, states)
            reward, terminal = shaped if isinstance(shaped, tuple) else (shaped, terminal)
        self._states = states
        return states, int(terminal) or 2 * late, reward
