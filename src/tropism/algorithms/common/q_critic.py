"""Action values for SAC and TD3."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.base import Values, optimizer_for
from tropism.algorithms.common.off_policy import OffPolicy, State, action_values
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.core import randomness
from tropism.core.pytrees import batch_apply
from tropism.core.types import Metrics
from tropism.data.trajectory import Trajectory
from tropism.nn.custom import UserModule
from tropism.nn.layers import MLP
from tropism.nn.network import Backbone, Network, build_torso
from tropism.nn.normalization import Normalizer
from tropism.nn.q_head import ActionBranches, BranchValues, QHead
from tropism.optim.optimizer import OptState
from tropism.spaces.space import ActionSpace, Problem


class QCritic(eqx.Module):
    """One or more estimates of Q, which share an encoder and a memory.

    The action's numbers are inputs to each torso. Its discrete parts are branches of the head, so
    that an expectation over them takes one pass.
    """

    backbone: Backbone
    torsos: tuple[MLP | UserModule, ...]
    heads: tuple[QHead, ...]
    actions: ActionSpace = eqx.field(static=True)

    def __init__(self, network: Network, problem: Problem, count: int, key: PRNGKeyArray) -> None:
        network, keys = network.for_critic, randomness.split(key, 1 + 2 * count)
        bare = network.replace(hidden=(), torso=None)
        self.backbone = Backbone(bare, problem.observations, keys[0])
        self.actions = problem.actions
        numbers = int(self.actions.continuous.sum())
        built = [build_torso(network, self.backbone.size + numbers, k) for k in keys[1::2]]
        self.torsos = tuple(torso for torso, _ in built)
        options = ActionBranches(self.actions)
        self.heads = tuple(QHead(built[0][1], options, True, k) for k in keys[2::2])

    def features(
        self, batch: ReplayBatch, normalizer: Normalizer, key: PRNGKeyArray | None = None
    ) -> list[Array]:
        return batch.features(self.backbone, normalizer, "critic", key)

    def branches(
        self, features: Array, action: Array, key: PRNGKeyArray | None = None
    ) -> list[tuple[Float[Array, "L N"], BranchValues]]:
        """For each estimate, `QHead.values` given the numbers of the action."""
        parts = zip(self.actions.leaves, self.actions.slices, strict=True)
        numbers = [action[..., piece] for leaf, piece in parts if leaf.continuous]
        x = jnp.concatenate([features, *numbers], -1)
        keys = [None] * len(self.heads) if key is None else randomness.split(key, len(self.heads))
        return [
            head.values(batch_apply(lambda x, t=torso, k=key: t(x, k), x.shape[:-1], x))
            for torso, head, key in zip(self.torsos, self.heads, keys, strict=True)
        ]

    def __call__(
        self, features: Array, action: Array, key: PRNGKeyArray | None = None
    ) -> Float[Array, "estimates L N"]:
        total = self.heads[0].options.total
        estimates = self.branches(features, action, key)
        return jnp.stack([shared + total(tables, action) for shared, tables in estimates])


def q_values(settings: OffPolicy, state: State[Any], rows: Trajectory) -> Values:
    """The mean of the estimates, for a state whose networks have a `QCritic` as `critic`."""
    critic = state.networks.critic
    features = critic.backbone.unroll_episodes(state.networks.actor.normalizer, rows)
    mean = jax.tree.map(lambda *x: sum(x) / len(x), *critic.branches(features, rows.action))
    return action_values(settings, state, critic.heads[0].options, mean, rows)


def q_step(
    settings: OffPolicy,
    critic: QCritic,
    slots: OptState,
    normalizer: Normalizer,
    batch: ReplayBatch,
    later_value: Float[Array, "L N"],
    key: PRNGKeyArray,
) -> tuple[QCritic, OptState, Metrics, Float[Array, "L N"]]:
    """One step of every estimate towards the same target. Also returns the mean TD errors."""
    sample, keys = batch.sample, randomness.split(key)
    target = sample.reward + sample.discount * later_value

    def loss(critic: Any) -> tuple[Array, Metrics]:
        features, options = critic.features(batch, normalizer, keys[0])[0], critic.heads[0].options
        estimates = critic.branches(features, sample.action, keys[1])
        values = jnp.stack([x + options.total(tables, sample.action) for x, tables in estimates])
        relevance = batch.relevance(options, estimates[0][1])
        total = batch.mean(relevance * ((values - target) ** 2).mean(0) / 2)
        value = values.mean(0)
        return total, {"q_loss": total, "q_value": batch.mean(value), "error": value - target}

    critic, slots, metrics = optimizer_for(settings).minimize(loss, critic, slots, "q")
    return critic, slots, metrics, metrics.pop("error")
