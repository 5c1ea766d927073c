"""What the algorithms that learn from a replay share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tropism.algorithms.base import Algorithm, Values
from tropism.core import randomness
from tropism.core.devices import most_of_any_run
from tropism.core.errors import TropismError
from tropism.core.flat import Flat
from tropism.core.minibatches import Metrics
from tropism.core.moments import Moments, mean
from tropism.core.normalization import Normalizer
from tropism.core.schedules import Exponential, Fraction, Limit, Scalar, Weight, now
from tropism.core.settings import Count, Whole
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory
from tropism.core.trees import zeros_like_result
from tropism.nn.network import Backbone, Inputs, Network, reset
from tropism.nn.options import Options, Tables
from tropism.policy.actor import Actor
from tropism.replay.ring import Replay, Slots
from tropism.replay.sample import Sample

Networks = TypeVar("Networks")
Steps = Annotated[int, pydantic.Field(ge=1, le=200)]


class OffPolicy(Algorithm):
    """The settings of the algorithms that learn from a replay.

    Attributes:
        batch_size: The steps in one gradient step.
        replay_capacity: The observations kept, over all environments.
        warmup_steps: Steps of random legal actions before learning starts.
        update_every: Environment steps between two updates, rounded up to a multiple of `envs`.
        gradient_steps: Per `update_every` steps. With None the algorithm chooses.
        n_step: The rewards in a target before it bootstraps.
        target_rate: * How far the target network moves towards the trained one. 1 copies it.
        target_every: Gradient steps between two such moves.
        priority_exponent: * Draw steps by their TD error to this power. None draws uniformly.
        importance_exponent: * How fully the bias of prioritised replay is corrected.
        sequence_length: With a memory, gradients flow back through this many steps.
        burn_in: With a memory, the steps before a sequence that only refresh its stored carry.
    """

    default_envs: ClassVar[int] = 4
    reads_next_mask: ClassVar[bool] = True
    default_replay_ratio: ClassVar[float] = 1.0
    """Gradient steps per environment step. With a memory it is a quarter of this."""

    learning_rate: Weight = Exponential(1e-3, 2e-4, steps=100_000)
    network: Network = Network(activation="relu")
    max_grad_norm: Limit | None = 10.0
    batch_size: Annotated[Count, pydantic.Field(le=2**20)] = 128
    replay_capacity: Count = 100_000
    warmup_steps: Whole = 1000
    update_every: Count = 32
    gradient_steps: Count | None = None
    n_step: Steps = 1
    target_rate: Fraction = 0.01
    target_every: Count = 1
    priority_exponent: Fraction | None = None
    importance_exponent: Fraction = 0.5
    sequence_length: Annotated[int, pydantic.Field(ge=1, le=10_000)] = 16
    burn_in: Annotated[int, pydantic.Field(ge=0, le=10_000)] = 4

    def resolve(self, problem: Problem) -> Self:
        least = problem.envs * (2 * self.rollout_length(problem.envs) + 1)
        if self.replay_capacity < least:
            raise TropismError(
                f"replay_capacity={self.replay_capacity} cannot hold one update's steps. "
                f"Raise it to at least {least}, or lower update_every."
            )
        ratio = self.default_replay_ratio / (4 if self.network.recurrent else 1)
        chosen = max(round(ratio * self.update_every), 1)
        return self.replace(gradient_steps=self.gradient_steps or chosen)

    def rollout_length(self, envs: int) -> int:
        return -(-self.update_every // envs)

    @abc.abstractmethod
    def update(
        self, state: Any, rows: Trajectory, key: PRNGKeyArray, /, gradient_steps: Scalar = None
    ) -> tuple[Any, Metrics]:
        """With `gradient_steps` it takes that many, whatever the rows and the warm-up."""

    def policy(self, state: "State[Any]") -> Actor:
        return state.networks.actor

    def regroup(self, state: "State[Any]", envs: int) -> "State[Any]":
        carry = jnp.zeros((envs, state.critic_carry.shape[1]), jnp.float32)
        return dataclasses.replace(super().regroup(state, envs), critic_carry=carry)


class State(eqx.Module, Generic[Networks]):
    networks: Networks
    """The algorithm's own, with the `actor` among them."""
    replay: Replay
    """Each slot's carry is the actor's, followed by the critic's."""
    critic_carry: Float[Array, "envs carry"]
    rewards: Moments
    gradient_steps: Int[Array, ""]


def initial_state(
    settings: OffPolicy, problem: Problem, networks: Any, critic_carry_size: int = 0
) -> State[Any]:
    carry_size = networks.actor.backbone.carry_size + critic_carry_size
    replay = Replay.empty(problem, carry_size, settings.replay_capacity)
    carry = jnp.zeros((problem.envs, critic_carry_size), jnp.float32)
    return State(networks, replay, carry, Moments.initial(), jnp.zeros((), jnp.int32))


