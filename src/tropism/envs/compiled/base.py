"""The protocol for environments written in JAX, and a way to step one from Python."""

import functools
import hashlib
from typing import Any, Protocol, runtime_checkable

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tropism.core.pytrees import is_key
from tropism.core.static import Partitioned
from tropism.envs.compiled import constants
from tropism.spaces.masks import find_mask
from tropism.spaces.space import MASK_KEY, ActionSpace
from tropism.spaces.validation import RESET, STEP, info_scalars, require_result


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
    state, observation, info = require_result(env.reset(key), "reset", ("state", *RESET))
    return state, observation, _mask(env, state, observation, info)


def advance(env: CompiledEnv, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
    """`env.step` as `(state, observation, mask, reward, terminated, truncated, numbers)`."""
    result = require_result(env.step(state, action, key), "step", ("state", *STEP))
    after, observation, *outcome, info = result
    mask = _mask(env, after, observation, info)
    return after, observation, mask, *outcome, dict(info_scalars(info or {}))


def cast_action(actions: ActionSpace, parts: list[Array]) -> Any:
    """An action's leaves, nested, in their own dtypes or the nearest that JAX has."""
    dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in actions.leaves]
    return actions.join(part.astype(dtype) for part, dtype in zip(parts, dtypes, strict=True))


def _mask(env: CompiledEnv, state: Any, observation: Any, info: Any) -> Any:
    ask = getattr(env, "action_masks", None)
    return find_mask(observation, info, ask and functools.partial(ask, state))


def first_step(env: Partitioned, actions: ActionSpace) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The results of `begin`, and of `advance` from there. This runs all of its code."""
    unpacked, key = env.unpack(), jax.random.key(0)
    begun = begin(unpacked, key)
    action = cast_action(actions, [jnp.zeros(leaf.shape) for leaf in actions.leaves])
    return begun, advance(unpacked, begun[0], action, key)


def pack(env: CompiledEnv) -> Partitioned:
    """The environment as an argument of compiled programs, identified by what it computes.

    So an equal environment compiles nothing, and one with another constant, however deep inside it,
    meets no stale program.
    """
    constants.refresh(env)
    digest = hashlib.sha256()
    actions = ActionSpace(env.action_space)  # Before tracing: its bounds may be computed in JAX.
    # A new function each time, or JAX would answer from its cache.
    _digest(jax.make_jaxpr(lambda env: first_step(env, actions))(Partitioned(env)), digest)
    return Partitioned(env, digest.hexdigest())


def _digest(closed: Any, digest: Any) -> None:
    """The text of a jaxpr leaves out the values of its constants."""
    digest.update(str(closed).encode())
    pending = [closed]
    while pending:
        item = pending.pop()
        values = list(getattr(item, "consts", ()))
        for equation in getattr(item, "jaxpr", item).eqns:
            values += [atom.val for atom in equation.invars if hasattr(atom, "val")]
            pending += [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]
        for value in values:
            digest.update(
                np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes()
            )


@jax.jit
def _reset(env: Partitioned, seed: Array) -> tuple[Any, ...]:
    key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
    return key, *begin(env.unpack(), reset_key)


@jax.jit
def _step(env: Partitioned, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
    key, step_key = jax.random.split(key)
    return key, *advance(env.unpack(), state, action, step_key)[:-1]


class AsGymnasium(gymnasium.Env[Any, Any]):
    """A compiled environment behind Gymnasium's interface, one step at a time."""

    def __init__(self, env: CompiledEnv) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._actions = ActionSpace(env.action_space)
        self._env = pack(env)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        drawn = self.np_random.integers(2**32, dtype=np.uint32)
        self._key, self._state, *seen = _reset(self._env, drawn)
        return self._on_host(*seen)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._actions.read(action)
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
