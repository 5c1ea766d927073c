"""The protocol for environments written in JAX, and a way to step one from Python."""

import functools
import hashlib
from typing import Any, Protocol, runtime_checkable

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tropism.core.devices import host_devices
from tropism.core.jit_arguments import Partitioned
from tropism.core.pytrees import is_key
from tropism.envs.compiled import constants
from tropism.spaces import nesting
from tropism.spaces.actions import ActionSpace
from tropism.spaces.masks import find_mask
from tropism.spaces.space import MASK_KEY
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
        """Start an episode, and return `(state, observation, info)`."""

    def step(self, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
        """Return `(state, observation, reward, terminated, truncated, info)`, without resetting."""


def reset_env(env: CompiledEnv, key: PRNGKeyArray) -> tuple[Any, Any, Any]:
    """Call `env.reset`, and return `(state, observation, mask)`."""
    state, observation, info = require_result(env.reset(key), "reset", ("state", *RESET))
    return state, observation, _find_env_mask(env, state, observation, info)


def step_env(env: CompiledEnv, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
    """Step, and return `(state, observation, mask, reward, terminated, truncated, scalars)`."""
    result = require_result(env.step(state, action, key), "step", ("state", *STEP))
    next_state, observation, *outcome, info = result
    mask = _find_env_mask(env, next_state, observation, info)
    return next_state, observation, mask, *outcome, dict(info_scalars(info or {}))


def cast_action(actions: ActionSpace, parts: list[Array]) -> Any:
    """Cast an action's leaves to their dtypes, or the nearest that JAX has, and nest them."""
    by_part = actions.by_part(parts).items()
    cast = {leaf: x.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf, x in by_part}
    return nesting.join(actions.tree, cast)


def _find_env_mask(env: CompiledEnv, state: Any, observation: Any, info: Any) -> Any:
    mask_fn = getattr(env, "action_masks", None)
    return find_mask(observation, info, mask_fn and functools.partial(mask_fn, state))


def first_step(env: Partitioned, actions: ActionSpace) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the results of one reset and one step, which run all of the environment's code."""
    unpacked, key = env.unpack(), jax.random.key(0)
    initial = reset_env(unpacked, key)
    shapes = [(2,) if leaf is actions.pair else leaf.shape for leaf in actions.leaves]
    action = cast_action(actions, [jnp.zeros(shape) for shape in shapes])
    return initial, step_env(unpacked, initial[0], action, key)


def pack(env: CompiledEnv) -> Partitioned:
    """Wrap an environment as an argument of compiled programs, keyed by what it computes.

    An equal environment then reuses the compiled programs. One that differs in any constant,
    however deeply nested, is compiled again.
    """
    constants.refresh(env)
    digest = hashlib.sha256()
    actions = ActionSpace(env.action_space)  # Before tracing: its bounds may be computed in JAX.
    # A new function each time, or JAX would reuse a cached trace.
    _hash_jaxpr(jax.make_jaxpr(lambda env: first_step(env, actions))(Partitioned(env)), digest)
    return Partitioned(env, digest.hexdigest())


def _hash_jaxpr(jaxpr: Any, digest: Any) -> None:
    """Hash a jaxpr's text and the values of its constants, which the text leaves out."""
    digest.update(str(jaxpr).encode())
    pending = [jaxpr]
    while pending:
        item = pending.pop()
        values = list(getattr(item, "consts", ()))
        for equation in getattr(item, "jaxpr", item).eqns:
            values += [atom.val for atom in equation.invars if hasattr(atom, "val")]
            pending += [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]
        for value in values:
            data = jax.random.key_data(value) if is_key(value) else value
            digest.update(np.asarray(data).tobytes())


@jax.jit
def _reset(env: Partitioned, seed: Array) -> tuple[Any, ...]:
    key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
    return key, *reset_env(env.unpack(), reset_key)


@jax.jit
def _step(env: Partitioned, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
    key, step_key = jax.random.split(key)
    return key, *step_env(env.unpack(), state, action, step_key)


class AsGymnasium(gymnasium.Env[Any, Any]):
    """A compiled environment behind Gymnasium's interface, one step at a time."""

    def __init__(self, env: CompiledEnv) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._actions = ActionSpace(env.action_space)
        # One step at a time is far slower on a GPU. The key keeps every call on this device.
        (self._device,) = host_devices()
        self._env = jax.device_put(pack(env), self._device)
        for name in ("compute_reward", "compute_terminated"):
            if hasattr(env, name):
                setattr(self, name, jax.jit(getattr(env, name)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        jax_seed = jax.device_put(self.np_random.integers(2**32, dtype=np.uint32), self._device)
        self._key, self._state, *observed = _reset(self._env, jax_seed)
        return self._to_numpy(*observed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._actions.read(action)
        parts = [np.asarray(part) for part in self._actions.split(action)]
        action = cast_action(self._actions, parts)  # type: ignore[arg-type]
        self._key, self._state, *results, scalars = _step(self._env, self._state, action, self._key)
        observation, info = self._to_numpy(*results[:2])
        info |= {name: np.asarray(x).item() for name, x in scalars.items()}
        reward, terminated, truncated = (np.asarray(result).item() for result in results[2:])
        return observation, reward, bool(terminated), bool(truncated), info

    @staticmethod
    def _to_numpy(observation: Any, mask: Any) -> tuple[Any, dict[str, Any]]:
        observation, mask = jax.tree.map(np.array, (observation, mask))
        return observation, {} if mask is None else {MASK_KEY: mask}
