"""What the on-policy algorithms share."""

import dataclasses
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, PRNGKeyArray

from tropism.algorithms.common.base import (
    Algorithm,
    Values,
    actor_for,
    optimizer_for,
    require_bounds,
)
from tropism.algorithms.common.critic import AdvantageBatch, Critic
from tropism.core import randomness
from tropism.core.moments import mean, standardize
from tropism.core.schedules import Weight
from tropism.core.settings import AnyCase, Count, Positive
from tropism.core.types import Metrics, Scalar
from tropism.data.minibatches import run_epochs
from tropism.data.trajectory import Trajectory
from tropism.nn.heads import Family, ProductHead
from tropism.nn.network import Backbone
from tropism.nn.normalization import Normalizer
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.spaces.space import Problem

Epochs = Annotated[int, pydantic.Field(ge=1, le=1000)]


class OnPolicy(Algorithm):
    """The settings of the algorithms that learn from each rollout once, and then drop it.

    Attributes:
        rollout_steps: Steps of each environment per update. With None the algorithm chooses.
        epochs: Passes over each rollout.
        minibatch_size: The most steps in one gradient step.
        chunk_length: With a memory, gradients flow back through chunks of this many steps.
        entropy_weight: * The bonus for keeping the policy random.
        distribution: For Box actions: `"gaussian"` (clipped), `"squashed"` (by tanh) or `"beta"`.
        initial_std: A Gaussian's first standard deviation, where 1 is half the action's range.
    """

    search_space: ClassVar = {"entropy_weight": (1e-4, 0.05)}
    on_policy: ClassVar = True
    default_rollout: ClassVar[tuple[int, int]] = (1024, 32)
    """The steps per update in all, and the fewest from each environment."""

    rollout_steps: Count | None = None
    epochs: Epochs = 10
    minibatch_size: Count = 256
    chunk_length: Count = 32
    entropy_weight: Weight = 0.01
    distribution: Annotated[Family, AnyCase] = "gaussian"
    initial_std: Positive = 1.0

    def resolve(self, problem: Problem) -> Self:
        if self.distribution != "gaussian":
            who = f"{type(self).__name__}(distribution={self.distribution!r})"
            require_bounds(self, problem, who, "use distribution='gaussian'")
        return self.replace(rollout_steps=self.rollout_length(problem.envs))

    def rollout_length(self, envs: int) -> int:
        total, fewest = self.default_rollout
        return self.rollout_steps or max(-(-total // envs), fewest)

    def policy(self, state: Any) -> Actor:
        return state.actor

    def values(self, state: Any, rows: Trajectory) -> Values:
        if (critic := state.critic) is None:
            return super().values(state, rows)
        value = critic.value(critic.backbone.unroll_episodes(state.actor.normalizer, rows))
        return self.in_raw_rewards(Values(value, {}), critic.rewards)

    def for_gradients(self, steps: int, envs: int) -> Algorithm:
        return super().for_gradients(steps, envs).replace(epochs=1, minibatch_size=2 * steps * envs)

    def regroup(self, state: Any, envs: int) -> Any:
        critic = None if state.critic is None else state.critic.regroup(envs)
        return dataclasses.replace(super().regroup(state, envs), critic=critic)


def initial_networks(
    settings: OnPolicy, problem: Problem, key: PRNGKeyArray
) -> tuple[Actor, Critic]:
    actor_key, head_key, critic_key = randomness.split(key, 3)
    backbone = Backbone(settings.network, problem.observations, actor_key)
    family, std = settings.distribution, settings.initial_std
    head = ProductHead(backbone.size, problem.actions, family, std, head_key)
    critic = Critic.initial(settings.network, problem, critic_key)
    return actor_for(settings, problem, backbone, head, head_key), critic


def frozen_actor(settings: OnPolicy, actor: Actor, rows: Trajectory) -> tuple[Actor, Normalizer]:
    """The actor to learn with, and the statistics for afterwards.

    The statistics that acted are also those that learn. Before the first update there are none.
    """
    latest = actor.normalizer.update(rows.observation, rows.valid, settings.normalizer_half_life)
    actor = actor.with_normalizer(actor.normalizer.or_if_empty(latest))
    return actor, latest


def estimate_advantages(
    settings: OnPolicy, state: Any, rows: Trajectory, gae_lambda: Scalar
) -> tuple[Actor, Normalizer, Critic, AdvantageBatch]:
    """Begin an update with `frozen_actor` and `Critic.assess`, and standardise the advantages."""
    actor, latest = frozen_actor(settings, state.actor, rows)
    critic, batch = state.critic.assess(
        actor.normalizer, rows, settings.discount, gae_lambda, rescale=settings.scale_rewards
    )
    advantage = standardize(batch.advantage, rows.valid)
    return actor, latest, critic, dataclasses.replace(batch, advantage=advantage)


def log_ratio(log_prob: Array, rows: Trajectory) -> Array:
    """Capped, so that one action that has become far more likely cannot overflow a loss."""
    assert rows.log_prob is not None
    return jnp.minimum(log_prob - rows.log_prob, 20.0)


def critic_step(
    settings: OnPolicy,
    critic: Critic,
    slots: OptState,
    normalizer: Normalizer,
    batch: AdvantageBatch,
    key: PRNGKeyArray,
    clip: Scalar | None = None,
) -> tuple[Critic, OptState, Metrics]:
    def loss(parameters: Any) -> tuple[Array, Metrics]:
        total = critic.with_parameters(parameters).loss(normalizer, batch, clip, key)
        return total, {"value_loss": total}

    parameters, slots, metrics = optimizer_for(settings).minimize(
        loss, critic.parameters, slots, "value"
    )
    return critic.with_parameters(parameters), slots, metrics


def over_minibatches(
    settings: OnPolicy, step: Any, state: Any, data: Any, valid: Array, key: PRNGKeyArray
) -> tuple[Any, Metrics]:
    """`run_epochs` with the settings' sizes."""
    length = settings.chunk_length if settings.network.recurrent else 1
    sizes = {"epochs": settings.epochs, "minibatch_size": settings.minibatch_size}
    return run_epochs(step, state, data, valid, key, chunk_length=length, **sizes)


def fit_critic(
    settings: OnPolicy,
    critic: Critic,
    slots: OptState,
    normalizer: Normalizer,
    batch: AdvantageBatch,
    key: PRNGKeyArray,
) -> tuple[Critic, OptState, Metrics]:
    """Epochs of regression on the batch's targets."""

    def step(
        state: Any, part: AdvantageBatch, valid: Array, key: PRNGKeyArray
    ) -> tuple[Any, Metrics, Any]:
        critic, slots = state
        critic, slots, metrics = critic_step(
            settings, critic, slots, normalizer, part.only(valid), key
        )
        return (critic, slots), metrics, jnp.array(False)

    (critic, slots), metrics = over_minibatches(
        settings, step, (critic, slots), batch, batch.rows.valid, key
    )
    return critic, slots, {**metrics, "explained_variance": batch.explained_variance}


def policy_gradient_step(
    settings: OnPolicy, actor: Actor, slots: OptState, rows: Trajectory, advantage: Array
) -> tuple[Actor, OptState, Metrics]:
    """One step along the mean of `advantage * gradient(log_prob)`, plus the entropy's gradient.

    A row that an earlier policy played is weighted by its importance ratio, cut off at 2.
    """

    def loss(parameters: Any) -> tuple[Array, Metrics]:
        policy = actor.with_parameters(parameters).distribution(rows)
        log_prob = policy.log_prob(rows.action)
        weight = jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_ratio(log_prob, rows)), 2.0))
        gain = mean(weight * advantage * log_prob, rows.valid)
        entropy = mean(policy.entropy(), rows.valid)
        metrics = {"policy_loss": -gain, "entropy": entropy}
        return -gain - settings.entropy_weight * entropy, metrics

    parameters, slots, metrics = optimizer_for(settings).minimize(
        loss, actor.parameters, slots, "policy"
    )
    return actor.with_parameters(parameters), slots, metrics
