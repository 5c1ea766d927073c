"""The Q critic of SAC and TD3, and the operations on Q heads that DQN shares with them."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.base import Values, optimizer_for
from tropism.algorithms.common.off_policy import OffPolicy, State
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.algorithms.common.rewards import Rescaling
from tropism.core import randomness
from tropism.core.pytrees import batch_apply, map_nodes
from tropism.core.types import Metrics
from tropism.data.trajectory import Trajectory
from tropism.nn.custom import UserModule
from tropism.nn.layers import MLP
from tropism.nn.network import Backbone, Network, build_torso
from tropism.nn.normalization import Normalizer
from tropism.nn.q_head import ActionBranches, BranchValues, QHead
from tropism.nn.tree import LEAF_GAIN, Tree
from tropism.spaces.space import ActionSpace, Problem

Estimate = tuple[Float[Array, "L N"], BranchValues]

NETWORK = Network(
    "auto", "relu", critic_hidden="auto", critic_layer_norm=True, critic_action_gain="auto"
)
"""The default with a `QCritic`, which is normalised and may be wider than the actor."""


class QCritic(eqx.Module):
    """One or more Q-functions, which share an encoder and a recurrent state.

    Continuous parts of the action are inputs to each torso. Discrete parts are branches of the
    head, so that an expectation over them takes one pass.
    """

    backbone: Backbone
    torsos: tuple[MLP | UserModule, ...]
    heads: tuple[QHead, ...]
    actions: ActionSpace = eqx.field(static=True)
    action_gain: float = eqx.field(static=True)

    def __init__(
        self, settings: OffPolicy, problem: Problem, count: int, key: PRNGKeyArray
    ) -> None:
        network, keys = settings.network.for_critic, randomness.split(key, 1 + 2 * count)
        encoder_only = network.replace(hidden=(), torso=None)
        self.backbone = Backbone(encoder_only, problem.observations, keys[0])
        self.actions = problem.actions
        self.action_gain = 1 if network.critic_action_gain == "auto" else network.critic_action_gain
        action_size = int(self.actions.continuous.sum())
        built = [build_torso(network, self.backbone.size + action_size, k) for k in keys[1::2]]
        self.torsos = tuple(torso for torso, _ in built)
        branches = ActionBranches(self.actions)
        size, gain = built[0][1], settings.has_value_gain
        self.heads = tuple(QHead(size, branches, True, k, gain) for k in keys[2::2])

    def features(
        self, batch: ReplayBatch, normalizer: Normalizer, key: PRNGKeyArray | None = None
    ) -> list[Array]:
        return batch.features(self.backbone, normalizer, "critic", key)

    def branches(
        self, features: Array, action: Array, key: PRNGKeyArray | None = None
    ) -> list[Estimate]:
        """Return `QHead.values` of each Q-function, given the continuous parts of the action."""
        parts = zip(self.actions.leaves, self.actions.slices, strict=True)
        continuous = [self.action_gain * action[..., at] for leaf, at in parts if leaf.continuous]
        x = jnp.concatenate([features, *continuous], -1)
        keys = [None] * len(self.heads) if key is None else randomness.split(key, len(self.heads))
        return [
            head.values(batch_apply(lambda x, t=torso, k=key: t(x, k), x.shape[:-1], x))
            for torso, head, key in zip(self.torsos, self.heads, keys, strict=True)
        ]

    def __call__(
        self, features: Array, action: Array, key: PRNGKeyArray | None = None
    ) -> Float[Array, "estimates L N"]:
        total = self.heads[0].branches.total
        estimates = self.branches(features, action, key)
        return jnp.stack([shared + total(tables, action) for shared, tables in estimates])


def rescale_heads(networks: Any, change: Rescaling) -> Any:
    """Apply a change of reward scale to the last layer of every `QHead` in a pytree."""
    factor, shift = change.factor, change.shift

    def rescale(head: QHead) -> QHead:
        layer, branches = head.output, head.branches.actions.size
        added = shift * (jnp.arange(1 + head.branches.width) == 0 if head.dueling else 1 / branches)
        if isinstance(layer, Tree):
            weight = None if layer.leaf_weight is None else factor * layer.leaf_weight
            bias = factor * layer.leaf_bias + added / LEAF_GAIN
            layer = layer.replace(leaf_weight=weight, leaf_bias=bias)
        elif head.gain is not None:
            gain, is_state = jnp.sqrt(change.horizon), jnp.arange(len(layer.bias)) == 0
            factors = factor * jnp.where(is_state, head.gain / gain, 1.0)
            scaled = factors * layer.weight, factors * layer.bias + added / gain, gain
            return eqx.tree_at(lambda x: (x.output.weight, x.output.bias, x.gain), head, scaled)
        else:
            changed = factor * layer.weight, factor * layer.bias + added
            layer = eqx.tree_at(lambda x: (x.weight, x.bias), layer, changed)
        return eqx.tree_at(lambda x: x.output, head, layer)

    return map_nodes(QHead, rescale, networks)


def action_values(
    settings: OffPolicy, state: State[Any], head: QHead, estimate: Estimate, steps: Trajectory
) -> Values:
    """Convert the output of `QHead.values` to unscaled `Values` of the actions taken."""
    (shared, tables), unit, branches = estimate, settings.q_value_unit(state), head.branches
    value = shared + branches.total(tables, steps.action)
    taken = branches.chosen_values(tables, steps.action)
    alternatives = [
        jnp.where(legal, unit * (value[..., None, None] + table - chosen[..., None]), jnp.nan)
        for table, chosen, legal in zip(tables, taken, branches.legal(steps.mask), strict=True)
    ]
    values = Values(unit * value, branches.by_name(alternatives))
    return settings.add_reward_offset(values, state.rewards)


def q_values(settings: OffPolicy, state: State[Any], episodes: Trajectory) -> Values:
    """Return the mean Q-values of the `QCritic` at `state.networks.critic`."""
    critic = state.networks.critic
    features = critic.backbone.unroll_episodes(state.networks.actor.normalizer, episodes)
    mean = jax.tree.map(lambda *x: sum(x) / len(x), *critic.branches(features, episodes.action))
    return action_values(settings, state, critic.heads[0], mean, episodes)


def q_critic_step(
    settings: OffPolicy, networks: Any, batch: ReplayBatch, next_value: Array, key: PRNGKeyArray
) -> tuple[Any, Metrics, Float[Array, "L N"]]:
    """Take a gradient step on `networks.critic`, and also return its mean TD errors."""
    sample, keys, branches = batch.sample, randomness.split(key), networks.critic.heads[0].branches
    target = sample.reward + sample.discount * next_value

    def loss(critic: QCritic) -> tuple[Array, Metrics]:
        features = critic.features(batch, networks.actor.normalizer, keys[0])[0]
        estimates = critic.branches(features, sample.action, keys[1])
        values = jnp.stack([x + branches.total(tables, sample.action) for x, tables in estimates])
        relevance = batch.relevance(branches, estimates[0][1])
        total = batch.mean(relevance * ((values - target) ** 2).mean(0) / 2)
        value = values.mean(0)
        return total, {"q_loss": total, "q_value": batch.mean(value), "error": value - target}

    minimize = optimizer_for(settings).minimize
    critic, opt_state, metrics = minimize(loss, networks.critic, networks.critic_optimizer, "q")
    updated = dataclasses.replace(networks, critic=critic, critic_optimizer=opt_state)
    return updated, metrics, metrics.pop("error")
