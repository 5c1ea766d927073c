"""Soft actor-critic."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common import base, off_policy, q_critic
from tropism.algorithms.common.base import Values, optimizer_for
from tropism.algorithms.common.off_policy import State
from tropism.algorithms.common.periodic_updates import delayed_step, polyak_update
from tropism.algorithms.common.q_critic import QCritic, q_critic_step
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.common.rewards import Rescaling
from tropism.core import randomness
from tropism.core.devices import max_over_runs
from tropism.core.schedules import Exponential, Fraction, Weight
from tropism.core.settings import Count, Positive
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Backbone
from tropism.nn.heads import ProductHead, UniformHead
from tropism.nn.network import Network, has_many_inputs
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.spaces.problem import Problem

_BARRIER = 0.01
"""The weight of the log barrier, as a share of the discrete temperature."""


class SACNetworks(eqx.Module):
    actor: Actor
    critic: QCritic
    target: QCritic
    actor_optimizer: OptState
    critic_optimizer: OptState
    log_temperature: Float[Array, "2"]
    """One temperature for the action's continuous parts, and one for its discrete parts."""


class SAC(off_policy.OffPolicy):
    """Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and mixed actions.

    A state's soft value is the lower of two critics' expectations, plus temperature times entropy.
    The critics are fitted to r + discount times that value at s', and the policy maximises it at s.
    Continuous parts are sampled; over discrete parts the expectation is exact. Each kind has a
    temperature, tuned so that its entropy meets its target.

    The entropy's gradient vanishes for an option whose probability is near 0, which would then be
    lost for good. So the policy also pays a small log barrier, KL(uniform || policy).

    Attributes:
        initial_temperature: The initial value of both temperatures, in scaled rewards. None means
            0.05, or 0.3 for continuous actions with many inputs, where a poor gait is easily found.
        temperature_rate: * The step size of their logarithms. 0 holds them fixed.
        target_entropy: The target for each continuous element, in nats, on the scale of -1..1.
            None means -1, or -0.5 with many inputs.
        target_entropy_share: * The target for discrete parts, as a share of the mask's maximum.
        policy_delay: Gradient steps of the critics for each one of the policy and the temperatures.
        pessimism: * 1 takes the lower of the critics' values, and 0 their mean. None means 1 if
            episodes can terminate early, and otherwise 0 (as in Lee et al. 2025).
    """

    default_search_space: ClassVar = {"initial_temperature": (0.02, 1.0)}
    typical_values: ClassVar = {
        "initial_temperature": 0.05,
        "target_entropy": -1.0,
        "network.hidden": (64, 64),
    }

    learning_rate: Weight = Exponential(1e-3, 5e-4, steps=100_000)
    network: Network = q_critic.NETWORK
    n_step: off_policy.Steps | None = None
    target_rate: Fraction = 0.02
    initial_temperature: Positive | None = None
    temperature_rate: Weight = 2e-3
    target_entropy: float | None = None
    target_entropy_share: Fraction = 0.3
    policy_delay: Count = 2
    pessimism: Fraction | None = None

    def resolve(self, problem: Problem) -> Self:
        base.require_bounds(self, problem, "SAC", "use PPO")
        large = has_many_inputs(problem) and problem.actions.continuous.any()
        temperature, entropy = (0.3, -0.5) if large else (0.05, -1.0)
        changes = {
            "initial_temperature": self.initial_temperature or temperature,
            "target_entropy": entropy if self.target_entropy is None else self.target_entropy,
        }
        return super().resolve(problem).replace(**changes)

    def for_recorded_steps(self) -> Self:
        """Be pessimistic, since a recording says little about the actions that it lacks."""
        return self.replace(pessimism=1.0) if self.pessimism is None else self

    def init(self, problem: Problem, key: PRNGKeyArray) -> State[SACNetworks]:
        backbone_key, head_key, critic_key = randomness.split(key, 3)
        backbone = Backbone(self.network, problem.observations, backbone_key)
        head = ProductHead(backbone.size, problem.actions, "squashed", None, head_key, mixes=False)
        exploration = Exploration(jnp.ones(()), None, None, UniformHead(problem.actions))
        actor = base.actor_for(self, problem, backbone, head, head_key, exploration)
        critic = QCritic(self, problem, 2, critic_key)
        init = optimizer_for(self).init
        opt_states = init(actor.parameters), init(critic)
        assert self.initial_temperature is not None
        log_temperature = jnp.full(2, jnp.log(self.initial_temperature), jnp.float32)
        networks = SACNetworks(actor, critic, critic, *opt_states, log_temperature)
        return off_policy.initial_state(self, problem, networks)

    def values(self, state: State[SACNetworks], episodes: Trajectory) -> Values:
        return q_critic.q_values(self, state, episodes)

    def rescale_values(self, networks: SACNetworks, change: Rescaling) -> SACNetworks:
        critic, target = q_critic.rescale_heads((networks.critic, networks.target), change)
        # A temperature that is held fixed stays in scaled rewards.
        log_factor = jnp.where(self.temperature_rate > 0, jnp.log(change.factor), 0.0)
        shifted = networks.log_temperature + log_factor
        return dataclasses.replace(networks, critic=critic, target=target, log_temperature=shifted)

    def gradient_step(
        self, networks: SACNetworks, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[SACNetworks, Metrics, Array]:
        actor, sample, temperature = networks.actor, batch.sample, jnp.exp(networks.log_temperature)
        normalizer, masks = actor.normalizer, sample.slots.mask
        noise_key, dropout_key = randomness.split(key)
        noise = randomness.uniform(noise_key, (2, *sample.reward.shape, actor.sample_noise_size))

        policy = actor.head(batch.features(actor.backbone, normalizer)[1], sample.bootstrap(masks))
        features = networks.target.features(batch, normalizer)[1]
        value, entropies = expected_value(
            networks.target, features, policy, noise[0], self._pessimism(batch)
        )
        next_value = value + entropies @ temperature
        if self.max_n_step > 1:  # An n-step return includes the entropy of intermediate states.

            def with_entropies() -> Array:
                bonus = self._intermediate_entropies(actor, batch, randomness.fold(noise_key, 0))
                return sample.reward + sample.discounted_sum(bonus @ temperature, self.discount)

            needed = max_over_runs(batch.ends_early | jnp.array(self.n_step is not None))
            reward = jax.lax.cond(needed, with_entropies, lambda: sample.reward)
            batch = eqx.tree_at(lambda x: x.sample.reward, batch, reward)
        networks, metrics, error = q_critic_step(self, networks, batch, next_value, dropout_key)
        step = functools.partial(self._actor_step, networks, batch, noise[1])
        networks, more = delayed_step(step, networks, batch.number, self.policy_delay)
        target = polyak_update(self, networks.target, networks.critic, batch)
        metrics |= {"temperature": temperature[0], "discrete_temperature": temperature[1]}
        return dataclasses.replace(networks, target=target), metrics | more, error

    def _actor_step(
        self, networks: SACNetworks, batch: ReplayBatch, noise: Array
    ) -> tuple[SACNetworks, Metrics]:
        """Take a gradient step on the policy and on the temperatures."""
        actor, critic, sample = networks.actor, networks.critic, batch.sample
        normalizer, temperature = actor.normalizer, jnp.exp(networks.log_temperature)
        features = critic.features(batch, normalizer)[0]

        def loss(parameters: Any) -> tuple[Array, Metrics]:
            actor_features = batch.features(parameters["backbone"], normalizer)[0]
            policy = parameters["head"](actor_features, sample.current(sample.slots.mask))
            value, entropies = expected_value(
                critic, features, policy, noise, self._pessimism(batch)
            )
            barrier = sum(part.uniform.kl(part) for part in policy.groups if part.discrete)
            value -= _BARRIER * temperature[1] * barrier
            total = -batch.mean(value + entropies @ temperature)
            excess = entropies - self._target_entropies(policy)
            excess = jnp.stack([batch.mean(excess[..., 0]), batch.mean(excess[..., 1])])
            entropy = batch.mean(entropies.sum(-1))
            return total, {"policy_loss": total, "entropy": entropy, "excess": excess}

        actor_opt = networks.actor_optimizer
        actor, actor_opt, metrics = base.optimize(self, loss, actor, actor_opt, "policy")
        decrease = self.policy_delay * self.temperature_rate * metrics.pop("excess").clip(-1, 1)
        log_temperature = (networks.log_temperature - decrease).clip(-15, 5)
        changes = {"actor": actor, "actor_optimizer": actor_opt, "log_temperature": log_temperature}
        return dataclasses.replace(networks, **changes), metrics

    def _pessimism(self, batch: ReplayBatch) -> Scalar:
        return jnp.float32(batch.ends_early) if self.pessimism is None else self.pessimism

    def _intermediate_entropies(self, actor: Actor, batch: ReplayBatch, key: PRNGKeyArray) -> Array:
        select = batch.sample.intermediate
        (features,) = batch.features(actor.backbone, actor.normalizer, selectors=(select,))
        mask = select(batch.sample.slots.mask)
        noise = randomness.uniform(key, (*mask.shape[:-1], actor.sample_noise_size))
        return entropies_of(actor.head(features, mask), noise)

    def _target_entropies(self, policy: Any) -> Float[Array, "L N 2"]:
        assert self.target_entropy is not None
        continuous_size = sum(part.active_size for part in policy.groups if not part.discrete)
        max_entropy = jnp.zeros(policy.mode().shape[:-1], jnp.float32)
        for part in policy.groups:
            if part.discrete:
                max_entropy += jnp.log(jnp.maximum(part.legal_counts, 1)).sum(-1)
        discrete = self.target_entropy_share * max_entropy
        continuous = jnp.full_like(max_entropy, self.target_entropy * continuous_size)
        return jnp.stack([continuous, discrete], -1)


def entropies_of(policy: Any, noise: Array) -> Float[Array, "L N 2"]:
    """Return the entropy of the continuous parts, from one sample, and of the discrete parts."""
    entropies = [jnp.zeros(noise.shape[:-1], jnp.float32)] * 2
    for part, part_noise in zip(policy.groups, policy.split_noise(noise), strict=True):
        if part.discrete:
            entropies[1] += part.entropy()
        else:
            entropies[0] -= part.sample_log_prob(part_noise)
    return jnp.stack(entropies, -1)


def expected_value(
    critic: QCritic, features: Array, policy: Any, noise: Array, pessimism: Scalar = 1.0
) -> tuple[Float[Array, "L N"], Float[Array, "L N 2"]]:
    """Return the Q-functions' combined expectation under the policy, and `entropies_of` it."""
    probs = [x.probabilities for x in policy.groups if x.discrete]
    estimates = [
        shared + sum((p * table).sum((-2, -1)) for p, table in zip(probs, tables, strict=True))
        for shared, tables in critic.branches(features, policy.sample(noise))
    ]
    # The gradient of `min` is NaN if XLA computes its operands twice, and they round differently.
    lowest = functools.reduce(lambda a, b: jnp.where(a < b, a, b), estimates)
    value = pessimism * lowest + (1 - pessimism) * sum(estimates) / len(estimates)
    return value, entropies_of(policy, noise)
