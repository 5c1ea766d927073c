"""Gymnasium environments, single or vector, behind one interface that never resets by surprise."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.core.errors import TropismError
from tropism.core.masks import find_mask
from tropism.core.spaces import MASK_KEY

Env = gymnasium.Env[Any, Any]


class Listener(Protocol):
    """Hears of each event at once, before the environment can overwrite its buffers."""

    def started(self, lane: int, observation: Any, info: Any, mask: Any) -> None: ...

    def stepped(
        self,
        lane: int,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        mask: Any,
    ) -> None: ...


class HostEnvs(Protocol):
    """`size` environments, called lanes. `mask` is set only where `action_masks()` gave it."""

    size: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    def reset(self, seed: int, listener: Listener) -> None:
        """Start an episode in each lane, lane `i` with `seed + i`."""

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        """Take a step in each lane, but for one that uses this call to start an episode."""

    def restart(self, listener: Listener) -> None:
        """Start new episodes where the last step ended them. Call it between two steps."""


def _unpack(result: Any, method: str, fields: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(fields):
        raise TropismError(f"The environment's {method} must return ({', '.join(fields)}).")
    return result


_RESET = ("observation", "info")
_STEP = ("observation", "reward", "terminated", "truncated", "info")


class EnvList:
    """Single environments, stepped in turn."""

    def __init__(self, envs: Sequence[Env]) -> None:
        self.size = len(envs)
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self._envs = envs
        self._maskers = [
            env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
            for env in envs
        ]
        self._ended: list[int] = []

    def reset(self, seed: int, listener: Listener) -> None:
        self._ended.clear()
        for lane in range(self.size):
            self._start(lane, seed + lane, listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        for lane, env in enumerate(self._envs):
            result = _unpack(env.step(actions[lane]), "step", _STEP)
            observation, reward, terminated, truncated, info = result
            mask = self._maskers[lane] and self._ask(lane, observation, info, terminated)
            listener.stepped(lane, observation, reward, terminated, truncated, info, mask)
            if terminated or truncated:
                self._ended.append(lane)

    def restart(self, listener: Listener) -> None:
        for lane in self._ended:
            self._start(lane, None, listener)
        self._ended.clear()

    def _start(self, lane: int, seed: int | None, listener: Listener) -> None:
        observation, info = _unpack(self._envs[lane].reset(seed=seed), "reset", _RESET)
        listener.started(lane, observation, info, self._ask(lane, observation, info, False))

    def _ask(self, lane: int, observation: Any, info: Any, terminated: Any) -> Any:
        """The mask from `action_masks()`, which need not work once an episode has terminated."""
        masker = self._maskers[lane]
        needed = masker is not None and not terminated and find_mask(observation, info) is None
        return masker() if masker and needed else None


class Vector:
    """A vector environment in any of Gymnasium's three autoreset modes."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.size = env.num_envs
        # EnvPool's spaces are those of one environment.
        self.observation_space = getattr(env, "single_observation_space", env.observation_space)
        self.action_space = getattr(env, "single_action_space", env.action_space)
        self._env = env
        # The attribute comes first: Gymnasium writes the metadata into a dict that others share.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._masker = _vector_masker(env)
        self._ended = np.zeros(self.size, bool)

    def reset(self, seed: int, listener: Listener) -> None:
        self._see(*self._env.reset(seed=seed))
        self._start(np.ones(self.size, bool), listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        batch = jax.tree.map(lambda *rows: np.stack(rows), *actions)
        result = _unpack(self._env.step(batch), "step", _STEP)
        observations, rewards, terminated, truncated, infos = result
        self._see(observations, infos)
        dummy = self._ended.copy()  # Only in next-step mode can a lane still be ended here.
        self._start(dummy, listener)
        self._ended = np.logical_or(terminated, truncated) & ~dummy
        for lane in np.flatnonzero(~dummy).tolist():
            observation, info, mask = self._seen(lane)
            if self._mode is AutoresetMode.SAME_STEP and self._ended[lane]:
                observation, mask = infos["final_obs"][lane], None
                info = _mask_info(infos.get("final_info", {}), lane)
            ends = terminated[lane], truncated[lane]
            listener.stepped(lane, observation, rewards[lane], *ends, info, mask)

    def restart(self, listener: Listener) -> None:
        if self._mode is AutoresetMode.NEXT_STEP or not self._ended.any():
            return
        if self._mode is AutoresetMode.DISABLED:
            self._see(*self._env.reset(options={"reset_mask": self._ended.copy()}))
        self._start(self._ended, listener)

    def _see(self, observations: Any, infos: Any) -> None:
        self._latest = observations, infos, self._masker and self._masker()

    def _seen(self, lane: int) -> tuple[Any, Any, Any]:
        observations, infos, masks = self._latest
        observation, info = _row(observations, lane), _mask_info(infos, lane)
        needed = masks is not None and find_mask(observation, info) is None
        return observation, info, _row(masks, lane) if needed else None

    def _start(self, lanes: Any, listener: Listener) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            listener.started(lane, *self._seen(lane))
        self._ended = np.zeros(self.size, bool)


def _vector_masker(env: VectorEnv[Any, Any, Any]) -> Callable[[], Any] | None:
    for owner in (env, env.unwrapped):
        if hasattr(owner, "action_masks"):
            return owner.action_masks
    call = getattr(env.unwrapped, "call", None)
    if call and all(call("has_wrapper_attr", "action_masks")):
        return lambda: list(call("action_masks"))
    return None


def _row(batch: Any, lane: int) -> Any:
    """One lane of a batched value, without the keys that Gymnasium flags as absent for it."""
    if isinstance(batch, Mapping):
        flags = {key: batch[f"_{key}"] for key in batch if f"_{key}" in batch}
        hidden = {f"_{key}" for key in flags} | {key for key in flags if not flags[key][lane]}
        return {key: _row(part, lane) for key, part in batch.items() if key not in hidden}
    if isinstance(batch, tuple):
        return tuple(_row(part, lane) for part in batch)
    return None if batch is None else batch[lane]


def _mask_info(infos: Mapping[str, Any], lane: int) -> dict[str, Any]:
    if MASK_KEY not in infos:
        return {}
    return _row({key: infos[key] for key in (MASK_KEY, f"_{MASK_KEY}") if key in infos}, lane)


class CopyingSteps(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps a final observation safe from the reset that same-step mode runs at once."""

    def step(self, action: Any) -> tuple[Any, ...]:
        result = self.env.step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


def adapt(env: Env | VectorEnv[Any, Any, Any]) -> HostEnvs:
    if type(env) is SyncVectorEnv:  # It adds only cost and dummy steps to its environments.
        return EnvList(env.envs)
    return Vector(env) if isinstance(env, VectorEnv) else EnvList([env])
