"""Gymnasium environments, single or vector, behind one interface that never resets by surprise."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.envs.rng_state import ResetState
from tropism.envs.seeding import Seeder
from tropism.envs.wrappers import explain_old_interface, require_no_running_statistics
from tropism.spaces.masks import INFO_KEYS, find_mask
from tropism.spaces.validation import STEP, TimeStep, require_result

Env = gymnasium.Env[Any, Any]


class Listener(Protocol):
    """Hears of each event at once, before the environment can overwrite its buffers."""

    def started(self, env_index: int, step: TimeStep) -> None: ...

    def stepped(self, env_index: int, step: TimeStep) -> None: ...


class HostEnvs(Protocol):
    """`size` environments, called lanes. A mask may come in `mask`, or in its usual places."""

    size: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    repeatable: bool
    """Whether their source would make further, separate ones."""

    def reset(self, seed: int, listener: Listener) -> None:
        """Start an episode in each lane, lane `i` with `seed + i`."""

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        """Take a step in each lane, but for one that uses this call to start an episode."""

    def restart(self, listener: Listener) -> None:
        """Start new episodes where the last step ended them. Call it between two steps."""


def mask_function(env: Env) -> Callable[[], Any] | None:
    """What asks the environment for its mask, be `action_masks` a method or a property."""
    name = "action_masks"
    if not (hasattr(type(env.unwrapped), name) or env.has_wrapper_attr(name)):
        return None
    return lambda: found() if callable(found := env.get_wrapper_attr(name)) else found


class EnvList:
    """Single environments, stepped in turn."""

    def __init__(self, envs: Sequence[Env]) -> None:
        self.size = len(envs)
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.envs = envs
        self._maskers = [mask_function(env) for env in envs]
        self._ended: list[int] = []
        self._seeders = [Seeder(env) for env in envs]
        self.repeatable = self.keep_reset_states = False
        self.reset_states: list[ResetState] = [{} for _ in envs]
        """Of each lane's latest episode. It is whole only with `keep_reset_states`."""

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
        if type(result) is not tuple or len(result) != 5:  # The usual case spares a call.
            require_result(result, "step", STEP)
        observation, reward, terminated, truncated, info = result
        ask = self._maskers[env_index]  # It need not work once an episode has terminated.
        mask = None if ask is None or terminated else find_mask(observation, info, ask)
        listener.stepped(
            env_index, TimeStep(observation, info, mask, reward, terminated, truncated)
        )
        if terminated or truncated:
            self._ended.append(env_index)

    def restart(self, listener: Listener) -> None:
        while self._ended:
            self._start(self._ended[0], None, listener)

    def reset_to(self, env_index: int, origin: ResetState, listener: Listener) -> None:
        """Start the episode of this origin, whatever the lane has done so far."""
        self._start(env_index, origin, listener)

    def _start(self, env_index: int, origin: ResetState | None, listener: Listener) -> None:
        """Without an origin, the lane's next episode starts."""
        seeder = self._seeders[env_index]
        if origin is None:
            origin, (observation, info) = seeder.follow(
                self.reset_states[env_index], replayable=self.keep_reset_states
            )
        else:
            observation, info = seeder.start(origin)
        mask = find_mask(observation, info, self._maskers[env_index])
        listener.started(env_index, TimeStep(observation, info, mask))
        self.reset_states[env_index] = origin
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
        self._maskers = _vector_maskers(env)
        self._ended = np.zeros(self.size, bool)

    def reset(self, seed: int, listener: Listener) -> None:
        self._see(*self._call(self.env.reset, seed=seed))
        self._start(np.ones(self.size, bool), listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        batch = jax.tree.map(lambda *rows: np.stack(rows), *actions)
        result = require_result(self._call(self.env.step, batch), "step", STEP)
        observations, rewards, terminated, truncated, infos = result
        self._see(observations, infos)
        dummy = self._ended.copy()  # Only in next-step mode can a lane still be ended here.
        self._start(dummy, listener)
        self._ended = np.logical_or(terminated, truncated) & ~dummy
        for env_index in np.flatnonzero(~dummy).tolist():
            if self._mode is AutoresetMode.SAME_STEP and self._ended[env_index]:
                seen = *self._final(infos, env_index), None
            else:
                seen = self._seen(env_index, ask=not terminated[env_index])
            ends = terminated[env_index], truncated[env_index]
            listener.stepped(env_index, TimeStep(*seen, rewards[env_index], *ends))

    def restart(self, listener: Listener) -> None:
        if self._mode is AutoresetMode.NEXT_STEP or not self._ended.any():
            return
        if self._mode is AutoresetMode.DISABLED:
            self._see(*self.env.reset(options={"reset_mask": self._ended.copy()}))
        self._start(self._ended, listener)

    @staticmethod
    def _call(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            explain_old_interface(error)
            raise

    def _see(self, observations: Any, infos: Any) -> None:
        self._latest = observations, infos, self._maskers()

    def _seen(self, env_index: int, *, ask: bool = True) -> tuple[Any, Any, Any]:
        observations, infos, maskers = self._latest
        observation, info = _row(observations, env_index), self._info(infos, env_index)
        return observation, info, find_mask(observation, info, maskers[env_index] if ask else None)

    def _final(self, infos: Any, env_index: int) -> tuple[Any, Any]:
        if isinstance(infos, list):
            return infos[env_index]["final_obs"], infos[env_index].get("final_info", {})
        return infos["final_obs"][env_index], self._info(infos.get("final_info", {}), env_index)

    def _info(self, infos: Any, env_index: int) -> Any:
        """Under DictInfoToList, `infos` is a list with one dict for each lane."""
        return (
            infos[env_index]
            if isinstance(infos, list)
            else _row(_per_lane(infos, self.size), env_index)
        )

    def _start(self, lanes: Any, listener: Listener) -> None:
        for env_index in np.flatnonzero(lanes).tolist():
            listener.started(env_index, TimeStep(*self._seen(env_index)))
        self._ended = np.zeros(self.size, bool)


def _vector_maskers(env: VectorEnv[Any, Any, Any]) -> Callable[[], Sequence[Any]]:
    """Gives, after each step, what asks for each lane's mask. A batch is fetched on demand."""
    inner: Any = env.unwrapped
    fetch = getattr(env, "action_masks", None) or getattr(inner, "action_masks", None)
    if fetch is None and isinstance(inner, AsyncVectorEnv):
        has_masks = all(inner.call("has_wrapper_attr", "action_masks"))
        fetch = (lambda: list(inner.call("action_masks"))) if has_masks else None
    if fetch is None:
        local = isinstance(inner, SyncVectorEnv)
        singles = (
            [mask_function(single) for single in inner.envs] if local else [None] * env.num_envs
        )
        return lambda: singles

    def maskers() -> Sequence[Any]:
        batch = functools.cache(fetch)
        return [
            lambda env_index=env_index: _row(batch(), env_index)
            for env_index in range(env.num_envs)
        ]

    return maskers


def _row(batch: Any, env_index: int) -> Any:
    """One lane of a batched value, without the keys that Gymnasium flags as absent for it."""
    if isinstance(batch, Mapping):
        flags = {key: batch[f"_{key}"] for key in batch if f"_{key}" in batch}
        hidden = {f"_{key}" for key in flags} | {key for key in flags if not flags[key][env_index]}
        return {key: _row(part, env_index) for key, part in batch.items() if key not in hidden}
    if isinstance(batch, tuple):
        return tuple(_row(part, env_index) for part in batch)
    return None if batch is None else batch[env_index]


def _per_lane(infos: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The masks, and what has one number for each lane. Other entries may be of any form."""
    return {
        key: _per_lane(value, size) if isinstance(value, dict) and key not in INFO_KEYS else value
        for key, value in infos.items()
        if key in INFO_KEYS or isinstance(value, dict) or getattr(value, "shape", ()) == (size,)
    }


def single_envs(envs: object) -> Sequence[Env]:
    """The single environments, where they are in this process."""
    if isinstance(envs, EnvList):
        return envs.envs
    if isinstance(envs, VectorEnvs) and isinstance(inner := envs.env.unwrapped, SyncVectorEnv):
        return inner.envs
    return ()


def refuse_running_statistics(envs: object) -> None:
    """Raise for a wrapper such as NormalizeObservation, among environments of any kind."""
    for env in [envs.env] if isinstance(envs, VectorEnvs) else single_envs(envs):
        require_no_running_statistics(env)
