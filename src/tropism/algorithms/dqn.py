"""Deep Q-learning."""

import dataclasses
from typing import Annotated, Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import optax
import pydantic
from jaxtyping import Array, PRNGKeyArray

from tropism.algorithms.common import base, off_policy, q_critic
from tropism.algorithms.common.base import Values, optimizer_for
from tropism.algorithms.common.off_policy import State
from tropism.algorithms.common.periodic_updates import polyak_update
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.common.rewards import Rescaling
from tropism.core import randomness, schedules
from tropism.core.schedules import Fraction, Linear
from tropism.core.settings import Positive
from tropism.core.types import Metrics, Scalar
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Backbone
from tropism.nn.heads import UniformHead
from tropism.nn.network import Network, SoftTree
from tropism.nn.q_head import ActionBranches, QHead
from tropism.optim.optimizer import OptState
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError


class DQNNetworks(eqx.Module):
    actor: Actor
    target: dict[str, Any]
    optimizer: OptState


class DQN(off_policy.OffPolicy):
    """Deep Q-learning (Mnih et al. 2015), with one branch for each element of the action.

    Q(s, a) is fitted to r + discount Q'(s', a'), where Q' is the target network and a' the best
    legal action at s'. An action's value is the sum of its branches' values.

    Attributes:
        epsilon: * The probability that an element of the action is random.
        double: Choose a' by the online network instead of Q' (van Hasselt et al. 2016).
        dueling: Learn the state value and the advantages separately (Wang et al. 2016).
        huber: The loss is linear in errors beyond this, in scaled rewards, so that a rare large
            reward counts for less than its mean. None uses the squared error.
        bins: Discretise each bounded continuous action into this many evenly spaced values.
    """

    default_search_space: ClassVar = {"gradient_steps": [4, 8, 16, 32]}
    typical_values: ClassVar = {"n_step": 3}
    default_replay_ratio: ClassVar[float] = 0.5
    has_critic: ClassVar = False

    network: Network = Network(hidden=(128, 128), activation="relu", layer_norm=True)
    n_step: off_policy.Steps | None = None
    target_rate: Fraction = 0.02
    epsilon: Fraction = Linear(1.0, 0.05, steps=10_000)
    double: bool = True
    dueling: bool = True
    huber: Positive | None = None
    bins: Annotated[int, pydantic.Field(ge=2, le=10_000)] | None = None

    def resolve(self, problem: Problem) -> Self:
        base.require_bounds(self, problem, "DQN", "use PPO")
        for leaf in problem.actions.leaves:
            if leaf.continuous and self.bins is None:
                raise TropismError(
                    f"DQN needs discrete actions, but {leaf.name} is {leaf.space}. "
                    "Discretise it with DQN(bins=11), or use SAC or PPO."
                )
        resolved = super().resolve(problem)
        return resolved.replace(n_step=resolved.n_step or (1 if problem.actions.pointers else 3))

    def with_exploration(self, amount: float) -> Self:
        return self.replace(epsilon=schedules.clip_setting(self.epsilon, high=amount))

    def init(self, problem: Problem, key: PRNGKeyArray) -> State[DQNNetworks]:
        backbone_key, head_key = randomness.split(key)
        backbone = Backbone(self.network, problem.observations, backbone_key)
        branches = ActionBranches(problem.actions, self.bins)
        gain = self.has_value_gain and not isinstance(self.network, SoftTree)
        head = QHead(backbone.size, branches, self.dueling, head_key, gain)
        exploration = Exploration(jnp.ones(()), None, None, UniformHead(problem.actions, self.bins))
        actor = base.actor_for(self, problem, backbone, head, head_key, exploration)
        networks = DQNNetworks(actor, actor.parameters, optimizer_for(self).init(actor.parameters))
        return off_policy.initial_state(self, problem, networks)

    def carry_sizes(self, networks: DQNNetworks) -> dict[str, int]:
        return {"actor": networks.actor.backbone.carry_size}

    def exploration_amounts(self) -> dict[str, Scalar]:
        return {"random": self.epsilon}

    def update(self, *arguments: Any, **keywords: Any) -> tuple[Any, Metrics]:
        state, metrics = super().update(*arguments, **keywords)
        return state, {**metrics, "epsilon": self.epsilon}

    def after_pretraining(self, state: State[DQNNetworks]) -> State[DQNNetworks]:
        fitted = state.networks.actor.parameters
        return self.set_exploration(eqx.tree_at(lambda x: x.networks.target, state, fitted))

    def values(self, state: State[DQNNetworks], episodes: Trajectory) -> Values:
        actor: Any = state.networks.actor
        features = actor.backbone.unroll_episodes(actor.normalizer, episodes)
        estimate = actor.head.values(features)
        return q_critic.action_values(self, state, actor.head, estimate, episodes)

    def rescale_values(self, networks: DQNNetworks, change: Rescaling) -> DQNNetworks:
        actor, target = q_critic.rescale_heads((networks.actor, networks.target), change)
        return dataclasses.replace(networks, actor=actor, target=target)

    def gradient_step(
        self, networks: DQNNetworks, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[DQNNetworks, Metrics, Array]:
        actor, sample = networks.actor, batch.sample
        target = self.td_targets(networks, batch)

        def loss(parameters: Any) -> tuple[Array, Metrics]:
            features, _ = batch.features(parameters["backbone"], actor.normalizer, key=key)
            branches = parameters["head"].branches
            shared, tables = parameters["head"].values(features)
            value = shared + branches.total(tables, sample.action)
            error = value - target
            cost = error**2 / 2 if self.huber is None else optax.huber_loss(error, delta=self.huber)
            total = batch.mean(batch.relevance(branches, tables) * cost)
            return total, {"q_loss": total, "q_value": batch.mean(value), "error": error}

        actor, opt_state, metrics = base.optimize(self, loss, actor, networks.optimizer, "q")
        averaged = polyak_update(self, networks.target, actor.parameters, batch)
        return DQNNetworks(actor, averaged, opt_state), metrics, metrics.pop("error")

    def td_targets(self, networks: DQNNetworks, batch: ReplayBatch) -> Array:
        normalizer, sample, target = networks.actor.normalizer, batch.sample, networks.target
        _, target_features = batch.features(target["backbone"], normalizer)
        selector, features = target, target_features
        if self.double:
            selector = networks.actor.parameters
            _, features = batch.features(selector["backbone"], normalizer)
        best = selector["head"](features, sample.bootstrap(sample.slots.mask)).mode()
        return sample.reward + sample.discount * target["head"].value(target_features, best)
