"""Runs an actor on NumPy arrays, with minimal overhead per step."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.backends import numpy_backend
from tropism.backends.tracing import Unsupported, trace
from tropism.core.jit_arguments import Flattened, TreeDef
from tropism.core.types import HostArray
from tropism.spaces import capacity
from tropism.spaces.leaf import all_true
from tropism.utils.errors import Diverged

DIVERGED = (
    "The policy's output is not finite, so training has diverged. "
    "Train again with a lower learning_rate."
)

_MAX_NUMPY_WORK = 100_000
"""Above this many elements computed per call, XLA is faster than NumPy despite its dispatch."""
_MAX_PREPARED = 2**16
"""The most noise values to transform at once. With more, the calls that it saves hardly count."""
_SMALLEST_BATCH = 4

BoundAct = Callable[..., Sequence[Any]]
OptionalArray = HostArray | None
Noise = OptionalArray | tuple[Any, Any]
"""A row for each observation, or the index of those rows in the array given to `set_noise`."""
_Form = tuple[int, ...]
"""What differs between an actor's programs: whether there is a mask, and each table's capacity."""


class _Program:
    """`Actor.act` on flat lists of arrays: in NumPy if it translates and is small, else in XLA."""

    def __init__(
        self, treedef: TreeDef, types: Any, batch: int, noisy: bool, scored: bool, form: _Form
    ) -> None:
        masked, *capacities = form

        def act(weights: Sequence[Array], arguments: Sequence[Array]) -> list[Array]:
            actor = treedef.structure.unflatten(weights)
            carry, mask, *rest = arguments
            mask = mask if masked else jnp.asarray(np.ones((batch, actor.actions.mask_size), bool))
            noise = rest.pop() if noisy else None
            results = actor.act(carry, space.fields(rest), mask, noise)
            return list(results if scored else results[:2])

        shapes = [jax.ShapeDtypeStruct(*kind) for kind in types]
        actor = treedef.structure.unflatten(shapes)
        space = actor.normalizer.space
        rows = dict(zip(space.tables, capacities, strict=True))
        arguments = [
            np.zeros((batch, actor.carry_size), np.float32),
            np.zeros((batch, actor.actions.mask_size if masked else 0), bool),
            *space.arrays(capacity.resize(space.zeros(batch), rows)),
            *([np.zeros((batch, actor.noise_size), np.float32)] if noisy else []),
        ]
        self.bind: Callable[[Sequence[Any]], BoundAct] = functools.partial(_bind_xla, jax.jit(act))
        self.prepare: Callable[[HostArray], list[HostArray]] = lambda noise: [noise]
        with contextlib.suppress(Unsupported):
            program = numpy_backend.Program(trace(act, shapes, arguments), len(shapes), ahead=noisy)
            if program.work <= _MAX_NUMPY_WORK:
                self.bind, self.prepare = program.bind, program.prepare


def _bind_xla(act: Callable[..., Any], weights: Sequence[Any]) -> BoundAct:
    if any(isinstance(x, np.ndarray) for x in weights):
        weights = jax.device_put(weights)
    return lambda *arguments: list(map(np.asarray, act(weights, arguments)))


_program = functools.lru_cache(maxsize=64)(_Program)


class HostActor:
    """`Actor.act` for loops on the host, on `batch` observations at a time.

    The log-probability doubles the cost of a call, so it is computed only if `scored`.
    """

    def __init__(self, actor: Flattened, batch: int, *, noisy: bool, scored: bool = False) -> None:
        types = tuple((weight.shape, weight.dtype) for weight in actor.leaves)
        self._program = functools.partial(_program, actor.treedef, types, batch, noisy, scored)
        self._programs: dict[_Form, _Program] = {}
        self._no_mask, tree = np.zeros((batch, 0), bool), actor.tree()
        self.carry_size, self.noise_size = tree.carry_size, tree.noise_size
        self._tables = list(tree.normalizer.space.tables.values())
        self._actions, self.scaled = tree.actions, tree.scaled
        self.executed = tree.executed
        self._continuous = any(leaf.continuous for leaf in self._actions.leaves)
        self._share_index = actor.treedef.structure.unflatten(range(len(types))).held_share
        self.set_weights(actor)
        self.set_noise(np.zeros((0, batch, self.noise_size), np.float32))

    def set_noise(self, noise: HostArray) -> None:
        """Give the noise by step and environment, which calls then select from by an index.

        Unless it is large, all of it is transformed at once, which saves NumPy calls at each step.
        """
        self._noise = noise
        self._prepared: dict[_Form, list[HostArray]] = {}

    def set_weights(self, actor: Flattened) -> None:
        """Replace the weights by those of another actor with the same structure."""
        self.actor = actor
        self._bound: dict[_Form, BoundAct] = {}

    @property
    def held_share(self) -> float | None:
        """The actor's `held_share`, or None if that is 0."""
        index = self._share_index
        return None if index is None else float(np.asarray(self.actor.leaves[index])) or None

    def _bind(self, form: _Form) -> BoundAct:
        if form not in self._programs:
            self._programs[form] = self._program(form)
        return self._bound.setdefault(form, self._programs[form].bind(self.actor.leaves))

    def _prepare(self, form: _Form) -> list[HostArray]:
        steps, envs, size = self._noise.shape
        rows = self._programs[form].prepare(self._noise.reshape(steps * envs, size))
        return self._prepared.setdefault(form, [x.reshape(steps, envs, *x.shape[1:]) for x in rows])

    def __call__(
        self, carry: HostArray, fields: list[HostArray], mask: OptionalArray, noise: Noise
    ) -> Sequence[HostArray]:
        """Return the next carry, the action and any log-probability, given stored-form fields."""
        form: _Form = (mask is not None,)
        if self._tables:
            first = len(fields) - len(self._tables)
            form += tuple(map(capacity.needed, self._tables, fields[first:]))
            fields = [*fields[:first], *map(capacity.with_rows, fields[first:], form[1:])]
        run = self._bound.get(form) or self._bind(form)
        arguments = [carry, self._no_mask if mask is None else mask, *fields]
        if isinstance(noise, tuple) and self._noise.size <= _MAX_PREPARED:
            for prepared in self._prepared[form] if form in self._prepared else self._prepare(form):
                arguments.append(prepared[noise])
        elif noise is not None:
            rows = self._noise[noise] if isinstance(noise, tuple) else noise
            arguments += self._programs[form].prepare(rows)
        results = run(*arguments)
        if self._continuous and not all_true(np.isfinite(results[1])):  # Discrete ones are finite.
            raise Diverged(DIVERGED)
        return results

    def to_user(self, actions: HostArray) -> list[Any]:
        return self._actions.write(actions, self.scaled)


