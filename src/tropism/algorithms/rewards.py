"""From raw rewards to those that critics learn from. docs/untidy-values.md gives the reasons."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tropism.algorithms import rare_rewards
from tropism.algorithms.rare_rewards import RareRewards
from tropism.core.devices import most_of_any_run
from tropism.core.flat import Flat
from tropism.core.normalization import Normalizer
from tropism.core.robust import RobustMoments
from tropism.core.schedules import Scalar
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory
from tropism.core.trees import select

_LARGEST_MEAN = 10.0
"""A mean beyond this many standard deviations is subtracted, where no choice depends on it."""
_DOMINANCE = 3.0
"""Outlying penalties are scaled down until their mean is this many times the usual reward. No
policy could earn that back, so the best one stays the same."""
_HORIZON = 100.0
"""A penalty that ends episodes stays larger than this many steps of such a mean."""
_MANY = 10
"""So many outlying penalties without a known cause are reported."""

Number = Float[Array, ""]
BySign = Float[Array, "2"]
"""For rewards below the ordinary range, and for those above it."""


class Outliers(NamedTuple):
    """The rewards beyond the ordinary range. A size is how far one lies beyond it."""

    count: BySign
    total: BySign
    norm: BySign
    """The root of the sum of the squared sizes."""
    terminal: BySign
    largest: BySign
    second: BySign
    """None counts for more than twice the second largest, so a single one has bounded influence."""
    table: RareRewards

    def update(self, rows: Trajectory, inputs: Array, sizes: Float[Array, "2 T B"]) -> Self:
        flat = sizes.reshape(2, -1)
        earlier = jnp.stack([self.largest, self.second], 1)
        largest, second = jax.lax.top_k(jnp.concatenate([flat, earlier], 1), 2)[0].T
        terminal = self.terminal + ((sizes > 0) & rows.terminated).sum((1, 2))
        second = jnp.where(_reached_goal(terminal), largest, second)
        capped = jnp.minimum(sizes, 2 * second[:, None, None])
        return type(self)(
            count=self.count + (flat > 0).sum(1),
            total=self.total + capped.sum((1, 2)),
            norm=jnp.hypot(self.norm, jnp.sqrt((capped**2).sum((1, 2)))),
            terminal=terminal,
            largest=largest,
            second=second,
            table=self.table.update(rows, inputs, capped),
        )


def _reached_goal(terminal: BySign) -> Bool[Array, "2"]:
    """A bonus at the end of an episode is believed at once, for a second may be long in coming."""
    return (terminal > 0) & jnp.array([False, True])


class Effect(NamedTuple):
    """What the outliers add to a reward that has been clipped to the ordinary range."""

    gain: BySign
    """The factor on a step's own excess."""
    by_option: Float[Array, " options"]
    common: Number
    """What every step gets."""
    true_common: Number
    """The same, before penalties were scaled down."""
    penalty_scale: Number
    mean: Number
    """Of all but the common part."""
    variance: BySign


class Statistics(NamedTuple):
    count: Number
    ordinary: RobustMoments
    outliers: Outliers
    effect: Effect
    longest: Number
    """The most steps in any episode."""
    shortest: Number
    """The fewest steps in an episode that terminated, or 0 if none has."""
    center: Number
    """The constant that is subtracted."""
    shift: Number
    """All that is added to every reward."""
    mean: Number
    std: Number
    """Of the transformed rewards."""

    @property
    def fixed_length(self) -> Bool[Array, ""]:
        """Whether no episode has terminated sooner than another has ended."""
        return (self.shortest == 0) | (self.shortest >= self.longest)

    @property
    def unexplained(self) -> Bool[Array, ""]:
        """Whether the outlying penalties are mostly charged to every step alike."""
        return abs(self.effect.by_option).max() < -self.effect.common

    @property
    def dominated(self) -> Bool[Array, ""]:
        """Whether outlying penalties vary far more than the ordinary rewards do."""
        return self.effect.variance[0] > 16 * self.ordinary.variance[0]

    @property
    def offset(self) -> Number:
        """What each transformed reward lacks."""
        return jnp.where(self.fixed_length, self.effect.true_common - self.shift, 0.0)


