"""From raw rewards to those that critics learn from. docs/untidy-values.md gives the reasons."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tropism.algorithms.common import rare_rewards
from tropism.algorithms.common.rare_rewards import RareRewards
from tropism.core.devices import max_over_runs
from tropism.core.flat import Flat
from tropism.core.robust_moments import RobustMeanStd
from tropism.core.types import Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.normalization import Normalizer
from tropism.spaces.leaf import LARGEST
from tropism.spaces.space import ActionSpace, Problem

_LARGEST_MEAN = 10.0
"""A mean beyond this many standard deviations is subtracted, where no choice depends on it."""
_DOMINANCE = 3.0
"""Outlying penalties are scaled down until their mean is this many times what a step can earn.
No policy could earn that back, so the best one stays the same."""
_HORIZON = 100.0
"""A penalty that ends episodes stays larger than this many steps of such a mean."""
_DOMINANT_VARIANCE = 16.0
_MANY_BONUSES = 50
"""So many outlying bonuses are no glitch, and stay where they fall, whatever the tests find."""
_BESIDE_A_CONSTANT = 128.0
"""Where nearly all rewards are one constant, those within this many times its size are ordinary."""
_MANY = 10
"""So many outlying penalties without a known cause are reported."""

Number = Float[Array, ""]
BySign = Float[Array, "2"]
"""For rewards below the ordinary range, and for those above it."""


class Outliers(NamedTuple):
    """The rewards beyond the ordinary range. A size is how far one lies beyond it."""

    events: BySign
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
            events=self.events + (flat > 0).sum(1),
            total=self.total + capped.sum((1, 2)),
            norm=jnp.hypot(self.norm, jnp.sqrt((capped**2).sum((1, 2)))),
            terminal=terminal,
            largest=largest,
            second=second,
            table=self.table.update(rows, inputs, jnp.stack([capped, sizes > 0], 1)),
        )


def _reached_goal(terminal: BySign) -> Bool[Array, "2"]:
    """A bonus at the end of an episode is believed at once, for a second may be long in coming."""
    return (terminal > 0) & jnp.array([False, True])


class Effect(NamedTuple):
    """What the outliers add to a reward that has been clipped to the ordinary range."""

    gain: BySign
    """The factor on a step's own excess."""
    unscaled: Number
    """Of a penalty's excess, this much is never scaled down, so a smaller kind keeps its size."""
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
    steps: Number
    taken: Float[Array, " options"]
    """How many of them took each option of the action."""
    ordinary: RobustMeanStd
    low: Number
    high: Number
    """The ordinary range."""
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


class Tail(NamedTuple):
    outliers: Outliers
    effect: Effect


