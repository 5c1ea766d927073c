"""The Lagrange multipliers of `limits`, set by proportional-integral control."""

from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core.moments import RunningMeanStd
from tropism.core.robust_moments import RobustMeanStd
from tropism.core.types import Metrics
from tropism.data.trajectory import Trajectory

Vector = Float[Array, " limits"]

_FIRST_STEPS, _SHARE_OF_STEPS, _MOST_STEPS = 4000, 0.25, 100_000
"""The steps over which a steady error of 1 adds 1 to the level: at first, growing, and at most."""
_PROPORTIONAL = 0.2
_RECENT_SHARE, _RECENT_EPISODES = 0.2, 10
"""The proportional term averages errors over this share of those steps, or this many episodes."""
_SPREAD_EPISODES = 200
_HIGHEST_LEVEL = 12.0


class Multipliers(eqx.Module):
    """Sets each limit's price, so that the mean cost of a training episode meets its target.

    The proportional term damps the oscillation that an integral alone has (Stooke et al. 2020).
    A price is `sinh(level)` times the ratio of the spreads of a step's reward and cost. It so has
    no unit to tune, can be exactly 0, and grows geometrically if a limit is hard to meet. An
    episode's error is its excess cost over the typical size of that excess. All arrays start at 0.
    """

    price: Vector
    """The reward that one unit of cost is worth."""
    shift: Vector
    """The target minus the limit. `train` sets it so that the user's policy meets the limit."""
    integral: Vector
    error: Vector
    cost: Vector
    """Recent means over episodes."""
    spread: Vector
    length: Float[Array, ""]
    """The root mean square of the excess cost, and the mean length, of many episodes."""
    episodes: Float[Array, ""]
    sums: Float[Array, "envs limits_and_length"]
    """Each environment's costs and steps in its current episode."""
    rewards: RobustMeanStd
    costs: RunningMeanStd

    @classmethod
    def initial(cls, limits: int, envs: int) -> Self:
        vector, zero = jnp.zeros(limits, jnp.float32), jnp.zeros((), jnp.float32)
        costs = jax.tree.map(jnp.zeros_like, RunningMeanStd.initial((limits,)))
        sums = jnp.zeros((envs, limits + 1), jnp.float32)
        return cls(*(vector,) * 6, zero, zero, sums, RobustMeanStd.initial(1), costs)

    def regroup(self, envs: int) -> Self:
        sums = jnp.zeros((envs, self.sums.shape[1]), jnp.float32)
        return eqx.tree_at(lambda x: x.sums, self, sums)

    def charge(self, cost: Any) -> Float[Array, "*B"]:
        return (cost * self.price).sum(-1)

    def update(self, steps: Trajectory, limits: Mapping[str, Any]) -> Self:
        """Count a rollout's episodes, and move the prices."""
        assert steps.cost is not None
        terms = jnp.concatenate([steps.cost, jnp.ones_like(steps.cost[..., :1])], -1)
        sums, totals = jax.lax.scan(_add_step, self.sums, (terms, steps.first, steps.valid))
        ended = (steps.done & steps.valid)[..., None]
        count, target = ended.sum(), np.array([limits[x] for x in sorted(limits)], "f") + self.shift
        episodes = self.episodes + count

        def moved(old: Array, values: Array, window: Any) -> Array:
            window = jnp.maximum(jnp.minimum(window, episodes), count).clip(1)
            return old + jnp.where(ended, values - old, 0.0).sum((0, 1)) / window

        excess = totals[..., :-1] - target
        length = moved(self.length, totals[..., -1:], _SPREAD_EPISODES)[0]
        spread = jnp.sqrt(moved(self.spread**2, excess**2, _SPREAD_EPISODES))
        errors = excess / jnp.where(spread > 0, spread, 1.0)
        rewards = self.rewards.update(steps.reward.reshape(1, -1), steps.valid.reshape(1, -1))
        costs = self.costs.update(steps.cost, steps.valid)
        period = jnp.minimum(_FIRST_STEPS + _SHARE_OF_STEPS * costs.count, _MOST_STEPS)
        period = jnp.maximum(period / length.clip(1), 3 * _RECENT_EPISODES)
        integral = self.integral + jnp.where(ended, errors, 0.0).sum((0, 1)) / period
        integral = integral.clip(0, _HIGHEST_LEVEL)
        recent = jnp.maximum(_RECENT_SHARE * period, _RECENT_EPISODES)
        error, cost = moved(self.error, errors, recent), moved(self.cost, totals[..., :-1], recent)
        level = jnp.maximum(integral + _PROPORTIONAL * error, 0)
        unit = _size(rewards.mean, rewards.variance) / _size(costs.mean, costs.variance)
        state = integral, error, cost, spread, length, episodes, sums, rewards, costs
        return type(self)(unit * jnp.sinh(level), self.shift, *state)

    def metrics(self, limits: Mapping[str, Any]) -> Metrics:
        names = sorted(limits)
        by_kind = {"cost": self.cost, "price": self.price}
        return {
            f"{kind}/{name}": x[i] for kind, x in by_kind.items() for i, name in enumerate(names)
        }


def _add_step(sums: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    terms, first, valid = step
    sums = jnp.where((first & valid)[:, None], 0.0, sums) + valid[:, None] * terms
    return sums, sums


def _size(mean: Array, variance: Array) -> Array:
    """Return the standard deviation, or for a constant its magnitude, or else 1."""
    size = jnp.where(variance > 1e-12 * mean**2, jnp.sqrt(variance), abs(mean))
    return jnp.where(size > 0, size, 1.0)
