"""Translates JAX's primitives into C."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tropism.backends import c_indexing, c_scalars
from tropism.backends.c_builder import Builder, Index, Tensor, linear
from tropism.backends.tracing import RIGHT_IDENTITY, Node, trace_for_export, without_control_flow

_COMBINING = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_SYNONYMS = {"le_to": "le", "lt_to": "lt"}

Term = Callable[[list[Index]], tuple[Sequence[Index], str]]
"""A function from the indices of all loops to an index of the result, and a value to combine."""


def translate(builder: Builder, function: Callable[..., Any], *values: Any) -> list[Tensor]:
    """Add a function of tensors and NumPy constants. Its results are flattened, as a pytree."""
    graph, tensors = trace_for_export(function, values, Tensor)
    uses = Counter([*graph.outputs, *(i for node in graph.nodes for i in node.inputs)])
    known = {i: builder.constant(x) for i, x in graph.constants.items() if uses[i]}
    known |= {i: builder.stored(x) if uses[i] > 1 else x for i, x in enumerate(tensors)}
    for node in graph.nodes:
        inputs, results = [known[i] for i in node.inputs], [graph.types[i] for i in node.outputs]
        if not any(result.size for result in results):
            outputs = [builder.constant(np.zeros(x.shape, x.dtype)) for x in results]
        else:
            several = _multi_output(builder, node, inputs)
            outputs = several or [_single_output(builder, node, inputs, results[0])]
        for i, x in zip(node.outputs, outputs, strict=True):
            known[i] = builder.stored(x) if uses[i] > 1 else x
    return [known[i] for i in graph.outputs]


def _multi_output(builder: Builder, node: Node, inputs: list[Tensor]) -> list[Tensor] | None:
    """Translate a primitive that may have several results. Return None for any other."""
    params, x = node.parameters, inputs[0]
    match node.primitive:
        case "scan" | "cond":
            return translate(builder, without_control_flow(node), *inputs)
        case "split":
            return c_indexing.split(x, int(params["axis"]), params["sizes"])
        case "unstack":
            axis = int(params["axis"])
            pieces = c_indexing.split(x, axis, [1] * x.shape[axis])
            return [builder.reshape(y, x.shape[:axis] + x.shape[axis + 1 :]) for y in pieces]
        case "sort" if params["num_keys"] == 1:
            return c_indexing.sort(builder, inputs, params["dimension"], descending=False)
        case "top_k":
            axis, count = params["axis"], params["k"]
            order = builder.constant(np.indices(x.shape, np.int32)[axis])
            ordered = c_indexing.sort(builder, [x, order], axis, descending=True)
            return [c_indexing.split(y, axis, [count])[0] for y in ordered]
    return None


def _single_output(builder: Builder, node: Node, inputs: list[Tensor], result: Any) -> Tensor:
    name, params, x = _SYNONYMS.get(node.primitive, node.primitive), node.parameters, inputs[0]
    kind, _, combining = name.rpartition("_")
    if name == "tanh" and x.dtype != np.float64:
        # In a loop of its own, the clipping leaves the polynomial without a branch.
        limit = c_scalars.TANH_RANGE
        (clipped,) = translate(builder, lambda x: x.clip(-limit, limit), x)
        return _elementwise(builder, "tanh_in_range", [builder.stored(clipped)], result)
    if name in c_scalars.ELEMENTWISE:
        return _elementwise(builder, name, inputs, result)
    if kind == "reduce" and combining in _COMBINING:
        kept = [axis for axis in range(len(x.shape)) if axis not in params["axes"]]
        term: Term = lambda index: ([index[axis] for axis in kept], x.at(index))  # noqa: E731
        return _accumulate(builder, _COMBINING[combining], result, x.shape, term)
    if kind == "reduce_window" and combining in _COMBINING:
        return _pool(builder, _COMBINING[combining], params, x, result)

    match name:
        case "convert_element_type" | "stop_gradient" | "copy":
            return builder.cast(x, result.dtype)
        case "select_n":
            return _select(builder, inputs, result)
        case "clamp":
            return translate(builder, lambda low, x, high: x.clip(low, high), *inputs)[0]
        case "round":
            even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            return _elementwise(builder, "round_even" if even else "round_away", inputs, result)
        case "integer_pow":
            return translate(builder, functools.partial(_power, params["y"]), x)[0]
        case "argmax" | "argmin":
            return _arg_extreme(builder, name, x, params["axes"][0], result)
        case "cumsum":
            return _cumulative_sum(builder, x, params["axis"], params["reverse"])
        case "dot_general":
            left, right = (builder.stored(builder.cast(y, result.dtype)) for y in inputs)
            return _dot_general(builder, params["dimension_numbers"], left, right, result)
        case "conv_general_dilated" if params["batch_group_count"] == 1:
            return _convolve(builder, params, x, builder.stored(inputs[1]), result)
    return c_indexing.rearrange(builder, node, inputs, result.shape)


def _broadcast(builder: Builder, inputs: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
    """Give operands the result's shape. Each is a scalar, or has that shape but for some 1s."""
    return [c_indexing.broadcast(builder, x, shape, range(len(x.shape))) for x in inputs]


