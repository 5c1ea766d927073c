"""Trust region policy optimisation."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tropism.algorithms.a2c import A2C
from tropism.algorithms.common import on_policy
from tropism.algorithms.common.base import Algorithm, optimizer_for
from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.on_policy import estimate_advantages
from tropism.core.moments import mean
from tropism.core.pytrees import Flat
from tropism.core.schedules import Fraction, Weight
from tropism.core.settings import Count
from tropism.core.types import Metrics
from tropism.data.minibatches import chunks
from tropism.data.trajectory import Trajectory
from tropism.nn.distributions import Distribution
from tropism.optim.conjugate_gradient import conjugate_gradient
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem

_BACKTRACKS, _SHRINK = 10, 0.8


class State(eqx.Module):
    actor: Actor
    critic: Critic
    critic_optimizer: OptState


class TRPO(on_policy.OnPolicy):
    """Trust region policy optimisation (Schulman et al. 2015).

    It maximises the mean of r A subject to KL(old || new) <= max_kl. The direction is the natural
    gradient F^-1 g, found by conjugate gradient on products with the Fisher matrix F. The step is
    the longest that a quadratic model of the divergence allows, shortened until the real divergence
    is within the bound and the objective has improved.

    The optimiser's settings, `epochs` and `minibatch_size` apply to the critic alone.

    Attributes:
        gae_lambda: * GAE's lambda, from 0 (one-step TD errors) to 1 (Monte-Carlo returns).
        max_kl: * The bound on the mean divergence of one update.
        damping: * Added to the diagonal of F.
        solver_steps: The maximum number of iterations of conjugate gradient.
    """

    default_search_space: ClassVar = {"gae_lambda": (0.5, 0.99), "max_kl": (3e-3, 0.05)}

    gae_lambda: Fraction = 0.9
    max_kl: Weight = 0.01
    damping: Weight = 0.1
    solver_steps: Count = 10

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        actor, critic = on_policy.initial_networks(self, problem, key)
        return State(actor, critic, optimizer_for(self).init(critic.parameters))

    def update(self, state: State, rollout: Trajectory, key: PRNGKeyArray) -> tuple[State, Metrics]:
        actor, new_stats, critic, batch = estimate_advantages(self, state, rollout, self.gae_lambda)
        critic, critic_opt, value_metrics = on_policy.fit_critic(
            self, critic, state.critic_optimizer, actor.normalizer, batch, key
        )
        length = min(self.chunk_length, len(rollout.valid))
        actor, metrics = self._npg_step(actor, *chunks((rollout, batch.advantage), length))
        state = State(actor.with_normalizer(new_stats), critic, critic_opt)
        return state, {**metrics, **value_metrics}

    def for_gradients(self, steps: int, envs: int) -> Algorithm:
        """Return A2C's settings, whose objective has the same gradient at the current policy."""
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(A2C)}
        return A2C(**shared).for_gradients(steps, envs)

    def _npg_step(self, actor: Actor, steps: Trajectory, advantage: Array) -> tuple[Actor, Metrics]:
        """Take a natural policy gradient step, shortened by a backtracking line search."""
        weights = eqx.filter(actor.parameters, eqx.is_inexact_array)
        layout = Flat.of(weights)

        def unflatten(vector: Array) -> Any:
            return dataclasses.replace(layout, vector=vector).tree()

        def apply_step(step: Array) -> Actor:
            return actor.with_parameters(eqx.apply_updates(actor.parameters, unflatten(step)))

        def policy(weights: Any) -> tuple[Distribution, Distribution]:
            changed = actor.with_parameters(eqx.combine(weights, actor.parameters))
            return eqx.partition(changed.distribution(steps), eqx.is_inexact_array)

        def surrogate_and_kl(new: Distribution) -> tuple[Array, Array]:
            ratio = jnp.exp(on_policy.log_ratio(new.log_prob(steps.action), steps))
            surrogate = ratio * advantage + self.entropy_weight * new.entropy()
            return mean(surrogate, steps.valid), mean(old.kl(new), steps.valid)

        def at_outputs(outputs: Distribution) -> tuple[Array, Array]:
            return surrogate_and_kl(eqx.combine(outputs, masks))

        # F = J'HJ, with J the network's Jacobian and H the divergence's Hessian in its outputs.
        outputs, forward, masks = jax.linearize(policy, weights, has_aux=True)
        old, backward = eqx.combine(outputs, masks), jax.linear_transpose(forward, weights)
        before, output_gradient = jax.value_and_grad(lambda x: at_outputs(x)[0])(outputs)
        _, hessian = jax.linearize(jax.grad(lambda x: at_outputs(x)[1]), outputs)
        gradient = Flat.of(backward(output_gradient)).vector

        def fisher_product(vector: Array) -> Array:
            return Flat.of(backward(hessian(forward(unflatten(vector))))).vector

        direction = conjugate_gradient(
            fisher_product, gradient, damping=self.damping, iterations=self.solver_steps
        )
        # The solver makes direction.gradient equal to direction.(F + damping).direction.
        full_step = direction * jnp.sqrt(2 * self.max_kl / (direction @ gradient + 1e-12))

        def backtrack(search: Any) -> Any:
            candidate = apply_step(full_step * _SHRINK ** search[0])
            after, kl = surrogate_and_kl(candidate.distribution(steps))
            return search[0] + 1, (after > before) & (kl <= self.max_kl), kl

        tries, accepted, kl = jax.lax.while_loop(
            lambda search: (search[0] < _BACKTRACKS) & ~search[1],
            backtrack,
            (jnp.array(0), jnp.array(False), jnp.zeros((), jnp.float32)),
        )
        fraction = jnp.where(accepted, _SHRINK ** (tries - 1), 0.0)
        metrics = {
            "entropy": mean(old.entropy(), steps.valid),
            "policy_loss": -before,
            "policy_grad_norm": jnp.linalg.norm(gradient),
            "kl": jnp.where(accepted, kl, 0.0),
            "step_fraction": fraction,
        }
        return apply_step(fraction * full_step), metrics
