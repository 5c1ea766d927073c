"""The base class of on-policy algorithms, and the parts of an update that they share."""

import dataclasses
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, PRNGKeyArray

from tropism.algorithms.common import base
from tropism.algorithms.common.base import Algorithm, TeamTraits, Values
from tropism.algorithms.common.critic import AdvantageBatch, Critic
from tropism.core import randomness
from tropism.core.moments import mean, standardize
from tropism.core.schedules import Weight
from tropism.core.settings import AnyCase, Count, Positive
from tropism.core.types import Metrics, Scalar
from tropism.data.minibatches import run_epochs
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Backbone
from tropism.nn.heads import Family, ProductHead
from tropism.nn.normalization import Normalizer
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem

Epochs = Annotated[int, pydantic.Field(ge=1, le=1000)]


class OnPolicy(Algorithm):
    """The settings of the algorithms that learn from each rollout once, and then discard it.

    Attributes:
        rollout_steps: Steps of each environment per update. None uses the algorithm's default.
        epochs: Passes over each rollout.
        minibatch_size: The maximum number of steps in a minibatch.
        chunk_length: For a recurrent network, the steps that gradients flow back through.
        entropy_weight: * The weight of the entropy bonus.
        distribution: For Box actions: `"gaussian"` (clipped), `"squashed"` (by tanh) or `"beta"`.
        initial_std: A Gaussian's initial standard deviation, where 1 is half the action's range.
    """

    default_search_space: ClassVar = {"entropy_weight": (1e-4, 0.05)}
    learns_on_policy: ClassVar = True
    default_rollout: ClassVar[tuple[int, int]] = (1024, 32)
    """The total number of steps per update, and the minimum per environment."""

    rollout_steps: Count | None = None
    epochs: Epochs = 10
    minibatch_size: Count = 256
    chunk_length: Count = 32
    entropy_weight: Weight = 0.01
    distribution: Annotated[Family, AnyCase] = "gaussian"
    initial_std: Positive = 1.0

    def resolve(self, problem: Problem) -> Self:
        if self.distribution != "gaussian":
            name = f"{type(self).__name__}(distribution={self.distribution!r})"
            base.require_bounds(self, problem, name, "use distribution='gaussian'")
        return self.replace(rollout_steps=self.rollout_length(problem.envs))

    def for_team(self, team: TeamTraits) -> Self:
        """Widen the network for a game. Much entropy keeps its play varied, and damps cycles."""
        defaults: dict[str, Any] = {"network": {"hidden": (128, 128), "activation": "relu"}}
        defaults |= {"entropy_weight": 0.2} if team.discrete else {}
        return self.with_saved(defaults) if team.game else self

    def for_group(self, problem: Problem, members: int, turns: int) -> Self:
        return self.replace(rollout_steps=self.rollout_length(problem.envs))

    def rollout_length(self, envs: int) -> int:
        total, minimum = self.default_rollout
        return self.rollout_steps or max(-(-total // envs), minimum)

    def policy(self, state: Any) -> Actor:
        return state.actor

    def values(self, state: Any, episodes: Trajectory) -> Values:
        if (critic := state.critic) is None:
            return super().values(state, episodes)
        value = critic.value(critic.backbone.unroll_episodes(state.actor.normalizer, episodes))
        return self.add_reward_offset(Values(value, {}), critic.rewards)

    def regroup(self, state: Any, envs: int) -> Any:
        critic = None if state.critic is None else state.critic.regroup(envs)
        return dataclasses.replace(super().regroup(state, envs), critic=critic)


def initial_networks(
    settings: OnPolicy, problem: Problem, key: PRNGKeyArray
) -> tuple[Actor, Critic]:
    """Build an untrained actor and critic."""
    actor_key, head_key, critic_key = randomness.split(key, 3)
    backbone = Backbone(settings.network, problem.observations, actor_key)
    family, std = settings.distribution, settings.initial_std
    head = ProductHead(backbone.size, problem.actions, family, std, head_key)
    critic = Critic.initial(settings.network, problem, critic_key)
    return base.actor_for(settings, problem, backbone, head, head_key), critic


def frozen_actor(settings: OnPolicy, actor: Actor, rows: Trajectory) -> tuple[Actor, Normalizer]:
    """Return the actor to train, and the normaliser that it should get after the update.

    The actor keeps the statistics that it acted with. Before the first update it has none, and
    takes those of `rows`.
    """
    updated = actor.normalizer.update(rows.observation, rows.valid, settings.normalizer_half_life)
    return actor.with_normalizer(actor.normalizer.or_if_empty(updated)), updated


def estimate_advantages(
    settings: OnPolicy, state: Any, rollout: Trajectory, gae_lambda: Scalar
) -> tuple[Actor, Normalizer, Critic, AdvantageBatch]:
    """Begin an update with `frozen_actor` and `Critic.assess`, and standardise the advantages."""
    actor, new_stats = frozen_actor(settings, state.actor, rollout)
    critic, batch = state.critic.assess(
        actor.normalizer, rollout, settings.discount, gae_lambda, rescale=settings.scale_rewards
    )
    advantage = standardize(batch.advantage, rollout.valid)
    return actor, new_stats, critic, dataclasses.replace(batch, advantage=advantage)


def log_ratio(log_prob: Array, steps: Trajectory) -> Array:
    """Return the log importance ratio, capped so that one action cannot overflow a loss."""
    assert steps.log_prob is not None
    return jnp.minimum(log_prob - steps.log_prob, 20.0)


def critic_step(
    settings: OnPolicy,
    critic: Critic,
    opt_state: OptState,
    normalizer: Normalizer,
    batch: AdvantageBatch,
    key: PRNGKeyArray,
    clip: Scalar | None = None,
) -> tuple[Critic, OptState, Metrics]:
    def loss(parameters: Any) -> tuple[Array, Metrics]:
        total = critic.with_parameters(parameters).loss(normalizer, batch, clip, key)
        return total, {"value_loss": total}

    return base.optimize(settings, loss, critic, opt_state, "value")


def over_minibatches(
    settings: OnPolicy, step: Any, state: Any, data: Any, valid: Array, key: PRNGKeyArray
) -> tuple[Any, Metrics]:
    """Run `step` on shuffled minibatches, with the settings' epochs and minibatch size."""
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
    """Fit the critic to the batch's value targets, by epochs of minibatch regression."""

    def step(state: Any, minibatch: AdvantageBatch, valid: Array, key: PRNGKeyArray) -> Any:
        (critic, opt_state), part = state, minibatch.with_valid(valid)
        critic, opt_state, metrics = critic_step(settings, critic, opt_state, normalizer, part, key)
        return (critic, opt_state), metrics, jnp.array(False)

    valid = batch.steps.valid
    (critic, slots), metrics = over_minibatches(settings, step, (critic, slots), batch, valid, key)
    return critic, slots, {**metrics, "explained_variance": batch.explained_variance}


def policy_gradient_step(
    settings: OnPolicy, actor: Actor, opt_state: OptState, steps: Trajectory, advantage: Array
) -> tuple[Actor, OptState, Metrics]:
    """Take one policy gradient step, with an entropy bonus.

    A step that an earlier policy took is weighted by its importance ratio, clipped at 2.
    """

    def loss(parameters: Any) -> tuple[Array, Metrics]:
        policy = actor.with_parameters(parameters).distribution(steps)
        log_prob = policy.log_prob(steps.action)
        weight = jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_ratio(log_prob, steps)), 2.0))
        objective = mean(weight * advantage * log_prob, steps.valid)
        entropy = mean(policy.entropy(), steps.valid)
        metrics = {"policy_loss": -objective, "entropy": entropy}
        return -objective - settings.entropy_weight * entropy, metrics

    return base.optimize(settings, loss, actor, opt_state, "policy")
