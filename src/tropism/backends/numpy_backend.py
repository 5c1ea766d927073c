"""Runs a graph in NumPy. For a small policy, that takes less time than JAX takes to dispatch."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode

from tropism.backends.tracing import Graph, Node, Unsupported
from tropism.core.flat import consecutive
from tropism.core.pytrees import is_key
from tropism.core.types import HostArray

Kernel = Callable[..., Any]
Step = tuple[Kernel, Kernel | None, int, int]
"""A kernel; what fetches its inputs, or None and its only input's place; its output's place."""

_ONE = np.ones((), np.float32)
_ELEMENTWISE: dict[str, Kernel] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "atanh": np.arctanh,
    "cos": np.cos,
    "eq": np.equal,
    "exp": np.exp,
    "expm1": np.expm1,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "is_finite": np.isfinite,
    "log": np.log,
    "log1p": np.log1p,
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
    "sin": np.sin,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}
_REDUCTIONS = {
    "reduce_sum": np.add,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_and": np.logical_and,
}
_SMALL = 2**14
"""A larger constant, such as an empty replay, is not kept between calls."""
_VIEWS = {"reshape", "squeeze", "slice", "split", "transpose"}
_MOVES = {*_VIEWS, *_REDUCTIONS, "broadcast_in_dim", "concatenate"} - {"transpose"}
"""With one input, and a result of the same size, each of these is only a reshape."""


class Program:
    """The first `weights` arguments change rarely. What follows from them alone runs once."""

    def __init__(self, graph: Graph, weights: int) -> None:
        self._graph = graph
        self._blank: list[Any] = [graph.constants.get(i) for i in range(len(graph.types))]
        self._weights = weights
        self._once: list[Step] = []
        self._each: list[Step] = []
        self.work = 0
        """The number of elements computed in each call."""
        self.size = sum(graph.types[i].size for node in graph.nodes for i in node.outputs)
        """The number of all elements, with those computed once."""
        if any(is_key(graph.types[i]) for i in [*range(graph.arity), *graph.outputs]):
            raise Unsupported("random_wrap")
        fixed = {*range(weights), *graph.constants}
        same, constant = dict[int, int](), set(graph.constants)
        for node in graph.nodes:
            inputs = [same.get(value, value) for value in node.inputs]
            for index, output in enumerate(node.outputs):
                kernel = _translate(graph, node, index)
                if (
                    node.primitive == "select_n"
                    and inputs[0] in constant
                    and self._blank[inputs[0]].all()
                ):
                    kernel, inputs = None, inputs[2:]
                if kernel is None:
                    same[output] = inputs[0]
                    continue
                fetch = operator.itemgetter(*inputs) if len(inputs) > 1 else None
                step = kernel, fetch, inputs[0] if inputs else -1, output
                if constant.issuperset(inputs) and graph.types[output].size <= _SMALL:
                    constant.add(output)
                    fixed.add(output)
                    _execute([step], self._blank)
                elif fixed.issuperset(inputs):
                    fixed.add(output)
                    self._once.append(step)
                else:
                    self.work += graph.types[output].size * (node.primitive not in _VIEWS)
                    self._each.append(step)
        self._outputs = [same.get(value, value) for value in graph.outputs]

    def bind(self, weights: Sequence[Any]) -> Callable[[Sequence[HostArray]], list[HostArray]]:
        """The function of the remaining arguments. Its results may share memory with them."""
        known = self._blank.copy()
        known[: self._weights] = map(np.asarray, weights)
        _execute(self._once, known)
        rest = slice(self._weights, self._graph.arity)

        def run(arguments: Sequence[HostArray]) -> list[HostArray]:
            values = known.copy()
            values[rest] = arguments
            _execute(self._each, values)
            return [values[output] for output in self._outputs]

        return run


@np.errstate(all="ignore")  # Like XLA, give infinities and NaN without a warning.
def _execute(steps: list[Step], values: list[Any]) -> None:
    for kernel, fetch, only, output in steps:
        values[output] = kernel(values[only]) if fetch is None else kernel(*fetch(values))


def _pad(shape: tuple[int, ...], inside: tuple[slice, ...], x: HostArray, fill: Any) -> HostArray:
    padded = np.full(shape, fill)
    padded[inside] = x
    return padded


def _indexes_last_axis(gather: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Whether the gather is `x[..., index]`."""
    last = len(shape) - 1
    return bool(
        gather["dimension_numbers"] == GatherDimensionNumbers(tuple(range(last)), (last,), (last,))
        and tuple(gather["slice_sizes"]) == (*shape[:-1], 1)
        and gather["mode"] is not GatherScatterMode.FILL_OR_DROP
    )


