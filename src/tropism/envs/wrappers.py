"""Inspection of an environment's wrappers, and checks for those that would give wrong results."""

import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from tropism.envs import foreign
from tropism.spaces.validation import RESET, STEP
from tropism.utils.errors import TropismError

Env = gymnasium.Env[Any, Any]

_STATISTICS_ERRORS = {
    "obs_rms": "{} keeps running statistics of the observations, which no saved or exported policy "
    "would hold. Remove it: Tropism normalises observations by itself, inside the policy.",
    "return_rms": "{} rescales the rewards by running statistics, so returns, evaluations and the "
    "choice of the best policy would be in a unit that drifts. Remove it: Tropism scales rewards "
    "by itself, and reports them in your unit.",
}
"""Error messages, by the attribute in which Gymnasium's and similar wrappers keep statistics."""
_GYMNASIUM_WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


def layers(env: Any) -> Iterator[Any]:
    """Yield an environment's wrappers from the outside in, and then the environment itself."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env
    if hasattr(type(env), "inner_layers"):  # It adapts an environment of PettingZoo.
        yield from env.inner_layers
    elif "gym_env" in getattr(env, "__dict__", ()):  # It is Shimmy's adapter for Gym.
        yield from foreign.nested(env.gym_env, "env")


def simulator(env: Any) -> Any:
    """Return the environment inside all its wrappers."""
    *_, innermost = layers(env)
    return getattr(innermost, "unwrapped", innermost)


def is_standard(env: Env) -> bool:
    """Return whether every layer runs only Gymnasium's or Tropism's code, and needs no trial."""
    modules = (type(layer).__module__ for layer in layers(env))
    own = ("gymnasium.", "tropism.envs.")
    return all(x.startswith(own) and not x.startswith("tropism.envs.fmu.") for x in modules)


def require_no_running_statistics(env: Env | VectorEnv[Any, Any, Any]) -> None:
    """Refuse a wrapper such as NormalizeObservation, unless its statistics are frozen."""
    for layer in layers(env):
        for name, value in vars(layer).items():
            running = name in _STATISTICS_ERRORS or type(value).__name__ == "RunningMeanStd"
            if running and value is not None and getattr(layer, "update_running_mean", True):
                kind = "return_rms" if re.search("ret|rew", name) else "obs_rms"
                raise TropismError(_STATISTICS_ERRORS[kind].format(type(layer).__name__))
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        for single in inner.envs:
            require_no_running_statistics(single)
    elif isinstance(inner, AsyncVectorEnv):
        for name, wrapper in _GYMNASIUM_WRAPPERS.items():
            if any(inner.call("has_wrapper_attr", name)):
                raise TropismError(_STATISTICS_ERRORS[name].format(wrapper))


def explain_old_interface(error: Exception) -> None:
    """Raise a clearer `TropismError` if Gym's old interface caused the error."""
    text = str(error)
    if refused := re.search(r"(\w+)\.reset\(\) got an unexpected keyword.* '(seed|options)'", text):
        raise TropismError(
            f"{refused[1]} must define reset(self, *, seed=None, options=None). A wrapper must "
            "pass both on."
        ) from error
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(caller := frame.f_locals.get("self"), gymnasium.Wrapper | VectorEnv):
        for method, fields in (("step", STEP), ("reset", RESET)):
            if f"values to unpack (expected {len(fields)}" in text:
                raise TropismError(
                    f"The {method} of {type(caller.unwrapped).__name__}, and of each wrapper "
                    f"around it, must return ({', '.join(fields)}): {text}."
                ) from error


def call_env(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call an environment's method, explaining errors that Gym's old interface causes."""
    try:
        return method(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        explain_old_interface(error)
        raise
