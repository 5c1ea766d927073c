"""Writes a policy as an ONNX file. docs/export.md describes its inputs and outputs."""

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

from tropism.backends.onnx_builder import Builder, Value
from tropism.backends.onnx_ops import translate
from tropism.backends.tracing import Unsupported
from tropism.core.pytrees import consecutive
from tropism.nn.network import Network
from tropism.policy.actor import Actor
from tropism.policy.export.signature import Signature
from tropism.policy.export.verify import verify_onnx
from tropism.spaces.leaf import Leaf
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically


def export(
    actor: Actor, masked: Collection[str], path: Path, *, noisy: bool, valid: bool | None
) -> None:
    if path.is_dir() or path.suffix.lower() == ".safetensors":
        raise TropismError(f"{path} cannot be an ONNX file. Use a name such as policy.onnx.")
    if valid is None:
        valid = bool(masked or actor.normalizer.space.tables) or bool(
            actor.actions.continuous.any()
        )
    signature = Signature(actor, masked, noisy, valid)
    try:
        data = _build_model(signature)
    except Unsupported as error:
        raise TropismError(
            f"The policy uses the JAX primitive {error.args[0]!r} in a way that Tropism cannot "
            "write as ONNX. Rewrite that part of your module; docs/export.md lists what translates."
        ) from None
    with jax.default_matmul_precision("highest"):  # A GPU would round more than the file does.
        verify_onnx(signature, data)
    write_atomically(path, data)


def _build_model(signature: Signature) -> bytes:
    builder, leaves = Builder(), signature.leaves
    actor = jax.device_put(signature.actor)  # A traced index cannot select from a NumPy array.
    fields, checks = [], []
    for leaf in leaves:
        raw = builder.input(leaf.name, leaf.shape, leaf.dtype)
        field, accepted = _translate_leaf(builder, _to_stored, signature, leaf, raw)
        fields.append(field)
        checks.append(accepted)
    tables = _read_tables(builder, signature, checks)
    flags = [builder.input(name, (size,), bool) for name, size in signature.mask_inputs.values()]
    carry, noise = (
        builder.input(name, (size,), np.float32) if size else np.zeros(0, np.float32)
        for name, size in [("carry", signature.carry_size), ("noise", signature.noise_size)]
    )

    def act(carry: Any, noise: Any, *rest: Any) -> tuple[Any, ...]:
        sizes = [len(leaves), len(tables), len(signature.mask_inputs), len(rest)]
        fields, rows, flags, checks = (rest[i] for i in consecutive(sizes))
        mask_inputs = dict(zip(signature.mask_inputs, flags, strict=True))
        by_name = dict(zip(signature.space.tables, rows, strict=True))
        counts = {name: x[:, 0].sum() for name, x in by_name.items()}
        parts = signature.observed_masks([*fields]) | mask_inputs
        mask, legal = signature.joint_mask(parts, counts, jnp)
        checks = *checks, legal
        if signature.carry_size:
            carry, checks = _replace_invalid(carry, jnp.isfinite(carry), 0.0, checks)
        if signature.noise_size:
            noise, checks = _replace_invalid(noise, (noise > 0) & (noise < 1), 0.5, checks)
        by_name |= {leaf.name: x for leaf, x in zip(leaves, fields, strict=True)}
        by_name |= {x.name: jnp.zeros(x.shape, x.storage) for x in signature.space.added}
        observation = {name: x[None] for name, x in by_name.items()}
        noise = noise[None] if signature.noise_size else None
        before = carry
        carry, (action,), _ = actor.act(carry[None], observation, mask[None], noise)
        action = actor.executed(before, action)
        action, checks = _replace_invalid(action, jnp.isfinite(action), 0.0, checks)
        pieces = (action[piece] for piece in signature.actions.slices)
        return carry[0], functools.reduce(jnp.logical_and, checks), *pieces

    carry, valid, *parts = translate(builder, act, carry, noise, *fields, *tables, *flags, *checks)
    outputs = []
    for leaf, part in zip(signature.actions.leaves, parts, strict=True):
        values = _translate_leaf(builder, _to_user, signature, leaf, part.reshape(leaf.shape))
        outputs.append(values if leaf is signature.actions.pair else values[0])
    by_part = signature.actions.by_part(outputs)
    for leaf in signature.actions.parts:
        builder.output(leaf.name, by_part[leaf])
    if signature.carry_size:
        builder.output("next_carry", carry)
    if signature.valid:
        builder.output("valid", valid)
    problem = Problem(signature.space, signature.actions, 1)
    settings = Network(**problem.reading).to_json()
    properties = {
        "observation_space": json.dumps(signature.space.to_json()),
        "action_space": json.dumps(signature.actions.to_json()),
        "reading": json.dumps({x: settings[x] for x in problem.reading}),
        "masked": json.dumps(sorted(signature.masked)),
    }
    version = metadata.version("tropism")
    model = builder.model(properties, producer_name="tropism", producer_version=version)
    return model.SerializeToString()


