"""Restores host environments to a checkpoint by replaying the actions of their episodes."""

import time

import numpy as np

from tropism.agent.collector import Collector
from tropism.agent.saving import ResumeState
from tropism.core.types import HostArray
from tropism.envs.rng_state import ResetState, as_json
from tropism.envs.vector.replayable import Replayable
from tropism.spaces.problem import Problem
from tropism.spaces.validation import CheckedObservation, TimeStep

LONGEST_EPISODE = 20_000
LONGEST_SECONDS = 600.0
"""An episode is not replayed if it has more steps, or once all replays have taken this long."""

MISMATCH = "they did not repeat their episodes"
TOO_LONG = "their episodes are too long to play again"
TOO_SLOW = "their episodes take too long to play again"


class ActionLog:
    """The reset state of each environment's latest episode, and its actions so far."""

    def __init__(self, envs: Replayable, collector: Collector) -> None:
        self._envs, self._collector = envs, collector
        self._actions: list[list[bytes] | None] = [[] for _ in range(envs.size)]
        envs.keep_reset_states = True

    def started(self, env: int) -> None:
        self._actions[env] = []

    def stepped(self, env: int) -> None:
        if (actions := self._actions[env]) is not None:
            actions.append(self._collector.last_action(env).tobytes())
            if len(actions) > LONGEST_EPISODE:
                self._actions[env] = None

    def resume_state(self) -> ResumeState:
        saved: ResumeState = {"origins": [as_json(x) for x in self._envs.reset_states]}
        size = self._collector.learner.problem.actions.size
        for env, actions in enumerate(self._actions):
            if actions is not None:
                vectors = np.frombuffer(b"".join(actions), np.float32)
                saved[f"actions/{env}"] = vectors.reshape(-1, size)
        return saved

    def replay(self, saved: ResumeState) -> dict[int, str]:
        """Replay the saved episodes. Return the environments that failed, each with the reason."""
        failures, deadline = {}, time.monotonic() + LONGEST_SECONDS
        for env in range(self._envs.size):
            actions = saved.get(f"actions/{env}")
            if "origins" not in saved or actions is None:
                failures[env] = TOO_LONG
            elif reason := self._replay(env, saved["origins"][env], actions, deadline):
                failures[env] = reason
            else:
                self._actions[env] = [action.tobytes() for action in actions]
        return failures

    def _replay(self, env: int, start: ResetState, actions: HostArray, until: float) -> str | None:
        """Replay one episode. Return None if it reaches the saved state, or else the reason."""
        collector = self._collector
        episode = _ReplayedEpisode(collector.learner.problem)
        try:
            self._envs.reset_to(env, start, episode)
            for action in collector.to_user(actions):
                if episode.ended:
                    return MISMATCH
                if time.monotonic() > until:
                    return TOO_SLOW
                self._envs.step_env(env, action, episode)
        except Exception as error:  # Such as an action that is illegal in a diverged replay.
            return f"{MISMATCH} ({type(error).__name__}: {error})"
        assert episode.checked is not None
        same = collector.matches(env, episode.checked, episode.total, ended=episode.ended)
        return None if same else MISMATCH


class _ReplayedEpisode:
    """A listener that keeps the latest observation and the return of a replayed episode."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.checked: CheckedObservation | None = None
        self.total, self.ended = 0.0, False

    def stepped(self, env: int, step: TimeStep) -> None:
        self.ended = step.check()
        self.total += step.reward
        self.checked = step.read(self._problem, None, self.checked.fields if self.checked else ())

    started = stepped
