"""Value gradients through a learned model."""

import dataclasses
import functools
from typing import Annotated, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common import base, off_policy
from tropism.algorithms.common.base import Values, optimizer_for
from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.imagination import ImaginedRollout, ModelBatch, prediction_errors
from tropism.algorithms.common.off_policy import State
from tropism.algorithms.common.periodic_updates import delayed_step, polyak_update
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.common.rewards import Rescaling
from tropism.core import randomness
from tropism.core.moments import RunningMeanStd
from tropism.core.pytrees import find_nodes
from tropism.core.schedules import Fraction, Weight
from tropism.core.settings import Count, NonNegativeInt
from tropism.core.types import Metrics, Scalar
from tropism.data.returns import generalized_advantages
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Backbone, Inputs
from tropism.nn.dynamics import Dynamics, OutcomeScaler
from tropism.nn.heads import TanhHead, UniformHead
from tropism.nn.layers import Dense
from tropism.nn.network import Network
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError

_SATURATION = 1e-3
"""The weight of the penalty on the squared input to the policy's tanh, against saturation."""


class Networks(eqx.Module):
    actor: Actor
    critic: Critic
    target: Critic
    model: Dynamics
    changes: dict[str, RunningMeanStd]
    extremes: Float[Array, "2"]
    """The lowest and the highest transformed reward so far, or 0."""
    actor_optimizer: OptState
    critic_optimizer: OptState
    model_optimizer: OptState


