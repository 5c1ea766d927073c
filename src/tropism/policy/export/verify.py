"""Checks that an exported policy acts as the original does."""

import numpy as np
import onnxruntime

from tropism.core.flattened import Flattened
from tropism.core.types import HostArray
from tropism.policy.export.signature import Signature
from tropism.policy.host import HostActor
from tropism.utils.errors import TropismError

TOLERANCE = 1e-4
"""Of a number's range."""


_EPISODES, _STEPS = 16, 32


_NEAR_TIES = 2
"""How often in the trial a part of the action may differ. Rounding can tip a tie."""


def verify_onnx(signature: Signature, data: bytes) -> None:
    """Play made-up episodes with the file and with the policy, each with its own memory."""
    actions, options = signature.actions, onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no narrower base.
        raise TropismError(f"ONNX Runtime cannot run this policy: {error}") from None
    policy = HostActor(Flattened.of(signature.actor), _EPISODES, noisy=signature.noise_size > 0)
    ours = np.zeros((_EPISODES, policy.carry_size), np.float32)
    theirs = {"carry": ours[:, : signature.carry_size]} if signature.carry_size else {}
    random, wrong = np.random.default_rng(0), dict.fromkeys(actions.leaves, 0)
    for _ in range(_STEPS):
        feed, mask = _random_inputs(signature, random)
        fields = [
            np.array([leaf.read(x) for x in feed[leaf.name]], leaf.storage)
            for leaf in signature.space.leaves
        ]
        ours, action = policy(ours, fields, mask, feed.get("noise"))
        outputs = session.run(None, feed | theirs)
        theirs = dict.fromkeys(theirs, outputs[-1 - signature.valid])
        expected = actions.to_user(action, signature.actor.scaled)
        for leaf, a, b in zip(actions.leaves, expected, outputs, strict=False):
            close = abs(a.astype(leaf.dtype).astype(float) - b) <= leaf.tolerance(a, TOLERANCE)
            wrong[leaf] += int((~close.reshape(_EPISODES, -1).all(1)).sum())
            wrong[leaf] += _NEAR_TIES * (not np.isfinite(b).all())
    if sum(wrong.values()) > _NEAR_TIES:
        raise TropismError(
            f"In ONNX Runtime, {max(wrong, key=wrong.__getitem__).name} differs from the policy's, "
            "so nothing was written. The policy may amplify rounding errors; if you have no module "
            "of your own, please report this."
        )


def _random_inputs(
    signature: Signature, random: np.random.Generator
) -> tuple[dict[str, HostArray], HostArray]:
    """Inputs for one step of each episode, like those of training, and the whole mask."""
    feed = {}
    for leaf in signature.space.leaves:
        values = leaf.random_values(random, _EPISODES, signature.actor.normalizer.scaling(leaf))
        feed[leaf.name] = values.astype(leaf.dtype)
    for name, size in signature.mask_inputs.values():
        feed[name] = random.random((_EPISODES, size)) < 0.7
    if signature.noise_size:
        feed["noise"] = random.uniform(1e-6, 1, (_EPISODES, signature.noise_size)).astype("f")
    rows = []
    for i in range(_EPISODES):
        parts = signature.observed_masks(
            [feed[leaf.name][i] for leaf in signature.space.leaves], np
        )
        parts |= {part: feed[name][i] for part, (name, _) in signature.mask_inputs.items()}
        rows.append(signature.joint_mask(parts, np)[0])
    return feed, np.stack(rows)
