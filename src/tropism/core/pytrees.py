"""Operations on pytrees of arrays, and their flattening into one vector."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from tropism.core.types import AnyArray, HostArray

T = TypeVar("T")
_LARGE = 2**15


def select(condition: Bool[Array, "*batch"], on_true: T, on_false: T) -> T:
    """Apply `jnp.where` to every leaf, with the condition along the leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(a))), a, b)

    return jax.tree.map(choose, on_true, on_false)


def find_nodes(kind: Any, tree: Any) -> list[Any]:
    """Return the outermost subtrees that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def map_nodes(kind: Any, function: Callable[..., Any], tree: T, *others: Any) -> T:
    """Apply a function to the outermost subtrees of a kind, and the same ones of `others`."""

    def apply(node: Any, *rest: Any) -> Any:
        return function(node, *rest) if isinstance(node, kind) else node

    return jax.tree.map(apply, tree, *others, is_leaf=lambda node: isinstance(node, kind))


def is_key(x: Any) -> bool:
    """Return whether `x` is an array of random keys, which cannot be cast or given to NumPy."""
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def all_finite(tree: Any) -> Bool[Array, ""]:
    """Return whether all floats in a pytree are finite."""
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    # Joining small arrays saves kernels, but joining large ones would cost a copy.
    small = Flat.of([0.0, *(x for x in arrays if x.size < _LARGE)]).vector
    large = [x for x in arrays if x.size >= _LARGE]
    return jnp.stack([jnp.isfinite(x).all() for x in (small, *large)]).all()


def batch_apply(function: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> Any:
    """Apply a function of one batch axis to arguments whose leading axes are `shape`."""
    batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(shape)), arguments)
    return jax.tree.map(lambda y: y.reshape(shape + y.shape[1:]), function(*batch))


def zeros_like_result(function: Callable[..., T], *arguments: Any) -> T:
    """Return zeros shaped like the function's result, without computing it."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *arguments))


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


def take(x: AnyArray, index: HostArray) -> AnyArray:
    """Return `x[..., index]`, as a slice if the indices are consecutive."""
    start = int(index[0]) if index.size else 0
    if (np.diff(index) == 1).all():
        return x[..., start : start + index.size]
    return x[..., index]


def scan_first(count: Array, function: Callable[..., Any], carry: T, xs: Any) -> tuple[T, Any]:
    """Run `jax.lax.scan` over the first `count` items only. The outputs of the others are zeros."""
    function, length = jax.jit(function), len(jax.tree.leaves(xs)[0])  # It is then traced once.
    one = jax.eval_shape(function, carry, jax.tree.map(lambda x: x[0], xs))[1]

    def body(i: Array, loop: tuple[T, Any]) -> tuple[T, Any]:
        item = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, i, keepdims=False), xs)
        carry, y = function(loop[0], item)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
        return carry, jax.tree.map(put, loop[1], y)

    zeros = jax.tree.map(lambda y: jnp.zeros((length, *y.shape), y.dtype), one)
    return jax.lax.fori_loop(0, count, body, (carry, zeros))
