"""The pure functions that every driver uses to initialise a state, draw noise and update."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray, UInt32

from tropism.agent.trace_cache import cache_trace
from tropism.algorithms import Algorithm
from tropism.backends import numpy_backend
from tropism.backends.tracing import Unsupported, trace
from tropism.core import randomness
from tropism.core.devices import in_float32
from tropism.core.jit_arguments import Flattened
from tropism.core.moments import mean
from tropism.core.pytrees import Flat, all_finite, map_nodes
from tropism.core.schedules import ScheduleTable
from tropism.core.types import AnyArray, Metrics, Scalar
from tropism.data.buffers import join_buffers, split_buffers
from tropism.data.trajectory import Trajectory
from tropism.policy.actor import Actor
from tropism.policy.multipliers import Multipliers
from tropism.policy.novelty import Novelty
from tropism.policy.persistence import Persistence, hold_noise
from tropism.spaces.actions import ActionSpace
from tropism.spaces.masks import dead_ends
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError

INIT, NOISE, UPDATE, ENVS, HOLD = range(5)
"""The purposes of random keys. Each has its own stream."""

COMPILER_OPTIONS: dict[str, Any] = {
    # On a CPU this pass splits each sum into several kernels: a fifth of compile time, for no gain.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,  # The default is 256, even where the processor has more.
}
jit_in_place = functools.partial(jax.jit, donate_argnums=0, compiler_options=COMPILER_OPTIONS)
"""`jax.jit` for a program that updates a state. Its first argument, the buffers, is donated."""

_UPDATES_PER_MERGED = 32

_MAX_NUMPY_ELEMENTS = 10**8
"""A state whose initialisation computes more elements than this is made on its device."""


class Counters(NamedTuple):
    """A run's seed and counters. All of its randomness derives from the first two fields."""

    seed: UInt32[AnyArray, "2"]
    rollouts: UInt32[AnyArray, "*B"]
    steps: Float[AnyArray, ""]
    """The steps for schedules, as a float, which cannot overflow. The host has the exact count."""
    updates: Scalar = 0.0

    def _key_data(self, purpose: int) -> randomness.KeyData:
        stream = randomness.fold_key_data(self.seed, np.uint32(purpose))
        return randomness.fold_key_data(stream, self.rollouts)

    def key(self, purpose: int) -> PRNGKeyArray:
        return randomness.wrap_key(self._key_data(purpose))

    def noise(
        self, shape: tuple[int, int, int], held_share: Scalar | None, xp: Any
    ) -> Float[AnyArray, "*B T envs noise"]:
        """Return this rollout's action noise, which is identical in NumPy and JAX."""
        key_data, indices = self._key_data(NOISE), xp.arange(math.prod(shape), dtype="uint32")
        noise = randomness.uniform_at(key_data, indices).reshape(*self.rollouts.shape, *shape)
        if held_share is None:
            return noise
        step = self.rollouts[..., None] * np.uint32(shape[0]) + xp.arange(shape[0], dtype="uint32")
        stream = randomness.fold_key_data(self.seed, np.uint32(HOLD))
        return hold_noise(noise, held_share, stream, step, xp)


class Initializer(NamedTuple):
    """Creates the initial state for any settings with the same pytree structure."""

    shapes: Any
    make: Callable[[list[Any]], list[Any]]

    def __call__(self, schedule_table: ScheduleTable, counters: Counters) -> Any:
        leaves = self.make(jax.tree.leaves((schedule_table, counters)))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)


def initializer(schedule_table: ScheduleTable, problem: Problem, counters: Counters) -> Initializer:
    leaves, structure = jax.tree.flatten((schedule_table, counters))
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    return _build_initializer(problem, structure, types)


