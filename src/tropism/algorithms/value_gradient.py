"""Value gradients through a learned model."""

import dataclasses
from typing import Annotated, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common import off_policy
from tropism.algorithms.common.base import (
    Algorithm,
    Values,
    actor_for,
    optimizer_for,
    require_numbers,
)
from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.imagination import ImaginedRollout, ModelBatch, prediction_errors
from tropism.algorithms.common.off_policy import State
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.core import randomness
from tropism.core.devices import max_over_runs
from tropism.core.moments import RunningMeanStd
from tropism.core.pytrees import zeros_like_result
from tropism.core.schedules import Fraction, Weight
from tropism.core.settings import Count, Whole
from tropism.core.types import Metrics, Scalar
from tropism.data.returns import generalized_advantages
from tropism.data.trajectory import Trajectory
from tropism.nn.dynamics import Dynamics, OutcomeScaler
from tropism.nn.heads import TanhHead, UniformHead
from tropism.nn.layers import Dense
from tropism.nn.network import Backbone, Inputs, Network
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.spaces.space import Problem
from tropism.utils.errors import TropismError

_SATURATION = 1e-3
"""The penalty on the square of what goes into the policy's tanh, which would stop its gradient."""


class ValueGradientNetworks(eqx.Module):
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


Networks = ValueGradientNetworks


