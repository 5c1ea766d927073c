"""Prepares the vector environments that users hand over, which step and reset by themselves."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.envs import shared_state
from tropism.envs.host import EnvList, HostEnvs, VectorEnvs
from tropism.envs.rng_state import ResetState
from tropism.envs.seeding import Seeder
from tropism.envs.wrappers import Env
from tropism.spaces.space import Space
from tropism.spaces.validation import STEP, require_result
from tropism.utils.errors import TropismError, TropismWarning


@contextlib.contextmanager
def open_vector(env: VectorEnv[Any, Any, Any]) -> Iterator[HostEnvs]:
    inner: Any = env.unwrapped
    if not isinstance(inner, SyncVectorEnv):
        if isinstance(inner, AsyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
            _require_fresh_observations(inner)
        yield VectorEnvs(env)
        return
    singles, reason = inner.envs, _conflict(inner.envs)
    if type(env) is SyncVectorEnv:  # It adds only cost and dummy steps to its environments.
        if reason:
            warnings.warn(f"{reason}. Only the first is used.", TropismWarning, stacklevel=1)
        yield EnvList(singles[:1] if reason else singles)
        return
    if reason:
        raise TropismError(f"{reason}. Give each its own state, or use an AsyncVectorEnv.")
    inner.envs = [_InsideVector(single) for single in singles]
    try:
        yield VectorEnvs(env)
    finally:
        inner.envs = singles


def _conflict(singles: list[Env]) -> str | None:
    if len({id(single.unwrapped) for single in singles}) < len(singles):
        return "The vector environment holds the same environment more than once"
    return shared_state.conflict(singles[0], singles[1]) if len(singles) > 1 else None


def _require_fresh_observations(vector: AsyncVectorEnv) -> None:
    """Its processes reset before they send a final observation, and cannot be made to copy it."""
    with contextlib.closing(vector.env_fns[0]()) as env:  # The vector made one here too.
        overwritten = shared_state.reset_overwrites(env)
    if overwritten:
        raise TropismError(
            f"{type(env.unwrapped).__name__} reuses the buffer of its observation, so an "
            "AsyncVectorEnv in same-step mode would overwrite each final one. Return a new array, "
            "use another autoreset_mode, or pass a function that makes one copy, with workers."
        )


class _InsideVector(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Seeds the resets that a vector makes, and gives it final observations that it can keep."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._seeder = Seeder(env)
        self._space = Space(env.observation_space)
        self._origin: ResetState | None = None
        self._observation: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        if options or (seed is None and self._origin is None):
            result = self.env.reset(seed=seed, options=options)
        elif seed is None and self._origin is not None:
            self._origin, result = self._seeder.follow(self._origin, replayable=False)
        else:
            self._origin = {"seed": seed}
            result = self._seeder.start(self._origin)
        self._observation = result[0]
        return result

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, *outcome, info = require_result(self.env.step(action), "step", STEP)
        if outcome[1] and not self._can_be_stacked(observation):
            observation = self._observation
        if outcome[1] or outcome[2]:  # In same-step mode a reset follows at once.
            observation, info = copy.deepcopy(observation), _copied(info)
        self._observation = observation
        return observation, *outcome, info

    def _can_be_stacked(self, observation: Any) -> bool:
        try:
            parts = zip(
                self._space.leaves, map(np.asarray, self._space.split(observation)), strict=True
            )
            return all(
                x.shape == leaf.shape and np.can_cast(x.dtype, leaf.dtype, "same_kind")
                for leaf, x in parts
            )
        except (TropismError, ValueError):
            return False


def _copied(info: Any, depth: int = 4) -> Any:
    """An `info` may hold what cannot be copied, so only its dicts, lists and arrays are."""
    if isinstance(info, dict) and depth:
        return {key: _copied(value, depth - 1) for key, value in info.items()}
    return info.copy() if isinstance(info, np.ndarray | list) else info
