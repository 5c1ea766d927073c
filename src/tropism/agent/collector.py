"""Selects actions and records steps on the host, for the user's own loop and the host driver."""

import itertools
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from tropism.agent.hindsight import Hindsight, empty_hindsight
from tropism.agent.rollout_noise import RolloutNoise
from tropism.agent.saving import ResumeState, add_prefix, restore_rollout, strip_prefix
from tropism.agent.update import Counters, merged_rollouts
from tropism.core.jit_arguments import Flattened
from tropism.core.types import HostArray
from tropism.data.rollout import RolloutArrays
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.envs.goals import GoalFunctions
from tropism.metrics.accumulator import EpisodeStats, MetricsAccumulator
from tropism.metrics.action_change import ChangeCounter
from tropism.metrics.info import InfoCounter
from tropism.policy.host import HostActor
from tropism.spaces import capacity
from tropism.spaces.costs import CostReader
from tropism.spaces.problem import Problem
from tropism.spaces.validation import CheckedObservation, TimeStep, locate_error, read_observation
from tropism.storage.naming import name_arrays
from tropism.utils.errors import TropismError, warn
from tropism.utils.signals import uninterrupted

_SPARE_STEPS = 2
"""Extra steps for a full rollout's next observation, and the carry after a step in progress."""


class LearnerLike(Protocol):
    """What a collector needs from a `Learner`, or from its proxy in a worker."""

    problem: Problem
    steps: int
    rollouts: int
    updates: int
    masked: set[str]

    @property
    def rollout_shape(self) -> tuple[int, int]: ...
    @property
    def mergeable_rollouts(self) -> int: ...
    @property
    def reads_next_mask(self) -> bool: ...
    @property
    def relabelled_copies(self) -> int: ...
    @property
    def flattened_actor(self) -> Flattened: ...
    @property
    def counters(self) -> Counters: ...
    def env_seed(self) -> int: ...
    def compile_ahead(self, batch: Trajectory, accumulator: MetricsAccumulator) -> None: ...
    def learn(self, batch: Trajectory, accumulator: MetricsAccumulator) -> None: ...


class EnvShard(NamedTuple):
    """The position of a collector's environments among all of a learner's."""

    first: int = 0
    stale: bool = False
    """Whether they may act with an older policy than the one that is updated."""


