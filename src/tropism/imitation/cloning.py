"""Losses that fit a policy to given actions, and how far two policies agree."""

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
from tropism.spaces.groups import Group, groups_of
from tropism.spaces.space import ActionSpace
from tropism.supervised.predictor import Loss, Terms

CLOSE = 0.1
"""Two numbers agree if they are this near on the scale of -1..1: a twentieth of their range."""

_UNMASKED, _SPREAD = 0.05, 0.1
"""The weights of two minor terms."""
_INSIDE = 0.98
_TEMPERATURE = 0.1
"""Action values that differ by this many scaled rewards count as logits that differ by 1."""

Shown = tuple[Array, Array | None]
"""An action vector, and any mask."""


def agreement(actions: ActionSpace, a: Any, b: Any) -> dict[str, Any]:
    """Where two arrays of action vectors agree, as a whole and in each part."""
    found = {
        f"agreement/{leaf.name}": (abs(a - b)[..., i] <= CLOSE).all(-1)
        for leaf, i in zip(actions.leaves, actions.slices, strict=True)
    }
    return {"agreement": (abs(a - b) <= CLOSE).all(-1), **(found if actions.nested else {})}


def settled(actions: ActionSpace, action: Any, scaled: bool) -> Any:
    """Action vectors as the environment gets them, clipped and rounded, on the scale of -1..1."""
    parts = [action[..., piece] for piece in actions.slices]
    for i, (leaf, x) in enumerate(
        zip(actions.leaves, actions.to_user(action, scaled), strict=True)
    ):
        if box := actions.boxes.get(leaf.name):
            parts[i] = box.to_scaled(x).reshape(parts[i].shape)
    return np.concatenate(parts, -1, dtype=np.float32)


def cloning_loss(
    head: Any, shown: HostArray, exploration: float = 0.0, scaled: bool = True
) -> Loss:
    """`exploration` is how much randomness a stochastic policy is to keep about the `shown` actions."""
    if head.outputs_q_values:
        return Ranking(head)
    if head.stochastic:
        return Cloning(head, np.float32(exploration), _habits(head, shown), np.bool_(scaled))
    return _Nearness(head)


def _habits(head: Any, shown: HostArray) -> HostArray:
    """Return outputs that choose half the time as the actions do overall, and else at random."""
    outputs, actions = np.zeros(head.output_slices[-1].stop, np.float32), head.actions
    for leaf, piece, columns in zip(
        actions.leaves, actions.slices, head.output_slices, strict=True
    ):
        prior = network_for(leaf).prior_outputs(shown.reshape(-1, actions.size)[:, piece])
        outputs[columns] = 0 if prior is None else prior
    return outputs


def _cost(error: Array) -> Array:
    return optax.huber_loss(error / CLOSE).sum(-1)


class Cloning(Loss):
    """Cross-entropy for discrete parts, and for numbers the Huber loss in units of `CLOSE`.

    A number beyond a bound is no error where the target is at that bound. The cross-entropy counts
    a little without the mask too. Otherwise a tree's leaf could name as its first choice an option
    that is never legal there.
    """

    head: ProductHead
    exploration: Scalar
    """The share of a choice's target that goes to its `habits`. For a number whose spread the
    network sets, the least that spread should be."""
    habits: Scalar
    """Outputs, as from `_habits`."""
    scaled: Scalar

    def __call__(self, outputs: Array, targets: Shown) -> Terms:
        (action, mask), actions = targets, self.head.actions
        everything = jnp.ones(actions.mask_size, bool)
        mask = everything if mask is None else mask
        habitual = self.head.given(self.habits, mask)
        policies = self.head.given(outputs, mask), self.head.given(outputs, everything), habitual
        loss = miss = jnp.zeros((), jnp.float32)
        parts = zip(groups_of(actions), *(x.groups for x in policies), strict=True)
        for group, part, unmasked, habit in parts:
            wanted, best = group.take(action, actions.slices), part.mode()
            if group.leaf.continuous:
                low, high = self._bounds(group)
                beyond = ((wanted <= low) & (best < low)) | ((wanted >= high) & (best > high))
                cost = _cost(jnp.where(beyond, 0.0, best - wanted))
                loss, miss = loss + cost + self._spread(part, wanted), miss + cost
            else:
                masked, anyway = part.log_prob(wanted), unmasked.log_prob(wanted)
                fit = masked + _UNMASKED * (anyway - masked)
                loss += self.exploration * habit.kl(part) - (1 - self.exploration) * fit
                miss += (best != wanted).sum(-1)
        return {"loss": loss, "miss": miss}

    def _bounds(self, group: Group) -> tuple[Array, Array]:
        """Return the ends of the group's numbers in the action vector, a little inside."""
        boxes = [self.head.actions.boxes[leaf.name] for leaf in group.members]
        ends = [np.stack(leaf.bounds[:2]) for leaf in boxes]
        scaled = [leaf.to_scaled(x) for leaf, x in zip(boxes, ends, strict=True)]
        joined = (np.hstack([x.reshape(2, -1) for x in each]) for each in (scaled, ends))
        low, high = jnp.where(self.scaled, *joined)
        return low + 1e-6, high - 1e-6

    def _spread(self, part: Distribution, wanted: Array) -> Scalar:
        if self.head.log_std:
            return 0.0
        gap = jnp.maximum(self.exploration, 0.01)
        beside = ((wanted + side).clip(-_INSIDE, _INSIDE) for side in (-gap, gap))
        return -_SPREAD * sum(map(part.log_prob, beside)) / 2


class _Nearness(Loss):
    head: Head

    def __call__(self, outputs: Array, targets: Shown) -> Terms:
        cost = _cost(self.head.given(outputs, jnp.ones(0, bool)).mode() - targets[0])
        return {"loss": cost, "miss": cost}


class Ranking(Loss):
    """Makes the recorded option the one of the highest value."""

    head: QHead

    def __call__(self, outputs: Array, targets: Shown) -> Terms:
        (action, mask), options = targets, self.head.options
        mask = jnp.ones(options.actions.mask_size, bool) if mask is None else mask
        tables = options.tables(outputs[..., 1:] / _TEMPERATURE)
        parts = map(Categorical, tables, options.legal(mask))
        loss = -options.total([part.log_probs for part in parts], action)
        return {"loss": loss, "miss": 1 - jnp.exp(-jax.lax.stop_gradient(loss))}


count_visits = jax.jit(Actor.count_visits)