@functools.lru_cache(maxsize=256)
def _build_initializer(
    problem: Problem, structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]
) -> Initializer:
    """Build an initialiser, in NumPy if possible: compiling takes far longer than running it."""

    @jax.jit
    def initial(leaves: list[Any]) -> Any:
        schedule_table, counters = structure.unflatten(leaves)
        return schedule_table.at(0).init(problem, counters.key(INIT))

    shapes = initial.eval_shape(list(types))
    with contextlib.suppress(Unsupported):
        program = numpy_backend.Program(trace(initial, list(types)), 0)
        if program.size <= _MAX_NUMPY_ELEMENTS:
            return Initializer(shapes, lambda leaves: program.bind([])(*leaves))
    return Initializer(shapes, lambda leaves: jax.tree.leaves(initial(leaves)))


@in_float32
def try_update(
    schedule_table: ScheduleTable,
    state: Any,
    trajectory: Trajectory,
    counters: Counters,
    gradient_steps: Any = None,
) -> tuple[Any, Flat]:
    """Run one update, and return the new state and the metrics.

    If the result is not finite, the metric `applied` is 0, and the caller must discard all but the
    buffers. The metrics are then zeros, as they are when no gradient step is taken during a
    warm-up. The argument `gradient_steps` is only for an algorithm with a replay.
    """
    algorithm: Algorithm = schedule_table.at(counters.steps)
    actor = algorithm.policy(state)
    trajectory = actor.with_previous_actions(trajectory)
    if trajectory.log_prob is None:  # If the algorithm does not read it, it is never computed.
        log_prob = actor.distribution(trajectory).log_prob(trajectory.action)
        trajectory = trajectory.replace(log_prob=log_prob)
    trajectory = _terminate_at_dead_ends(actor.actions, trajectory)
    state, trajectory, own_metrics = _update_exploration(algorithm, state, trajectory)
    if (multipliers := actor.multipliers) is not None:
        if gradient_steps is None:  # Otherwise the steps are recorded ones, of another policy.
            multipliers = multipliers.update(trajectory, algorithm.limits)
        state = map_nodes(Multipliers, lambda _: multipliers, state)
        trajectory = algorithm.charge_costs(trajectory, multipliers.charge(trajectory.cost))
        own_metrics |= multipliers.metrics(algorithm.limits)

    extra = () if gradient_steps is None else (gradient_steps,)
    new_state, metrics = algorithm.update(state, trajectory, counters.key(UPDATE), *extra)
    for name, metric in metrics.items():
        if jnp.ndim(metric):
            raise TropismError(f"The metric {name!r} has shape {metric.shape}. Return its mean.")
    new_state = map_nodes(Actor, lambda actor: actor.count_visits(trajectory), new_state)
    applied = all_finite(split_buffers(new_state)[1]) & (bool(extra) or trajectory.valid.any())
    metrics = {**metrics, **own_metrics, "learning_rate": algorithm.learning_rate}
    envs = trajectory.valid.shape[1]
    sizes = algorithm.rollout_length(envs), algorithm.mergeable_rollouts(envs)
    return new_state, _summed(metrics, applied, count_rollouts(trajectory, *sizes))


def _summed(metrics: Metrics, applied: Scalar, rollouts: Scalar) -> Flat:
    """Convert an update's metrics to sums over its merged rollouts, which each count as one."""
    means = Flat.of({**metrics, "applied": 1.0, "updates": 1.0})
    names = np.array(list(means.tree()))  # They are in the order of the vector.
    reported = applied & ((metrics.get("gradient_steps", 1) > 0) | (names == "applied"))
    factors = jnp.where(names == "gradient_steps", 1, rollouts)
    return jax.tree.map(lambda x: jnp.where(reported, factors * x, 0.0), means)