def _translate(graph: Graph, node: Node, index: int) -> Kernel | None:
    """What computes the node's output number `index`, or None if that is its input unchanged."""
    name, given = node.primitive, node.parameters
    inputs, result = [graph.types[i] for i in node.inputs], graph.types[node.outputs[index]]
    shape, dtype = result.shape, result.dtype
    if is_key(result) and name != "random_wrap":
        raise Unsupported(name)
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    reorders = name == "reshape" and given["dimensions"] is not None
    if name in _MOVES and len(inputs) == 1 and inputs[0].size == result.size and not reorders:
        return None if inputs[0].shape == shape else operator.methodcaller("reshape", shape)
    if name in _REDUCTIONS:
        return functools.partial(_REDUCTIONS[name].reduce, axis=tuple(given["axes"]), dtype=dtype)

    match name:
        case "stop_gradient" | "copy" | "convert_element_type":
            return None if inputs[0].dtype == dtype else operator.methodcaller("astype", dtype)
        case "random_wrap" | "random_unwrap":  # A key is held as its words.
            return None
        case "iota":
            return lambda _: np.indices(shape, dtype)[given["dimension"]]
        case "shift_right_logical" if dtype.kind == "u":
            return np.right_shift
        case "div" if dtype.kind == "f":
            return np.divide
        case "integer_pow":
            return lambda x: x ** given["y"]
        case "select_n" if inputs[0].dtype == bool:
            return lambda which, no, yes: np.where(which, yes, no)
        case "argmax":
            return lambda x: x.argmax(given["axes"][0]).astype(dtype)
        case "cumsum" if not given["reverse"]:
            return operator.methodcaller("cumsum", given["axis"], dtype)
        case "concatenate":
            return lambda *parts: np.concatenate(parts, given["dimension"])
        case "transpose":
            return operator.methodcaller("transpose", given["permutation"])
        case "slice":
            steps = given["strides"] or [1] * len(shape)
            ranges = map(slice, given["start_indices"], given["limit_indices"], steps)
            return operator.itemgetter(tuple(ranges))
        case "split":
            piece = consecutive(given["sizes"])[index]
            return operator.itemgetter((*[slice(None)] * given["axis"], piece))
        case "pad" if all(min(ends) >= 0 and not gaps for *ends, gaps in given["padding_config"]):
            starts = (low for low, _, _ in given["padding_config"])
            inside = tuple(slice(a, a + n) for a, n in zip(starts, inputs[0].shape, strict=True))
            return functools.partial(_pad, shape, inside)
        case "gather" if _indexes_last_axis(given, inputs[0].shape):
            return lambda x, index: x.take(index[..., 0], -1, mode="clip")
        case "broadcast_in_dim":
            sizes = dict(zip(given["broadcast_dimensions"], inputs[0].shape, strict=True))
            aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
            return lambda x: np.full(shape, x.reshape(aligned))
        case "dot_general" if not any(given["dimension_numbers"][1]):
            axes = given["dimension_numbers"][0]
            plain = axes == ((1,), (0,)) and inputs[0].ndim == inputs[1].ndim == 2
            return np.ndarray.dot if plain else functools.partial(np.tensordot, axes=axes)
    raise Unsupported(name)
