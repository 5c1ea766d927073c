"""Detection of in-place changes to the NumPy arrays of a compiled environment.

JAX keeps its 32-bit copy of a 64-bit array for as long as any traced program uses it, and would
continue to use that copy after the array had been changed in place.
"""

import collections
import gc
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tropism.core.types import HostArray

_MAX_OBJECTS = 20_000
_LIBRARIES = ("builtins", "equinox", "flax", "gymnasium", "jax", "numpy", "tropism", "typing")


def refresh(env: Any) -> None:
    """Drop JAX's traced programs if one holds an outdated copy of the environment's arrays."""
    if any(map(_is_outdated, _find_64_bit_arrays(env))):
        jax.clear_caches()
        gc.collect()


def _is_outdated(array: HostArray) -> bool:
    copies = jax.make_jaxpr(lambda: jnp.asarray(array))().consts
    return not all(np.array_equal(x, array.astype(x.dtype), equal_nan=True) for x in copies)


def _find_64_bit_arrays(env: Any) -> Iterator[HostArray]:
    """Yield the 64-bit arrays in an environment's attributes, classes, closures and globals."""
    pending, seen = collections.deque([env]), dict[int, Any]()
    while pending and len(seen) < _MAX_OBJECTS:
        item = pending.popleft()
        if id(item) in seen or isinstance(item, int | float | str | types.ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, np.ndarray):
            if type(item) is np.ndarray and item.dtype in (np.float64, np.int64):
                yield item
        elif not isinstance(item, type | types.FunctionType):
            pending += gc.get_referents(item)
        elif str(item.__module__).partition(".")[0] in _LIBRARIES:
            continue
        elif isinstance(item, type):
            pending += [*vars(item).values(), *item.__bases__]
        else:
            pending += [item.__closure__, *map(item.__globals__.get, item.__code__.co_names)]