Memory = Callable[[Array, Inputs, Trajectory], Float[Array, "T B carry"]]
"""From a carry, normalised observations and their rows, the carry after each row."""


def remember(
    settings: OffPolicy, state: State[Any], rows: Trajectory, critic: Memory | None = None
) -> State[Any]:
    """Take the rows into the statistics and the replay, and advance the critic's memory."""
    actor, critic_carry = state.networks.actor, state.critic_carry
    statistics = actor.normalizer.update(
        rows.observation, rows.valid, settings.normalizer_half_life
    )
    carry = rows.carry[..., : actor.backbone.carry_size]
    if critic is not None and critic_carry.size:
        after = critic(critic_carry, statistics(rows.observation), rows)
        carry = jnp.concatenate([carry, jnp.concatenate([critic_carry[None], after[:-1]])], -1)
        critic_carry = after[-1]
    return State(
        dataclasses.replace(state.networks, actor=actor.with_normalizer(statistics)),
        state.replay.add(rows.replace(carry=carry)),
        critic_carry,
        state.rewards.update(rows.reward, rows.valid),
        state.gradient_steps,
    )


def explore(settings: OffPolicy, state: State[Any], **amounts: Scalar) -> State[Any]:
    """Set the fields of the actor's exploration. During warm-up every action is random."""
    warming = state.rewards.count < settings.warmup_steps
    amounts["random"] = jnp.where(warming, 1.0, amounts.get("random", 0.0))
    values = {name: jnp.asarray(amount, jnp.float32) for name, amount in amounts.items()}
    exploration = dataclasses.replace(state.networks.actor.exploration, **values)
    return eqx.tree_at(lambda state: state.networks.actor.exploration, state, exploration)


def reward_unit(settings: OffPolicy, state: State[Any]) -> Scalar:
    """The reward that the networks count as 1."""
    size = jnp.hypot(state.rewards.mean, jnp.sqrt(state.rewards.variance))
    return jnp.where(size > 0, size, 1.0) if settings.scale_rewards else 1.0


def action_values(
    options: Options, estimate: tuple[Array, Tables], rows: Trajectory, unit: Scalar
) -> Values:
    """From `QHead.values`, for the rows' actions."""
    shared, tables = estimate
    value = shared + options.total(tables, rows.action)
    parts = zip(tables, options.chosen(tables, rows.action), options.legal(rows.mask), strict=True)
    changed = [
        jnp.where(legal, unit * (value[..., None, None] + table - chosen[..., None]), jnp.nan)
        for table, chosen, legal in parts
    ]
    return Values(unit * value, dict(zip(options.names, changed, strict=True)))


class Lesson(eqx.Module):
    """What one gradient step works on."""

    sample: Sample
    """With its rewards scaled."""
    weight: Float[Array, " N"]
    """Undoes the bias of prioritised replay."""
    number: Int[Array, ""]
    """How many gradient steps there have been, with this one."""

    def mean(self, x: Float[Array, "L N"]) -> Float[Array, ""]:
        return mean(self.weight * x, self.sample.valid)

    def recall(
        self, stored: Float[Array, "N carry"], unroll: Callable[[Array, Slots, Array], Array]
    ) -> Float[Array, "L N carry"]:
        """The carry before each step. `unroll(carry, slots, exists)` gives those after slots."""
        sample, burn_in = self.sample, self.sample.burn_in
        window = sample.slots, sample.exists
        if burn_in and stored.size:
            earlier = jax.tree.map(lambda x: x[:burn_in], window)
            stored = jax.lax.stop_gradient(unroll(stored, *earlier)[-1])
        after = unroll(stored, *sample.now(window))
        return reset(jnp.concatenate([stored[None], after[:-1]]), sample.now(sample.slots.first))

    def carries(self, backbone: Backbone, normalizer: Normalizer, *, critic: bool = False) -> Array:
        def unroll(carry: Array, slots: Slots, exists: Array) -> Array:
            return backbone.unroll(carry, normalizer(slots.observation), slots.first, exists)[0]

        return self.recall(self._stored(backbone, critic), unroll)

    def _stored(self, backbone: Backbone, critic: bool) -> Array:
        stored, size = self.sample.slots.carry[0], backbone.carry_size
        return stored[:, stored.shape[1] - size :] if critic else stored[:, :size]

    def features(
        self,
        backbone: Backbone,
        normalizer: Normalizer,
        *,
        critic: bool = False,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Array, Array]:
        """At each step, and at the slot that it bootstraps from. A key turns dropout on."""
        sample, slots, size = self.sample, self.sample.slots, backbone.carry_size
        carry = self._stored(backbone, critic)

        def unroll(carry: Array, pick: Callable[[Any], Any]) -> tuple[Array, Array]:
            observation, first, exists = pick((slots.observation, slots.first, sample.exists))
            return backbone.unroll(carry, normalizer(observation), first, exists, key)

        def rows(part: slice) -> Callable[[Any], Any]:
            return lambda window: jax.tree.map(lambda x: x[part], window)

        if not size:  # Then only the slots that are used need computing.
            return unroll(carry, sample.now)[1], unroll(carry, sample.later)[1]
        if sample.burn_in:
            carry = jax.lax.stop_gradient(unroll(carry, rows(slice(sample.burn_in)))[0][-1])
        _, features = unroll(carry, rows(slice(sample.burn_in, None)))
        features = jnp.pad(features, [(sample.burn_in, 0), (0, 0), (0, 0)])
        return sample.now(features), sample.later(features)