def _elementwise(builder: Builder, name: str, inputs: list[Tensor], result: Any) -> Tensor:
    dtype, operands = inputs[0].dtype, _broadcast(builder, inputs, result.shape)
    if name in RIGHT_IDENTITY and operands[1].uniform == RIGHT_IDENTITY[name]:
        return operands[0]
    if name == "and" and dtype.kind == "b" and any(x.uniform for x in operands):
        return operands[1] if operands[0].uniform else operands[0]
    return builder.compute(
        result.shape,
        result.dtype,
        lambda i: builder.call(name, dtype, *(x.at(i) for x in operands)),
    )


def _select(builder: Builder, inputs: list[Tensor], result: Any) -> Tensor:
    which, *cases = _broadcast(builder, inputs, result.shape)
    if which.uniform is not None:
        return cases[int(which.uniform)]
    which = builder.stored(which) if len(cases) > 2 else which

    def at(index: Sequence[Index]) -> str:
        chosen, choice = cases[0].at(index), which.at(index)
        for number, case in enumerate(cases[1:], 1):
            test = choice if which.dtype == bool else f"{choice} == {number}"
            chosen = f"({test} ? {case.at(index)} : {chosen})"
        return chosen

    return builder.compute(result.shape, result.dtype, at)


def _power(exponent: int, x: Any) -> Any:
    product = math.prod([x] * abs(exponent), start=jnp.ones_like(x))
    return 1 / product if exponent < 0 else product


def _neutral(name: str, dtype: np.dtype[Any]) -> Any:
    """Return the value from which a reduction starts."""
    if name not in ("max", "min", "and"):
        return dtype.type(name == "mul")
    if dtype.kind == "b":
        return np.bool_(name != "max")
    if dtype.kind == "f":
        return dtype.type(-np.inf if name == "max" else np.inf)
    ends = np.iinfo(dtype)
    return dtype.type({"max": ends.min, "min": ends.max, "and": ~dtype.type(0)}[name])


def _accumulate(
    builder: Builder, name: str, result: Any, extents: Sequence[int], term: Term
) -> Tensor:
    """Combine a term for each index of `extents` into the element of the result that it names."""
    start = builder.constant(_neutral(name, result.dtype))
    total = builder.fill(builder.temporary(result.shape, result.dtype), start.at)
    for index in builder.loops(extents):
        place, value = term(index)
        builder.assign(total.at(place), builder.call(name, total.dtype, total.at(place), value))
    return total


def _along(index: Sequence[Index], axis: int, position: Index) -> list[Index]:
    return [*index[:axis], position, *index[axis:]]


def _arg_extreme(builder: Builder, name: str, x: Tensor, axis: int, result: Any) -> Tensor:
    """Find the first largest or smallest element. As in JAX, NaN counts as both."""
    x, best = builder.stored(x), builder.temporary(result.shape, result.dtype)
    ranks = "ranks_above" if name == "argmax" else "ranks_below"
    for index in builder.loops(result.shape):
        builder.assign(chosen := best.at(index), "0")
        for (position,) in builder.loops([x.shape[axis]]):
            rivals = (x.at(_along(index, axis, i)) for i in (position, chosen))
            better = builder.call(ranks, x.dtype, *rivals)
            builder.assign(chosen, f"{better} ? {position} : {chosen}")
    return best


