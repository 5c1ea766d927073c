"""One interface for single and vector Gymnasium environments, in which every reset is explicit."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from tropism.envs.rng_state import ResetState
from tropism.envs.seeding import Seeder
from tropism.envs.wrappers import explain_old_interface, require_no_running_statistics
from tropism.spaces.masks import find_mask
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


class VectorEnvs(abc.ABC):
    """The environments of a vector environment, with the methods of `HostEnvs`."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.size = env.num_envs
        # Some vectors have only the spaces of one environment.
        self.observation_space = getattr(env, "single_observation_space", env.observation_space)
        self.action_space = getattr(env, "single_action_space", env.action_space)
        self.env = env
        self.repeatable = False

    @abc.abstractmethod
    def reset(self, seed: int, listener: Listener) -> None: ...

    @abc.abstractmethod
    def step(self, actions: Sequence[Any], listener: Listener) -> None: ...

    @abc.abstractmethod
    def restart(self, listener: Listener) -> None: ...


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
