"""Traces a function, inlines its calls and drops what its results do not need."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tropism.core.leaves import HostArray

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
"""Primitives that only call a function, and the parameter that holds it."""


@dataclasses.dataclass(frozen=True)
class Node:
    """One primitive. Values are numbered, as indices into `Graph.types`."""

    primitive: str
    parameters: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass
class Graph:
    """The first `arity` values are the leaves of the function's arguments."""

    arity: int
    types: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    constants: dict[int, HostArray] = dataclasses.field(default_factory=dict)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: Sequence[int] = ()


def trace(function: Callable[..., Any], *arguments: Any) -> Graph:
    closed = jax.make_jaxpr(function)(*arguments)
    graph = Graph(len(closed.jaxpr.invars))
    graph.outputs = _inline(graph, closed, [_declare(graph, v) for v in closed.jaxpr.invars])
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]
    return graph


def _declare(graph: Graph, variable: Any, constant: Any = None) -> int:
    value = len(graph.types)
    graph.types.append(jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype))
    if constant is not None:
        graph.constants[value] = np.asarray(constant, variable.aval.dtype)
    return value


def _inline(graph: Graph, closed: Any, arguments: Sequence[int]) -> list[int]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        values[variable] = _declare(graph, variable, constant)

    def value_of(atom: Any) -> int:
        return _declare(graph, atom, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [value_of(atom) for atom in equation.invars]
        if name in _CALLS:
            outputs = _inline(graph, equation.params[_CALLS[name]], inputs)
        else:
            outputs = [_declare(graph, variable) for variable in equation.outvars]
            graph.nodes.append(Node(name, equation.params, tuple(inputs), tuple(outputs)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [value_of(atom) for atom in jaxpr.outvars]
