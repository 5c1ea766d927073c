"""Transforms raw rewards into those that critics learn from. See docs/untidy-values.md for why."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tropism.algorithms.common import rare_rewards
from tropism.algorithms.common.rare_rewards import RareRewards
from tropism.core.devices import max_over_runs
from tropism.core.fields import concatenate
from tropism.core.pytrees import Flat
from tropism.core.robust_moments import RobustMeanStd
from tropism.core.types import Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.normalization import Normalizer
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import LARGEST
from tropism.spaces.problem import Problem

_LARGEST_MEAN = 10.0
"""A mean beyond this many standard deviations is subtracted, if the best policy is unaffected."""
_DOMINANCE = 3.0
"""Outlying penalties are scaled down until their mean is this many times a step's best reward.
No policy could make up for that, so the optimal policy is unchanged."""
_HORIZON = 100.0
"""A penalty that ends episodes stays larger than this many steps of such a mean."""
_DOMINANT_VARIANCE = 16.0
_MANY_BONUSES = 50
"""From this count on, outlying bonuses are kept unchanged, whatever the tests find."""
_CONSTANT_RANGE = 128.0
"""Where nearly all rewards are one constant, those within this many times its size are ordinary."""
_MANY_PENALTIES = 10
"""From this count on, outlying penalties without a known cause are reported."""

Number = Float[Array, ""]
BySign = Float[Array, "2"]
"""A pair: for rewards below the ordinary range, and for those above it."""


class Outliers(NamedTuple):
    """Statistics of rewards outside the ordinary range. A size is the distance from that range."""

    events: BySign
    total: BySign
    norm: BySign
    """The root of the sum of the squared sizes."""
    terminal: BySign
    largest: BySign
    second: BySign
    """The second largest size. Sizes are capped at twice this, to bound one outlier's influence."""
    table: RareRewards

    def update(self, batch: Trajectory, inputs: Array, sizes: Float[Array, "2 T B"]) -> Self:
        flat = sizes.reshape(2, -1)
        earlier = jnp.stack([self.largest, self.second], 1)
        largest, second = jax.lax.top_k(jnp.concatenate([flat, earlier], 1), 2)[0].T
        terminal = self.terminal + ((sizes > 0) & batch.terminated).sum((1, 2))
        second = jnp.where(_reached_goal(terminal), largest, second)
        capped = jnp.minimum(sizes, 2 * second[:, None, None])
        return type(self)(
            events=self.events + (flat > 0).sum(1),
            total=self.total + capped.sum((1, 2)),
            norm=jnp.hypot(self.norm, jnp.sqrt((capped**2).sum((1, 2)))),
            terminal=terminal,
            largest=largest,
            second=second,
            table=self.table.update(batch, inputs, jnp.stack([capped, sizes > 0], 1)),
        )


def _reached_goal(terminal: BySign) -> Bool[Array, "2"]:
    """Flag the bonuses if one has ended an episode, since a second may take long to come."""
    return (terminal > 0) & jnp.array([False, True])


class Effect(NamedTuple):
    """The correction that outliers add to a reward after it is clipped to the ordinary range."""

    gain: BySign
    """The factor on a step's own excess."""
    unscaled: Number
    """The part of a penalty's excess that is never scaled, so smaller kinds keep their size."""
    by_option: Float[Array, " options"]
    common: Number
    """The amount added to every step."""
    true_common: Number
    """`common` before penalties are scaled down."""
    penalty_scale: Number
    mean: Number
    """The mean of the correction without `common`."""
    variance: BySign


class Statistics(NamedTuple):
    steps: Number
    taken: Float[Array, " options"]
    """The number of steps that took each option of the action."""
    ordinary: RobustMeanStd
    low: Number
    high: Number
    """`low` and `high` bound the ordinary range."""
    longest: Number
    """The length of the longest episode."""
    shortest: Number
    """The length of the shortest episode that terminated, or 0 if none has."""
    center: Number
    """The constant that is subtracted."""
    shift: Number
    """The total that is added to every reward."""
    mean: Number
    std: Number
    """`mean` and `std` are those of the transformed rewards."""

    @property
    def fixed_length(self) -> Bool[Array, ""]:
        """Whether no episode has terminated in fewer steps than the longest one took."""
        return (self.shortest == 0) | (self.shortest >= self.longest)


class Tail(NamedTuple):
    outliers: Outliers
    effect: Effect


