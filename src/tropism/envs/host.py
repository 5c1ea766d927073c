"""Gymnasium environments, single or vector, behind one interface that never resets by surprise."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.envs.rng_state import Origin
from tropism.envs.seeding import Seeder
from tropism.envs.wrappers import explain_old_interface, require_no_running_statistics
from tropism.spaces.masks import INFO_KEYS, find_mask
from tropism.spaces.validation import STEP, require_result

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


def masker_of(env: Env) -> Callable[[], Any] | None:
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
        self._maskers = [masker_of(env) for env in envs]
        self._ended: list[int] = []
        self._seeders = [Seeder(env) for env in envs]
        self.repeatable = self.keep_origins = False
        self.origins: list[Origin] = [{} for _ in envs]
        """Of each lane's latest episode. It is whole only with `keep_origins`."""

    def reset(self, seed: int, listener: Listener) -> None:
        for lane in range(self.size):
            self.start_again(lane, {"seed": seed + lane}, listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        for lane, action in enumerate(actions):
            self.step_lane(lane, action, listener)

    def step_lane(self, lane: int, action: Any, listener: Listener) -> None:
        try:
            result = self.envs[lane].step(action)
        except ValueError as error:
            explain_old_interface(error)
            raise
        if type(result) is not tuple or len(result) != 5:  # The usual case spares a call.
            require_result(result, "step", STEP)
        observation, reward, terminated, truncated, info = result
        ask = self._maskers[lane]  # It need not work once an episode has terminated.
        mask = None if ask is None or terminated else find_mask(observation, info, ask)
        listener.stepped(lane, observation, reward, terminated, truncated, info, mask)
        if terminated or truncated:
            self._ended.append(lane)

    def restart(self, listener: Listener) -> None:
        while self._ended:
            self._start(self._ended[0], None, listener)

    def start_again(self, lane: int, origin: Origin, listener: Listener) -> None:
        """Start the episode of this origin, whatever the lane has done so far."""
        self._start(lane, origin, listener)

    def _start(self, lane: int, origin: Origin | None, listener: Listener) -> None:
        """Without an origin, the lane's next episode starts."""
        seeder = self._seeders[lane]
        if origin is None:
            origin, (observation, info) = seeder.follow(
                self.origins[lane], replayable=self.keep_origins
            )
        else:
            observation, info = seeder.start(origin)
        listener.started(lane, observation, info, find_mask(observation, info, self._maskers[lane]))
        self.origins[lane] = origin
        if lane in self._ended:
            self._ended.remove(lane)


class Vector:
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
        for lane in np.flatnonzero(~dummy).tolist():
            if self._mode is AutoresetMode.SAME_STEP and self._ended[lane]:
                observation, info, mask = *self._final(infos, lane), None
            else:
                observation, info, mask = self._seen(lane, ask=not terminated[lane])
            ends = terminated[lane], truncated[lane]
            listener.stepped(lane, observation, rewards[lane], *ends, info, mask)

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

    def _seen(self, lane: int, *, ask: bool = True) -> tuple[Any, Any, Any]:
        observations, infos, maskers = self._latest
        observation, info = _row(observations, lane), self._info(infos, lane)
        return observation, info, find_mask(observation, info, maskers[lane] if ask else None)

    def _final(self, infos: Any, lane: int) -> tuple[Any, Any]:
        if isinstance(infos, list):
            return infos[lane]["final_obs"], infos[lane].get("final_info", {})
        return infos["final_obs"][lane], self._info(infos.get("final_info", {}), lane)

    def _info(self, infos: Any, lane: int) -> Any:
        """Under DictInfoToList, `infos` is a list with one dict for each lane."""
        return infos[lane] if isinstance(infos, list) else _row(_per_lane(infos, self.size), lane)

    def _start(self, lanes: Any, listener: Listener) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            listener.started(lane, *self._seen(lane))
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
        singles = [masker_of(single) for single in inner.envs] if local else [None] * env.num_envs
        return lambda: singles

    def maskers() -> Sequence[Any]:
        batch = functools.cache(fetch)
        return [lambda lane=lane: _row(batch(), lane) for lane in range(env.num_envs)]

    return maskers


def _row(batch: Any, lane: int) -> Any:
    """One lane of a batched value, without the keys that Gymnasium flags as absent for it."""
    if isinstance(batch, Mapping):
        flags = {key: batch[f"_{key}"] for key in batch if f"_{key}" in batch}
        hidden = {f"_{key}" for key in flags} | {key for key in flags if not flags[key][lane]}
        return {key: _row(part, lane) for key, part in batch.items() if key not in hidden}
    if isinstance(batch, tuple):
        return tuple(_row(part, lane) for part in batch)
    return None if batch is None else batch[lane]


def _per_lane(infos: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The masks, and what has one number for each lane. Other entries may be of any form."""
    return {
        key: _per_lane(value, size) if isinstance(value, dict) and key not in INFO_KEYS else value
        for key, value in infos.items()
        if key in INFO_KEYS or isinstance(value, dict) or getattr(value, "shape", ()) == (size,)
    }


def singles_of(envs: object) -> Sequence[Env]:
    """The single environments, where they are in this process."""
    if isinstance(envs, EnvList):
        return envs.envs
    if isinstance(envs, Vector) and isinstance(inner := envs.env.unwrapped, SyncVectorEnv):
        return inner.envs
    return ()


def refuse_running_statistics(envs: object) -> None:
    """Raise for a wrapper such as NormalizeObservation, among environments of any kind."""
    for env in [envs.env] if isinstance(envs, Vector) else singles_of(envs):
        require_no_running_statistics(env)
