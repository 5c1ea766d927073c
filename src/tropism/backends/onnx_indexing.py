"""Translates indexing into ONNX for arrays whose sizes are symbolic, such as the items of a set."""

from collections.abc import Mapping
from typing import Any

from jax import lax

from tropism.backends.onnx_builder import Builder, Tensor, Value
from tropism.backends.tracing import Unsupported

_ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
_ADD_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def gather(builder: Builder, params: Mapping[str, Any], x: Any, starts: Value) -> Value:
    """Translate a slice, a constant index along one axis, or a matrix's rows at valid indices."""
    dims, sizes = params["dimension_numbers"], params["slice_sizes"]
    if isinstance(starts, Tensor):
        if dims != _ROWS or sizes[1] != x.shape[1]:
            raise Unsupported("gather")
        shape: Any = starts.shape[0], x.shape[1]
        names = [builder.batched(x), _row_indices(builder, starts, shape)]
        return builder.tensor("GatherElements", names, shape, x.dtype, axis=1)
    if starts.ndim == 1:
        offsets = dict(zip(dims.start_index_map, starts.tolist(), strict=True))
        for axis, size in enumerate(sizes):
            if size != x.shape[axis]:
                x = builder.slice(x, axis, range(offsets.get(axis, 0), offsets.get(axis, 0) + size))
        return x
    last = len(x.shape) - 1
    if dims != lax.GatherDimensionNumbers(tuple(range(last)), (last,), (last,)):
        raise Unsupported("gather")
    names, shape = [builder.view(x), builder.constant(starts.ravel())], (*x.shape[:-1], starts.size)
    return builder.tensor("Gather", names, shape, x.dtype, axis=last + 1)


def add_rows(
    builder: Builder, params: Mapping[str, Any], x: Value, rows: Value, new: Value
) -> Value:
    """Translate `x.at[rows].add(new)` for a matrix and valid indices."""
    if params["dimension_numbers"] != _ADD_ROWS or new.shape[1:] != x.shape[1:]:
        raise Unsupported("scatter-add")
    names = [builder.batched(x), _row_indices(builder, rows, new.shape), builder.batched(new)]
    return builder.tensor("ScatterElements", names, x.shape, x.dtype, axis=1, reduction="add")


def _row_indices(builder: Builder, rows: Value, shape: tuple[Any, ...]) -> str:
    return builder.node("Expand", builder.batched(rows), builder.integers(1, *shape))
