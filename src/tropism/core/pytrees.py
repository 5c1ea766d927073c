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
    """`jnp.where` on every leaf, with the condition along the leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(a))), a, b)

    return jax.tree.map(choose, on_true, on_false)


def is_key(x: Any) -> bool:
    """Whether it is an array of random keys, which has no NumPy form and takes no casts."""
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def all_finite(tree: Any) -> Bool[Array, ""]:
    """Small arrays are joined, to save kernels, and large ones are not, to save the copy."""
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    small = Flat.of([0.0, *(x for x in arrays if x.size < _LARGE)]).vector
    return jnp.stack(
        [jnp.isfinite(x).all() for x in (small, *(x for x in arrays if x.size >= _LARGE))]
    ).all()


def batch_apply(function: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> Any:
    """Apply a function of one batch axis to arguments whose leading axes are `shape`."""
    rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(shape)), arguments)
    return jax.tree.map(lambda y: y.reshape(shape + y.shape[1:]), function(*rows))


def zeros_like_result(function: Callable[..., T], *arguments: Any) -> T:
    """Zeros in the shape of what the function would return."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *arguments))
