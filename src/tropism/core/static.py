"""Wrappers that pass users' objects, such as modules and environments, through `jax.jit`."""

from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax


class Static:
    """Any object as a static argument. It compares by `key`, or else by value or identity."""

    def __init__(self, value: Any, key: Hashable = None) -> None:
        self.value = value
        self._key = _key(value) if key is None else key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _key(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


class Partitioned(eqx.Module):
    """A user's object as a pytree whose leaves are all arrays. `unpack` returns the object."""

    arrays: Any
    rest: Static = eqx.field(static=True)

    def __init__(self, value: Any, key: Hashable = None) -> None:
        """Wrap an object. Those with equal `key`, or else equal leaves, share compiled programs."""
        self.arrays, rest = eqx.partition(value, eqx.is_array)
        self.rest = Static(rest, key or tuple(map(_key, jax.tree.leaves(rest))))

    def unpack(self) -> Any:
        return eqx.combine(self.arrays, self.rest.value)
