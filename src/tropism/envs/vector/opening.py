"""Support for users' vector environments, which step and reset their sub-environments."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.envs import foreign, shared_state
from tropism.envs.host import EnvList, HostEnvs
from tropism.envs.rng_state import ResetState
from tropism.envs.seeding import Seeder
from tropism.envs.vector.asynchronous import AsyncEnvs
from tropism.envs.vector.autoreset import AutoresetEnvs
from tropism.envs.vector.envpool import PoolEnvs, SeededPool, is_envpool
from tropism.envs.wrappers import Env
from tropism.spaces.space import Space
from tropism.spaces.validation import STEP, require_result
from tropism.utils.errors import TropismError, warn


@contextlib.contextmanager
def open_vector(env: VectorEnv[Any, Any, Any]) -> Iterator[HostEnvs]:
    """Check a vector environment, and adapt it to `HostEnvs` for the duration of the block."""
    inner: Any = env.unwrapped
    if is_envpool(inner):
        yield PoolEnvs(env) if env is inner else AutoresetEnvs(_around_seeded_pool(env))
        return
    if type(env) is AsyncVectorEnv and (separate := AsyncEnvs(env)).attached:
        yield separate
        return
    if not isinstance(inner, SyncVectorEnv):
        if isinstance(inner, AsyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
            _require_fresh_observations(inner)
        yield AutoresetEnvs(env)
        return
    duplicate = "The vector environment holds the same environment more than once"
    singles, reason = inner.envs, shared_state.conflict_among(inner.envs, duplicate)
    if type(env) is SyncVectorEnv:  # Bypassed, as it only adds overhead and dummy steps.
        if reason:
            warn(f"{reason}. Only the first is used.")
        yield EnvList(singles[:1] if reason else singles)
        return
    if reason:
        raise TropismError(f"{reason}. Give each its own state, or use an AsyncVectorEnv.")
    inner.envs = [_SubEnvWrapper(single) for single in singles]
    try:
        yield AutoresetEnvs(env)
    finally:
        inner.envs = singles


def _around_seeded_pool(env: Any) -> Any:
    """Return shallow copies of the wrappers of a pool, around one that honours seeds."""
    *wrappers, pool = foreign.nested(env, "env")
    env = SeededPool(pool)
    for wrapper in reversed(wrappers):
        env = foreign.around(wrapper, "env", env)
    return env


def _require_fresh_observations(vector: AsyncVectorEnv) -> None:
    """Refuse an environment whose reset overwrites the final observation.

    In same-step mode the vector's processes reset before sending it, and cannot be made to copy it.
    """
    with contextlib.closing(vector.env_fns[0]()) as env:  # The vector also made one locally.
        overwritten = shared_state.reset_overwrites(env)
    if overwritten:
        raise TropismError(
            f"{type(env.unwrapped).__name__} reuses the buffer of its observation, so an "
            "AsyncVectorEnv in same-step mode would overwrite each final one. Return a new array, "
            "use another autoreset_mode, or remove the vector's wrappers."
        )


class _SubEnvWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A sub-environment's wrapper, which seeds automatic resets and copies final observations."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._seeder = Seeder(env)
        self._space = Space(env.observation_space)
        self._reset_state: ResetState | None = None
        self._observation: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        if options or (seed is None and self._reset_state is None):
            result = self.env.reset(seed=seed, options=options)
        elif seed is None and self._reset_state is not None:
            self._reset_state, result = self._seeder.start_next(self._reset_state, replayable=False)
        else:
            self._reset_state = {"seed": seed}
            result = self._seeder.start(self._reset_state)
        self._observation = result[0]
        return result

    def step(self, action: Any) -> tuple[Any, ...]:
        result = require_result(self.env.step(action), "step", STEP)
        observation, reward, terminated, truncated, info = result
        if terminated and not self._can_be_stacked(observation):
            observation = self._observation
        if terminated or truncated:  # In same-step mode a reset follows at once.
            observation, info = copy.deepcopy(observation), _copy_info(info)
        self._observation = observation
        return observation, reward, terminated, truncated, info

    def _can_be_stacked(self, observation: Any) -> bool:
        try:
            parts = zip(self._space.leaves, self._space.split(observation), strict=True)
            arrays = ((leaf, np.asarray(x)) for leaf, x in parts if not leaf.tables)
            return all(
                x.shape == leaf.shape and np.can_cast(x.dtype, leaf.dtype, "same_kind")
                for leaf, x in arrays
            )
        except (TropismError, ValueError):
            return False


def _copy_info(info: Any, depth: int = 4) -> Any:
    """Copy only the dicts, lists and arrays of an `info`. Other values may not be copyable."""
    if isinstance(info, dict) and depth:
        return {key: _copy_info(value, depth - 1) for key, value in info.items()}
    return info.copy() if isinstance(info, np.ndarray | list) else info
