"""The vanilla policy gradient."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from tropism.algorithms.common import on_policy
from tropism.algorithms.common.base import optimizer_for
from tropism.algorithms.common.critic import Critic
from tropism.core.moments import mean
from tropism.core.pytrees import select
from tropism.core.schedules import Weight
from tropism.core.settings import Count
from tropism.core.types import Metrics
from tropism.data.episode_buffer import EpisodeBuffer
from tropism.data.returns import generalized_advantages
from tropism.data.trajectory import Trajectory
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem


class State(eqx.Module):
    actor: Actor
    actor_optimizer: OptState
    critic: Critic | None
    critic_optimizer: OptState | None
    episodes: EpisodeBuffer


class VPG(on_policy.OnPolicy):
    """REINFORCE (Williams 1992): one gradient step on the Monte-Carlo returns of whole episodes.

    An episode that is unfinished at an update is kept for the next. `epochs` and
    `minibatch_size` apply to the baseline alone.

    Attributes:
        baseline: Subtract a learned value from each return. That value also estimates what follows
            a time limit; without it, a truncated episode's return simply stops.
        longest_episode: An unfinished episode of this many steps counts as truncated.
    """

    default_search_space: ClassVar = {"learning_rate": (5e-4, 2e-2)}
    buffer_setting: ClassVar = "longest_episode"

    learning_rate: Weight = 5e-3
    epochs: on_policy.Epochs = 4
    baseline: bool = True
    longest_episode: Count = 1000

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        actor, critic = on_policy.initial_networks(self, problem, key)
        init = optimizer_for(self).init
        episodes = EpisodeBuffer.empty(problem, actor.carry_size, self.longest_episode)
        if not self.baseline:
            return State(actor, init(actor.parameters), None, None, episodes)
        return State(actor, init(actor.parameters), critic, init(critic.parameters), episodes)

    def update(self, state: State, rollout: Trajectory, key: PRNGKeyArray) -> tuple[State, Metrics]:
        actor, new_stats = on_policy.frozen_actor(self, state.actor, rollout)
        episodes, steps = state.episodes.add(rollout)

        critic, critic_opt = state.critic, state.critic_optimizer
        value_metrics: Metrics = {"gradient_steps": steps.valid.any()}
        if critic is None or critic_opt is None:
            zero = jnp.zeros_like(steps.reward)
            ends = steps.terminated, steps.truncated, steps.valid
            advantage = generalized_advantages(steps.reward, zero, zero, *ends, self.discount, 1.0)
        else:
            critic, batch = critic.assess(
                actor.normalizer, steps, self.discount, 1.0, rescale=self.scale_rewards
            )
            critic, critic_opt, value_metrics = on_policy.fit_critic(
                self, critic, critic_opt, actor.normalizer, batch, key
            )
            advantage = batch.advantage
        if self.scale_rewards:  # Not centred, because that would be a baseline.
            advantage /= jnp.sqrt(mean(advantage**2, steps.valid)) + 1e-12

        before = actor, state.actor_optimizer
        actor, actor_opt, metrics = on_policy.policy_gradient_step(self, *before, steps, advantage)
        actor, actor_opt = select(steps.valid.any(), (actor, actor_opt), before)
        state = State(actor.with_normalizer(new_stats), actor_opt, critic, critic_opt, episodes)
        return state, {**metrics, **value_metrics}
