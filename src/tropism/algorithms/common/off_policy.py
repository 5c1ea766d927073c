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
from tropism.core.pytrees import Flat, consecutive, map_nodes, zeros_like_result
from tropism.core.schedules import Exponential, Fraction, Limit, Weight
from tropism.core.settings import Count, NonNegativeInt
from tropism.core.types import Metrics, Scalar
from tropism.data.replay import Replay, Transitions
from tropism.data.sample import SequenceSample
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Inputs
from tropism.nn.network import Network
from tropism.policy.actor import Actor
from tropism.policy.multipliers import Multipliers
from tropism.policy.novelty import Novelty
from tropism.spaces.goals import has_goals, require_goals
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError

Networks = TypeVar("Networks")
Steps = Annotated[int, pydantic.Field(ge=1, le=200)]

_MAX_SENSITIVITY = 30.0
"""The cap on `ReplayBatch.sensitivity`. Smaller differences are within a network's own error."""
_SMALL_UPDATE = 16
"""Updates are merged if each has at most this many steps, and this many gradient steps."""
_MERGED_STEPS, _MERGED_GRADIENT_STEPS = 128, 32
"""The most steps and gradient steps that merged updates have together."""


class OffPolicy(Algorithm):
    """The settings of the algorithms that learn from a replay.

    Attributes:
        batch_size: The number of steps in the batch of one gradient step.
        replay_capacity: The number of observations stored, over all environments.
        warmup_steps: Steps of random legal actions before learning starts.
        update_every: Environment steps between two updates, rounded up to a multiple of `envs`.
        gradient_steps: Gradient steps per `update_every` steps. None uses the algorithm's default.
        n_step: The number of rewards in an n-step return, before it bootstraps. None means 1 with
            hindsight. Without it, that is 3 for DQN without pointers. For the others it is 3 if
            episodes terminate early, and else 1.
        target_rate: * The Polyak averaging rate of the target network. 1 makes a hard copy.
        target_every: Gradient steps between two updates of the target network.
        priority_exponent: * Sample steps by their TD error to this power. None samples uniformly.
        importance_exponent: * The exponent of prioritised replay's importance weights.
        sequence_length: For a recurrent network, the steps that gradients flow back through.
        burn_in: For a recurrent network, the steps before a sequence that only update the carry.
        scale_values: With `scale_rewards`, multiply a Q-network's output for the state by the root
            of the horizon, so that it need not grow to the size of a long sum of rewards.
        hindsight: The number of copies of each step that are stored with a relabelled goal, beyond
            `replay_capacity`. None means 4 if the observation has goals, and otherwise 0.
    """

    default_search_space: ClassVar = {
        "batch_size": [64, 128, 256],
        "target_rate": (2e-3, 0.1),
        "n_step": [1, 3, 5],
    }
    uses_replay: ClassVar = True
    keeps_imitated_steps: ClassVar = True
    default_envs: ClassVar = 4
    reads_next_mask: ClassVar = True
    default_replay_ratio: ClassVar[float] = 1.0
    """Gradient steps per environment step, before `resolve` adapts them to the network."""

    learning_rate: Weight = Exponential(1e-3, 2e-4, steps=100_000)
    network: Network = Network(activation="relu")
    max_grad_norm: Limit | None = 10.0
    batch_size: Annotated[Count, pydantic.Field(le=2**20)] = 128
    replay_capacity: Count = 100_000
    warmup_steps: NonNegativeInt = 1000
    update_every: Count = 32
    gradient_steps: Count | None = None
    n_step: Steps | None = 1
    target_rate: Fraction = 0.01
    target_every: Count = 1
    priority_exponent: Fraction | None = None
    importance_exponent: Fraction = 0.5
    sequence_length: Annotated[int, pydantic.Field(ge=1, le=10_000)] = 16
    burn_in: Annotated[int, pydantic.Field(ge=0, le=10_000)] = 4
    scale_values: bool = True
    hindsight: Annotated[int, pydantic.Field(ge=0, le=32)] | None = None

    def resolve(self, problem: Problem) -> Self:
        min_capacity = problem.envs * (2 * self.rollout_length(problem.envs) + 1)
        if self.replay_capacity < min_capacity:
            raise TropismError(
                f"replay_capacity={self.replay_capacity} cannot hold one update's steps. "
                f"Raise it to at least {min_capacity}, or lower update_every."
            )
        ratio = self.default_replay_ratio / (4 if self.network.recurrent else 1)
        if self.network.suits_high_replay_ratio(problem):
            ratio *= 2
        default = max(round(ratio * self.update_every), 1)
        copies = 4 * has_goals(problem.observations) if self.hindsight is None else self.hindsight
        if copies:
            require_goals(problem.observations)
        # The actions after a relabelled step aimed at another goal, so they would bias its return.
        n_step = self.n_step or (1 if copies else None)
        gradient_steps = self.gradient_steps or default
        return self.replace(gradient_steps=gradient_steps, hindsight=copies, n_step=n_step)

    def for_group(self, problem: Problem, members: int, turns: int) -> Self:
        """Keep the gradient steps for each step of the environments, however many agents act."""
        if self.hindsight:
            raise TropismError("A team's goals cannot be relabelled. Leave hindsight out.")
        own = self.replace(hindsight=0)
        gradient_steps = own.resolve_shared(problem, 0, None).resolve(problem).gradient_steps
        assert gradient_steps is not None
        return own.replace(
            update_every=self.update_every * members,
            gradient_steps=gradient_steps * turns,
            warmup_steps=self.warmup_steps * members // turns,
        )

    @property
    def max_n_step(self) -> int:
        return self.n_step or 3

    @property
    def has_value_gain(self) -> bool:
        return self.scale_values and self.scale_rewards

    @property
    def relabelled_copies(self) -> int:
        return self.hindsight or 0

    def add_bonus(self, steps: Trajectory, bonus: Array, bucket: Array) -> Trajectory:
        """Store the bucket and not the bonus, so that the bonus fades in the replay too."""
        return steps.replace(novelty=bucket)

    def charge_costs(self, steps: Trajectory, charge: Array) -> Trajectory:
        """Store the costs and not their price, which changes while they are in the replay."""
        return steps

    def shaped_reward(self, state: "State[Any]", steps: Trajectory | Transitions) -> Array:
        """Return the rewards plus the novelty bonus, less the costs, both at present values."""
        actor, reward = state.networks.actor, steps.reward
        if steps.novelty is not None:
            reward += self.explore_weight * actor.novelty.bonus(steps.novelty)
        return reward if steps.cost is None else reward - actor.multipliers.charge(steps.cost)

    def rollout_length(self, envs: int) -> int:
        return -(-self.update_every // envs)

    def mergeable_rollouts(self, envs: int) -> int:
        assert self.gradient_steps is not None
        steps = envs * self.rollout_length(envs)
        gradient_steps, rounded = divmod(steps * self.gradient_steps, self.update_every)
        # If the number of gradient steps is rounded, merging would change it.
        if rounded or max(steps, gradient_steps) > _SMALL_UPDATE:
            return 1
        storable = (self.replay_capacity - envs) // (2 * steps)
        most = min(_MERGED_STEPS // steps, _MERGED_GRADIENT_STEPS // gradient_steps)
        return max(min(most, storable), 1)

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

    def store(self, state: "State[Any]", steps: Trajectory) -> "State[Any]":
        if self.explore and steps.novelty is None:
            steps = steps.replace(novelty=jnp.zeros(steps.valid.shape, jnp.int32))
        steps, actor = _with_hindsight(steps, self.relabelled_copies), state.networks.actor
        carry, critic_carry = steps.carry[..., : actor.backbone.carry_size], state.critic_carry
        if critic_carry.size:
            inputs = actor.normalizer(steps.observation)
            after = self.critic_carries(state.networks, critic_carry, inputs, steps)
            carry = jnp.concatenate([carry, jnp.concatenate([critic_carry[None], after[:-1]])], -1)
            critic_carry = after[-1]
        replay = state.replay.add(steps.replace(carry=carry))
        return dataclasses.replace(state, replay=replay, critic_carry=critic_carry)

    def q_value_unit(self, state: "State[Any]") -> Scalar:
        size = jnp.hypot(state.rewards.statistics.mean, state.rewards.statistics.std)
        return jnp.where(size > 0, size, 1.0) if self.scale_rewards else 1.0

    def transformed_rewards(self, state: "State[Any]", steps: Trajectory | Transitions) -> Array:
        """Return the rewards to learn from, not yet divided by `q_value_unit`."""
        reward = self.shaped_reward(state, steps)
        return state.rewards(reward, steps.action) if self.scale_rewards else reward

    def batch_slots(self) -> tuple[int, int]:
        if not self.network.recurrent:
            return 2 * self.batch_size, self.batch_size
        window = self.burn_in + self.sequence_length + self.max_n_step
        return -(-self.batch_size // self.sequence_length) * window, self.batch_size

    def policy(self, state: "State[Any]") -> Actor:
        return state.networks.actor

    def regroup(self, state: "State[Any]", envs: int) -> "State[Any]":
        rings = envs * (1 + self.relabelled_copies)
        networks = map_nodes(Novelty | Multipliers, lambda x: x.regroup(envs), state.networks)
        carry = jnp.zeros((rings, state.critic_carry.shape[1]), jnp.float32)
        replay, rewards = state.replay.regroup(rings), state.rewards.regroup(rings)
        return State(networks, replay, carry, rewards, state.gradient_steps)


class State(eqx.Module, Generic[Networks]):
    networks: Networks
    """The algorithm's networks, which include an `actor`."""
    replay: Replay
    """Each slot's carry is the actor's, followed by the critic's. Each environment has one ring,
    and further ones hold the steps with relabelled goals."""
    critic_carry: Float[Array, "envs carry"]
    rewards: RewardTransform
    gradient_steps: Int[Array, ""]


def initial_state(settings: OffPolicy, problem: Problem, networks: Any) -> State[Any]:
    actor_size, *critic_sizes = settings.carry_sizes(networks).values()
    copies = 1 + settings.relabelled_copies
    problem = dataclasses.replace(problem, envs=copies * problem.envs)
    sizes = actor_size + sum(critic_sizes), copies * settings.replay_capacity
    replay = Replay.empty(problem, *sizes, novelty=settings.explore)
    rewards = RewardTransform.initial(problem, actor_size)
    carry = jnp.zeros((problem.envs, sum(critic_sizes)), jnp.float32)
    return settings.set_exploration(State(networks, replay, carry, rewards, jnp.zeros((), "int32")))


def add_to_replay(settings: OffPolicy, state: State[Any], rollout: Trajectory) -> State[Any]:
    """Add a rollout to the statistics and the replay, and advance the critic's carry."""
    actor, steps = state.networks.actor, _with_hindsight(rollout, settings.relabelled_copies)
    half_life = settings.normalizer_half_life
    normalizer = actor.normalizer.update(steps.observation, steps.valid, half_life)
    carry = steps.carry[..., : actor.backbone.carry_size]
    rewarded = steps.replace(reward=settings.shaped_reward(state, steps))
    rewards = state.rewards.update(rewarded, normalizer(steps.observation), carry)
    if settings.relabelled_copies:  # The warm-up counts only real steps.
        rewards = rewards.with_steps(state.rewards.statistics.steps + rollout.valid.sum())
    state = with_reward_transform(settings, state, rewards)
    state = eqx.tree_at(
        lambda x: x.networks.actor, state, state.networks.actor.with_normalizer(normalizer)
    )
    return settings.store(state, rollout)


def _with_hindsight(rollout: Trajectory, copies: int) -> Trajectory:
    """Append the columns of relabelled steps, or padding if the rollout came without any."""
    real = rollout.replace(log_prob=None, hindsight=None)
    if not copies:
        return real
    if (extra := rollout.hindsight) is None:
        extra = jax.tree.map(lambda x: jnp.zeros_like(jnp.repeat(x, copies, 1)), real)
    if real.novelty is not None:
        extra = extra.replace(novelty=jnp.zeros(extra.valid.shape, jnp.int32))
    return jax.tree.map(lambda *columns: jnp.concatenate(columns, 1), real, extra)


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
    change = Rescaling(factor, shift, unit, rewards.horizon(settings.discount))
    networks = settings.rescale_values(state.networks, change)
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
    ends_early = ~state.rewards.statistics.fixed_length
    if settings.n_step is None:
        one_step |= ~ends_early
    sizes = settings.carry_sizes(state.networks)
    carry_slices = dict(zip(sizes, consecutive(sizes.values()), strict=True))
    reward_of = functools.partial(settings.transformed_rewards, state)
    shape = {"burn_in": burn_in, "length": length, "n_step": settings.max_n_step}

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
        batch = ReplayBatch(scaled, carries, weight, number, sensitivity, offset / unit, ends_early)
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
