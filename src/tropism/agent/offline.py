"""Feeds a learner episodes that it did not act."""

import math
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from tropism.agent.learner import Learner
from tropism.core import schedules
from tropism.data.episodes import EpisodeBatch
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.utils.errors import TropismError
from tropism.utils.signals import uninterrupted


class OfflineQueue:
    """What has been handed over since the last update.

    An algorithm with a replay stores episodes at once, and owes them gradient steps. For any other
    they wait here.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.waiting: list[EpisodeBatch] = []
        self._stored = self._slots = 0

    def add(self, recording: EpisodeBatch) -> None:
        learner = self._learner
        if schedules.unbound(learner.algorithm):
            raise TropismError(schedules.UNBOUND)
        if not learner.algorithm.uses_replay:
            self.waiting.append(recording)
            learner.steps += len(recording.steps.reward)
        else:
            rows = self._laid_out(recording)
            slots = learner.problem.envs * ((rows.valid.sum(0) + rows.first.sum(0)).max() + 1)
            slots += self._slots
            if slots > (capacity := learner.state.replay.capacity):
                raise TropismError(
                    f"replay_capacity={capacity} cannot hold the "
                    f"episodes since the last update. Raise it to at least {slots}, or give fewer."
                )
            self._slots = slots
            for rollout in self._rollouts(rows):
                self._stored += self._feed(rollout, MetricsAccumulator(), 0)
        learner.masked.update(recording.masked)

    def learn_waiting(self, accumulator: MetricsAccumulator) -> None:
        """On-policy, all episodes make one batch, so that none is older than the policy."""
        if self.waiting:
            rows = self._laid_out(EpisodeBatch.joined(self.waiting))
            self.waiting = []
            self._learner.steps -= int(rows.valid.sum())  # Each batch counts its own again.
            whole = self._learner.algorithm.on_policy
            for batch in [rows] if whole else self._rollouts(rows):
                self._feed(batch, accumulator, None)

    def rehearse(
        self, gradient_steps: int | None, least: int, accumulator: MetricsAccumulator
    ) -> None:
        """Learn from the replay. By default, as much as the new episodes have earned."""
        learner, settings = self._learner, cast(Any, self._learner.algorithm)
        if not learner.state.replay.filled.any():
            if gradient_steps:
                raise TropismError("The replay is empty. Give it episodes with agent.experience.")
            return
        earned = math.ceil(self._stored / settings.update_every)
        left, self._stored = gradient_steps or max(earned, least) * settings.gradient_steps, 0
        self._slots = 0
        nothing = zero_trajectory(learner.problem, learner.rollout_shape, self._carry_size, np)
        while left:
            count = min(left, settings.gradient_steps)
            self._feed(nothing.replace(log_prob=None), accumulator, count)
            left -= count

    @property
    def _carry_size(self) -> int:
        return self._learner.flattened_actor.tree().carry_size

    def _laid_out(self, recording: EpisodeBatch) -> Any:
        length, envs = self._learner.rollout_shape
        rows, actor = recording.to_trajectory(envs, length), self._learner.actor
        if actor.backbone.carry_size:
            return rows.replace(carry=np.asarray(actor.carries(rows)))
        return rows.replace(carry=np.zeros((*rows.valid.shape, actor.carry_size), np.float32))

    def _rollouts(self, rows: Trajectory) -> Iterator[Trajectory]:
        length = self._learner.rollout_shape[0]
        for start in range(0, int(rows.valid.sum(0).max()), length):
            yield jax.tree.map(lambda x, start=start: x[start : start + length], rows)

    def _feed(
        self, rows: Trajectory, accumulator: MetricsAccumulator, gradient_steps: int | None
    ) -> int:
        steps = int(rows.valid.sum())
        with uninterrupted():
            self._learner.steps += steps
            self._learner.learn(rows, accumulator, gradient_steps)
        return steps
