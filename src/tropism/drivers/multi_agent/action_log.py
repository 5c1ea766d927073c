"""Restores environments of several agents to a checkpoint, by replaying their episodes."""

import collections
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tropism.agent.saving import ResumeState
from tropism.core.types import HostArray
from tropism.drivers import action_log
from tropism.drivers.multi_agent.collector import TeamCollector
from tropism.envs.multi_agent.batch import JointEnvs
from tropism.envs.multi_agent.joint import TURN
from tropism.envs.rng_state import ResetState, as_json


class TeamActionLog:
    """Every column's actions, as far back as the start of the longest episode in progress."""

    def __init__(self, envs: JointEnvs, collector: TeamCollector) -> None:
        self._envs, self._collector = envs, collector
        self._tables = collections.deque[list[HostArray]](maxlen=action_log.LONGEST_EPISODE)

    def stepped(self, tables: list[HostArray]) -> None:
        self._tables.append(tables)
        while len(self._tables) > max(self._collector.lengths):
            self._tables.popleft()

    def resume_state(self) -> ResumeState:
        saved: ResumeState = {"origins": [as_json(x) for x in self._envs.reset_states]}
        by_group = zip(*self._tables, strict=True)
        return saved | {f"actions/{g}": np.stack(tables) for g, tables in enumerate(by_group)}

    def replay(
        self, saved: ResumeState, returns: list[float], ended: Mapping[int, Any]
    ) -> dict[int, str]:
        """Replay the saved episodes. Return the environments that failed, each with the reason."""
        by_group = (saved.get(f"actions/{g}", ()) for g in range(len(self._collector.groups)))
        self._tables.extend(map(list, zip(*by_group, strict=True)))
        failures, deadline = {}, time.monotonic() + action_log.LONGEST_SECONDS
        for env, start in enumerate(saved["origins"]):
            if ended.get(env) is not None:  # Its next episode depends on nothing before it.
                continue
            try:
                reason = self._replay(env, start, returns[env], env in ended, deadline)
            except Exception as error:  # Such as an action that is illegal in a diverged replay.
                reason = f"{action_log.MISMATCH} ({type(error).__name__}: {error})"
            if reason:
                failures[env] = reason
        return failures

    def _replay(
        self, env: int, start: ResetState, total: float, ended: bool, until: float
    ) -> str | None:
        collector, length, replayed = self._collector, self._collector.lengths[env], 0.0
        if length > len(self._tables):
            return action_log.TOO_LONG
        step = self._envs.reset({env: start})[env]
        for tables in list(self._tables)[len(self._tables) - length :]:
            if step is None or step.terminated or step.truncated:
                return action_log.MISMATCH
            if time.monotonic() > until:
                return action_log.TOO_SLOW
            step = self._envs.step(collector.to_user(tables, {env: step.observation}))[env]
            replayed += step.reward if step else 0.0
        if step is None or (replayed, bool(step.terminated or step.truncated)) != (total, ended):
            return action_log.MISMATCH
        return None if collector.matches(env, step.info[TURN]) else action_log.MISMATCH
