"""The protocol for environments written in JAX, and a way to step one from Python."""

from typing import Any, Protocol, runtime_checkable

import gymnasium
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tropism.core.errors import TropismError
from tropism.core.foreign import Packed
from tropism.core.masks import find_mask
from tropism.core.spaces import MASK_KEY, ActionSpace


@runtime_checkable
class CompiledEnv(Protocol):
    """One environment as two pure JAX functions. Tropism batches it and resets it.

    The state is any pytree of arrays. Observations and actions are in your units, nested as the
    spaces are. A mask goes in `observation["action_mask"]` or `info["action_mask"]`, or comes from
    a method `action_masks(state)`.
    """

    @property
    def observation_space(self) -> gymnasium.Space[Any]: ...

    @property
    def action_space(self) -> gymnasium.Space[Any]: ...

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any, dict[str, Any]]:
        """`(state, observation, info)` at the start of an episode."""

    def step(self, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
        """`(state, observation, reward, terminated, truncated, info)`, without a reset."""


def begin(env: CompiledEnv, key: PRNGKeyArray) -> tuple[Any, Any, Any]:
    """`env.reset` as `(state, observation, mask)`."""
    state, observation, info = _unpack(env.reset(key), "reset", "state, observation, info")
    return state, observation, _mask(env, state, observation, info)


def advance(env: CompiledEnv, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
    """`env.step` as `(state, observation, mask, reward, terminated, truncated)`."""
    fields = "state, observation, reward, terminated, truncated, info"
    after, observation, *outcome, info = _unpack(env.step(state, action, key), "step", fields)
    return after, observation, _mask(env, after, observation, info), *outcome


def cast_action(actions: ActionSpace, parts: list[Array]) -> Any:
    """An action's leaves, nested, in their own dtypes or the nearest that JAX has."""
    dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in actions.leaves]
    return actions.join(part.astype(dtype) for part, dtype in zip(parts, dtypes, strict=True))


def _unpack(result: Any, method: str, fields: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != fields.count(",") + 1:
        raise TropismError(f"A compiled environment's {method} must return ({fields}).")
    return result


def _mask(env: CompiledEnv, state: Any, observation: Any, info: Any) -> Any:
    mask = find_mask(observation, info)
    return env.action_masks(state) if mask is None and hasattr(env, "action_masks") else mask


@jax.jit
def _reset(env: Packed, seed: Array) -> tuple[Any, ...]:
    key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
    return key, *begin(env.unpack(), reset_key)


@jax.jit
def _step(env: Packed, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
    key, step_key = jax.random.split(key)
    return key, *advance(env.unpack(), state, action, step_key)


class AsGymnasium(gymnasium.Env[Any, Any]):
    """A compiled environment behind Gymnasium's interface, one step at a time."""

    def __init__(self, env: CompiledEnv) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._actions = ActionSpace(env.action_space)
        self._env = Packed(env)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        drawn = self.np_random.integers(2**32, dtype=np.uint32)
        self._key, self._state, *seen = _reset(self._env, drawn)
        return self._on_host(*seen)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        parts = [np.asarray(part) for part in self._actions.split(action)]
        action = cast_action(self._actions, parts)  # type: ignore[arg-type]
        self._key, self._state, *results = _step(self._env, self._state, action, self._key)
        observation, info = self._on_host(*results[:2])
        reward, terminated, truncated = (np.asarray(result).item() for result in results[2:])
        return observation, reward, bool(terminated), bool(truncated), info

    @staticmethod
    def _on_host(observation: Any, mask: Any) -> tuple[Any, dict[str, Any]]:
        observation, mask = jax.tree.map(np.array, (observation, mask))
        return observation, {} if mask is None else {MASK_KEY: mask}