class Rescaling(NamedTuple):
    """A change of reward scale: a scaled value `v` becomes `factor v + shift` in the new `unit`."""

    factor: Array
    shift: Array
    unit: Scalar
    horizon: Scalar
    """The discounted number of steps in the longest episode."""


class RewardTransform(eqx.Module):
    """Subtracts a large constant from rewards, and replaces rare outliers by their expectation.

    Rewards with neither are unchanged. A constant leaves the optimal policy unchanged only if all
    episodes have the same length, so it is subtracted only until an episode terminates early.
    """

    body: Flat
    """The `Statistics`."""
    tail: Flat
    """The `Tail`, which changes only while there are outliers."""
    episode_lengths: Int[Array, " envs"]

    @classmethod
    def initial(cls, problem: Problem, carry_size: int) -> Self:
        """Create a transform without statistics, for a policy whose carry has `carry_size`."""
        normalizer = Normalizer.initial(problem.observations, enabled=False)
        inputs = jax.eval_shape(normalizer.__call__, problem.observations.zeros())
        input_size = sum(x.size for x in jax.tree.leaves(inputs))
        table = RareRewards.initial(problem, input_size + carry_size)
        zero, pair = jnp.zeros((), jnp.float32), jnp.zeros(2, jnp.float32)
        by_option = jnp.zeros(rare_rewards.option_count(problem.actions), jnp.float32)
        effect = Effect(pair, zero, by_option, zero, zero, zero + 1, zero, pair)
        tail = Tail(Outliers(pair, pair, pair, pair, pair, pair, table), effect)
        unbounded = zero - LARGEST, zero + LARGEST
        body = Statistics(zero, by_option, RobustMeanStd.initial(1), *unbounded, *[zero] * 6)
        return cls(Flat.of(body), Flat.of(tail), jnp.zeros(problem.envs, jnp.int32))

    @property
    def statistics(self) -> Statistics:
        return self.body.tree()

    @property
    def effect(self) -> Effect:
        return self.tail.tree().effect

    @property
    def _actions(self) -> ActionSpace:
        return self.tail.tree().outliers.table.actions

    @property
    def offset(self) -> Number:
        """The constant that the transform removes from each reward."""
        stats = self.statistics
        return jnp.where(stats.fixed_length, self.effect.true_common - stats.shift, 0.0)

    @property
    def unexplained(self) -> Bool[Array, ""]:
        """Whether the outlying penalties are mostly spread evenly over all steps."""
        effect = self.effect
        spread = effect.gain[0] < effect.penalty_scale / 2
        return spread & (abs(effect.by_option).max() < -effect.common)

    @property
    def usual_size(self) -> Number:
        """The root mean square of the rewards without the outlying penalties."""
        stats = self.statistics
        mean, variance = stats.ordinary.mean[0] - stats.center, stats.ordinary.variance[0]
        return jnp.sqrt(mean**2 + variance + self.effect.variance[1]) + 1e-30

    @property
    def dominated(self) -> Bool[Array, ""]:
        """Whether the outlying penalties' standard deviation far exceeds `usual_size`."""
        return self.effect.variance[0] > _DOMINANT_VARIANCE * self.usual_size**2

    @property
    def penalty_variance(self) -> Number:
        """The variance per step that outlying penalties add to unscaled returns."""
        stats, (outliers, _) = self.statistics, self.tail.tree()
        return outliers.norm[0] ** 2 / stats.steps.clip(1)

    def regroup(self, envs: int) -> Self:
        return dataclasses.replace(self, episode_lengths=jnp.zeros(envs, jnp.int32))

    def with_steps(self, steps: Scalar) -> Self:
        stats = self.statistics._replace(steps=jnp.float32(steps))
        return dataclasses.replace(self, body=Flat.of(stats))

    @jax.jit
    def __call__(self, reward: Float[Array, "*B"], action: Float[Array, "*B action"]) -> Array:
        stats, (outliers, effect) = self.statistics, self.tail.tree()
        excess = effect.gain[1] * (reward - stats.high).clip(0, 2 * outliers.second[1])
        penalty = (stats.low - reward).clip(0, 2 * outliers.second[0])
        excess -= jnp.maximum(effect.gain[0] * penalty, jnp.minimum(penalty, effect.unscaled))
        excess += rare_rewards.expectation(effect.by_option, self._actions, action)
        return reward.clip(stats.low, stats.high) + stats.shift + excess

    def offset_value(self, discount: Scalar, step: Scalar | None = None) -> Array:
        """Return the discounted sum of `offset` from a step, by default an episode's middle."""
        stats = self.statistics
        left = (stats.longest + 1) / 2 if step is None else jnp.maximum(stats.longest - step, 1)
        return self.offset * _discounted_steps(left, stats.shortest > 0, discount)

    def horizon(self, discount: Scalar) -> Array:
        """Return the discounted number of steps in the longest episode, and at least 1."""
        return _discounted_steps(self.statistics.longest.clip(1), jnp.array(True), discount)

    def value_change(self, previous: Self, discount: Scalar) -> Number:
        """Return how far the values of the transformed rewards have moved since `previous`."""
        old = previous.statistics  # The values were learned from the episodes until then.
        steps = _discounted_steps((old.longest + 1) / 2, old.shortest > 0, discount)
        return (self.statistics.shift - old.shift) * steps

    @jax.jit
    def update(self, batch: Trajectory, inputs: Mapping[str, Array], carry: Array) -> Self:
        """Update the statistics, given the batch's normalised observations and policy carries."""
        stats = self.statistics
        ordinary = _init_if_constant(stats.ordinary, batch)
        reward, valid = batch.reward.reshape(1, -1), batch.valid.reshape(1, -1)
        ordinary = ordinary.update(reward, valid, sparse=False)
        low, high = (end[0] for end in ordinary.ordinary)
        mean, variance = ordinary.mean[0], ordinary.variance[0]
        flags = batch.first, batch.valid
        latest, lengths = jax.lax.scan(_count_step, self.episode_lengths, flags)
        ended = jnp.where(batch.valid & batch.terminated, lengths, jnp.inf).min()
        shortest = jnp.minimum(ended, jnp.where(stats.shortest > 0, stats.shortest, jnp.inf))
        stats = stats._replace(
            steps=stats.steps + batch.valid.sum(),
            taken=stats.taken + rare_rewards.options_taken(self._actions, batch),
            ordinary=ordinary,
            low=low,
            high=high,
            longest=jnp.maximum(stats.longest, lengths.max()),
            shortest=jnp.where(jnp.isfinite(shortest), shortest, 0.0),
        )
        drifted = (((mean - stats.center) / _LARGEST_MEAN) ** 2 > variance) & (variance > 0)
        center = jnp.where(stats.fixed_length, jnp.where(drifted, mean, stats.center), 0.0)
        body = Flat.of(stats._replace(center=center))

        def with_outliers() -> Flat:
            tested = self.tail.tree().outliers.table.steps.size > 0
            parts = [concatenate(inputs, sorted(inputs), batch.valid.shape)] if tested else []
            parts.append(carry)
            tail = _update_tail(self.tail.tree(), body.tree(), batch, jnp.concatenate(parts, -1))
            return Flat.of(tail)

        needed = _has_outliers(stats).any() | (self.tail.tree().outliers.events.max() > 0)
        tail = jax.lax.cond(max_over_runs(needed), with_outliers, lambda: self.tail)
        stats, effect = body.tree(), tail.tree().effect
        shift = jnp.where(stats.fixed_length, -stats.center, effect.common)
        stats = stats._replace(
            shift=shift,
            mean=stats.ordinary.mean[0] + shift + effect.mean,
            std=jnp.sqrt(stats.ordinary.variance[0] + effect.variance.sum()),
        )
        return type(self)(Flat.of(stats), tail, latest)


