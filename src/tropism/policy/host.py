"""Runs an actor on NumPy arrays, with as little overhead per step as there can be."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.core.errors import TropismError
from tropism.core.leaves import HostArray, all_true
from tropism.graph import in_numpy
from tropism.graph.tracing import Unsupported, trace
from tropism.policy.actor import Actor

DIVERGED = (
    "The policy's output is not finite, so training has diverged. "
    "Train again with a lower learning_rate."
)

_NUMPY_WORK = 100_000
"""Above this many elements computed per call, XLA's fused loops repay its dispatch."""

Bound = Callable[[Sequence[HostArray]], Sequence[Any]]


@functools.lru_cache(maxsize=64)
def _program(
    structure: Any, weights: tuple[tuple[Any, Any], ...], batch: int, noisy: bool
) -> Callable[[Sequence[Array]], Bound]:
    """`Actor.act` on bare arrays: in NumPy where it translates and is small, else through XLA."""

    def act(weights: Sequence[Array], arguments: Sequence[Array]) -> list[Array]:
        actor = structure.unflatten(weights)
        carry, mask, *rest = arguments
        noise = rest.pop(0) if noisy else None
        names = [leaf.name for leaf in actor.normalizer.space.leaves]
        carry, action, log_prob = actor.act(carry, dict(zip(names, rest, strict=True)), mask, noise)
        return [jnp.concatenate([log_prob[:, None], action, carry], 1)]  # One output to fetch.

    shapes = [jax.ShapeDtypeStruct(*weight) for weight in weights]
    actor = structure.unflatten(shapes)
    arguments = [
        np.zeros((batch, actor.carry_size), np.float32),
        np.zeros((batch, actor.actions.mask_size), bool),
        *[np.zeros((batch, actor.noise_size), np.float32)] * noisy,
        *actor.normalizer.space.zeros(batch).values(),
    ]
    with contextlib.suppress(Unsupported):
        program = in_numpy.Program(trace(act, shapes, arguments), len(shapes))
        if program.work <= _NUMPY_WORK:
            return program.bind
    compiled = jax.jit(act)
    return lambda weights: functools.partial(compiled, weights)


class HostActor:
    """`Actor.act` for host loops, on `batch` rows at a time."""

    def __init__(self, actor: Actor, batch: int, *, noisy: bool) -> None:
        self.carry_size = actor.carry_size
        self.noise_size = actor.noise_size
        self._actions, self._scaled = actor.actions, actor.scaled
        weights, structure = jax.tree.flatten(actor)
        shapes = tuple((weight.shape, weight.dtype) for weight in weights)
        self._run = _program(structure, shapes, batch, noisy)(weights)

    def __call__(
        self, carry: HostArray, fields: list[HostArray], mask: HostArray, noise: HostArray | None
    ) -> tuple[HostArray, HostArray, HostArray]:
        """The next carry, the action and its log-probability, for fields in their stored form."""
        arguments = [carry, mask, *fields] if noise is None else [carry, mask, noise, *fields]
        output = np.asarray(self._run(arguments)[0])
        if not all_true(np.isfinite(output)):
            raise TropismError(DIVERGED)
        end = 1 + self._actions.size
        return output[:, end:], output[:, 1:end], output[:, 0]

    def to_user(self, actions: HostArray) -> list[Any]:
        return self._actions.write(actions, self._scaled)
