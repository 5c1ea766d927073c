"""Brings host environments back to a checkpoint, by playing their episodes again."""

import time
from typing import Any

import numpy as np

from tropism.agent.collector import Collector
from tropism.agent.saving import Progress
from tropism.core.types import HostArray
from tropism.envs import rng_state
from tropism.envs.host import EnvList
from tropism.spaces.space import Problem
from tropism.spaces.validation import (
    Reading,
    read_flag,
    read_observation,
    read_reward,
    read_terminal,
)

LONGEST_EPISODE = 20_000
LONGEST_SECONDS = 600.0
"""No episode is played again if it has more steps, or once all together have taken this long."""


class Journal:
    """The origin of each lane's latest episode, and its actions so far."""

    def __init__(self, envs: EnvList, collector: Collector) -> None:
        self._envs, self._collector = envs, collector
        self._actions: list[list[bytes] | None] = [[] for _ in range(envs.size)]
        envs.keep_origins = True

    def started(self, lane: int) -> None:
        self._actions[lane] = []

    def stepped(self, lane: int) -> None:
        if (actions := self._actions[lane]) is not None:
            actions.append(self._collector.last_action(lane).tobytes())
            if len(actions) > LONGEST_EPISODE:
                self._actions[lane] = None

    def progress(self) -> Progress:
        saved: Progress = {"origins": [rng_state.as_json(origin) for origin in self._envs.origins]}
        size = self._collector.learner.problem.actions.size
        for lane, actions in enumerate(self._actions):
            if actions is not None:
                vectors = np.frombuffer(b"".join(actions), np.float32)
                saved[f"actions/{lane}"] = vectors.reshape(-1, size)
        return saved

    def replay(self, progress: Progress) -> dict[int, str]:
        """Returns the lanes that are not back where they were, each with the reason."""
        lost, deadline = {}, time.monotonic() + LONGEST_SECONDS
        for lane in range(self._envs.size):
            actions = progress.get(f"actions/{lane}")
            if "origins" not in progress or actions is None:
                lost[lane] = "their episodes are too long to play again"
            elif reason := self._replay(lane, progress["origins"][lane], actions, deadline):
                lost[lane] = reason
            else:
                self._actions[lane] = [action.tobytes() for action in actions]
        return lost

    def _replay(
        self, lane: int, origin: rng_state.Origin, actions: HostArray, deadline: float
    ) -> str | None:
        collector, differs = self._collector, "they did not repeat their episodes"
        witness = _Witness(collector.learner.problem)
        try:
            self._envs.start_again(lane, origin, witness)
            for action in collector.to_user(actions):
                if witness.ended:
                    return differs
                if time.monotonic() > deadline:
                    return "their episodes take too long to play again"
                self._envs.step_lane(lane, action, witness)
        except Exception as error:  # Such as an action that is illegal where the replay has led.
            return f"{differs} ({type(error).__name__}: {error})"
        assert witness.reading is not None
        same = collector.stands_at(lane, witness.reading, witness.earned, ended=witness.ended)
        return None if same else differs


class _Witness:
    """Listens to one replayed episode."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.reading: Reading | None = None
        self.earned, self.ended = 0.0, False

    def started(self, lane: int, observation: Any, info: Any, mask: Any) -> None:
        self.reading = read_observation(self._problem, observation, info, mask, None)

    def stepped(
        self,
        lane: int,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        mask: Any,
    ) -> None:
        if terminated:
            assert self.reading is not None
            before = self.reading.fields
            self.reading = read_terminal(self._problem, observation, info, mask, before)
        else:
            self.started(lane, observation, info, mask)
        self.earned += read_reward(reward)
        self.ended = read_flag("terminated", terminated) | read_flag("truncated", truncated)
