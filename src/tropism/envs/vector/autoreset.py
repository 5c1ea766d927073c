"""Vector environments that reset their environments themselves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.envs.host import Listener, VectorEnvs, mask_function
from tropism.envs.vector.batches import batched_entries, stack, unbatch, unbatch_value
from tropism.envs.wrappers import call_env
from tropism.spaces.masks import find_mask
from tropism.spaces.validation import STEP, TimeStep, require_result


class AutoresetEnvs(VectorEnvs):
    """A vector environment in any of Gymnasium's three autoreset modes."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        # The attribute comes first: Gymnasium writes the metadata into a dict that others share.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._mask_fns = _vector_mask_fns(env)
        self._ended = np.zeros(self.size, bool)

    def reset(self, seed: int, listener: Listener) -> None:
        self._store_batch(*call_env(self.env.reset, seed=seed))
        self._start(np.ones(self.size, bool), listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        batch = stack(self.action_space, actions)
        result = require_result(call_env(self.env.step, batch), "step", STEP)
        observations, rewards, terminated, truncated, infos = result
        self._store_batch(observations, infos)
        dummy = self._ended.copy()  # Only in next-step mode can an episode still be ended here.
        self._start(dummy, listener)
        self._ended = np.logical_or(terminated, truncated) & ~dummy
        for env_index in np.flatnonzero(~dummy).tolist():
            if self._mode is AutoresetMode.SAME_STEP and self._ended[env_index]:
                observed = *self._final_observation(infos, env_index), None
            else:
                observed = self._observe(env_index, read_mask=not terminated[env_index])
            ends = terminated[env_index], truncated[env_index]
            listener.stepped(env_index, TimeStep(*observed, rewards[env_index], *ends))

    def restart(self, listener: Listener) -> None:
        if self._mode is AutoresetMode.NEXT_STEP or not self._ended.any():
            return
        if self._mode is AutoresetMode.DISABLED:
            self._store_batch(*self.env.reset(options={"reset_mask": self._ended.copy()}))
        self._start(self._ended, listener)

    def _store_batch(self, observations: Any, infos: Any) -> None:
        self._latest = observations, infos, self._mask_fns()

    def _observe(self, env_index: int, *, read_mask: bool = True) -> tuple[Any, Any, Any]:
        """Return one environment's latest observation, info and mask."""
        observations, infos, mask_fns = self._latest
        observation = unbatch_value(self.observation_space, observations, env_index)
        info = self._info(infos, env_index)
        mask_fn = mask_fns[env_index] if read_mask else None
        return observation, info, find_mask(observation, info, mask_fn)

    def _final_observation(self, infos: Any, env_index: int) -> tuple[Any, Any]:
        if isinstance(infos, list):
            return infos[env_index]["final_obs"], infos[env_index].get("final_info", {})
        return infos["final_obs"][env_index], self._info(infos.get("final_info", {}), env_index)

    def _info(self, infos: Any, env_index: int) -> Any:
        if isinstance(infos, list):  # DictInfoToList gives one dict for each environment.
            return infos[env_index]
        return unbatch(batched_entries(infos, self.size), env_index)

    def _start(self, selected: Any, listener: Listener) -> None:
        for env_index in np.flatnonzero(selected).tolist():
            listener.started(env_index, TimeStep(*self._observe(env_index)))
        self._ended = np.zeros(self.size, bool)


def _vector_mask_fns(env: VectorEnv[Any, Any, Any]) -> Callable[[], Sequence[Any]]:
    """Return a function that lists each environment's mask function for the current step."""
    inner: Any = env.unwrapped
    fetch = getattr(env, "action_masks", None) or getattr(inner, "action_masks", None)
    if fetch is None and isinstance(inner, AsyncVectorEnv):
        has_masks = all(inner.call("has_wrapper_attr", "action_masks"))
        fetch = (lambda: list(inner.call("action_masks"))) if has_masks else None
    if fetch is None:
        local = isinstance(inner, SyncVectorEnv)
        singles = list(map(mask_function, inner.envs)) if local else [None] * env.num_envs
        return lambda: singles

    def mask_fns() -> Sequence[Any]:
        batch = functools.cache(fetch)  # Fetched at most once, and only if a mask is needed.
        return [lambda i=i: unbatch(batch(), i) for i in range(env.num_envs)]

    return mask_fns
