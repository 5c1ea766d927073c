"""Fits an agent's policy to given actions, and its critic to the returns that followed."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from tropism.algorithms.critic import Critic
from tropism.core.foreign import Static
from tropism.core.leaves import Box, HostArray
from tropism.core.moments import Moments
from tropism.core.normalization import Normalizer
from tropism.core.spaces import ActionSpace
from tropism.core.trajectory import Trajectory
from tropism.nn.heads import ProductHead
from tropism.supervised.descent import Descent, descend, in_blocks
from tropism.supervised.predictor import Examples, Loss, Predictor, Terms
from tropism.supervised.targets import Cost, Costs

CLOSE = 0.1
"""Two numbers agree if they are this near on the scale of -1..1: a twentieth of their range."""

_UNMASKED = 0.05
_CRITIC_PASSES = 3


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
        if isinstance(leaf, Box)
        else action[..., i]
        for leaf, x, i in pieces
    ]
    return np.concatenate(parts, -1, dtype=np.float32)


class Cloning(Loss):
    """Cross-entropy for discrete parts, and for numbers the Huber loss in units of `CLOSE`.

    A target is an action vector and any mask. A number beyond a bound is no error where the target
    is at that bound. The cross-entropy counts a little without the mask too. Otherwise a tree's
    leaf could name as its first choice an option that is never legal there.
    """

    head: ProductHead

    def __call__(self, outputs: Array, targets: tuple[Array, Array | None]) -> Terms:
        (action, mask), actions = targets, self.head.actions
        free = self.head.given(outputs, jnp.ones(actions.mask_size, bool))
        policy = free if mask is None else self.head.given(outputs, mask)
        loss = miss = jnp.zeros((), jnp.float32)
        parts = zip(actions.leaves, actions.slices, policy.parts, free.parts, strict=True)
        for leaf, piece, part, unmasked in parts:
            wanted, best = action[..., piece], part.mode()
            if isinstance(leaf, Box):
                low, high = (leaf.to_scaled(end).ravel() for end in leaf.bounds[:2])
                low, high = low + 1e-6, high - 1e-6
                beyond = ((wanted <= low) & (best < low)) | ((wanted >= high) & (best > high))
                cost = optax.huber_loss(jnp.where(beyond, 0.0, best - wanted) / CLOSE).sum(-1)
                loss, miss = loss + cost, miss + cost
            else:
                loss -= (1 - _UNMASKED) * part.log_prob(wanted) + _UNMASKED * unmasked.log_prob(
                    wanted
                )
                miss += (best != wanted).sum(-1)
        return {"loss": loss, "miss": miss}


def single_rows(rows: Trajectory, inputs: dict[str, Any], targets: Any) -> Examples:
    """Each real step of `[T, B]` arrays as an example."""
    picked = jax.tree.map(lambda x: x[rows.valid][:, None], (inputs, targets, rows.valid))
    return Examples(*picked)


@jax.jit
def _outputs(predictor: Predictor, block: Examples) -> Array:
    return predictor.output(predictor.features(block))


def _returns_to_go(rows: Any, later: HostArray, discount: float) -> HostArray:
    """Where an episode or a column is cut, `later` stands for the rest."""
    cut = rows.truncated | ~np.append(rows.valid[1:], np.zeros_like(rows.valid[:1]), 0)
    found, total = np.zeros_like(rows.reward), np.zeros(rows.reward.shape[1])
    for t in reversed(range(len(found))):
        rest = np.where(rows.terminated[t], 0.0, np.where(cut[t], later[t], total))
        found[t] = total = rows.reward[t] + discount * rest
    return found


def fitted_critic(
    critic: Critic,
    normalizer: Normalizer,
    rows: Trajectory,
    discount: float,
    descent: Descent,
    random: np.random.Generator,
) -> Critic:
    """The critic regressed on returns-to-go. One pass's values complete the next's cut returns."""
    valid = np.asarray(rows.valid)
    fading = 1 - discount * (1 - float(rows.terminated[valid].mean()))
    later = np.full(valid.shape, rows.reward[valid].mean() / max(fading, 1e-3), np.float32)
    predictor = Predictor(normalizer, critic.backbone, critic.output)
    after = single_rows(rows, rows.next_observation, None)
    for _ in range(_CRITIC_PASSES):
        returns = _returns_to_go(rows, later, discount)
        seen = returns[valid]
        scale = Moments(*(jnp.float32(x) for x in (seen.size, seen.mean(), seen.var())))
        cost = Cost(scale.mean[None], scale.std[None], jnp.float32(1), Static("squared"), ())
        examples = single_rows(rows, rows.observation, [(returns[..., None], valid.astype("f"))])
        predictor, _ = descend(predictor, Costs((cost,)), examples, None, descent, random)
        blocks = in_blocks(functools.partial(_outputs, predictor), after)
        values = np.concatenate([x[:count, 0, 0] for x, count in blocks])
        later[valid] = float(scale.mean) + float(scale.std) * values
    return dataclasses.replace(critic, **predictor.parameters, scale=scale)
