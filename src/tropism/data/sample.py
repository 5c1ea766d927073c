"""A batch of replayed sequences with their n-step returns. A transition is a sequence of one."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tropism.core.types import Scalar
from tropism.data.replay import Replay, Transitions, steps_between
from tropism.data.trajectory import Trajectory


class SequenceSample(eqx.Module):
    """`N` sequences of `L` steps. The target of a step is `reward + discount * value(later)`."""

    slots: Transitions
    """The whole window: burn-in, the `L` steps, and the slots that their targets reach."""
    exists: Bool[Array, "window N"]
    reward: Float[Array, "L N"]
    discount: Float[Array, "L N"]
    reach: Int[Array, "L N"]
    """The slot of the window that each step bootstraps from."""
    burn_in: int = eqx.field(static=True)

    @classmethod
    def at(
        cls,
        replay: Replay,
        index: Int[Array, " N"],
        *,
        burn_in: int,
        length: int,
        n_step: int,
        discount: Scalar,
        reward_of: Callable[[Transitions], Array] = lambda slots: slots.reward,
        one_step: Bool[Array, ""] | bool = False,
    ) -> Self:
        """A return stops early at the end of an episode, at the newest slot, and if `one_step`."""
        slots, exists = replay.window(index, burn_in, length + n_step - 1)
        slots = dataclasses.replace(slots, reward=reward_of(slots))
        going = jnp.ones((length, len(index)), bool)
        reward, weight = jnp.zeros(going.shape, jnp.float32), jnp.ones(going.shape, jnp.float32)
        reach = jnp.broadcast_to(burn_in + jnp.arange(length)[:, None], going.shape)
        for step in range(n_step):
            rows = slice(burn_in + step, burn_in + step + length)
            going &= slots.live[rows]
            reward += jnp.where(going, weight * slots.reward[rows], 0.0)
            weight *= jnp.where(going, jnp.where(slots.terminated[rows], 0.0, discount), 1.0)
            reach += going
            going &= jnp.logical_not(one_step)
        return cls(slots, exists, reward, weight, reach, burn_in)

    def now(self, window: Any) -> Any:
        """The steps' part of arrays that span the window."""
        return jax.tree.map(lambda x: x[self.burn_in : self.burn_in + len(self.reward)], window)

    def later(self, window: Any) -> Any:
        """The part of arrays that span the window from which the steps bootstrap."""
        return jax.tree.map(lambda x: x[self.reach, jnp.arange(self.reach.shape[1])], window)

    def between(self, window: Any) -> Any:
        """The part of arrays that span the window which follows the first step."""
        return jax.tree.map(lambda x: x[self.burn_in + 1 : -1], window)

    def passed(self, bonus: Float[Array, "between N"], discount: Scalar) -> Float[Array, "L N"]:
        """The discounted sum of a bonus over the slots between each step and its `later` slot."""
        length, total = len(self.reward), jnp.zeros_like(self.reward)
        for step in range(1, len(bonus) - length + 2):
            inside = self.burn_in + step + jnp.arange(length)[:, None] < self.reach
            total += jnp.where(inside, discount**step * bonus[step - 1 : step - 1 + length], 0.0)
        return total

    @property
    def rows(self) -> Trajectory:
        """The steps, each with the slot that it led to."""
        return steps_between(
            self.now(self.slots), self.now(jax.tree.map(lambda x: x[1:], self.slots))
        )

    @property
    def valid(self) -> Bool[Array, "L N"]:
        return self.now(self.slots.live)

    @property
    def action(self) -> Float[Array, "L N action"]:
        return self.now(self.slots.action)
