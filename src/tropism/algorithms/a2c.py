"""Advantage actor-critic."""

from typing import ClassVar

import equinox as eqx
from jaxtyping import PRNGKeyArray

from tropism.algorithms.common import on_policy
from tropism.algorithms.common.base import optimizer_for
from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.on_policy import estimate_advantages
from tropism.core.schedules import Fraction
from tropism.core.types import Metrics
from tropism.data.trajectory import Trajectory
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem


class State(eqx.Module):
    actor: Actor
    critic: Critic
    actor_optimizer: OptState
    critic_optimizer: OptState


class A2C(on_policy.OnPolicy):
    """Synchronous advantage actor-critic (Mnih et al. 2016): one gradient step per short rollout.

    `epochs` and `minibatch_size` apply to the critic alone.

    Attributes:
        gae_lambda: * GAE's lambda, from 0 (one-step TD errors) to 1 (the paper's n-step returns).
    """

    default_search_space: ClassVar = {"rollout_steps": [5, 8, 16, 32]}
    default_rollout: ClassVar[tuple[int, int]] = (128, 8)

    epochs: on_policy.Epochs = 2
    gae_lambda: Fraction = 0.9

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        actor, critic = on_policy.initial_networks(self, problem, key)
        init = optimizer_for(self).init
        return State(actor, critic, init(actor.parameters), init(critic.parameters))

    def update(self, state: State, rollout: Trajectory, key: PRNGKeyArray) -> tuple[State, Metrics]:
        actor, new_stats, critic, batch = estimate_advantages(self, state, rollout, self.gae_lambda)
        critic, critic_opt, value_metrics = on_policy.fit_critic(
            self, critic, state.critic_optimizer, actor.normalizer, batch, key
        )
        actor, actor_opt, metrics = on_policy.policy_gradient_step(
            self, actor, state.actor_optimizer, rollout, batch.advantage
        )
        state = State(actor.with_normalizer(new_stats), critic, actor_opt, critic_opt)
        return state, {**metrics, **value_metrics}
