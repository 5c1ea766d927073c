"""Returns and advantages. Time is the first axis; any further axes are a batch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tropism.core.types import Scalar


def generalized_advantages(
    reward: Float[Array, "T *B"],
    value: Float[Array, "T *B"],
    next_value: Float[Array, "T *B"],
    terminated: Bool[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    valid: Bool[Array, "T *B"],
    discount: Scalar,
    trace_decay: Scalar,
) -> Float[Array, "T *B"]:
    """Compute generalised advantage estimates (GAE, Schulman et al. 2016).

        delta[t] = reward[t] + discount next_value[t] - value[t]
        A[t] = delta[t] + discount trace_decay A[t + 1]

    Termination drops `next_value[t]`, and either flag drops `A[t + 1]`. Padding has advantage 0.
    Adding `value` gives the TD(lambda) return.
    """
    delta = reward + discount * jnp.where(terminated, 0.0, next_value) - value
    decay = jnp.where(terminated | truncated | ~valid, 0.0, discount * trace_decay)

    def backward(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * next_advantage
        return advantage, advantage

    steps = jnp.where(valid, delta, 0.0), decay
    return jax.lax.scan(backward, jnp.zeros_like(delta[0]), steps, reverse=True)[1]
