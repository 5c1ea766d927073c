"""Wrappers for arguments of `jax.jit`: objects that are not arrays, and pre-flattened pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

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


class TreeDef:
    """A pytree's structure, interned so that it compares by identity and runs no Python."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure


intern_treedef = functools.lru_cache(maxsize=4096)(TreeDef)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, slots=True)
class Flattened:
    """A pytree as leaves and structure. Flattening modules can cost more than a small update."""

    leaves: list[Any]
    treedef: TreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(leaves, intern_treedef(structure))

    def tree(self) -> Any:
        return self.treedef.structure.unflatten(self.leaves)


class SubtreeSelector:
    """A function of a pytree, run only once per structure if it merely selects leaves."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._selections: dict[TreeDef, Flattened] = {}

    def __call__(self, source: Flattened) -> Flattened:
        if (selection := self._selections.get(source.treedef)) is not None:
            return Flattened([source.leaves[i] for i in selection.leaves], selection.treedef)
        part = Flattened.of(self._function(source.tree()))
        index_of = {id(leaf): i for i, leaf in enumerate(source.leaves)}
        if len(index_of) == len(source.leaves) and all(id(x) in index_of for x in part.leaves):
            indices = [index_of[id(leaf)] for leaf in part.leaves]
            self._selections[source.treedef] = Flattened(indices, part.treedef)
        return part
