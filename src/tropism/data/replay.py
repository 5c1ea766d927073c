"""The replay buffer: one ring of slots for each environment."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from tropism.core import randomness
from tropism.core.types import Scalar
from tropism.data.buffers import Buffer
from tropism.data.sum_tree import SumTree
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError


class Transitions(eqx.Module):
    """Replay slots. Each holds an observation and, if it is `live`, the step taken from it.

    The next observation is in the next slot, so each is stored once. A slot that is not live
    holds an episode's final observation, or the newest one.
    """

    observation: Mapping[str, Shaped[Array, "..."]]
    mask: Bool[Array, "*B options"]
    carry: Float[Array, "*B carry"]
    first: Bool[Array, "*B"]
    live: Bool[Array, "*B"]
    action: Float[Array, "*B action"]
    reward: Float[Array, "*B"]
    terminated: Bool[Array, "*B"]
    novelty: Int[Array, "*B"] | None
    cost: Float[Array, "*B limits"] | None = None

    @classmethod
    def of(cls, steps: Trajectory) -> Self:
        shared = steps.observation, steps.mask, steps.carry, steps.first
        return cls(
            *shared,
            steps.valid,
            steps.action,
            steps.reward,
            steps.terminated,
            steps.novelty,
            steps.cost,
        )


class Replay(Buffer):
    """A prioritised replay buffer. Slot `i` of environment `b` has the index `b * length + i`.

    Slots are drawn in proportion to `priorities`, which are 0 unless a slot is live. Replay is
    uniform if they are never changed. Only `returns_to_go` and `regroup` read all slots.
    """

    slots: Transitions
    head: Int[Array, " envs"]
    """The newest slot, which is never live."""
    filled: Int[Array, " envs"]
    """The number of filled slots behind the head."""
    priorities: SumTree
    highest: Float[Array, ""]
    """The highest priority so far. New steps get it, or 1 if that is more."""
    capacity: int = eqx.field(static=True)

    @classmethod
    def empty(
        cls, problem: Problem, carry_size: int, capacity: int, *, novelty: bool = False
    ) -> Self:
        shape = problem.envs, -(-capacity // problem.envs)
        zeros = zero_trajectory(problem, shape, carry_size, jnp)
        slots = Transitions.of(
            zeros.replace(novelty=jnp.zeros(shape, jnp.int32) if novelty else None)
        )
        head, filled = jnp.zeros((2, problem.envs), jnp.int32)
        priorities = SumTree.of(jnp.zeros(slots.live.size, jnp.float32))
        return cls(slots, head, filled, priorities, jnp.zeros((), jnp.float32), capacity)

    @property
    def length(self) -> int:
        return self.slots.live.shape[1]

    def add(self, rows: Trajectory) -> Self:
        valid = rows.valid
        if self.length <= 2 * len(valid):
            minimum = valid.shape[1] * (2 * len(valid) + 1)
            raise TropismError(f"A replay needs a capacity of {minimum} to store one rollout.")
        # A step that continues from the head overwrites it. An episode's first step does not.
        offset = jnp.cumsum(valid * (1 + rows.first), 0) - 1
        last = valid & jnp.concatenate([rows.first[1:] | ~valid[1:], jnp.ones_like(valid[:1])])
        false = jnp.zeros_like(valid)
        finals = rows.replace(observation=rows.next_observation, mask=rows.next_mask)
        finals = finals.replace(first=false, valid=false, terminated=false)
        parts = Transitions.of(rows), Transitions.of(finals)
        new = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)

        written = jnp.concatenate([valid, last])
        ring = jnp.arange(len(self.head))
        position = (self.head + jnp.concatenate([offset, offset + 1])) % self.length
        at = ring, jnp.where(written, position, self.length)
        slots = jax.tree.map(lambda old, x: old.at[at].set(x, mode="drop"), self.slots, new)
        priorities = self.priorities.set(
            jnp.where(written, ring * self.length + position, -1).ravel(),
            (new.live * jnp.maximum(self.highest, 1.0)).ravel(),
        )
        advance = offset[-1] + 1
        head = (self.head + advance) % self.length
        filled = jnp.minimum(self.filled + advance, self.length - 1)
        return type(self)(slots, head, filled, priorities, self.highest, self.capacity)

    def draw(self, key: PRNGKeyArray, count: int) -> Int[Array, " count"]:
        """Sample the indices of `count` live slots, in proportion to their priorities."""
        return self.priorities.draw(randomness.uniform(key, (len(self.priorities.levels), count)))

    def reprioritize(self, index: Int[Array, " n"], priority: Float[Array, " n"]) -> Self:
        """Set the priorities of indices just drawn, ignoring any that is not finite and above 0."""
        usable = jnp.isfinite(priority) & (priority > 0)
        priorities = self.priorities.set(jnp.where(usable, index, -1), priority)
        highest = jnp.maximum(self.highest, priority.max(where=usable, initial=0.0))
        return dataclasses.replace(self, priorities=priorities, highest=highest)

    def window(
        self, index: Int[Array, " n"], before: int, after: int
    ) -> tuple[Transitions, Bool[Array, "window n"]]:
        """Return the slots from `before` earlier to `after` later, and which of them exist.

        Those older than the oldest slot repeat it, and those beyond the head repeat the head.
        """
        ring, position = jnp.divmod(index, self.length)
        age = (self.head[ring] - position) % self.length - jnp.arange(-before, after + 1)[:, None]
        clipped = age.clip(0, self.filled[ring])
        at = ring, (self.head[ring] - clipped) % self.length
        slots, exists = jax.tree.map(lambda x: x[at], self.slots), age == clipped
        return dataclasses.replace(slots, live=slots.live & exists), exists

    def recent(self, steps: int) -> Trajectory:
        """Return each environment's newest steps, oldest first, padded if there are fewer."""
        ring = jnp.arange(len(self.head))
        slots, _ = self.window(ring * self.length + self.head, 2 * steps, 0)
        remaining = jnp.cumsum(slots.live[::-1], 0)[::-1]
        selected = slots.live & (remaining <= steps)
        order = jnp.argsort(~selected, 0, stable=True)[:steps]
        pair = (jax.tree.map(lambda x, i=i: x[order + i, ring], slots) for i in (0, 1))
        return to_trajectory(*pair).replace(valid=selected[order, ring])

    def rows(self, index: Int[Array, " n"], length: int = 1) -> Trajectory:
        """Return a column of steps from each index on, padded after the end of its episode."""
        slots, _ = self.window(index, 0, length)
        pair = (jax.tree.map(lambda x, i=i: x[i : i + length], slots) for i in (0, 1))
        steps = to_trajectory(*pair)
        return steps.replace(valid=jnp.cumsum(~steps.valid, 0) == 0)

    def returns_to_go(
        self, discount: Scalar
    ) -> tuple[Float[Array, "envs length"], Bool[Array, "envs length"]]:
        """Compute each slot's discounted return to its episode's end, and whether it is known.

        It is known for a live slot whose episode has terminated, or been followed by another.
        """

        def backward(following: tuple[Array, Array], slot: Any) -> tuple[Any, Any]:
            (total, ended), (reward, live, terminated, first) = following, slot
            total = jnp.where(live, reward + discount * total, 0.0)
            ended |= live & terminated
            return (total, ended | first), (total, ended & live)

        ring = jnp.arange(len(self.head))
        at = ring, (self.head - jnp.arange(self.length)[:, None]) % self.length
        slots = self.slots
        newest_first = [x[at] for x in (slots.reward, slots.live, slots.terminated, slots.first)]
        start = jnp.zeros(len(ring), jnp.float32), jnp.zeros(len(ring), bool)
        total, known = jax.lax.scan(backward, start, newest_first)[1]
        return slots.reward.at[at].set(total), slots.live.at[at].set(known)

    def resize_like(self, like: Self) -> Self:
        return self._redistribute(len(self.head), like.capacity)

    def regroup(self, envs: int) -> Self:
        return self._redistribute(envs, self.capacity)

    def _redistribute(self, envs: int, capacity: int) -> Self:
        """Copy the newest experience that fits into new rings, with equal priorities."""
        old, heads, filled = jax.device_get((self.slots, self.head, self.filled))
        length = -(-capacity // envs)
        if filled.sum() + len(heads) > envs * length:
            filled = np.minimum(filled, max(envs * length // len(heads) - 1, 0))
        ring = np.repeat(np.arange(len(heads)), filled + 1)
        ages = np.concatenate([np.arange(count, -1, -1) for count in filled])
        shares = [share[:length] for share in np.array_split(np.arange(len(ring)), envs)]
        counts = np.array([len(share) for share in shares])
        source = np.stack([np.pad(share, (0, length - len(share))) for share in shares])
        at = ring[source], (heads[ring] - ages)[source] % self.length
        slots = jax.tree.map(lambda x: x[at], old)
        head = np.maximum(counts - 1, 0).astype(np.int32)
        live = slots.live & (np.arange(length) < head[:, None])
        first = slots.first | (ages == filled[ring])[source]  # Reset carries between rings.
        slots = dataclasses.replace(slots, live=live, first=first)
        priorities = SumTree.of(jnp.asarray(live.ravel(), jnp.float32))
        slots, head, filled = jax.tree.map(jnp.array, (slots, head, head))
        return type(self)(slots, head, filled, priorities, jnp.zeros((), jnp.float32), capacity)


def to_trajectory(current: Transitions, following: Transitions) -> Trajectory:
    return Trajectory(
        observation=current.observation,
        mask=current.mask,
        carry=current.carry,
        first=current.first,
        action=current.action,
        log_prob=None,
        reward=current.reward,
        terminated=current.terminated,
        truncated=~current.terminated & ~following.live,
        next_observation=following.observation,
        next_mask=following.mask,
        valid=current.live,
        cost=current.cost,
    )