Step = Callable[[Networks, Lesson, PRNGKeyArray], tuple[Networks, Metrics, Float[Array, "L N"]]]
"""A gradient step. It returns the new networks, metrics, and each step's TD error."""


def learn_from_replay(
    settings: OffPolicy,
    state: State[Networks],
    rows: Trajectory,
    step: Step[Networks],
    key: Array,
    told: Scalar = None,
    lead: int = 0,
) -> tuple[State[Networks], Metrics]:
    """Take the gradient steps that it is told, or that the rows earn once the replay is warm.

    The first time that it takes any, it takes `lead` more.
    """
    recurrent = settings.network.recurrent
    length, burn_in = (settings.sequence_length, settings.burn_in) if recurrent else (1, 0)
    unit = reward_unit(settings, state)

    @jax.jit  # So that finding the shapes of the metrics does not trace it a second time.
    def advance(networks: Networks, replay: Replay, i: Array) -> tuple[Networks, Replay, Flat]:
        draw_key, step_key = randomness.split(randomness.fold(key, i))
        index = replay.draw(draw_key, -(-settings.batch_size // length))
        shape = {"burn_in": burn_in, "length": length, "n_step": settings.n_step}
        sample = Sample.at(replay, index, discount=settings.discount, **shape)
        priority = replay.priorities[index]
        weight = (priority.min() / priority) ** now(settings.importance_exponent)
        scaled = dataclasses.replace(sample, reward=sample.reward / unit)
        lesson = Lesson(scaled, weight, state.gradient_steps + i + 1)
        networks, metrics, errors = step(networks, lesson, step_key)
        if settings.priority_exponent is not None:
            worst = jnp.abs(errors).max(0, where=sample.valid, initial=0.0)
            # Unless the write depends on the read above, XLA copies all priorities to be safe.
            worst = jnp.where(weight > 0, worst, jnp.nan)
            replay = replay.reprioritize(index, (worst + 1e-3) ** now(settings.priority_exponent))
        if "q_value" in metrics:
            metrics["q_value"] *= unit
        return networks, replay, Flat.of(metrics)

    def body(i: Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
        networks, replay, metrics = advance(loop[0], loop[1], i)
        return networks, replay, jax.tree.map(lambda a, b: a + b / count, loop[2], metrics)

    # A replay that was not saved fills again before learning goes on.
    filled = state.replay.filled
    warm = (filled.sum() >= settings.warmup_steps) | (filled.max() == state.replay.length - 1)
    warm &= state.rewards.count >= settings.warmup_steps
    assert settings.gradient_steps is not None
    # In floats, which cannot overflow, with a margin so that their rounding adds no step.
    earned = jnp.ceil(rows.valid.sum() * (settings.gradient_steps / settings.update_every) - 1e-3)
    earned = warm * earned if told is None else told
    earned += lead and lead * ((state.gradient_steps == 0) & (earned > 0))
    count = most_of_any_run(jnp.asarray(earned, jnp.int32))
    sums = zeros_like_result(advance, state.networks, state.replay, count)[2]
    networks, replay, sums = jax.lax.fori_loop(0, count, body, (state.networks, state.replay, sums))
    period = settings.target_every * (2**30 // settings.target_every)  # Against overflow.
    done = (state.gradient_steps + count) % period
    state = dataclasses.replace(state, networks=networks, replay=replay, gradient_steps=done)
    return state, {**sums.tree(), "gradient_steps": count}


def follow(settings: OffPolicy, target: Networks, trained: Networks, lesson: Lesson) -> Networks:
    """The target network after this gradient step."""
    rate = jnp.where(lesson.number % settings.target_every == 0, now(settings.target_rate), 0.0)
    return jax.tree.map(
        lambda old, new: old + rate * (new - old) if eqx.is_inexact_array(old) else new,
        target,
        trained,
    )
