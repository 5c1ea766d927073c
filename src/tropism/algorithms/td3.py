"""Twin delayed deep deterministic policy gradient."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tropism.algorithms.common import off_policy
from tropism.algorithms.common.base import (
    Algorithm,
    Values,
    actor_for,
    optimizer_for,
    require_numbers,
)
from tropism.algorithms.common.off_policy import Rescaling, State
from tropism.algorithms.common.q_critic import QCritic, q_step, q_values
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.core import randomness, schedules
from tropism.core.devices import max_over_runs
from tropism.core.schedules import Fraction, Weight
from tropism.core.settings import AnyCase, Count
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.distributions import standard_normal
from tropism.nn.heads import TanhHead, UniformHead
from tropism.nn.network import Backbone
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.spaces.space import Problem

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
    action plus clipped noise. A deterministic policy climbs Q1.

    Attributes:
        ddpg: Leave out TD3's three additions: the second critic, the target noise and the delay.
            What remains is DDPG (Lillicrap et al. 2016).
        policy_delay: Gradient steps of the critics for each one of the policy and the targets.
        target_noise: * The standard deviation of the noise on a', which is clipped at 0.5.
        noise: Exploration noise: `"gaussian"`, or `"ou"` for an Ornstein-Uhlenbeck process.
        noise_std: * Its standard deviation, where 1 is half the action's range.
        noise_correlation: * For `"ou"`, its correlation from one step to the next.
        cloning_weight: * Holds the policy near the replayed actions, for learning with no
            environment. It then lowers this times |pi(s) - a|^2 - Q1 / mean |Q1| (TD3+BC, Fujimoto
            and Gu 2021, whose choice is 0.4).
    """

    search_space: ClassVar = {"noise_std": (0.05, 0.5)}

    ddpg: bool = False
    policy_delay: Count = 2
    target_noise: Weight = 0.2
    noise: Annotated[Literal["gaussian", "ou"], AnyCase] = "gaussian"
    noise_std: Weight = 0.1
    noise_correlation: Fraction = 0.85
    cloning_weight: Weight = 0.0

    def resolve(self, problem: Problem) -> Self:
        require_numbers(self, problem, "TD3")
        return super().resolve(problem)

    def with_exploration(self, amount: float) -> Self:
        return self.replace(noise_std=schedules.clipped(self.noise_std, low=amount))

    def init(self, problem: Problem, key: PRNGKeyArray) -> State[TD3Networks]:
        backbone_key, head_key, critic_key = randomness.split(key, 3)
        backbone = Backbone(self.network, problem.observations, backbone_key)
        head = TanhHead(backbone.size, problem.actions, head_key)
        unset = jnp.ones(())
        correlation = unset if self.noise == "ou" else None
        exploration = Exploration(unset, unset, correlation, UniformHead(problem.actions))
        actor = actor_for(self, problem, backbone, head, head_key, exploration)
        critic = QCritic(self.network, problem, 1 if self.ddpg else 2, critic_key)
        start = optimizer_for(self).init
        networks = TD3Networks(
            actor, critic, actor.parameters, critic, start(actor.parameters), start(critic)
        )
        return off_policy.initial_state(self, problem, networks)

    def exploration_amounts(self) -> dict[str, Scalar]:
        correlation = {"correlation": self.noise_correlation} if self.noise == "ou" else {}
        return {"std": self.noise_std, **correlation}

    def for_gradients(self, steps: int, envs: int) -> Algorithm:
        return super().for_gradients(steps, envs).replace(policy_delay=1)

    def after_pretraining(self, state: State[TD3Networks]) -> State[TD3Networks]:
        fitted = state.networks.actor.parameters
        return self.set_exploration(eqx.tree_at(lambda x: x.networks.actor_target, state, fitted))

    def values(self, state: State[TD3Networks], rows: Trajectory) -> Values:
        return q_values(self, state, rows)

    def rescale_values(self, networks: TD3Networks, change: Rescaling) -> TD3Networks:
        critics = networks.critic, networks.critic_target
        critic, target = off_policy.rescale_heads(critics, change)
        return dataclasses.replace(networks, critic=critic, critic_target=target)

    def gradient_step(
        self, networks: TD3Networks, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[TD3Networks, Metrics, Array]:
        noise_key, dropout_key = randomness.split(key)
        later, normalizer = self.later_value(networks, batch, noise_key), networks.actor.normalizer
        critic, slots, metrics, error = q_step(
            self, networks.critic, networks.critic_optimizer, normalizer, batch, later, dropout_key
        )
        networks = dataclasses.replace(networks, critic=critic, critic_optimizer=slots)
        delay = 1 if self.ddpg else self.policy_delay
        due = max_over_runs(batch.number) % delay == 0
        batch = dataclasses.replace(batch, number=batch.number // delay)
        zeros = dict.fromkeys(("policy_loss", "policy_grad_norm"), jnp.zeros((), jnp.float32))
        networks, more = jax.lax.cond(
            due, lambda: self._improve(networks, batch), lambda: (networks, zeros)
        )
        # Metrics are averaged over all steps, of which the policy takes one in `delay`.
        return networks, {**metrics, **{name: delay * x for name, x in more.items()}}, error

    def later_value(self, networks: TD3Networks, batch: ReplayBatch, key: PRNGKeyArray) -> Array:
        actor, critic = networks.actor_target, networks.critic_target
        normalizer = networks.actor.normalizer
        action = actor["head"](batch.features(actor["backbone"], normalizer)[1], None).mode()
        if not self.ddpg:
            drawn = randomness.uniform(key, (*action.shape[:-1], 2 * action.shape[-1]))
            noise = self.target_noise * standard_normal(drawn)
            action = (action + noise.clip(-_TARGET_NOISE_CLIP, _TARGET_NOISE_CLIP)).clip(-1, 1)
        return critic(critic.features(batch, normalizer)[1], action).min(0)

    def _improve(self, networks: TD3Networks, batch: ReplayBatch) -> tuple[TD3Networks, Metrics]:
        """A step of the policy, and of both target networks."""
        actor, critic = networks.actor, networks.critic

        def loss(parameters: Any) -> tuple[Array, Metrics]:
            seen = batch.features(parameters["backbone"], actor.normalizer)[0]
            action = parameters["head"](seen, None).mode()
            value = critic(critic.features(batch, actor.normalizer)[0], action)[0]
            distance = batch.mean(((action - batch.sample.action) ** 2).mean(-1))
            size = jax.lax.stop_gradient(batch.mean(jnp.abs(value + batch.offset)))
            total = self.cloning_weight * size * distance - batch.mean(value)
            return total, {"policy_loss": total}

        parameters, slots, metrics = optimizer_for(self).minimize(
            loss, actor.parameters, networks.actor_optimizer, "policy"
        )
        targets = networks.actor_target, networks.critic_target
        targets = off_policy.polyak_update(self, targets, (parameters, critic), batch)
        actor = actor.with_parameters(parameters)
        return TD3Networks(actor, critic, *targets, slots, networks.critic_optimizer), metrics
