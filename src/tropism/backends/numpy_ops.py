"""The NumPy function that computes each of JAX's primitives."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode

from tropism.backends.tracing import Graph, Node, Unsupported
from tropism.core.pytrees import consecutive, is_key
from tropism.core.types import HostArray

Kernel = Callable[..., Any]

_ONE = np.ones((), np.float32)
_SAME_NAME = "abs add cos exp expm1 floor log log1p sin sqrt square tanh"
_ELEMENTWISE: dict[str, Kernel] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "and": np.bitwise_and,
    "atanh": np.arctanh,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "is_finite": np.isfinite,
    "logistic": lambda x: np.reciprocal(np.exp(-x) + _ONE),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_REDUCTIONS = {
    "reduce_sum": np.add,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_and": np.logical_and,
}
VIEWS = {"reshape", "squeeze", "slice", "split", "transpose"}
_MAYBE_RESHAPES = {*VIEWS, *_REDUCTIONS, "broadcast_in_dim", "concatenate"} - {"transpose"}
"""Primitives that are only a reshape if they have one input and a result of the same size."""
BY_ROW = {*_ELEMENTWISE, "argmax", "convert_element_type", "div", "reshape", "slice", "split"}
"""Primitives whose kernels take any number of rows, if they keep the first axis."""


def _pad(shape: tuple[int, ...], inside: tuple[slice, ...], x: HostArray, fill: Any) -> HostArray:
    padded = np.full(shape, fill)
    padded[inside] = x
    return padded


def _indexes_last_axis(gather: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Return whether the gather is `x[..., index]`."""
    last = len(shape) - 1
    return bool(
        gather["dimension_numbers"] == GatherDimensionNumbers(tuple(range(last)), (last,), (last,))
        and tuple(gather["slice_sizes"]) == (*shape[:-1], 1)
        and gather["mode"] is not GatherScatterMode.FILL_OR_DROP
    )


def translate(graph: Graph, node: Node, index: int) -> Kernel | None:
    """Return the kernel for the node's output `index`, or None if that is its input unchanged."""
    name, params = node.primitive, node.parameters
    inputs, result = [graph.types[i] for i in node.inputs], graph.types[node.outputs[index]]
    shape, dtype = result.shape, result.dtype
    if is_key(result) and name != "random_wrap":
        raise Unsupported(name)
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    keeps_order = name in _MAYBE_RESHAPES and (name != "reshape" or params["dimensions"] is None)
    if keeps_order and len(inputs) == 1 and inputs[0].size == result.size:
        any_rows = (-1, *shape[1:]) if shape and result.size else shape
        return None if inputs[0].shape == shape else operator.methodcaller("reshape", any_rows)
    if name in _REDUCTIONS:
        return functools.partial(_REDUCTIONS[name].reduce, axis=tuple(params["axes"]), dtype=dtype)

    match name:
        case "stop_gradient" | "copy" | "convert_element_type":
            return None if inputs[0].dtype == dtype else operator.methodcaller("astype", dtype)
        case "random_wrap" | "random_unwrap":  # A key is stored as its raw integers.
            return None
        case "iota":
            return lambda: np.indices(shape, dtype)[params["dimension"]]
        case "shift_right_logical" if dtype.kind == "u":
            return np.right_shift
        case "div" if dtype.kind == "f":
            return np.divide
        case "integer_pow":
            return lambda x: x ** params["y"]
        case "select_n" if inputs[0].dtype == bool:
            return lambda which, no, yes: np.where(which, yes, no)
        case "argmax":
            return lambda x: x.argmax(params["axes"][0]).astype(dtype)
        case "cumsum" if not params["reverse"]:
            return operator.methodcaller("cumsum", params["axis"], dtype)
        case "concatenate":
            return lambda *parts: np.concatenate(parts, params["dimension"])
        case "transpose":
            return operator.methodcaller("transpose", params["permutation"])
        case "slice":
            steps = params["strides"] or [1] * len(shape)
            ranges = [*map(slice, params["start_indices"], params["limit_indices"], steps)]
            ranges[0] = slice(None) if shape[0] == inputs[0].shape[0] else ranges[0]
            return operator.itemgetter(tuple(ranges))
        case "split":
            piece = consecutive(params["sizes"])[index]
            return operator.itemgetter((*[slice(None)] * params["axis"], piece))
        case "pad" if all(min(ends) >= 0 and not gaps for *ends, gaps in params["padding_config"]):
            starts = (low for low, _, _ in params["padding_config"])
            inside = tuple(slice(a, a + n) for a, n in zip(starts, inputs[0].shape, strict=True))
            return functools.partial(_pad, shape, inside)
        case "gather" if _indexes_last_axis(params, inputs[0].shape):
            return lambda x, index: x.take(index[..., 0], -1, mode="clip")
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], inputs[0].shape, strict=True))
            aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
            return lambda x: np.full(shape, x.reshape(aligned))
        case "dot_general" if not any(params["dimension_numbers"][1]):
            axes = params["dimension_numbers"][0]
            plain = axes == ((1,), (0,)) and inputs[0].ndim == inputs[1].ndim == 2
            return np.ndarray.dot if plain else functools.partial(np.tensordot, axes=axes)
    raise Unsupported(name)
