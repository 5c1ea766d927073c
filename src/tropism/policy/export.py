"""The whole policy as an ONNX file. docs/export.md describes its inputs and outputs."""

import copy
import functools
import json
from collections.abc import Callable, Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from tropism.core import masks
from tropism.core.bare import Bare
from tropism.core.errors import TropismError
from tropism.core.leaves import Box, Choice, HostArray, Leaf
from tropism.core.spaces import MASK_KEY
from tropism.core.writing import write_atomically
from tropism.graph.in_onnx import translate
from tropism.graph.onnx_builder import Builder, Value
from tropism.graph.tracing import Unsupported
from tropism.policy.actor import Actor
from tropism.policy.host import HostActor

TOLERANCE = 1e-4
"""Of a number's range."""

_EPISODES, _STEPS = 16, 32
_NEAR_TIES = 2
"""How often in the trial a part of the action may differ. Rounding can tip a tie."""


def export(actor: Actor, masked: Collection[str], path: Path, *, noisy: bool) -> None:
    if path.is_dir() or path.suffix.lower() == ".safetensors":
        raise TropismError(f"{path} is no name for an ONNX file. Give one such as policy.onnx.")
    interface = _Interface(actor, masked, noisy)
    try:
        data = interface.model()
    except Unsupported as error:
        raise TropismError(
            f"The policy uses the JAX primitive {error.args[0]!r} in a way that Tropism cannot "
            "write as ONNX. Express that part of your module otherwise; docs/export.md lists what "
            "translates."
        ) from None
    _require_same(interface, data)
    write_atomically(path, data)


def _at_own_precision(
    builder: Builder, leaf: Leaf, function: Callable[[Leaf, Any], Any], value: Value
) -> Value:
    """A file needs 64-bit numbers only at the leaves whose own type float32 cannot hold.

    JAX remembers the precision at which it first met a NumPy array, so it is shown a copy.
    """
    with jax.enable_x64(leaf.dtype.name not in ("float16", "float32")):
        return translate(builder, functools.partial(function, copy.deepcopy(leaf)), value)[0]


class _Interface:
    """What the file takes and gives."""

    def __init__(self, actor: Actor, masked: Collection[str], noisy: bool) -> None:
        self.actor, self.space, self.actions = actor, actor.normalizer.space, actor.actions
        self.masked = masked
        self.carry_size = actor.carry_size if noisy else actor.backbone.carry_size
        self.noise_size = actor.noise_size * noisy
        observed = jax.eval_shape(self.observed_masks, list(self.space.zeros().values()))
        self.mask_inputs = {
            leaf.name: (MASK_KEY + leaf.name.removeprefix(self.actions.name), leaf.mask_size)
            for leaf in self.actions.leaves
            if leaf.name in masked and leaf.name not in observed
        }

    def observed_masks(self, fields: list[Any], xp: Any = jnp) -> dict[str, Any]:
        """The masks that are fields of the observation, and so need no input of their own."""
        mask = masks.find_mask(self.space.join(fields), None) if self.space.nested else None
        return masks.split_mask(self.actions, mask, xp)

    def model(self) -> bytes:
        builder, actor, leaves = Builder(), self.actor, self.space.leaves
        fields = []
        for leaf in leaves:
            raw = builder.input(leaf.name, leaf.shape, leaf.dtype)
            fields.append(_at_own_precision(builder, leaf, lambda leaf, x: leaf.trace(x)[0], raw))
        flags = [builder.input(name, (size,), bool) for name, size in self.mask_inputs.values()]
        carry, noise = (
            builder.input(name, (size,), np.float32) if size else np.zeros(0, np.float32)
            for name, size in [("carry", self.carry_size), ("noise", self.noise_size)]
        )

        def act(carry: Any, noise: Any, *rest: Any) -> tuple[Any, ...]:
            fields, flags = rest[: len(leaves)], rest[len(leaves) :]
            parts = dict(zip(self.mask_inputs, flags, strict=True))
            mask = masks.join_mask(self.actions, self.observed_masks([*fields]) | parts, jnp)
            observation = {leaf.name: x[None] for leaf, x in zip(leaves, fields, strict=True)}
            noise = noise[None] if self.noise_size else None
            carry, action, _ = actor.act(carry[None], observation, mask[None], noise)
            return carry[0], *(action[0, piece] for piece in self.actions.slices)

        carry, *parts = translate(builder, act, carry, noise, *fields, *flags)
        for leaf, part in zip(self.actions.leaves, parts, strict=True):
            part = _at_own_precision(builder, leaf, self._in_user_units, part.reshape(leaf.shape))
            builder.output(leaf.name, part)
        if self.carry_size:
            builder.output("next_carry", carry)
        about = {
            "observation_space": json.dumps(self.space.to_json()),
            "action_space": json.dumps(self.actions.to_json()),
            "masked": json.dumps(sorted(self.masked)),
        }
        version = metadata.version("tropism")
        model = builder.model(about, producer_name="tropism", producer_version=version)
        return model.SerializeToString()

    def _in_user_units(self, leaf: Leaf, x: Any) -> Any:
        x = x.astype(float if isinstance(leaf, Box) else int)
        return leaf.to_user(x, self.actor.scaled).astype(leaf.dtype)

    def draw(self, random: np.random.Generator) -> tuple[dict[str, HostArray], HostArray]:
        """Inputs for one step of each episode, like those of training, and the whole mask."""
        feed = {leaf.name: self._field(leaf, random) for leaf in self.space.leaves}
        for name, size in self.mask_inputs.values():
            feed[name] = random.random((_EPISODES, size)) < 0.7
        if self.noise_size:
            feed["noise"] = random.uniform(1e-6, 1, (_EPISODES, self.noise_size)).astype("f")
        rows = []
        for i in range(_EPISODES):
            parts = self.observed_masks([feed[leaf.name][i] for leaf in self.space.leaves], np)
            parts |= {part: feed[name][i] for part, (name, _) in self.mask_inputs.items()}
            rows.append(masks.join_mask(self.actions, parts))
        return feed, np.stack(rows)

    def _field(self, leaf: Leaf, random: np.random.Generator) -> HostArray:
        shape = _EPISODES, *leaf.shape
        if isinstance(leaf, Choice):
            return (leaf.start + random.integers(leaf.counts, size=shape)).astype(leaf.dtype)
        if not isinstance(leaf, Box):
            return (random.random(shape) < 0.7).astype(leaf.dtype)
        x, moments = random.normal(size=shape), self.actor.normalizer.statistics.get(leaf.name)
        if moments is not None:
            x = np.asarray(moments.mean) + np.asarray(moments.std) * x
        return leaf.to_user(x, scaled=moments is None).astype(leaf.dtype)


