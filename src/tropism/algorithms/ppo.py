"""Proximal policy optimisation."""

import dataclasses
from typing import Annotated, Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.base import Algorithm, actor_for, optimizer_for, require_bounds
from tropism.algorithms.critic import Batch, Critic
from tropism.core.distributions import Distribution
from tropism.core.minibatches import Metrics, run_epochs
from tropism.core.moments import mean
from tropism.core.schedules import Fraction, Scalar, Weight, now
from tropism.core.settings import AnyCase, Count, Positive
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory
from tropism.core.trees import select
from tropism.nn.heads import Family, ProductHead
from tropism.nn.network import Backbone
from tropism.optim.optimizer import Slots, gradient
from tropism.policy.actor import Actor

_ROLLOUT = 1024


class PPOState(eqx.Module):
    actor: Actor
    critic: Critic
    actor_optimizer: Slots
    critic_optimizer: Slots
    kl_weight: Float[Array, ""]


class PPO(Algorithm):
    """Proximal policy optimisation (Schulman et al. 2017), with generalised advantage estimation.

    With r the ratio of an action's new probability to its old one and A its advantage, it maximises

        clip:  min(r A, clip(r, 1 - clip_range, 1 + clip_range) A)
        kl:    r A - kl_weight KL(old || new)

    It takes the settings of `Algorithm` as well. Those marked * also take a schedule.

    Attributes:
        rollout_steps: Steps of each environment per update. None makes 1024 steps in all, with at
            least 32 from each environment.
        epochs: Passes over each rollout.
        minibatch_size: The most steps in one gradient step.
        chunk_length: With a memory, gradients flow back through chunks of this many steps.
        gae_lambda: * From 0, which trusts the critic, to 1, which trusts only the rewards.
        objective: `"clip"`, or `"kl"` for the adaptive penalty.
        clip_range: * How far a ratio may move under the clipped objective.
        target_kl: * The divergence per update that the penalty's weight is adapted towards.
        max_kl: * Stop an update early, once the policy has moved this far.
        value_clip: * Clip the critic's change per update, in standard deviations of the return.
        entropy_weight: * The bonus for keeping the policy random.
        distribution: For Box actions: `"gaussian"` (clipped), `"squashed"` (by tanh) or `"beta"`.
        initial_std: A Gaussian's first standard deviation, where 1 is half the action's range.
    """

    rollout_steps: Count | None = None
    epochs: Count = 10
    minibatch_size: Count = 256
    chunk_length: Count = 32
    gae_lambda: Fraction = 0.9
    objective: Annotated[Literal["clip", "kl"], AnyCase] = "clip"
    clip_range: Weight = 0.2
    target_kl: Weight = 0.01
    max_kl: Weight | None = None
    value_clip: Weight | None = None
    entropy_weight: Weight = 0.01
    distribution: Annotated[Family, AnyCase] = "gaussian"
    initial_std: Positive = 1.0

    def resolve(self, problem: Problem) -> Self:
        if self.distribution != "gaussian":
            who = f"PPO(distribution={self.distribution!r})"
            require_bounds(self, problem, who, "use distribution='gaussian'")
        return self.replace(rollout_steps=self.rollout_length(problem.envs))

    def rollout_length(self, envs: int) -> int:
        return self.rollout_steps or max(-(-_ROLLOUT // envs), 32)

    def init(self, problem: Problem, key: PRNGKeyArray) -> PPOState:
        actor_key, head_key, critic_key = jax.random.split(key, 3)
        backbone = Backbone(self.network, problem.observations, actor_key)
        head = ProductHead(
            backbone.size, problem.actions, self.distribution, self.initial_std, head_key
        )
        actor = actor_for(self, problem, backbone, head)
        critic = Critic.initial(self.network, problem, critic_key)
        optimizer = optimizer_for(self)
        slots = optimizer.init(actor.parameters), optimizer.init(critic.parameters)
        return PPOState(actor, critic, *slots, kl_weight=jnp.ones((), jnp.float32))

    def policy(self, state: PPOState) -> Actor:
        return state.actor

    def regroup(self, state: PPOState, envs: int) -> PPOState:
        return dataclasses.replace(state, critic=state.critic.regroup(envs))

    def update(
        self, state: PPOState, trajectory: Trajectory, key: PRNGKeyArray
    ) -> tuple[PPOState, Metrics]:
        # The statistics that acted are also those that learn; the new ones take over afterwards.
        acted = state.actor.normalizer
        latest = acted.update(trajectory.observation, trajectory.valid, self.normalizer_half_life)
        actor = state.actor.with_normalizer(acted.or_else(latest))
        critic, batch = state.critic.assess(
            actor.normalizer, trajectory, self.discount, self.gae_lambda, rescale=self.scale_rewards
        )
        old = actor.distribution(trajectory)
        if trajectory.log_prob is None:
            rows = trajectory.replace(log_prob=old.log_prob(trajectory.action))
            batch = dataclasses.replace(batch, rows=rows)

        state, metrics = run_epochs(
            self._step,
            dataclasses.replace(state, actor=actor, critic=critic),
            (batch.standardized(), old if self.objective == "kl" else None),
            trajectory.valid,
            key,
            epochs=self.epochs,
            minibatch_size=self.minibatch_size,
            chunk_length=self.chunk_length if actor.carry_size else 1,
        )
        if self.objective == "kl":
            kl = mean(old.kl(state.actor.distribution(trajectory)), trajectory.valid)
            weight = adapt_kl_weight(state.kl_weight, kl, self.target_kl)
            state = dataclasses.replace(state, kl_weight=weight)
            metrics["kl_weight"] = weight
        state = dataclasses.replace(state, actor=state.actor.with_normalizer(latest))
        return state, {**metrics, "explained_variance": batch.explained_variance}

    def _step(
        self,
        state: PPOState,
        minibatch: tuple[Batch, Distribution | None],
        valid: Array,
        key: PRNGKeyArray,
    ) -> tuple[PPOState, Metrics, Array]:
        batch, old = minibatch
        batch = dataclasses.replace(batch, rows=batch.rows.replace(valid=valid))
        actor, critic, optimizer = state.actor, state.critic, optimizer_for(self)

        def actor_loss(parameters: Any) -> tuple[Array, Metrics]:
            return self._actor_loss(actor.with_parameters(parameters), batch, old, state.kl_weight)

        def critic_loss(parameters: Any) -> Array:
            trial = critic.with_parameters(parameters)
            return trial.loss(actor.normalizer, batch, self.value_clip, key)

        gradients, metrics = gradient(actor_loss, actor.parameters)
        parameters, actor_slots, metrics["policy_grad_norm"] = optimizer.step(
            actor.parameters, gradients, state.actor_optimizer
        )
        stop = jnp.array(False)
        if self.max_kl is not None:
            stop = metrics["approx_kl"] > now(self.max_kl)
            before = actor.parameters, state.actor_optimizer
            parameters, actor_slots = select(stop, before, (parameters, actor_slots))
        learned = actor.with_parameters(parameters)

        metrics["value_loss"], gradients = eqx.filter_value_and_grad(critic_loss)(critic.parameters)
        parameters, critic_slots, metrics["value_grad_norm"] = optimizer.step(
            critic.parameters, gradients, state.critic_optimizer
        )
        critic = critic.with_parameters(parameters)
        return PPOState(learned, critic, actor_slots, critic_slots, state.kl_weight), metrics, stop

    def _actor_loss(
        self, actor: Actor, batch: Batch, old: Distribution | None, kl_weight: Array
    ) -> tuple[Array, Metrics]:
        rows = batch.rows
        assert rows.log_prob is not None
        new = actor.distribution(rows)
        # The cap keeps one action that has become far more likely from overflowing the loss.
        log_ratio = jnp.minimum(new.log_prob(rows.action) - rows.log_prob, 20.0)
        ratio = jnp.exp(log_ratio)
        if old is None:
            gain = clipped_objective(ratio, batch.advantage, self.clip_range)
        else:
            gain = ratio * batch.advantage - kl_weight * old.kl(new)
        terms = {
            "policy_loss": -gain,
            "entropy": new.entropy(),
            "approx_kl": jnp.expm1(log_ratio) - log_ratio,
            "clip_fraction": jnp.abs(ratio - 1) > now(self.clip_range),
        }
        metrics = {name: mean(term, rows.valid) for name, term in terms.items()}
        return metrics["policy_loss"] - now(self.entropy_weight) * metrics["entropy"], metrics


def clipped_objective(ratio: Array, advantage: Array, clip_range: Scalar) -> Array:
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_range, 1 + clip_range) * advantage)


def adapt_kl_weight(weight: Array, kl: Array, target: Scalar) -> Array:
    """Doubled above 1.5 times the target and halved below 1 / 1.5 of it, within 1e-3..1e3."""
    factor = jnp.where(kl > 1.5 * target, 2.0, jnp.where(kl < target / 1.5, 0.5, 1.0))
    return (weight * factor).clip(1e-3, 1e3)
