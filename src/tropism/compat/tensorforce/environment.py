"""Tensorforce's `Environment`, and the subclasses that `Environment.create` returns."""

import functools
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from tropism.compat.tensorforce.arguments import read_spec, unsupported_error
from tropism.compat.tensorforce.envs.cartpole import CartPoleMixin
from tropism.compat.tensorforce.envs.gym_bridge import AsGymnasium, GymnasiumMixin
from tropism.compat.tensorforce.envs.remote import RemoteMixin
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count

SOCKETS = "Run the environments on Ray: tropism.train(..., workers=N, cluster='ray')"
ADAPTERS = "Pass a Gymnasium environment, or 'gym' and its id"


class Environment:
    """An environment. A subclass defines `states`, `actions`, `reset` and `execute`."""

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
        """Create from a class, an instance, a dict, a JSON file, `"gym"` or `"custom_cartpole"`."""
        kind, arguments = read_spec(environment, "environment", kwargs)
        remote, _ = arguments.pop("remote", remote), arguments.pop("blocking", blocking)
        refuse_sockets(remote, host, port)
        limit = arguments.pop("max_episode_timesteps", None)
        limit = max_episode_timesteps or limit
        if remote is not None:
            return RemoteEnvironment(kind, limit, reward_shaping, **arguments)
        shaping = arguments.pop("reward_shaping", None)
        if isinstance(shaping := reward_shaping or shaping, str):
            instead = "Pass a function of states, actions, terminal, reward and next_states"
            raise unsupported_error("reward_shaping as text", instead)
        if isinstance(kind, _Wrapper):
            old = kind._wrapper_limit
            if limit and old not in (None, limit):
                raise TropismError(f"max_episode_timesteps is given twice: {old} and {limit}.")
            if limit in (None, old) and not (shaping or arguments):
                return kind
        return _Wrapper(_instantiate(kind, arguments), limit, shaping)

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
        """Return what a `Runner` reports for the ended episode, or None for its summed rewards."""
        return None

    def reset(self, num_parallel: int | None = None) -> Any:
        """Return the first states. With `num_parallel`, return the indices and the states."""
        raise NotImplementedError

    def execute(self, actions: Any) -> Any:
        """Take a step, and return the next states, the terminal (2 if truncated) and the reward.

        In parallel, the indices come first. Indices and states omit the instances that ended.
        """
        raise NotImplementedError

    def close(self) -> None:
        pass

    def to_gymnasium(self) -> gymnasium.Env[Any, Any]:
        """Return this environment with Gymnasium's interface, and its masks in `info`."""
        return self._as_gymnasium

    @functools.cached_property
    def _as_gymnasium(self) -> gymnasium.Env[Any, Any]:
        return AsGymnasium(Environment.create(self))


class CartPole(CartPoleMixin, Environment):
    """Tensorforce's `"custom_cartpole"`."""


class FromGymnasium(GymnasiumMixin, Environment):
    """A Gymnasium environment with Tensorforce's interface."""


class RemoteEnvironment(RemoteMixin, Environment):
    """An environment in another process. It takes the arguments of `Environment.create`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(functools.partial(Environment.create, *args, **kwargs))


def refuse_sockets(remote: str | None, host: Any, port: Any) -> None:
    if remote not in (None, "multiprocessing") or host is not None or port is not None:
        raise unsupported_error("environments behind sockets", SOCKETS)


def _instantiate(kind: Any, kwargs: Mapping[str, Any]) -> Environment:
    if isinstance(kind, Environment):
        if kwargs:
            raise TropismError(f"The environment already exists, and cannot take {list(kwargs)}.")
        return kind
    if kind in ("gym", "openai_gym", "default", None) and "level" in kwargs:
        kind = FromGymnasium
    elif isinstance(kind, str) and "." not in kind and "level" in kwargs:
        raise unsupported_error(f"the adapter {kind!r}", ADAPTERS)
    elif kind == "custom_cartpole":
        kind = CartPole
    elif isinstance(kind, str) and ("." in kind or _is_module(kind)):
        kind = _import_environment(kind)
    if isinstance(kind, type) and issubclass(kind, Environment):
        return kind(**kwargs)
    is_gym_class = isinstance(kind, type) and issubclass(kind, gymnasium.Env)
    if is_gym_class or isinstance(kind, str | gymnasium.Env):
        return FromGymnasium(kind, **kwargs)
    raise TropismError(f"{kind!r} is not an environment. Pass a subclass of Environment.")


def _is_module(name: str) -> bool:
    """Return whether a module has this name, and no Gymnasium environment does."""
    registered = any(spec.name == name for spec in gymnasium.registry.values())
    return name.isidentifier() and not registered and importlib.util.find_spec(name) is not None


def _import_environment(name: str) -> Any:
    """Import a dotted name. For a module, return the one environment class that it defines."""
    try:
        target = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise TropismError(f"Cannot import the environment {name!r}: {error}.") from None
    if not inspect.ismodule(target):
        return target
    classes = {
        x
        for _, x in inspect.getmembers(target, inspect.isclass)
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


class _Wrapper(Environment):
    """A wrapper that adds the time limit and reward shaping, and forwards other attributes."""

    # These hide the wrapped environment's attributes of the same names.
    _OWN = ("_inner", "_shaping", "_wrapper_limit", "_wrapper_steps", "_batched", "_states")

    def __init__(self, inner: Environment, limit: int | None, shaping: Any) -> None:
        self._inner, self._shaping = inner, shaping
        limit = limit or inner.max_episode_timesteps()
        self._wrapper_limit = None if limit is None else read_count("max_episode_timesteps", limit)
        self._wrapper_steps: int | None = None
        if inner.max_episode_timesteps() is None:  # The environment's own code may read the limit.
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
        return self._wrapper_limit

    def is_vectorizable(self) -> bool:
        return self._inner.is_vectorizable()

    def num_actors(self) -> int:
        return self._inner.num_actors()

    def episode_return(self, parallel: int | None = None) -> float | None:
        return self._inner.episode_return(**{} if parallel is None else {"parallel": parallel})

    def close(self) -> None:
        self._inner.close()

    def reset(self, num_parallel: int | None = None) -> Any:
        self._wrapper_steps, self._batched = 0, num_parallel is not None or self.num_actors() > 1
        if self._batched and self._shaping:
            raise unsupported_error("reward_shaping in parallel", "Shape the reward in execute")
        self._states = self._inner.reset(**{"num_parallel": num_parallel} if num_parallel else {})
        return self._states

    def execute(self, actions: Any) -> Any:
        if self._wrapper_steps is None or self._wrapper_steps == self._wrapper_limit:
            raise TropismError("execute was called outside an episode. Call reset first.")
        self._wrapper_steps += 1
        result, at_limit = self._inner.execute(actions), self._wrapper_steps == self._wrapper_limit
        if not (isinstance(result, tuple | list) and len(result) == 3 + self._batched):
            names = "the states, the terminal and the reward"
            if self._batched:
                names = f"the indices, {names}"
            raise TropismError(f"execute must return {names}, got {result!r}.")
        *parallel, states, terminal, reward = result
        if self._batched:
            terminal = np.asarray(terminal, int)
            if at_limit:
                return parallel[0][:0], None, np.where(terminal, terminal, 2), reward
            return parallel[0], states, terminal, reward
        if self._shaping is not None:
            shaped = self._shaping(self._states, actions, terminal, reward, states)
            reward, terminal = shaped if isinstance(shaped, tuple) else (shaped, terminal)
        self._states = states
        return states, int(terminal) or 2 * at_limit, reward
