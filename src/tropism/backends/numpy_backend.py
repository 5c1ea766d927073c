"""Runs a graph in NumPy, which for a small policy is faster than JAX's dispatch alone."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode

from tropism.backends.tracing import Graph, Node, Unsupported
from tropism.core.pytrees import consecutive, is_key
from tropism.core.types import HostArray

Kernel = Callable[..., Any]
Step = tuple[Kernel, Kernel | None, int, int]
"""A kernel, a getter for its inputs (None if only one), its first input and its output."""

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
_MAX_CONSTANT_SIZE = 2**14
"""A larger constant, such as an empty replay, is not kept between calls."""
_VIEWS = {"reshape", "squeeze", "slice", "split", "transpose"}
_MAYBE_RESHAPES = {*_VIEWS, *_REDUCTIONS, "broadcast_in_dim", "concatenate"} - {"transpose"}
"""Primitives that are only a reshape if they have one input and a result of the same size."""


class Program:
    """A graph as NumPy calls. What depends only on the first `weights` arguments runs in `bind`."""

    def __init__(self, graph: Graph, weights: int) -> None:
        self._graph = graph
        self._constants: list[Any] = [graph.constants.get(i) for i in range(len(graph.types))]
        self._weight_count = weights
        self._bind_steps: list[Step] = []
        self._call_steps: list[Step] = []
        self.work = 0
        """The number of elements computed in each call."""
        self.size = sum(graph.types[i].size for node in graph.nodes for i in node.outputs)
        """The total number of elements computed, including those computed only once."""
        if any(is_key(graph.types[i]) for i in [*range(graph.arity), *graph.outputs]):
            raise Unsupported("random_wrap")
        fixed = {*range(weights), *graph.constants}
        aliases, constant = dict[int, int](), set(graph.constants)
        for node in graph.nodes:
            inputs = [aliases.get(value, value) for value in node.inputs]
            for index, output in enumerate(node.outputs):
                kernel = _translate(graph, node, index)
                constant_select = node.primitive == "select_n" and inputs[0] in constant
                if constant_select and self._constants[inputs[0]].all():
                    kernel, inputs = None, inputs[2:]
                if kernel is None:
                    aliases[output] = inputs[0]
                    continue
                if not (empty := graph.types[output]).size:
                    self._constants[output] = np.zeros(empty.shape, empty.dtype)
                    constant.add(output)
                    fixed.add(output)
                    continue
                fetch = operator.itemgetter(*inputs) if len(inputs) > 1 else None
                step = kernel, fetch, inputs[0] if inputs else -1, output
                if constant.issuperset(inputs) and graph.types[output].size <= _MAX_CONSTANT_SIZE:
                    constant.add(output)
                    fixed.add(output)
                    _execute([step], self._constants)
                elif fixed.issuperset(inputs):
                    fixed.add(output)
                    self._bind_steps.append(step)
                else:
                    self.work += 0 if node.primitive in _VIEWS else graph.types[output].size
                    self._call_steps.append(step)
        self._outputs = [aliases.get(value, value) for value in graph.outputs]

    def bind(self, weights: Sequence[Any]) -> Callable[[Sequence[HostArray]], list[HostArray]]:
        """Return the function of the remaining arguments. Its results may be views of them."""
        known = self._constants.copy()
        known[: self._weight_count] = map(np.asarray, weights)
        _execute(self._bind_steps, known)
        rest = slice(self._weight_count, self._graph.arity)

        def run(arguments: Sequence[HostArray]) -> list[HostArray]:
            values = known.copy()
            values[rest] = arguments
            _execute(self._call_steps, values)
            return [values[output] for output in self._outputs]

        return run


@np.errstate(all="ignore")  # Like XLA, give infinities and NaN without a warning.
def _execute(steps: list[Step], values: list[Any]) -> None:
    for kernel, fetch, source, output in steps:
        values[output] = kernel(values[source]) if fetch is None else kernel(*fetch(values))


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


def _translate(graph: Graph, node: Node, index: int) -> Kernel | None:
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
        return None if inputs[0].shape == shape else operator.methodcaller("reshape", shape)
    if name in _REDUCTIONS:
        return functools.partial(_REDUCTIONS[name].reduce, axis=tuple(params["axes"]), dtype=dtype)

    match name:
        case "stop_gradient" | "copy" | "convert_element_type":
            return None if inputs[0].dtype == dtype else operator.methodcaller("astype", dtype)
        case "random_wrap" | "random_unwrap":  # A key is stored as its raw integers.
            return None
        case "iota":
            return lambda _: np.indices(shape, dtype)[params["dimension"]]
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
            ranges = map(slice, params["start_indices"], params["limit_indices"], steps)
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
