"""Trains a learner on recorded episodes, for `Agent.experience`."""

import math
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from tropism.agent import update
from tropism.agent.learner import Learner
from tropism.data.episodes import EpisodeBatch
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.utils.errors import TropismError
from tropism.utils.signals import uninterrupted


class OfflineQueue:
    """The recorded episodes that were added since the last update.

    An algorithm with a replay stores them immediately, and takes their gradient steps later. For
    any other algorithm they are queued here.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.queued: list[EpisodeBatch] = []
        self._new_steps = self._new_slots = 0

    def add(self, episodes: EpisodeBatch) -> None:
        learner = self._learner
        learner.require_bound_schedules()
        if not learner.algorithm.uses_replay:
            self.queued.append(episodes)
            learner.steps += len(episodes.steps.reward)
        else:
            batch = self._to_trajectory(episodes)
            slots = learner.problem.envs * ((batch.valid.sum(0) + batch.first.sum(0)).max() + 1)
            slots += self._new_slots
            capacity = learner.state.replay.capacity // (1 + learner.relabelled_copies)
            if slots > capacity:
                raise TropismError(
                    f"replay_capacity={capacity} cannot hold the "
                    f"episodes since the last update. Raise it to at least {slots}, or give fewer."
                )
            self._new_slots = slots
            learner.replace_settings(learner.requested.for_recorded_steps())
            for rollout in self._rollouts(batch):
                self._new_steps += self._learn(rollout, MetricsAccumulator(), 0)
        learner.masked.update(episodes.masked)

    def store(self, episodes: EpisodeBatch) -> None:
        """Put episodes into the replay, without counting their steps or learning from them."""
        learner = self._learner
        with uninterrupted():
            for rollout in self._rollouts(self._to_trajectory(episodes)):
                steps = learner.make_room(rollout)
                learner.run(update.store_in_place, learner.schedule_table, steps)

    def learn_from_queue(self, accumulator: MetricsAccumulator) -> None:
        """Learn from the queued episodes. On-policy, they form one batch, so that none is stale."""
        if self.queued:
            joined = self._to_trajectory(EpisodeBatch.concatenate(self.queued))
            self.queued = []
            self._learner.steps -= int(joined.valid.sum())  # `_learn` counts them again.
            for batch in (
                [joined] if self._learner.algorithm.learns_on_policy else self._rollouts(joined)
            ):
                self._learn(batch, accumulator, None)

    def learn_from_replay(
        self, gradient_steps: int | None, min_updates: int, accumulator: MetricsAccumulator
    ) -> None:
        """Take gradient steps on the replay, by default in proportion to the new steps."""
        learner, settings = self._learner, cast(Any, self._learner.algorithm)
        if not learner.state.replay.filled.any():
            if gradient_steps:
                raise TropismError("The replay is empty. Give it episodes with agent.experience.")
            return
        updates = math.ceil(self._new_steps / settings.update_every)
        left = gradient_steps or max(updates, min_updates) * settings.gradient_steps
        self._new_steps = self._new_slots = 0
        carry_size = learner.flattened_actor.tree().carry_size
        empty = zero_trajectory(learner.problem, learner.rollout_shape, carry_size, np)
        while left:
            count = min(left, settings.gradient_steps)
            self._learn(empty.replace(log_prob=None), accumulator, count)
            left -= count

    def _to_trajectory(self, episodes: EpisodeBatch) -> Any:
        """Arrange episodes as a trajectory with a column for each environment, and add carries."""
        length, envs = self._learner.rollout_shape
        batch, actor = episodes.to_trajectory(envs, length), self._learner.actor
        if actor.state_size:
            return batch.replace(carry=np.asarray(actor.carries(batch)))
        return batch.replace(carry=np.zeros((*batch.valid.shape, actor.carry_size), np.float32))

    def _rollouts(self, batch: Trajectory) -> Iterator[Trajectory]:
        length = self._learner.rollout_shape[0]
        for start in range(0, int(batch.valid.sum(0).max()), length):
            yield jax.tree.map(lambda x, start=start: x[start : start + length], batch)

    def _learn(
        self, batch: Trajectory, accumulator: MetricsAccumulator, gradient_steps: int | None
    ) -> int:
        steps = int(batch.valid.sum())
        with uninterrupted():
            self._learner.steps += steps
            self._learner.learn(batch, accumulator, gradient_steps)
        return steps
