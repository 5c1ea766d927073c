"""Translates JAX's primitives into ONNX's operators."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tropism.backends import onnx_indexing
from tropism.backends.dimensions import is_symbolic
from tropism.backends.onnx_builder import Builder, Tensor, Value
from tropism.backends.tracing import (
    RIGHT_IDENTITY,
    Node,
    Unsupported,
    trace_for_export,
    without_control_flow,
)
from tropism.core.pytrees import consecutive
from tropism.core.types import HostArray

_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul neg "
    "sign sin sinh sqrt sub tan tanh"
)
_ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "le_to": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "lt_to": "Less",
    "pow": "Pow",
}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("max", "min", "prod", "sum")}


def _atan2(y: Any, x: Any) -> Any:
    angle = jnp.arctan(y / jnp.where((x == 0) & (y == 0), 1.0, x))
    return angle + jnp.where(x < 0, jnp.where(y < 0, -np.pi, np.pi), 0.0)


_REWRITTEN: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "erfc": lambda x: 1 - lax.erf(x),
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "expm1": lambda x: jnp.exp(x) - 1,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": lambda x: jnp.log(1 + x),
    "ne": lambda x, y: ~(x == y),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
}
"""Primitives that ONNX lacks, in terms of those that it has."""

_REARRANGING = {"dynamic_slice": 1, "dynamic_update_slice": 2, "rev": 1, "tile": 1}
"""Primitives that only move elements, each with the number of leading inputs that are data."""


def translate(builder: Builder, function: Callable[..., Any], *values: Any) -> list[Value]:
    """Add a function of one example to the graph. Its results are flattened, as a pytree."""
    graph, tensors = trace_for_export(function, values, Tensor)
    known: dict[int, Value] = {**graph.constants, **dict(enumerate(tensors))}
    for node in graph.nodes:
        inputs, results = [known[i] for i in node.inputs], [graph.types[i] for i in node.outputs]
        if node.primitive == "dim_as_value":
            outputs: Sequence[Value] = [_size(builder, node.parameters["dim"], results[0].dtype)]
        elif not any(result.size for result in results):
            known |= {i: _empty(x) for i, x in zip(node.outputs, results, strict=True)}
            continue
        elif not (any(isinstance(x, Tensor) for x in inputs) or is_symbolic(*results[0].shape)):
            # Simplifying has made it constant.
            outputs = jax.device_get(node(*inputs))
        else:
            several = _multi_output(builder, node, inputs)
            outputs = several or [_single_output(builder, node, inputs, results[0])]
        for i, x, result in zip(node.outputs, outputs, results, strict=True):
            known[i] = x.reshape(result.shape)
    return [known[i] for i in graph.outputs]


def _empty(result: Any) -> Value:
    """Return a value without elements. If its shape is symbolic, it is only ever concatenated."""
    if is_symbolic(*result.shape):
        return Tensor("", result.shape, result.shape, result.dtype)
    return np.zeros(result.shape, result.dtype)


def _size(builder: Builder, size: Any, dtype: Any) -> Value:
    """Return a symbolic size as a number."""
    zero = builder.batched(np.zeros((), np.int64))
    return builder.cast(builder.tensor("Add", [zero, builder.integers(size)], (), "i8"), dtype)


def _multi_output(builder: Builder, node: Node, inputs: list[Any]) -> Sequence[Value] | None:
    """Translate a primitive that may have several results. Return None for any other."""
    params, x = node.parameters, inputs[0]
    match node.primitive:
        case "scan" | "cond":
            return translate(builder, without_control_flow(node), *inputs)
        case "split" | "unstack":
            axis = int(params["axis"])
            pieces = consecutive(params.get("sizes") or [1] * x.shape[axis])
            ranges = [range(piece.start, piece.stop) for piece in pieces]
            return [builder.slice(x, axis, at) if at else np.zeros(0, x.dtype) for at in ranges]
        case "top_k":
            return _top_k(builder, x, params["k"], params["axis"], largest=True)
        case "sort" if params["num_keys"] == 1:
            axis = params["dimension"]
            ordered, index = _top_k(builder, x, x.shape[axis], axis, largest=False)
            along = functools.partial(jnp.take_along_axis, axis=axis, mode="clip")
            return [ordered, *(translate(builder, along, y, index)[0] for y in inputs[1:])]
    return None


def _single_output(builder: Builder, node: Node, inputs: list[Any], result: Any) -> Value:
    """Translate a primitive with one result, in any shape that keeps its elements in order."""
    name, params, x, dtype = node.primitive, node.parameters, inputs[0], result.dtype
    if (
        name in RIGHT_IDENTITY
        and x.shape == result.shape
        and np.all(inputs[1] == RIGHT_IDENTITY[name])
    ):
        return x
    if name in _ELEMENTWISE:
        return builder.elementwise(_ELEMENTWISE[name], inputs, dtype)
    if name in _REWRITTEN:
        return translate(builder, _REWRITTEN[name], *inputs)[0]
    if name in _REDUCTIONS:
        return _reduce(builder, _REDUCTIONS[name], x, params["axes"])
    if name in _REARRANGING:
        data, where = inputs[: _REARRANGING[name]], inputs[_REARRANGING[name] :]
        if not any(isinstance(index, Tensor) for index in where):
            return _rearrange(builder, lambda *data: node(*data, *where)[0], *data)

    match name:
        case "copy" | "name" | "squeeze" | "stop_gradient":
            return x
        case "convert_element_type":
            return builder.cast(x, dtype)
        case "reshape":
            return builder.transpose(x, params["dimensions"] or range(len(x.shape)))
        case "transpose":
            return builder.transpose(x, params["permutation"])
        case "broadcast_in_dim":
            if math.prod(x.shape) == result.size:
                return x
            sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
            aligned = builder.batched(x, [sizes.get(axis, 1) for axis in range(result.ndim)])
            target = builder.integers(1, *result.shape)
            return builder.tensor("Expand", [aligned, target], result.shape, dtype)
        case "concatenate":
            return builder.concatenate(inputs, int(params["dimension"]))
        case "stack":
            axis = int(params["axis"])
            shape = (*x.shape[:axis], 1, *x.shape[axis:])
            return builder.concatenate([part.reshape(shape) for part in inputs], axis)
        case "slice":
            steps = params["strides"] or [1] * result.ndim
            ranges = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
            for axis, part in enumerate(ranges):
                x = x if part == (0, x.shape[axis], 1) else builder.slice(x, axis, range(*part))
            return x
        case "pad":
            return _pad(builder, x, inputs[1], params["padding_config"])
        case "gather" if is_symbolic(*x.shape, *result.shape):
            return onnx_indexing.gather(builder, params, *inputs)
        case "scatter-add" if params["mode"] is lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            return onnx_indexing.add_rows(builder, params, *inputs)
        case "gather":
            return _gather(builder, params, *inputs)
        case "scatter" if not isinstance(index := inputs[1], Tensor):
            return _rearrange(builder, lambda old, new: node(old, index, new)[0], x, inputs[2])
        case "and" | "or" | "not" | "xor":
            kind = name.capitalize() if dtype.kind == "b" else f"Bitwise{name.capitalize()}"
            return builder.elementwise(kind, inputs, dtype)
        case "select_n":
            return _select(builder, x, inputs[1:])
        case "rem":
            return builder.elementwise("Mod", inputs, dtype, fmod=1)
        case "round" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return builder.elementwise("Round", inputs, dtype)
        case "round":
            return translate(builder, lambda x: jnp.sign(x) * jnp.floor(abs(x) + 0.5), x)[0]
        case "integer_pow":
            return builder.elementwise("Pow", [x, np.asarray(params["y"], dtype)], dtype)
        case "reduce_and" | "reduce_or":
            kind = "ReduceMin" if name == "reduce_and" else "ReduceMax"
            integers = builder.cast(x, "i4")
            return builder.cast(_reduce(builder, kind, integers, params["axes"]), dtype)
        case "argmax" | "argmin":
            x = builder.cast(x, "i4") if x.dtype == bool else x
            dims, axis = builder.squeeze(x.shape, params["axes"][0])
            kind, rest = f"Arg{name[3:].title()}", [*dims[: axis - 1], *dims[axis:]]
            best = builder.tensor(kind, [builder.view(x, dims)], rest, "i8", axis=axis, keepdims=0)
            return builder.cast(best, dtype)
        case "cumsum":
            names = [builder.view(x), builder.constant(params["axis"] + 1, np.int64)]
            return builder.tensor("CumSum", names, x.shape, dtype, reverse=int(params["reverse"]))
        case "dot_general":
            operands = (builder.cast(operand, dtype) for operand in inputs)
            return _dot_general(builder, params["dimension_numbers"], *operands)
        case "conv_general_dilated" if not isinstance(inputs[1], Tensor):
            return _convolve(builder, params, x, inputs[1], result.shape)
        case "reduce_window_max" | "reduce_window_min" | "reduce_window_sum":
            return _pool(builder, name.rpartition("_")[2], params, x)
    raise Unsupported(name)


def _reduce(builder: Builder, kind: str, x: Value, axes: Sequence[int]) -> Value:
    nonunit = [axis for axis, size in enumerate(x.shape) if size != 1]
    reduced = [1 + i for i, axis in enumerate(nonunit) if axis in axes]
    if not reduced:
        return x
    names = [builder.view(x, [x.shape[axis] for axis in nonunit]), builder.integers(*reduced)]
    rest = [x.shape[axis] for axis in nonunit if axis not in axes]
    return builder.tensor(kind, names, rest, x.dtype, keepdims=0)


def _select(builder: Builder, which: Value, cases: list[Value]) -> Value:
    dtype = cases[0].dtype
    if not isinstance(which, Tensor) and (which == which.flat[0]).all():
        return cases[int(which.flat[0])]
    if dtype.itemsize < 4:  # Runtimes lack Where for the narrow types.
        wide = [builder.cast(case, np.float32) for case in cases]
        return builder.cast(_select(builder, which, wide), dtype)
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        selected = which if which.dtype == bool else translate(builder, lax.eq, which, number)[0]
        chosen = builder.elementwise("Where", [selected, case, chosen], dtype)
    return chosen


def _top_k(builder: Builder, x: Tensor, count: int, axis: int, *, largest: bool) -> list[Value]:
    inputs = [builder.view(x), builder.integers(count)]
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    values, index = builder.nodes("TopK", inputs, 2, axis=axis + 1, largest=int(largest))
    indices = Tensor(index, shape, shape, np.dtype(np.int64))
    return [Tensor(values, shape, shape, x.dtype), builder.cast(indices, np.int32)]


def _flat_indices(shape: tuple[int, ...], start: int = 0) -> HostArray:
    return np.arange(start, start + math.prod(shape), dtype=np.int32).reshape(shape)


def _rearrange(builder: Builder, move: Callable[..., Any], *values: Value) -> Value:
    """Translate `move`, which only moves elements, as a lookup found by applying it to indices."""
    pieces = consecutive(math.prod(value.shape) for value in values)
    indices = [_flat_indices(x.shape, at.start) for x, at in zip(values, pieces, strict=True)]
    flat = [value.reshape([math.prod(value.shape)]) for value in values]
    return builder.take(builder.concatenate(flat, 0), np.asarray(move(*indices)))


def _pad(builder: Builder, x: Value, fill: Value, config: Sequence[tuple[int, int, int]]) -> Value:
    if not np.any(config):
        return x
    low, high, gaps = np.transpose(config)
    if gaps.any() or isinstance(fill, Tensor):
        return _rearrange(builder, lambda x, fill: lax.pad(x, fill, config), x, fill)
    names = [builder.view(x), builder.integers(0, *low, 0, *high), builder.constant(fill)]
    shape = [size + extra for size, extra in zip(x.shape, (low + high).tolist(), strict=True)]
    return builder.tensor("Pad", names, shape, x.dtype)


def _gather(builder: Builder, params: Mapping[str, Any], x: Value, starts: Value) -> Value:
    """Translate a gather: each index is that for slices starting at 0, plus its slice's offset."""
    dims, sizes, flat = params["dimension_numbers"], params["slice_sizes"], _flat_indices(x.shape)
    base = lax.gather(flat, np.zeros(starts.shape, np.int32), dims, sizes, mode="clip")
    axes = list(dims.start_index_map)
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in axes], np.int32)
    last = np.subtract(x.shape, sizes, dtype=np.int32)[axes]

    def locate(starts: Any) -> tuple[Any, Any]:
        clipped = starts.astype(jnp.int32).clip(0, last)
        shift, inside = (clipped * strides).sum(-1), (clipped == starts).all(-1)
        return base + jnp.expand_dims(shift, dims.offset_dims), inside

    def fill(taken: Any, inside: Any) -> Any:
        return jnp.where(jnp.expand_dims(inside, dims.offset_dims), taken, params["fill_value"])

    index, inside = translate(builder, locate, starts)
    taken = builder.take(x, index)
    fills = params["mode"] is lax.GatherScatterMode.FILL_OR_DROP
    return translate(builder, fill, taken, inside)[0] if fills else taken


