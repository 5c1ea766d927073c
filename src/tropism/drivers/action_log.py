"""Brings host environments back to a checkpoint, by playing their episodes again."""

import time

import numpy as np

from tropism.agent.collector import Collector
from tropism.agent.saving import ResumeState
from tropism.core.types import HostArray
from tropism.envs import rng_state
from tropism.envs.host import EnvList
from tropism.spaces.space import Problem
from tropism.spaces.validation import (
    CheckedObservation,
    TimeStep,
)

LONGEST_EPISODE = 20_000
LONGEST_SECONDS = 600.0
"""No episode is played again if it has more steps, or once all together have taken this long."""


class ActionLog:
    """The origin of each lane's latest episode, and its actions so far."""

    def __init__(self, envs: EnvList, collector: Collector) -> None:
        self._envs, self._collector = envs, collector
        self._actions: list[list[bytes] | None] = [[] for _ in range(envs.size)]
        envs.keep_reset_states = True

    def started(self, env_index: int) -> None:
        self._actions[env_index] = []

    def stepped(self, env_index: int) -> None:
        if (actions := self._actions[env_index]) is not None:
            actions.append(self._collector.last_action(env_index).tobytes())
            if len(actions) > LONGEST_EPISODE:
                self._actions[env_index] = None

    def progress(self) -> ResumeState:
        saved: ResumeState = {
            "origins": [rng_state.as_json(origin) for origin in self._envs.reset_states]
        }
        size = self._collector.learner.problem.actions.size
        for env_index, actions in enumerate(self._actions):
            if actions is not None:
                vectors = np.frombuffer(b"".join(actions), np.float32)
                saved[f"actions/{env_index}"] = vectors.reshape(-1, size)
        return saved

    def replay(self, progress: ResumeState) -> dict[int, str]:
        """Returns the lanes that are not back where they were, each with the reason."""
        lost, deadline = {}, time.monotonic() + LONGEST_SECONDS
        for env_index in range(self._envs.size):
            actions = progress.get(f"actions/{env_index}")
            if "origins" not in progress or actions is None:
                lost[env_index] = "their episodes are too long to play again"
            elif reason := self._replay(
                env_index, progress["origins"][env_index], actions, deadline
            ):
                lost[env_index] = reason
            else:
                self._actions[env_index] = [action.tobytes() for action in actions]
        return lost

    def _replay(
        self, env_index: int, origin: rng_state.ResetState, actions: HostArray, deadline: float
    ) -> str | None:
        collector, differs = self._collector, "they did not repeat their episodes"
        witness = _Witness(collector.learner.problem)
        try:
            self._envs.reset_to(env_index, origin, witness)
            for action in collector.to_user(actions):
                if witness.ended:
                    return differs
                if time.monotonic() > deadline:
                    return "their episodes take too long to play again"
                self._envs.step_env(env_index, action, witness)
        except Exception as error:  # Such as an action that is illegal where the replay has led.
            return f"{differs} ({type(error).__name__}: {error})"
        assert witness.reading is not None
        same = collector.matches(env_index, witness.reading, witness.earned, ended=witness.ended)
        return None if same else differs


class _Witness:
    """Listens to one replayed episode."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.reading: CheckedObservation | None = None
        self.earned, self.ended = 0.0, False

    def stepped(self, env_index: int, step: TimeStep) -> None:
        self.ended = step.check()
        self.earned += step.reward
        self.reading = step.read(self._problem, None, self.reading.fields if self.reading else ())

    started = stepped
