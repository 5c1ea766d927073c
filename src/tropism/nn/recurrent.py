"""Recurrent cells. A carry is one flat vector, and an episode starts from zeros."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.nn.layers import Dense, random_weights, transposed, weight_tangent

State = tuple[Array, ...]
"""The carry's parts, each of the cell's size. The first is the output."""
Gates = Callable[[State, Array], State]


class Cell(eqx.Module):
    """The next state is `gates(state, from_input + output @ from_output)`, element by element."""

    input: eqx.AbstractVar[Dense]
    recurrent: eqx.AbstractVar[Array]
    parts: eqx.AbstractClassVar[int]

    @property
    def carry_size(self) -> int:
        return self.parts * len(self.recurrent)

    @staticmethod
    @abc.abstractmethod
    def gates(state: State, sums: Float[Array, "*B sums"]) -> State: ...

    def _terms(self, x: Array) -> tuple[Float[Array, "*B sums"], Float[Array, "size sums"]]:
        return self.input(x), self.recurrent

    def __call__(self, carry: Float[Array, "B carry"], x: Array) -> tuple[Array, Array]:
        """The next carry and the output."""
        (from_input, from_output), state = self._terms(x), tuple(jnp.split(carry, self.parts, -1))
        state = self.gates(state, from_input + state[0] @ from_output)
        return jnp.concatenate(state, -1), state[0]

    def unroll(
        self, carry: Array, x: Array, first: Bool[Array, "T B"], valid: Bool[Array, "T B"]
    ) -> tuple[Float[Array, "T B carry"], Float[Array, "T B size"]]:
        """The same for each step. The carry is reset at `first` rows and held over padding."""
        state, flags = tuple(jnp.split(carry, self.parts, -1)), (first & valid, valid)
        states = _recur(self.gates, state, *self._terms(x), *(flag[..., None] for flag in flags))
        return jnp.concatenate(states, -1), states[0]


def _reset(state: State, first: Array) -> State:
    return tuple(jnp.where(first, 0.0, part) for part in state)


def _advanced(gates: Gates, valid: Array, state: State, sums: Array) -> State:
    pairs = zip(gates(state, sums), state, strict=True)
    return tuple(jnp.where(valid, new, old) for new, old in pairs)


def _scan(
    gates: Gates, start: State, from_input: Array, from_output: Array, first: Array, valid: Array
) -> tuple[State, Array]:
    """The states after each step, and the sums that led to them."""

    def step(state: State, row: tuple[Array, ...]) -> tuple[State, Any]:
        from_input, first, valid = row
        state = _reset(state, first)
        sums = from_input + state[0] @ from_output
        state = _advanced(gates, valid, state, sums)
        return state, (state, sums)

    return jax.lax.scan(step, start, (from_input, first, valid))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _recur(gates: Gates, *arguments: Any) -> State:
    return _scan(gates, *arguments)[0]


@_recur.defjvp
def _recur_jvp(gates: Gates, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The usual derivative, arranged so that a backward step does little.

    The weight's gradient is one product over all steps, and the gates are computed again from their
    sums, which is quicker than storing all that they need.
    """
    (start, _, from_output, first, valid), (after, sums) = primals, _scan(gates, *primals)
    shifted = (jnp.concatenate([a[None], b[:-1]]) for a, b in zip(start, after, strict=True))
    before = _reset(tuple(shifted), first)
    outputs = before[0].reshape(-1, len(from_output))
    direct = tangents[1] + weight_tangent(outputs, tangents[2]).reshape(sums.shape)
    turned = transposed(from_output)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(change: State, row: tuple[Any, ...]) -> tuple[State, State]:
        state, sums, direct, first, valid = row
        change = _reset(change, first)
        changes = change, direct + jnp.einsum("bi,oi->bo", change[0], turned)
        change = jax.jvp(functools.partial(_advanced, gates, valid), (state, sums), changes)[1]
        return change, change

    return after, jax.lax.scan(step, tangents[0], (before, sums, direct, first, valid))[1]


def _weights(inputs: int, size: int, gates: int, key: PRNGKeyArray) -> tuple[Dense, Array]:
    """The second gate's biases give time constants from 2 to 32 steps (Tallec, Ollivier 2018)."""
    input_key, recurrent_key = randomness.split(key)
    dense = Dense(inputs, gates * size, gain=gates**0.5, key=input_key)
    keeping = np.log(np.geomspace(2, 32, size) - 1).astype(np.float32)
    bias = jnp.concatenate([dense.bias[:size], keeping, dense.bias[2 * size :]])
    recurrent = random_weights(recurrent_key, (size, gates * size), (3 * size) ** -0.5)
    return eqx.tree_at(lambda layer: layer.bias, dense, bias), recurrent


class LSTM(Cell):
    """Long short-term memory. The carry is the output followed by the cell state."""

    parts: ClassVar[int] = 2
    input: Dense
    recurrent: Float[Array, "size gates"]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        self.input, self.recurrent = _weights(inputs, size, 4, key)

    @staticmethod
    def gates(state: State, sums: Array) -> State:
        """One sigmoid over all sums is quicker than three over their parts."""
        write, keep, _, read = jnp.split(jax.nn.sigmoid(sums), 4, -1)
        cell = keep * state[1] + write * jnp.tanh(jnp.split(sums, 4, -1)[2])
        return read * jnp.tanh(cell), cell


class GRU(Cell):
    """A gated recurrent unit, with the reset gate applied after the recurrent product."""

    parts: ClassVar[int] = 1
    input: Dense
    recurrent: Float[Array, "size gates"]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        self.input, self.recurrent = _weights(inputs, size, 3, key)

    def _terms(self, x: Array) -> tuple[Array, Array]:
        """The candidate's two terms stay apart, each as a sum with zeros."""
        shared, own = jnp.split(self.recurrent, [2 * len(self.recurrent)], -1)
        from_input = self.input(x)
        zeros = jnp.zeros((*x.shape[:-1], len(own)), jnp.float32)
        from_output = jnp.concatenate([shared, jnp.zeros_like(own), own], -1)
        return jnp.concatenate([from_input, zeros], -1), from_output

    @staticmethod
    def gates(state: State, sums: Array) -> State:
        reset, keep, new, old = jnp.split(sums, 4, -1)
        keep, candidate = jax.nn.sigmoid(keep), jnp.tanh(new + jax.nn.sigmoid(reset) * old)
        return (keep * state[0] + (1 - keep) * candidate,)


CELLS: dict[str, type[LSTM] | type[GRU]] = {"lstm": LSTM, "gru": GRU}
