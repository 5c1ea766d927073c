"""Randomness that an off-policy algorithm adds to its policy's actions."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from tropism.core.pytrees import consecutive
from tropism.nn.distributions import standard_normal
from tropism.nn.heads import UniformHead


class Exploration(eqx.Module):
    """Adds Gaussian noise, then resamples each element uniformly with probability `random`.

    Warm-up is `random = 1`. With a `correlation` the noise is an Ornstein-Uhlenbeck process of
    standard deviation `std`, whose state is the end of the policy's carry.
    """

    random: Float[Array, ""]
    std: Float[Array, ""] | None
    """The scale of the Gaussian noise. None unless the whole action is continuous."""
    correlation: Float[Array, ""] | None
    uniform: UniformHead

    @property
    def carry_size(self) -> int:
        return 0 if self.correlation is None else self.uniform.actions.size

    @property
    def _noise_sizes(self) -> list[int]:
        size = self.uniform.actions.size
        return [size, self.uniform.noise_size, 0 if self.std is None else 2 * size]

    @property
    def noise_size(self) -> int:
        return sum(self._noise_sizes)

    def __call__(
        self, carry: Array, action: Array, mask: Array, noise: Array
    ) -> tuple[Array, Array]:
        coins, for_uniform, for_normal = (noise[..., i] for i in consecutive(self._noise_sizes))
        if self.std is not None:
            offset = standard_normal(for_normal)
            if (rho := self.correlation) is not None:
                carry = offset = rho * carry + jnp.sqrt(1 - rho**2) * offset
            action = (action + self.std * offset).clip(-1.0, 1.0)
        random_action = self.uniform(action, mask).sample(for_uniform)
        return carry, jnp.where(coins < self.random, random_action, action)