class Collector:
    """Fills one rollout at a time. Each environment has a column, and advances independently.

    Index `filled[env]` holds the environment's step in progress, which counts only once its outcome
    has passed every check. All values from an environment are copied immediately.
    """

    def __init__(
        self,
        learner: LearnerLike,
        envs: int,
        shard: EnvShard,
        goals: GoalFunctions | None,
        *,
        together: bool,
    ) -> None:
        """Allocate the rollout.

        With `together` all environments act at once, and rollouts can be merged. Otherwise each
        acts singly.
        """
        self.learner, self._first = learner, shard.first
        self._max_rollouts = learner.mergeable_rollouts if together else 1
        self.length = self._rollout_length = learner.rollout_shape[0]
        """The steps of each environment before the next update, which `merge` may raise."""
        self.filled = [0] * envs
        self.accumulator = MetricsAccumulator()
        self._env_indices = np.arange(envs)
        self._returns = [0.0] * envs
        self._episode_lengths = [0] * envs
        self._last_returns: list[float | None] = [None] * envs
        """The return of each environment's ended episode, until its next one starts."""
        self._info = InfoCounter(envs)
        self._costs = CostReader(learner.problem.costs) if learner.problem.costs else None
        self._truncations = 0
        self._changes = ChangeCounter(learner.problem.actions, envs)
        batch_size = envs if together else 1
        self._act = HostActor(learner.flattened_actor, batch_size, noisy=True, scored=shard.stale)
        shape = self._max_rollouts * self.length + _SPARE_STEPS, envs
        rollout: Any = zero_trajectory(learner.problem, shape, self._act.carry_size, np)
        rollout.mask[:] = rollout.next_mask[:] = rollout.first[0] = True
        space = learner.problem.observations
        self._store = RolloutArrays(
            space, rollout if shard.stale else rollout.replace(log_prob=None)
        )
        self._has_pointers = bool(learner.problem.actions.pointers)
        self._tables = space.tables
        self._only_leaf: Any = (
            None if space.nested or space.sets or space.added else space.leaves[0]
        )
        self._steps = np.arange(len(rollout.valid))[:, None]
        noise_shape = *learner.rollout_shape, self._act.noise_size
        own_envs = slice(shard.first, shard.first + envs)
        self._noises = RolloutNoise(noise_shape, own_envs, self._max_rollouts)
        self._hindsight = None
        if copies := learner.relabelled_copies:
            self._hindsight = Hindsight(learner.problem, self._store.steps, copies, goals)
        self._draw_noise()

    def _begin_rollout(self) -> None:
        """Clear the rollout, moving each environment's step in progress to index 0."""
        rollout, filled = self._store.steps, self.filled
        in_progress: Any = slice(filled[0], filled[0] + _SPARE_STEPS)
        if min(filled) < max(filled):
            in_progress = np.add.outer(range(_SPARE_STEPS), filled), self._env_indices
        for array in self._store.arrays:
            array[:_SPARE_STEPS] = array[in_progress]
            array[_SPARE_STEPS:].fill(array is rollout.mask or array is rollout.next_mask)
        self.filled = [0] * len(filled)
        self._draw_noise()

    def _draw_noise(self) -> None:
        learner, held_share = self.learner, self._act.held_share
        self._noise = self._noises.starting_at(learner.rollouts, learner.counters, held_share)
        self._act.set_noise(self._noise)

    @property
    def rollouts(self) -> int:
        """The number of rollouts that the next update takes."""
        return self.length // self._rollout_length

    def merge(self, left: int) -> None:
        """Choose how many of the row's `left` rollouts the next update takes."""
        count = merged_rollouts(left, self._max_rollouts, self.learner.updates)
        self.length = count * self._rollout_length

    def check_observation(
        self, env: int, observation: Any, info: Any, mask: Any
    ) -> CheckedObservation:
        """Validate an observation that needs an action."""
        learner = self.learner
        try:
            return read_observation(learner.problem, observation, info, mask, learner.masked)
        except TropismError as error:
            raise locate_error(error, self._first + env, self._episode_lengths[env]) from None

    def set_observation(self, env: int, checked: CheckedObservation) -> None:
        """Store the observation for the environment's next action."""
        at = self.filled[env], env
        for i, field in enumerate(
            self._store.padded(checked.fields) if self._tables else checked.fields
        ):
            self._store.fields[i][at] = field
        if checked.mask is not None:  # Masks start all legal, and once given cannot be left out.
            self._store.steps.mask[at] = checked.mask
            self.learner.masked.update(checked.masked)
        self._last_returns[env] = None

    def set_next_mask(self, env: int, mask: HostArray) -> None:
        """Store a mask that arrived with this observation as the previous step's next mask."""
        if self._episode_lengths[env] and self.filled[env]:
            self._store.steps.next_mask[self.filled[env] - 1, env] = mask

    def act(self, envs: slice = slice(None)) -> list[Any]:
        """Return actions in the user's format. No selected environment's column may be full."""
        rollout, filled = self._store.steps, self.filled[envs]
        aligned = filled.count(filled[0]) == len(filled)  # Then slices suffice, which are faster.
        at: Any = (filled[0], envs) if aligned else (np.array(filled), self._env_indices[envs])
        if (actor := self.learner.flattened_actor) is not self._act.actor:
            self._act.set_weights(actor)
            if self._act.held_share != self._noises.held_share:
                self._draw_noise()
        fields = [x[at] for x in self._store.fields]
        mask = rollout.mask[at] if self.learner.masked or self._has_pointers else None
        before = rollout.carry[at]
        carry, action, *log_prob = self._act(before, fields, mask, at)
        rollout.action[at] = action
        if log_prob:
            rollout.log_prob[at] = log_prob[0]
        if carry.size:
            rollout.carry[at[0] + 1, at[1]] = carry
            action = self._act.executed(before, action)
        return self._act.to_user(action)

    def to_user(self, actions: HostArray) -> list[Any]:
        return self._act.to_user(actions)

    def pending_action(self, env: int) -> Any:
        """Return the action that `act` chose for a step that has not been taken yet."""
        return self.to_user(self._executed((self.filled[env], env))[None])[0]

    def last_action(self, env: int) -> HostArray:
        """Return the executed action vector of the step just recorded."""
        return self._executed((self.filled[env] - 1, env))

    def _executed(self, at: Any) -> HostArray:
        """Return executed actions. A log needs them at each step, and a module's method is slow."""
        steps, limited = self._store.steps, self.learner.problem.actions.rate_limit
        return (
            self._act.executed(steps.carry[at], steps.action[at]) if limited else steps.action[at]
        )

    def record(self, env: int, step: TimeStep, *, acts_next: bool = True) -> None:
        """Record the outcome of the environment's step in progress.

        With `acts_next`, the observation is also stored for the next action, unless it is final.
        """
        learner, rollout, accumulator = self.learner, self._store.steps, self.accumulator
        t, info = self.filled[env], step.info
        try:
            done = step.check()
            if self._costs:
                rollout.cost[t, env] = self._costs(info, done=done)
            plain = self._only_leaf and type(info) is dict and step.mask is None
            if plain and not (done or info or learner.masked):  # The usual step saves five calls.
                field = self._only_leaf.read(step.observation)
                self._store.next_fields[0][t, env] = self._store.fields[0][t + 1, env] = field
            else:
                self._store_outcome(env, step, done=done, acts_next=acts_next)
        except TropismError as error:
            raise locate_error(error, self._first + env, self._episode_lengths[env] + 1) from None
        reward = rollout.reward[t, env] = step.reward
        self.filled[env] = t + 1
        self._episode_lengths[env] += 1
        self._returns[env] += reward
        learner.steps += 1
        accumulator.steps += 1
        accumulator.rewards += reward
        if self._hindsight:
            self._hindsight.add_info(env, info)
        if info:
            self._info.add(env, info, done, accumulator)
        if done:
            total, length = self._returns[env], self._episode_lengths[env]
            self._last_returns[env] = total
            rollout.terminated[t, env], rollout.truncated[t, env] = step.terminated, step.truncated
            accumulator.add_episodes(EpisodeStats(1, total, length, 0.0, step.terminated, length))
            self._info.end_episode(env, accumulator)
            self._reset_episode(env)

    def _store_outcome(self, env: int, step: TimeStep, *, done: bool, acts_next: bool) -> None:
        """Validate a step's observation and mask, and only then store them."""
        learner, rollout, at = self.learner, self._store.steps, (self.filled[env], env)
        before = [field[at] for field in self._store.fields] if done else ()
        checked = step.read(learner.problem, learner.masked if acts_next else None, before)
        bootstraps = done and not step.terminated and learner.reads_next_mask
        if bootstraps and learner.masked.difference(checked.masked):
            warn(
                "An episode was truncated without an action mask for its final observation, so the "
                "estimate of what follows counts every action as legal. Give the mask there too; "
                "in your own loop, pass info or mask= to observe."
            )
        continues, next_at = acts_next and not done, (at[0] + 1, env)
        for i, field in enumerate(
            self._store.padded(checked.fields) if self._tables else checked.fields
        ):
            self._store.next_fields[i][at] = field
            if continues:
                self._store.fields[i][next_at] = field
        if checked.mask is not None:
            rollout.next_mask[at] = checked.mask
            if continues:
                rollout.mask[next_at] = checked.mask
            learner.masked.update(checked.masked)

    def truncate(self, env: int) -> None:
        """Truncate the environment's episode after its last recorded step.

        The next action gets new noise, so an action that crashes the simulator is not repeated.
        """
        self._truncations += 1
        if self.filled[env] < self.length:
            seed = self.learner.counters.seed.tolist()
            entropy = [*seed, self.learner.rollouts, self._first + env, self._truncations]
            noise = self._noise[self.filled[env], env]
            noise[:] = np.random.default_rng(entropy).uniform(2.0**-24, 1 - 2.0**-24, noise.shape)
            self._act.set_noise(self._noise)
        if self._episode_lengths[env] and self.filled[env]:
            self._store.steps.truncated[self.filled[env] - 1, env] = True
        self._reset_episode(env)

    def _reset_episode(self, env: int) -> None:
        self._episode_lengths[env], self._returns[env] = 0, 0.0
        self._info.flags[env].clear()
        at = self.filled[env], env
        self._store.steps.first[at], self._store.steps.carry[at] = True, 0.0

    def compile_ahead(self) -> None:
        """Have the learner compile its update while the rest of the rollout is collected."""
        rollout = self._store.copy(-_SPARE_STEPS)
        if copies := self.learner.relabelled_copies:
            padding = empty_hindsight(rollout, len(rollout.valid), copies)
            rollout = rollout.replace(hindsight=padding)
        self.learner.compile_ahead(rollout, self.accumulator)

    def flush(self) -> None:
        """Update the learner from the steps so far, if any. The rest of the rollout is padding."""
        if any(self.filled):
            np.less(self._steps, self.filled, out=self._store.steps.valid)
            rollout = self._store.copy(-_SPARE_STEPS)
            with uninterrupted():
                if self._changes.parts:
                    executed = self._executed(slice(max(self.filled)))
                    counted = (rollout.valid & ~rollout.first)[: len(executed)]
                    sums = self._changes.add(executed, counted, self.filled, self._act.scaled)
                    for name, total in sums.items():
                        self.accumulator.add_change(name, total, int(counted.sum()))
                if self._hindsight:
                    seed = [*self.learner.counters.seed.tolist(), self.learner.rollouts]
                    relabelled = self._hindsight.relabel(rollout, seed, self._first)
                    rollout = capacity.equalize(self._tables, rollout.replace(hindsight=relabelled))
                try:
                    self.learner.learn(rollout, self.accumulator)
                finally:
                    self._begin_rollout()
            self._info.warn_once()

    def take_accumulator(self) -> MetricsAccumulator:
        accumulator, self.accumulator = self.accumulator, MetricsAccumulator()
        return accumulator

    def resume_state(self) -> ResumeState:
        """Return the unfinished rollout. Its noise is derived from the learner's counters."""
        used = max(self.filled) + _SPARE_STEPS
        return {
            **{f"rollout/{name}": x[:used] for name, x in name_arrays(self._store.steps).items()},
            "filled": self.filled,
            "merged_rollouts": self.rollouts,
            "ages": self._episode_lengths,
            "returns": self._returns,
            "last_returns": self._last_returns,
            "tally": vars(self.accumulator),
            "info": vars(self._info),
            "cuts": self._truncations,
            **({"last_actions": self._changes.last.copy()} if self._changes.parts else {}),
            **({"unseen_costs": self._costs.unseen} if self._costs else {}),
            **add_prefix("hindsight/", self._hindsight.resume_state() if self._hindsight else {}),
        }

    def restore(self, saved: ResumeState) -> bool:
        """Restore a checkpoint's rollout. Return False, changing no step, if none fits."""
        if not restore_rollout(self._store, strip_prefix("rollout/", saved)):
            return False
        self.filled, self._episode_lengths = saved["filled"], saved["ages"]
        self._returns, self._last_returns = saved["returns"], saved["last_returns"]
        self.accumulator = MetricsAccumulator.from_json(saved["tally"])
        vars(self._info).update(saved["info"])
        self._truncations = saved["cuts"]
        self._changes.last[:] = saved.get("last_actions", 0)
        if self._costs:
            self._costs.unseen = saved.get("unseen_costs", self._costs.unseen)
        merged = min(saved.get("merged_rollouts", 1), self._max_rollouts)
        held = math.ceil(max(self.filled) / self._rollout_length)  # Rollouts may now be shorter.
        self.length = max(merged, held) * self._rollout_length
        if self._hindsight:
            self._hindsight.restore(strip_prefix("hindsight/", saved), self.filled)
        return True

    def matches(self, env: int, checked: CheckedObservation, total: float, *, ended: bool) -> bool:
        """Return whether a replayed episode reached the stored observation and return, `total`."""
        if ended or self._last_returns[env] is not None:
            return ended and total == self._last_returns[env]
        at, packs = (self.filled[env], env), self.learner.problem.observations.packs
        pairs = [] if checked.mask is None else [(self._store.steps.mask[at], checked.mask)]
        fields = self._store.padded(checked.fields)
        for pack, stored, x in itertools.zip_longest(packs, self._store.fields, fields):
            wide = (
                pack and pack.leaf.stored_shape != pack.leaf.shape
            )  # Its nearest float32 will do.
            pairs.append((stored[at][..., 0], x[..., 0]) if wide else (stored[at], x))
        equal = (np.array_equal(stored, x.astype(stored.dtype)) for stored, x in pairs)
        return total == self._returns[env] and all(equal)