class RewardTransform(eqx.Module):
    """Subtracts a large constant, and replaces rare outliers by their expectation.

    Rewards with neither pass unchanged. A constant changes no choice if all episodes have one
    length, so it is subtracted only until an episode terminates early.
    """

    vector: Flat
    """The `Statistics`."""
    episode_lengths: Int[Array, " envs"]

    @classmethod
    def initial(cls, problem: Problem, carry_size: int) -> Self:
        """`carry_size` is that of the policy's memory."""
        blank = Normalizer.initial(problem.observations, enabled=False)
        inputs = jax.eval_shape(blank.__call__, problem.observations.zeros())
        table = RareRewards.initial(problem, sum(x.size for x in inputs.values()) + carry_size)
        zero, pair = jnp.zeros((), jnp.float32), jnp.zeros(2, jnp.float32)
        by_option = jnp.zeros(rare_rewards.option_count(problem.actions), jnp.float32)
        effect = Effect(pair, by_option, zero, zero, zero + 1, zero, pair)
        outliers = Outliers(*[pair] * 6, table)
        statistics = Statistics(zero, RobustMoments.initial(1), outliers, effect, *[zero] * 6)
        return cls(Flat.of(statistics), jnp.zeros(problem.envs, jnp.int32))

    @property
    def statistics(self) -> Statistics:
        return self.vector.tree()

    def regroup(self, envs: int) -> Self:
        return dataclasses.replace(self, episode_lengths=jnp.zeros(envs, jnp.int32))

    def with_count(self, count: Scalar) -> Self:
        return dataclasses.replace(self, vector=Flat.of(self.statistics._replace(count=count)))

    def __call__(self, reward: Float[Array, "*B"], action: Float[Array, "*B action"]) -> Array:
        found = self.statistics
        effect, (low, high) = found.effect, (end[0] for end in found.ordinary.ordinary)
        low, high = (jnp.where(found.ordinary.count[0] > 0, x, reward) for x in (low, high))
        cap = 2 * found.outliers.second
        excess = effect.gain[1] * (reward - high).clip(0, cap[1])
        excess -= effect.gain[0] * (low - reward).clip(0, cap[0])
        excess += rare_rewards.expected(effect.by_option, found.outliers.table.actions, action)
        return reward.clip(low, high) + found.shift + excess

    def offset_value(self, discount: Scalar, step: Scalar | None = None) -> Array:
        """What a value of transformed rewards lacks at a step of an episode, or halfway through."""
        found = self.statistics
        left = jnp.where(found.shortest > 0, found.longest, 1e3 / jnp.maximum(1 - discount, 1e-3))
        left = left / 2 if step is None else jnp.maximum(left - step, 1)
        return found.offset * _discounted(left, discount)

    def value_change(self, earlier: Self, discount: Scalar) -> Number:
        """How far the values of the transformed rewards have moved since an earlier transform."""
        found = self.statistics
        left = jnp.where(found.shortest > 0, (found.shortest + found.longest) / 4, 1e3)
        return (found.shift - earlier.statistics.shift) * _discounted(left, discount)

    def update(self, rows: Trajectory, inputs: dict[str, Array], carry: Array) -> Self:
        """Take in rows with their normalised observations, and the policy's memory."""
        found = self.statistics
        count = found.count + rows.valid.sum()
        ordinary = found.ordinary.update(rows.reward.reshape(1, -1), rows.valid.reshape(1, -1))
        low, high = (end[0] for end in ordinary.ordinary)
        sizes = jnp.where(rows.valid, jnp.stack([low - rows.reward, rows.reward - high]), 0).clip(0)
        mean, std = ordinary.mean[0], ordinary.std[0]

        latest, lengths = jax.lax.scan(_count_step, self.episode_lengths, (rows.first, rows.valid))
        ended = jnp.where(rows.valid & rows.terminated, lengths, jnp.inf).min()
        shortest = jnp.minimum(ended, jnp.where(found.shortest > 0, found.shortest, jnp.inf))
        found = found._replace(
            longest=jnp.maximum(found.longest, lengths.max()),
            shortest=jnp.where(jnp.isfinite(shortest), shortest, 0.0),
        )
        drifted = (abs(mean - found.center) > _LARGEST_MEAN * std) & (std > 0)
        center = jnp.where(found.fixed_length, jnp.where(drifted, mean, found.center), 0.0)

        def with_outliers() -> tuple[Outliers, Effect]:
            earlier, (before, after) = found.outliers, found.ordinary.ordinary
            # Once the ordinary range has grown to hold them all, they were no outliers.
            growth = jnp.stack([before[0] - low, high - after[0]])
            stale = (earlier.largest <= growth.clip(0)).all()
            earlier = select(stale, jax.tree.map(jnp.zeros_like, earlier), earlier)
            parts = [x.reshape(*rows.valid.shape, -1) for x in (*inputs.values(), carry)]
            outliers = earlier.update(rows, jnp.concatenate(parts, -1), sizes)
            return outliers, _effect(outliers, ordinary, center)

        outliers, effect = jax.lax.cond(
            most_of_any_run((sizes.max() > 0) | (found.outliers.count.max() > 0)),
            with_outliers,
            lambda: (found.outliers, found.effect),
        )
        shift = jnp.where(found.fixed_length, -center, effect.common)
        found = found._replace(count=count, ordinary=ordinary, outliers=outliers, effect=effect)
        found = found._replace(center=center, shift=shift, mean=mean + shift + effect.mean)
        found = found._replace(std=jnp.sqrt(std**2 + effect.variance.sum()))
        return type(self)(Flat.of(found), latest)


