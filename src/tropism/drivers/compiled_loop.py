"""Rollouts of a compiled environment and their updates, as one XLA program."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tropism.agent import update
from tropism.agent.update import Counters
from tropism.algorithms import Algorithm
from tropism.core import devices, randomness
from tropism.core.flat import Flat
from tropism.core.flattened import Flattened
from tropism.core.pytrees import is_key
from tropism.core.schedules import ScheduleTable
from tropism.core.static import Partitioned
from tropism.drivers.compiled_rollout import CompiledRollout, EnvStates, by_precedence
from tropism.envs.compiled.base import first_step
from tropism.metrics.info import warn_of_left_out
from tropism.spaces import masks
from tropism.spaces.space import Problem
from tropism.utils.limits import INFO_FIELDS

MOST_ROWS = 32
"""Of metrics, in one call."""


class Sums(NamedTuple):
    """Over the rollouts of one row of metrics."""

    rollouts: Int[Array, ""]
    rewards: Float[Array, ""]
    episodes: Int[Array, ""]
    returns: Float[Array, ""]
    lengths: Float[Array, ""]
    squared_deviations: Float[Array, ""]
    terminated: Int[Array, ""]
    longest: Int[Array, ""]
    """The six fields from `episodes` to here are those of `reports.accumulator.Episodes`."""
    info: dict[str, Float[Array, ""]]
    flags: dict[str, Float[Array, "2"]]
    """As in `MetricsAccumulator`."""
    metrics: Flat
    healthy: Int[Array, ""]
    """The rollouts whose update was applied."""
    fault: Int[Array, "3"]
    """1 + the index of the first fault's message, its lane and its step. Zeros if there is none."""

    def merged(self, other: "Sums") -> "Sums":
        """Add the sums, pooling the spread of the returns as `Episodes.merged` does."""
        total: Sums = jax.tree.map(jnp.add, self, other)
        ours, theirs = (x.returns / jnp.maximum(x.episodes, 1) for x in (self, other))
        weight = self.episodes * (other.episodes / jnp.maximum(total.episodes, 1))
        between = weight * (theirs - ours) * (theirs - ours)
        return total._replace(
            squared_deviations=total.squared_deviations + between,
            longest=jnp.maximum(self.longest, other.longest),
        )


class Loop(NamedTuple):
    state: Any
    lanes: EnvStates
    counters: Counters


def masked_parts(env: Partitioned, problem: Problem) -> dict[str, Any]:
    """The action leaves that have a mask. This trial step also warns of too large an `info`."""

    def parts(env: Partitioned) -> dict[str, Any]:
        results = first_step(env, problem.actions)
        if left_out := by_precedence(results[1][-1])[INFO_FIELDS:]:
            warn_of_left_out(left_out)
        begun, stepped = (masks.split_mask(problem.actions, x[2], jnp) for x in results)
        return begun | stepped

    return jax.eval_shape(parts, env)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def start(
    env: Partitioned, seed: Array, carry_size: int, problem: Problem, masked: tuple[str, ...]
) -> EnvStates:
    simulation = CompiledRollout(env.unpack(), problem, masked)
    keys = randomness.key_of(
        randomness.bits(jax.random.key(seed, impl="threefry2x32"), (problem.envs, 2))
    )
    seen = simulation.start(keys)
    # Often a state starts as Python's 0 and goes on as floats. A loop needs one type.
    step = jax.vmap(functools.partial(simulation.step, scaled=True))
    actions = jnp.zeros((problem.envs, problem.actions.size), jnp.float32)
    stepped, *_, flags = jax.eval_shape(step, seen.state, actions, keys)
    seen = jax.tree.map(
        lambda x, y: x if is_key(x) else x.astype(jnp.result_type(x, y.dtype)), seen, stepped
    )
    carry = jnp.zeros((problem.envs, carry_size), jnp.float32)
    age, earned = (jnp.zeros(problem.envs, t) for t in (jnp.int32, jnp.float32))
    return EnvStates(
        seen, carry, age, earned, {name: jnp.zeros(problem.envs, bool) for name in flags}
    )


