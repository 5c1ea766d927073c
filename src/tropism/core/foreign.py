"""Carries users' own objects, such as modules and environments, through `jax.jit`."""

from typing import Any

import equinox as eqx
import jax


class Static:
    """Any object as a static argument, even one that is unhashable or mutable.

    It compares by its type and by its attributes at the time of wrapping. So an equal object reuses
    a compiled program, and one whose attribute was reassigned does not run a stale one.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        opaque = not hasattr(value, "__dict__") or isinstance(value, type) or _is_function(value)
        self._parts = [value] if opaque else [type(value), *vars(value).values()]
        self._key = tuple(_key(part) for part in self._parts)  # `_parts` keeps the ids in use.

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, eqx.Module)


def _key(value: Any) -> tuple[Any, ...]:
    try:
        hash(value)
    except TypeError:
        return (id(value),)
    return type(value), value


class Packed(eqx.Module):
    """A user's object as a pytree with only arrays for leaves. `unpack` gives the object back."""

    arrays: Any
    rest: tuple[Static, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, value: Any) -> None:
        self.arrays, rest = eqx.partition(value, eqx.is_array)
        leaves, self.structure = jax.tree.flatten(rest)
        self.rest = tuple(Static(leaf) for leaf in leaves)

    def unpack(self) -> Any:
        return eqx.combine(self.arrays, self.structure.unflatten(part.value for part in self.rest))
