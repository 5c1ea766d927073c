"""The Q critic of SAC and TD3, and the operations on Q heads that DQN shares with them."""

import dataclasses
import functools
import math
from collections.abc import Iterator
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
from tropism.nn.backbone import Backbone, build_torso
from tropism.nn.custom import UserModule
from tropism.nn.layers import MLP
from tropism.nn.network import Network
from tropism.nn.normalization import Normalizer
from tropism.nn.pointers import with_length
from tropism.nn.q_head import ActionBranches, BranchValues, QHead
from tropism.nn.sets import summarize, summary_size, vector_of
from tropism.nn.tree import LEAF_GAIN, Tree
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem

Estimate = tuple[Float[Array, "L N"], BranchValues]

NETWORK = Network(
    "auto", "relu", critic_hidden="auto", critic_layer_norm=True, critic_action_gain="auto"
)
"""The default with a `QCritic`, which is normalised and may be wider than the actor."""


class QCritic(eqx.Module):
    """One or more Q-functions, which share an encoder and a recurrent state.

    Continuous parts of the action are inputs to each torso. Discrete parts are branches of the
    head, so that an expectation over them takes one pass. Continuous values for each item of a set
    are joined with their items, and pooled.
    """

    backbone: Backbone
    item_actions: tuple[dict[str, MLP], ...]
    """For each Q-function and each such leaf, the layers that read an item and its values."""
    torsos: tuple[MLP | UserModule, ...]
    heads: tuple[QHead, ...]
    actions: ActionSpace = eqx.field(static=True)
    action_gain: float = eqx.field(static=True)

    def __init__(
        self, settings: OffPolicy, problem: Problem, count: int, key: PRNGKeyArray
    ) -> None:
        network, keys = settings.network.for_critic, randomness.split(key, 1 + 2 * count)
        encoder_only, actions = network.replace(hidden=(), torso=None), problem.actions
        backbone = Backbone(encoder_only, problem.observations, keys[0], critic=True)
        self.backbone = backbone.keeping_items(actions)
        self.actions, item_size = actions, network.item_size
        self.action_gain = 1 if network.critic_action_gain == "auto" else network.critic_action_gain
        self.item_actions = tuple(_item_layers(actions, item_size, k) for k in keys[1::2])
        boxes = actions.boxes.values()
        action_size = sum(summary_size(item_size) if x.targets else x.size for x in boxes)
        built = [build_torso(network, self.backbone.size + action_size, k) for k in keys[1::2]]
        self.torsos = tuple(torso for torso, _ in built)
        branches = ActionBranches(self.actions)
        size, gain = built[0][1], settings.has_value_gain
        heads = ((QHead(size, branches, True, k, gain), k) for k in keys[2::2])
        self.heads = tuple(head.for_items(actions, item_size, k) for head, k in heads)

    def features(
        self, batch: ReplayBatch, normalizer: Normalizer, key: PRNGKeyArray | None = None
    ) -> list[Array]:
        return batch.features(self.backbone, normalizer, "critic", key)

    def branches(
        self, features: Any, action: Array, key: PRNGKeyArray | None = None
    ) -> list[Estimate]:
        """Return `QHead.values` of each Q-function, given the continuous parts of the action."""
        keys = [None] * len(self.heads) if key is None else randomness.split(key, len(self.heads))
        functions, estimates = zip(self.item_actions, self.torsos, self.heads, strict=True), []
        for (layers, torso, head), k in zip(functions, keys, strict=True):
            x = jnp.concatenate([vector_of(features), *self._inputs(layers, features, action)], -1)
            x = batch_apply(functools.partial(torso, key=k), x.shape[:-1], x)
            x = features._replace(vector=x) if self.actions.pointers else x
            estimates.append(head.values(x))
        return estimates

    def _inputs(self, layers: dict[str, MLP], features: Any, action: Array) -> Iterator[Array]:
        """Yield a torso's inputs for each continuous part of the action."""
        for leaf, at in zip(self.actions.leaves, self.actions.slices, strict=True):
            if leaf.name in layers:
                x, present = features.sets[leaf.targets[0]]
                values = action[..., at].reshape(*action.shape[:-1], leaf.mask_size, -1)
                values = math.sqrt(x.shape[-1]) * with_length(values, -2, x.shape[-2])
                yield summarize(layers[leaf.name](jnp.concatenate([x, values], -1)), present)
            elif leaf.continuous:
                yield self.action_gain * action[..., at]

    def __call__(
        self, features: Array, action: Array, key: PRNGKeyArray | None = None
    ) -> Float[Array, "estimates L N"]:
        total = self.heads[0].branches.total
        estimates = self.branches(features, action, key)
        return jnp.stack([shared + total(tables, action) for shared, tables in estimates])


def _item_layers(actions: ActionSpace, size: int, key: PRNGKeyArray) -> dict[str, MLP]:
    make = functools.partial(MLP, activation="relu", layer_norm=True, dropout=0.0)
    widths = {x.name: size + x.size // x.mask_size for x in actions.boxes.values() if x.targets}
    keys = randomness.split(randomness.fold(key, 2**20), len(widths)) if widths else []
    return {x: make((n, size, size), key=k) for (x, n), k in zip(widths.items(), keys, strict=True)}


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
            gain, is_state = jnp.sqrt(change.horizon), jnp.arange(1 + head.branches.width) == 0
            factors = factor * jnp.where(is_state, head.gain / gain, 1.0)
            scaled = layer.affine(factors, added / gain), gain
            return eqx.tree_at(lambda x: (x.output, x.gain), head, scaled)
        else:
            layer = layer.affine(factor, added)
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
        for table, chosen, legal in zip(
            tables, taken, branches.legal(steps.mask, tables), strict=True
        )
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
