"""Behaviour cloning losses, and the agreement between two policies' actions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from tropism.core.types import HostArray, Scalar
from tropism.nn.distributions import Categorical, Distribution
from tropism.nn.heads import Head, ProductHead
from tropism.nn.leaf_networks import network_for
from tropism.nn.q_head import QHead
from tropism.policy.actor import Actor
from tropism.spaces.actions import ActionSpace
from tropism.spaces.groups import Group, groups_of
from tropism.supervised.predictor import Loss, Terms

_TOLERANCE = 0.1
"""Continuous actions agree within this distance on the scale of -1..1: 5% of their range."""

_UNMASKED_WEIGHT, _STD_WEIGHT = 0.05, 0.1
_MAX_ACTION = 0.98
_TEMPERATURE = 0.1
"""Q-values that differ by this many scaled rewards count as logits that differ by 1."""

_Targets = tuple[Array, Array | None]
"""An action vector, and its mask if it has one."""


def agreement(actions: ActionSpace, a: Any, b: Any) -> dict[str, Any]:
    """Return where two arrays of action vectors agree, overall and for each leaf."""
    by_leaf = {
        f"agreement/{leaf.name}": (abs(a - b)[..., i] <= _TOLERANCE).all(-1)
        for leaf, i in zip(actions.leaves, actions.slices, strict=True)
    }
    return {"agreement": (abs(a - b) <= _TOLERANCE).all(-1), **(by_leaf if actions.nested else {})}


def as_executed(actions: ActionSpace, action: Any, scaled: bool) -> Any:
    """Clip and round action vectors as for the environment, and scale them to -1..1."""
    parts = [action[..., piece] for piece in actions.slices]
    executed = zip(actions.leaves, actions.to_user(action, scaled), strict=True)
    for i, (leaf, x) in enumerate(executed):
        if box := actions.boxes.get(leaf.name):
            parts[i] = box.to_scaled(x).reshape(parts[i].shape)
    return np.concatenate(parts, -1, dtype=np.float32)


def cloning_loss(
    head: Any, expert_actions: HostArray, exploration: float = 0.0, scaled: bool = True
) -> Loss:
    """Return the cloning loss for a head. A stochastic one keeps `exploration` randomness."""
    if head.outputs_q_values:
        return RankingLoss(head)
    if head.stochastic:
        prior = _prior_outputs(head, expert_actions)
        return StochasticCloningLoss(head, np.float32(exploration), prior, np.bool_(scaled))
    return DeterministicCloningLoss(head)


def _prior_outputs(head: Any, expert_actions: HostArray) -> HostArray:
    """Return head outputs for an even mixture of the actions' frequencies and a uniform choice.

    Among items it is uniform, since their positions mean nothing.
    """
    outputs, actions = np.zeros(head.output_slices[-1].stop, np.float32), head.actions
    parts = zip(actions.leaves, actions.slices, head.output_slices, strict=True)
    for leaf, piece, columns in parts:
        taken = expert_actions.reshape(-1, actions.size)[:, piece]
        prior = None if leaf.targets else network_for(leaf).prior_outputs(taken)
        outputs[columns] = 0 if prior is None else prior
    return outputs


def _huber(error: Array) -> Array:
    return optax.huber_loss(error / _TOLERANCE).sum(-1)


class StochasticCloningLoss(Loss):
    """Cross-entropy for discrete parts, and the Huber loss for continuous ones.

    A value beyond a bound is no error if the target is at that bound. The unmasked cross-entropy
    has a small weight too, or a tree's leaf could prefer an option that is never legal there.
    """

    head: ProductHead
    exploration: Scalar
    """The weight of `prior` in a discrete target, and the minimum of a state-dependent std."""
    prior: Scalar
    """The head outputs from `_prior_outputs`."""
    scaled: Scalar

    def __call__(self, outputs: Array, targets: _Targets) -> Terms:
        (action, mask), actions = targets, self.head.actions
        all_legal = jnp.ones(actions.mask_size, bool)
        mask = all_legal if mask is None else mask
        prior = self.head.from_outputs(self.prior, mask)
        policies = *(self.head.from_outputs(outputs, legal) for legal in (mask, all_legal)), prior
        loss = miss = jnp.zeros((), jnp.float32)
        parts = zip(groups_of(actions), *(x.groups for x in policies), strict=True)
        for group, part, unmasked, prior_part in parts:
            target, best = group.take(action, actions.slices), part.mode()
            if group.leaf.continuous:
                low, high = self._bounds(group)
                beyond = ((target <= low) & (best < low)) | ((target >= high) & (best > high))
                error = _huber(jnp.where(beyond, 0.0, best - target))
                loss, miss = loss + error + self._std_loss(part, target), miss + error
            else:
                masked, plain = part.log_prob(target), unmasked.log_prob(target)
                log_prob = masked + _UNMASKED_WEIGHT * (plain - masked)
                loss += self.exploration * prior_part.kl(part) - (1 - self.exploration) * log_prob
                miss += (best != target).sum(-1)
        return {"loss": loss, "miss": miss}

    def _bounds(self, group: Group) -> tuple[Array, Array]:
        """Return the bounds of the group's values in the action vector, moved slightly inwards."""
        boxes = [self.head.actions.boxes[leaf.name] for leaf in group.members]
        ends = [np.stack(leaf.bounds[:2]) for leaf in boxes]
        scaled = [leaf.to_scaled(x) for leaf, x in zip(boxes, ends, strict=True)]
        joined = (np.hstack([x.reshape(2, -1) for x in each]) for each in (scaled, ends))
        low, high = jnp.where(self.scaled, *joined)
        return low + 1e-6, high - 1e-6

    def _std_loss(self, part: Distribution, target: Array) -> Scalar:
        if self.head.log_std:
            return 0.0
        gap = jnp.maximum(self.exploration, 0.01)
        points = ((target + side).clip(-_MAX_ACTION, _MAX_ACTION) for side in (-gap, gap))
        return -_STD_WEIGHT * sum(map(part.log_prob, points)) / 2


class DeterministicCloningLoss(Loss):
    head: Head

    def __call__(self, outputs: Array, targets: _Targets) -> Terms:
        cost = _huber(self.head.from_outputs(outputs, jnp.ones(0, bool)).mode() - targets[0])
        return {"loss": cost, "miss": cost}


class RankingLoss(Loss):
    """Cross-entropy on Q-values, which gives the recorded option the highest value."""

    head: QHead

    def __call__(self, outputs: Array, targets: _Targets) -> Terms:
        (action, mask), branches = targets, self.head.branches
        mask = jnp.ones(branches.actions.mask_size, bool) if mask is None else mask
        tables = branches.tables(outputs[..., 1:] / _TEMPERATURE)
        parts = map(Categorical, tables, branches.legal(mask, tables))
        loss = -branches.total([part.log_probs for part in parts], action)
        return {"loss": loss, "miss": 1 - jnp.exp(-jax.lax.stop_gradient(loss))}


count_visits = jax.jit(Actor.count_visits)
