"""Finds the functions by which a goal-conditioned environment judges any goal."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from tropism.envs.host import VectorEnvs, single_envs

GoalFunction = Callable[[Any, Any, dict[str, Any]], Any]
"""A function of an achieved goal, a desired goal and a step's `info`."""


class GoalFunctions(NamedTuple):
    compute_reward: GoalFunction
    compute_terminated: GoalFunction | None


def goal_functions(source: Any) -> GoalFunctions | None:
    """Return the functions of an environment or of host environments, if they give a reward."""
    reward, terminated = (_find(source, name) for name in GoalFunctions._fields)
    return None if reward is None else GoalFunctions(reward, terminated)


def _find(source: Any, name: str) -> GoalFunction | None:
    if singles := single_envs(source):
        if _find(singles[0], name) is None:
            return None
        # Looked up at each call, because a simulator that crashes is replaced.
        return lambda *arguments: _call(single_envs(source)[0], name, arguments)
    if isinstance(source, VectorEnvs):
        inner = source.env.unwrapped
        if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
            return lambda *arguments: inner.call(name, *arguments)[0]
        return getattr(inner, name, None)
    if isinstance(source, gymnasium.Env):
        if not source.has_wrapper_attr(name):
            return None
        return lambda *arguments: _call(source, name, arguments)
    return getattr(source, name, None)


def _call(env: gymnasium.Env[Any, Any], name: str, arguments: tuple[Any, ...]) -> Any:
    """Call the outermost method of that name. A reward then passes through each `RewardWrapper`."""
    if hasattr(env, name) or not isinstance(env, gymnasium.Wrapper):
        return getattr(env, name)(*arguments)
    result = _call(env.env, name, arguments)
    if name == "compute_reward" and isinstance(env, gymnasium.RewardWrapper):
        return env.reward(result)
    return result
