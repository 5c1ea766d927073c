"""Acts on the host and records what happens, for the user's own loop and the host driver alike."""

from typing import Any

import jax
import numpy as np

from tropism.agent import learning
from tropism.agent.learner import Learner
from tropism.core import schedules
from tropism.core.errors import TropismError
from tropism.core.leaves import HostArray
from tropism.core.reading import Reading, located, read_flag, read_observation, read_reward
from tropism.core.trajectory import Trajectory
from tropism.policy.host import HostActor
from tropism.reports.tally import Tally


class Collector:
    """Fills one rollout at a time. Each environment has a column, its lane, and its own pace.

    A step is written only once its outcome has passed every check, and always as a copy.
    """

    def __init__(self, learner: Learner, lanes: int) -> None:
        learner.regroup(lanes)
        if schedules.unbound(learner.algorithm):
            raise TropismError(schedules.UNBOUND)
        self.learner = learner
        self.lanes = lanes
        self.length = learner.rollout_shape[0]
        self.tally = Tally()

        actor, problem = learner.actor, learner.problem
        self._observation = problem.observations.zeros(lanes)
        self._mask = np.ones((lanes, problem.actions.mask_size), bool)
        self._carry = np.zeros((lanes, actor.carry_size), np.float32)
        self._next_carry = np.zeros_like(self._carry)
        self._action = np.zeros((lanes, problem.actions.size), np.float32)
        self._log_prob = np.zeros(lanes, np.float32)
        self._returns = [0.0] * lanes
        self._ages = [0] * lanes
        self._lane_numbers = np.arange(lanes)
        self._begin_rollout()

    def _begin_rollout(self) -> None:
        """With new arrays, because JAX may still share the memory of the last ones."""
        shape = self.length, self.lanes
        actor = self.learner.actor

        def like(current: HostArray) -> Any:
            return np.zeros((self.length, *current.shape), current.dtype)

        self._rows: Any = Trajectory(
            observation=jax.tree.map(like, self._observation),
            mask=like(self._mask),
            carry=like(self._carry),
            action=like(self._action),
            log_prob=like(self._log_prob),
            reward=like(self._log_prob),
            next_observation=jax.tree.map(like, self._observation),
            next_mask=like(self._mask),
            **{flag: np.zeros(shape, bool) for flag in _FLAGS},  # type: ignore[arg-type]
        )
        self._fields = [
            (current, self._rows.observation[name], self._rows.next_observation[name])
            for name, current in self._observation.items()
        ]
        self.filled = [0] * self.lanes
        self._act = HostActor(actor)
        noise = learning.rollout_noise(self.learner.clock, (*shape, actor.noise_size))
        self._noise = np.asarray(noise)

    def read(self, lane: int, observation: Any, info: Any, mask: Any) -> Reading:
        """Check an observation that needs an action."""
        learner = self.learner
        try:
            return read_observation(learner.problem, observation, info, mask, learner.masked)
        except TropismError as error:
            raise located(error, lane, self._ages[lane]) from None

    def show(self, lane: int, reading: Reading) -> None:
        """Make the reading what the lane's next action answers."""
        for (current, _, _), field in zip(self._fields, reading.fields, strict=True):
            current[lane] = field
        self._mask[lane] = True if reading.mask is None else reading.mask
        self.learner.masked.update(reading.masked)

    def act(self, lanes: slice = slice(None)) -> list[Any]:
        """Actions in the user's form for these lanes, none of which may be full."""
        observation = {name: current[lanes] for name, current in self._observation.items()}
        noise = self._noise[self.filled[lanes], self._lane_numbers[lanes]]
        carry, action, log_prob = self._act(
            self._carry[lanes], observation, self._mask[lanes], noise
        )
        self._next_carry[lanes], self._action[lanes], self._log_prob[lanes] = carry, action, log_prob
        return self._act.to_user(action)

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
        learner, rows, row = self.learner, self._rows, (self.filled[lane], lane)
        try:
            reward = read_reward(reward)
            terminated = read_flag("terminated", terminated)
            truncated = read_flag("truncated", truncated)
            done = terminated or truncated
            required = learner.masked if acts_next and not done else None
            reading = read_observation(learner.problem, observation, info, mask, required)
        except TropismError as error:
            raise located(error, lane, self._ages[lane] + 1) from None

        for (current, before, after), field in zip(self._fields, reading.fields, strict=True):
            before[row], after[row] = current[lane], field
        rows.mask[row] = self._mask[lane]
        rows.next_mask[row] = True if reading.mask is None else reading.mask
        rows.action[row], rows.log_prob[row] = self._action[lane], self._log_prob[lane]
        rows.reward[row], rows.terminated[row], rows.truncated[row] = reward, terminated, truncated
        rows.first[row], rows.valid[row] = self._ages[lane] == 0, True
        if self._carry.size:
            rows.carry[row] = self._carry[lane]
            self._carry[lane] = self._next_carry[lane]

        self.filled[lane] += 1
        self._ages[lane] += 1
        self._returns[lane] += reward
        learner.steps += 1
        self.tally.steps += 1
        self.tally.rewards += reward
        if done:
            self.tally.episodes += 1
            self.tally.returns += self._returns[lane]
            self.tally.lengths += self._ages[lane]
            self._forget(lane)
        elif acts_next:
            self.show(lane, reading)

    def cut(self, lane: int) -> None:
        """End the lane's episode after its last recorded step, as a time limit would."""
        if self._ages[lane] and self.filled[lane]:
            self._rows.truncated[self.filled[lane] - 1, lane] = True
        self._forget(lane)

    def _forget(self, lane: int) -> None:
        self._ages[lane], self._returns[lane], self._carry[lane] = 0, 0.0, 0.0

    def flush(self) -> None:
        """Learn from the rows so far, if any. The rest are padding."""
        if any(self.filled):
            try:
                self.learner.learn(self._rows, self.tally)
            finally:
                self._begin_rollout()

    def take_tally(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        return tally


_FLAGS = ("first", "terminated", "truncated", "valid")
