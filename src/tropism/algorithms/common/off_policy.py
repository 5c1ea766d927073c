"""What the algorithms that learn from a replay share."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tropism.algorithms.common.base import Algorithm, Values
from tropism.algorithms.common.rewards import RewardTransform
from tropism.core import randomness
from tropism.core.devices import max_over_runs
from tropism.core.flat import Flat
from tropism.core.moments import mean
from tropism.core.pytrees import zeros_like_result
from tropism.core.schedules import Exponential, Fraction, Limit, Weight, now
from tropism.core.settings import Count, Whole
from tropism.core.types import Metrics, Scalar
from tropism.data.replay import Replay, Transitions
from tropism.data.sample import SequenceSample
from tropism.data.trajectory import Trajectory
from tropism.nn.network import Backbone, Inputs, Network, reset_carry
from tropism.nn.normalization import Normalizer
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
        state = super().regroup(state, envs)
        return dataclasses.replace(state, critic_carry=carry, rewards=state.rewards.regroup(envs))

    @abc.abstractmethod
    def rescale_values(self, networks: Any, change: "Rescaling") -> Any:
        """The networks with the same values in the user's unit, after the rewards' has changed."""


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


def initial_state(
    settings: OffPolicy, problem: Problem, networks: Any, critic_carry_size: int = 0
) -> State[Any]:
    carry_size = networks.actor.backbone.carry_size
    replay = Replay.empty(problem, carry_size + critic_carry_size, settings.replay_capacity)
    rewards = RewardTransform.initial(problem, carry_size)
    carry = jnp.zeros((problem.envs, critic_carry_size), jnp.float32)
    return State(networks, replay, carry, rewards, jnp.zeros((), jnp.int32))


Memory = Callable[[Array, Inputs, Trajectory], Float[Array, "T B carry"]]
"""From a carry, normalised observations and their rows, the carry after each row."""


def add_to_replay(
    settings: OffPolicy, state: State[Any], rows: Trajectory, critic: Memory | None = None
) -> State[Any]:
    """Take the rows into the statistics and the replay, and advance the critic's memory."""
    actor, critic_carry = state.networks.actor, state.critic_carry
    statistics = actor.normalizer.update(
        rows.observation, rows.valid, settings.normalizer_half_life
    )
    carry, inputs = rows.carry[..., : actor.backbone.carry_size], statistics(rows.observation)
    state = with_rewards(settings, state, state.rewards.update(rows, inputs, carry))
    if critic is not None and critic_carry.size:
        after = critic(critic_carry, inputs, rows)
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
    earlier, unit = state.rewards.statistics, reward_unit(settings, changed)
    learned = (state.gradient_steps > 0) & ((earlier.mean != 0) | (earlier.std > 0))
    factor = jnp.where(learned, reward_unit(settings, state) / unit, 1.0)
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


def set_exploration(settings: OffPolicy, state: State[Any], **amounts: Scalar) -> State[Any]:
    """Set the fields of the actor's exploration. During warm-up every action is random."""
    warming = state.rewards.statistics.steps < settings.warmup_steps
    amounts["random"] = jnp.where(warming, 1.0, amounts.get("random", 0.0))
    values = {name: jnp.asarray(amount, jnp.float32) for name, amount in amounts.items()}
    exploration = dataclasses.replace(state.networks.actor.exploration, **values)
    return eqx.tree_at(lambda state: state.networks.actor.exploration, state, exploration)


def reward_unit(settings: OffPolicy, state: State[Any]) -> Scalar:
    """The reward that the networks count as 1."""
    size = jnp.hypot(state.rewards.statistics.mean, state.rewards.statistics.std)
    return jnp.where(size > 0, size, 1.0) if settings.scale_rewards else 1.0


def action_values(
    settings: OffPolicy,
    state: State[Any],
    options: ActionBranches,
    estimate: tuple[Array, BranchValues],
    rows: Trajectory,
) -> Values:
    """From `QHead.values`, for the rows' actions."""
    (shared, tables), unit = estimate, reward_unit(settings, state)
    value = shared + options.total(tables, rows.action)
    parts = zip(tables, options.chosen(tables, rows.action), options.legal(rows.mask), strict=True)
    changed = [
        jnp.where(legal, unit * (value[..., None, None] + table - chosen[..., None]), jnp.nan)
        for table, chosen, legal in parts
    ]
    values = Values(unit * value, options.by_name(changed))
    return settings.in_raw_rewards(values, state.rewards)


