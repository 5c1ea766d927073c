"""Creation of the environments that a driver runs, from whatever a user passes as `env`."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id
from gymnasium.vector import VectorEnv

from tropism.envs import metadata, old_gym, shared_state
from tropism.envs.compiled import classic
from tropism.envs.compiled.base import AsGymnasium, CompiledEnv
from tropism.envs.compiled.brax import BraxEnv, is_brax
from tropism.envs.compiled.catch import Catch
from tropism.envs.compiled.gymnax import from_gymnax, is_gymnax
from tropism.envs.compiled.jumanji import JumanjiEnv, is_jumanji
from tropism.envs.fmu import factory as fmu
from tropism.envs.foreign import is_instance
from tropism.envs.host import Env, EnvList, HostEnvs
from tropism.envs.multi_agent.joint import JointEnv
from tropism.envs.multi_agent.pettingzoo import is_pettingzoo
from tropism.envs.vector.envpool import is_envpool
from tropism.envs.vector.opening import open_vector
from tropism.envs.wrappers import simulator
from tropism.spaces.teams import NOT_PETTINGZOO
from tropism.utils.credentials import redact, redacting_errors
from tropism.utils.errors import TropismError, suggest, warn
from tropism.utils.limits import HOST_ENVS, require_at_most
from tropism.utils.optional import require_extra

BUILT_IN: dict[str, Callable[..., Any]] = {
    "tropism/CartPole-v1": classic.CartPole,
    "tropism/Pendulum-v1": classic.Pendulum,
    "tropism/Acrobot-v1": classic.Acrobot,
    "tropism/MountainCar-v0": classic.MountainCar,
    "tropism/Catch-v0": Catch,
}

REGISTERED_ELSEWHERE: dict[str, Callable[[], EnvSpec]] = {}
"""Loaders, by id, of the registrations in the process that sent an environment to this one."""

_BY_AGENT = ("possible_agents", "agents", "observation_spaces", "action_spaces")


class CompiledEnvs:
    """`size` copies of a compiled environment."""

    def __init__(self, env: CompiledEnv, size: int) -> None:
        self.env, self.size = env, size
        self.observation_space = env.observation_space
        self.action_space = env.action_space


def as_host_envs(envs: HostEnvs | CompiledEnvs) -> HostEnvs:
    """Return host environments unchanged, or one copy of a compiled one that Python can step."""
    return EnvList([AsGymnasium(envs.env)]) if isinstance(envs, CompiledEnvs) else envs


def adapted(env: Any) -> Any:
    """Convert an environment of PettingZoo, Gym or Tensorforce to Gymnasium's interface."""
    if old_gym.is_old_gym(env) and not isinstance(env, gymnasium.Env):
        return old_gym.through_shimmy(env)
    if is_envpool(env) and not isinstance(env, VectorEnv):
        raise TropismError(
            f"{type(env).__name__} is no vector environment of Gymnasium. Make the pool with "
            "envpool.make_gymnasium, from EnvPool 1 or later."
        )
    if is_pettingzoo(env):
        return JointEnv(env)
    if hasattr(env, "to_gymnasium"):
        return env.to_gymnasium()
    by_agent = any(hasattr(type(env), x) or x in getattr(env, "__dict__", ()) for x in _BY_AGENT)
    if by_agent and not isinstance(getattr(env, "action_space", None), gymnasium.Space):
        raise TropismError(f"{type(env).__name__} is no PettingZoo environment. {NOT_PETTINGZOO}")
    return env


def is_factory(source: Any) -> bool:
    """Return whether calling the source makes an environment. That of an FMU copies itself."""
    copies = is_instance(source, "tropism.envs.fmu.env", "FmuEnv")
    return copies or isinstance(source, type) or (callable(source) and not hasattr(source, "step"))


def is_host_env(env: Any) -> bool:
    return isinstance(env, gymnasium.Env) and _accepts(env.step, "action")


def allows_one_per_process(source: Any) -> bool:
    """Return whether an FMU, an environment or its class declares that, without making it."""
    source = resolve_env(source) if fmu.names_an_fmu(source) else source
    return bool(metadata.declared(source, metadata.ONE_PER_PROCESS))


def takes_arguments(source: Any) -> bool:
    """Return whether the source is an id, or a factory that has parameters."""
    has_parameters = is_factory(source) and bool(inspect.signature(source).parameters)
    return isinstance(source, str) or has_parameters


@contextlib.contextmanager
def open_envs(
    source: Any, count: int | None, default: int, kwargs: Mapping[str, Any] | None
) -> Iterator[HostEnvs | CompiledEnvs]:
    """Open `count` environments, or `default` if neither `count` nor the source sets a number.

    Environments that are made here are closed on exit. Those that the user made stay open.
    """
    with redacting_errors(kwargs), contextlib.ExitStack() as stack:
        source = resolve_env(source) if isinstance(source, str) else source
        factory = source if is_factory(source) else None
        if factory is None and kwargs:
            raise TropismError("env_kwargs needs an id or a factory, not a finished environment.")

        def make() -> Any:
            return adapted(source) if factory is None else call_factory(factory, kwargs or {})

        env = make()
        if isinstance(env, VectorEnv):  # Before Env, because EnvPool's are both.
            if factory is not None:
                stack.callback(env.close)
            envs = stack.enter_context(open_vector(env))
        elif not is_host_env(env):
            yield CompiledEnvs(as_compiled(env), count or default)
            return
        elif factory is None:
            _require_gymnasium_interface(env)
            envs = EnvList([env])
        else:
            envs = stack.enter_context(_open_copies(env, make, count, default, kwargs))
        if count not in (None, envs.size):
            raise TropismError(
                f"envs={count} was asked for, but the environment given holds {envs.size}. Leave "
                "envs out, or pass an id or a function that makes a new environment on each call."
            )
        yield envs


