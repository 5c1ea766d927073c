"""Pre-flattened pytrees, which `jax.jit` takes and returns with the least overhead."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax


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
