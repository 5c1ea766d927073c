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
from tropism.core.jit_arguments import Flattened, Partitioned
from tropism.core.pytrees import Flat, is_key
from tropism.core.schedules import ScheduleTable
from tropism.drivers.compiled_rollout import (
    CompiledRollout,
    EnvStates,
    read_output,
    sort_info_names,
)
from tropism.envs.compiled.base import first_step
from tropism.metrics.action_change import measured_parts
from tropism.metrics.info import warn_of_left_out
from tropism.spaces import capacity
from tropism.spaces.problem import Problem
from tropism.utils.limits import INFO_FIELDS

MAX_ROWS = 32
"""The most rows of metrics that one call computes."""

StaticArgs = tuple[Problem, tuple[str, ...]]
"""What a program is compiled for: the problem, and the action leaves that must have a mask."""


class Sums(NamedTuple):
    """Sums over the rollouts of one row of metrics."""

    rollouts: Int[Array, ""]
    rewards: Float[Array, ""]
    episodes: Int[Array, ""]
    returns: Float[Array, ""]
    lengths: Float[Array, ""]
    squared_deviations: Float[Array, ""]
    terminated: Int[Array, ""]
    longest: Int[Array, ""]
    """The six fields from `episodes` to here are those of `EpisodeStats`."""
    info: dict[str, Float[Array, ""]]
    flags: dict[str, Float[Array, "2"]]
    """For each flag in `info`, the two counts that `MetricsAccumulator.flags` holds."""
    changes: dict[str, Float[Array, "2"]]
    """For each continuous action part, the sum and the count of its changes."""
    metrics: Flat
    applied: Int[Array, ""]
    """The number of rollouts whose update was applied."""
    fault: Int[Array, "3"]
    """The first fault, or zeros: 1 + the index of its message, its environment and its step."""

    def merge(self, other: "Sums") -> "Sums":
        """Add the sums, pooling the spread of the returns as `EpisodeStats.merge` does."""
        total: Sums = jax.tree.map(jnp.add, self, other)
        mean, other_mean = (x.returns / jnp.maximum(x.episodes, 1) for x in (self, other))
        weight = self.episodes * (other.episodes / jnp.maximum(total.episodes, 1))
        between = weight * (other_mean - mean) * (other_mean - mean)
        return total._replace(
            squared_deviations=total.squared_deviations + between,
            longest=jnp.maximum(self.longest, other.longest),
        )


class Loop(NamedTuple):
    state: Any
    env_states: EnvStates
    counters: Counters


def masked_parts(env: Partitioned, problem: Problem) -> dict[str, Any]:
    """Trace a step to find the action leaves that have a mask. Warn if `info` is too large."""

    def parts(env: Partitioned) -> dict[str, Any]:
        results = first_step(env, problem.actions)
        if left_out := sort_info_names(results[1][-1])[INFO_FIELDS:]:
            warn_of_left_out(left_out)
        at_reset, stepped = (read_output(problem, x[1], x[2])[2] for x in results)
        return at_reset | stepped

    return jax.eval_shape(parts, env)


@functools.partial(jax.jit, static_argnums=(2, 3))
def start(env: Partitioned, seed: Array, carry_size: int, static: StaticArgs) -> EnvStates:
    """Reset all environments, and return their initial states."""
    problem, simulator = static[0], CompiledRollout(env.unpack(), *static)
    key = jax.random.key(seed, impl="threefry2x32")
    keys = randomness.wrap_key(randomness.bits(key, (problem.envs, 2)))
    output = simulator.start(keys)
    # A state often starts as Python's 0 and becomes a float, but a loop needs a fixed dtype.
    step = jax.vmap(functools.partial(simulator.step, scaled=True))
    actions = jnp.zeros((problem.envs, problem.actions.size), jnp.float32)
    stepped, *_, flags = jax.eval_shape(step, output.state, actions, keys)
    output = jax.tree.map(
        lambda x, y: x if is_key(x) else x.astype(jnp.result_type(x, y.dtype)), output, stepped
    )
    carry = jnp.zeros((problem.envs, carry_size), jnp.float32)
    lengths, returns = (jnp.zeros(problem.envs, t) for t in (jnp.int32, jnp.float32))
    ever = {name: jnp.zeros(problem.envs, bool) for name in flags}
    last_action = actions if measured_parts(problem.actions) else None
    return EnvStates(output, carry, lengths, returns, ever, last_action)


