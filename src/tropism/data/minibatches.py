"""Epochs of shuffled minibatches over a `[T, B]` batch. An epoch uses each valid step once."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from tropism.core import randomness
from tropism.core.devices import shard_along
from tropism.core.pytrees import Flat, zeros_like_result
from tropism.core.types import Metrics

State = TypeVar("State")
Batch = TypeVar("Batch")

_ROUNDS = 4


def chunks(batch: Batch, length: int) -> Batch:
    """Split `[T, B]` arrays along time into `[length, chunks]`, padded with zeros or False."""

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, -len(x) % length)] + [(0, 0)] * (x.ndim - 1))
        x = x.reshape(len(x) // length, length, *x.shape[1:]).swapaxes(0, 1)
        return jax.lax.collapse(x, 1, 3)

    return jax.tree.map(split, batch)


def shuffle(bits: UInt32[Array, "rounds 2"], keep: Bool[Array, " n"]) -> Int[Array, " n"]:
    """Return the indices at which `keep` is true, shuffled by `bits` and padded with zeros.

    Sorting random keys is slow on a CPU. This scrambles the next power of two instead, by rounds of
    steps that are each one-to-one, and closes the gaps.
    """
    n = len(keep)
    width = max((n - 1).bit_length(), 2)
    index = jnp.arange(2**width, dtype=jnp.uint32)
    for multiplier, offset in bits:
        index = (index * (multiplier | 1) + offset) & (2**width - 1)
        index ^= index >> (width // 2)
    kept = keep.at[index].get(mode="fill", fill_value=False)
    position = jnp.where(kept, jnp.cumsum(kept) - 1, n)
    return jnp.zeros(n, jnp.int32).at[position].set(index.astype(jnp.int32), mode="drop")


def run_epochs(
    step: Callable[[State, Batch, Array, PRNGKeyArray], tuple[State, Metrics, Array]],
    state: State,
    batch: Batch,
    valid: Bool[Array, "T B"],
    key: PRNGKeyArray,
    *,
    epochs: int,
    minibatch_size: int,
    chunk_length: int,
) -> tuple[State, Metrics]:
    """Fold `step(state, minibatch, valid, key) -> (state, metrics, stop)` over the minibatches.

    A minibatch is `[chunk_length, n]`, and holds at most `minibatch_size` steps, or else one chunk.
    Chunks are divided evenly: 65 steps in minibatches of 64 make one of 33 and one of 32.
    Returns the last state and the means of the metrics, with the number of `gradient_steps`.
    """
    batch, valid = chunks((batch, valid), min(chunk_length, len(valid)))
    length, total = valid.shape
    max_minibatches = -(-total // max(minibatch_size // length, 1))
    width = -(-total // max_minibatches)
    used = valid.any(0)
    count = used.sum(dtype=jnp.int32)
    # No number is negative, and for `//` XLA would compile several more kernels.
    per_epoch = jax.lax.div(count + width - 1, jnp.int32(width))
    size, larger = jax.lax.div(count, per_epoch), jax.lax.rem(count, per_epoch)

    order_key, step_key = randomness.split(key)
    orders = jax.vmap(shuffle, (0, None))(randomness.bits(order_key, (epochs, _ROUNDS, 2)), used)

    @jax.jit  # So that finding the shapes of the metrics does not trace it a second time.
    def minibatch_step(state: State, i: Array) -> tuple[State, Flat, Array]:
        epoch, part = jax.lax.div(i, per_epoch), jax.lax.rem(i, per_epoch)
        positions = part * size + jnp.minimum(part, larger) + jnp.arange(width)
        index = orders.at[epoch, positions].get(mode="clip")
        minibatch, active = jax.tree.map(lambda x: x.take(index, 1, mode="clip"), (batch, valid))
        active &= jnp.arange(width) < size + (part < larger)
        minibatch, active = shard_along((minibatch, active), 1)
        state, metrics, stop = step(state, minibatch, active, randomness.fold(step_key, i))
        return state, Flat.of(metrics), stop

    def body(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        i, state, sums, _ = loop
        state, metrics, stop = minibatch_step(state, i)
        return i + 1, state, jax.tree.map(jnp.add, sums, metrics), stop

    start = jnp.zeros((), jnp.int32)
    _, sums, stop = zeros_like_result(minibatch_step, state, start)
    done, state, sums, _ = jax.lax.while_loop(
        lambda loop: (loop[0] < epochs * per_epoch) & ~loop[3], body, (start, state, sums, stop)
    )
    means = jax.tree.map(lambda total: total / jnp.maximum(done, 1), sums).tree()
    return state, {**means, "gradient_steps": done.astype(jnp.float32)}
