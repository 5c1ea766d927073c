"""Random numbers as a hash of a key and a counter, in a few operations that NumPy has too.

On a CPU each call of `jax.random` is a loop of its own: several kernels to compile, and about as
slow to run as a small layer. These fuse with whatever uses them. Keys are JAX's usual ones, so
users' code can still pass them to `jax.random`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from tropism.core.types import AnyArray

KeyData = UInt32[AnyArray, "*B 2"]
"""The raw data of a key, as `jax.random.key_data` returns it."""

_ROUNDS = (np.uint32(16), np.uint32(0x7FEB352D)), (np.uint32(15), np.uint32(0x846CA68B))


def _mix(x: AnyArray) -> AnyArray:
    """Hash 32-bit integers bijectively, with C. Wellons's constants for a good avalanche."""
    for shift, factor in _ROUNDS:
        x = (x ^ (x >> shift)) * factor
    return x ^ (x >> np.uint32(16))


def _hash(key_data: KeyData, counter: UInt32[AnyArray, "*B n"]) -> UInt32[AnyArray, "*B n"]:
    return _mix(_mix(counter + key_data[..., :1]) ^ key_data[..., 1:])


def fold_key_data(key_data: KeyData, number: UInt32[AnyArray, "*B"]) -> KeyData:
    """Derive new key data from key data and an integer, in NumPy or JAX."""
    return _hash(key_data, number[..., None] * np.uint32(2) + np.arange(2, dtype=np.uint32))


def uniform_at(key_data: KeyData, counter: UInt32[AnyArray, " n"]) -> Float[AnyArray, "*B n"]:
    """Draw one uniform number in the open interval (0, 1) for each counter, in NumPy or JAX."""
    odd = (_hash(key_data, counter) >> np.uint32(8)) | np.uint32(1)
    return odd.astype(np.float32) * np.float32(2.0**-24)


def wrap_key(key_data: KeyData) -> PRNGKeyArray:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def fold(key: PRNGKeyArray, number: AnyArray) -> PRNGKeyArray:
    """Derive a new key from a key and an integer, like `jax.random.fold_in`."""
    return wrap_key(fold_key_data(jax.random.key_data(key), jnp.asarray(number, jnp.uint32)))


def split(key: PRNGKeyArray, count: int = 2) -> list[PRNGKeyArray]:
    return [fold(key, number) for number in range(count)]


def bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return _hash(jax.random.key_data(key), counter).reshape(shape)


def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Draw uniform numbers in the open interval (0, 1)."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return uniform_at(jax.random.key_data(key), counter).reshape(shape)
