"""The whole policy as an ONNX file. docs/export.md describes its inputs and outputs."""

import copy
import functools
import json
import math
from collections.abc import Callable, Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from tropism.backends.onnx_builder import Builder, Value
from tropism.backends.onnx_ops import translate
from tropism.backends.tracing import Unsupported
from tropism.core.flat import consecutive
from tropism.core.flattened import Flattened
from tropism.core.types import HostArray
from tropism.policy.actor import Actor
from tropism.policy.host import HostActor
from tropism.spaces import masks
from tropism.spaces.leaf import BoxLeaf, DiscreteLeaf, Leaf
from tropism.spaces.space import MASK_KEY, ActionSpace
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically

TOLERANCE = 1e-4
"""Of a number's range."""

_EPISODES, _STEPS = 16, 32
_NEAR_TIES = 2
"""How often in the trial a part of the action may differ. Rounding can tip a tie."""


def export(
    actor: Actor, masked: Collection[str], path: Path, *, noisy: bool, valid: bool | None
) -> None:
    if path.is_dir() or path.suffix.lower() == ".safetensors":
        raise TropismError(f"{path} is no name for an ONNX file. Give one such as policy.onnx.")
    if valid is None:
        valid = bool(masked) or any(isinstance(leaf, BoxLeaf) for leaf in actor.actions.leaves)
    interface = _Interface(actor, masked, noisy, valid)
    try:
        data = interface.model()
    except Unsupported as error:
        raise TropismError(
            f"The policy uses the JAX primitive {error.args[0]!r} in a way that Tropism cannot "
            "write as ONNX. Express that part of your module otherwise; docs/export.md lists what "
            "translates."
        ) from None
    with jax.default_matmul_precision("highest"):  # A GPU would round more than the file does.
        _require_same(interface, data)
    write_atomically(path, data)


def _at_own_precision(
    builder: Builder, leaf: Leaf, function: Callable[[Leaf, Any], Any], value: Value
) -> list[Value]:
    """A file needs 64-bit numbers only at the leaves whose own type float32 cannot hold.

    JAX remembers the precision at which it first met a NumPy array, so it is shown a copy.
    """
    with jax.enable_x64(leaf.dtype.name not in ("float16", "float32")):
        return translate(builder, functools.partial(function, copy.deepcopy(leaf)), value)