class BatchActor:
    """A `HostActor` for any number of observations up to `most`, padded to one of a few sizes."""

    def __init__(self, actor: Flattened, most: int, *, noisy: bool, scored: bool = False) -> None:
        self._make = functools.partial(HostActor, noisy=noisy, scored=scored)
        self.actor, self._most = actor, most
        full = self._make(actor, most)
        self._by_size = {most: full}
        self.carry_size, self.noise_size = full.carry_size, full.noise_size
        self.executed, self.to_user = full.executed, full.to_user

    def _for_size(self, size: int) -> HostActor:
        act = self._by_size.get(size) or self._by_size.setdefault(
            size, self._make(self.actor, size)
        )
        if act.actor is not self.actor:
            act.set_weights(self.actor)
        return act

    @property
    def held_share(self) -> float | None:
        return self._for_size(self._most).held_share

    def __call__(
        self, carry: HostArray, fields: list[HostArray], mask: OptionalArray, noise: OptionalArray
    ) -> Sequence[HostArray]:
        count = len(carry)
        size = min(max(1 << (count - 1).bit_length(), _SMALLEST_BATCH), self._most)
        if size == count:
            return self._for_size(size)(carry, fields, mask, noise)
        rows = np.minimum(np.arange(size), count - 1)
        mask, noise = (None if x is None else x[rows] for x in (mask, noise))
        results = self._for_size(size)(carry[rows], [x[rows] for x in fields], mask, noise)
        return [x[:count] for x in results]