class RewardTransform(eqx.Module):
    """Subtracts a large constant, and replaces rare outliers by their expectation.

    Rewards with neither pass unchanged. A constant changes no choice if all episodes have one
    length, so it is subtracted only until an episode terminates early.
    """

    body: Flat
    """The `Statistics`."""
    tail: Flat
    """The `Tail`, which changes only while there are outliers."""
    episode_lengths: Int[Array, " envs"]

    @classmethod
    def initial(cls, problem: Problem, carry_size: int) -> Self:
        """`carry_size` is that of the policy's memory."""
        blank = Normalizer.initial(problem.observations, enabled=False)
        inputs = jax.eval_shape(blank.__call__, problem.observations.zeros())
        table = RareRewards.initial(problem, sum(x.size for x in inputs.values()) + carry_size)
        zero, pair = jnp.zeros((), jnp.float32), jnp.zeros(2, jnp.float32)
        by_option = jnp.zeros(rare_rewards.option_count(problem.actions), jnp.float32)
        effect = Effect(pair, zero, by_option, zero, zero, zero + 1, zero, pair)
        tail = Tail(Outliers(pair, pair, pair, pair, pair, pair, table), effect)
        body = Statistics(
            zero, by_option, RobustMeanStd.initial(1), zero - LARGEST, zero + LARGEST, *[zero] * 6
        )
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
        """What each transformed reward lacks."""
        found = self.statistics
        return jnp.where(found.fixed_length, self.effect.true_common - found.shift, 0.0)

    @property
    def unexplained(self) -> Bool[Array, ""]:
        """Whether the outlying penalties are mostly charged to every step alike."""
        effect = self.effect
        spread = effect.gain[0] < effect.penalty_scale / 2
        return spread & (abs(effect.by_option).max() < -effect.common)

    @property
    def usual_size(self) -> Number:
        """The root mean square of the rewards without the outlying penalties."""
        found = self.statistics
        mean, variance = found.ordinary.mean[0] - found.center, found.ordinary.variance[0]
        return jnp.sqrt(mean**2 + variance + self.effect.variance[1]) + 1e-30

    @property
    def dominated(self) -> Bool[Array, ""]:
        """Whether outlying penalties vary far more than the other rewards are large."""
        return self.effect.variance[0] > _DOMINANT_VARIANCE * self.usual_size**2

    @property
    def penalty_variance(self) -> Number:
        """The variance per step, in the user's unit, that outlying penalties add to returns."""
        found, (outliers, _) = self.statistics, self.tail.tree()
        return outliers.norm[0] ** 2 / found.steps.clip(1)

    def regroup(self, envs: int) -> Self:
        return dataclasses.replace(self, episode_lengths=jnp.zeros(envs, jnp.int32))

    def with_steps(self, steps: Scalar) -> Self:
        return dataclasses.replace(
            self, body=Flat.of(self.statistics._replace(steps=jnp.float32(steps)))
        )

    @jax.jit
    def __call__(self, reward: Float[Array, "*B"], action: Float[Array, "*B action"]) -> Array:
        found, (outliers, effect) = self.statistics, self.tail.tree()
        excess = effect.gain[1] * (reward - found.high).clip(0, 2 * outliers.second[1])
        penalty = (found.low - reward).clip(0, 2 * outliers.second[0])
        excess -= jnp.maximum(effect.gain[0] * penalty, jnp.minimum(penalty, effect.unscaled))
        excess += rare_rewards.expected(effect.by_option, self._actions, action)
        return reward.clip(found.low, found.high) + found.shift + excess

    def offset_value(self, discount: Scalar, step: Scalar | None = None) -> Array:
        """What a value of transformed rewards lacks at a step of an episode, or halfway through."""
        found = self.statistics
        left = (found.longest + 1) / 2 if step is None else jnp.maximum(found.longest - step, 1)
        return self.offset * _discounted(left, found.shortest > 0, discount)

    def value_change(self, earlier: Self, discount: Scalar) -> Number:
        """How far the values of the transformed rewards have moved since an earlier transform."""
        then = earlier.statistics  # The values were learned from the episodes until then.
        steps = _discounted((then.longest + 1) / 2, then.shortest > 0, discount)
        return (self.statistics.shift - then.shift) * steps

    @jax.jit
    def update(self, rows: Trajectory, inputs: dict[str, Array], carry: Array) -> Self:
        """Take in rows with their normalised observations, and the policy's memory."""
        found = self.statistics
        ordinary = _beside_a_constant(found.ordinary, rows)
        ordinary = ordinary.update(
            rows.reward.reshape(1, -1), rows.valid.reshape(1, -1), sparse=False
        )
        low, high = (end[0] for end in ordinary.ordinary)
        mean, variance = ordinary.mean[0], ordinary.variance[0]
        latest, lengths = jax.lax.scan(_count_step, self.episode_lengths, (rows.first, rows.valid))
        ended = jnp.where(rows.valid & rows.terminated, lengths, jnp.inf).min()
        shortest = jnp.minimum(ended, jnp.where(found.shortest > 0, found.shortest, jnp.inf))
        found = found._replace(
            steps=found.steps + rows.valid.sum(),
            taken=found.taken + rare_rewards.options_taken(self._actions, rows),
            ordinary=ordinary,
            low=low,
            high=high,
            longest=jnp.maximum(found.longest, lengths.max()),
            shortest=jnp.where(jnp.isfinite(shortest), shortest, 0.0),
        )
        drifted = (((mean - found.center) / _LARGEST_MEAN) ** 2 > variance) & (variance > 0)
        center = jnp.where(found.fixed_length, jnp.where(drifted, mean, found.center), 0.0)
        body = Flat.of(found._replace(center=center))

        def with_outliers() -> Flat:
            parts = [x.reshape(*rows.valid.shape, -1) for x in (*inputs.values(), carry)]
            return Flat.of(_tail(self.tail.tree(), body.tree(), rows, jnp.concatenate(parts, -1)))

        needed = _has_outliers(found).any() | (self.tail.tree().outliers.events.max() > 0)
        tail = jax.lax.cond(max_over_runs(needed), with_outliers, lambda: self.tail)
        found, effect = body.tree(), tail.tree().effect
        shift = jnp.where(found.fixed_length, -found.center, effect.common)
        found = found._replace(
            shift=shift,
            mean=found.ordinary.mean[0] + shift + effect.mean,
            std=jnp.sqrt(found.ordinary.variance[0] + effect.variance.sum()),
        )
        return type(self)(Flat.of(found), tail, latest)