class ReplayBatch(eqx.Module):
    """What one gradient step works on."""

    sample: SequenceSample
    """With its rewards scaled."""
    weight: Float[Array, " N"]
    """Undoes the bias of prioritised replay."""
    number: Int[Array, ""]
    """How many gradient steps there have been, with this one."""
    sensitivity: Scalar = 0.0
    """If large penalties dominate the rewards, about 1 over the size of the others, else 0."""
    offset: Scalar = 0.0
    """What a typical scaled value lacks, if a constant was subtracted from the rewards."""

    def mean(self, x: Float[Array, "L N"]) -> Float[Array, ""]:
        return mean(self.weight * x, self.sample.valid)

    def relevance(self, options: ActionBranches, tables: BranchValues) -> Float[Array, "L N"]:
        """A weight for each step's error, which is small for an action that is far from the best.

        So the size and the noise of a penalty that the policy shuns do not hide the ordinary
        rewards. The weight does not depend on the step's outcome, and so biases no value.
        """
        sample, tables = self.sample, jax.lax.stop_gradient(tables)
        regret = options.regret(tables, sample.action, sample.now(sample.slots.mask))
        return 1 / (1 + (self.sensitivity * regret) ** 2)

    def recall(
        self, stored: Float[Array, "N carry"], unroll: Callable[[Array, Transitions, Array], Array]
    ) -> Float[Array, "L N carry"]:
        """The carry before each step. `unroll(carry, slots, exists)` gives those after slots."""
        sample, burn_in = self.sample, self.sample.burn_in
        window = sample.slots, sample.exists
        if burn_in and stored.size:
            earlier = jax.tree.map(lambda x: x[:burn_in], window)
            stored = jax.lax.stop_gradient(unroll(stored, *earlier)[-1])
        after = unroll(stored, *sample.now(window))
        return reset_carry(
            jnp.concatenate([stored[None], after[:-1]]), sample.now(sample.slots.first)
        )

    def carries(self, backbone: Backbone, normalizer: Normalizer, *, critic: bool = False) -> Array:
        def unroll(carry: Array, slots: Transitions, exists: Array) -> Array:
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
        picks: tuple[Callable[[Any], Any], ...] = (),
    ) -> list[Array]:
        """At each step, and at the slot that it bootstraps from, or else where `picks` say.

        A key turns dropout on.
        """
        sample, slots, size = self.sample, self.sample.slots, backbone.carry_size
        picks = picks or (sample.now, sample.later)
        carry = self._stored(backbone, critic)

        def unroll(carry: Array, pick: Callable[[Any], Any]) -> tuple[Array, Array]:
            observation, first, exists = pick((slots.observation, slots.first, sample.exists))
            return backbone.unroll(carry, normalizer(observation), first, exists, key)

        def rows(part: slice) -> Callable[[Any], Any]:
            return lambda window: jax.tree.map(lambda x: x[part], window)

        if not size:  # Then only the slots that are used need computing.
            return [unroll(carry, pick)[1] for pick in picks]
        if sample.burn_in:
            carry = jax.lax.stop_gradient(unroll(carry, rows(slice(sample.burn_in)))[0][-1])
        _, features = unroll(carry, rows(slice(sample.burn_in, None)))
        features = jnp.pad(features, [(sample.burn_in, 0), (0, 0), (0, 0)])
        return [pick(features) for pick in picks]


Step = Callable[
    [Networks, ReplayBatch, PRNGKeyArray], tuple[Networks, Metrics, Float[Array, "L N"]]
]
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
    lacking = state.rewards.offset_value(settings.discount) if settings.scale_rewards else 0.0
    # Large penalties that later, exploring actions incur would swamp an n-step return.
    one_step = state.rewards.dominated & settings.scale_rewards
    sensitivity = jnp.where(one_step, unit / (1.5 * state.rewards.usual_size), 0.0)
    sensitivity = jnp.minimum(sensitivity, _MOST_SENSITIVITY)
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
        weight = (priority.min() / priority) ** now(settings.importance_exponent)
        scaled = dataclasses.replace(sample, reward=sample.reward / unit)
        batch = ReplayBatch(
            scaled, weight, state.gradient_steps + i + 1, sensitivity, lacking / unit
        )
        networks, metrics, errors = step(networks, batch, step_key)
        if settings.priority_exponent is not None:
            # Unless the write depends on the read above, XLA copies all priorities to be safe.
            size = jnp.where(sample.valid & (weight > 0), jnp.abs(errors) + 1e-3, jnp.nan)
            ring, place = jnp.divmod(index, replay.length)
            slots = ring * replay.length + (place + jnp.arange(length)[:, None]) % replay.length
            changed = size ** now(settings.priority_exponent)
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
    rate = jnp.where(batch.number % settings.target_every == 0, now(settings.target_rate), 0.0)
    return jax.tree.map(
        lambda old, new: old + rate * (new - old) if eqx.is_inexact_array(old) else new,
        target,
        trained,
    )
