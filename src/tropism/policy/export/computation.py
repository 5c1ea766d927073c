"""The computation from raw inputs to legal actions, which every format of export translates."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from tropism.backends.tracing import Unsupported
from tropism.core.pytrees import consecutive
from tropism.policy.export.precision import rounded_inwards
from tropism.policy.export.signature import Signature
from tropism.policy.export.tables import TableInputs
from tropism.spaces.leaf import Leaf
from tropism.utils.errors import TropismError


class Writer(Protocol):
    """A format of export. Its values have a shape and a dtype, and are otherwise its own."""

    format: str

    def input(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any: ...

    def rows(self, table: TableInputs) -> Any:
        """Return the number of rows of a table, one of which is always padding."""

    def item_input(self, name: str, table: TableInputs, shape: tuple[int, ...], dtype: Any) -> Any:
        """Add an input that has this shape for each item, and return it with all `rows`."""

    def cast(self, value: Any, dtype: Any) -> Any: ...

    def translate(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        """Apply a JAX function to values and NumPy constants, and flatten its results."""


def write_policy(signature: Signature, writer: Writer) -> dict[str, Any]:
    """Return the outputs by name: each part of the action, any `next_carry`, and `valid`."""
    try:
        return _write_policy(signature, writer)
    except Unsupported as error:
        raise TropismError(
            f"The policy uses the JAX primitive {error.args[0]!r} in a way that Tropism cannot "
            f"write as {writer.format}. Rewrite that part of your module; docs/export.md lists "
            "what translates."
        ) from None


def _write_policy(signature: Signature, writer: Writer) -> dict[str, Any]:
    leaves = signature.leaves
    actor = jax.device_put(signature.actor)  # A traced index cannot select from a NumPy array.
    fields, checks = [], []
    for leaf in leaves:
        raw = writer.input(leaf.name, leaf.shape, signature.dtype(leaf))
        field, accepted = _translate_leaf(writer, _to_stored, signature, leaf, raw)
        fields.append(field)
        checks.append(accepted)
    tables = _read_tables(writer, signature, checks)
    flags = [writer.input(name, (size,), bool) for name, size in signature.mask_inputs.values()]
    carry, noise = (
        writer.input(name, (size,), np.float32) if size else np.zeros(0, np.float32)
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

    carry, valid, *parts = writer.translate(act, carry, noise, *fields, *tables, *flags, *checks)
    actions = []
    for leaf, part in zip(signature.actions.leaves, parts, strict=True):
        values = _translate_leaf(writer, _to_user, signature, leaf, part)
        actions.append(values if leaf is signature.actions.pair else values[0])
    by_part = signature.actions.by_part(actions)
    outputs = {leaf.name: by_part[leaf] for leaf in signature.actions.parts}
    return outputs | ({"next_carry": carry} if signature.carry_size else {}) | {"valid": valid}


def _read_tables(writer: Writer, signature: Signature, checks: list[Any]) -> list[Any]:
    """Add the inputs of the sets whose size varies. Return their tables, and extend `checks`."""
    present: dict[str | None, Any] = {None: np.ones(1, bool)}
    tables = []
    for inputs in signature.tables:
        name, rows = inputs.table.name, writer.rows(inputs) if inputs.arrays else 2
        count = writer.cast(writer.input(inputs.count, (), inputs.index_dtype), np.int32)
        raw = {key: writer.item_input(key, inputs, *kind) for key, kind in inputs.arrays.items()}
        present[name], valid = writer.translate(
            functools.partial(inputs.presence, rows=rows), count
        )
        checks.append(valid)
        columns = [writer.cast(raw[inputs.index], np.int32)] if inputs.index else []
        for leaf in inputs.table.leaves:
            values = raw[leaf.name], present[name]
            column, valid = _translate_leaf(writer, _to_stored, signature, leaf, *values)
            columns.append(column)
            checks.append(valid)
        flags = present[name], present[inputs.outer]
        table, valid = writer.translate(inputs.assemble, *flags, *columns)
        tables.append(table)
        checks.append(valid)
    return tables


def _to_stored(signature: Signature, leaf: Leaf, x: Any, present: Any = None) -> tuple[Any, Any]:
    """Return a field's stored form, with invalid floats replaced by the mean, and its validity.

    With `present`, the field has a first axis of items, and only those that are present count.
    """
    accepted = leaf.accepts(x)
    if x.dtype.kind == "f":
        scaling = signature.scalings[leaf.name]
        x = jnp.where(accepted, x, np.asarray(0 if scaling is None else scaling.mean, x.dtype))
    if present is not None:
        accepted |= ~jnp.expand_dims(present, range(1, x.ndim))
    return leaf.stored(x).astype(leaf.storage), jnp.all(accepted)


def _to_user(signature: Signature, leaf: Any, x: Any) -> Any:
    x, dtype = (
        x.reshape(leaf.shape).astype(float if leaf.continuous else int),
        signature.dtype(leaf),
    )
    if leaf.name == getattr(signature.actions.pair, "name", None):
        indices = zip(leaf.halves, leaf.indices(x), strict=True)
        return [_to_user(signature, half, index) for half, index in indices]
    x = leaf.to_user(x, signature.actor.scaled).astype(dtype)
    narrowed = dtype.kind == "f" and dtype.itemsize < leaf.dtype.itemsize
    return x.clip(*rounded_inwards(leaf)) if narrowed else x


def _translate_leaf(
    writer: Writer, function: Callable[..., Any], signature: Signature, leaf: Leaf, *x: Any
) -> list[Any]:
    """Translate a function of one leaf, in the precision that the leaf needs.

    JAX caches the precision at which it first converts a NumPy array, so the leaf is copied.
    """
    with jax.enable_x64(signature.needs_64_bits(leaf)):
        return writer.translate(functools.partial(function, signature, copy.deepcopy(leaf)), *x)


def _replace_invalid(x: Any, valid: Any, fill: float, checks: tuple[Any, ...]) -> tuple[Any, Any]:
    return jnp.where(valid, x, fill), (*checks, valid.all())
