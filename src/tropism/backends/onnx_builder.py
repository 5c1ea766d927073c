"""Writes an ONNX graph for one example, and gives every tensor in it a leading batch axis."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.helper import make_tensor_value_info

from tropism.backends import dimensions
from tropism.core.types import HostArray

OPSET, IR_VERSION = 18, 8

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value that depends on the inputs. Shapes leave the batch axis out.

    Reshaping is lazy: it changes only `shape`. A Reshape node is added when an operation needs a
    shape other than `stored_shape`, which is the tensor's shape in the ONNX graph.
    """

    name: str
    stored_shape: Shape
    shape: Shape
    dtype: np.dtype[Any]

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        return dataclasses.replace(self, shape=tuple(shape))


Value = Tensor | HostArray
"""A value in the graph. A NumPy array is a constant."""


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Builder:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._consts: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._cache: dict[Any, str] = {}
        self._symbols: dict[str, str] = {}
        """The name of the tensor that holds each symbolic size."""
        self._names = (f"#{i}" for i in itertools.count())

    def input(self, name: str, shape: Shape, dtype: Any) -> Tensor:
        self._inputs.append(make_tensor_value_info(name, _onnx_type(dtype), ["batch", *shape]))
        return Tensor(name, shape, shape, np.dtype(dtype))

    def padded_input(self, name: str, axis: str, shape: tuple[Any, ...], dtype: Any) -> Tensor:
        """Add an input whose first axis is called `axis`, and may have any length.

        A row of zeros is appended, since a symbolic size, here `shape[0]`, cannot be 0.
        """
        self.input(name, (axis, *shape[1:]), dtype)  # type: ignore[arg-type]
        row = self.batched(np.zeros((1, *shape[1:]), dtype))
        padded = self.tensor("Concat", [name, row], shape, dtype, axis=1)
        if str(shape[0]) not in self._symbols:
            self._symbols[str(shape[0])] = self.node("Shape", padded.name, start=1, end=2)
        return padded

    def output(self, name: str, value: Value) -> None:
        self._nodes.append(helper.make_node("Identity", [self.batched(value)], [name]))
        shape = ["batch", *value.shape]
        self._outputs.append(make_tensor_value_info(name, _onnx_type(value.dtype), shape))

    def model(self, metadata: Mapping[str, str], **fields: str) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._consts)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, **fields)
        helper.set_model_props(model, dict(metadata))
        return model

    def constant(self, array: Any, dtype: Any = None) -> str:
        array = np.asarray(array, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._cache:
            self._cache[key] = next(self._names)
            self._consts.append(numpy_helper.from_array(array, self._cache[key]))
        return self._cache[key]

    def integers(self, *numbers: int) -> str:
        if not dimensions.is_symbolic(*numbers):
            return self.constant(numbers, np.int64)
        sizes = (dimensions.evaluate(x, self._symbols, self.integers, self.node) for x in numbers)
        return self.node("Concat", *sizes, axis=0)

    def nodes(self, kind: str, inputs: Sequence[str], count: int, **attrs: Any) -> list[str]:
        outputs = list(itertools.islice(self._names, count))
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attrs))
        return outputs

    def node(self, kind: str, *inputs: str, **attrs: Any) -> str:
        key = kind, inputs, repr(attrs)
        if key not in self._cache:
            (self._cache[key],) = self.nodes(kind, inputs, 1, **attrs)
        return self._cache[key]

    def tensor(
        self, kind: str, inputs: Sequence[str], shape: Sequence[int], dtype: Any, **attrs: Any
    ) -> Tensor:
        name = self.node(kind, *inputs, **attrs)
        return Tensor(name, tuple(shape), tuple(shape), np.dtype(dtype))

    def view(self, value: Value, shape: Sequence[int] | None = None) -> str:
        """Return the name of the value reshaped to `[batch, *shape]`. A constant's batch is 1."""
        shape = value.shape if shape is None else tuple(shape)
        if not isinstance(value, Tensor):
            return self.constant(value.reshape(1, *shape))
        if shape == value.stored_shape:
            return value.name
        return self.node("Reshape", value.name, self.integers(-1, *shape))

    def batched(self, value: Value, shape: Sequence[int] | None = None) -> str:
        """Return the name of the value as `[batch, *shape]`, with a constant repeated to fit."""
        name = self.view(value, shape)
        if isinstance(value, Tensor):
            return name
        batch = self.node("Shape", self._inputs[0].name, end=1)
        ones = self.integers(*[1] * len(value.shape if shape is None else shape))
        return self.node("Expand", name, self.node("Concat", batch, ones, axis=0))

    def cast(self, value: Value, dtype: Any) -> Value:
        if not isinstance(value, Tensor):
            return value.astype(dtype)
        if value.dtype == dtype:
            return value
        cast = self.tensor("Cast", [value.name], value.stored_shape, dtype, to=_onnx_type(dtype))
        return cast.reshape(value.shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if not isinstance(value, Tensor):
            return value.transpose(order)
        shape = [value.shape[axis] for axis in order]
        moved = [int(axis) for axis in order if value.shape[axis] != 1]
        if moved == sorted(moved):
            return value.reshape(shape)
        axes = [0, *(1 + int(axis) for axis in order)]
        return self.tensor("Transpose", [self.view(value)], shape, value.dtype, perm=axes)

    def elementwise(self, kind: str, values: Sequence[Value], dtype: Any, **attrs: Any) -> Tensor:
        """Add an operator on scalars or values of one rank, without unit axes to save reshapes."""
        shape = jax.lax.broadcast_shapes(*(value.shape for value in values))
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        names = [self.view(x, [x.shape[i] if x.shape else 1 for i in axes]) for x in values]
        squeezed = [shape[axis] for axis in axes]
        return self.tensor(kind, names, squeezed, dtype, **attrs).reshape(shape)

    def squeeze(self, shape: Shape, axis: int) -> tuple[list[int], int]:
        """Drop the other axes of size 1. Return the shape, and the ONNX index of `axis` in it."""
        before, after = ([n for n in part if n != 1] for part in (shape[:axis], shape[axis + 1 :]))
        return [*before, shape[axis], *after], 1 + len(before)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        values = [value for value in values if value.shape[axis]]
        if len(values) == 1:
            return values[0]
        shape = list(values[0].shape)
        shape[axis] = sum(value.shape[axis] for value in values)
        squeezed, position = self.squeeze(tuple(shape), axis)
        names = [self.batched(value, self.squeeze(value.shape, axis)[0]) for value in values]
        return self.tensor("Concat", names, squeezed, values[0].dtype, axis=position).reshape(shape)

    def slice(self, value: Tensor, axis: int, part: range) -> Tensor:
        if len(part) == value.shape[axis]:
            return value
        squeezed, position = self.squeeze(value.shape, axis)
        bounds = (self.integers(n) for n in (part.start, part.stop, position, part.step))
        shape = (*value.shape[:axis], len(part), *value.shape[axis + 1 :])
        names = [self.view(value, squeezed), *bounds]
        return self.tensor("Slice", names, self.squeeze(shape, axis)[0], value.dtype).reshape(shape)

    def take(self, value: Value, index: Value) -> Tensor:
        """Compute `value.ravel()[index]`. One of the two may be a constant."""
        size, count = math.prod(value.shape), math.prod(index.shape)
        if not isinstance(value, Tensor):
            kind, axis = "Gather", 0
            names = [self.constant(value.ravel()), self.view(index, [count])]
        elif not isinstance(index, Tensor):
            kind, axis = "Gather", 1
            names = [self.view(value, [size]), self.constant(index.ravel())]
        else:
            kind, axis = "GatherElements", 1
            names = [self.view(value, [size]), self.view(index, [count])]
        return self.tensor(kind, names, [count], value.dtype, axis=axis).reshape(index.shape)
