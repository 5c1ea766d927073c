"""Traces a function, inlines its calls and drops what its results do not need."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tropism.core.types import HostArray

_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""Primitives that only call a function, and the parameter that holds it."""
RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1}
"""The second operand with which a primitive returns its first."""


class Unsupported(Exception):
    """Raised for a primitive that a backend cannot translate. The argument is its name."""


@dataclasses.dataclass(frozen=True)
class Node:
    """One application of a primitive. Inputs and outputs are indices into `Graph.types`."""

    operation: core.Primitive
    parameters: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def primitive(self) -> str:
        return self.operation.name

    def __call__(self, *inputs: Any) -> list[Any]:
        """Compute the node's results with JAX."""
        results = self.operation.bind(*inputs, **self.parameters)
        return list(results) if self.operation.multiple_results else [results]


@dataclasses.dataclass
class Graph:
    """A traced function. The first `arity` values are the leaves of its arguments."""

    arity: int
    types: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    constants: dict[int, HostArray] = dataclasses.field(default_factory=dict)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: Sequence[int] = ()


def trace(function: Callable[..., Any], *arguments: Any) -> Graph:
    closed = jax.make_jaxpr(function)(*arguments)
    graph = Graph(len(closed.jaxpr.invars))
    graph.outputs = _inline(graph, closed, [_declare(graph, v) for v in closed.jaxpr.invars])
    needed, live = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    graph.nodes = live[::-1]
    return graph


def trace_for_export(
    function: Callable[..., Any], values: Sequence[Any], kind: type
) -> tuple[Graph, list[Any]]:
    """Trace a function of the values of this kind, and return those too. The rest are constants."""

    def with_constants(*tensors: Any) -> Any:
        rest = iter(tensors)
        return function(*(next(rest) if isinstance(x, kind) else jnp.asarray(x) for x in values))

    tensors: list[Any] = [value for value in values if isinstance(value, kind)]
    types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tensors)
    return _fold_constants(trace(with_constants, *types)), tensors


def _fold_constants(graph: Graph) -> Graph:
    """Precompute, in one XLA program, every value that does not depend on the arguments."""
    known, fixed, varying = set(graph.constants), list[Node](), list[Node]()
    for node in graph.nodes:
        sizes = (size for value in node.outputs for size in graph.types[value].shape)
        symbolic = node.primitive == "dim_as_value" or any(map(jax.export.is_symbolic_dim, sizes))
        constant = known.issuperset(node.inputs) and not symbolic
        (fixed if constant else varying).append(node)
        known.update(node.outputs if constant else ())
    wanted = known & {*graph.outputs, *(value for node in varying for value in node.inputs)}

    def compute(values: dict[int, Any]) -> dict[int, Any]:
        for node in fixed:
            values.update(zip(node.outputs, node(*map(values.get, node.inputs)), strict=True))
        return {value: values[value] for value in wanted}

    constants = jax.device_get(jax.jit(compute)(graph.constants)) if fixed else graph.constants
    return dataclasses.replace(graph, constants=constants, nodes=varying)


def without_control_flow(node: Node) -> Callable[..., Sequence[Any]]:
    """Return a `scan` or `cond` node as an equivalent function with no control flow."""
    if node.primitive == "scan":
        return functools.partial(_unroll_scan, node.parameters)
    branches = [core.jaxpr_as_fun(branch) for branch in node.parameters["branches"]]
    return lambda index, *operands: [
        jax.lax.select_n(index, *cases)
        for cases in zip(*(branch(*operands) for branch in branches), strict=True)
    ]


def _unroll_scan(params: Mapping[str, Any], *operands: Any) -> list[Any]:
    """Run a `scan` as a Python loop. Operands are told apart by rank, to suit all JAX versions."""
    body, length = params["jaxpr"], params["length"]
    xs_start = sum(x.ndim == aval.ndim for x, aval in zip(operands, body.in_avals, strict=True))
    results = jax.eval_shape(lambda: core.primitives.scan_p.bind(*operands, **params))
    n_carry = sum(y.ndim == aval.ndim for y, aval in zip(results, body.out_avals, strict=True))
    constants, carry = operands[: xs_start - n_carry], operands[xs_start - n_carry : xs_start]
    ys = {}
    for t in range(length)[:: -1 if params["reverse"] else 1]:
        outputs = core.jaxpr_as_fun(body)(*constants, *carry, *(x[t] for x in operands[xs_start:]))
        carry, ys[t] = outputs[:n_carry], outputs[n_carry:]
    return [*carry, *map(jnp.stack, zip(*map(ys.get, range(length)), strict=True))]


def _declare(graph: Graph, variable: Any, constant: Any = None) -> int:
    value = len(graph.types)
    graph.types.append(jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype))
    if constant is not None:
        graph.constants[value] = np.asarray(constant, variable.aval.dtype)
    return value


def _inline(graph: Graph, function: Any, arguments: Sequence[int]) -> list[int]:
    jaxpr = getattr(function, "jaxpr", function)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True):
        values[variable] = _declare(graph, variable, constant)

    def value_of(atom: Any) -> int:
        return _declare(graph, atom, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [value_of(atom) for atom in equation.invars]
        if name in _CALLS:
            outputs = _inline(graph, equation.params[_CALLS[name]], inputs)
        else:
            outputs = [_declare(graph, variable) for variable in equation.outvars]
            node = Node(equation.primitive, equation.params, tuple(inputs), tuple(outputs))
            graph.nodes.append(node)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [value_of(atom) for atom in jaxpr.outvars]
