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
from tropism.spaces.space import Problem


class VPGState(eqx.Module):
    actor: Actor
    actor_optimizer: OptState
    critic: Critic | None
    critic_optimizer: OptState | None
    episodes: EpisodeBuffer


class VPG(on_policy.OnPolicy):
    """REINFORCE (Williams 1992): one gradient step on the Monte-Carlo returns of whole episodes.

    An episode that is unfinished at an update waits for the next. `epochs` and `minibatch_size`
    apply to the baseline alone.

    Attributes:
        baseline: Subtract a learned value from each return. That value also estimates what follows
            a time limit; without it, a truncated episode's return simply stops.
        longest_episode: An episode that has waited for this many steps counts as truncated.
    """

    search_space: ClassVar = {"learning_rate": (5e-4, 2e-2)}
    buffer_setting: ClassVar = "longest_episode"

    learning_rate: Weight = 5e-3
    epochs: on_policy.Epochs = 4
    baseline: bool = True
    longest_episode: Count = 1000

    def init(self, problem: Problem, key: PRNGKeyArray) -> VPGState:
        actor, critic = on_policy.initial_networks(self, problem, key)
        start = optimizer_for(self).init
        episodes = EpisodeBuffer.empty(problem, actor.carry_size, self.longest_episode)
        if not self.baseline:
            return VPGState(actor, start(actor.parameters), None, None, episodes)
        return VPGState(actor, start(actor.parameters), critic, start(critic.parameters), episodes)

    def update(
        self, state: VPGState, rollout: Trajectory, key: PRNGKeyArray
    ) -> tuple[VPGState, Metrics]:
        actor, latest = on_policy.frozen_actor(self, state.actor, rollout)
        episodes, rows = state.episodes.add(rollout)

        critic, critic_slots = state.critic, state.critic_optimizer
        fit: Metrics = {"gradient_steps": rows.valid.any()}
        if critic is None or critic_slots is None:
            zero, ends = jnp.zeros_like(rows.reward), (rows.terminated, rows.truncated, rows.valid)
            advantage = generalized_advantages(rows.reward, zero, zero, *ends, self.discount, 1.0)
        else:
            critic, batch = critic.assess(
                actor.normalizer, rows, self.discount, 1.0, rescale=self.scale_rewards
            )
            critic, critic_slots, fit = on_policy.fit_critic(
                self, critic, critic_slots, actor.normalizer, batch, key
            )
            advantage = batch.advantage
        if self.scale_rewards:  # Not centred, for that would be a baseline.
            advantage /= jnp.sqrt(mean(advantage**2, rows.valid)) + 1e-12

        before = actor, state.actor_optimizer
        moved, slots, metrics = on_policy.policy_gradient_step(self, *before, rows, advantage)
        actor, actor_slots = select(rows.valid.any(), (moved, slots), before)
        state = VPGState(actor.with_normalizer(latest), actor_slots, critic, critic_slots, episodes)
        return state, {**metrics, **fit}
