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

Carry = Float[Array, "B carry"]
Carries = Float[Array, "T B carry"]
Outputs = Float[Array, "T B size"]
Flags = Bool[Array, "T B"]
State = tuple[Array, ...]
"""The parts of a carry, each of the cell's size. The first is the cell's output."""
Gates = Callable[[State, Array], State]


class Cell(eqx.Module):
    """A recurrent cell, whose next state is `gates(state, from_input + output @ from_output)`."""

    input: Dense
    recurrent: Float[Array, "size gates"]
    parts: eqx.AbstractClassVar[int]
    gate_count: eqx.AbstractClassVar[int]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        gates, (input_key, recurrent_key) = self.gate_count, randomness.split(key)
        dense = Dense(inputs, gates * size, gain=gates**0.5, key=input_key)
        # The second gate's biases give time constants of 2 to 32 steps (Tallec and Ollivier 2018).
        forget_bias = np.log(np.geomspace(2, 32, size) - 1).astype(np.float32)
        bias = jnp.concatenate([dense.bias[:size], forget_bias, dense.bias[2 * size :]])
        self.recurrent = random_weights(recurrent_key, (size, gates * size), (3 * size) ** -0.5)
        self.input = eqx.tree_at(lambda layer: layer.bias, dense, bias)

    @property
    def carry_size(self) -> int:
        return self.parts * len(self.recurrent)

    @staticmethod
    @abc.abstractmethod
    def gates(state: State, sums: Float[Array, "*B sums"]) -> State:
        """Compute the next state from the gates' pre-activations, element by element."""

    def _terms(self, x: Array) -> tuple[Float[Array, "*B sums"], Float[Array, "size sums"]]:
        return self.input(x), self.recurrent

    def __call__(self, carry: Carry, x: Array) -> tuple[Array, Array]:
        """Run one step, and return the next carry and the output."""
        (from_input, from_output), state = self._terms(x), tuple(jnp.split(carry, self.parts, -1))
        state = self.gates(state, from_input + state[0] @ from_output)
        return jnp.concatenate(state, -1), state[0]

    def unroll(self, carry: Carry, x: Array, first: Flags, valid: Flags) -> tuple[Carries, Outputs]:
        """Return each step's carry and output. The carry resets at `first` and skips padding."""
        state, flags = tuple(jnp.split(carry, self.parts, -1)), (first & valid, valid)
        states = _unroll(self.gates, state, *self._terms(x), *(flag[..., None] for flag in flags))
        return jnp.concatenate(states, -1), states[0]


def _reset(state: State, first: Array) -> State:
    return tuple(jnp.where(first, 0.0, part) for part in state)


def _masked_step(gates: Gates, valid: Array, state: State, sums: Array) -> State:
    pairs = zip(gates(state, sums), state, strict=True)
    return tuple(jnp.where(valid, new, old) for new, old in pairs)


def _scan(
    gates: Gates, start: State, from_input: Array, from_output: Array, first: Array, valid: Array
) -> tuple[State, Array]:
    """Return the state after each step, and the gates' pre-activations at each step."""

    def step(state: State, xs: tuple[Array, ...]) -> tuple[State, Any]:
        from_input, first, valid = xs
        state = _reset(state, first)
        sums = from_input + state[0] @ from_output
        state = _masked_step(gates, valid, state, sums)
        return state, (state, sums)

    return jax.lax.scan(step, start, (from_input, first, valid))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unroll(gates: Gates, *arguments: Any) -> State:
    return _scan(gates, *arguments)[0]


@_unroll.defjvp
def _unroll_jvp(gates: Gates, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Compute the derivative of `_unroll`, arranged to keep each backward step cheap.

    The weight's gradient is one product over all steps. The gates are recomputed from their
    pre-activations, which is faster than storing their intermediate values.
    """
    (start, _, from_output, first, valid), (after, sums) = primals, _scan(gates, *primals)
    shifted = (jnp.concatenate([a[None], b[:-1]]) for a, b in zip(start, after, strict=True))
    before = _reset(tuple(shifted), first)
    outputs = before[0].reshape(-1, len(from_output))
    direct = tangents[1] + weight_tangent(outputs, tangents[2]).reshape(sums.shape)
    weight_t = transposed(from_output)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(dstate: State, xs: tuple[Any, ...]) -> tuple[State, State]:
        state, sums, direct, first, valid = xs
        dstate = _reset(dstate, first)
        dinputs = dstate, direct + jnp.einsum("bi,oi->bo", dstate[0], weight_t)
        dstate = jax.jvp(functools.partial(_masked_step, gates, valid), (state, sums), dinputs)[1]
        return dstate, dstate

    return after, jax.lax.scan(step, tangents[0], (before, sums, direct, first, valid))[1]


class LSTM(Cell):
    """Long short-term memory. The carry is the output followed by the cell state."""

    parts: ClassVar[int] = 2
    gate_count: ClassVar[int] = 4

    @staticmethod
    def gates(state: State, sums: Array) -> State:
        # One sigmoid over all the sums is faster than three over their parts.
        write, keep, _, read = jnp.split(jax.nn.sigmoid(sums), 4, -1)
        cell = keep * state[1] + write * jnp.tanh(jnp.split(sums, 4, -1)[2])
        return read * jnp.tanh(cell), cell


class GRU(Cell):
    """A gated recurrent unit, with the reset gate applied after the recurrent product."""

    parts: ClassVar[int] = 1
    gate_count: ClassVar[int] = 3

    def _terms(self, x: Array) -> tuple[Array, Array]:
        # Padding with zeros keeps the candidate's input and recurrent terms in separate columns.
        shared, candidate = jnp.split(self.recurrent, [2 * len(self.recurrent)], -1)
        from_input = self.input(x)
        zeros = jnp.zeros((*x.shape[:-1], len(candidate)), jnp.float32)
        from_output = jnp.concatenate([shared, jnp.zeros_like(candidate), candidate], -1)
        return jnp.concatenate([from_input, zeros], -1), from_output

    @staticmethod
    def gates(state: State, sums: Array) -> State:
        reset, keep, new, old = jnp.split(sums, 4, -1)
        keep, candidate = jax.nn.sigmoid(keep), jnp.tanh(new + jax.nn.sigmoid(reset) * old)
        return (keep * state[0] + (1 - keep) * candidate,)


CELLS: dict[str, type[Cell]] = {"lstm": LSTM, "gru": GRU}
