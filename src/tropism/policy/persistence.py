"""Exploration that is correlated in time: the sampling noise is held for several steps.

Independent noise averages out, so it rarely finds a reward that takes momentum or a long walk. Held
noise repeats a random choice for a random duration (Dabney et al. 2021). Each single step's noise
is still uniform, so this works for every distribution and mask.
"""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from tropism.core import randomness
from tropism.core.types import AnyArray, Scalar
from tropism.data.trajectory import Trajectory

_BLOCK = 64
"""An environment's noise is either held or independent throughout a block of this many steps."""
_SHORTEST, _LONGEST = 2, 6
"""A hold lasts from 2**_SHORTEST to 2**_LONGEST steps."""
_USUAL_SHARE, _LARGEST_SHARE = 0.3, 0.8
_FEW_ELEMENTS = 2
"""With more continuous elements, held noise throws a body about more often than it helps it on."""
_ENOUGH_EVENTS = 0.2
"""The events per episode from which independent noise gives enough to learn from."""
_EPISODES, _EPISODE_STEPS = 50, 1000
"""The approximate number of recent episodes that count, and the steps that count as one more."""


class Persistence(eqx.Module):
    """The share of the time for which noise is held. It rises while rewards give no signal.

    The signal is the number of events: rewards above the lowest one, and terminations of episodes
    of costs. With enough of them the share can be 0, which suits a policy gradient. That would
    credit a discrete option for its repetitions too. And if held noise ends episodes, as when a
    robot falls, it would shrink the standard deviation before the policy has found a good gait.
    """

    share: Float[Array, ""]
    lowest: Float[Array, ""]
    """The lowest reward so far, or 0 if that is lower."""
    events: Float[Array, ""]
    terminations: Float[Array, ""]
    episodes: Float[Array, ""]
    """Decaying counts."""

    @classmethod
    def initial(cls) -> Self:
        return cls(*[jnp.zeros((), jnp.float32)] * 5)

    def update(self, steps: Trajectory, *, off_policy: bool, continuous: int) -> Self:
        """Count a rollout's events and set the share.

        `continuous` is the action's size if all of its elements are continuous, and otherwise 0.
        """
        lowest = jnp.minimum(self.lowest, steps.reward.min(where=steps.valid, initial=0.0))
        is_event = (steps.reward > lowest) | (steps.terminated & (steps.reward < 0))
        new_episodes = (steps.done + 1 / _EPISODE_STEPS).sum(where=steps.valid)
        keep = jnp.exp(-new_episodes / _EPISODES)
        events = keep * self.events + (is_event & steps.valid).sum()
        episodes = keep * self.episodes + new_episodes
        terminations = keep * self.terminations + (steps.terminated & steps.valid).sum()
        shortage = (episodes - events / _ENOUGH_EVENTS) / (episodes + 2)
        survival = 1 - terminations / (episodes + 1e-6)
        harmless = continuous <= _FEW_ELEMENTS if off_policy else bool(continuous) * survival
        share = jnp.maximum(_LARGEST_SHARE * shortage, _USUAL_SHARE * harmless)
        return type(self)(share, lowest, events, terminations, episodes)


def hold_noise(
    noise: Float[AnyArray, "*B T envs size"],
    share: Scalar,
    key_data: randomness.KeyData,
    step: UInt32[AnyArray, "*B T"],
    xp: Any,
) -> Float[AnyArray, "*B T envs size"]:
    """Replace a share of the noise by held noise, in NumPy or JAX.

    The result depends only on the key and on each step's number, so a hold continues from one
    rollout into the next without any state.
    """
    envs, size = noise.shape[-2:]
    block_stream, hold_stream = (randomness.fold_key_data(key_data, np.uint32(i)) for i in (0, 1))
    block_keys = randomness.fold_key_data(block_stream, step // np.uint32(_BLOCK))
    draws = randomness.uniform_at(block_keys, xp.arange(2 * envs, dtype="uint32"))
    coin, duration = draws[..., :envs], draws[..., envs:]
    power = (_SHORTEST + duration * (_LONGEST - _SHORTEST + 1)).astype("uint32")
    hold_keys = randomness.fold_key_data(hold_stream, (step[..., None] >> power) << power)
    counter = xp.arange(envs * size, dtype="uint32").reshape(envs, size)
    return xp.where((coin < share)[..., None], randomness.uniform_at(hold_keys, counter), noise)
