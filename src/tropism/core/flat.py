"""Flattening of a pytree of float arrays into one vector."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp

from tropism.core.types import AnyArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A pytree of float arrays held as one vector, since XLA runs a kernel for each array.

    A saved file holds the arrays of `tree()`, and never the vector.
    """

    vector: AnyArray
    structure: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any, xp: ModuleType = jnp) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        vector = xp.concatenate([xp.asarray(leaf, xp.float32).reshape(-1) for leaf in leaves])
        return cls(vector, structure, tuple(xp.shape(leaf) for leaf in leaves))

    def tree(self) -> Any:
        pieces = zip(consecutive(map(math.prod, self.shapes)), self.shapes, strict=True)
        return self.structure.unflatten(self.vector[at].reshape(shape) for at, shape in pieces)


def consecutive(sizes: Iterable[int]) -> tuple[slice, ...]:
    """Return the slices that split a vector into pieces of these sizes."""
    edges = itertools.accumulate(sizes, initial=0)
    return tuple(slice(start, stop) for start, stop in itertools.pairwise(edges))
