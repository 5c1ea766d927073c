"""Twin delayed deep deterministic policy gradient."""

import dataclasses
import functools
from typing import Annotated, Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tropism.algorithms.common import base, off_policy, q_critic
from tropism.algorithms.common.base import Values, optimizer_for
from tropism.algorithms.common.off_policy import State
from tropism.algorithms.common.periodic_updates import delayed_step, polyak_update
from tropism.algorithms.common.q_critic import QCritic, q_critic_step
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.common.rewards import Rescaling
from tropism.core import randomness, schedules
from tropism.core.schedules import Fraction, Weight
from tropism.core.settings import AnyCase, Count
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Backbone
from tropism.nn.distributions import standard_normal
from tropism.nn.heads import TanhHead, UniformHead
from tropism.nn.network import Network
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.spaces.problem import Problem

_TARGET_NOISE_CLIP = 0.5


class TD3Networks(eqx.Module):
    actor: Actor
    critic: QCritic
    actor_target: dict[str, Any]
    critic_target: QCritic
    actor_optimizer: OptState
    critic_optimizer: OptState


class TD3(off_policy.OffPolicy):
    """Twin delayed DDPG (Fujimoto et al. 2018), for bounded continuous actions.

    The critics are fitted to r + discount min(Q1', Q2')(s', a'), where a' is the target policy's
    action plus clipped noise. A deterministic policy maximises Q1.

    Attributes:
        ddpg: Leave out TD3's three additions: the second critic, the target noise and the delay.
            What remains is DDPG (Lillicrap et al. 2016).
        policy_delay: Gradient steps of the critics for each one of the policy and the targets.
        target_noise: * The standard deviation of the noise on a', which is clipped at 0.5.
        noise: Exploration noise: `"gaussian"`, or `"ou"` for an Ornstein-Uhlenbeck process.
        noise_std: * Its standard deviation, where 1 is half the action's range.
        noise_correlation: * For `"ou"`, its correlation from one step to the next.
        cloning_weight: * The weight w of behaviour cloning, for offline learning. The policy's loss
            is w |pi(s) - a|^2 - Q1 / mean |Q1| (TD3+BC, Fujimoto and Gu 2021, who use 0.4).
    """

    default_search_space: ClassVar = {"noise_std": (0.05, 0.5)}
    typical_values: ClassVar = {"network.hidden": (64, 64)}

    network: Network = q_critic.NETWORK
    ddpg: bool = False
    policy_delay: Count = 2
    target_noise: Weight = 0.2
    noise: Annotated[Literal["gaussian", "ou"], AnyCase] = "gaussian"
    noise_std: Weight = 0.1
    noise_correlation: Fraction = 0.85
    cloning_weight: Weight = 0.0

    def resolve(self, problem: Problem) -> Self:
        base.require_continuous(self, problem, "TD3")
        is_correlated = self.noise == "ou"  # Holding its increments would inflate it.
        resolved = super().resolve(problem)
        return resolved.replace(correlated_noise=False) if is_correlated else resolved

    def with_exploration(self, amount: float) -> Self:
        return self.replace(noise_std=schedules.clip_setting(self.noise_std, low=amount))

    def init(self, problem: Problem, key: PRNGKeyArray) -> State[TD3Networks]:
        backbone_key, head_key, critic_key = randomness.split(key, 3)
        backbone = Backbone(self.network, problem.observations, backbone_key)
        head = TanhHead(backbone.size, problem.actions, head_key)
        unset = jnp.ones(())  # `initial_state` sets the amounts.
        correlation = unset if self.noise == "ou" else None
        exploration = Exploration(unset, unset, correlation, UniformHead(problem.actions))
        actor = base.actor_for(self, problem, backbone, head, head_key, exploration)
        critic = QCritic(self, problem, 1 if self.ddpg else 2, critic_key)
        init = optimizer_for(self).init
        opt_states = init(actor.parameters), init(critic)
        networks = TD3Networks(actor, critic, actor.parameters, critic, *opt_states)
        return off_policy.initial_state(self, problem, networks)

    def exploration_amounts(self) -> dict[str, Scalar]:
        correlation = {"correlation": self.noise_correlation} if self.noise == "ou" else {}
        return {"std": self.noise_std, **correlation}

    def after_pretraining(self, state: State[TD3Networks]) -> State[TD3Networks]:
        fitted = state.networks.actor.parameters
        return self.set_exploration(eqx.tree_at(lambda x: x.networks.actor_target, state, fitted))

    def values(self, state: State[TD3Networks], episodes: Trajectory) -> Values:
        return q_critic.q_values(self, state, episodes)

    def rescale_values(self, networks: TD3Networks, change: Rescaling) -> TD3Networks:
        critics = networks.critic, networks.critic_target
        critic, target = q_critic.rescale_heads(critics, change)
        return dataclasses.replace(networks, critic=critic, critic_target=target)

    def gradient_step(
        self, networks: TD3Networks, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[TD3Networks, Metrics, Array]:
        noise_key, dropout_key = randomness.split(key)
        next_value = self.target_value(networks, batch, noise_key)
        networks, metrics, error = q_critic_step(self, networks, batch, next_value, dropout_key)
        delay = 1 if self.ddpg else self.policy_delay
        delayed = dataclasses.replace(batch, number=batch.number // delay)
        step = functools.partial(self._actor_step, networks, delayed)
        networks, policy_metrics = delayed_step(step, networks, batch.number, delay)
        return networks, metrics | policy_metrics, error

    def target_value(self, networks: TD3Networks, batch: ReplayBatch, key: PRNGKeyArray) -> Array:
        actor, critic = networks.actor_target, networks.critic_target
        normalizer = networks.actor.normalizer
        action = actor["head"](batch.features(actor["backbone"], normalizer)[1], None).mode()
        if not self.ddpg:
            uniform = randomness.uniform(key, (*action.shape[:-1], 2 * action.shape[-1]))
            noise = self.target_noise * standard_normal(uniform)
            action = (action + noise.clip(-_TARGET_NOISE_CLIP, _TARGET_NOISE_CLIP)).clip(-1, 1)
        return critic(critic.features(batch, normalizer)[1], action).min(0)

    def _actor_step(self, networks: TD3Networks, batch: ReplayBatch) -> tuple[TD3Networks, Metrics]:
        """Take a gradient step on the policy, and update both target networks."""
        actor, critic, opt_state = networks.actor, networks.critic, networks.actor_optimizer

        def loss(parameters: Any) -> tuple[Array, Metrics]:
            features = batch.features(parameters["backbone"], actor.normalizer)[0]
            action = parameters["head"](features, None).mode()
            value = critic(critic.features(batch, actor.normalizer)[0], action)[0]
            distance = batch.mean(((action - batch.sample.action) ** 2).mean(-1))
            q_size = jax.lax.stop_gradient(batch.mean(jnp.abs(value + batch.offset)))
            total = self.cloning_weight * q_size * distance - batch.mean(value)
            return total, {"policy_loss": total}

        actor, opt_state, metrics = base.optimize(self, loss, actor, opt_state, "policy")
        targets = networks.actor_target, networks.critic_target
        targets = polyak_update(self, targets, (actor.parameters, critic), batch)
        return TD3Networks(actor, critic, *targets, opt_state, networks.critic_optimizer), metrics
