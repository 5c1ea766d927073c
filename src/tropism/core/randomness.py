"""Random numbers as a hash of a key and a counter, in a few operations that NumPy has too.

On a CPU each call of `jax.random` is a loop of its own: several kernels to compile, and about as
slow to run as a small layer. These fuse with whatever uses them. Keys are JAX's usual ones, so
users' code can still hand them to `jax.random`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from tropism.core.types import AnyArray

Words = UInt32[AnyArray, "*B 2"]
"""What a key holds."""

_ROUNDS = (np.uint32(16), np.uint32(0x7FEB352D)), (np.uint32(15), np.uint32(0x846CA68B))


def _mix(x: AnyArray) -> AnyArray:
    """One-to-one, and each input bit flips half of the output's. The constants are C. Wellons's."""
    for shift, factor in _ROUNDS:
        x = (x ^ (x >> shift)) * factor
    return x ^ (x >> np.uint32(16))


def _hash(words: Words, counter: UInt32[AnyArray, "*B n"]) -> UInt32[AnyArray, "*B n"]:
    return _mix(_mix(counter + words[..., :1]) ^ words[..., 1:])


def folded(words: Words, number: UInt32[AnyArray, "*B"]) -> Words:
    return _hash(words, number[..., None] * np.uint32(2) + np.arange(2, dtype=np.uint32))


def fractions(words: Words, counter: UInt32[AnyArray, " n"]) -> Float[AnyArray, "*B n"]:
    """Uniform, and neither 0 nor 1."""
    whole = (_hash(words, counter) >> np.uint32(8)) | np.uint32(1)
    return whole.astype(np.float32) * np.float32(2.0**-24)


def key_of(words: Words) -> PRNGKeyArray:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def fold(key: PRNGKeyArray, number: AnyArray) -> PRNGKeyArray:
    """Another key for each whole number."""
    return key_of(folded(jax.random.key_data(key), jnp.asarray(number, jnp.uint32)))


def split(key: PRNGKeyArray, count: int = 2) -> list[PRNGKeyArray]:
    return [fold(key, number) for number in range(count)]


def bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return _hash(jax.random.key_data(key), counter).reshape(shape)


def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Neither 0 nor 1."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return fractions(jax.random.key_data(key), counter).reshape(shape)