def outlier_warnings(rewards: RewardTransform) -> dict[str, str]:
    """A message, under a name of its own, if there are penalties without a known cause."""
    rewards = jax.device_get(rewards)
    found, (outliers, effect) = rewards.statistics, rewards.tail.tree()
    matters = effect.true_common**2 > 0.01 * found.ordinary.variance[0]
    if outliers.events[0] < _MANY or not (matters and rewards.unexplained):
        return {}
    message = (
        f"{outliers.events[0]:,.0f} of {found.steps:,.0f} rewards were penalties far below all the "
        f"others, down to {found.ordinary.lowest[0]:.3g}. Nothing that the agent sees or does "
        "predicts them so far, so their mean is charged to every step. If they can be avoided, "
        "the policy may not be doing so: put their cause into the observation, let it explore for "
        "longer, or have the simulator charge their expected cost."
    )
    return {"unexplained penalties": message}


def _beside_a_constant(moments: RobustMeanStd, rows: Trajectory) -> RobustMeanStd:
    """A constant has no deviation to judge a penalty by, so its size stands in for one."""
    usual = jnp.where(rows.valid, rows.reward, -LARGEST).max()
    excess = (rows.valid * ((rows.reward == usual) - 0.8)).sum()
    constant, reach = (
        (moments.seen == 0) & (excess > 0) & (usual != 0),
        _BESIDE_A_CONSTANT * abs(usual),
    )
    start: dict[str, Scalar] = {
        "count": 1e-6,
        "mean": usual,
        "least": usual - reach,
        "most": usual + reach,
        "varied": 1.0,
    }
    changes = {name: jnp.where(constant, x, getattr(moments, name)) for name, x in start.items()}
    return dataclasses.replace(moments, **changes)


def _count_step(length: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
    first, valid = row
    length = jnp.where(first & valid, 0, length) + valid
    return length, length


def _discounted(steps: Scalar, ends: Array, discount: Scalar) -> Array:
    """The discounted count of the steps that are left, which if episodes never end are many."""
    rest = jnp.where(ends, discount**steps, 0.0)
    series = (1 - rest) / jnp.maximum(1 - discount, 1e-6)
    return jnp.where(discount < 1, series, steps)


def _has_outliers(found: Statistics) -> Bool[Array, "2"]:
    return jnp.concatenate([found.ordinary.lowest < found.low, found.ordinary.highest > found.high])


def _tail(tail: Tail, found: Statistics, rows: Trajectory, inputs: Array) -> Tail:
    sizes = jnp.stack([found.low - rows.reward, rows.reward - found.high])
    outliers = tail.outliers.update(rows, inputs, jnp.where(rows.valid, sizes, 0.0).clip(0))
    # Once the ordinary range has grown to hold them all, they were no outliers.
    outliers = jax.tree.map(lambda x: x * _has_outliers(found).any(), outliers)
    return Tail(outliers, _effect(outliers, found))


def _effect(outliers: Outliers, found: Statistics) -> Effect:
    ordinary, table = found.ordinary, outliers.table
    steps = jnp.maximum(ordinary.seen[0], 1)
    mean = _has_outliers(found) * outliers.total / steps
    estimate = table.estimate(
        mean, found.taken / jnp.maximum(found.taken.sum() / table.actions.size, 1)
    )
    # Where they are most of the data, the "ordinary" rewards are the exception.
    majority = outliers.events.sum() > steps / 2
    believed = _reached_goal(outliers.terminal) | majority
    believed |= outliers.events >= jnp.array([jnp.inf, _MANY_BONUSES])
    as_it_is = jnp.where(believed, 1.0, estimate.other_cause)

    bonus = jnp.where(
        outliers.second[1] > 0, abs(found.high - found.center) + outliers.largest[1], 0
    )
    allowed = _DOMINANCE * (jnp.hypot(ordinary.mean[0] - found.center, ordinary.std[0]) + bonus)
    deadly = outliers.terminal[0] > outliers.events[0] / 2
    allowed *= jnp.where(deadly, jnp.maximum(_HORIZON * outliers.events[0] / steps, 1), 1)
    scale = jnp.where((mean[0] > allowed) & ~majority, allowed / jnp.maximum(mean[0], 1e-30), 1.0)
    scales, signs = jnp.stack([scale, 1.0]), jnp.array([-1.0, 1.0])
    gain, modelled = as_it_is * scales, (1 - as_it_is) * signs

    edges = jnp.concatenate([ordinary.mean - found.low, found.high - ordinary.mean])
    share = outliers.events / steps
    spread = edges * jnp.sqrt(share) + gain * outliers.norm / jnp.sqrt(steps)
    by_option = (modelled * scales)[:, None] * estimate.by_option
    extra = scales * (mean - (1 - as_it_is) * estimate.common)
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