def _cumulative_sum(builder: Builder, x: Tensor, axis: int, reverse: bool) -> Tensor:
    sums, length = builder.copy(x), x.shape[axis]
    first, step = (length - 1, -1) if reverse else (0, 1)
    for *index, done in builder.loops([*x.shape[:axis], *x.shape[axis + 1 :], length - 1]):
        positions = (linear([done], [step], start) for start in (first, first + step))
        previous, this = (sums.at(_along(index, axis, i)) for i in positions)
        builder.assign(this, builder.call("add", x.dtype, previous, this))
    return sums


def _dot_general(builder: Builder, dims: Any, left: Tensor, right: Tensor, result: Any) -> Tensor:
    """Translate a product. The innermost loop is over its columns, which compilers vectorise."""
    (left_summed, right_summed), (left_shared, right_shared) = dims
    rows = [i for i in range(len(left.shape)) if i not in (*left_summed, *left_shared)]
    columns = [i for i in range(len(right.shape)) if i not in (*right_summed, *right_shared)]
    left = c_indexing.transpose(left, [*left_shared, *rows, *left_summed])
    right = c_indexing.transpose(right, [*right_shared, *right_summed, *columns])
    shared, summed, rank = len(left_shared), len(left_shared) + len(rows), len(left.shape)

    def term(index: list[Index]) -> tuple[list[Index], str]:
        factors = left.at(index[:rank]), right.at(index[:shared] + index[summed:])
        return index[:summed] + index[rank:], builder.call("mul", result.dtype, *factors)

    return _accumulate(builder, "add", result, left.shape + result.shape[summed:], term)


def _windows(
    places: Sequence[Index], taps: Sequence[Index], strides: Sequence[int], dilation: Sequence[int]
) -> list[Index]:
    """Return the index of the input for a tap of the window at a place of the output."""
    axes = zip(places, taps, strides, dilation, strict=True)
    return [linear([place, tap], steps) for place, tap, *steps in axes]


def _padding(
    ends: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> list[tuple[int, int, int]]:
    return [(low, high, step - 1) for (low, high), step in zip(ends, dilation, strict=True)]


def _convolve(
    builder: Builder, params: Mapping[str, Any], x: Tensor, kernel: Tensor, result: Any
) -> Tensor:
    layout, kernel_layout, result_layout = params["dimension_numbers"]
    config = [(0, 0, 0)] * 2 + _padding(params["padding"], params["lhs_dilation"])
    zero = builder.constant(np.zeros((), x.dtype))
    x = builder.stored(c_indexing.pad(builder, c_indexing.transpose(x, layout), zero, config))
    kernel, groups = c_indexing.transpose(kernel, kernel_layout), params["feature_group_count"]
    batch, channels, *sides = (result.shape[axis] for axis in result_layout)
    outputs, inputs = channels // groups, kernel.shape[1]

    def term(index: list[Index]) -> tuple[list[Index], str]:
        image, group, output, source, *rest = index
        places, taps = rest[: len(sides)], rest[len(sides) :]
        pixel = _windows(places, taps, params["window_strides"], params["rhs_dilation"])
        channel = linear([group, output], [outputs, 1])
        value = x.at([image, linear([group, source], [inputs, 1]), *pixel])
        product = builder.call("mul", x.dtype, value, kernel.at([channel, source, *taps]))
        return [[image, channel, *places][i] for i in np.argsort(result_layout)], product

    extents = [batch, groups, outputs, inputs, *sides, *kernel.shape[2:]]
    return _accumulate(builder, "add", result, extents, term)


def _pool(builder: Builder, name: str, params: Mapping[str, Any], x: Tensor, result: Any) -> Tensor:
    config = _padding(params["padding"], params["base_dilation"])
    x = builder.stored(
        c_indexing.pad(builder, x, builder.constant(_neutral(name, x.dtype)), config)
    )
    rank, steps = result.ndim, (params["window_strides"], params["window_dilation"])

    def term(index: list[Index]) -> tuple[list[Index], str]:
        return index[:rank], x.at(_windows(index[:rank], index[rank:], *steps))

    return _accumulate(builder, name, result, [*result.shape, *params["window_dimensions"]], term)
