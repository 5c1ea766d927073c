"""A pytree in the form that `jax.jit` takes and returns most quickly."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax


class Form:
    """A pytree's structure. Equal ones are one object, so comparing them runs no Python."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure


form_of = functools.lru_cache(maxsize=4096)(Form)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, slots=True)
class Bare:
    """Taking modules apart and rebuilding them would cost more than a small update does."""

    leaves: list[Any]
    form: Form = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(leaves, form_of(structure))

    def tree(self) -> Any:
        return self.form.structure.unflatten(self.leaves)


class Selector:
    """A function of a pytree. If it only picks some leaves out, it runs once for each form."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._places: dict[Form, Bare] = {}

    def __call__(self, whole: Bare) -> Bare:
        if (places := self._places.get(whole.form)) is not None:
            return Bare([whole.leaves[place] for place in places.leaves], places.form)
        part = Bare.of(self._function(whole.tree()))
        known = {id(leaf): place for place, leaf in enumerate(whole.leaves)}
        if len(known) == len(whole.leaves) and all(id(leaf) in known for leaf in part.leaves):
            self._places[whole.form] = Bare([known[id(leaf)] for leaf in part.leaves], part.form)
        return part