def outlier_warnings(rewards: RewardTransform) -> dict[str, str]:
    """Return a warning, keyed by its name, if there are penalties without a known cause."""
    rewards = jax.device_get(rewards)
    stats, (outliers, effect) = rewards.statistics, rewards.tail.tree()
    matters = effect.true_common**2 > 0.01 * stats.ordinary.variance[0]
    if outliers.events[0] < _MANY_PENALTIES or not (matters and rewards.unexplained):
        return {}
    message = (
        f"{outliers.events[0]:,.0f} of {stats.steps:,.0f} rewards were penalties far below all the "
        f"others, down to {stats.ordinary.lowest[0]:.3g}. Nothing that the agent sees or does "
        "predicts them so far, so their mean is charged to every step. If they can be avoided, "
        "the policy may not be doing so: put their cause into the observation, let it explore for "
        "longer, or have the simulator charge their expected cost."
    )
    return {"unexplained penalties": message}


def _init_if_constant(moments: RobustMeanStd, batch: Trajectory) -> RobustMeanStd:
    """Initialise the ordinary range from the size of a nearly constant reward, which has no std."""
    usual = jnp.where(batch.valid, batch.reward, -LARGEST).max()
    excess = (batch.valid * ((batch.reward == usual) - 0.8)).sum()
    constant = (moments.seen == 0) & (excess > 0) & (usual != 0)
    radius = _CONSTANT_RANGE * abs(usual)
    bounds = {"least": usual - radius, "most": usual + radius}
    start: dict[str, Scalar] = {"count": 1e-6, "mean": usual, **bounds, "varied": 1.0}
    changes = {name: jnp.where(constant, x, getattr(moments, name)) for name, x in start.items()}
    return dataclasses.replace(moments, **changes)


