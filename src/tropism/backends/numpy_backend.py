"""Runs a graph in NumPy, which for a small policy is faster than JAX's dispatch alone."""

import enum
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tropism.backends.numpy_ops import BY_ROW, VIEWS, Kernel, translate
from tropism.backends.tracing import Graph, Node, Unsupported
from tropism.core.pytrees import is_key
from tropism.core.types import HostArray

_MAX_CONSTANT_SIZE = 2**14
"""A larger constant, such as an empty replay, is not kept between calls."""

_SOURCE = """
@quietly
def prepare({known_ahead}):
    {ahead}
    return [{prepared}]

@quietly
def bind({weights}):
    {bind}
    @quietly
    def call({arguments}):
        {call}
        return [{outputs}]
    return call
"""
"""A program as Python, which runs a fifth faster than a loop over its kernels."""

_quietly = np.errstate(all="ignore")  # Like XLA, give infinities and NaN without a warning.


class _Stage(enum.Enum):
    """When a value is computed."""

    CONSTANT, BIND, AHEAD, CALL = range(4)


class Program:
    """A graph as NumPy calls, each of which is made as seldom as its inputs allow.

    What depends only on the first `weights` arguments runs in `bind`. With `ahead`, the last
    argument is known in advance, as noise is. What depends only on a row of it then runs in
    `prepare`, which takes the rows of many calls at once.
    """

    def __init__(self, graph: Graph, weights: int, *, ahead: bool = False) -> None:
        if any(is_key(graph.types[i]) for i in [*range(graph.arity), *graph.outputs]):
            raise Unsupported("random_wrap")
        self._graph, self._types = graph, list(graph.types)
        self._constants: dict[int, Any] = dict(graph.constants)
        self._kernels: dict[int, Kernel] = {}
        self._inputs: dict[int, list[int]] = {}
        self._aliases: dict[int, int] = {}
        known_ahead = range(graph.arity - ahead, graph.arity)
        self._stages = dict.fromkeys(graph.constants, _Stage.CONSTANT)
        self._stages |= {i: _Stage.BIND if i < weights else _Stage.CALL for i in range(graph.arity)}
        self._stages |= dict.fromkeys(known_ahead, _Stage.AHEAD)
        self.work = 0
        """The number of elements computed for each call."""
        self.size = sum(graph.types[i].size for node in graph.nodes for i in node.outputs)
        """The total number of elements computed, including those computed only once."""
        for node in graph.nodes:
            for index in range(len(node.outputs)):
                self._add_result(node, index)
        self._functions = self._define(range(weights), known_ahead)

    def prepare(self, rows: HostArray) -> list[HostArray]:
        """Return the arrays whose rows take the place of the last argument in a call."""
        return self._functions["prepare"](rows)

    def bind(self, weights: Sequence[Any]) -> Callable[..., list[HostArray]]:
        """Return the function of the remaining arguments. Its results may be views of them."""
        return self._functions["bind"](*map(np.asarray, weights))

    def _add_result(self, node: Node, index: int) -> None:
        output = node.outputs[index]
        result, kernel = self._types[output], translate(self._graph, node, index)
        inputs = [self._aliases.get(value, value) for value in node.inputs]
        if node.primitive == "select_n" and np.all(self._constants.get(inputs[0], False)):
            kernel, inputs = None, inputs[2:]
        if kernel is None:
            self._aliases[output] = inputs[0]
            return
        if not result.size:
            kernel, inputs = functools.partial(np.zeros, result.shape, result.dtype), []
        stage = self._stage_of(inputs, result.size)
        if stage is _Stage.AHEAD and not self._acts_by_row(node, inputs, result.shape):
            stage = _Stage.CALL
        if stage is _Stage.CALL and isinstance(kernel, np.ufunc):
            inputs = [self._expanded(value, result.shape) for value in inputs]
        if stage in (_Stage.AHEAD, _Stage.CALL) and node.primitive not in VIEWS:
            self.work += result.size
        self._add_step(stage, kernel, inputs, output)

    def _stage_of(self, inputs: list[int], size: int) -> _Stage:
        stages = {self._stages[value] for value in inputs} - {_Stage.CONSTANT}
        if not stages:
            return _Stage.CONSTANT if size <= _MAX_CONSTANT_SIZE else _Stage.BIND
        return stages.pop() if len(stages) == 1 else _Stage.CALL

    def _acts_by_row(self, node: Node, inputs: list[int], shape: tuple[int, ...]) -> bool:
        """Return whether the node's kernel maps each of any number of rows to one of its result."""
        constants = (self._types[value] for value in inputs if value in self._constants)
        same_for_all = all(x.shape[:1] in ((), (1,)) for x in constants)
        keeps_rows = shape[:1] == self._types[self._graph.arity - 1].shape[:1]
        keeps_rows &= 0 not in node.parameters.get("axes", ())
        return node.primitive in BY_ROW and keeps_rows and same_for_all

    def _expanded(self, value: int, shape: tuple[int, ...]) -> int:
        """Broadcast a weight or a constant in advance. A small call that broadcasts is slow."""
        stage, own = self._stages[value], self._types[value]
        fixed = stage in (_Stage.CONSTANT, _Stage.BIND)
        if not (fixed and own.size < math.prod(shape) <= _MAX_CONSTANT_SIZE):
            return value
        self._types.append(own.update(shape=shape))
        self._add_step(stage, functools.partial(np.full, shape), [value], len(self._types) - 1)
        return len(self._types) - 1

    def _add_step(self, stage: _Stage, kernel: Kernel, inputs: list[int], output: int) -> None:
        self._stages[output] = stage
        if stage is _Stage.CONSTANT:
            self._constants[output] = _quietly(kernel)(*map(self._constants.get, inputs))
        else:
            self._kernels[output], self._inputs[output] = kernel, inputs

    def _define(self, weights: range, known_ahead: range) -> dict[str, Any]:
        """Execute `_SOURCE`, in which value `i` is `v{i}`, and return its namespace."""
        steps = {stage: [x for x in self._inputs if self._stages[x] is stage] for stage in _Stage}
        outputs = [self._aliases.get(value, value) for value in self._graph.outputs]
        read = {*outputs, *(value for step in steps[_Stage.CALL] for value in self._inputs[step])}
        prepared = [value for value in sorted(read) if self._stages[value] is _Stage.AHEAD]

        def names(values: Iterable[int]) -> str:
            return ", ".join(f"v{value}" for value in values)

        def statements(stage: _Stage) -> str:
            return "; ".join(f"v{x} = kernel{x}({names(self._inputs[x])})" for x in steps[stage])

        source = _SOURCE.format(
            known_ahead=names(known_ahead),
            ahead=statements(_Stage.AHEAD),
            prepared=names(prepared),
            weights=names(weights),
            bind=statements(_Stage.BIND),
            arguments=names([*range(weights.stop, known_ahead.start), *prepared]),
            call=statements(_Stage.CALL),
            outputs=names(outputs),
        )
        namespace = {f"v{value}": array for value, array in self._constants.items()}
        namespace |= {f"kernel{value}": kernel for value, kernel in self._kernels.items()}
        namespace["quietly"] = _quietly
        exec(source, namespace)
        return namespace
