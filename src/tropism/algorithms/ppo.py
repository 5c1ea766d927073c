"""Proximal policy optimisation."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common import on_policy
from tropism.algorithms.common.base import TeamTraits, optimizer_for
from tropism.algorithms.common.critic import AdvantageBatch, Critic
from tropism.algorithms.common.on_policy import estimate_advantages
from tropism.core.moments import mean
from tropism.core.pytrees import select
from tropism.core.schedules import Fraction, Limit, Linear, Weight
from tropism.core.settings import AnyCase
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.distributions import Distribution
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem

_Minibatch = tuple[AdvantageBatch, Distribution | None]


class State(eqx.Module):
    actor: Actor
    critic: Critic
    actor_optimizer: OptState
    critic_optimizer: OptState
    kl_weight: Float[Array, ""]


class PPO(on_policy.OnPolicy):
    """Proximal policy optimisation (Schulman et al. 2017), with generalised advantage estimation.

    With r the ratio of an action's new probability to its old one and A its advantage, it maximises

        clip:  min(r A, clip(r, 1 - clip_range, 1 + clip_range) A)
        kl:    r A - kl_weight KL(old || new)

    Attributes:
        learning_rate: * None decays it over the steps given to `train`, so that the policy settles.
        epochs: None means 10, or 4 if the observation has a set, where more cost time for no gain.
        gae_lambda: * GAE's lambda, from 0 (one-step TD errors) to 1 (Monte-Carlo returns). None
            means 0.9, or 0.95 if all actions are continuous, since their effects build up slowly.
        objective: `"clip"`, or `"kl"` for the adaptive penalty.
        clip_range: * How far a ratio may move under the clipped objective.
        target_kl: * The divergence per update that the penalty's weight is adapted towards.
        max_kl: * Stop an update early, once the approximate KL divergence exceeds this.
        value_clip: * Clip the critic's change per update, in standard deviations of the return.
    """

    default_search_space: ClassVar = {
        "gae_lambda": (0.5, 0.99),
        "clip_range": (0.1, 0.4),
        "epochs": (3, 20),
    }
    typical_values: ClassVar = {"learning_rate": 1e-3, "gae_lambda": 0.9, "epochs": 10}

    learning_rate: Weight | None = None
    epochs: on_policy.Epochs | None = None  # type: ignore[assignment]
    gae_lambda: Fraction | None = None
    objective: Annotated[Literal["clip", "kl"], AnyCase] = "clip"
    clip_range: Weight = 0.2
    target_kl: Weight = 0.01
    max_kl: Limit | None = None
    value_clip: Limit | None = None

    def resolve_shared(self, problem: Problem, after: int, steps: int | None) -> Self:
        resolved = super().resolve_shared(problem, after, steps)
        if self.learning_rate is not None:
            return resolved
        if steps is None:  # With no end in sight, it must stay high enough to go on learning.
            return resolved.replace(learning_rate=Linear(1e-3, 3e-4, 200_000, after))
        return resolved.replace(learning_rate=Linear(1e-3, 3e-5, max(steps, 100_000), after))

    def resolve(self, problem: Problem) -> Self:
        gae_lambda = 0.95 if problem.actions.continuous.all() else 0.9
        changes = {
            "gae_lambda": gae_lambda if self.gae_lambda is None else self.gae_lambda,
            "epochs": self.epochs or (4 if problem.observations.sets else 10),
        }
        return super().resolve(problem).replace(**changes)

    def for_team(self, team: TeamTraits) -> Self:
        """Learn from more steps at once, since other agents make each advantage noisier.

        A large team's rollouts hold more steps, and get fewer passes.
        """
        envs, acting, game = team.envs, team.acting, team.game
        defaults: dict[str, Any] = {"rollout_steps": max(-(-2048 * (1 + game) // envs), 32)}
        defaults["minibatch_size"] = 512 if game else 256 * min(acting, 4)
        defaults |= {"epochs": max(round(30 / acting), 1)} if acting > 3 else {}
        defaults |= {"gae_lambda": 0.5} if game and not team.hidden_moves else {}
        return super().for_team(team).with_saved(defaults)

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        actor, critic = on_policy.initial_networks(self, problem, key)
        init = optimizer_for(self).init
        opt_states = init(actor.parameters), init(critic.parameters)
        return State(actor, critic, *opt_states, kl_weight=jnp.ones((), jnp.float32))

    def update(self, state: State, rollout: Trajectory, key: PRNGKeyArray) -> tuple[State, Metrics]:
        actor, new_stats, critic, batch = estimate_advantages(self, state, rollout, self.gae_lambda)
        old = actor.distribution(rollout) if self.objective == "kl" else None
        state = dataclasses.replace(state, actor=actor, critic=critic)
        state, metrics = on_policy.over_minibatches(
            self, self._minibatch_step, state, (batch, old), rollout.valid, key
        )
        if old is not None:
            kl = mean(old.kl(state.actor.distribution(rollout)), rollout.valid)
            weight = adapt_kl_weight(state.kl_weight, kl, self.target_kl)
            state = dataclasses.replace(state, kl_weight=weight)
            metrics["kl_weight"] = weight
        state = dataclasses.replace(state, actor=state.actor.with_normalizer(new_stats))
        return state, {**metrics, "explained_variance": batch.explained_variance}

    def _minibatch_step(
        self, state: State, minibatch: _Minibatch, valid: Array, key: PRNGKeyArray
    ) -> tuple[State, Metrics, Array]:
        actor, batch, old = state.actor, minibatch[0].with_valid(valid), minibatch[1]

        def actor_loss(parameters: Any) -> tuple[Array, Metrics]:
            return self._actor_loss(actor.with_parameters(parameters), batch, old, state.kl_weight)

        parameters, actor_opt, metrics = optimizer_for(self).minimize(
            actor_loss, actor.parameters, state.actor_optimizer, "policy"
        )
        stop = jnp.array(False)
        if self.max_kl is not None:
            stop = metrics["approx_kl"] > self.max_kl
            before = actor.parameters, state.actor_optimizer
            parameters, actor_opt = select(stop, before, (parameters, actor_opt))

        critic, critic_opt = state.critic, state.critic_optimizer
        critic, critic_opt, value_metrics = on_policy.critic_step(
            self, critic, critic_opt, actor.normalizer, batch, key, self.value_clip
        )
        actor = actor.with_parameters(parameters)
        state = State(actor, critic, actor_opt, critic_opt, state.kl_weight)
        return state, {**metrics, **value_metrics}, stop

    def _actor_loss(
        self, actor: Actor, batch: AdvantageBatch, old: Distribution | None, kl_weight: Array
    ) -> tuple[Array, Metrics]:
        steps = batch.steps
        new = actor.distribution(steps)
        log_ratio = on_policy.log_ratio(new.log_prob(steps.action), steps)
        ratio = jnp.exp(log_ratio)
        if old is None:
            surrogate = clipped_objective(ratio, batch.advantage, self.clip_range)
        else:
            surrogate = ratio * batch.advantage - kl_weight * old.kl(new)
        terms = {
            "policy_loss": -surrogate,
            "entropy": new.entropy(),
            "approx_kl": jnp.expm1(log_ratio) - log_ratio,
            "clip_fraction": jnp.abs(ratio - 1) > self.clip_range,
        }
        metrics = {name: mean(term, steps.valid) for name, term in terms.items()}
        return metrics["policy_loss"] - self.entropy_weight * metrics["entropy"], metrics


def clipped_objective(ratio: Array, advantage: Array, clip_range: Scalar) -> Array:
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_range, 1 + clip_range) * advantage)


def adapt_kl_weight(weight: Array, kl: Array, target: Scalar) -> Array:
    """Double the weight if `kl > 1.5 target`, and halve it if `kl < target / 1.5`."""
    factor = jnp.where(kl > 1.5 * target, 2.0, jnp.where(kl < target / 1.5, 0.5, 1.0))
    return (weight * factor).clip(1e-3, 1e3)
