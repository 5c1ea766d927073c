"""Selects actions and records steps for one group, a whole batch of its agents at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tropism.agent.learner import Learner
from tropism.agent.rollout_noise import RolloutNoise
from tropism.agent.saving import ResumeState, add_prefix, restore_rollout, strip_prefix
from tropism.core.jit_arguments import Flattened
from tropism.core.pytrees import consecutive
from tropism.core.types import HostArray
from tropism.data.rollout import RolloutArrays
from tropism.data.trajectory import zero_trajectory
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.policy.host import BatchActor
from tropism.spaces.teams import MEMBER, STATE, Name, member_flags
from tropism.spaces.validation import CheckedObservation
from tropism.storage.naming import name_arrays

LEARNER = -1
"""The player of a column that no member of the pool plays."""

_NOW = -1
"""The row of the arrays that holds each column's step in progress."""
_SAVED = ("filled", "open", "waiting", "player", "next_carry")

Columns = Any
"""An array of column indices in rising order, or the slice of them all."""


class GroupColumns:
    """A rollout with a column for each member in each environment, in which they advance apart.

    An agent's step runs from one of its turns to the next, and sums the rewards in between. It is
    copied into the rollout once it is complete, unless an earlier self took it.
    """

    def __init__(self, learner: Learner, names: Sequence[Name], length: int) -> None:
        self.learner, self.names, self._length = learner, names, length
        problem, space = learner.problem, learner.problem.observations
        self.size, self._all = problem.envs, np.arange(problem.envs)
        self.env_of = self._all // len(names)
        self._flags = np.tile(member_flags(len(names)), (self.size // len(names), 1))
        self._member_at = space.array_names.index(MEMBER)
        self._state_at = space.array_names.index(STATE) if STATE in space.array_names else None
        # A step may span an update, so its probability cannot be left to the update.
        scored = not learner.algorithm.uses_replay
        act = BatchActor(learner.flattened_actor, self.size, noisy=True, scored=scored)
        self._actors = {LEARNER: act}
        rollout: Any = zero_trajectory(problem, (length + 1, self.size), act.carry_size, np)
        rollout.mask[:] = rollout.next_mask[:] = rollout.valid[_NOW] = True
        self._store = RolloutArrays(space, rollout if scored else rollout.replace(log_prob=None))
        self._noises = RolloutNoise((length, self.size, act.noise_size), slice(None), 1)
        self._noise: HostArray | None = None
        self._narrowed = [
            (at.start, options)
            for leaf, at, options in zip(
                problem.actions.leaves,
                problem.actions.slices,
                consecutive(x.mask_size for x in problem.actions.leaves),
                strict=True,
            )
            if leaf.single_choice
        ]
        self.filled, self.player = np.zeros(self.size, int), np.full(self.size, LEARNER)
        self.open = np.zeros(self.size, bool)
        """Whether the column has an observation, from which a step has begun or is to begin."""
        self.waiting = np.zeros(self.size, bool)
        """Whether it is to act in the next step of its environment."""
        self.next_carry = np.zeros((self.size, act.carry_size), np.float32)

    def _index(self, columns: Sequence[int] | HostArray) -> Columns:
        return slice(None) if len(columns) == self.size else np.asarray(columns)

    def act(self, time: int, pool: dict[int, Flattened]) -> tuple[HostArray, HostArray]:
        """Choose the waiting columns' actions. Return those columns and their executed actions."""
        columns, learner = np.flatnonzero(self.waiting), self.learner
        self._actors[LEARNER].actor = learner.flattened_actor
        if self._noise is None:
            held_share = self._actors[LEARNER].held_share
            self._noise = self._noises.starting_at(learner.rollouts, learner.counters, held_share)
        steps, players = self._store.steps, self.player[columns]
        for player in set(players.tolist()):
            if player not in self._actors:
                self._actors = {k: x for k, x in self._actors.items() if k in pool or k == LEARNER}
                self._actors[player] = BatchActor(pool[player], self.size, noisy=True)
            own = self._index(columns[players == player])
            fields, at = [x[_NOW, own] for x in self._store.fields], (_NOW, own)
            inputs = steps.carry[at], fields, steps.mask[at], self._noise[time, own]
            self.next_carry[own], steps.action[at], *log_prob = self._actors[player](*inputs)
            if log_prob:
                steps.log_prob[at] = log_prob[0]
        at = _NOW, self._index(columns)
        return columns, self._actors[LEARNER].executed(steps.carry[at], steps.action[at])

    def to_user(self, actions: HostArray) -> list[Any]:
        return self._actors[LEARNER].to_user(actions)

    def add_rewards(self, rewards: HostArray, costs: HostArray | None) -> None:
        """Add one step of the environments, with a reward for each column."""
        self.waiting[:] = False
        self._store.steps.reward[_NOW] += rewards
        if costs is not None:
            self._store.steps.cost[_NOW] += costs[self.env_of]

    def observe(self, columns: list[int], checked: CheckedObservation, states: Any) -> None:
        """Complete the columns' steps with these observations, on which they are to act."""
        at = self._write_next(columns, checked, states)
        self._complete(at)
        self._begin(at)

    def truncate(self, columns: list[int], checked: CheckedObservation, states: Any) -> None:
        """End the columns' episodes with these observations, from which a value follows."""
        self._complete(self._write_next(columns, checked, states), "truncated")

    def terminate(self, columns: list[int]) -> None:
        self._complete(self._repeat(columns), "terminated")

    def pass_absent(self, columns: list[int], states: Any, *, last: bool) -> None:
        """Complete the steps of agents that have left, while their team goes on.

        Such an agent keeps its last observation, with a flag, and may only repeat its last choice.
        So even a value that reads no state can tell what that choice has led to.
        """
        at, steps = self._repeat(columns), self._store.steps
        self._store.next_fields[self._member_at][_NOW, at, 0] = True
        self._write_state(at, states)
        for index, options in self._narrowed:
            chosen = steps.action[_NOW, at, index][:, None]
            steps.next_mask[_NOW, at, options] = chosen == np.arange(options.stop - options.start)
        self._complete(at, "truncated" if last else None)
        if not last:
            self._begin(at)

    def _write_next(self, columns: list[int], checked: CheckedObservation, states: Any) -> Columns:
        store, at = self._store, self._index(columns)
        fields = store.padded(checked.fields) if store.tables else checked.fields
        fields[self._member_at] = self._flags[at]
        for i, field in enumerate(fields):
            if i != self._state_at:
                store.next_fields[i][_NOW, at] = field
        self._write_state(at, states)
        store.steps.next_mask[_NOW, at] = True if checked.mask is None else checked.mask
        self.learner.masked.update(checked.masked)
        return at

    def _write_state(self, at: Columns, states: Any) -> None:
        if self._state_at is not None:
            self._store.next_fields[self._state_at][_NOW, at] = states[self.env_of[at]]

    def _repeat(self, columns: list[int]) -> Columns:
        store, at = self._store, self._index(columns)
        for field, following in zip(store.fields, store.next_fields, strict=True):
            following[_NOW, at] = field[_NOW, at]
        store.steps.next_mask[_NOW, at] = store.steps.mask[_NOW, at]
        return at

    def _complete(self, at: Columns, end: str | None = None) -> None:
        """Copy the columns' steps into the rollout, and with `end` close their episodes."""
        steps, columns = self._store.steps, self._all[at]
        taken = self.open[at] & (self.player[at] == LEARNER)
        if end:
            getattr(steps, end)[_NOW, at] = True
        if count := np.count_nonzero(taken):
            kept = at if count == len(columns) else columns[taken]
            rows: Any = self.filled[kept]
            rows = rows[0] if rows.min() == rows.max() else rows
            kept = kept if rows.ndim == 0 else self._all[kept]
            for array in self._store.arrays:
                if array.size:
                    array[rows, kept] = array[_NOW, kept]
            self.filled[kept] += 1
        if steps.cost is not None:  # Costs from before an agent's first turn count too.
            steps.cost[_NOW, columns[self.open[at]]] = 0
        if end:
            getattr(steps, end)[_NOW, at] = self.open[at] = False

    def _begin(self, at: Columns) -> None:
        store, steps, continues = self._store, self._store.steps, self.open[at]
        for field, following in zip(store.fields, store.next_fields, strict=True):
            field[_NOW, at] = following[_NOW, at]
        steps.mask[_NOW, at], steps.first[_NOW, at] = steps.next_mask[_NOW, at], ~continues
        if steps.carry.size:
            steps.carry[_NOW, at] = self.next_carry[at] * continues[:, None]
        steps.reward[_NOW, at] = 0
        self.open[at] = self.waiting[at] = True

    def abandon(self, env: int) -> None:
        """Drop an environment's steps in progress, and truncate its episodes before them."""
        steps = self._store.steps
        for column in np.flatnonzero(self.env_of == env):
            if self.open[column] and self.filled[column] and not steps.first[_NOW, column]:
                steps.truncated[self.filled[column] - 1, column] |= self.player[column] == LEARNER
            self.open[column] = self.waiting[column] = False

    def start_episode(self, env: int, players: Sequence[int] | int) -> None:
        own = slice(env * len(self.names), (env + 1) * len(self.names))
        self.player[own] = players
        if self._store.steps.cost is not None:
            self._store.steps.cost[_NOW, own] = 0

    def hand_over(self, env: int, players: Sequence[int]) -> None:
        """Let other players take over an episode, which for them begins at their next turn."""
        own, steps = slice(env * len(self.names), (env + 1) * len(self.names)), self._store.steps
        self.player[own], self.open[own] = players, self.waiting[own]
        steps.first[_NOW, own], steps.carry[_NOW, own] = True, 0

    def matches(self, columns: list[int], checked: CheckedObservation) -> bool:
        """Return whether these columns wait with these observations."""
        store = self._store
        pairs = enumerate(zip(store.padded(checked.fields), store.fields, strict=True))
        given = (x for i, x in pairs if i not in (self._member_at, self._state_at))
        equal = (np.array_equal(x.astype(kept.dtype), kept[_NOW, columns]) for x, kept in given)
        return bool(self.waiting[columns].all()) and all(equal)

    def flush(self, accumulator: MetricsAccumulator) -> None:
        """Update the learner from the complete steps. The rest of the rollout is padding."""
        rollout, steps = self._store.copy(self._length), self._store.steps
        for array in self._store.arrays:
            array[:_NOW].fill(array is steps.mask or array is steps.next_mask)
        any_step, self.filled[:], self._noise = self.filled.any(), 0, None
        if any_step:
            self.learner.learn(rollout, accumulator)
        else:
            self.learner.rollouts += 1

    def resume_state(self) -> ResumeState:
        arrays = add_prefix("steps/", name_arrays(self._store.steps))
        return arrays | {name: getattr(self, name) for name in _SAVED}

    def restore(self, saved: ResumeState) -> bool:
        """Restore a checkpoint's rollout, and return whether it fits."""
        arrays = strip_prefix("steps/", saved)
        if len(arrays.get("valid", ())) != self._length + 1:
            return False
        if fits := restore_rollout(self._store, arrays):
            for name in _SAVED:
                getattr(self, name)[:] = saved[name]
        return fits
