"""A learned model at work on replayed steps: its loss, its errors, and rollouts inside it."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.replay_batch import Pick, ReplayBatch
from tropism.core import randomness
from tropism.core.moments import mean
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.distributions import standard_normal
from tropism.nn.dynamics import Dynamics, OutcomeScaler, beta_nll
from tropism.nn.network import Inputs, reset_carry
from tropism.policy.actor import Actor


class ImaginedRollout(NamedTuple):
    """`H` imagined steps from each of `N` replayed ones."""

    inputs: Inputs
    """Of the `H + 1` observations."""
    reward: Float[Array, "H N"]
    ends: Float[Array, "H N"]
    """The chance of termination."""
    saturation: Float[Array, "H N"]
    """The mean square of what went into the policy's tanh."""
    weight: Float[Array, " N"]
    """How much each rollout counts."""


class ModelBatch(eqx.Module):
    """A model, and the steps that one gradient step starts from."""

    model: Dynamics
    units: OutcomeScaler
    batch: ReplayBatch

    def model_loss(self) -> tuple[Array, Float[Array, "L N"]]:
        """The model's loss on the steps, and each one's root mean squared error."""
        rows, units = self.batch.sample.rows, self.units
        inputs, happened = _flat((units.normalizer(rows.observation), units.outcome(rows)))
        parts = self.model(self._carries(), inputs, _flat(rows.action), dealt=False)[1].parts
        loss = jnp.stack(list(map(beta_nll, parts, happened))).sum(0).mean(0)
        error = jnp.sqrt(_missed(parts[:-1], happened))
        return self.batch.mean(loss.reshape(rows.valid.shape)), error.reshape(rows.valid.shape)

    def imagine(
        self, actor: Actor, horizon: int, noise_std: Scalar, key: PRNGKeyArray
    ) -> ImaginedRollout:
        """Each rollout stays with one member. All of it can be differentiated by the actor."""
        model, units, batch = self.model, self.units, self.batch
        rows = batch.sample.rows
        remembered = _flat(batch.backbone_carries("actor", actor.backbone, units.normalizer))
        seen, weight = _flat((units.normalizer(rows.observation), rows.valid * batch.weight))
        start, weight = self._dealt(((remembered, self._carries(), seen), weight))

        def advance(state: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
            (memory, carry, inputs), (action_key, outcome_key) = state, randomness.split(key)
            memory, features = actor.backbone(memory, inputs)
            pre_tanh = actor.head.output(features)
            drawn = randomness.uniform(action_key, (len(pre_tanh), 2 * pre_tanh.shape[1]))
            action = jnp.tanh(pre_tanh) + noise_std * standard_normal(drawn)
            action += jax.lax.stop_gradient(action.clip(-1, 1) - action)
            carry, outcome = model(carry, inputs, action, dealt=True)
            drawn = randomness.uniform(outcome_key, (len(pre_tanh), outcome.noise_size))
            inputs, reward, ends = units.follow(inputs, outcome, drawn)
            return (memory, carry, inputs), (inputs, reward, ends, (pre_tanh**2).mean(-1))

        keys = jax.vmap(randomness.fold, (None, 0))(key, jnp.arange(horizon))
        later, reward, ends, saturation = jax.lax.scan(advance, start, keys)[1]
        inputs = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), start[2], later)
        return ImaginedRollout(inputs, reward, ends, saturation, weight)

    def values(
        self, critic: Critic, rollout: ImaginedRollout, key: PRNGKeyArray | None = None
    ) -> Float[Array, "H+1 N"]:
        stored = self.batch.backbone_carries("critic", critic.backbone, self.units.normalizer)
        carry = self._dealt(_flat(stored))
        valid = jnp.ones((len(rollout.reward) + 1, len(carry)), bool)
        return critic.value(critic.backbone.unroll(carry, rollout.inputs, ~valid, valid, key)[1])

    def _carries(self) -> Array:
        """Return the model's carry before each step."""

        def unroll(carry: Array, pick: Pick) -> Array:
            slots, exists = pick((self.batch.sample.slots, self.batch.sample.exists))
            inputs = self.units.normalizer(slots.observation)
            return self.model.carries(carry, inputs, slots.action, slots.first, exists)

        return _flat(self.batch.carries("model", unroll))

    def _dealt(self, tree: Any) -> Any:
        """With the first rows repeated, until every member can take as many."""
        members = self.model.members

        def evened(x: Array) -> Array:
            return x[jnp.arange(len(x) + -len(x) % members) % len(x)] if len(x) % members else x

        return jax.tree.map(evened, tree)


def prediction_errors(
    model: Dynamics, units: OutcomeScaler, carry: Array, rows: Trajectory
) -> Metrics:
    """Of the members' mean prediction, on rows that go on from the model's `carry`."""
    inputs = units.normalizer(rows.observation)
    after = model.carries(carry, inputs, rows.action, rows.first, rows.valid)
    before = reset_carry(jnp.concatenate([carry[None], after[:-1]]), rows.first)
    *fields, reward, _ = model(*_flat((before, inputs, rows.action)), dealt=False)[1].parts
    happened, valid = _flat((units.outcome(rows), rows.valid))
    return {
        "model_error": jnp.sqrt(mean(_missed(fields, happened), valid)),
        "reward_error": units.rewards.std * jnp.sqrt(mean(_missed([reward], happened[-2:]), valid)),
    }


def _flat(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _missed(parts: Any, happened: list[Array]) -> Array:
    """For each row, the mean squared error of the members' mean. A wrong choice counts as 1."""
    found = [
        (part.mode() != x).mean(0) if part.discrete else (part.mean.mean(0) - x) ** 2
        for part, x in zip(parts, happened, strict=False)
    ]
    return jnp.concatenate(found, -1).mean(-1)
