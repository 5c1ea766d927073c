"""What the algorithms that learn from a replay share."""

import abc
import dataclasses
import functools
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tropism.algorithms.common.base import Algorithm, Values
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.common.rewards import RewardTransform
from tropism.core import randomness
from tropism.core.devices import max_over_runs
from tropism.core.flat import Flat, consecutive
from tropism.core.pytrees import zeros_like_result
from tropism.core.schedules import Exponential, Fraction, Limit, Weight
from tropism.core.settings import Count, Whole
from tropism.core.types import Metrics, Scalar
from tropism.data.replay import Replay, Transitions
from tropism.data.sample import SequenceSample
from tropism.data.trajectory import Trajectory
from tropism.nn.network import Inputs, Network
from tropism.nn.q_head import ActionBranches, BranchValues, QHead
from tropism.nn.tree import LEAF_GAIN, Tree
from tropism.policy.actor import Actor
from tropism.spaces.space import Problem
from tropism.utils.errors import TropismError

Networks = TypeVar("Networks")
Steps = Annotated[int, pydantic.Field(ge=1, le=200)]

_MOST_SENSITIVITY = 30.0
"""A network cannot tell smaller differences between scaled values from its own errors."""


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

    search_space: ClassVar = {
        "batch_size": [64, 128, 256],
        "target_rate": (2e-3, 0.1),
        "n_step": [1, 3, 5],
    }
    uses_replay: ClassVar = True
    default_envs: ClassVar = 4
    reads_next_mask: ClassVar = True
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

    def update(
        self, state: Any, rows: Trajectory, key: PRNGKeyArray, /, gradient_steps: Scalar = None
    ) -> tuple[Any, Metrics]:
        """Store the rows, and take the gradient steps that they earn, or else `gradient_steps`."""
        state = add_to_replay(self, state, rows)
        state, metrics = learn_from_replay(self, state, rows, key, gradient_steps)
        return self.set_exploration(state), metrics

    @abc.abstractmethod
    def gradient_step(
        self, networks: Any, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Any, Metrics, Float[Array, "L N"]]:
        """Return the new networks, the metrics, and the error by which to prioritise each step."""

    @abc.abstractmethod
    def rescale_values(self, networks: Any, change: "Rescaling") -> Any:
        """Return networks that predict the same raw values after the reward scale has changed."""

    def carry_sizes(self, networks: Any) -> dict[str, int]:
        """Return the sizes of the carries that a slot stores, in order, starting with the actor."""
        return {name: getattr(networks, name).backbone.carry_size for name in ("actor", "critic")}

    def critic_carries(
        self, networks: Any, carry: Array, inputs: Inputs, rows: Trajectory
    ) -> Array:
        """Advance the carries that follow the actor's, and return them after each step."""
        return networks.critic.backbone.unroll(carry, inputs, rows.first, rows.valid)[0]

    def exploration_amounts(self) -> dict[str, Scalar]:
        """Return the present values of the fields of the actor's `Exploration`."""
        return {}

    def set_exploration(self, state: "State[Any]") -> "State[Any]":
        """Write `exploration_amounts` into the actor. During the warm-up every action is random."""
        amounts, warming = (
            self.exploration_amounts(),
            state.rewards.statistics.steps < self.warmup_steps,
        )
        amounts["random"] = jnp.where(warming, 1.0, amounts.get("random", 0.0))
        values = {name: jnp.asarray(amount, jnp.float32) for name, amount in amounts.items()}
        exploration = dataclasses.replace(state.networks.actor.exploration, **values)
        return eqx.tree_at(lambda state: state.networks.actor.exploration, state, exploration)

    def after_pretraining(self, state: Any) -> Any:
        return self.set_exploration(state)

    def reward_unit(self, state: "State[Any]") -> Scalar:
        size = jnp.hypot(state.rewards.statistics.mean, state.rewards.statistics.std)
        return jnp.where(size > 0, size, 1.0) if self.scale_rewards else 1.0

    def end_warmup(self, rewards: RewardTransform) -> RewardTransform:
        return rewards.with_steps(max(rewards.statistics.steps, self.warmup_steps))

    def batch_slots(self) -> tuple[int, int]:
        if not self.network.recurrent:
            return 2 * self.batch_size, self.batch_size
        window = self.burn_in + self.sequence_length + self.n_step
        return -(-self.batch_size // self.sequence_length) * window, self.batch_size

    def for_gradients(self, steps: int, envs: int) -> Algorithm:
        once = self.replace(warmup_steps=0, update_every=1, gradient_steps=1, target_rate=0.0)
        return Algorithm.for_gradients(once.replace(priority_exponent=None), steps, envs)

    def policy(self, state: "State[Any]") -> Actor:
        return state.networks.actor

    def regroup(self, state: "State[Any]", envs: int) -> "State[Any]":
        carry = jnp.zeros((envs, state.critic_carry.shape[1]), jnp.float32)
        state = super().regroup(state, envs)
        return dataclasses.replace(state, critic_carry=carry, rewards=state.rewards.regroup(envs))


class Rescaling(NamedTuple):
    """Each value `v`, in scaled rewards, becomes `factor v + shift` in the new `unit`."""

    factor: Array
    shift: Array
    unit: Scalar


class State(eqx.Module, Generic[Networks]):
    networks: Networks
    """The algorithm's own, with the `actor` among them."""
    replay: Replay
    """Each slot's carry is the actor's, followed by the critic's."""
    critic_carry: Float[Array, "envs carry"]
    rewards: RewardTransform
    gradient_steps: Int[Array, ""]


def initial_state(settings: OffPolicy, problem: Problem, networks: Any) -> State[Any]:
    actor_size, *others = settings.carry_sizes(networks).values()
    replay = Replay.empty(problem, actor_size + sum(others), settings.replay_capacity)
    rewards = RewardTransform.initial(problem, actor_size)
    carry = jnp.zeros((problem.envs, sum(others)), jnp.float32)
    return settings.set_exploration(State(networks, replay, carry, rewards, jnp.zeros((), "int32")))


def add_to_replay(settings: OffPolicy, state: State[Any], rows: Trajectory) -> State[Any]:
    """Take the rows into the statistics and the replay, and advance the critic's memory."""
    actor, critic_carry = state.networks.actor, state.critic_carry
    statistics = actor.normalizer.update(
        rows.observation, rows.valid, settings.normalizer_half_life
    )
    carry, inputs = rows.carry[..., : actor.backbone.carry_size], statistics(rows.observation)
    state = with_rewards(settings, state, state.rewards.update(rows, inputs, carry))
    if critic_carry.size:
        after = settings.critic_carries(state.networks, critic_carry, inputs, rows)
        carry = jnp.concatenate([carry, jnp.concatenate([critic_carry[None], after[:-1]])], -1)
        critic_carry = after[-1]
    actor = state.networks.actor.with_normalizer(statistics)
    networks = dataclasses.replace(state.networks, actor=actor)
    replay = state.replay.add(rows.replace(carry=carry))
    return State(networks, replay, critic_carry, state.rewards, state.gradient_steps)


def with_rewards(settings: OffPolicy, state: State[Any], rewards: RewardTransform) -> State[Any]:
    """With other statistics, and the values that were learned kept in the user's unit.

    This is Pop-Art (van Hasselt et al. 2016). Before any learning, and while every reward has been
    0, there is nothing to keep.
    """
    changed = dataclasses.replace(state, rewards=rewards)
    if not settings.scale_rewards:
        return changed
    earlier, unit = state.rewards.statistics, settings.reward_unit(changed)
    learned = (state.gradient_steps > 0) & ((earlier.mean != 0) | (earlier.std > 0))
    factor = jnp.where(learned, settings.reward_unit(state) / unit, 1.0)
    shift = jnp.where(learned, rewards.value_change(state.rewards, settings.discount) / unit, 0.0)
    networks = settings.rescale_values(state.networks, Rescaling(factor, shift, unit))
    return dataclasses.replace(changed, networks=networks)


def rescale_heads(tree: Networks, change: Rescaling) -> Networks:
    """With the change applied to the last layer of every `QHead` in the tree."""
    factor, shift, _ = change

    def rescale(head: Any) -> Any:
        if not isinstance(head, QHead):
            return head
        layer, branches = head.output, head.options.actions.size
        added = shift * (jnp.arange(1 + head.options.width) == 0 if head.dueling else 1 / branches)
        if isinstance(layer, Tree):
            weight = None if layer.leaf_weight is None else factor * layer.leaf_weight
            bias = factor * layer.leaf_bias + added / LEAF_GAIN
            layer = layer.replace(leaf_weight=weight, leaf_bias=bias)
        else:
            changed = factor * layer.weight, factor * layer.bias + added
            layer = eqx.tree_at(lambda x: (x.weight, x.bias), layer, changed)
        return eqx.tree_at(lambda x: x.output, head, layer)

    return jax.tree.map(rescale, tree, is_leaf=lambda node: isinstance(node, QHead))


def transformed_rewards(
    settings: OffPolicy, state: State[Any], steps: Trajectory | Transitions
) -> Array:
    """The rewards to learn from, still in the user's unit."""
    return state.rewards(steps.reward, steps.action) if settings.scale_rewards else steps.reward


def action_values(
    settings: OffPolicy,
    state: State[Any],
    options: ActionBranches,
    estimate: tuple[Array, BranchValues],
    rows: Trajectory,
) -> Values:
    """From `QHead.values`, for the rows' actions."""
    (shared, tables), unit = estimate, settings.reward_unit(state)
    value = shared + options.total(tables, rows.action)
    parts = zip(tables, options.chosen(tables, rows.action), options.legal(rows.mask), strict=True)
    changed = [
        jnp.where(legal, unit * (value[..., None, None] + table - chosen[..., None]), jnp.nan)
        for table, chosen, legal in parts
    ]
    values = Values(unit * value, options.by_name(changed))
    return settings.in_raw_rewards(values, state.rewards)


def learn_from_replay(
    settings: OffPolicy,
    state: State[Networks],
    rows: Trajectory,
    key: Array,
    told: Scalar = None,
    lead: int = 0,
    **context: Any,
) -> tuple[State[Networks], Metrics]:
    """Take the gradient steps that it is told, or that the rows earn once the replay is warm.

    The first time that it takes any, it takes `lead` more. `context` goes to `gradient_step`.
    """
    recurrent = settings.network.recurrent
    length, burn_in = (settings.sequence_length, settings.burn_in) if recurrent else (1, 0)
    unit = settings.reward_unit(state)
    lacking = state.rewards.offset_value(settings.discount) if settings.scale_rewards else 0.0
    # Large penalties that later, exploring actions incur would swamp an n-step return.
    one_step = state.rewards.dominated & settings.scale_rewards
    sensitivity = jnp.where(one_step, unit / (1.5 * state.rewards.usual_size), 0.0)
    sensitivity = jnp.minimum(sensitivity, _MOST_SENSITIVITY)
    sizes = settings.carry_sizes(state.networks)
    carry_slices = dict(zip(sizes, consecutive(sizes.values()), strict=True))
    reward_of = functools.partial(transformed_rewards, settings, state)

    @jax.jit  # So that finding the shapes of the metrics does not trace it a second time.
    def advance(networks: Networks, replay: Replay, i: Array) -> tuple[Networks, Replay, Flat]:
        draw_key, step_key = randomness.split(randomness.fold(key, i))
        index = replay.draw(draw_key, -(-settings.batch_size // length))
        shape: dict[str, Any] = {"burn_in": burn_in, "length": length, "n_step": settings.n_step}
        shape["one_step"] = one_step
        sample = SequenceSample.at(
            replay, index, discount=settings.discount, reward_of=reward_of, **shape
        )
        priority = replay.priorities[index]
        weight = (priority.min() / priority) ** settings.importance_exponent
        scaled = dataclasses.replace(sample, reward=sample.reward / unit)
        carries = {name: sample.slots.carry[0][:, at] for name, at in carry_slices.items()}
        number = state.gradient_steps + i + 1
        batch = ReplayBatch(scaled, carries, weight, number, sensitivity, lacking / unit)
        networks, metrics, errors = settings.gradient_step(networks, batch, step_key, **context)
        if settings.priority_exponent is not None:
            # Unless the write depends on the read above, XLA copies all priorities to be safe.
            size = jnp.where(sample.valid & (weight > 0), jnp.abs(errors) + 1e-3, jnp.nan)
            ring, place = jnp.divmod(index, replay.length)
            slots = ring * replay.length + (place + jnp.arange(length)[:, None]) % replay.length
            changed = size**settings.priority_exponent
            replay = replay.reprioritize(slots.ravel(), changed.ravel())
        if "q_value" in metrics:
            metrics["q_value"] = unit * metrics["q_value"] + lacking
        return networks, replay, Flat.of(metrics)

    def body(i: Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
        networks, replay, metrics = advance(loop[0], loop[1], i)
        return networks, replay, jax.tree.map(lambda a, b: a + b / count, loop[2], metrics)

    # A replay that was not saved fills again before learning goes on.
    filled = state.replay.filled
    warm = (filled.sum() >= settings.warmup_steps) | (filled.max() == state.replay.length - 1)
    warm &= state.rewards.statistics.steps >= settings.warmup_steps
    assert settings.gradient_steps is not None
    # In floats, which cannot overflow, with a margin so that their rounding adds no step.
    earned = jnp.ceil(rows.valid.sum() * (settings.gradient_steps / settings.update_every) - 1e-3)
    earned = warm * earned if told is None else told
    earned += lead and lead * ((state.gradient_steps == 0) & (earned > 0))
    count = max_over_runs(jnp.asarray(earned, jnp.int32))
    sums = zeros_like_result(advance, state.networks, state.replay, count)[2]
    networks, replay, sums = jax.lax.fori_loop(0, count, body, (state.networks, state.replay, sums))
    period = settings.target_every * (2**30 // settings.target_every)  # Against overflow.
    done = (state.gradient_steps + count) % period
    state = dataclasses.replace(state, networks=networks, replay=replay, gradient_steps=done)
    return state, {**sums.tree(), "gradient_steps": count}


def polyak_update(
    settings: OffPolicy, target: Networks, trained: Networks, batch: ReplayBatch
) -> Networks:
    """The target network after this gradient step."""
    rate = jnp.where(batch.number % settings.target_every == 0, settings.target_rate, 0.0)
    return jax.tree.map(
        lambda old, new: old + rate * (new - old) if eqx.is_inexact_array(old) else new,
        target,
        trained,
    )