class ValueGradient(off_policy.OffPolicy):
    """Learns a model of the environment, and improves the policy through it (Heess et al. 2015).

    From replayed states, the policy acts for `horizon` steps in one member of an ensemble of
    models. With c the discount times the probability of continuing, an imagined step's return is

        R = r + c ((1 - trace_decay) V(s') + trace_decay R')

    which ends in V. The policy follows the gradient of these returns back through the models, and V
    is fitted to them (as in Hafner et al. 2020).

    Attributes:
        horizon: The length of an imagined rollout.
        trace_decay: * The return's lambda, from 0 (rely on the critic) to 1 (rely on the model).
        models: The number of models in the ensemble.
        model_hidden: The sizes of each member's layers.
        model_lead: Extra gradient steps for the model alone, in the first update.
        prior_weight: * The penalty on the squared weights of the model and of the policy, divided
            by the steps so far. It keeps both simple while there is little data.
        policy_delay: Gradient steps of the model for each one of the policy and the critic.
        noise_std: * The noise on actions, real and imagined, where 1 is half their range.
    """

    default_search_space: ClassVar = {
        "n_step": None,
        "target_rate": None,
        "horizon": (3, 20),
        "noise_std": (0.1, 0.5),
    }
    default_envs: ClassVar = 1
    default_replay_ratio: ClassVar[float] = 8.0
    reads_next_mask: ClassVar = False
    # A controller's action follows from the state, so a model could not tell their effects apart.
    keeps_imitated_steps: ClassVar = False

    learning_rate: Weight = 2e-3
    network: Network = Network(activation="silu")
    warmup_steps: NonNegativeInt = 100
    update_every: Count = 10
    target_rate: Fraction = 0.2
    horizon: off_policy.Steps = 10
    trace_decay: Fraction = 0.95
    models: Annotated[int, pydantic.Field(ge=1, le=64)] = 4
    model_hidden: tuple[Count, ...] = (64, 64)
    model_lead: NonNegativeInt = 400
    prior_weight: Weight = 1.0
    policy_delay: Count = 2
    noise_std: Weight = 0.3

    def resolve(self, problem: Problem) -> Self:
        base.require_continuous(self, problem, "ValueGradient")
        for name in problem.observations.sets:
            raise TropismError(
                f"ValueGradient predicts the whole observation, but not which items enter or "
                f"leave the set {name}. Use SAC, TD3 or PPO."
            )
        for leaf in problem.observations.leaves:
            if leaf.image_axis is not None or leaf.holds_codes:
                raise TropismError(
                    f"ValueGradient predicts the whole observation, but {leaf.name} is an image "
                    f"or a grid of shape {leaf.shape}. Use SAC or PPO."
                )
        if self.n_step != 1:
            raise TropismError("ValueGradient uses imagined rollouts. Set horizon, not n_step.")
        return super().resolve(problem)

    def init(self, problem: Problem, key: PRNGKeyArray) -> State[Networks]:
        backbone_key, head_key, critic_key, model_key = randomness.split(key, 4)
        backbone = Backbone(self.network, problem.observations, backbone_key)
        head = TanhHead(backbone.size, problem.actions, head_key)
        exploration = Exploration(jnp.ones(()), jnp.ones(()), None, UniformHead(problem.actions))
        actor = base.actor_for(self, problem, backbone, head, head_key, exploration)
        critic = Critic.initial(self.network, problem, critic_key).regroup(0)
        critic = dataclasses.replace(critic, rewards=None)
        model = Dynamics(self.network, self.model_hidden, self.models, problem, model_key)
        boxes = problem.observations.boxes.values()
        changes = {leaf.name: RunningMeanStd.initial(leaf.shape) for leaf in boxes}
        init = optimizer_for(self).init
        opt_states = init(actor.parameters), init(critic.parameters), init(model)
        extremes = jnp.zeros(2, jnp.float32)
        networks = Networks(actor, critic, critic, model, changes, extremes, *opt_states)
        return off_policy.initial_state(self, problem, networks)

    def carry_sizes(self, networks: Networks) -> dict[str, int]:
        sizes = super().carry_sizes(networks)
        return {"actor": sizes["actor"], "model": networks.model.carry_size} | sizes

    def critic_carries(
        self, networks: Any, carry: Array, inputs: Inputs, steps: Trajectory
    ) -> Array:
        model, critic = jnp.split(carry, [networks.model.carry_size], -1)
        model = networks.model.carries(model, inputs, steps.action, steps.first, steps.valid)
        return jnp.concatenate([model, super().critic_carries(networks, critic, inputs, steps)], -1)

    def exploration_amounts(self) -> dict[str, Scalar]:
        return {"std": self.noise_std}

    def values(self, state: State[Networks], episodes: Trajectory) -> Values:
        critic, normalizer = state.networks.critic, state.networks.actor.normalizer
        value = critic.value(critic.backbone.unroll_episodes(normalizer, episodes))
        return self.add_reward_offset(Values(value, {}), state.rewards)

    def rescale_values(self, networks: Networks, change: Rescaling) -> Networks:
        """Shift the values without scaling them, because these critics have their own scales."""
        critic = networks.critic.shift_values(change.shift * change.unit)
        target = networks.target.shift_values(change.shift * change.unit)
        return dataclasses.replace(networks, critic=critic, target=target)

    def update(
        self, state: Any, steps: Trajectory, key: PRNGKeyArray, /, gradient_steps: Scalar = None
    ) -> tuple[Any, Metrics]:
        networks, errors = state.networks, {}
        if gradient_steps is None:
            carry = state.critic_carry[: steps.valid.shape[1], : networks.model.carry_size]
            transformed = steps.replace(reward=self.transformed_rewards(state, steps))
            errors = prediction_errors(networks.model, self._scaler(state), carry, transformed)
        state = off_policy.add_to_replay(self, state, steps)
        deltas = self._scaler(state).field_changes(steps)
        changes = {k: x.update(deltas[k], steps.valid) for k, x in networks.changes.items()}
        rewards = jnp.where(steps.valid, self.transformed_rewards(state, steps), 0.0)
        rewards = jnp.append(rewards, networks.extremes)
        updated = changes, jnp.stack([rewards.min(), rewards.max()])
        state = eqx.tree_at(lambda x: (x.networks.changes, x.networks.extremes), state, updated)
        state, metrics = off_policy.learn_from_replay(
            self, state, steps, key, gradient_steps, self.model_lead, scaler=self._scaler(state)
        )
        return self.set_exploration(state), {**metrics, **errors}

    def _scaler(self, state: State[Networks]) -> OutcomeScaler:
        stats = state.rewards.statistics
        mean = stats.mean if self.scale_rewards else stats.mean - stats.shift
        rewards = RunningMeanStd(stats.steps, mean, jnp.where(stats.steps > 0, stats.std**2, 1.0))
        return OutcomeScaler(state.networks.actor.normalizer, state.networks.changes, rewards)

    def gradient_step(
        self, networks: Networks, batch: ReplayBatch, key: PRNGKeyArray, scaler: Any = None
    ) -> tuple[Networks, Metrics, Array]:
        def loss(model: Dynamics) -> tuple[Array, Metrics]:
            model_loss, error = ModelBatch(model, scaler, batch).model_loss()
            total = model_loss + self._weight_penalty(model, scaler) / model.members
            return total, {"model_loss": model_loss, "error": error}

        model, opt_state, metrics = optimizer_for(self).minimize(
            loss, networks.model, networks.model_optimizer, "model"
        )
        networks = dataclasses.replace(networks, model=model, model_optimizer=opt_state)
        delayed = dataclasses.replace(batch, number=batch.number // self.policy_delay)
        model_batch = ModelBatch(model, scaler, delayed)
        step = functools.partial(self._actor_critic_step, networks, model_batch, key)
        networks, actor_metrics = delayed_step(
            step, networks, batch.number, self.policy_delay, after=self.model_lead
        )
        error = metrics.pop("error")
        return networks, metrics | actor_metrics, error

    def _weight_penalty(self, module: Any, scaler: OutcomeScaler) -> Scalar:
        size = sum((layer.weight**2).sum() for layer in find_nodes(Dense, module))
        return self.prior_weight * size / jnp.maximum(scaler.rewards.count, 1)

    def lambda_returns(
        self, rollout: ImaginedRollout, values: Float[Array, "H+1 N"]
    ) -> tuple[Array, Array]:
        """Return each imagined step's lambda-return, and the discounted chance of reaching it."""
        never = jnp.zeros(rollout.reward.shape, bool)
        discount = self.discount * (1 - rollout.termination)
        steps = rollout.reward, values[:-1], values[1:], never, never, ~never
        returns = values[:-1] + generalized_advantages(*steps, discount, self.trace_decay)
        reached = jnp.cumprod(jnp.concatenate([rollout.weight[None], discount[:-1]]), 0)
        return returns, jax.lax.stop_gradient(reached)

    def _actor_critic_step(
        self, networks: Networks, model_batch: ModelBatch, key: PRNGKeyArray
    ) -> tuple[Networks, Metrics]:
        """Take a gradient step on the policy and on the critic, with the same imagined rollouts."""
        actor, critic, target = networks.actor, networks.critic, networks.target
        actor_opt, critic_opt = networks.actor_optimizer, networks.critic_optimizer
        rollout_key, dropout_key = randomness.split(key)
        unit = model_batch.scaler.rewards.std if self.scale_rewards else 1.0

        def policy_loss(parameters: Any) -> tuple[Array, Any]:
            policy = actor.with_parameters(parameters)
            rollout = model_batch.imagine(policy, self.horizon, self.noise_std, rollout_key)
            values = model_batch.values(networks.target, rollout)
            returns, weight = self.lambda_returns(rollout, values)
            loss = _weighted_mean(_SATURATION * rollout.saturation - returns / unit, weight)
            loss += self._weight_penalty(parameters, model_batch.scaler)
            return loss, {"imagined": (rollout, returns, weight)}

        actor, actor_opt, metrics = base.optimize(self, policy_loss, actor, actor_opt, "policy")
        rollout, returns, weight = metrics.pop("imagined")
        # Without bounds, a critic that is wrong far from the data would amplify its own errors.
        returns = returns.clip(*networks.extremes / jnp.maximum(1 - self.discount, 1e-6))
        if self.scale_rewards:
            critic = critic.update_scale(returns, weight > 0.01)
            target = target.with_scale(critic.scale)

        def critic_loss(parameters: Any) -> tuple[Array, Metrics]:
            values = model_batch.values(critic.with_parameters(parameters), rollout, dropout_key)
            total = _weighted_mean(((values[:-1] - returns) / critic.scale.std) ** 2 / 2, weight)
            return total, {"value_loss": total}

        critic, critic_opt, fit = base.optimize(self, critic_loss, critic, critic_opt, "value")
        pair = target.parameters, critic.parameters
        target = target.with_parameters(polyak_update(self, *pair, model_batch.batch))
        unchanged = networks.model, networks.changes, networks.extremes
        opt_states = actor_opt, critic_opt, networks.model_optimizer
        metrics = {**fit, **metrics, "value": _weighted_mean(returns[0], weight[0])}
        return Networks(actor, critic, target, *unchanged, *opt_states), metrics


def _weighted_mean(x: Array, weight: Array) -> Array:
    return (weight * x).sum() / jnp.maximum(weight.sum(), 1e-6)
