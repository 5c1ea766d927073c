"""A learned model at work on replayed steps: its loss, its errors, and rollouts inside it."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.off_policy import Lesson
from tropism.core import randomness
from tropism.core.moments import mean
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.distributions import Gaussian, standard_normal
from tropism.nn.dynamics import Dynamics, Units, surprise
from tropism.nn.network import Inputs, reset
from tropism.policy.actor import Actor


class Dream(NamedTuple):
    """`H` imagined steps from each of `N` replayed ones."""

    inputs: Inputs
    """Of the `H + 1` observations."""
    reward: Float[Array, "H N"]
    ends: Float[Array, "H N"]
    """The chance of termination."""
    strain: Float[Array, "H N"]
    """The mean square of what went into the policy's tanh."""
    weight: Float[Array, " N"]
    """How much each rollout counts."""


class World(eqx.Module):
    """A model, and the steps that one gradient step starts from."""

    model: Dynamics
    units: Units
    lesson: Lesson

    def misfit(self) -> tuple[Array, Float[Array, "L N"]]:
        """The model's loss on the steps, and each one's root mean squared error."""
        rows, units = self.lesson.sample.rows, self.units
        inputs, happened = _flat((units.normalizer(rows.observation), units.outcome(rows)))
        parts = self.model(self._carries(), inputs, _flat(rows.action), dealt=False)[1].parts
        loss = jnp.stack(list(map(surprise, parts, happened))).sum(0).mean(0)
        error = jnp.sqrt(_missed(parts[:-1], happened))
        return self.lesson.mean(loss.reshape(rows.valid.shape)), error.reshape(rows.valid.shape)

    def dream(self, actor: Actor, horizon: int, noise_std: Scalar, key: PRNGKeyArray) -> Dream:
        """Each rollout stays with one member. All of it can be differentiated by the actor."""
        model, units, lesson = self.model, self.units, self.lesson
        rows = lesson.sample.rows
        remembered = _flat(lesson.carries(actor.backbone, units.normalizer))
        seen, weight = _flat((units.normalizer(rows.observation), rows.valid * lesson.weight))
        start, weight = self._dealt(((remembered, self._carries(), seen), weight))

        def advance(state: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
            (memory, carry, inputs), (action_key, outcome_key) = state, randomness.split(key)
            memory, features = actor.backbone(memory, inputs)
            wish = actor.head.output(features)  # type: ignore[attr-defined]
            drawn = randomness.uniform(action_key, (len(wish), 2 * wish.shape[1]))
            action = jnp.tanh(wish) + noise_std * standard_normal(drawn)
            action += jax.lax.stop_gradient(action.clip(-1, 1) - action)
            carry, outcome = model(carry, inputs, action, dealt=True)
            drawn = randomness.uniform(outcome_key, (len(wish), outcome.noise_size))
            inputs, reward, ends = units.follow(inputs, outcome, drawn)
            return (memory, carry, inputs), (inputs, reward, ends, (wish**2).mean(-1))

        keys = jax.vmap(randomness.fold, (None, 0))(key, jnp.arange(horizon))
        later, reward, ends, strain = jax.lax.scan(advance, start, keys)[1]
        inputs = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), start[2], later)
        return Dream(inputs, reward, ends, strain, weight)

    def values(
        self, critic: Critic, dream: Dream, key: PRNGKeyArray | None = None
    ) -> Float[Array, "H+1 N"]:
        stored = self.lesson.carries(critic.backbone, self.units.normalizer, critic=True)
        carry = self._dealt(_flat(stored))
        valid = jnp.ones((len(dream.reward) + 1, len(carry)), bool)
        return critic.value(critic.backbone.unroll(carry, dream.inputs, ~valid, valid, key)[1])

    def _carries(self) -> Array:
        """The model's, before each step. They are as large as the critic's, which come last."""
        model, size = self.model, self.model.carry_size

        def unroll(carry: Array, slots: Any, exists: Array) -> Array:
            inputs = self.units.normalizer(slots.observation)
            return model.carries(carry, inputs, slots.action, slots.first, exists)

        stored = self.lesson.sample.slots.carry[0]
        return _flat(self.lesson.recall(stored[:, stored.shape[1] - 2 * size :][:, :size], unroll))

    def _dealt(self, tree: Any) -> Any:
        """With the first rows repeated, until every member can take as many."""
        members = self.model.members

        def evened(x: Array) -> Array:
            return x[jnp.arange(len(x) + -len(x) % members) % len(x)] if len(x) % members else x

        return jax.tree.map(evened, tree)


def errors(model: Dynamics, units: Units, carry: Array, rows: Trajectory) -> Metrics:
    """Of the members' mean prediction, on rows that go on from the model's `carry`."""
    inputs = units.normalizer(rows.observation)
    after = model.carries(carry, inputs, rows.action, rows.first, rows.valid)
    before = reset(jnp.concatenate([carry[None], after[:-1]]), rows.first)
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
        (part.mean.mean(0) - x) ** 2 if isinstance(part, Gaussian) else (part.mode() != x).mean(0)
        for part, x in zip(parts, happened, strict=False)
    ]
    return jnp.concatenate(found, -1).mean(-1)