@functools.partial(jax.jit, static_argnums=0)
def _iterate(
    static: StaticArgs, schedule_table: ScheduleTable, env: Partitioned, loop: Loop, left: Array
) -> tuple[Loop, Sums]:
    """Run one rollout and its update, or merge up to `left` of them.

    After a fault no step is valid, so nothing is learned.
    """
    algorithm: Algorithm = schedule_table.at(0)
    actor, counters = algorithm.policy(loop.state), loop.counters
    simulator, envs = CompiledRollout(env.unpack(), *static), static[0].envs
    length, most = algorithm.rollout_length(envs), algorithm.mergeable_rollouts(envs)
    count, taken = jnp.int32(1), None
    if most > 1:
        allowed = update.merged_rollouts(left, most, counters.updates, jnp.minimum)
        count = devices.max_over_runs(allowed.astype(jnp.int32))
        taken = count * length
    merged = counters._replace(rollouts=counters.rollouts + jnp.arange(most, dtype=jnp.uint32))
    noise = merged.noise((length, envs, actor.noise_size), actor.held_share, jnp)
    noise = devices.shard_along(jax.lax.collapse(noise, 0, 2), 1)
    key = counters.key(update.ENVS)
    env_states, outcome = simulator.rollout(actor, loop.env_states, noise, key, taken)

    ok = ~outcome.faults.any()
    t, env_index, flag = jnp.unravel_index(outcome.faults.argmax(), outcome.faults.shape)
    fault = jnp.where(ok, 0, jnp.stack([flag + 1, env_index, outcome.episode_length[t, env_index]]))

    batch = outcome.transition.replace(valid=outcome.transition.valid & ok)
    tables = static[0].observations.tables
    batch = capacity.resize(batch, capacity.largest(tables, (batch, loop.state)))
    counters = counters._replace(steps=counters.steps + count * (length * envs))
    state, metrics = update.update_if_finite(schedule_table, loop.state, batch, counters)
    episodes, returns = batch.done.sum(), outcome.episode_return.sum(where=batch.done)
    deviations = outcome.episode_return - returns / jnp.maximum(episodes, 1)
    sums = Sums(
        rollouts=count * ok,
        rewards=batch.reward.sum(),
        episodes=episodes,
        returns=returns,
        lengths=outcome.episode_length.sum(where=batch.done, dtype=jnp.float32),
        squared_deviations=jnp.square(deviations).sum(where=batch.done),
        terminated=batch.terminated.sum(),
        longest=outcome.episode_length.max(where=batch.done, initial=0),
        info=jax.tree.map(jnp.sum, outcome.info),
        flags={
            name: jnp.stack([x, outcome.ever[name]]).sum((1, 2), where=batch.done)
            for name, x in outcome.flags.items()
        },
        changes={
            name: jnp.stack([x, jnp.ones_like(x)]).sum((1, 2), where=batch.valid & ~batch.first)
            for name, x in outcome.changes.items()
        },
        metrics=metrics,
        applied=metrics.tree()["applied"].astype(jnp.int32),
        fault=fault,
    )
    counters = counters._replace(
        rollouts=counters.rollouts + count.astype(jnp.uint32),
        updates=counters.updates + metrics.tree()["updates"],
    )
    return Loop(state, env_states, counters), sums


def run(
    buffers: Flattened,
    rest: Flattened,
    schedule_table: ScheduleTable,
    env: Partitioned,
    env_states: EnvStates,
    counters: Counters,
    per_row: Array,
    max_rollouts: Array,
    static: StaticArgs,
) -> tuple[Flattened, Flattened, tuple[EnvStates, Array, Sums]]:
    """Run up to `max_rollouts` rollouts and updates, stopping after a row that fails.

    Return the learner's buffers and other state, and `(env_states, number of rows, their sums)`.
    """
    iterate = functools.partial(_iterate, static, schedule_table, env)

    def body(carry: tuple[Array, Loop, Sums]) -> tuple[Array, Loop, Sums]:
        i, loop, rows = carry
        left = jnp.minimum(per_row - i % per_row, max_rollouts - i)
        before, (loop, sums) = loop.counters.rollouts, iterate(loop, jnp.int32(left))
        row = jax.tree.map(lambda xs: xs[i // per_row], rows).merge(sums)
        rows = jax.tree.map(lambda xs, x: xs.at[i // per_row].set(x.astype(xs.dtype)), rows, row)
        return i + devices.max_over_runs(jnp.int32(loop.counters.rollouts - before)), loop, rows

    def unfinished(carry: tuple[Array, Loop, Sums]) -> Array:
        i, _, rows = carry
        failed = rows.fault.any() | ((i % per_row == 0) & (rows.applied.sum() < i))
        return (i < max_rollouts) & ~devices.max_over_runs(failed)

    loop = Loop(update.join_state(buffers, rest), env_states, counters)
    row_shapes = jax.eval_shape(iterate, loop, jnp.int32(1))[1]
    rows = jax.tree.map(lambda x: jnp.zeros((MAX_ROWS, *x.shape), x.dtype), row_shapes)
    done, loop, rows = jax.lax.while_loop(unfinished, body, (jnp.int32(0), loop, rows))
    parts = devices.shard_along(update.split_state(loop.state), None)
    return *parts, (devices.shard_along(loop.env_states, 0), -(-done // per_row), rows)
