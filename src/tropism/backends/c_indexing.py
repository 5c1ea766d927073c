"""Translates the primitives that move elements into C. No index can leave its array."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from tropism.backends.c_builder import Builder, Index, Tensor, linear
from tropism.backends.tracing import Node, Unsupported
from tropism.core.pytrees import consecutive


def rearrange(builder: Builder, node: Node, inputs: list[Tensor], shape: Sequence[int]) -> Tensor:
    params, (x, *rest) = node.parameters, inputs
    match node.primitive:
        case "reshape" | "squeeze":
            order = params["dimensions"] if node.primitive == "reshape" else None
            return builder.reshape(x if order is None else transpose(x, order), shape)
        case "transpose":
            return transpose(x, params["permutation"])
        case "broadcast_in_dim":
            return broadcast(builder, x, shape, params["broadcast_dimensions"])
        case "slice":
            return _window(x, shape, params["start_indices"], params["strides"])
        case "rev":
            steps = [-1 if axis in params["dimensions"] else 1 for axis in range(len(shape))]
            firsts = [(size - 1) * (step < 0) for size, step in zip(shape, steps, strict=True)]
            return _window(x, shape, firsts, steps)
        case "tile":
            spread = [n for pair in zip(params["reps"], x.shape, strict=True) for n in pair]
            return builder.reshape(broadcast(builder, x, spread, range(1, len(spread), 2)), shape)
        case "concatenate":
            return _concatenate(builder, inputs, int(params["dimension"]), shape)
        case "stack":
            axis = int(params["axis"])
            parts = [builder.reshape(y, (*shape[:axis], 1, *shape[axis + 1 :])) for y in inputs]
            return _concatenate(builder, parts, axis, shape)
        case "pad":
            return pad(builder, x, builder.stored(rest[0]), params["padding_config"])
        case "dynamic_slice":
            return _window(x, shape, _clipped_starts(builder, rest, x.shape, shape))
        case "dynamic_update_slice":
            new, updated = rest[0], builder.copy(x)
            starts = _clipped_starts(builder, rest[1:], x.shape, new.shape)
            builder.fill(_window(updated, new.shape, starts), new.at)
            return updated
        case "gather":
            return _gather(builder, params, builder.stored(x), builder.stored(rest[0]), shape)
        case "scatter" | "scatter-add":
            return _scatter(builder, node, x, builder.stored(rest[0]), rest[1])
    raise Unsupported(node.primitive)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    inverse = np.argsort(order)
    return x.indexed([x.shape[axis] for axis in order], lambda index: [index[i] for i in inverse])


def broadcast(builder: Builder, x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    """Broadcast to a shape, in which the tensor's own axes are at `axes`."""
    if math.prod(shape) == math.prod(x.shape):
        return builder.reshape(x, shape)
    pairs = list(zip(axes, x.shape, strict=True))
    return builder.stored(x).indexed(shape, lambda i: [i[k] if n > 1 else 0 for k, n in pairs])


def _window(
    x: Tensor, shape: Sequence[int], starts: Sequence[Index], steps: Sequence[int] | None = None
) -> Tensor:
    """Return the view of this shape that begins at `starts`."""
    axes = list(zip(starts, steps or [1] * len(shape), strict=True))

    def source(index: Sequence[Index]) -> list[Index]:
        pairs = zip(index, axes, strict=True)
        return [linear([i, start], [step, 1]) for i, (start, step) in pairs]

    return x.indexed(shape, source)


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    pieces = []
    for piece in consecutive(map(int, sizes)):
        shape, starts = list(x.shape), [0] * len(x.shape)
        shape[axis], starts[axis] = piece.stop - piece.start, piece.start
        pieces.append(_window(x, shape, starts))
    return pieces


def _concatenate(builder: Builder, parts: list[Tensor], axis: int, shape: Sequence[int]) -> Tensor:
    parts = [x for x in parts if x.shape[axis]]
    if len(parts) == 1:
        return parts[0]
    joined = builder.temporary(shape, parts[0].dtype)
    for x, target in zip(parts, split(joined, axis, [x.shape[axis] for x in parts]), strict=True):
        builder.fill(target, x.at)
    return joined


def pad(builder: Builder, x: Tensor, fill: Tensor, config: Sequence[Sequence[int]]) -> Tensor:
    """Add elements before, after and between those of each axis. A negative number removes some."""
    if not np.any(config):
        return x
    low, high, gaps = np.transpose(config)
    spans = np.array(x.shape) + np.maximum(np.array(x.shape) - 1, 0) * gaps
    whole = builder.temporary((low.clip(0) + spans + high.clip(0)).tolist(), x.dtype)
    builder.fill(whole, lambda _: fill.at([]))
    builder.fill(_window(whole, x.shape, low.clip(0).tolist(), (gaps + 1).tolist()), x.at)
    if min(*low, *high) >= 0:
        return whole
    return _window(whole, (low + spans + high).tolist(), (-low).clip(0).tolist())