@contextlib.contextmanager
def _open_copies(
    first: Env, make: Callable[[], Env], count: int | None, default: int, kwargs: Any
) -> Iterator[EnvList]:
    """Make copies of an environment. If `count` is None, too few copies only cause a warning."""
    alone = count is None and metadata.declared(first, metadata.ONE_PER_PROCESS)
    copies, wanted, reason = [first], 1 if alone else count or default, None
    with contextlib.ExitStack() as stack:
        stack.callback(first.close)
        _require_gymnasium_interface(first)
        require_at_most("Environments on the host", wanted, HOST_ENVS, "Lower envs.")
        while len(copies) < wanted and reason is None:
            try:
                copies.append(make())
            except Exception as error:
                reason = f"Copy {len(copies) + 1} of the environment could not be made ({error!r})"
                continue
            stack.callback(copies[-1].close)
            if simulator(copies[-1]) is simulator(first):
                stack.pop_all()  # The factory returns an environment that the user owns.
                yield EnvList([first])
                return
        duplicate = "The function returns the same environment more than once"
        conflict = shared_state.conflict_among(copies, duplicate)
        if reason := conflict or reason:
            usable = 1 if conflict else len(copies)
            remedy = "For more, give each a process of its own, with envs=N and workers=N."
            if count is not None:
                raise TropismError(f"{reason}. Pass envs={usable}. {remedy}")
            warn(redact(f"{reason}. Tropism continues with envs={usable}. {remedy}", kwargs))
        if conflict:  # Closing one copy may close what they all use, so a new one is made.
            with contextlib.suppress(Exception):
                stack.close()
            copies = [make()]
            stack.callback(copies[0].close)
        envs = EnvList(copies)
        envs.repeatable = reason is None and not metadata.declared(first, metadata.ONE_PER_PROCESS)
        yield envs


def as_compiled(env: Any) -> CompiledEnv:
    if isinstance(env, tuple) and len(env) == 2 and is_gymnax(env[0]):
        return from_gymnax(*env)
    if is_gymnax(env):
        return from_gymnax(env)
    if is_brax(env):
        return BraxEnv(env)
    if is_jumanji(env):
        return JumanjiEnv(env)
    if isinstance(env, CompiledEnv) and _accepts(env.step, "state", "action", "key"):
        return env
    if isinstance(env, CompiledEnv) and _accepts(env.step, "action"):
        raise TropismError(
            f"{type(env).__name__} must be a subclass of gymnasium.Env. If its step returns four "
            "values, as in Gym, make it a subclass of gym.Env, and run: pip install gym shimmy"
        )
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


def resolve_env(source: str) -> Any:
    """Return the factory or the environment that a string names."""
    if fmu.names_an_fmu(source):
        return fmu.from_files(source)
    if source.startswith("tropism/"):
        if source not in BUILT_IN:
            raise TropismError(f"{source!r} is not built in. {suggest(source, BUILT_IN)}")
        return BUILT_IN[source]
    module, _, name = source.rpartition(":")
    if module == "pettingzoo":
        require_extra("pettingzoo", "An id of PettingZoo", "pettingzoo")
    if module:
        namespace = import_module(module, source)
        if hasattr(namespace, name):
            return getattr(namespace, name)
        if name in (registered := _pettingzoo_factories()):
            return registered[name]
    if name not in gymnasium.registry and (of_gym := old_gym.registered_factory(name)):
        return of_gym
    if module and not any(known.startswith(name) for known in gymnasium.registry):
        public = [known for known in vars(namespace) if known[0].isupper()]
        raise TropismError(
            f"{getattr(namespace, '__file__', module)} neither defines nor registers {name!r}. "
            + suggest(
                name,
                [*registered] if "/" in name and registered else public or gymnasium.registry,
            )
        )
    # Gymnasium's checker is off because it rejects values that Tropism's own checks can read.
    return functools.partial(gymnasium.make, name, disable_env_checker=True)


def _pettingzoo_factories() -> dict[str, Callable[..., Any]]:
    """Return a factory for each id in PettingZoo's registry, in its parallel form if it has one."""
    zoo: Any = sys.modules.get("pettingzoo")
    ids = ((x, name) for x in ("aec", "parallel") for name in getattr(zoo, f"{x}_registry", ()))
    return {name: functools.partial(zoo.make, kind, name) for kind, name in ids}


def import_module(module: str, source: str) -> Any:
    """Import the module that the string `source` names, by its dotted name or its file path."""
    try:
        return importlib.import_module(re.sub(r"[/\\]", ".", module.removesuffix(".py")).strip("."))
    except (ModuleNotFoundError, ValueError) as error:
        raise TropismError(
            f"Cannot import {module!r} for {source!r}: {error}. "
            "Install it, or work in the folder that holds it."
        ) from error


def _register_missing(message: str) -> bool:
    """Add the sender's registrations that Gymnasium's error names, and return whether any exist.

    The others are left out, because they may need modules that are not installed here, and because
    a module that registers its own ids warns if they are already taken.
    """
    missing = [
        name
        for name in REGISTERED_ELSEWHERE.keys() - gymnasium.registry.keys()
        if any(part and part in message for part in parse_env_id(name)[:2])
    ]
    gymnasium.registry.update({name: REGISTERED_ELSEWHERE[name]() for name in missing})
    return bool(missing)


def call_factory(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return adapted(factory(**kwargs))
    except gymnasium.error.UnregisteredEnv as error:
        if _register_missing(str(error)):
            return call_factory(factory, kwargs)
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
            "Give them as env_kwargs, or on the command line as --env-arg KEY=VALUE. In randomize "
            "or a sweep, check their names, and note that a range draws floats."
        ) from error
