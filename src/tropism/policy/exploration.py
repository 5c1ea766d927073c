"""Randomness that an off-policy algorithm adds to its policy's actions."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from tropism.core.flat import consecutive
from tropism.nn.distributions import standard_normal
from tropism.nn.heads import UniformHead
from tropism.spaces.space import ActionSpace


class Exploration(eqx.Module):
    """Jitters numbers, then replaces each element by a random legal one with probability `random`.

    Warm-up is `random = 1`. With a `correlation` the jitter is an Ornstein-Uhlenbeck process of
    standard deviation `std`, whose state is the end of the policy's carry.
    """

    random: Float[Array, ""]
    std: Float[Array, ""] | None
    """Only for an action that is all numbers."""
    correlation: Float[Array, ""] | None
    uniform: UniformHead

    @property
    def _actions(self) -> ActionSpace:
        return self.uniform.actions

    @property
    def carry_size(self) -> int:
        return 0 if self.correlation is None else self._actions.size

    @property
    def _noise_sizes(self) -> list[int]:
        size = self._actions.size
        return [size, self.uniform.noise_size, 0 if self.std is None else 2 * size]

    @property
    def noise_size(self) -> int:
        return sum(self._noise_sizes)

    def __call__(
        self, carry: Array, action: Array, mask: Array, noise: Array
    ) -> tuple[Array, Array]:
        coins, for_uniform, for_jitter = (noise[..., i] for i in consecutive(self._noise_sizes))
        if self.std is not None:
            jitter = standard_normal(for_jitter)
            if self.correlation is not None:
                carry = jitter = (
                    self.correlation * carry + jnp.sqrt(1 - self.correlation**2) * jitter
                )
            action = (action + self.std * jitter).clip(-1.0, 1.0)
        random = self.uniform(action, mask).sample(for_uniform)
        return carry, jnp.where(coins < self.random, random, action)