def _clip(builder: Builder, value: str, dtype: Any, last: int) -> str:
    limit = min(last, np.iinfo(dtype).max)
    return builder.call("min", dtype, builder.call("max", dtype, value, "0"), str(limit))


def _clipped_starts(
    builder: Builder, starts: list[Tensor], shape: Sequence[int], sizes: Sequence[int]
) -> list[Index]:
    """Move the start of a slice as far as is needed for the slice to fit."""
    return [
        _clip(builder, builder.stored(x).at([]), x.dtype, whole - size) if whole > size else 0
        for x, whole, size in zip(starts, shape, sizes, strict=True)
    ]


class _Slices:
    """Finds the element of the operand that an element of a gather or of a scatter refers to."""

    def __init__(
        self,
        builder: Builder,
        shape: Sequence[int],
        starts: Tensor,
        dims: Any,
        other: Sequence[int],
    ) -> None:
        """`other` is the shape of a gather's result, or of a scatter's updates."""
        self._builder, self._starts, self._rank = builder, starts, len(shape)
        # JAX's dimension numbers for the two primitives correspond field by field.
        self._window_axes, dropped, self._indexed, batched, batching = dims
        self._batched = dict(zip(batched, batching, strict=True))
        self._kept = [i for i in range(len(shape)) if i not in (*dropped, *batched)]
        sizes = dict(zip(self._kept, (other[i] for i in self._window_axes), strict=True))
        self._last = [shape[axis] - sizes.get(axis, 1) for axis in self._indexed]

    def locate(self, index: Sequence[Index]) -> tuple[list[Index], str]:
        """Return the operand's index, with the slice moved to fit, and whether it did fit."""
        batch = [i for axis, i in enumerate(index) if axis not in self._window_axes]
        place: list[Index] = [0] * self._rank
        for axis, source in self._batched.items():
            place[axis] = batch[source]
        for axis, source in zip(self._kept, self._window_axes, strict=True):
            place[axis] = index[source]
        fits, dtype = [], self._starts.dtype
        for i, (axis, last) in enumerate(zip(self._indexed, self._last, strict=True)):
            start = self._starts.at([*batch, i])
            clipped = _clip(self._builder, start, dtype, last)
            place[axis] = linear([place[axis], clipped], [1, 1])
            fits.append(self._builder.call("eq", dtype, start, clipped))
        return place, " && ".join(fits) or "1"


def _gather(
    builder: Builder, params: Mapping[str, Any], x: Tensor, starts: Tensor, shape: Sequence[int]
) -> Tensor:
    slices = _Slices(builder, x.shape, starts, params["dimension_numbers"], shape)

    def at(index: Sequence[Index]) -> str:
        place, fits = slices.locate(index)
        if params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
            return x.at(place)
        fill = builder.constant(np.asarray(params["fill_value"], x.dtype))
        return f"({fits} ? {x.at(place)} : {fill.at([])})"

    return builder.compute(shape, x.dtype, at)


def _scatter(builder: Builder, node: Node, x: Tensor, starts: Tensor, new: Tensor) -> Tensor:
    params, result = node.parameters, builder.copy(x)
    slices = _Slices(builder, x.shape, starts, params["dimension_numbers"], new.shape)
    for index in builder.loops(new.shape):
        place, fits = slices.locate(index)
        old, value = result.at(place), new.at(index)
        if node.primitive == "scatter-add":
            value = builder.call("add", x.dtype, old, value)
        clips = params["mode"] is lax.GatherScatterMode.CLIP
        builder.assign(old, value if clips else f"{fits} ? {value} : {old}")
    return result


def sort(builder: Builder, operands: list[Tensor], axis: int, *, descending: bool) -> list[Tensor]:
    """Sort stably by the first operand. Counting each element's rank takes a fixed time."""
    keys = builder.stored(operands[0])
    ranks = builder.fill(builder.temporary(keys.shape, np.int32), lambda _: "0")
    for *index, j in builder.loops([*keys.shape, keys.shape[axis]]):
        this, other = keys.at(index), keys.at([*index[:axis], j, *index[axis + 1 :]])
        pair = (other, this) if descending else (this, other)
        follows, precedes = (
            builder.call("ranks_above", keys.dtype, *x) for x in (pair, pair[::-1])
        )
        tie = f"(!{precedes} && {j} < {index[axis]})"
        builder.assign(ranks.at(index), f"{ranks.at(index)} + ({follows} || {tie})")
    results = [builder.copy(x) for x in operands]
    for x, result in zip(operands, results, strict=True):
        for index in builder.loops(x.shape):
            place = [*index[:axis], ranks.at(index), *index[axis + 1 :]]
            builder.assign(result.at(place), x.at(index))
    return results