def _count_step(length: Array, flags: tuple[Array, Array]) -> tuple[Array, Array]:
    first, valid = flags
    length = jnp.where(first & valid, 0, length) + valid
    return length, length


def _discounted_steps(steps: Scalar, terminates: Array, discount: Scalar) -> Array:
    """Return the discounted number of `steps`, or of infinitely many if no episode terminates."""
    rest = jnp.where(terminates, discount**steps, 0.0)
    series = (1 - rest) / jnp.maximum(1 - discount, 1e-6)
    return jnp.where(discount < 1, series, steps)


def _has_outliers(stats: Statistics) -> Bool[Array, "2"]:
    return jnp.concatenate([stats.ordinary.lowest < stats.low, stats.ordinary.highest > stats.high])


def _update_tail(tail: Tail, stats: Statistics, batch: Trajectory, inputs: Array) -> Tail:
    sizes = jnp.stack([stats.low - batch.reward, batch.reward - stats.high])
    outliers = tail.outliers.update(batch, inputs, jnp.where(batch.valid, sizes, 0.0).clip(0))
    # Once the ordinary range has grown to contain all outliers, their statistics are reset.
    outliers = jax.tree.map(lambda x: x * _has_outliers(stats).any(), outliers)
    return Tail(outliers, _outlier_effect(outliers, stats))


def _outlier_effect(outliers: Outliers, stats: Statistics) -> Effect:
    ordinary, table = stats.ordinary, outliers.table
    steps = jnp.maximum(ordinary.seen[0], 1)
    mean = _has_outliers(stats) * outliers.total / steps
    usage = stats.taken / jnp.maximum(stats.taken.sum() / table.actions.size, 1)
    estimate = table.estimate(mean, usage)
    # If outliers are most of the data, the "ordinary" rewards are the exception.
    majority = outliers.events.sum() > steps / 2
    trusted = _reached_goal(outliers.terminal) | majority
    trusted |= outliers.events >= jnp.array([jnp.inf, _MANY_BONUSES])
    kept_share = jnp.where(trusted, 1.0, estimate.other_cause)

    has_bonus = outliers.second[1] > 0
    bonus = jnp.where(has_bonus, abs(stats.high - stats.center) + outliers.largest[1], 0)
    allowed = _DOMINANCE * (jnp.hypot(ordinary.mean[0] - stats.center, ordinary.std[0]) + bonus)
    mostly_terminal = outliers.terminal[0] > outliers.events[0] / 2
    allowed *= jnp.where(mostly_terminal, jnp.maximum(_HORIZON * outliers.events[0] / steps, 1), 1)
    scale = jnp.where((mean[0] > allowed) & ~majority, allowed / jnp.maximum(mean[0], 1e-30), 1.0)
    scales, signs = jnp.stack([scale, 1.0]), jnp.array([-1.0, 1.0])
    gain, modelled = kept_share * scales, (1 - kept_share) * signs

    edges = jnp.concatenate([ordinary.mean - stats.low, stats.high - ordinary.mean])
    share = outliers.events / steps
    spread = edges * jnp.sqrt(share) + gain * outliers.norm / jnp.sqrt(steps)
    by_option = (modelled * scales)[:, None] * estimate.by_option
    extra = scales * (mean - (1 - kept_share) * estimate.common)
    return Effect(
        gain=gain,
        unscaled=gain[0] * outliers.total[0] / jnp.maximum(outliers.events[0], 1),
        by_option=by_option.sum(0),
        common=(modelled * scales * estimate.common).sum(),
        true_common=(modelled * estimate.common).sum(),
        penalty_scale=scale,
        mean=(signs * (edges * share + extra)).sum(),
        variance=spread**2 + abs(extra) * abs(by_option).max(1),
    )
