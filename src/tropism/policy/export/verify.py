"""Checks that an exported policy acts as the original does."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from tropism.core.jit_arguments import Flattened
from tropism.core.types import HostArray
from tropism.policy.export.signature import Signature
from tropism.policy.host import HostActor
from tropism.spaces.capacity import concatenate_padded
from tropism.utils.errors import TropismError

TOLERANCE = 1e-4
"""The largest accepted error in a continuous action, as a share of its range."""
EPISODES, _STEPS = 16, 32
_MAX_MISMATCHES = 2
"""How often a part of the action may differ during the check, since rounding can break a tie."""

Arrays = dict[str, HostArray]
"""Inputs or outputs by name, with a first axis of episodes."""


class Step(NamedTuple):
    """One step of all the episodes, as the policy itself takes it."""

    inputs: Arrays
    actions: Arrays
    legal: HostArray
    """Whether the masks leave each part of the action an option."""


def record_episodes(signature: Signature) -> list[Step]:
    """Run the policy on random episodes, whose inputs are like those of training."""
    actions, space = signature.actions, signature.space
    policy = HostActor(Flattened.of(signature.actor), EPISODES, noisy=signature.noise_size > 0)
    carry = np.zeros((EPISODES, policy.carry_size), np.float32)
    rng, steps = np.random.default_rng(0), []
    for _ in range(_STEPS):
        feed, mask, legal = _random_inputs(signature, rng)
        fields = {
            x.name: np.array([*map(x.read, feed[x.name])], x.storage) for x in signature.leaves
        }
        for inputs in signature.tables:
            rows = [inputs.stored(feed, i)[None] for i in range(EPISODES)]
            fields[inputs.table.name] = concatenate_padded(rows)
        fields |= {x.name: np.zeros((EPISODES, *x.shape), x.storage) for x in space.added}
        before = carry
        carry, action = policy(before, space.arrays(fields), mask, feed.get("noise"))
        action = policy.executed(before, action)
        by_leaf = zip(actions.leaves, actions.to_user(action, signature.actor.scaled), strict=True)
        by_part = actions.by_part(x.T if leaf is actions.pair else x for leaf, x in by_leaf)
        wanted = {x.name: by_part[x].astype(signature.dtype(x)) for x in actions.parts}
        steps.append(Step(feed, wanted, legal))
    return steps


def require_same_actions(
    signature: Signature, steps: list[Step], outputs: Iterable[Arrays], where: str
) -> None:
    """Raise unless the outputs of an exported policy are the recorded ones."""
    actions = signature.actions
    misses = dict.fromkeys([*(leaf.name for leaf in actions.parts), "valid"], 0)
    for step, found in zip(steps, outputs, strict=True):
        # With nothing to point at, a sample depends on the padding. A policy refuses that input.
        counts = step.legal | (not (actions.pointers and signature.noise_size))
        for leaf in actions.parts:
            wanted, actual = step.actions[leaf.name].astype(float), found[leaf.name]
            close = abs(wanted - actual) <= leaf.tolerance(wanted, TOLERANCE)
            misses[leaf.name] += int((counts & ~close.reshape(EPISODES, -1).all(1)).sum())
            misses[leaf.name] += 0 if np.isfinite(actual).all() else _MAX_MISMATCHES
        misses["valid"] += int((found.get("valid", step.legal) != step.legal).sum())
    if sum(misses.values()) > _MAX_MISMATCHES:
        raise TropismError(
            f"{where}, {max(misses, key=misses.__getitem__)} differs from the policy's, so nothing "
            "was written. The policy may amplify rounding errors; if you have no module of your "
            "own, please report this."
        )


def _random_inputs(
    signature: Signature, rng: Generator
) -> tuple[dict[str, HostArray], HostArray, HostArray]:
    """Return a random step's inputs for each episode, the joint masks, and which are legal."""
    feed = {}
    for leaf in signature.leaves:
        values = leaf.random_values(rng, EPISODES, signature.scalings[leaf.name])
        feed[leaf.name] = values.astype(leaf.dtype).astype(signature.dtype(leaf))
    for inputs in signature.tables:
        feed |= inputs.random(rng, signature.scalings, feed, EPISODES)
    for name, size in signature.mask_inputs.values():
        feed[name] = rng.random((EPISODES, size)) < 0.7
    if signature.noise_size:
        feed["noise"] = rng.uniform(1e-6, 1, (EPISODES, signature.noise_size)).astype("f")
    masks = []
    for i in range(EPISODES):
        fields = [feed[leaf.name][i] for leaf in signature.leaves]
        parts = signature.observed_masks(fields, np)
        parts |= {part: feed[name][i] for part, (name, _) in signature.mask_inputs.items()}
        counts = {x.table.name: feed[x.count][i] for x in signature.tables}
        masks.append(signature.joint_mask(parts, counts, np))
    return feed, np.stack([x for x, _ in masks]), np.array([np.all(x) for _, x in masks])
