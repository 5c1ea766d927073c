"""Catch, a small test of learning from pixels."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray

_SIDE = 16


class State(NamedTuple):
    row: Int[Array, ""]
    column: Int[Array, ""]
    paddle: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Catch:
    """A ball falls down a random column of a 16x16 screen, onto a paddle one pixel wide.

    The actions are left, stay and right. After 15 steps the reward is 1 for a catch and -1 for a
    miss. Every ball can be caught; a random policy catches one in 16.
    """

    observation_space = spaces.Box(0, 255, (_SIDE, _SIDE, 1), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, key: PRNGKeyArray) -> tuple[State, Array, dict[str, Any]]:
        column, paddle = jax.random.randint(key, (2,), 0, _SIDE, jnp.int32)
        state = State(jnp.zeros((), jnp.int32), column, paddle)
        return state, _draw(state), {}

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> tuple[Any, ...]:
        state = State(state.row + 1, state.column, (state.paddle + action - 1).clip(0, _SIDE - 1))
        landed = state.row == _SIDE - 1
        reward = landed * jnp.where(state.paddle == state.column, 1.0, -1.0)
        return state, _draw(state), reward, landed, False, {}


def _draw(state: State) -> Array:
    row, column, _ = jnp.indices((_SIDE, _SIDE, 1))
    ball = (row == state.row) & (column == state.column)
    paddle = (row == _SIDE - 1) & (column == state.paddle)
    return (ball | paddle).astype(jnp.uint8) * 255