class _Interface:
    """What the file takes and gives."""

    def __init__(self, actor: Actor, masked: Collection[str], noisy: bool, valid: bool) -> None:
        self.actor, self.space, self.actions = actor, actor.normalizer.space, actor.actions
        self.masked, self.valid = masked, valid
        self._scalings = {x.name: actor.normalizer.scaling(x) for x in self.space.leaves}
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
        fields, checks = [], []
        for leaf in leaves:
            raw = builder.input(leaf.name, leaf.shape, leaf.dtype)
            field, accepted = _at_own_precision(builder, leaf, self._stored, raw)
            fields.append(field)
            checks.append(accepted)
        flags = [builder.input(name, (size,), bool) for name, size in self.mask_inputs.values()]
        carry, noise = (
            builder.input(name, (size,), np.float32) if size else np.zeros(0, np.float32)
            for name, size in [("carry", self.carry_size), ("noise", self.noise_size)]
        )

        def act(carry: Any, noise: Any, *rest: Any) -> tuple[Any, ...]:
            fields, checks, flags = (rest[i] for i in consecutive([len(leaves)] * 2 + [len(rest)]))
            parts = self.observed_masks([*fields]) | dict(zip(self.mask_inputs, flags, strict=True))
            mask, legal = _with_an_option(self.actions, masks.join_mask(self.actions, parts, jnp))
            checks = *checks, legal
            if self.carry_size:
                carry, checks = _mended(carry, jnp.isfinite(carry), 0.0, checks)
            if self.noise_size:
                noise, checks = _mended(noise, (noise > 0) & (noise < 1), 0.5, checks)
            observation = {leaf.name: x[None] for leaf, x in zip(leaves, fields, strict=True)}
            noise = noise[None] if self.noise_size else None
            carry, (action,), _ = actor.act(carry[None], observation, mask[None], noise)
            action, checks = _mended(action, jnp.isfinite(action), 0.0, checks)
            pieces = (action[piece] for piece in self.actions.slices)
            return carry[0], functools.reduce(jnp.logical_and, checks), *pieces

        carry, valid, *parts = translate(builder, act, carry, noise, *fields, *checks, *flags)
        for leaf, part in zip(self.actions.leaves, parts, strict=True):
            part = part.reshape(leaf.shape)
            builder.output(leaf.name, *_at_own_precision(builder, leaf, self._in_user_units, part))
        if self.carry_size:
            builder.output("next_carry", carry)
        if self.valid:
            builder.output("valid", valid)
        about = {
            "observation_space": json.dumps(self.space.to_json()),
            "action_space": json.dumps(self.actions.to_json()),
            "masked": json.dumps(sorted(self.masked)),
        }
        version = metadata.version("tropism")
        model = builder.model(about, producer_name="tropism", producer_version=version)
        return model.SerializeToString()

    def _stored(self, leaf: Leaf, x: Any) -> tuple[Any, Any]:
        """A field's stored form, with the mean in the place of a bad number, and if it was good."""
        accepted = leaf.accepts(x)
        if leaf.dtype.kind == "f":
            scaling = self._scalings[leaf.name]
            x = jnp.where(accepted, x, np.asarray(0 if scaling is None else scaling.mean, x.dtype))
        return leaf.trace(x)[0], jnp.all(accepted)

    def _in_user_units(self, leaf: Leaf, x: Any) -> Any:
        x = x.astype(float if isinstance(leaf, BoxLeaf) else int)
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
            rows.append(_with_an_option(self.actions, masks.join_mask(self.actions, parts), np)[0])
        return feed, np.stack(rows)

    def _field(self, leaf: Leaf, random: np.random.Generator) -> HostArray:
        shape = _EPISODES, *leaf.shape
        if isinstance(leaf, DiscreteLeaf):
            return (leaf.start + random.integers(leaf.counts, size=shape)).astype(leaf.dtype)
        if not isinstance(leaf, BoxLeaf):
            return (random.random(shape) < 0.7).astype(leaf.dtype)
        x, scaling = random.normal(size=shape), self._scalings[leaf.name]
        if scaling is not None:
            x = scaling.mean + np.asarray(scaling.scale) * x
        x = leaf.to_user(x, scaled=scaling is None)
        if leaf.missing is not None and (leaf.dtype.kind == "f" or math.isfinite(leaf.missing)):
            x = np.where(random.random(shape) < 0.2, leaf.missing, x)
        return x.astype(leaf.dtype)


def _with_an_option(actions: ActionSpace, mask: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The mask with all of a part's options legal if none was, and whether it is unchanged."""
    stuck = masks.dead_ends(actions, mask)
    if not stuck:
        return mask, True
    pieces = zip(actions.leaves, actions.mask_slices, strict=True)
    flags = [mask[piece] | stuck.get(leaf.name, False) for leaf, piece in pieces if leaf.mask_size]
    return xp.concatenate(flags), ~functools.reduce(xp.logical_or, stuck.values())


def _mended(x: Any, good: Any, neutral: float, checks: tuple[Any, ...]) -> tuple[Any, Any]:
    return jnp.where(good, x, neutral), (*checks, good.all())


def _require_same(interface: _Interface, data: bytes) -> None:
    """Play made-up episodes with the file and with the policy, each with its own memory."""
    actions, options = interface.actions, onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no narrower base.
        raise TropismError(f"ONNX Runtime cannot run this policy: {error}") from None
    policy = HostActor(Flattened.of(interface.actor), _EPISODES, noisy=interface.noise_size > 0)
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
        theirs = dict.fromkeys(theirs, outputs[-1 - interface.valid])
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
    if not isinstance(leaf, BoxLeaf):
        return 0
    span = leaf.space.high.astype(float) - leaf.space.low if leaf.bounded else 2 + abs(expected)
    rounding = 0 if leaf.whole else np.finfo(leaf.dtype).eps * abs(expected)
    return TOLERANCE * span + rounding