class ValueGradient(off_policy.OffPolicy):
    """Learns a model of the environment, and improves the policy through it (Heess et al. 2015).

    From replayed states, the policy acts for `horizon` steps in one member of an ensemble of
    models. With c the discount times the chance of going on, each imagined step has the return

        R = r + c ((1 - trace_decay) V(s') + trace_decay R')

    which ends in V. The policy follows the gradient of these returns back through the models, and V
    is fitted to them (as in Hafner et al. 2020).

    Attributes:
        horizon: The steps of an imagined rollout.
        trace_decay: * From 0, which trusts the critic, to 1, which trusts the model.
        models: The members of the ensemble.
        model_hidden: The sizes of each member's layers.
        model_lead: Extra gradient steps for the model alone, in the first update.
        prior_weight: * The penalty on the squared weights of the model and of the policy, divided
            by the steps so far. It keeps both simple while there are few.
        policy_delay: Gradient steps of the model for each one of the policy and the critic.
        noise_std: * The noise on actions, real and imagined, where 1 is half their range.
    """

    search_space: ClassVar = {
        "n_step": None,
        "target_rate": None,
        "horizon": (3, 20),
        "noise_std": (0.1, 0.5),
    }
    default_envs: ClassVar = 1
    default_replay_ratio: ClassVar[float] = 8.0
    reads_next_mask: ClassVar = False

    learning_rate: Weight = 2e-3
    network: Network = Network(activation="silu")
    warmup_steps: Whole = 100
    update_every: Count = 10
    target_rate: Fraction = 0.2
    horizon: off_policy.Steps = 10
    trace_decay: Fraction = 0.95
    models: Annotated[int, pydantic.Field(ge=1, le=64)] = 4
    model_hidden: tuple[Count, ...] = (64, 64)
    model_lead: Whole = 400
    prior_weight: Weight = 1.0
    policy_delay: Count = 2
    noise_std: Weight = 0.3

    def resolve(self, problem: Problem) -> Self:
        require_numbers(self, problem, "ValueGradient")
        for leaf in problem.observations.leaves:
            if leaf.image_axis is not None:
                raise TropismError(
                    f"ValueGradient predicts every observed number, but {leaf.name} is an image of "
                    f"shape {leaf.shape}. Use SAC or PPO."
                )
        if self.n_step != 1:
            raise TropismError("ValueGradient imagines its returns. Set horizon, and not n_step.")
        return super().resolve(problem)

    def init(self, problem: Problem, key: PRNGKeyArray) -> State[Networks]:
        backbone_key, head_key, critic_key, model_key = randomness.split(key, 4)
        backbone = Backbone(self.network, problem.observations, backbone_key)
        head = TanhHead(backbone.size, problem.actions, head_key)
        exploration = Exploration(jnp.ones(()), jnp.ones(()), None, UniformHead(problem.actions))
        actor = actor_for(self, problem, backbone, head, head_key, exploration)
        critic = Critic.initial(self.network, problem, critic_key).regroup(0)
        critic = dataclasses.replace(critic, rewards=None)
        model = Dynamics(self.network, self.model_hidden, self.models, problem, model_key)
        boxes = problem.observations.boxes.values()
        changes = {leaf.name: RunningMeanStd.initial(leaf.shape) for leaf in boxes}
        slots = [optimizer_for(self).init(x) for x in (actor.parameters, critic.parameters, model)]
        extremes = jnp.zeros(2, jnp.float32)
        networks = Networks(actor, critic, critic, model, changes, extremes, *slots)
        return off_policy.initial_state(self, problem, networks)

    def carry_sizes(self, networks: Networks) -> dict[str, int]:
        sizes = super().carry_sizes(networks)
        return {"actor": sizes["actor"], "model": networks.model.carry_size} | sizes

    def critic_carries(
        self, networks: Any, carry: Array, inputs: Inputs, rows: Trajectory
    ) -> Array:
        own, other = jnp.split(carry, [networks.model.carry_size], -1)
        own = networks.model.carries(own, inputs, rows.action, rows.first, rows.valid)
        return jnp.concatenate([own, super().critic_carries(networks, other, inputs, rows)], -1)

    def exploration_amounts(self) -> dict[str, Scalar]:
        return {"std": self.noise_std}

    def for_gradients(self, steps: int, envs: int) -> Algorithm:
        return super().for_gradients(steps, envs).replace(policy_delay=1, model_lead=0)

    def values(self, state: State[Networks], rows: Trajectory) -> Values:
        critic, normalizer = state.networks.critic, state.networks.actor.normalizer
        value = critic.value(critic.backbone.unroll_episodes(normalizer, rows))
        return self.in_raw_rewards(Values(value, {}), state.rewards)

    def rescale_values(self, networks: Networks, change: off_policy.Rescaling) -> Networks:
        """Its critics have scales of their own."""
        critic, target = (
            x.shifted(change.shift * change.unit) for x in (networks.critic, networks.target)
        )
        return dataclasses.replace(networks, critic=critic, target=target)

    def update(
        self, state: Any, rows: Trajectory, key: PRNGKeyArray, /, gradient_steps: Scalar = None
    ) -> tuple[Any, Metrics]:
        networks = state.networks
        fresh = {}
        if gradient_steps is None:
            carry = state.critic_carry[:, : networks.model.carry_size]
            fresh = prediction_errors(
                networks.model, _units(self, state), carry, self._transformed(state, rows)
            )
        state = off_policy.add_to_replay(self, state, rows)
        found = _units(self, state).changes_in(rows)
        changes = {k: x.update(found[k], rows.valid) for k, x in networks.changes.items()}
        rewards = jnp.where(rows.valid, self._transformed(state, rows).reward, 0.0)
        rewards = jnp.append(rewards, networks.extremes)
        seen = changes, jnp.stack([rewards.min(), rewards.max()])
        state = eqx.tree_at(lambda x: (x.networks.changes, x.networks.extremes), state, seen)
        state, metrics = off_policy.learn_from_replay(
            self, state, rows, key, gradient_steps, self.model_lead, units=_units(self, state)
        )
        return self.set_exploration(state), {**metrics, **fresh}

    def _transformed(self, state: State[Networks], rows: Trajectory) -> Trajectory:
        return rows.replace(reward=off_policy.transformed_rewards(self, state, rows))

    def gradient_step(
        self, networks: Networks, batch: ReplayBatch, key: PRNGKeyArray, units: Any = None
    ) -> tuple[Networks, Metrics, Array]:
        def loss(model: Dynamics) -> tuple[Array, Metrics]:
            model_loss, error = ModelBatch(model, units, batch).model_loss()
            total = model_loss + self._prior(model, units) / model.members
            return total, {"model_loss": model_loss, "error": error}

        model, slots, metrics = optimizer_for(self).minimize(
            loss, networks.model, networks.model_optimizer, "model"
        )
        networks = dataclasses.replace(networks, model=model, model_optimizer=slots)
        number, delay = max_over_runs(batch.number), self.policy_delay
        world = ModelBatch(model, units, dataclasses.replace(batch, number=batch.number // delay))
        improve = jax.jit(lambda: self._improve(networks, world, key))
        networks, more = jax.lax.cond(
            (number % delay == 0) & (number > self.model_lead),
            improve,
            lambda: (networks, zeros_like_result(improve)[1]),
        )
        error = metrics.pop("error")
        # Metrics are averaged over all steps, of which the policy takes one in `delay`.
        return networks, {**metrics, **{name: delay * x for name, x in more.items()}}, error

    def _prior(self, module: Any, units: OutcomeScaler) -> Scalar:
        layers = jax.tree.leaves(module, lambda node: isinstance(node, Dense))
        size = sum((x.weight**2).sum() for x in layers if isinstance(x, Dense))
        return self.prior_weight * size / jnp.maximum(units.rewards.count, 1)

    def returns(
        self, rollout: ImaginedRollout, values: Float[Array, "H+1 N"]
    ) -> tuple[Array, Array]:
        """For each imagined step, its return, and the discounted chance of having come so far."""
        no, going = jnp.zeros(rollout.reward.shape, bool), self.discount * (1 - rollout.ends)
        steps = rollout.reward, values[:-1], values[1:], no, no, ~no
        returns = values[:-1] + generalized_advantages(*steps, going, self.trace_decay)
        reached = jnp.cumprod(jnp.concatenate([rollout.weight[None], going[:-1]]), 0)
        return returns, jax.lax.stop_gradient(reached)

    def _improve(
        self, networks: Networks, world: ModelBatch, key: PRNGKeyArray
    ) -> tuple[Networks, Metrics]:
        """A step of the policy and of the critic, on the same imagined rollouts."""
        actor, critic, target = networks.actor, networks.critic, networks.target
        dream_key, dropout_key = randomness.split(key)
        unit = world.units.rewards.std if self.scale_rewards else 1.0

        def policy_loss(parameters: Any) -> tuple[Array, Any]:
            trial = actor.with_parameters(parameters)
            rollout = world.imagine(trial, self.horizon, self.noise_std, dream_key)
            returns, weight = self.returns(rollout, world.values(networks.target, rollout))
            loss = _average(_SATURATION * rollout.saturation - returns / unit, weight)
            return loss + self._prior(parameters, world.units), {"seen": (rollout, returns, weight)}

        parameters, actor_slots, more = optimizer_for(self).minimize(
            policy_loss, actor.parameters, networks.actor_optimizer, "policy"
        )
        rollout, returns, weight = more.pop("seen")
        # Unbounded, a critic that is wrong far from the data would go on learning from itself.
        returns = returns.clip(*networks.extremes / jnp.maximum(1 - self.discount, 1e-6))
        if self.scale_rewards:
            critic = critic.rescaled(returns, weight > 0.01)
            target = target.in_scale(critic.scale)

        def critic_loss(parameters: Any) -> tuple[Array, Metrics]:
            values = world.values(critic.with_parameters(parameters), rollout, dropout_key)[:-1]
            total = _average(((values - returns) / critic.scale.std) ** 2 / 2, weight)
            return total, {"value_loss": total}

        fitted, critic_slots, metrics = optimizer_for(self).minimize(
            critic_loss, critic.parameters, networks.critic_optimizer, "value"
        )
        followed = off_policy.polyak_update(self, target.parameters, fitted, world.batch)
        networks = dataclasses.replace(
            networks,
            actor=actor.with_parameters(parameters),
            critic=critic.with_parameters(fitted),
            target=target.with_parameters(followed),
            actor_optimizer=actor_slots,
            critic_optimizer=critic_slots,
        )
        value = _average(returns[0], weight[0])
        return networks, {**metrics, **more, "value": value}


def _units(settings: ValueGradient, state: State[Networks]) -> OutcomeScaler:
    found = state.rewards.statistics
    mean = found.mean if settings.scale_rewards else found.mean - found.shift
    rewards = RunningMeanStd(found.steps, mean, jnp.where(found.steps > 0, found.std**2, 1.0))
    return OutcomeScaler(state.networks.actor.normalizer, state.networks.changes, rewards)


def _average(x: Array, weight: Array) -> Array:
    return (weight * x).sum() / jnp.maximum(weight.sum(), 1e-6)
