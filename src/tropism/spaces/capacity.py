"""The number of rows to which tables are padded.

No weight depends on it, so it belongs to the arrays and not to the space. A batch is padded just
enough for its own largest set, and a replay for the largest that it has been given. Capacities
rise in steps, since each is compiled separately.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from tropism.core.types import HostArray
from tropism.spaces.leaf import array_module
from tropism.spaces.tables import Table

T = TypeVar("T")
Tables = Mapping[str, Table]
Capacities = Mapping[str, int]

_SMALLEST = 8


def capacity_for(table: Table, count: int) -> int:
    """Round a number of items up to 8, 12, 16, 24, 32, 48 and so on."""
    if table.single and not table.inner:
        return 1
    power = 1 << (max(count, _SMALLEST) - 1).bit_length()
    return 3 * power // 4 if _SMALLEST < count <= 3 * power // 4 else power


def needed(table: Table, rows: HostArray) -> int:
    """Return the capacity for the largest set in a batch of stored tables."""
    used = rows[..., 0].any(tuple(range(rows.ndim - 2)))
    return capacity_for(table, int(np.count_nonzero(used)))


def with_rows(x: Any, capacity: int) -> Any:
    """Pad a batch of tables with zeros, or drop padding. `x` may be a shape alone."""
    extra = capacity - x.shape[-2]
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((*x.shape[:-2], capacity, x.shape[-1]), x.dtype)
    if extra <= 0:
        return x[..., :capacity, :] if extra else x
    xp = array_module(x)
    return xp.concatenate([x, xp.zeros((*x.shape[:-2], extra, x.shape[-1]), x.dtype)], -2)


def concatenate_padded(arrays: Sequence[HostArray]) -> HostArray:
    """Join arrays along their first axis. If they are tables of different capacities, pad them."""
    if len({x.shape[1:] for x in arrays}) > 1:
        rows = max(x.shape[-2] for x in arrays)
        arrays = [with_rows(x, rows) for x in arrays]
    return np.concatenate(arrays)


def _name(path: tuple[Any, ...]) -> Any:
    return getattr(path[-1], "key", None) if path else None


def _arrays(tables: Tables, tree: Any) -> Iterator[tuple[str, Any]]:
    for path, x in jax.tree.leaves_with_path(tree) if tables else ():
        if _name(path) in tables:
            yield _name(path), x


def largest(tables: Tables, tree: Any) -> dict[str, int]:
    """Return each table's largest capacity among the stored observations in a pytree."""
    found: dict[str, int] = {}
    for name, x in _arrays(tables, tree):
        found[name] = max(found.get(name, 1), x.shape[-2])
    return found


def of_saved(tables: Tables, arrays: Mapping[str, Any]) -> dict[str, int]:
    """Return the capacities of the stored observations among a file's named arrays."""
    found = [{t: x} for t in tables for name, x in arrays.items() if name.endswith(f"/{t}")]
    return largest(tables, found)


def resize(tree: T, capacities: Capacities) -> T:
    """Give these capacities to all the stored observations in a pytree."""

    def change(path: tuple[Any, ...], x: Any) -> Any:
        return with_rows(x, capacities[_name(path)]) if _name(path) in capacities else x

    return jax.tree.map_with_path(change, tree) if capacities else tree


def equalize(tables: Tables, tree: T) -> T:
    """Pad the stored observations in a pytree to the largest capacities among them."""
    return resize(tree, largest(tables, tree))


def fit(tables: Tables, tree: T) -> T:
    """Give the stored observations in a pytree on the host the capacities that their items need."""
    found: dict[str, int] = {}
    for name, x in _arrays(tables, tree):
        found[name] = max(found.get(name, 1), needed(tables[name], x))
    return resize(tree, found)
