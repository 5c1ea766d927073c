"""Small operations on pytrees of arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from tropism.core.flat import Flat

T = TypeVar("T")
_LARGE = 2**15


def select(condition: Bool[Array, "*batch"], on_true: T, on_false: T) -> T:
    """Apply `jnp.where` to every leaf, with the condition along the leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(a))), a, b)

    return jax.tree.map(choose, on_true, on_false)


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
