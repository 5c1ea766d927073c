"""The bonus of `explore=True`, from counts of hashed observations (Tang et al. 2017)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from tropism.core import randomness
from tropism.core.fields import concatenate
from tropism.core.robust_moments import RobustMeanStd
from tropism.data.trajectory import Trajectory
from tropism.nn.normalization import Normalizer, fixed_scaling

_BUCKETS = 2**16
_RECENT_STEPS = 256
"""How far back within an episode a repeated observation is recognised."""
_DIMENSIONS = 6
"""More continuous values than this are projected, or no two observations would share a cell."""
_CELLS, _RANGE, _FINEST = 4000, 5.0, 0.25
"""About this many cells cover `_RANGE` standard deviations, unless they would be `_FINEST`."""


class Novelty(eqx.Module):
    """Pays `scale / sqrt(n)` on an episode's first visit to a cell, for n episodes' visits so far.

    The count leads to what is new in a fixed world. Paying once per episode keeps the policy moving
    in a world that is generated anew for each episode (Henaff et al. 2023). All arrays start at 0.
    """

    counts: Float[Array, " buckets"]
    recent: UInt32[Array, "envs steps"]
    """The cells of each environment's latest steps in its current episode."""
    rewards: RobustMeanStd
    highest: Float[Array, "2"]
    """The two highest rewards so far."""

    @classmethod
    def initial(cls, envs: int) -> Self:
        counts, highest = jnp.zeros(_BUCKETS, jnp.float32), jnp.zeros(2, jnp.float32)
        return cls(counts, _no_cells(envs), RobustMeanStd.initial(1), highest)

    def regroup(self, envs: int) -> Self:
        return dataclasses.replace(self, recent=_no_cells(envs))

    @property
    def scale(self) -> Float[Array, ""]:
        """How far a good reward is above the mean, so that the bonus is in the user's unit.

        It uses the second highest reward, since the highest may be a glitch.
        """
        gain, cost = self.highest[1] - self.rewards.mean[0], abs(self.rewards.lowest[0])
        return jnp.where(gain > 1e-6 * cost, gain, jnp.where(cost > 0, cost, 1.0))

    def bonus(self, bucket: Int[Array, "*B"]) -> Float[Array, "*B"]:
        """Return the bonus of steps by the present counts, given what `update` returned."""
        return jnp.where(bucket > 0, self.scale * jax.lax.rsqrt(self.counts[bucket].clip(1)), 0.0)

    def update(self, normalizer: Normalizer, steps: Trajectory) -> tuple[Self, Int[Array, "T B"]]:
        """Count the cells that the steps lead to. Return their buckets, or 0 for a repeat visit."""
        cell = cells(normalizer, steps.next_observation, steps.valid.shape)
        recent, is_new = jax.lax.scan(_visit, self.recent, (cell, steps.first, steps.valid))
        bucket = jnp.where(is_new, 1 + cell % (_BUCKETS - 1), 0).astype(jnp.int32)
        counts = self.counts.at[bucket].add(1.0)

        reward, valid = steps.reward.reshape(1, -1), steps.valid.reshape(1, -1)
        known = jnp.append(self.rewards.seen > np.arange(2), valid)
        candidates = jnp.where(known, jnp.append(self.highest, reward), -jnp.inf)
        highest = jax.lax.top_k(candidates, 2)[0]
        highest = jnp.where(jnp.isfinite(highest), highest, 0.0)
        return type(self)(counts, recent, self.rewards.update(reward, valid), highest), bucket


def _no_cells(envs: int) -> UInt32[Array, "envs steps"]:
    return jnp.zeros((envs, _RECENT_STEPS), jnp.uint32)


def _visit(recent: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Bool[Array, " envs"]]:
    cell, first, valid = (x[:, None] for x in step)
    earlier = jnp.where(first, 0, recent)
    is_new = (valid & (earlier != cell)).all(1)
    return jnp.where(valid, jnp.concatenate([cell, earlier[:, :-1]], 1), recent), is_new


def cells(
    normalizer: Normalizer, observation: Mapping[str, Array], batch: tuple[int, ...]
) -> UInt32[Array, "*B"]:
    """Hash observations to numbers other than 0, which are equal for observations that are alike.

    Discrete fields must be equal, and continuous ones must round to the same point of a grid. The
    order of a set's items does not matter.
    """
    space, scaled, exact = normalizer.space, {}, []
    if discrete := [leaf.name for leaf in space.plain if leaf.name not in space.boxes]:
        exact.append(concatenate(normalizer(observation), discrete, batch))
    for pack, stored in space.packed(observation):
        leaf: Any = pack.leaf
        if leaf.name in space.boxes:
            nearest, remainder = leaf.parts(stored)
            scaling = normalizer.pack_scaling(pack) or fixed_scaling(leaf)
            x = nearest if remainder is None else nearest - scaling.origin + remainder
            # Uncentred, and scaled by a power of two, so the grid stays put as statistics drift.
            scaled[leaf.name] = (x * 2 ** -jnp.round(jnp.log2(scaling.scale))).clip(-1e6, 1e6)
    key = randomness.wrap_key(jnp.zeros(2, jnp.uint32))
    if scaled:
        x = concatenate(space.layout.fields(scaled), list(space.boxes), batch)
        if (size := x.shape[-1]) > _DIMENSIONS:
            x = x @ ((2 * randomness.uniform(key, (size, _DIMENSIONS)) - 1) * math.sqrt(3 / size))
        exact.append(jnp.floor(x / max(_RANGE / _CELLS ** (1 / x.shape[-1]), _FINEST) + 0.43))
    numbers = jnp.concatenate(exact or [jnp.zeros((*batch, 1), jnp.float32)], -1)
    words = jax.lax.bitcast_convert_type(jnp.where(numbers == 0, 0.0, numbers), jnp.uint32)
    for name, inner in normalizer.items.items():
        fields, present, _ = space.sets[name].unpack(observation)
        total = cells(inner, fields, present.shape).sum(-1, where=present, keepdims=True)
        words = jnp.concatenate([words, total], -1)
    keys = randomness.bits(key, (words.shape[-1], 2))
    return randomness.fold_key_data(keys, words >> np.uint32(1))[..., 0].sum(-1) | np.uint32(1)
