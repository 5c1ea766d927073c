"""From whatever a user passes as `env` to environments that a driver can run."""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.core.errors import TropismError, suggest
from tropism.core.limits import HOST_ENVS, require_at_most
from tropism.envs import classic
from tropism.envs.catch import Catch
from tropism.envs.compiled import AsGymnasium, CompiledEnv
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


def on_host(envs: HostEnvs | Compiled) -> HostEnvs:
    """Environments that Python steps: of a compiled kind, one."""
    return EnvList([AsGymnasium(envs.env)]) if isinstance(envs, Compiled) else envs


def is_factory(source: Any) -> bool:
    return isinstance(source, type) or (callable(source) and not hasattr(source, "step"))


def takes_arguments(source: Any) -> bool:
    """Whether it is an id, or a factory with parameters."""
    return isinstance(source, str) or (
        is_factory(source) and bool(inspect.signature(source).parameters)
    )


@contextlib.contextmanager
def open_envs(
    source: Any, count: int | None, default: int, kwargs: Mapping[str, Any] | None
) -> Iterator[HostEnvs | Compiled]:
    """`count` environments, or `default` if that is None and the source leaves it open.

    Those made here are closed on exit. Those that the user made stay open.
    """
    with contextlib.ExitStack() as stack:
        source = _resolve(source) if isinstance(source, str) else source
        factory = source if is_factory(source) else None
        if factory is None and kwargs:
            raise TropismError("env_kwargs needs an id or a factory, not a finished environment.")

        def make() -> Any:
            made = source if factory is None else _call(factory, kwargs or {})
            return made.to_gymnasium() if hasattr(made, "to_gymnasium") else made

        def own(env: Any) -> None:
            if factory is not None:
                stack.callback(env.close)

        env = make()
        if isinstance(env, VectorEnv):  # Before Env, because EnvPool's are both.
            own(env)
            stack.enter_context(_protected(env))
            envs = adapt(env)
        elif not isinstance(env, gymnasium.Env) or not _accepts(env.step, "action"):
            yield Compiled(_compiled(env), count or default)
            return
        else:
            _require_gymnasium_interface(env)
            wanted = count or default
            require_at_most("Environments on the host", wanted, HOST_ENVS, "Lower envs.")
            made = [env, *(make() for _ in range(wanted - 1))]
            if len({id(single.unwrapped) for single in made}) < len(made):
                made = [env]  # The factory only hands out an environment that the user holds.
            else:
                for single in made:
                    own(single)
            envs = EnvList(made)
            envs.repeatable = factory is not None and len(made) == wanted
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
    if isinstance(env, CompiledEnv) and _accepts(env.step, "state", "action", "key"):
        return env
    raise TropismError(
        f"A {type(env).__name__} is not an environment. Pass a Gymnasium id, an instance of "
        "gymnasium.Env or VectorEnv, a function that makes one, or a compiled environment, which "
        "has observation_space, action_space, reset(key) and step(state, action, key)."
    )


def _accepts(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _require_gymnasium_interface(env: gymnasium.Env[Any, Any]) -> None:
    name = type(env.unwrapped).__name__
    for space in ("observation_space", "action_space"):
        if not hasattr(env, space):
            raise TropismError(f"{name} has no {space}. Set it to a Gymnasium space.")
    if not _accepts(env.unwrapped.reset, seed=0):
        raise TropismError(f"{name} must define reset(self, *, seed=None, options=None).")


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


def _resolve(source: str) -> Any:
    """The factory, or the environment, that a string names."""
    if source.startswith("tropism/"):
        if source not in BUILT_IN:
            raise TropismError(f"{source!r} is not built in. {suggest(source, BUILT_IN)}")
        return BUILT_IN[source]
    module, _, name = source.rpartition(":")
    if module:
        found = imported(module, source)
        if hasattr(found, name):
            return getattr(found, name)
        if not any(known.startswith(name) for known in gymnasium.registry):
            public = [known for known in vars(found) if known[0].isupper()]
            raise TropismError(
                f"{getattr(found, '__file__', module)} neither defines nor registers {name!r}. "
                + suggest(name, public or gymnasium.registry)
            )
    # Gymnasium's checker is off because it rejects values that Tropism's own checks can read.
    return functools.partial(gymnasium.make, name, disable_env_checker=True)


def imported(module: str, source: str) -> Any:
    try:
        return importlib.import_module(re.sub(r"[/\\]", ".", module.removesuffix(".py")).strip("."))
    except (ModuleNotFoundError, ValueError) as error:
        raise TropismError(
            f"Cannot import {module!r} for {source!r}: {error}. "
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
        if _accepts(factory, **kwargs) and not any(name in str(error) for name in kwargs):
            raise
        raise TropismError(
            f"The environment refused its arguments: {error}. "
            "Give them as env_kwargs, or on the command line as --env-arg KEY=VALUE."
        ) from error
