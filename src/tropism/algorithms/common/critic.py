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
from tropism.nn.backbone import Backbone
from tropism.nn.layers import Dense
from tropism.nn.network import Network
from tropism.nn.normalization import Normalizer
from tropism.spaces.problem import Problem

_SCALE_DECAY = 0.9
"""The factor by which the weight of past returns in the scale decays per 1024 steps."""


class AdvantageBatch(eqx.Module):
    """A trajectory with its values, targets and advantages, in the critic's standardised units."""

    steps: Trajectory
    critic_carry: Float[Array, "T B carry"]
    value: Float[Array, "T B"]
    target: Float[Array, "T B"]
    advantage: Float[Array, "T B"]

    @property
    def explained_variance(self) -> Float[Array, ""]:
        valid = self.steps.valid
        return 1 - variance(self.target - self.value, valid) / (variance(self.target, valid) + 1e-8)

    def with_valid(self, valid: Array) -> Self:
        return dataclasses.replace(self, steps=self.steps.replace(valid=valid))


class Critic(eqx.Module):
    """A state-value function, computed as `scale.mean + scale.std * network(observation)`.

    The scale tracks the returns, and the last layer is corrected at each change to preserve the
    predictions (Pop-Art, van Hasselt et al. 2016), so learning is independent of the reward scale.
    The critic has its own recurrent state, which `assess` advances and the drivers do not.
    """

    backbone: Backbone
    output: Dense
    scale: RunningMeanStd
    carry: Float[Array, "envs carry"]
    rewards: RewardTransform | None
    """The transform that `assess` applies. None if the rewards are transformed in a replay."""

    @classmethod
    def initial(cls, network: Network, problem: Problem, key: PRNGKeyArray) -> Self:
        backbone = Backbone(network.for_critic, problem.observations, key, critic=True)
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
        """Return the expected return of the transformed rewards, not standardised."""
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
        """Return the critic with a new carry and scale, and GAE advantages and value targets."""
        inputs, next_inputs = normalizer(rows.observation), normalizer(rows.next_observation)
        after, features = self.backbone.unroll(self.carry, inputs, rows.first, rows.valid)
        # Use the carry before its reset, so that a truncated step bootstraps in its own episode.
        _, next_features = batch_apply(self.backbone.__call__, rows.valid.shape, after, next_inputs)
        before = jnp.concatenate([self.carry[None], after[:-1]])
        critic, reward = self, rows.reward
        if rescale:
            assert self.rewards is not None
            rewards = self.rewards.update(rows, inputs, before)
            reward = rewards(rows.reward, rows.action)
            critic = self.shift_values(rewards.value_change(self.rewards, discount))
            critic = dataclasses.replace(critic, rewards=rewards)
            critic = critic._with_initial_mean(rows.replace(reward=reward), discount)
        value, next_value = critic.value(features), critic.value(next_features)
        ends = rows.terminated, rows.truncated, rows.valid
        advantage = generalized_advantages(reward, value, next_value, *ends, discount, trace_decay)
        target = value + advantage

        critic = critic.update_scale(target, rows.valid) if rescale else critic
        scale = critic.scale
        batch = AdvantageBatch(
            rows, before, scale.standardize(value), scale.standardize(target), advantage / scale.std
        )
        return dataclasses.replace(critic, carry=after[-1]), batch

    def _with_initial_mean(self, steps: Trajectory, discount: Scalar) -> Self:
        """Start an untrained critic from the constant that makes the mean TD error zero.

        From 0 it would take many updates to reach a large return, and until then advantages would
        mostly measure how many steps are left in the rollout.
        """
        decay = 1 - discount * mean(1.0 - steps.terminated, steps.valid)
        constant = mean(steps.reward, steps.valid) / jnp.maximum(decay, 1e-3)
        start = jnp.where(self.scale.count > 0, self.scale.mean, constant)
        return eqx.tree_at(lambda critic: critic.scale.mean, self, start)

    def shift_values(self, amount: Scalar) -> Self:
        return eqx.tree_at(lambda critic: critic.scale.mean, self, self.scale.mean + amount)

    def update_scale(self, target: Array, valid: Array) -> Self:
        decay = _SCALE_DECAY ** (valid.sum() / 1024)
        return self.with_scale(self.scale.update(target, valid, decay))

    def with_scale(self, new: RunningMeanStd) -> Self:
        """Replace the scale, and correct the last layer to preserve the predictions."""
        old = self.scale
        weight = self.output.weight * old.std / new.std
        bias = (self.output.bias * old.std + old.mean - new.mean) / new.std
        output = eqx.tree_at(lambda x: (x.weight, x.bias), self.output, (weight, bias))
        # An untrained critic has nothing to preserve, and learns faster from the mean.
        output = select(old.count > 0, output, self.output)
        return dataclasses.replace(self, output=output, scale=new)

    def loss(
        self, normalizer: Normalizer, batch: AdvantageBatch, clip: Scalar | None, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """Return half the mean squared error, with PPO's value clipping if `clip` is given."""
        steps, carry = batch.steps, batch.critic_carry
        inputs = normalizer(steps.observation)
        _, features = self.backbone.unroll(carry[0], inputs, steps.first, steps.valid, key)
        value = self.output(features)[..., 0]
        error = (value - batch.target) ** 2
        if clip is not None:
            clipped = jax.lax.clamp(batch.value - clip, value, batch.value + clip)
            error = jnp.maximum(error, (clipped - batch.target) ** 2)
        return mean(error, steps.valid) / 2
