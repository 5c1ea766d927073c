"""A batch of replayed sequences with their n-step returns. A transition is a sequence of one."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tropism.core.types import Scalar
from tropism.data.replay import Replay, Transitions, to_trajectory
from tropism.data.trajectory import Trajectory


class SequenceSample(eqx.Module):
    """`N` sequences of `L` steps, whose targets are `reward + discount * value(bootstrap slot)`."""

    slots: Transitions
    """The whole window: burn-in, the `L` steps, and the slots that their targets reach."""
    exists: Bool[Array, "window N"]
    reward: Float[Array, "L N"]
    discount: Float[Array, "L N"]
    bootstrap_index: Int[Array, "L N"]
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
        reward_of: Callable[[Transitions], Array] = lambda stored: stored.reward,
        one_step: Bool[Array, ""] | bool = False,
    ) -> Self:
        """Read the sequences that start at `index`, and compute their n-step returns.

        A return is shorter at the end of an episode, at the newest slot, and if `one_step`.
        """
        slots, exists = replay.window(index, burn_in, length + n_step - 1)
        slots = dataclasses.replace(slots, reward=reward_of(slots))
        active = jnp.ones((length, len(index)), bool)
        reward, weight = jnp.zeros(active.shape, jnp.float32), jnp.ones(active.shape, jnp.float32)
        reach = jnp.broadcast_to(burn_in + jnp.arange(length)[:, None], active.shape)
        for step in range(n_step):
            part = slice(burn_in + step, burn_in + step + length)
            active &= slots.live[part]
            reward += jnp.where(active, weight * slots.reward[part], 0.0)
            weight *= jnp.where(active, jnp.where(slots.terminated[part], 0.0, discount), 1.0)
            reach += active
            active &= jnp.logical_not(one_step)
        return cls(slots, exists, reward, weight, reach, burn_in)

    def current(self, window: Any) -> Any:
        """Select the `L` steps from arrays that span the window."""
        return jax.tree.map(lambda x: x[self.burn_in : self.burn_in + len(self.reward)], window)

    def bootstrap(self, window: Any) -> Any:
        """Select the slot that each step bootstraps from, from arrays that span the window."""
        index = self.bootstrap_index
        return jax.tree.map(lambda x: x[index, jnp.arange(index.shape[1])], window)

    def intermediate(self, window: Any) -> Any:
        """Select the slots between the first step and the last slot of the window."""
        return jax.tree.map(lambda x: x[self.burn_in + 1 : -1], window)

    def discounted_sum(self, bonus: Float[Array, "M N"], discount: Scalar) -> Float[Array, "L N"]:
        """Sum a discounted bonus over the slots between each step and its bootstrap slot."""
        length, total = len(self.reward), jnp.zeros_like(self.reward)
        for step in range(1, len(bonus) - length + 2):
            inside = self.burn_in + step + jnp.arange(length)[:, None] < self.bootstrap_index
            total += jnp.where(inside, discount**step * bonus[step - 1 : step - 1 + length], 0.0)
        return total

    @property
    def trajectory(self) -> Trajectory:
        """The `L` steps, each with its next observation."""
        steps = self.current(self.slots)
        return to_trajectory(steps, self.current(jax.tree.map(lambda x: x[1:], self.slots)))

    @property
    def valid(self) -> Bool[Array, "L N"]:
        return self.current(self.slots.live)

    @property
    def action(self) -> Float[Array, "L N action"]:
        return self.current(self.slots.action)
