"""Acts on the host and records what happens, for the user's own loop and the host driver alike."""

import math
import warnings
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from tropism.agent.saving import ResumeState
from tropism.agent.update import Counters
from tropism.core.flattened import Flattened
from tropism.core.types import HostArray
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.metrics.accumulator import EpisodeStats, MetricsAccumulator
from tropism.metrics.info import InfoCounter
from tropism.policy.host import HostActor
from tropism.spaces.space import Problem
from tropism.spaces.validation import (
    CheckedObservation,
    TimeStep,
    locate_error,
)
from tropism.storage.naming import name_arrays
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.signals import uninterrupted

_SPARE_ROWS = 2
"""For a full lane's next observation, and for the carry after a step in progress."""

_NOISE_AT_ONCE = 4096

_UNMASKED_END = (
    "An episode was truncated without an action mask for its final observation, so the estimate of "
    "what follows counts every action as legal. Give the mask there too; in your own loop, pass "
    "info or mask= to observe."
)


class LearnerInterface(Protocol):
    """Whom a collector works for: the learner, or in a worker its stand-in."""

    problem: Problem
    steps: int
    rollouts: int
    masked: set[str]

    @property
    def rollout_shape(self) -> tuple[int, int]: ...
    @property
    def reads_next_mask(self) -> bool: ...
    @property
    def flattened_actor(self) -> Flattened: ...
    @property
    def counters(self) -> Counters: ...
    def env_seed(self) -> int: ...
    def learn(self, trajectory: Trajectory, accumulator: MetricsAccumulator) -> None: ...


class EnvShard(NamedTuple):
    """Where a collector's lanes stand among all of a learner's."""

    first: int = 0
    stale: bool = False
    """Whether they may act under an earlier policy than the one that learns from them."""


