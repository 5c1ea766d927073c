"""A pytree in the form that `jax.jit` takes and returns most quickly."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax


class TreeDef:
    """A pytree's structure. Equal ones are one object, so comparing them runs no Python."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure


intern_treedef = functools.lru_cache(maxsize=4096)(TreeDef)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, slots=True)
class Flattened:
    """Taking modules apart and rebuilding them would cost more than a small update does."""

    leaves: list[Any]
    form: TreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(leaves, intern_treedef(structure))

    def tree(self) -> Any:
        return self.form.structure.unflatten(self.leaves)


class SubtreeSelector:
    """A function of a pytree. If it only picks some leaves out, it runs once for each form."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._places: dict[TreeDef, Flattened] = {}

    def __call__(self, whole: Flattened) -> Flattened:
        if (places := self._places.get(whole.form)) is not None:
            return Flattened([whole.leaves[place] for place in places.leaves], places.form)
        part = Flattened.of(self._function(whole.tree()))
        known = {id(leaf): place for place, leaf in enumerate(whole.leaves)}
        if len(known) == len(whole.leaves) and all(id(leaf) in known for leaf in part.leaves):
            self._places[whole.form] = Flattened(
                [known[id(leaf)] for leaf in part.leaves], part.form
            )
        return part
