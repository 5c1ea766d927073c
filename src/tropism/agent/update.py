"""The pure functions through which every driver initialises, explores and learns."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray, UInt32

from tropism.algorithms import Algorithm
from tropism.backends import numpy_backend
from tropism.backends.tracing import Unsupported, trace
from tropism.core import randomness
from tropism.core.devices import in_float32
from tropism.core.flat import Flat
from tropism.core.flattened import Flattened
from tropism.core.pytrees import all_finite
from tropism.core.schedules import ScheduleTable
from tropism.core.types import AnyArray
from tropism.data.buffers import join_buffers, split_buffers
from tropism.data.trajectory import Trajectory
from tropism.policy.actor import map_actors
from tropism.spaces.masks import dead_ends
from tropism.spaces.space import Problem
from tropism.utils.errors import TropismError

INIT, NOISE, UPDATE, ENVS = range(4)
"""What a key is for."""

COMPILER_OPTIONS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
"""On a CPU that pass makes several kernels of each sum: a fifth of the compiling, for no speed."""

_NUMPY_WORK = 10**8
"""A state that takes more elements than this to compute is made on its device."""


class Counters(NamedTuple):
    """Where a run stands. All its randomness follows from the first two fields."""

    seed: UInt32[AnyArray, "2"]
    rollouts: UInt32[AnyArray, "*B"]
    steps: Float[AnyArray, ""]
    """A float, which cannot overflow. It feeds schedules; the exact count stays on the host."""

    def _words(self, purpose: int) -> randomness.Words:
        return randomness.folded(randomness.folded(self.seed, np.uint32(purpose)), self.rollouts)

    def key(self, purpose: int) -> PRNGKeyArray:
        return randomness.key_of(self._words(purpose))

    def noise(self, shape: tuple[int, int, int], xp: Any) -> Float[AnyArray, "*B T envs noise"]:
        """For acting in this rollout. NumPy and JAX give the same."""
        drawn = randomness.fractions(
            self._words(NOISE), xp.arange(math.prod(shape), dtype="uint32")
        )
        return drawn.reshape(*self.rollouts.shape, *shape)


class Initializer(NamedTuple):
    """How to make the first state, for settings of one form."""

    shapes: Any
    make: Callable[[list[Any]], list[Any]]

    def __call__(self, schedule_table: ScheduleTable, clock: Counters) -> Any:
        leaves = self.make(jax.tree.leaves((schedule_table, clock)))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)


def initializer(schedule_table: ScheduleTable, problem: Problem, clock: Counters) -> Initializer:
    leaves, structure = jax.tree.flatten((schedule_table, clock))
    return _start(problem, structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))


@functools.lru_cache(maxsize=256)
def _start(
    problem: Problem, structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]
) -> Initializer:
    """In NumPy where it translates, for compiling it would take far longer than running it."""

    @jax.jit
    def initial(leaves: list[Any]) -> Any:
        schedule_table, clock = structure.unflatten(leaves)
        return schedule_table.at(0).init(problem, clock.key(INIT))

    shapes = initial.eval_shape(list(types))
    with contextlib.suppress(Unsupported):
        program = numpy_backend.Program(trace(initial, list(types)), 0)
        if program.size <= _NUMPY_WORK:
            return Initializer(shapes, lambda leaves: program.bind([])(leaves))
    return Initializer(shapes, lambda leaves: jax.tree.leaves(initial(leaves)))


@in_float32
def try_update(
    schedule_table: ScheduleTable,
    state: Any,
    trajectory: Trajectory,
    clock: Counters,
    gradient_steps: Any = None,
) -> tuple[Any, Flat]:
    """One update and its metrics. An algorithm with a replay may be told its `gradient_steps`.

    One that is not finite is not `applied`: all but its buffers must be discarded. That one reports
    zeros, and so does one that takes no `gradient_steps`, as during a warm-up.
    """
    now: Algorithm = schedule_table.at(clock.steps)
    actor = now.policy(state)
    if trajectory.log_prob is None:  # If the algorithm does not read it, it is never computed.
        log_prob = actor.distribution(trajectory).log_prob(trajectory.action)
        trajectory = trajectory.replace(log_prob=log_prob)
    stuck = dead_ends(actor.actions, trajectory.next_mask).values()
    terminated = trajectory.terminated | (trajectory.done & sum(stuck, jnp.array(False)))
    trajectory = trajectory.replace(terminated=terminated)

    told = () if gradient_steps is None else (gradient_steps,)
    learned, metrics = now.update(state, trajectory, clock.key(UPDATE), *told)
    for name, metric in metrics.items():
        if jnp.ndim(metric):
            raise TropismError(f"The metric {name!r} has shape {metric.shape}. Return its mean.")
    learned = map_actors(lambda actor: actor.count_visits(trajectory), learned)
    applied = all_finite(split_buffers(learned)[1]) & (bool(told) or trajectory.valid.any())
    report = Flat.of({**metrics, "learning_rate": now.learning_rate, "updates": 1.0})
    counts = applied & (metrics.get("gradient_steps", 1) > 0)
    report = jax.tree.map(lambda x: jnp.where(counts, x, 0.0), report)
    return learned, Flat.of({**report.tree(), "applied": applied})


def update_if_finite(
    schedule_table: ScheduleTable, state: Any, trajectory: Trajectory, clock: Counters
) -> tuple[Any, Flat]:
    """`attempt`, with the discarding done."""
    learned, report = try_update(schedule_table, state, trajectory, clock)
    buffers, learned = split_buffers(learned)
    kept = jax.lax.cond(
        report.tree()["applied"] > 0, lambda: learned, lambda: split_buffers(state)[1]
    )
    return join_buffers(buffers, kept), report


def join_state(buffers: Flattened, rest: Flattened) -> Any:
    return join_buffers(buffers.tree(), rest.tree())


def split_state(state: Any) -> tuple[Flattened, Flattened]:
    """The buffers, which a program may use up, and the rest."""
    buffers, rest = split_buffers(state)
    return Flattened.of(buffers), Flattened.of(rest)


@functools.partial(jax.jit, donate_argnames="buffers", compiler_options=COMPILER_OPTIONS)
def try_update_in_place(
    buffers: Flattened, rest: Flattened, schedule_table: ScheduleTable, *arguments: Any
) -> tuple[Flattened, Flattened, Flat]:
    """On a parted state. The host can discard a result without the copy that `learn` makes."""
    state, report = try_update(schedule_table, join_state(buffers, rest), *arguments)
    return *split_state(state), report
