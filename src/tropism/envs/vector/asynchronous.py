"""Runs each environment of an `AsyncVectorEnv` in its process just as it would run in this one.

The vector's own `step` moves all environments together, and resets them without a seed. So each
process gets an `EnvList` of its one environment, which the vector's `call` reaches.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from tropism.envs.host import EnvList
from tropism.envs.rng_state import ResetState
from tropism.envs.vector.replayable import ReplayableVector, Starts
from tropism.spaces.validation import TimeStep

_ATTRIBUTE = "tropism_stepper"


class AsyncEnvs(ReplayableVector):
    """An `AsyncVectorEnv` without vector wrappers, in any autoreset mode."""

    env: AsyncVectorEnv

    def __init__(self, env: AsyncVectorEnv) -> None:
        super().__init__(env)
        env.set_attr(_ATTRIBUTE, [_Stepper(env_index) for env_index in range(self.size)])
        self.attached = all(env.call(_ATTRIBUTE, "attach"))
        """Whether every process found its environment, as it may not with a custom `worker`."""

    def _reset_some(self, starts: Starts) -> Mapping[int, tuple[ResetState, TimeStep]]:
        results = self.env.call(_ATTRIBUTE, "reset", starts, self.keep_reset_states)
        return {env_index: results[env_index] for env_index in starts}

    def _step_some(self, actions: Mapping[int, Any]) -> Mapping[int, TimeStep]:
        results = self.env.call(_ATTRIBUTE, "step", actions)
        return {env_index: results[env_index] for env_index in actions}


class _Stepper:
    """Lives in one process of the vector, and serves the requests that name its index."""

    def __init__(self, env_index: int) -> None:
        self._index = env_index

    def __call__(self, request: str, *arguments: Any) -> Any:
        if request != "attach":
            wanted = self._index in arguments[0]
            return getattr(self, f"_{request}")(*arguments) if wanted else None
        # Gymnasium does not pass the environment to an attribute that it calls.
        caller = getattr(inspect.currentframe(), "f_back", None)
        env = caller and caller.f_locals.get("env")
        if isinstance(env, gymnasium.Env):
            self._envs = EnvList([env])
        return isinstance(env, gymnasium.Env)

    def _reset(self, starts: Starts, keep_reset_states: bool) -> tuple[ResetState, TimeStep]:
        self._envs.keep_reset_states = keep_reset_states
        self._envs.reset_to(0, starts[self._index], latest := _Latest())
        return self._envs.reset_states[0], latest.step

    def _step(self, actions: Mapping[int, Any]) -> TimeStep:
        self._envs.step_env(0, actions[self._index], latest := _Latest())
        return latest.step


class _Latest:
    """A listener that keeps one step, until the process sends it."""

    step: TimeStep

    def stepped(self, env_index: int, step: TimeStep) -> None:
        self.step = step

    started = stepped