def merged_rollouts(left: Any, most: int, updates: Any, minimum: Any = min) -> Any:
    """Return how many of a row's `left` rollouts to collect for one call, which may take `most`.

    The statistics and the call itself can cost more than a small update. Early in a run nothing is
    merged, so the policy never lags by more than a small share of its `updates`. Timing has no
    influence, so every driver merges the same rollouts, and a run can be resumed exactly.
    """
    count = minimum(minimum(left, most), updates // _UPDATES_PER_MERGED)
    return count + (count == 0)


def count_rollouts(steps: Trajectory, length: int, most: int) -> Any:
    """Return the number of rollouts of `length` that a trajectory merges, in NumPy or JAX."""
    if most == 1 or len(steps.valid) != most * length:
        return 1
    return steps.valid.reshape(most, -1).any(1).sum().clip(1)


def _terminate_at_dead_ends(actions: ActionSpace, steps: Trajectory) -> Trajectory:
    """Treat an episode as terminated if its final observation has no legal action."""
    no_legal_action = sum(dead_ends(actions, steps.next_mask).values(), jnp.array(False))
    terminated = steps.terminated | (steps.done & no_legal_action)
    hindsight = steps.hindsight and _terminate_at_dead_ends(actions, steps.hindsight)
    return steps.replace(terminated=terminated, hindsight=hindsight)


def _update_exploration(
    algorithm: Algorithm, state: Any, steps: Trajectory
) -> tuple[Any, Trajectory, Metrics]:
    """Update the actor's `Novelty` and `Persistence`, and add any bonus to the steps."""
    actor, metrics, reward = algorithm.policy(state), {}, steps.reward
    if actor.novelty is not None:
        assert algorithm.explore_weight is not None
        # The first rollout has no statistics but its own.
        updated = actor.normalizer.update(steps.observation, steps.valid, None)
        novelty, bucket = actor.novelty.update(actor.normalizer.or_if_empty(updated), steps)
        state = map_nodes(Novelty, lambda _: novelty, state)
        bonus = algorithm.explore_weight * novelty.bonus(bucket)
        steps, reward = algorithm.add_bonus(steps, bonus, bucket), reward + bonus
        metrics["novelty_bonus"] = mean(bonus, steps.valid)
    if actor.persistence is not None:
        persistence = actor.persistence.update(
            steps.replace(reward=reward),
            off_policy=algorithm.uses_replay,
            continuous=actor.actions.size * bool(actor.actions.continuous.all()),
        )
        state = map_nodes(Persistence, lambda _: persistence, state)
        metrics["held_noise"] = persistence.share
    return state, steps, metrics


def update_if_finite(
    schedule_table: ScheduleTable, state: Any, trajectory: Trajectory, counters: Counters
) -> tuple[Any, Flat]:
    """Run `try_update`, and keep the old state, except its buffers, if the result is not finite."""
    new_state, report = try_update(schedule_table, state, trajectory, counters)
    buffers, new_state = split_buffers(new_state)
    applied = report.tree()["applied"] > 0
    rest = jax.lax.cond(applied, lambda: new_state, lambda: split_buffers(state)[1])
    return join_buffers(buffers, rest), report


def join_state(buffers: Flattened, rest: Flattened) -> Any:
    return join_buffers(buffers.tree(), rest.tree())


def split_state(state: Any) -> tuple[Flattened, Flattened]:
    """Split a state into its buffers, which a program may donate, and the rest."""
    buffers, rest = split_buffers(state)
    return Flattened.of(buffers), Flattened.of(rest)


@jit_in_place
@cache_trace
def try_update_in_place(
    buffers: Flattened, rest: Flattened, schedule_table: ScheduleTable, *arguments: Any
) -> tuple[Flattened, Flattened, Flat]:
    """Run one update, reusing the buffers' arrays. The caller discards a non-finite result.

    That avoids the copy that `update_if_finite` makes.
    """
    state, report = try_update(schedule_table, join_state(buffers, rest), *arguments)
    return *split_state(state), report


@jit_in_place
def store_in_place(
    buffers: Flattened, rest: Flattened, schedule_table: ScheduleTable, steps: Trajectory
) -> tuple[Flattened, Flattened, None]:
    """Run `Algorithm.store`, reusing the buffers' arrays."""
    return *split_state(schedule_table.at(0).store(join_state(buffers, rest), steps)), None
