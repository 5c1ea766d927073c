"""Losses that fit a policy to given actions, and how far two policies agree."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from tropism.core.types import HostArray, Scalar
from tropism.nn.distributions import Categorical, Distribution
from tropism.nn.heads import Head, ProductHead, TanhHead
from tropism.nn.q_head import QHead
from tropism.spaces.groups import Group, groups_of
from tropism.spaces.leaf import BinaryLeaf, BoxLeaf, DiscreteLeaf
from tropism.spaces.space import ActionSpace
from tropism.supervised.predictor import Loss, Terms
from tropism.utils.errors import TropismError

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
    pieces = zip(actions.leaves, actions.to_user(action, scaled), actions.slices, strict=True)
    parts = [
        leaf.to_scaled(x).reshape(*action.shape[:-1], -1)
        if isinstance(leaf, BoxLeaf)
        else action[..., i]
        for leaf, x, i in pieces
    ]
    return np.concatenate(parts, -1, dtype=np.float32)


def cloning_loss(
    head: Head, shown: HostArray, exploration: float = 0.0, scaled: bool = True
) -> Loss:
    """`exploration` is how much randomness a stochastic policy is to keep about the `shown` actions."""
    if isinstance(head, ProductHead):
        return Cloning(head, np.float32(exploration), _habits(head, shown), np.bool_(scaled))
    if isinstance(head, TanhHead):
        return _Nearness()
    if isinstance(head, QHead):
        return Ranking(head)
    raise TropismError(f"A policy with a {type(head).__name__} cannot be fitted to actions.")


def _habits(head: ProductHead, shown: HostArray) -> HostArray:
    """Outputs that choose half the time as the actions do overall, and otherwise at random."""
    outputs = []
    for leaf, piece in zip(head.actions.leaves, head.actions.slices, strict=True):
        taken = shown.reshape(-1, shown.shape[-1])[:, piece]
        if isinstance(leaf, DiscreteLeaf):
            for column, count in zip(taken.T, leaf.counts.flat, strict=True):
                share = np.bincount(column.astype(int), minlength=count) / len(column)
                outputs.append(np.log(share + 1 / count))
        elif isinstance(leaf, BinaryLeaf):
            outputs.append(np.log((0.5 + taken.mean(0)) / (1.5 - taken.mean(0))))
        else:
            outputs.append(np.zeros(head.output_size(leaf)))
    return np.concatenate(outputs, dtype=np.float32)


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
            if isinstance(group.leaf, BoxLeaf):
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
        boxes = [leaf for leaf in group.members if isinstance(leaf, BoxLeaf)]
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
    def __call__(self, outputs: Array, targets: Shown) -> Terms:
        cost = _cost(jnp.tanh(outputs) - targets[0])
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
