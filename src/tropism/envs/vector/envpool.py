"""Support for EnvPool, whose pools take a seed only when they are made."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from tropism.envs import foreign
from tropism.envs.host import Listener
from tropism.envs.rng_state import ResetState
from tropism.envs.vector import batches
from tropism.envs.vector.replayable import ReplayableVector, Starts
from tropism.spaces.validation import TimeStep
from tropism.utils.errors import TropismError

_INT32 = 2**31
_BOOKKEEPING = ("env_id", "elapsed_step")
"""The entries that EnvPool adds to every `info`, which are no metrics."""


def is_envpool(env: Any) -> bool:
    return foreign.is_instance(env, "envpool.python.envpool", "EnvPoolMixin")


class SeededPool(VectorEnv[Any, Any, Any]):
    """A pool that honours the seed of a reset, by making a new pool with the same configuration.

    The new pool is synchronous, whatever `batch_size` the given one has.
    """

    def __init__(self, pool: Any) -> None:
        config = pool.spec.config
        if config.max_num_players > 1:
            raise TropismError(
                f"{type(pool).__name__} has several players in each environment, and Tropism reads "
                "EnvPool's for one only. For a game, use its PettingZoo form."
            )
        self.num_envs, self.metadata = config.num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        # A pool's spaces are those of one environment.
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)
        limit = config.max_episode_steps
        self.max_episode_steps = limit if limit < _INT32 - 1 else None
        self.pool = self.given = pool

    @property
    def inner_layers(self) -> list[Any]:
        return [self.given]

    def reseed(self, seed: int) -> None:
        """Replace the pool by one whose environment `i` has the seed `seed + i`."""
        spec, seed = self.given.spec, seed % (_INT32 - self.num_envs)
        changes = {"seed": seed, "env_seed": [], "batch_size": self.num_envs}
        config = spec.config._replace(
            **{k: x for k, x in changes.items() if k in spec.config._fields}
        )
        self.pool = type(self.given)(type(spec)(config))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.reseed(seed)
        observations, infos = self.pool.reset(options=options)
        return observations, _without_bookkeeping(infos)

    def step(self, actions: Any) -> Any:
        *results, infos = self.pool.step(actions)
        return *results, _without_bookkeeping(infos)


def _without_bookkeeping(infos: Mapping[str, Any]) -> dict[str, Any]:
    kept = ((name, x) for name, x in infos.items() if name not in _BOOKKEEPING)
    return {name: _without_bookkeeping(x) if isinstance(x, dict) else x for name, x in kept}


class PoolEnvs(ReplayableVector):
    """A pool without wrappers. Each environment is reset explicitly, so no step is a dummy.

    A reset state is the environment's seed and its number of earlier episodes. A generator's state
    cannot be read, so an episode is reached again by that many resets. That is exact unless steps
    draw random numbers too.
    """

    env: SeededPool

    def __init__(self, pool: Any) -> None:
        super().__init__(SeededPool(pool))
        self._seed: int | None = None
        self._resets = [0] * self.size

    def reset(self, seed: int, listener: Listener) -> None:
        self._seed = None
        super().reset(seed, listener)

    def _reset_some(self, starts: Starts) -> Mapping[int, tuple[ResetState, TimeStep]]:
        for env_index, state in starts.items():
            if state is not None:
                self._advance_to(env_index, state)
            self._resets[env_index] += 1
        observations, infos = self.env.pool.reset(np.array([*starts], np.int32))
        assert self._seed is not None
        return {
            i: ({"seed": self._seed + i, "episode": self._resets[i] - 1}, TimeStep(*observed))
            for i, observed in zip(starts, self._split(observations, infos), strict=True)
        }

    def _advance_to(self, env_index: int, state: ResetState) -> None:
        """Skip to an episode. Once the pool is seeded, another seed only gives the next episode."""
        if self._seed is None:
            self._seed, self._resets = state["seed"] - env_index, [0] * self.size
            self.env.reseed(state["seed"] - env_index)
        while self._resets[env_index] < state.get("episode", 0):
            self.env.pool.reset(np.array([env_index], np.int32))
            self._resets[env_index] += 1

    def _step_some(self, actions: Mapping[int, Any]) -> Mapping[int, TimeStep]:
        batch = batches.stack(self.action_space, [*actions.values()])
        observations, *outcomes, infos = self.env.pool.step(batch, np.array([*actions], np.int32))
        columns = self._split(observations, infos), *(x.tolist() for x in outcomes)
        rows = zip(actions, *columns, strict=True)
        return {i: TimeStep(*observed, *outcome) for i, observed, *outcome in rows}

    def _split(self, observations: Any, infos: Any) -> list[tuple[Any, Any, None]]:
        """Return the observation, the info and the separate mask of each row of a result."""
        size, space = len(infos["env_id"]), self.observation_space
        infos = batches.batched_entries(_without_bookkeeping(infos), size)
        return [
            (batches.unbatch_value(space, observations, row), batches.unbatch(infos, row), None)
            for row in range(size)
        ]
