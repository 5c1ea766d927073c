"""An adapter for the environments of gymnax 0 and 1, which does not import gymnax."""

from typing import Any

import equinox as eqx
import gymnasium
import numpy as np
from gymnasium import spaces
from jaxtyping import PRNGKeyArray

from tropism.envs.compiled.base import CompiledEnv
from tropism.utils.errors import TropismError


def is_gymnax(env: Any) -> bool:
    return hasattr(env, "step_env") and hasattr(env, "default_params")


def from_gymnax(env: Any, params: Any = None) -> CompiledEnv:
    """Adapt a gymnax environment to Tropism: `from_gymnax(*gymnax.make("Breakout-MinAtar"))`."""
    if not hasattr(type(env), "step_env"):
        raise TropismError(
            f"{type(env).__name__} is not a plain gymnax environment. Pass one without wrappers: "
            "Tropism flattens observations, resets episodes and logs returns by itself."
        )
    return _Gymnax(env, env.default_params if params is None else params)


class _Gymnax(eqx.Module):
    """A gymnax environment behind the `CompiledEnv` protocol."""

    env: Any
    params: Any

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        return _convert_space(self.env.observation_space(self.params))

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return _convert_space(self.env.action_space(self.params))

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any, dict[str, Any]]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation, {}

    def step(self, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
        # Not gymnax's `step`, which resets, and in version 0 drops the final observation.
        observation, after, reward, done, info = self.env.step_env(key, state, action, self.params)
        if hasattr(self.env, "is_truncated"):
            return after, observation, reward, done, self.env.is_truncated(after, self.params), info
        # In version 0, `done` includes the time limit. Termination is `done` under a later limit.
        later = self.params.replace(max_steps_in_episode=self.params.max_steps_in_episode + 1)
        terminated = done & self.env.step_env(key, state, action, later)[3]
        return after, observation, reward, terminated, done & ~terminated, info


def _convert_space(space: Any) -> gymnasium.Space[Any]:
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, dict):
            return spaces.Dict({key: _convert_space(part) for key, part in space.spaces.items()})
        return spaces.Tuple([_convert_space(part) for part in space.spaces])
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    shape = tuple(int(n) for n in np.atleast_1d(space.shape))
    low, high = (np.broadcast_to(end, shape).astype(space.dtype) for end in (space.low, space.high))
    return spaces.Box(low, high, dtype=np.dtype(space.dtype).type)
