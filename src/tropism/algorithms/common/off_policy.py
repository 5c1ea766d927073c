"""The base class of off-policy algorithms, and their loop of gradient steps on a replay."""

import abc
import dataclasses
import functools
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tropism.algorithms.common.base import Algorithm
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.common.rewards import Rescaling, RewardTransform
from tropism.core import randomness
from tropism.core.devices import max_over_runs
from tropism.core.pytrees import Flat, consecutive, zeros_like_result
from tropism.core.schedules import Exponential, Fraction, Limit, Weight
from tropism.core.settings import Count, NonNegativeInt
from tropism.core.types import Metrics, Scalar
from tropism.data.replay import Replay, Transitions
from tropism.data.sample import SequenceSample
from tropism.data.trajectory import Trajectory
from tropism.nn.network import Inputs, Network
from tropism.policy.actor import Actor
from tropism.spaces.space import Problem
from tropism.utils.errors import TropismError

Networks = TypeVar("Networks")
Steps = Annotated[int, pydantic.Field(ge=1, le=200)]

_MAX_SENSITIVITY = 30.0
"""The cap on `ReplayBatch.sensitivity`. Smaller differences are within a network's own error."""


class OffPolicy(Algorithm):
    """The settings of the algorithms that learn from a replay.

    Attributes:
        batch_size: The number of steps in the batch of one gradient step.
        replay_capacity: The number of observations stored, over all environments.
        warmup_steps: Steps of random legal actions before learning starts.
        update_every: Environment steps between two updates, rounded up to a multiple of `envs`.
        gradient_steps: Gradient steps per `update_every` steps. None uses the algorithm's default.
        n_step: The number of rewards in an n-step return, before it bootstraps.
        target_rate: * The Polyak averaging rate of the target network. 1 makes a hard copy.
        target_every: Gradient steps between two updates of the target network.
        priority_exponent: * Sample steps by their TD error to this power. None samples uniformly.
        importance_exponent: * The exponent of prioritised replay's importance weights.
        sequence_length: For a recurrent network, the steps that gradients flow back through.
        burn_in: For a recurrent network, the steps before a sequence that only update the carry.
    """

    default_search_space: ClassVar = {
        "batch_size": [64, 128, 256],
        "target_rate": (2e-3, 0.1),
        "n_step": [1, 3, 5],
    }
    uses_replay: ClassVar = True
    default_envs: ClassVar = 4
    reads_next_mask: ClassVar = True
    default_replay_ratio: ClassVar[float] = 1.0
    """Gradient steps per environment step. A recurrent network takes a quarter as many."""

    learning_rate: Weight = Exponential(1e-3, 2e-4, steps=100_000)
    network: Network = Network(activation="relu")
    max_grad_norm: Limit | None = 10.0
    batch_size: Annotated[Count, pydantic.Field(le=2**20)] = 128
    replay_capacity: Count = 100_000
    warmup_steps: NonNegativeInt = 1000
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
        min_capacity = problem.envs * (2 * self.rollout_length(problem.envs) + 1)
        if self.replay_capacity < min_capacity:
            raise TropismError(
                f"replay_capacity={self.replay_capacity} cannot hold one update's steps. "
                f"Raise it to at least {min_capacity}, or lower update_every."
            )
        ratio = self.default_replay_ratio / (4 if self.network.recurrent else 1)
        default = max(round(ratio * self.update_every), 1)
        return self.replace(gradient_steps=self.gradient_steps or default)

    def rollout_length(self, envs: int) -> int:
        return -(-self.update_every // envs)

    def update(
        self, state: Any, rollout: Trajectory, key: PRNGKeyArray, /, gradient_steps: Scalar = None
    ) -> tuple[Any, Metrics]:
        """Store the rollout, and take the gradient steps that are due, or `gradient_steps`."""
        state = add_to_replay(self, state, rollout)
        state, metrics = learn_from_replay(self, state, rollout, key, gradient_steps)
        return self.set_exploration(state), metrics

    @abc.abstractmethod
    def gradient_step(
        self, networks: Any, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Any, Metrics, Float[Array, "L N"]]:
        """Return the new networks, the metrics, and the TD errors that set the priorities."""

    @abc.abstractmethod
    def rescale_values(self, networks: Any, change: Rescaling) -> Any:
        """Return networks that predict the same raw values after the reward scale has changed."""

    def carry_sizes(self, networks: Any) -> dict[str, int]:
        """Return the size of each carry in a replay slot, in order, starting with the actor's."""
        return {name: getattr(networks, name).backbone.carry_size for name in ("actor", "critic")}

    def critic_carries(
        self, networks: Any, carry: Array, inputs: Inputs, steps: Trajectory
    ) -> Array:
        """Unroll all recurrent states except the actor's, and return them after each step."""
        return networks.critic.backbone.unroll(carry, inputs, steps.first, steps.valid)[0]

    def exploration_amounts(self) -> dict[str, Scalar]:
        """Return the current values for the fields of the actor's `Exploration`."""
        return {}

    def set_exploration(self, state: "State[Any]") -> "State[Any]":
        """Write `exploration_amounts` into the actor. During the warm-up every action is random."""
        amounts = self.exploration_amounts()
        warming = state.rewards.statistics.steps < self.warmup_steps
        amounts["random"] = jnp.where(warming, 1.0, amounts.get("random", 0.0))
        values = {name: jnp.asarray(amount, jnp.float32) for name, amount in amounts.items()}
        exploration = dataclasses.replace(state.networks.actor.exploration, **values)
        return eqx.tree_at(lambda state: state.networks.actor.exploration, state, exploration)

    def after_pretraining(self, state: Any) -> Any:
        return self.set_exploration(state)

    def q_value_unit(self, state: "State[Any]") -> Scalar:
        size = jnp.hypot(state.rewards.statistics.mean, state.rewards.statistics.std)
        return jnp.where(size > 0, size, 1.0) if self.scale_rewards else 1.0

    def transformed_rewards(self, state: "State[Any]", steps: Trajectory | Transitions) -> Array:
        """Return the rewards to learn from, not yet divided by `q_value_unit`."""
        return state.rewards(steps.reward, steps.action) if self.scale_rewards else steps.reward

    def batch_slots(self) -> tuple[int, int]:
        if not self.network.recurrent:
            return 2 * self.batch_size, self.batch_size
        window = self.burn_in + self.sequence_length + self.n_step
        return -(-self.batch_size // self.sequence_length) * window, self.batch_size

    def policy(self, state: "State[Any]") -> Actor:
        return state.networks.actor

    def regroup(self, state: "State[Any]", envs: int) -> "State[Any]":
        carry = jnp.zeros((envs, state.critic_carry.shape[1]), jnp.float32)
        state = super().regroup(state, envs)
        return dataclasses.replace(state, critic_carry=carry, rewards=state.rewards.regroup(envs))


class State(eqx.Module, Generic[Networks]):
    networks: Networks
    """The algorithm's networks, which include an `actor`."""
    replay: Replay
    """Each slot's carry is the actor's, followed by the critic's."""
    critic_carry: Float[Array, "envs carry"]
    rewards: RewardTransform
    gradient_steps: Int[Array, ""]


def initial_state(settings: OffPolicy, problem: Problem, networks: Any) -> State[Any]:
    actor_size, *critic_sizes = settings.carry_sizes(networks).values()
    replay = Replay.empty(problem, actor_size + sum(critic_sizes), settings.replay_capacity)
    rewards = RewardTransform.initial(problem, actor_size)
    carry = jnp.zeros((problem.envs, sum(critic_sizes)), jnp.float32)
    return settings.set_exploration(State(networks, replay, carry, rewards, jnp.zeros((), "int32")))


def add_to_replay(settings: OffPolicy, state: State[Any], rollout: Trajectory) -> State[Any]:
    """Add a rollout to the statistics and the replay, and advance the critic's carry."""
    actor, critic_carry = state.networks.actor, state.critic_carry
    half_life = settings.normalizer_half_life
    normalizer = actor.normalizer.update(rollout.observation, rollout.valid, half_life)
    carry = rollout.carry[..., : actor.backbone.carry_size]
    inputs = normalizer(rollout.observation)
    state = with_reward_transform(settings, state, state.rewards.update(rollout, inputs, carry))
    if critic_carry.size:
        after = settings.critic_carries(state.networks, critic_carry, inputs, rollout)
        carry = jnp.concatenate([carry, jnp.concatenate([critic_carry[None], after[:-1]])], -1)
        critic_carry = after[-1]
    actor = state.networks.actor.with_normalizer(normalizer)
    networks = dataclasses.replace(state.networks, actor=actor)
    replay = state.replay.add(rollout.replace(carry=carry))
    return State(networks, replay, critic_carry, state.rewards, state.gradient_steps)


def with_reward_transform(
    settings: OffPolicy, state: State[Any], rewards: RewardTransform
) -> State[Any]:
    """Replace the reward transform, and rescale the networks to preserve their unscaled values.

    This is Pop-Art (van Hasselt et al. 2016). There is nothing to preserve before the first
    gradient step, or while every reward has been 0.
    """
    changed = dataclasses.replace(state, rewards=rewards)
    if not settings.scale_rewards:
        return changed
    previous, unit = state.rewards.statistics, settings.q_value_unit(changed)
    learned = (state.gradient_steps > 0) & ((previous.mean != 0) | (previous.std > 0))
    factor = jnp.where(learned, settings.q_value_unit(state) / unit, 1.0)
    shift = jnp.where(learned, rewards.value_change(state.rewards, settings.discount) / unit, 0.0)
    networks = settings.rescale_values(state.networks, Rescaling(factor, shift, unit))
    return dataclasses.replace(changed, networks=networks)


def learn_from_replay(
    settings: OffPolicy,
    state: State[Networks],
    rollout: Trajectory,
    key: Array,
    gradient_steps: Scalar = None,
    extra_first_steps: int = 0,
    **context: Any,
) -> tuple[State[Networks], Metrics]:
    """Take `gradient_steps` steps, or by default those due for the rollout after the warm-up.

    The first call that takes any adds `extra_first_steps`. `context` is passed to `gradient_step`.
    """
    recurrent = settings.network.recurrent
    length, burn_in = (settings.sequence_length, settings.burn_in) if recurrent else (1, 0)
    unit, discount = settings.q_value_unit(state), settings.discount
    offset = state.rewards.offset_value(discount) if settings.scale_rewards else 0.0
    # Large penalties from later exploratory actions would dominate an n-step return.
    one_step = state.rewards.dominated & settings.scale_rewards
    sensitivity = jnp.where(one_step, unit / (1.5 * state.rewards.usual_size), 0.0)
    sensitivity = jnp.minimum(sensitivity, _MAX_SENSITIVITY)
    sizes = settings.carry_sizes(state.networks)
    carry_slices = dict(zip(sizes, consecutive(sizes.values()), strict=True))
    reward_of = functools.partial(settings.transformed_rewards, state)
    shape = {"burn_in": burn_in, "length": length, "n_step": settings.n_step}

    @jax.jit  # So that finding the shapes of the metrics does not trace it a second time.
    def replay_step(networks: Networks, replay: Replay, i: Array) -> tuple[Networks, Replay, Flat]:
        draw_key, step_key = randomness.split(randomness.fold(key, i))
        index = replay.draw(draw_key, -(-settings.batch_size // length))
        sample = SequenceSample.at(
            replay, index, discount=discount, reward_of=reward_of, one_step=one_step, **shape
        )
        priority = replay.priorities[index]
        weight = (priority.min() / priority) ** settings.importance_exponent
        scaled = dataclasses.replace(sample, reward=sample.reward / unit)
        carries = {name: sample.slots.carry[0][:, at] for name, at in carry_slices.items()}
        number = state.gradient_steps + i + 1
        batch = ReplayBatch(scaled, carries, weight, number, sensitivity, offset / unit)
        networks, metrics, errors = settings.gradient_step(networks, batch, step_key, **context)
        if settings.priority_exponent is not None:
            # Unless the write depends on the read above, XLA copies all priorities to be safe.
            error_size = jnp.where(sample.valid & (weight > 0), jnp.abs(errors) + 1e-3, jnp.nan)
            ring, position = jnp.divmod(index, replay.length)
            slots = ring * replay.length + (position + jnp.arange(length)[:, None]) % replay.length
            new_priority = error_size**settings.priority_exponent
            replay = replay.reprioritize(slots.ravel(), new_priority.ravel())
        if "q_value" in metrics:
            metrics["q_value"] = unit * metrics["q_value"] + offset
        return networks, replay, Flat.of(metrics)

    def body(i: Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
        networks, replay, metrics = replay_step(loop[0], loop[1], i)
        return networks, replay, jax.tree.map(lambda a, b: a + b / count, loop[2], metrics)

    # A replay that was not saved is refilled before learning continues.
    filled = state.replay.filled
    warm = (filled.sum() >= settings.warmup_steps) | (filled.max() == state.replay.length - 1)
    warm &= state.rewards.statistics.steps >= settings.warmup_steps
    assert settings.gradient_steps is not None
    # In floats, which cannot overflow, with a margin so that their rounding adds no step.
    due = jnp.ceil(rollout.valid.sum() * (settings.gradient_steps / settings.update_every) - 1e-3)
    due = warm * due if gradient_steps is None else gradient_steps
    due += extra_first_steps and extra_first_steps * ((state.gradient_steps == 0) & (due > 0))
    count = max_over_runs(jnp.asarray(due, jnp.int32))
    sums = zeros_like_result(replay_step, state.networks, state.replay, count)[2]
    networks, replay, sums = jax.lax.fori_loop(0, count, body, (state.networks, state.replay, sums))
    period = settings.target_every * (2**30 // settings.target_every)  # Prevents overflow.
    done = (state.gradient_steps + count) % period
    state = dataclasses.replace(state, networks=networks, replay=replay, gradient_steps=done)
    return state, {**sums.tree(), "gradient_steps": count}


def polyak_update(
    settings: OffPolicy, target: Networks, online: Networks, batch: ReplayBatch
) -> Networks:
    """Return the target network after Polyak averaging, which runs every `target_every` steps."""
    rate = jnp.where(batch.number % settings.target_every == 0, settings.target_rate, 0.0)

    def average(old: Any, new: Any) -> Any:
        return old + rate * (new - old) if eqx.is_inexact_array(old) else new

    return jax.tree.map(average, target, online)