def _dot_general(builder: Builder, dims: Any, left: Value, right: Value) -> Value:
    """Translate a product as `[shared, rows, summed]` times `[shared, summed, columns]`."""

    def matrices(x: Value, summed: Any, shared: Any, *, summed_last: bool) -> Value:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *shared)]
        groups = [shared, free, summed] if summed_last else [shared, summed, free]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return builder.transpose(x, [axis for group in groups for axis in group]).reshape(sizes)

    summed, shared = dims
    left = matrices(left, summed[0], shared[0], summed_last=True)
    right = matrices(right, summed[1], shared[1], summed_last=False)
    if not isinstance(left, Tensor) and right.shape[2] == 1:  # A layer that multiplies a column.
        left, right = (builder.transpose(x, (0, 2, 1)) for x in (right, left))
    (stacked, rows, _), columns = left.shape, right.shape[2]
    if isinstance(right, Tensor) or stacked != 1:
        names, shape = [builder.view(left), builder.view(right)], [stacked, rows, columns]
    else:
        lead = [rows] if rows != 1 else []
        names = [builder.view(left, [*lead, left.shape[2]]), builder.constant(right[0])]
        shape = [*lead, columns]
    return builder.tensor("MatMul", names, shape, left.dtype)


def _convolve(
    builder: Builder, params: Mapping[str, Any], x: Value, kernel: HostArray, shape: tuple[int, ...]
) -> Value:
    """Translate a convolution. An example's images are temporarily merged into the batch axis."""
    layout, kernel_layout, result_layout = params["dimension_numbers"]
    ends = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0)] * 2 + [(low, high, step - 1) for (low, high), step in ends]
    x = _pad(builder, builder.transpose(x, layout), np.zeros((), x.dtype), config)
    inputs = builder.view(x, x.shape[1:]), builder.constant(kernel.transpose(kernel_layout))
    strides, dilations = list(params["window_strides"]), list(params["rhs_dilation"])
    group = params["feature_group_count"]
    name = builder.node("Conv", *inputs, strides=strides, dilations=dilations, group=group)
    ordered = tuple(shape[axis] for axis in result_layout)
    result = Tensor(name, ordered[1:], ordered, x.dtype)
    if ordered[0] > 1:
        result = Tensor(builder.view(result), ordered, ordered, x.dtype)
    return builder.transpose(result, np.argsort(result_layout).tolist())


def _pool(builder: Builder, kind: str, params: Mapping[str, Any], x: Value) -> Value:
    ends = zip(params["padding"], params["base_dilation"], strict=True)
    config = [(low, high, step - 1) for (low, high), step in ends]
    fill = np.asarray({"max": -np.inf, "min": np.inf, "sum": 0}[kind], x.dtype)
    x, dilation = _pad(builder, x, fill, config), params["window_dilation"]
    spans = (np.array(params["window_dimensions"]) - 1) * dilation + 1
    strided = tuple(slice(None, None, step) for step in (*params["window_strides"], *dilation))
    windows = np.lib.stride_tricks.sliding_window_view(_flat_indices(x.shape), spans)[strided]
    taken = builder.take(x, windows.reshape(-1, math.prod(params["window_dimensions"])))
    return _reduce(builder, f"Reduce{kind.title()}", taken, [1])