class Collector:
    """Fills one rollout at a time. Each environment has a column, its lane, and its own pace.

    Row `filled[lane]` holds the lane's step in progress. It counts only once its outcome has passed
    every check. Whatever comes from an environment is copied at once.
    """

    def __init__(
        self, learner: LearnerInterface, lanes: int, share: EnvShard, *, together: bool
    ) -> None:
        """With `together` all lanes act at once, and otherwise one at a time."""
        self.learner, self._first = learner, share.first
        self.length = learner.rollout_shape[0]
        self.filled = [0] * lanes
        self.accumulator = MetricsAccumulator()
        self._lanes = np.arange(lanes)
        self._returns = [0.0] * lanes
        self._ages = [0] * lanes
        self._last_returns: list[float | None] = [None] * lanes
        """Of an episode that has ended, until the next begins."""
        self._info = InfoCounter(lanes)
        self._cuts = 0
        scored = share.stale
        self._act = HostActor(
            learner.flattened_actor, lanes if together else 1, noisy=True, scored=scored
        )
        shape = self.length + _SPARE_ROWS, lanes
        rows: Any = zero_trajectory(learner.problem, shape, self._act.carry_size, np)
        rows.mask[:] = rows.next_mask[:] = rows.first[0] = True
        self._rows = rows if scored else rows.replace(log_prob=None)
        self._arrays, self._structure = jax.tree.flatten(self._rows)
        self._fields = list(rows.observation.values())
        self._next_fields = list(rows.next_observation.values())
        self._steps = np.arange(len(rows.valid))[:, None]
        self._drawn = range(0)
        """The rollouts whose noise has been drawn."""
        self._draw_noise()

    def _begin_rollout(self) -> None:
        """Each lane's step in progress moves to the top."""
        rows, filled = self._rows, self.filled
        in_progress: Any = slice(filled[0], filled[0] + _SPARE_ROWS)
        if min(filled) < max(filled):
            in_progress = np.add.outer(range(_SPARE_ROWS), filled), self._lanes
        for array in self._arrays:
            array[:_SPARE_ROWS] = array[in_progress]
            array[_SPARE_ROWS:].fill(array is rows.mask or array is rows.next_mask)
        self.filled = [0] * len(filled)
        self._draw_noise()

    def _draw_noise(self) -> None:
        """For all of the learner's lanes, so that each gets the same wherever it runs."""
        rollout, shape = self.learner.rollouts, (*self.learner.rollout_shape, self._act.noise_size)
        if rollout not in self._drawn:
            self._drawn = range(rollout, rollout + _NOISE_AT_ONCE // (math.prod(shape) + 1) + 1)
            clock = self.learner.counters._replace(rollouts=np.array(self._drawn).astype(np.uint32))
            self._noises = clock.noise(shape, np)[:, :, self._first :][:, :, : len(self.filled)]
        self._noise = self._noises[rollout - self._drawn.start]

    def read(self, env_index: int, step: TimeStep) -> CheckedObservation:
        """Check an observation that needs an action."""
        learner = self.learner
        try:
            return step.read(learner.problem, learner.masked, ())
        except TropismError as error:
            raise locate_error(error, self._first + env_index, self._ages[env_index]) from None

    def show(self, env_index: int, reading: CheckedObservation) -> None:
        """Make the reading what the lane's next action answers."""
        row = self.filled[env_index], env_index
        for i, field in enumerate(reading.fields):
            self._fields[i][row] = field
        if reading.mask is not None:  # Masks start all legal, and once given cannot be left out.
            self._rows.mask[row] = reading.mask
            self.learner.masked.update(reading.masked)
        self._last_returns[env_index] = None

    def amend(self, env_index: int, reading: CheckedObservation) -> None:
        """Give the lane's last step the mask that came only with the request for its next."""
        if reading.mask is not None and self._ages[env_index] and self.filled[env_index]:
            self._rows.next_mask[self.filled[env_index] - 1, env_index] = reading.mask

    def act(self, lanes: slice = slice(None)) -> list[Any]:
        """Actions in the user's form for these lanes, none of which may be full."""
        rows, filled = self._rows, self.filled[lanes]
        level = filled.count(filled[0]) == len(filled)  # Then plain slices do, which are quicker.
        at: Any = (filled[0], lanes) if level else (np.array(filled), self._lanes[lanes])
        if (actor := self.learner.flattened_actor) is not self._act.actor:
            self._act.adopt(actor)
        fields, mask = [x[at] for x in self._fields], rows.mask[at] if self.learner.masked else None
        carry, action, *score = self._act(rows.carry[at], fields, mask, self._noise[at])
        rows.action[at] = action
        if score:
            rows.log_prob[at] = score[0]
        if carry.size:
            rows.carry[at[0] + 1, at[1]] = carry
        return self._act.to_user(action)

    def to_user(self, actions: HostArray) -> list[Any]:
        return self._act.to_user(actions)

    def pending_action(self, env_index: int) -> Any:
        """What `act` last returned for a lane that has not taken the step."""
        return self.to_user(self._rows.action[self.filled[env_index], env_index][None])[0]

    def last_action(self, env_index: int) -> HostArray:
        """The vector of the step just recorded."""
        return self._rows.action[self.filled[env_index] - 1, env_index]

    def record(self, env_index: int, step: TimeStep, *, acts_next: bool = True) -> None:
        """Complete the lane's step.

        With `acts_next`, the observation is the one to act on next, unless it is final.
        """
        learner, rows, accumulator = self.learner, self._rows, self.accumulator
        row = self.filled[env_index], env_index
        try:
            done = step.check()
            before = [field[row] for field in self._fields] if done else ()
            reading = step.read(learner.problem, learner.masked if acts_next else None, before)
        except TropismError as error:
            raise locate_error(error, self._first + env_index, self._ages[env_index] + 1) from None
        reward, goes_on = step.reward, acts_next and not done
        bootstraps = done and not step.terminated and learner.reads_next_mask
        if bootstraps and learner.masked.difference(reading.masked):
            warnings.warn(_UNMASKED_END, TropismWarning, stacklevel=1)

        following = row[0] + 1, env_index
        for i, field in enumerate(reading.fields):
            self._next_fields[i][row] = field
            if goes_on:
                self._fields[i][following] = field
        if reading.mask is not None:
            rows.next_mask[row] = reading.mask
            if goes_on:
                rows.mask[following] = reading.mask
            learner.masked.update(reading.masked)
        rows.reward[row] = reward
        self.filled[env_index] += 1
        self._ages[env_index] += 1
        self._returns[env_index] += reward
        learner.steps += 1
        accumulator.steps += 1
        accumulator.rewards += reward
        if step.info:
            self._info.add(env_index, step.info, done, accumulator)
        if done:
            earned, age = self._returns[env_index], self._ages[env_index]
            self._last_returns[env_index] = earned
            rows.terminated[row], rows.truncated[row] = step.terminated, step.truncated
            accumulator.add_episodes(EpisodeStats(1, earned, age, 0.0, step.terminated, age))
            self._info.end_episode(env_index, accumulator)
            self._forget(env_index)

    def cut(self, env_index: int) -> None:
        """End the lane's episode after its last recorded step, as a time limit would.

        The next action gets other noise, or an action that ruins the simulator would be repeated.
        """
        self._cuts += 1
        if self.filled[env_index] < self.length:
            clock = self.learner.counters
            entropy = [
                *clock.seed.tolist(),
                self.learner.rollouts,
                self._first + env_index,
                self._cuts,
            ]
            noise = self._noise[self.filled[env_index], env_index]
            noise[:] = np.random.default_rng(entropy).uniform(2.0**-24, 1 - 2.0**-24, noise.shape)
        if self._ages[env_index] and self.filled[env_index]:
            self._rows.truncated[self.filled[env_index] - 1, env_index] = True
        self._forget(env_index)

    def _forget(self, env_index: int) -> None:
        self._ages[env_index], self._returns[env_index] = 0, 0.0
        self._info.flags[env_index].clear()
        row = self.filled[env_index], env_index
        self._rows.first[row], self._rows.carry[row] = True, 0.0

    def flush(self) -> None:
        """Learn from the rows so far, if any. The rest are padding."""
        if any(self.filled):
            np.less(self._steps, self.filled, out=self._rows.valid)
            # Copies, because JAX may go on sharing their memory.
            rows = jax.tree.unflatten(
                self._structure, [x[: self.length].copy() for x in self._arrays]
            )
            with uninterrupted():
                try:
                    self.learner.learn(rows, self.accumulator)
                finally:
                    self._begin_rollout()
            self._info.warn_once()

    def take_accumulator(self) -> MetricsAccumulator:
        accumulator, self.accumulator = self.accumulator, MetricsAccumulator()
        return accumulator

    def progress(self) -> ResumeState:
        """The unfinished rollout. Its noise follows from the learner's clock."""
        used = max(self.filled) + _SPARE_ROWS
        return {
            **{f"rollout/{name}": x[:used] for name, x in name_arrays(self._rows).items()},
            "filled": self.filled,
            "ages": self._ages,
            "returns": self._returns,
            "last_returns": self._last_returns,
            "tally": vars(self.accumulator),
            "info": vars(self._info),
            "cuts": self._cuts,
        }

    def restore(self, progress: ResumeState) -> bool:
        """Whether the checkpoint had a rollout that fits. If not, nothing has changed."""
        rows = name_arrays(self._rows)
        saved = [progress.get(f"rollout/{name}") for name in rows]
        pairs = list(zip(rows.values(), saved, strict=True))
        if any(x is None or ours[: len(x)].shape != x.shape for ours, x in pairs):
            return False
        for ours, x in zip(self._arrays, saved, strict=True):
            ours[: len(x)] = x  # type: ignore[arg-type]
        self.filled, self._ages = progress["filled"], progress["ages"]
        self._returns, self._last_returns = progress["returns"], progress["last_returns"]
        self.accumulator = MetricsAccumulator.from_json(progress["tally"])
        vars(self._info).update(progress["info"])
        self._cuts = progress["cuts"]
        return True

    def matches(
        self, env_index: int, reading: CheckedObservation, earned: float, *, ended: bool
    ) -> bool:
        """Whether a replayed episode has come to what the lane last saw, with the same return."""
        if ended or self._last_returns[env_index] is not None:
            return ended and earned == self._last_returns[env_index]
        row, leaves = (self.filled[env_index], env_index), self.learner.problem.observations.leaves
        pairs = [] if reading.mask is None else [(self._rows.mask[row], reading.mask)]
        for leaf, ours, x in zip(leaves, self._fields, reading.fields, strict=True):
            wide = leaf.stored_shape != leaf.shape  # Its nearest float32 is proof enough.
            pairs.append((ours[row][..., 0], x[..., 0]) if wide else (ours[row], x))
        return earned == self._returns[env_index] and all(
            np.array_equal(ours, x.astype(ours.dtype)) for ours, x in pairs
        )
