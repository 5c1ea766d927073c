"""One interface for single and vector Gymnasium environments, in which every reset is explicit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.envs.rng_state import ResetState
from tropism.envs.seeding import Seeder
from tropism.envs.wrappers import call_env, explain_old_interface, require_no_running_statistics
from tropism.spaces.masks import INFO_KEYS, find_mask
from tropism.spaces.space import COLLECTION_TYPES
from tropism.spaces.validation import STEP, TimeStep, require_result

Env = gymnasium.Env[Any, Any]


class Listener(Protocol):
    """A receiver of resets and steps, called before the environment can overwrite its buffers."""

    def started(self, env_index: int, step: TimeStep) -> None: ...

    def stepped(self, env_index: int, step: TimeStep) -> None: ...


class HostEnvs(Protocol):
    """`size` environments that Python steps. A mask is in a step's `mask`, observation or info."""

    size: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    repeatable: bool
    """Whether their source can make further, independent environments."""

    def reset(self, seed: int, listener: Listener) -> None:
        """Start an episode in each environment, seeding environment `i` with `seed + i`."""

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        """Step each environment. One in next-step autoreset mode may start an episode instead."""

    def restart(self, listener: Listener) -> None:
        """Start a new episode wherever the last step ended one. Call this between two steps."""


def mask_function(env: Env) -> Callable[[], Any] | None:
    """Return a function that reads the `action_masks` method or property, or None if absent."""
    name = "action_masks"
    if not (hasattr(type(env.unwrapped), name) or env.has_wrapper_attr(name)):
        return None
    return lambda: value() if callable(value := env.get_wrapper_attr(name)) else value


class EnvList:
    """Single environments, stepped in turn."""

    def __init__(self, envs: Sequence[Env]) -> None:
        self.size = len(envs)
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.envs = envs
        self._mask_fns = [mask_function(env) for env in envs]
        self._ended: list[int] = []
        self._seeders = [Seeder(env) for env in envs]
        self.repeatable = self.keep_reset_states = False
        self.reset_states: list[ResetState] = [{} for _ in envs]
        """How each current episode started. Complete only with `keep_reset_states`."""

    def reset(self, seed: int, listener: Listener) -> None:
        for env_index in range(self.size):
            self.reset_to(env_index, {"seed": seed + env_index}, listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        for env_index, action in enumerate(actions):
            self.step_env(env_index, action, listener)

    def step_env(self, env_index: int, action: Any, listener: Listener) -> None:
        try:
            result = self.envs[env_index].step(action)
        except ValueError as error:
            explain_old_interface(error)
            raise
        if type(result) is not tuple or len(result) != 5:  # Avoids a call in the usual case.
            require_result(result, "step", STEP)
        observation, reward, terminated, truncated, info = result
        mask_fn = self._mask_fns[env_index]  # It may fail once an episode has terminated.
        mask = None if mask_fn is None or terminated else find_mask(observation, info, mask_fn)
        step = TimeStep(observation, info, mask, reward, terminated, truncated)
        listener.stepped(env_index, step)
        if terminated or truncated:
            self._ended.append(env_index)

    def restart(self, listener: Listener) -> None:
        while self._ended:
            self.reset_to(self._ended[0], None, listener)

    def reset_to(self, env_index: int, state: ResetState | None, listener: Listener) -> None:
        """Start the episode that `state` describes, or the environment's next one if it is None."""
        seeder = self._seeders[env_index]
        if state is None:
            previous = self.reset_states[env_index]
            state, result = seeder.start_next(previous, replayable=self.keep_reset_states)
        else:
            result = seeder.start(state)
        observation, info = result
        mask = find_mask(observation, info, self._mask_fns[env_index])
        listener.started(env_index, TimeStep(observation, info, mask))
        self.reset_states[env_index] = state
        if env_index in self._ended:
            self._ended.remove(env_index)


class VectorEnvs:
    """A vector environment in any of Gymnasium's three autoreset modes."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.size = env.num_envs
        # EnvPool's spaces are those of one environment.
        self.observation_space = getattr(env, "single_observation_space", env.observation_space)
        self.action_space = getattr(env, "single_action_space", env.action_space)
        self.env = env
        self.repeatable = False
        # The attribute comes first: Gymnasium writes the metadata into a dict that others share.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._mask_fns = _vector_mask_fns(env)
        self._ended = np.zeros(self.size, bool)

    def reset(self, seed: int, listener: Listener) -> None:
        self._store_batch(*call_env(self.env.reset, seed=seed))
        self._start(np.ones(self.size, bool), listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        batch = jax.tree.map(lambda *parts: np.stack(parts), *actions)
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
        observation = _unbatch_value(self.observation_space, observations, env_index)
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
        return _unbatch(_batched_entries(infos, self.size), env_index)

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
        return [lambda i=i: _unbatch(batch(), i) for i in range(env.num_envs)]

    return mask_fns


def _unbatch(batch: Any, env_index: int) -> Any:
    """Return one environment's part of a batch, without the keys that Gymnasium flags as absent."""
    if isinstance(batch, Mapping):
        flags = {key: batch[f"_{key}"] for key in batch if f"_{key}" in batch}
        hidden = {f"_{key}" for key in flags} | {key for key in flags if not flags[key][env_index]}
        return {key: _unbatch(part, env_index) for key, part in batch.items() if key not in hidden}
    if isinstance(batch, tuple):
        return tuple(_unbatch(part, env_index) for part in batch)
    return None if batch is None else batch[env_index]


def _unbatch_value(space: Any, batch: Any, env_index: int) -> Any:
    """Unbatch an observation. Values that vary in size come as a tuple, one per environment."""
    if isinstance(space, Dict) and isinstance(batch, Mapping):
        parts = batch.items()
        return {key: _unbatch_value(space.spaces.get(key), x, env_index) for key, x in parts}
    if isinstance(space, Tuple) and isinstance(batch, tuple) and len(batch) == len(space):
        return tuple(_unbatch_value(*pair, env_index) for pair in zip(space, batch, strict=True))
    varies = isinstance(space, tuple(COLLECTION_TYPES))
    return batch[env_index] if varies else _unbatch(batch, env_index)


def _batched_entries(infos: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Keep the masks and the entries with a row for each environment. Others may have any shape."""
    return {
        key: _batched_entries(x, size) if isinstance(x, dict) and key not in INFO_KEYS else x
        for key, x in infos.items()
        if key in INFO_KEYS or isinstance(x, dict) or getattr(x, "shape", ())[:1] == (size,)
    }


def single_envs(envs: object) -> Sequence[Env]:
    """Return the single environments if they are in this process, and otherwise none."""
    if isinstance(envs, EnvList):
        return envs.envs
    if isinstance(envs, VectorEnvs) and isinstance(inner := envs.env.unwrapped, SyncVectorEnv):
        return inner.envs
    return ()


def refuse_running_statistics(envs: object) -> None:
    """Refuse a wrapper such as NormalizeObservation, in environments of any kind."""
    for env in [envs.env] if isinstance(envs, VectorEnvs) else single_envs(envs):
        require_no_running_statistics(env)