@functools.partial(jax.jit, static_argnums=(3, 4))
def _iterate(
    schedule_table: ScheduleTable,
    env: Partitioned,
    loop: Loop,
    problem: Problem,
    masked: tuple[str, ...],
) -> tuple[Loop, Sums]:
    """One rollout and its update. After a fault no row is valid, so nothing is learned."""
    algorithm: Algorithm = schedule_table.at(0)
    actor, clock = algorithm.policy(loop.state), loop.counters
    shape = algorithm.rollout_length(problem.envs), problem.envs
    noise = devices.share_out(clock.noise((*shape, actor.noise_size), jnp), 1)
    simulation = CompiledRollout(env.unpack(), problem, masked)
    lanes, outcome = simulation.rollout(actor, loop.lanes, noise, clock.key(update.ENVS))

    sound = ~outcome.faults.any()
    row, env_index, flag = jnp.unravel_index(outcome.faults.argmax(), outcome.faults.shape)
    fault = jnp.where(sound, 0, jnp.stack([flag + 1, env_index, outcome.age[row, env_index]]))

    rows = outcome.row.replace(valid=outcome.row.valid & sound)
    clock = clock._replace(steps=clock.steps + rows.valid.size)
    state, metrics = update.update_if_finite(schedule_table, loop.state, rows, clock)
    episodes, returns = rows.done.sum(), outcome.earned.sum(where=rows.done)
    deviations = outcome.earned - returns / jnp.maximum(episodes, 1)
    sums = Sums(
        rollouts=sound.astype(jnp.int32),
        rewards=rows.reward.sum(),
        episodes=episodes,
        returns=returns,
        lengths=outcome.age.sum(where=rows.done, dtype=jnp.float32),
        squared_deviations=jnp.square(deviations).sum(where=rows.done),
        terminated=rows.terminated.sum(),
        longest=outcome.age.max(where=rows.done, initial=0),
        info=jax.tree.map(jnp.sum, outcome.info),
        flags={
            name: jnp.stack([x, outcome.ever[name]]).sum((1, 2), where=rows.done)
            for name, x in outcome.flags.items()
        },
        metrics=metrics,
        healthy=metrics.tree()["applied"].astype(jnp.int32),
        fault=fault,
    )
    return Loop(state, lanes, clock._replace(rollouts=clock.rollouts + 1)), sums


def run(
    buffers: Flattened,
    rest: Flattened,
    schedule_table: ScheduleTable,
    env: Partitioned,
    lanes: EnvStates,
    clock: Counters,
    per_row: Array,
    most: Array,
    problem: Problem,
    masked: tuple[str, ...],
) -> tuple[Flattened, Flattened, tuple[EnvStates, Array, Sums]]:
    """The sums of each row, and how many there are. A row that goes wrong is the last."""

    def iterate(loop: Loop) -> tuple[Loop, Sums]:
        return _iterate(schedule_table, env, loop, problem, masked)

    def body(carry: tuple[Array, Loop, Sums]) -> tuple[Array, Loop, Sums]:
        i, loop, rows = carry
        loop, sums = iterate(loop)
        row = jax.tree.map(lambda xs: xs[i // per_row], rows).merged(sums)
        rows = jax.tree.map(lambda xs, x: xs.at[i // per_row].set(x.astype(xs.dtype)), rows, row)
        return i + 1, loop, rows

    def unfinished(carry: tuple[Array, Loop, Sums]) -> Array:
        i, _, rows = carry
        wrong = rows.fault.any() | ((i % per_row == 0) & (rows.healthy.sum() < i))
        return (i < most) & ~devices.max_over_runs(wrong)

    loop = Loop(update.join_state(buffers, rest), lanes, clock)
    one = jax.eval_shape(iterate, loop)[1]
    rows = jax.tree.map(lambda x: jnp.zeros((MOST_ROWS, *x.shape), x.dtype), one)
    done, loop, rows = jax.lax.while_loop(unfinished, body, (jnp.array(0), loop, rows))
    parts, lanes = devices.share_out(update.split_state(loop.state), None), loop.lanes
    return *parts, (devices.share_out(lanes, 0), -(-done // per_row), rows)
