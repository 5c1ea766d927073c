"""A state-value function, and the advantages that on-policy algorithms learn from."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.rewards import RewardTransform
from tropism.core.moments import RunningMeanStd, mean, variance
from tropism.core.pytrees import batch_apply, select
from tropism.core.types import Scalar
from tropism.data.returns import generalized_advantages
from tropism.data.trajectory import Trajectory
from tropism.nn.layers import Dense
from tropism.nn.network import Backbone, Network
from tropism.nn.normalization import Normalizer
from tropism.spaces.space import Problem

_SCALE_MEMORY = 0.9
"""The weight that the scale of the returns keeps over 1024 steps."""


class AdvantageBatch(eqx.Module):
    """A trajectory with the critic's view of it. Values are in the critic's standardised units."""

    rows: Trajectory
    critic_carry: Float[Array, "T B carry"]
    value: Float[Array, "T B"]
    target: Float[Array, "T B"]
    advantage: Float[Array, "T B"]

    @property
    def explained_variance(self) -> Float[Array, ""]:
        valid = self.rows.valid
        return 1 - variance(self.target - self.value, valid) / (variance(self.target, valid) + 1e-8)

    def only(self, valid: Array) -> Self:
        return dataclasses.replace(self, rows=self.rows.replace(valid=valid))


class Critic(eqx.Module):
    """Predicts the return as `scale.mean + scale.std * network(observation)`.

    The scale follows the returns, and the last layer is corrected each time so that predictions
    stay as they were (Pop-Art, van Hasselt et al. 2016). This is what makes learning independent of
    the unit of reward. The critic's memory is its own, and is advanced here, not by the drivers.
    """

    backbone: Backbone
    output: Dense
    scale: RunningMeanStd
    carry: Float[Array, "envs carry"]
    rewards: RewardTransform | None
    """For `assess`. An algorithm with a replay transforms its rewards as it draws them."""

    @classmethod
    def initial(cls, network: Network, problem: Problem, key: PRNGKeyArray) -> Self:
        backbone = Backbone(network.for_critic, problem.observations, key)
        carry = jnp.zeros((problem.envs, backbone.carry_size), jnp.float32)
        output = Dense(backbone.size, 1, gain=0.0, key=key)
        rewards = RewardTransform.initial(problem, backbone.carry_size)
        return cls(backbone, output, RunningMeanStd.initial(), carry, rewards)

    @property
    def parameters(self) -> dict[str, Any]:
        return {"backbone": self.backbone, "output": self.output}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **parameters)

    def regroup(self, envs: int) -> Self:
        carry = jnp.zeros((envs, self.carry.shape[1]), jnp.float32)
        rewards = None if self.rewards is None else self.rewards.regroup(envs)
        return dataclasses.replace(self, carry=carry, rewards=rewards)

    def value(self, features: Float[Array, "*B size"]) -> Float[Array, "*B"]:
        """The expected return of the transformed rewards, in the unit of reward."""
        return self.scale.mean + self.scale.std * self.output(features)[..., 0]

    def assess(
        self,
        normalizer: Normalizer,
        rows: Trajectory,
        discount: Scalar,
        trace_decay: Scalar,
        *,
        rescale: bool,
    ) -> tuple[Self, AdvantageBatch]:
        """Estimate advantages and targets. The critic comes back with a new carry and scale."""
        inputs, next_inputs = normalizer(rows.observation), normalizer(rows.next_observation)
        after, features = self.backbone.unroll(self.carry, inputs, rows.first, rows.valid)
        # From the carry that is not yet reset, so that a truncated step sees its own episode.
        _, next_features = batch_apply(self.backbone.__call__, rows.valid.shape, after, next_inputs)
        before = jnp.concatenate([self.carry[None], after[:-1]])
        critic, reward = self, rows.reward
        if rescale:
            assert self.rewards is not None
            rewards = self.rewards.update(rows, inputs, before)
            reward = rewards(rows.reward, rows.action)
            critic = self.shifted(rewards.value_change(self.rewards, discount))
            critic = dataclasses.replace(critic, rewards=rewards)
            critic = critic._started(rows.replace(reward=reward), discount)
        value, next_value = critic.value(features), critic.value(next_features)
        ends = rows.terminated, rows.truncated, rows.valid
        advantage = generalized_advantages(reward, value, next_value, *ends, discount, trace_decay)
        target = value + advantage

        critic = critic.rescaled(target, rows.valid) if rescale else critic
        scale = critic.scale
        batch = AdvantageBatch(
            rows, before, scale.standardize(value), scale.standardize(target), advantage / scale.std
        )
        return dataclasses.replace(critic, carry=after[-1]), batch

    def _started(self, rows: Trajectory, discount: Scalar) -> Self:
        """An untrained critic starts from the constant that makes the mean TD error zero.

        From 0 it would take many updates to reach a large return, and until then advantages would
        mostly measure how many steps are left in the rollout.
        """
        fading = 1 - discount * mean(1.0 - rows.terminated, rows.valid)
        constant = mean(rows.reward, rows.valid) / jnp.maximum(fading, 1e-3)
        start = jnp.where(self.scale.count > 0, self.scale.mean, constant)
        return eqx.tree_at(lambda critic: critic.scale.mean, self, start)

    def shifted(self, amount: Scalar) -> Self:
        """With every prediction higher by the amount."""
        return eqx.tree_at(lambda critic: critic.scale.mean, self, self.scale.mean + amount)

    def rescaled(self, target: Array, valid: Array) -> Self:
        return self.in_scale(
            self.scale.update(target, valid, _SCALE_MEMORY ** (valid.sum() / 1024))
        )

    def in_scale(self, new: RunningMeanStd) -> Self:
        """With the same predictions."""
        old = self.scale
        weight = self.output.weight * old.std / new.std
        bias = (self.output.bias * old.std + old.mean - new.mean) / new.std
        kept = eqx.tree_at(lambda layer: (layer.weight, layer.bias), self.output, (weight, bias))
        # An untrained critic has nothing to preserve, and does better to start from the mean.
        return dataclasses.replace(self, output=select(old.count > 0, kept, self.output), scale=new)

    def loss(
        self, normalizer: Normalizer, batch: AdvantageBatch, clip: Scalar | None, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """Half the squared error. Moving further than `clip` from the old value gains nothing."""
        rows = batch.rows
        inputs = normalizer(rows.observation)
        _, features = self.backbone.unroll(
            batch.critic_carry[0], inputs, rows.first, rows.valid, key
        )
        value = self.output(features)[..., 0]
        error = (value - batch.target) ** 2
        if clip is not None:
            clipped = jax.lax.clamp(batch.value - clip, value, batch.value + clip)
            error = jnp.maximum(error, (clipped - batch.target) ** 2)
        return mean(error, rows.valid) / 2
