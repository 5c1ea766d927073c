"""Checks that an exported policy acts as the original does."""

import numpy as np
import onnxruntime
from numpy.random import Generator

from tropism.core.jit_arguments import Flattened
from tropism.core.types import HostArray
from tropism.policy.export.signature import Signature
from tropism.policy.host import HostActor
from tropism.spaces.capacity import concatenate_padded
from tropism.utils.errors import TropismError

TOLERANCE = 1e-4
"""The largest accepted error in a continuous action, as a share of its range."""
_EPISODES, _STEPS = 16, 32
_MAX_MISMATCHES = 2
"""How often a part of the action may differ during the check, since rounding can break a tie."""


def verify_onnx(signature: Signature, data: bytes) -> None:
    """Compare the file's actions with the policy's on random episodes, each with its own carry."""
    actions, options = signature.actions, onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise TropismError(f"ONNX Runtime cannot run this policy: {error}") from None
    policy = HostActor(Flattened.of(signature.actor), _EPISODES, noisy=signature.noise_size > 0)
    carry = np.zeros((_EPISODES, policy.carry_size), np.float32)
    onnx_carry = {"carry": carry[:, : signature.carry_size]} if signature.carry_size else {}
    rng, misses = np.random.default_rng(0), dict.fromkeys(actions.parts, 0)
    space = signature.space
    for _ in range(_STEPS):
        feed, mask, legal = _random_inputs(signature, rng)
        # With nothing to point at, a sample depends on the padding. A policy refuses that input.
        counts = legal | (not (actions.pointers and signature.noise_size))
        fields = {
            x.name: np.array([*map(x.read, feed[x.name])], x.storage) for x in signature.leaves
        }
        for inputs in signature.tables:
            rows = [inputs.stored(feed, i)[None] for i in range(_EPISODES)]
            fields[inputs.table.name] = concatenate_padded(rows)
        fields |= {x.name: np.zeros((_EPISODES, *x.shape), x.storage) for x in space.added}
        before = carry
        carry, action = policy(before, space.arrays(fields), mask, feed.get("noise"))
        action = policy.executed(before, action)
        outputs = session.run(None, feed | onnx_carry)
        onnx_carry = dict.fromkeys(onnx_carry, outputs[-2 if signature.valid else -1])
        by_leaf = zip(actions.leaves, actions.to_user(action, signature.actor.scaled), strict=True)
        expected = actions.by_part(x.T if leaf is actions.pair else x for leaf, x in by_leaf)
        for leaf, actual in zip(actions.parts, outputs, strict=False):
            wanted = expected[leaf]
            difference = abs(wanted.astype(leaf.dtype).astype(float) - actual)
            close = difference <= leaf.tolerance(wanted, TOLERANCE)
            misses[leaf] += int((counts & ~close.reshape(_EPISODES, -1).all(1)).sum())
            misses[leaf] += 0 if np.isfinite(actual).all() else _MAX_MISMATCHES
    if sum(misses.values()) > _MAX_MISMATCHES:
        raise TropismError(
            f"In ONNX Runtime, {max(misses, key=misses.__getitem__).name} differs from the "
            "policy's, so nothing was written. The policy may amplify rounding errors; if you have "
            "no module of your own, please report this."
        )


def _random_inputs(
    signature: Signature, rng: Generator
) -> tuple[dict[str, HostArray], HostArray, HostArray]:
    """Return a random step's inputs for each episode, the joint masks, and which are legal."""
    feed = {}
    for leaf in signature.leaves:
        values = leaf.random_values(rng, _EPISODES, signature.scalings[leaf.name])
        feed[leaf.name] = values.astype(leaf.dtype)
    for inputs in signature.tables:
        feed |= inputs.random(rng, signature.scalings, feed, _EPISODES)
    for name, size in signature.mask_inputs.values():
        feed[name] = rng.random((_EPISODES, size)) < 0.7
    if signature.noise_size:
        feed["noise"] = rng.uniform(1e-6, 1, (_EPISODES, signature.noise_size)).astype("f")
    masks = []
    for i in range(_EPISODES):
        fields = [feed[leaf.name][i] for leaf in signature.leaves]
        parts = signature.observed_masks(fields, np)
        parts |= {part: feed[name][i] for part, (name, _) in signature.mask_inputs.items()}
        counts = {x.table.name: feed[x.count][i] for x in signature.tables}
        masks.append(signature.joint_mask(parts, counts, np))
    return feed, np.stack([x for x, _ in masks]), np.array([np.all(x) for _, x in masks])
