"""Imagined rollouts in a learned model, and the model's loss and errors on real steps."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.replay_batch import ReplayBatch, Selector
from tropism.core import randomness
from tropism.core.moments import mean
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Inputs, reset_carry
from tropism.nn.distributions import standard_normal
from tropism.nn.dynamics import Dynamics, OutcomeScaler, beta_nll
from tropism.policy.actor import Actor


class ImaginedRollout(NamedTuple):
    """`H` imagined steps from each of `N` replayed states."""

    inputs: Inputs
    """The `H + 1` normalised observations."""
    reward: Float[Array, "H N"]
    termination: Float[Array, "H N"]
    """The probability of termination."""
    saturation: Float[Array, "H N"]
    """The mean square of the inputs to the policy's tanh."""
    weight: Float[Array, " N"]
    """The weight of each rollout in the losses."""


class ModelBatch(eqx.Module):
    """A learned model, and the replayed steps of one gradient step."""

    model: Dynamics
    scaler: OutcomeScaler
    batch: ReplayBatch

    def model_loss(self) -> tuple[Array, Float[Array, "L N"]]:
        """Return the model's loss on the batch, and the root mean squared error of each step."""
        steps, scaler = self.batch.sample.trajectory, self.scaler
        inputs, targets = _flatten((scaler.normalizer(steps.observation), scaler.outcome(steps)))
        parts = self.model(self._carries(), inputs, _flatten(steps.action), split_batch=False)[
            1
        ].parts
        loss = jnp.stack(list(map(beta_nll, parts, targets))).sum(0).mean(0)
        error = jnp.sqrt(_squared_error(parts[:-1], targets))
        return self.batch.mean(loss.reshape(steps.valid.shape)), error.reshape(steps.valid.shape)

    def imagine(
        self, actor: Actor, horizon: int, noise_std: Scalar, key: PRNGKeyArray
    ) -> ImaginedRollout:
        """Roll the actor out differentiably from each step, in one member of the ensemble."""
        scaler, batch, steps = self.scaler, self.batch, self.batch.sample.trajectory
        actor_carry = _flatten(batch.backbone_carries("actor", actor.backbone, scaler.normalizer))
        observed = dict(scaler.normalizer(steps.observation))  # The model predicts field by field.
        observed, weight = _flatten((observed, steps.valid * batch.weight))
        start, weight = self._pad_to_members(((actor_carry, self._carries(), observed), weight))

        def step(state: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
            (actor_carry, carry, inputs), (action_key, outcome_key) = state, randomness.split(key)
            actor_carry, features = actor.backbone(actor_carry, inputs)
            pre_tanh = actor.head.output(features)
            noise = randomness.uniform(action_key, (len(pre_tanh), 2 * pre_tanh.shape[1]))
            action = jnp.tanh(pre_tanh) + noise_std * standard_normal(noise)
            action += jax.lax.stop_gradient(action.clip(-1, 1) - action)
            carry, outcome = self.model(carry, inputs, action, split_batch=True)
            noise = randomness.uniform(outcome_key, (len(pre_tanh), outcome.noise_size))
            inputs, reward, termination = scaler.sample_step(inputs, outcome, noise)
            saturation = (pre_tanh**2).mean(-1)
            return (actor_carry, carry, inputs), (inputs, reward, termination, saturation)

        keys = jax.vmap(randomness.fold, (None, 0))(key, jnp.arange(horizon))
        next_inputs, reward, termination, saturation = jax.lax.scan(step, start, keys)[1]
        inputs = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), start[2], next_inputs)
        return ImaginedRollout(inputs, reward, termination, saturation, weight)

    def values(
        self, critic: Critic, rollout: ImaginedRollout, key: PRNGKeyArray | None = None
    ) -> Float[Array, "H+1 N"]:
        stored = self.batch.backbone_carries("critic", critic.backbone, self.scaler.normalizer)
        carry = self._pad_to_members(_flatten(stored))
        valid = jnp.ones((len(rollout.reward) + 1, len(carry)), bool)
        return critic.value(critic.backbone.unroll(carry, rollout.inputs, ~valid, valid, key)[1])

    def _carries(self) -> Array:
        """Return the model's carry before each step."""

        def unroll(carry: Array, select: Selector) -> Array:
            slots, exists = select((self.batch.sample.slots, self.batch.sample.exists))
            inputs = self.scaler.normalizer(slots.observation)
            return self.model.carries(carry, inputs, slots.action, slots.first, exists)

        return _flatten(self.batch.carries("model", unroll))

    def _pad_to_members(self, tree: Any) -> Any:
        """Pad a batch with its first entries, so that it divides evenly among the models."""
        members = self.model.members

        def pad(x: Array) -> Array:
            return x[jnp.arange(len(x) + -len(x) % members) % len(x)] if len(x) % members else x

        return jax.tree.map(pad, tree)


def prediction_errors(
    model: Dynamics, scaler: OutcomeScaler, carry: Array, steps: Trajectory
) -> Metrics:
    """Return the errors of the ensemble's mean prediction, on steps that continue from `carry`."""
    inputs = scaler.normalizer(steps.observation)
    after = model.carries(carry, inputs, steps.action, steps.first, steps.valid)
    before = reset_carry(jnp.concatenate([carry[None], after[:-1]]), steps.first)
    *fields, reward, _ = model(*_flatten((before, inputs, steps.action)), split_batch=False)[
        1
    ].parts
    targets, valid = _flatten((scaler.outcome(steps), steps.valid))
    model_error = jnp.sqrt(mean(_squared_error(fields, targets), valid))
    reward_error = jnp.sqrt(mean(_squared_error([reward], targets[-2:]), valid))
    return {"model_error": model_error, "reward_error": scaler.rewards.std * reward_error}


def _flatten(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _squared_error(parts: Any, targets: list[Array]) -> Array:
    """Return each step's mean squared error of the ensemble's mean. A wrong class counts as 1."""
    errors = [
        (part.mode() != x).mean(0) if part.discrete else (part.mean.mean(0) - x) ** 2
        for part, x in zip(parts, targets, strict=False)
    ]
    return jnp.concatenate(errors, -1).mean(-1)