def outlier_warnings(rewards: RewardTransform) -> dict[str, str]:
    """Messages on what was done with outlying penalties, by a name for each kind of message."""
    found = jax.device_get(rewards).statistics
    outliers, effect, messages = found.outliers, found.effect, {}
    low = float(found.ordinary.ordinary[0][0])
    seen = (
        f"{outliers.count[0]:,.0f} of {found.count:,.0f} rewards were penalties far below all the "
        f"others, down to {low - outliers.largest[0]:.3g}."
    )
    matters = -effect.true_common > 0.1 * found.ordinary.std[0]
    if outliers.count[0] >= _MANY and matters and found.unexplained:
        messages["unexplained penalties"] = (
            f"{seen} Nothing that the agent sees or does predicts them so far, so their mean is "
            "charged to every step. If they can be avoided, put their cause into the observation."
        )
    return messages


def _count_step(length: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
    first, valid = row
    length = jnp.where(first & valid, 0, length) + valid
    return length, length


def _discounted(steps: Scalar, discount: Scalar) -> Array:
    """The sum of so many powers of the discount, from the 0th."""
    return jnp.where(discount < 1, (1 - discount**steps) / jnp.maximum(1 - discount, 1e-9), steps)


def _effect(outliers: Outliers, ordinary: RobustMoments, center: Number) -> Effect:
    steps, table = jnp.maximum(ordinary.seen[0], 1), outliers.table
    mean, (low, high) = outliers.total / steps, ordinary.ordinary
    estimate = table.estimate(mean)
    # Where they are most of the data, the "ordinary" rewards are the exception.
    majority = outliers.count.sum() > steps / 2
    as_it_is = estimate.other_cause | _reached_goal(outliers.terminal) | majority

    allowed = _DOMINANCE * jnp.hypot(ordinary.mean[0] - center, ordinary.std[0])
    deadly = outliers.terminal[0] > outliers.count[0] / 2
    allowed *= jnp.where(deadly, jnp.maximum(_HORIZON * outliers.count[0] / steps, 1), 1)
    scale = jnp.where((mean[0] > allowed) & ~majority, allowed / jnp.maximum(mean[0], 1e-30), 1.0)
    scales, signs = jnp.stack([scale, 1.0]), jnp.array([-1.0, 1.0])
    gain, modelled = jnp.where(as_it_is, scales, 0.0), jnp.where(as_it_is, 0.0, signs)

    edges = jnp.concatenate([ordinary.mean - low, high - ordinary.mean])
    share = outliers.count / steps
    spread = edges * jnp.sqrt(share) + gain * outliers.norm / jnp.sqrt(steps)
    by_option = (modelled * scales)[:, None] * estimate.by_option
    extra = scales * jnp.where(as_it_is, mean, mean - estimate.common)
    return Effect(
        gain=gain,
        by_option=by_option.sum(0),
        common=(modelled * scales * estimate.common).sum(),
        true_common=(modelled * estimate.common).sum(),
        penalty_scale=scale,
        mean=(signs * (edges * share + extra)).sum(),
        variance=spread**2 + abs(extra) * abs(by_option).max(1),
    )