def _require_same(interface: _Interface, data: bytes) -> None:
    """Play made-up episodes with the file and with the policy, each with its own memory."""
    actions, options = interface.actions, onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no narrower base.
        raise TropismError(f"ONNX Runtime cannot run this policy: {error}") from None
    policy = HostActor(Bare.of(interface.actor), _EPISODES, noisy=interface.noise_size > 0)
    ours = np.zeros((_EPISODES, policy.carry_size), np.float32)
    theirs = {"carry": ours[:, : interface.carry_size]} if interface.carry_size else {}
    random, wrong = np.random.default_rng(0), dict.fromkeys(actions.leaves, 0)
    for _ in range(_STEPS):
        feed, mask = interface.draw(random)
        fields = [
            np.array([leaf.read(x) for x in feed[leaf.name]], leaf.storage)
            for leaf in interface.space.leaves
        ]
        ours, action = policy(ours, fields, mask, feed.get("noise"))
        outputs = session.run(None, feed | theirs)
        theirs = dict.fromkeys(theirs, outputs[-1])
        expected = actions.to_user(action, interface.actor.scaled)
        for leaf, a, b in zip(actions.leaves, expected, outputs, strict=False):
            close = abs(a.astype(leaf.dtype).astype(float) - b) <= _tolerance(leaf, a)
            wrong[leaf] += int((~close.reshape(_EPISODES, -1).all(1)).sum())
            wrong[leaf] += _NEAR_TIES * (not np.isfinite(b).all())
    if sum(wrong.values()) > _NEAR_TIES:
        raise TropismError(
            f"In ONNX Runtime, {max(wrong, key=wrong.__getitem__).name} differs from the policy's, "
            "so nothing was written. The policy may amplify rounding errors; if you have no module "
            "of your own, please report this."
        )


def _tolerance(leaf: Leaf, expected: HostArray) -> Any:
    """An unbounded number has its own size for a range. A number may also be rounded otherwise."""
    if not isinstance(leaf, Box):
        return 0
    span = leaf.space.high.astype(float) - leaf.space.low if leaf.bounded else 2 + abs(expected)
    rounding = 0 if leaf.whole else np.finfo(leaf.dtype).eps * abs(expected)
    return TOLERANCE * span + rounding
