"""From whatever a user passes as `env` to environments that a driver can run."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.core.errors import TropismError, suggest
from tropism.envs import classic
from tropism.envs.catch import Catch
from tropism.envs.compiled import CompiledEnv
from tropism.envs.gymnax import from_gymnax, is_gymnax
from tropism.envs.host import CopyingSteps, EnvList, HostEnvs, adapt

BUILT_IN: dict[str, Callable[..., Any]] = {
    "tropism/CartPole-v1": classic.CartPole,
    "tropism/Pendulum-v1": classic.Pendulum,
    "tropism/Acrobot-v1": classic.Acrobot,
    "tropism/MountainCar-v0": classic.MountainCar,
    "tropism/Catch-v0": Catch,
}


class Compiled:
    """`size` copies of a compiled environment."""

    def __init__(self, env: CompiledEnv, size: int) -> None:
        self.env = env
        self.size = size
        self.observation_space = env.observation_space
        self.action_space = env.action_space


@contextlib.contextmanager
def open_envs(
    source: Any, count: int | None, default: int, kwargs: Mapping[str, Any] | None
) -> Iterator[HostEnvs | Compiled]:
    """`count` environments, or `default` if that is None and the source leaves it open.

    Those made here are closed on exit. Those that the user made stay open.
    """
    with contextlib.ExitStack() as stack:
        factory = _factory(source)
        if factory is None and kwargs:
            raise TropismError("env_kwargs needs an id or a factory, not a finished environment.")

        def make() -> Any:
            env = source if factory is None else _call(factory, kwargs or {})
            if factory is not None and isinstance(env, gymnasium.Env | VectorEnv):
                stack.callback(env.close)
            return env

        env = make()
        if isinstance(env, VectorEnv):  # Before Env, because EnvPool's are both.
            stack.enter_context(_protected(env))
            envs = adapt(env)
        elif not isinstance(env, gymnasium.Env):
            yield Compiled(_compiled(env), count or default)
            return
        else:
            made = [env, *(make() for _ in range((count or default) - 1))]
            envs = EnvList(list({id(env.unwrapped): env for env in made}.values()))
        if count not in (None, envs.size):
            raise TropismError(
                f"envs={count} was asked for, but the environment given holds {envs.size}. Leave "
                "envs out, or pass an id or a function that makes a new environment on each call."
            )
        yield envs


def _compiled(env: Any) -> CompiledEnv:
    if isinstance(env, tuple) and len(env) == 2 and is_gymnax(env[0]):
        return from_gymnax(*env)
    if is_gymnax(env):
        return from_gymnax(env)
    if isinstance(env, CompiledEnv) and _takes_state(env):
        return env
    raise TropismError(
        f"A {type(env).__name__} is not an environment. Pass a Gymnasium id, an instance of "
        "gymnasium.Env or VectorEnv, a function that makes one, or a compiled environment, which "
        "has observation_space, action_space, reset(key) and step(state, action, key)."
    )


def _takes_state(env: CompiledEnv) -> bool:
    try:
        inspect.signature(env.step).bind("state", "action", "key")
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def _protected(env: VectorEnv[Any, Any, Any]) -> Iterator[None]:
    """While in use, a wrapped same-step vector's environments copy their final observations."""
    inner: Any = env.unwrapped
    wrapped = isinstance(inner, SyncVectorEnv) and type(env) is not SyncVectorEnv
    with contextlib.ExitStack() as stack:
        if wrapped and inner.autoreset_mode is AutoresetMode.SAME_STEP:
            stack.callback(setattr, inner, "envs", inner.envs)
            inner.envs = [CopyingSteps(single) for single in inner.envs]
        yield


def _factory(source: Any) -> Callable[..., Any] | None:
    """What makes the environments, unless the source is one already."""
    if not isinstance(source, str):
        is_factory = isinstance(source, type) or (callable(source) and not hasattr(source, "step"))
        return source if is_factory else None
    if source.startswith("tropism/"):
        if source not in BUILT_IN:
            raise TropismError(f"{source!r} is not built in. {suggest(source, BUILT_IN)}")
        return BUILT_IN[source]
    module, _, name = source.rpartition(":")
    if module:
        imported = _import(module, source)
        if name not in gymnasium.registry and hasattr(imported, name):
            return getattr(imported, name)
    # Gymnasium's checker is off because it rejects values that Tropism's own checks can read.
    return functools.partial(gymnasium.make, name, disable_env_checker=True)


def _import(module: str, source: str) -> Any:
    try:
        return importlib.import_module(module.removesuffix(".py"))
    except ModuleNotFoundError as error:
        raise TropismError(
            f"Cannot import {module!r} for the environment {source!r}: {error}. "
            "Install it, or work in the folder that holds it."
        ) from error


def _call(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return factory(**kwargs)
    except gymnasium.error.UnregisteredEnv as error:
        raise TropismError(
            f"{error} For an environment that a module of yours registers, write 'module:Id-v0'."
        ) from None
    except gymnasium.error.Error as error:
        raise TropismError(f"Gymnasium cannot make the environment: {error}") from error
    except TypeError as error:
        if not any(f"unexpected keyword argument {name!r}" in str(error) for name in kwargs):
            raise
        raise TropismError(f"The environment refused its arguments: {error}") from error
