"""Acts on the host and records what happens, for the user's own loop and the host driver alike."""

import math
import warnings
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from tropism.agent.saving import Progress
from tropism.agent.update import Clock
from tropism.core.flattened import Bare
from tropism.core.types import HostArray
from tropism.data.trajectory import Trajectory, blank_trajectory
from tropism.metrics.accumulator import Episodes, Tally
from tropism.metrics.info import InfoCounter
from tropism.policy.host import HostActor
from tropism.spaces.leaf import Box
from tropism.spaces.space import Problem
from tropism.spaces.validation import (
    Reading,
    located,
    read_flag,
    read_observation,
    read_reward,
    read_terminal,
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


class Client(Protocol):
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
    def bare_actor(self) -> Bare: ...
    @property
    def clock(self) -> Clock: ...
    def env_seed(self) -> int: ...
    def learn(self, trajectory: Trajectory, tally: Tally) -> None: ...


class Share(NamedTuple):
    """Where a collector's lanes stand among all of a learner's."""

    first: int = 0
    stale: bool = False
    """Whether they may act under an earlier policy than the one that learns from them."""


class Collector:
    """Fills one rollout at a time. Each environment has a column, its lane, and its own pace.

    Row `filled[lane]` holds the lane's step in progress. It counts only once its outcome has passed
    every check. Whatever comes from an environment is copied at once.
    """

    def __init__(self, learner: Client, lanes: int, share: Share, *, together: bool) -> None:
        """With `together` all lanes act at once, and otherwise one at a time."""
        self.learner, self._first = learner, share.first
        self.length = learner.rollout_shape[0]
        self.filled = [0] * lanes
        self.tally = Tally()
        self._lanes = np.arange(lanes)
        self._returns = [0.0] * lanes
        self._ages = [0] * lanes
        self._last_returns: list[float | None] = [None] * lanes
        """Of an episode that has ended, until the next begins."""
        self._info = InfoCounter(lanes)
        self._cuts = 0
        scored = share.stale
        self._act = HostActor(
            learner.bare_actor, lanes if together else 1, noisy=True, scored=scored
        )
        shape = self.length + _SPARE_ROWS, lanes
        rows: Any = blank_trajectory(learner.problem, shape, self._act.carry_size, np)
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
            clock = self.learner.clock._replace(rollouts=np.array(self._drawn).astype(np.uint32))
            self._noises = clock.noise(shape, np)[:, :, self._first :][:, :, : len(self.filled)]
        self._noise = self._noises[rollout - self._drawn.start]

    def read(self, lane: int, observation: Any, info: Any, mask: Any) -> Reading:
        """Check an observation that needs an action."""
        learner = self.learner
        try:
            return read_observation(learner.problem, observation, info, mask, learner.masked)
        except TropismError as error:
            raise located(error, self._first + lane, self._ages[lane]) from None

    def show(self, lane: int, reading: Reading) -> None:
        """Make the reading what the lane's next action answers."""
        row = self.filled[lane], lane
        for i, field in enumerate(reading.fields):
            self._fields[i][row] = field
        if reading.mask is not None:  # Masks start all legal, and once given cannot be left out.
            self._rows.mask[row] = reading.mask
            self.learner.masked.update(reading.masked)
        self._last_returns[lane] = None

    def amend(self, lane: int, reading: Reading) -> None:
        """Give the lane's last step the mask that came only with the request for its next."""
        if reading.mask is not None and self._ages[lane] and self.filled[lane]:
            self._rows.next_mask[self.filled[lane] - 1, lane] = reading.mask

    def act(self, lanes: slice = slice(None)) -> list[Any]:
        """Actions in the user's form for these lanes, none of which may be full."""
        rows, filled = self._rows, self.filled[lanes]
        level = filled.count(filled[0]) == len(filled)  # Then plain slices do, which are quicker.
        at: Any = (filled[0], lanes) if level else (np.array(filled), self._lanes[lanes])
        if (actor := self.learner.bare_actor) is not self._act.actor:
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

    def pending_action(self, lane: int) -> Any:
        """What `act` last returned for a lane that has not taken the step."""
        return self.to_user(self._rows.action[self.filled[lane], lane][None])[0]

    def last_action(self, lane: int) -> HostArray:
        """The vector of the step just recorded."""
        return self._rows.action[self.filled[lane] - 1, lane]

    def record(
        self,
        lane: int,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        mask: Any,
        *,
        acts_next: bool = True,
    ) -> None:
        """Complete the lane's step.

        With `acts_next`, the observation is the one to act on next, unless it is final.
        """
        learner, rows, tally, step = self.learner, self._rows, self.tally, self.filled[lane]
        row = step, lane
        try:  # This runs at every step, so the usual values are spared a call.
            reward = read_reward(reward)
            if terminated is not False or truncated is not False:
                terminated = read_flag("terminated", terminated)
                truncated = read_flag("truncated", truncated)
            done = terminated or truncated
            goes_on = acts_next and not done
            if terminated:
                before = [field[row] for field in self._fields]
                reading = read_terminal(learner.problem, observation, info, mask, before)
            else:
                required = learner.masked if goes_on else None
                reading = read_observation(learner.problem, observation, info, mask, required)
        except TropismError as error:
            raise located(error, self._first + lane, self._ages[lane] + 1) from None
        bootstraps = truncated and not terminated and learner.reads_next_mask
        if bootstraps and learner.masked.difference(reading.masked):
            warnings.warn(_UNMASKED_END, TropismWarning, stacklevel=1)

        following = step + 1, lane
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
        self.filled[lane] = step + 1
        self._ages[lane] += 1
        self._returns[lane] += reward
        learner.steps += 1
        tally.steps += 1
        tally.rewards += reward
        if info:
            self._info.add(lane, info, done, tally)
        if done:
            earned, age = self._returns[lane], self._ages[lane]
            self._last_returns[lane] = earned
            rows.terminated[row], rows.truncated[row] = terminated, truncated
            tally.add_episodes(Episodes(1, earned, age, 0.0, terminated, age))
            self._info.end_episode(lane, tally)
            self._forget(lane)

    def cut(self, lane: int) -> None:
        """End the lane's episode after its last recorded step, as a time limit would.

        The next action gets other noise, or an action that ruins the simulator would be repeated.
        """
        self._cuts += 1
        if self.filled[lane] < self.length:
            clock = self.learner.clock
            entropy = [*clock.seed.tolist(), self.learner.rollouts, self._first + lane, self._cuts]
            noise = self._noise[self.filled[lane], lane]
            noise[:] = np.random.default_rng(entropy).uniform(2.0**-24, 1 - 2.0**-24, noise.shape)
        if self._ages[lane] and self.filled[lane]:
            self._rows.truncated[self.filled[lane] - 1, lane] = True
        self._forget(lane)

    def _forget(self, lane: int) -> None:
        self._ages[lane], self._returns[lane] = 0, 0.0
        self._info.flags[lane].clear()
        row = self.filled[lane], lane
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
                    self.learner.learn(rows, self.tally)
                finally:
                    self._begin_rollout()
            self._info.warn_once()

    def take_tally(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        return tally

    def progress(self) -> Progress:
        """The unfinished rollout. Its noise follows from the learner's clock."""
        used = max(self.filled) + _SPARE_ROWS
        return {
            **{f"rollout/{name}": x[:used] for name, x in name_arrays(self._rows).items()},
            "filled": self.filled,
            "ages": self._ages,
            "returns": self._returns,
            "last_returns": self._last_returns,
            "tally": vars(self.tally),
            "info": vars(self._info),
            "cuts": self._cuts,
        }

    def restore(self, progress: Progress) -> bool:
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
        self.tally = Tally.from_json(progress["tally"])
        vars(self._info).update(progress["info"])
        self._cuts = progress["cuts"]
        return True

    def stands_at(self, lane: int, reading: Reading, earned: float, *, ended: bool) -> bool:
        """Whether a replayed episode has come to what the lane last saw, with the same return."""
        if ended or self._last_returns[lane] is not None:
            return ended and earned == self._last_returns[lane]
        row, leaves = (self.filled[lane], lane), self.learner.problem.observations.leaves
        pairs = [] if reading.mask is None else [(self._rows.mask[row], reading.mask)]
        for leaf, ours, x in zip(leaves, self._fields, reading.fields, strict=True):
            wide = isinstance(leaf, Box) and leaf.wide  # Its nearest float32 is proof enough.
            pairs.append((ours[row][..., 0], x[..., 0]) if wide else (ours[row], x))
        return earned == self._returns[lane] and all(
            np.array_equal(ours, x.astype(ours.dtype)) for ours, x in pairs
        )
