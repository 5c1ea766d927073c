"""Runs an actor on NumPy arrays, with as little dispatch as JAX allows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.core.errors import TropismError
from tropism.core.leaves import HostArray, all_true
from tropism.policy.actor import Actor

DIVERGED = (
    "The policy's output is not finite, so training has diverged. "
    "Train again with a lower learning_rate."
)


@functools.lru_cache(maxsize=64)
def _program(structure: Any) -> Callable[..., Array]:
    """Takes bare leaves and returns one array, as each further tree or output costs microseconds."""

    def act(leaves: list[Array], *arguments: Any) -> Array:
        carry, action, log_prob = structure.unflatten(leaves).act(*arguments)
        return jnp.concatenate([log_prob[:, None], action, carry], 1)

    return jax.jit(act)


class HostActor:
    """`Actor.act` for host loops."""

    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self._leaves, self._structure = jax.tree.flatten(actor)
        self._carry_start = 1 + actor.actions.size
        self._program = _program(self._structure)

    def __call__(
        self,
        carry: HostArray,
        observation: dict[str, HostArray],
        mask: HostArray,
        noise: HostArray | None,
    ) -> tuple[HostArray, HostArray, HostArray]:
        output = np.asarray(self._program(self._leaves, carry, observation, mask, noise))
        if not all_true(np.isfinite(output)):
            raise TropismError(DIVERGED)
        return output[:, self._carry_start :], output[:, 1 : self._carry_start], output[:, 0]

    def to_user(self, actions: HostArray) -> list[Any]:
        return self.actor.actions.write(actions, self.actor.scaled)
