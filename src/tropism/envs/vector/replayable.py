"""Vector environments in which Tropism resets and steps any one environment, as resuming needs."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector import VectorEnv

from tropism.envs.host import EnvList, Listener, VectorEnvs
from tropism.envs.rng_state import ResetState
from tropism.spaces.validation import TimeStep

Starts = Mapping[int, ResetState | None]
"""By an environment's index, the episode to start, or None for its next one."""


class ReplayableVector(VectorEnvs):
    """A vector with the interface of an `EnvList`, whose environments still run in parallel."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._ended: set[int] = set()
        self.keep_reset_states = False
        self.reset_states: list[ResetState] = [{} for _ in range(self.size)]

    @abc.abstractmethod
    def _reset_some(self, starts: Starts) -> Mapping[int, tuple[ResetState, TimeStep]]:
        """Reset these environments, and return how each episode started and its first step."""

    @abc.abstractmethod
    def _step_some(self, actions: Mapping[int, Any]) -> Mapping[int, TimeStep]:
        """Step these environments, without resetting any."""

    def reset(self, seed: int, listener: Listener) -> None:
        self._start({i: {"seed": seed + i} for i in range(self.size)}, listener)

    def restart(self, listener: Listener) -> None:
        if self._ended:
            self._start(dict.fromkeys(sorted(self._ended)), listener)

    def reset_to(self, env_index: int, state: ResetState | None, listener: Listener) -> None:
        self._start({env_index: state}, listener)

    def step(self, actions: Sequence[Any], listener: Listener) -> None:
        self._step(dict(enumerate(actions)), listener)

    def step_env(self, env_index: int, action: Any, listener: Listener) -> None:
        self._step({env_index: action}, listener)

    def _start(self, starts: Starts, listener: Listener) -> None:
        for env_index, (state, step) in self._reset_some(starts).items():
            listener.started(env_index, step)
            self.reset_states[env_index] = state
            self._ended.discard(env_index)

    def _step(self, actions: Mapping[int, Any], listener: Listener) -> None:
        for env_index, step in self._step_some(actions).items():
            listener.stepped(env_index, step)
            if step.terminated or step.truncated:
                self._ended.add(env_index)


Replayable = EnvList | ReplayableVector
"""The host environments whose episodes can be played again from their reset states."""
