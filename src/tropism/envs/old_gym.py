"""Environments of Gym, Gymnasium's predecessor, which run through Shimmy."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

from gymnasium.wrappers import TimeLimit

from tropism.envs import foreign
from tropism.utils.errors import TropismError


def is_old_gym(env: Any) -> bool:
    return foreign.is_instance(env, "gym", "Env")


def registered_factory(name: str) -> Callable[..., Any] | None:
    """Return a factory for an id that is in Gym's registry, if Gym has been imported."""
    if (envs := sys.modules.get("gym.envs")) is None:
        return None
    known = getattr(envs.registry, "env_specs", envs.registry)  # A dict only since version 0.24.
    return functools.partial(envs.make, name) if name in known else None


def through_shimmy(env: Any) -> Any:
    """Return Shimmy's adapter for whichever of Gym's two interfaces the environment has."""
    name = type(env.unwrapped).__name__
    if foreign.is_instance(env, "gym.vector", "VectorEnv"):
        raise TropismError(
            f"{name} is a vector environment of Gym. Pass a function that makes one environment, "
            "and give their number as envs."
        )
    if importlib.util.find_spec("shimmy") is None:
        raise TropismError(
            f"{name} is written for Gym, which Gymnasium has replaced. Tropism runs it through "
            "Shimmy, with no change to your code. Run: pip install shimmy"
        )
    shimmy = importlib.import_module("shimmy.openai_gym_compatibility")
    # Gym's checker fails with NumPy 2, and Tropism makes its own checks.
    env = foreign.rewrapped(env, "env", _is_checker)
    recent = sys.modules["gym"].__version__ >= "0.26"
    if _returns_five_values(env, recent):
        return shimmy.GymV26CompatibilityV0(env=env)
    if not recent:
        return shimmy.GymV21CompatibilityV0(env=env)
    # The time limit of Gym 0.26 expects five values, so Gymnasium's takes its place.
    limits = [x._max_episode_steps for x in foreign.nested(env, "env") if _is_time_limit(x)]
    env = shimmy.GymV21CompatibilityV0(env=_Seedable(foreign.rewrapped(env, "env", _is_time_limit)))
    return TimeLimit(env, min(limits)) if limits else env


def _is_checker(layer: Any) -> bool:
    return foreign.is_instance(layer, "gym.wrappers.env_checker", "PassiveEnvChecker")


def _is_time_limit(layer: Any) -> bool:
    return foreign.is_instance(layer, "gym.wrappers", "TimeLimit")


def _returns_five_values(env: Any, recent: bool) -> bool:
    """Tell the interface of Gym 0.26 from the earlier ones, by the parameters of `reset`."""
    parameters = inspect.signature(env.unwrapped.reset).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return recent and ("seed" in parameters or takes_any) and "return_info" not in parameters


class _Seedable:
    """Supplies the method `seed`, which Shimmy calls and which Gym 0.26 no longer defines."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def seed(self, seed: int) -> None:
        inner = self.env.unwrapped
        if hasattr(self.env, "seed"):
            self.env.seed(seed)
        else:
            inner.np_random = sys.modules["gym"].utils.seeding.np_random(seed)[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("env"), name)
