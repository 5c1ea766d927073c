"""Steps several joint environments by index, and returns their results."""

from collections.abc import Mapping
from typing import Any, Protocol

from tropism.envs.host import EnvList
from tropism.envs.multi_agent.joint import TURN
from tropism.envs.rng_state import ResetState
from tropism.spaces.validation import TimeStep

Results = dict[int, TimeStep | None]
"""The result for each environment that was called. None stands for a simulator that crashed."""


class JointEnvs(Protocol):
    """Environments of several agents, in this process or in workers."""

    size: int
    reads_state: bool
    """Whether each result's `Turn` has the environment's state, unless the episode terminated."""
    reset_states: list[ResetState]

    @property
    def restarts(self) -> int | None:
        """The restarts of simulators and workers, or None without workers."""

    def reset(self, states: Mapping[int, ResetState | None]) -> Results:
        """Start the episode that each state describes, or with None the environment's next."""

    def step(self, actions: Mapping[int, Any]) -> Results: ...


class LocalJointEnvs:
    """The environments of this process."""

    restarts = None

    def __init__(self, envs: EnvList, *, resumable: bool) -> None:
        self._envs, self.size, self.reads_state = envs, envs.size, False
        self.reset_states, envs.keep_reset_states = envs.reset_states, resumable

    def reset(self, states: Mapping[int, ResetState | None]) -> Results:
        self._results: Results = dict.fromkeys(states)
        for index, state in states.items():
            self._envs.reset_to(index, state, self)
        return self._results

    def step(self, actions: Mapping[int, Any]) -> Results:
        self._results = dict.fromkeys(actions)
        for index, action in actions.items():
            self._envs.step_env(index, action, self)
        return self._results

    def stepped(self, env_index: int, step: TimeStep) -> None:
        if self.reads_state and not step.terminated:
            joint: Any = self._envs.envs[env_index].unwrapped
            step.info[TURN].state = joint.state()
        self._results[env_index] = step

    started = stepped
