"""Recurrent cells. A carry is one flat vector, and an episode starts from zeros."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.nn.layers import Dense, random_weights


class Cell(eqx.Module):
    """`input` stands apart from the recurrence, so that a sequence passes it in one product."""

    input: eqx.AbstractVar[Dense]
    recurrent: eqx.AbstractVar[Array]

    @property
    @abc.abstractmethod
    def carry_size(self) -> int: ...

    @abc.abstractmethod
    def __call__(self, carry: Float[Array, "*B carry"], projected: Array) -> tuple[Array, Array]:
        """The next carry and the output, given `self.input(x)`."""


def _weights(inputs: int, size: int, gates: int, key: PRNGKeyArray) -> tuple[Dense, Array]:
    input_key, recurrent_key = jax.random.split(key)
    dense = Dense(inputs, gates * size, gain=gates**0.5, key=input_key)
    return dense, random_weights(recurrent_key, (size, gates * size), (3 * size) ** -0.5)


def _memory_bias(size: int) -> Array:
    """Gate biases that give the units time constants from 2 to 32 steps (Tallec, Ollivier 2018)."""
    return jnp.log(jnp.geomspace(2.0, 32.0, size, dtype=jnp.float32) - 1)


class LSTM(Cell):
    """Long short-term memory. The carry is the output followed by the cell state."""

    input: Dense
    recurrent: Float[Array, "size gates"]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        dense, self.recurrent = _weights(inputs, size, 4, key)
        bias = dense.bias.at[size : 2 * size].set(_memory_bias(size))
        self.input = eqx.tree_at(lambda layer: layer.bias, dense, bias)

    @property
    def carry_size(self) -> int:
        return 2 * len(self.recurrent)

    def __call__(self, carry: Array, projected: Array) -> tuple[Array, Array]:
        output, cell = jnp.split(carry, 2, -1)
        write, keep, candidate, read = jnp.split(projected + output @ self.recurrent, 4, -1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        output = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return jnp.concatenate([output, cell], -1), output


class GRU(Cell):
    """A gated recurrent unit, with the reset gate applied after the recurrent product."""

    input: Dense
    recurrent: Float[Array, "size gates"]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        dense, self.recurrent = _weights(inputs, size, 3, key)
        bias = dense.bias.at[size : 2 * size].set(_memory_bias(size))
        self.input = eqx.tree_at(lambda layer: layer.bias, dense, bias)

    @property
    def carry_size(self) -> int:
        return len(self.recurrent)

    def __call__(self, carry: Array, projected: Array) -> tuple[Array, Array]:
        new_reset, new_keep, new_candidate = jnp.split(projected, 3, -1)
        old_reset, old_keep, old_candidate = jnp.split(carry @ self.recurrent, 3, -1)
        keep = jax.nn.sigmoid(new_keep + old_keep)
        candidate = jnp.tanh(new_candidate + jax.nn.sigmoid(new_reset + old_reset) * old_candidate)
        carry = keep * carry + (1 - keep) * candidate
        return carry, carry


CELLS: dict[str, type[LSTM] | type[GRU]] = {"lstm": LSTM, "gru": GRU}