def _read_tables(builder: Builder, signature: Signature, checks: list[Value]) -> list[Value]:
    """Add the inputs of the sets whose size varies. Return their tables, and extend `checks`."""
    present: dict[str | None, Value] = {None: np.ones(1, bool)}
    names = ", ".join(f"rows{i}" for i in range(len(signature.tables)))
    tables = []
    for inputs, rows in zip(signature.tables, jax.export.symbolic_shape(names), strict=True):
        name, rows = inputs.table.name, rows if inputs.arrays else 2
        count = builder.cast(builder.input(inputs.count, (), np.int64), np.int32)
        raw = {
            key: builder.padded_input(key, f"items.{name}", (rows, *shape), dtype)
            for key, (shape, dtype) in inputs.arrays.items()
        }
        present[name], valid = translate(
            builder, functools.partial(inputs.presence, rows=rows), count
        )
        checks.append(valid)
        columns = [builder.cast(raw[inputs.index], np.int32)] if inputs.index else []
        for leaf in inputs.table.leaves:
            values = raw[leaf.name], present[name]
            column, valid = _translate_leaf(builder, _to_stored, signature, leaf, *values)
            columns.append(column)
            checks.append(valid)
        flags = present[name], present[inputs.outer]
        table, valid = translate(builder, inputs.assemble, *flags, *columns)
        tables.append(table)
        checks.append(valid)
    return tables


def _to_stored(signature: Signature, leaf: Leaf, x: Any, present: Any = None) -> tuple[Any, Any]:
    """Return a field's stored form, with invalid floats replaced by the mean, and its validity.

    With `present`, the field has a first axis of items, and only those that are present count.
    """
    accepted = leaf.accepts(x)
    if leaf.dtype.kind == "f":
        scaling = signature.scalings[leaf.name]
        x = jnp.where(accepted, x, np.asarray(0 if scaling is None else scaling.mean, x.dtype))
    if present is not None:
        accepted |= ~jnp.expand_dims(present, range(1, x.ndim))
    return leaf.stored(x).astype(leaf.storage), jnp.all(accepted)


def _to_user(signature: Signature, leaf: Any, x: Any) -> Any:
    x = x.astype(float if leaf.continuous else int)
    if leaf.name == getattr(signature.actions.pair, "name", None):
        indices = zip(leaf.halves, leaf.indices(x), strict=True)
        return [_to_user(signature, half, index) for half, index in indices]
    return leaf.to_user(x, signature.actor.scaled).astype(leaf.dtype)


def _translate_leaf(
    builder: Builder, function: Callable[..., Any], signature: Signature, leaf: Leaf, *x: Value
) -> list[Value]:
    """Translate a function of one leaf, in 64 bits only if float32 cannot hold the leaf's dtype.

    JAX caches the precision at which it first converts a NumPy array, so the leaf is copied.
    """
    with jax.enable_x64(leaf.dtype.name not in ("float16", "float32")):
        return translate(builder, functools.partial(function, signature, copy.deepcopy(leaf)), *x)


def _replace_invalid(x: Any, valid: Any, fill: float, checks: tuple[Any, ...]) -> tuple[Any, Any]:
    return jnp.where(valid, x, fill), (*checks, valid.all())
