"""Runs rollouts of a compiled environment and their updates as one XLA program."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tropism.agent import learning
from tropism.agent.learner import Learner, uninterrupted
from tropism.agent.learning import Clock
from tropism.agent.saving import Progress
from tropism.algorithms import Algorithm
from tropism.core import masks
from tropism.core.buffers import join_buffers, split_buffers
from tropism.core.flat import Flat
from tropism.core.foreign import Packed
from tropism.core.reading import located
from tropism.core.schedules import Timetable
from tropism.core.spaces import Problem
from tropism.core.trees import is_key
from tropism.drivers.rollout import Lanes, Simulation, fault_messages
from tropism.envs.compiled import CompiledEnv, first_step, pack
from tropism.reports.tally import Tally

_CALL_SECONDS, _CALL_ROWS = 0.2, 32
"""Returning to Python costs about a millisecond, so one call computes rows for about this long."""


class Sums(NamedTuple):
    """Over the rollouts of one row of metrics."""

    rollouts: Int[Array, ""]
    rewards: Float[Array, ""]
    episodes: Int[Array, ""]
    returns: Float[Array, ""]
    lengths: Float[Array, ""]
    info: dict[str, Float[Array, ""]]
    metrics: Flat
    healthy: Int[Array, ""]
    """The rollouts whose update was applied."""
    fault: Int[Array, "3"]
    """1 + the index of the first fault's message, its lane and its step. Zeros if there is none."""


class Loop(NamedTuple):
    state: Any
    lanes: Lanes
    clock: Clock


class CompiledDriver:
    def __init__(self, learner: Learner, env: CompiledEnv, envs: int) -> None:
        learner.regroup(envs)
        self._learner = learner
        self._env = pack(env)
        problem = learner.problem
        masked = learner.masked | set(_masked_parts(self._env, problem))
        self._static = problem, tuple(sorted(masked))
        self._rows_per_call = 1
        self._sound = True

    amid_row = False

    def start(self) -> None:
        learner = self._learner
        seed = np.uint32(learner.env_seed())
        self._lanes = _start(self._env, seed, learner.actor.carry_size, *self._static)
        learner.masked = set(self._static[1])

    def progress(self) -> Progress:
        """After a fault the states are left out, for they may hold what caused it."""
        leaves = jax.tree.leaves(self._lanes) if self._sound else []
        return {
            f"lanes/{i}": np.asarray(jax.random.key_data(x) if is_key(x) else x)
            for i, x in enumerate(leaves)
        }

    def restore(self, progress: Progress) -> str | None:
        self.start()
        leaves, structure = jax.tree.flatten(self._lanes)
        saved = {name: x for name, x in progress.items() if name.startswith("lanes/")}
        forms = [{k: (x.shape, x.dtype) for k, x in p.items()} for p in (saved, self.progress())]
        if forms[0] != forms[1]:
            return "the checkpoint holds no states that fit them"
        arrays = (jnp.asarray(saved[f"lanes/{i}"]) for i in range(len(leaves)))
        restored = [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if is_key(like) else x
            for x, like in zip(arrays, leaves, strict=True)
        ]
        self._lanes = jax.tree.unflatten(structure, restored)
        return None

    def finish(self) -> Iterator[Tally]:
        yield from ()

    def run(self, per_row: int, most: int, should_pause: Callable[[], bool]) -> Iterator[Tally]:
        counts, tallies = (per_row, min(most, per_row * self._rows_per_call)), []
        try:  # The state is past all the rows, so all are counted before any is reported.
            with uninterrupted():
                rows, seconds = self._compute(*counts)
                for row in rows:
                    tallies += [self._account(row, seconds)]
        finally:
            yield from tallies

    def _compute(self, per_row: int, most: int) -> tuple[list[Sums], float]:
        """The rows, and the seconds that each took."""
        learner, began = self._learner, time.perf_counter()
        arguments = learner.timetable, self._env, self._lanes, learner.clock, per_row, most
        self._lanes, count, sums = learner.run(_run, *arguments, *self._static)
        arrays, structure = jax.tree.flatten(sums)
        rows = list(zip(*map(np.asarray, arrays), strict=True))[: int(count)]
        seconds = (time.perf_counter() - began) / len(rows)
        self._rows_per_call = min(math.ceil(_CALL_SECONDS / seconds), _CALL_ROWS)
        return [jax.tree.unflatten(structure, row) for row in rows], seconds

    def _account(self, sums: Sums, seconds: float) -> Tally:
        learner = self._learner
        done, rewards, episodes, returns, lengths = (total.item() for total in sums[:5])
        steps = done * math.prod(learner.rollout_shape)
        tally = Tally(steps, rewards, episodes, returns, lengths, seconds)
        for name, total in sums.info.items():
            tally.add_info(name, total.item(), steps)
        learner.steps += steps
        learner.account(done, sums.metrics, tally)
        code, lane, step = sums.fault.tolist()
        if code:
            self._sound = False
            message, after = fault_messages(learner.problem)[code - 1]
            raise located(message, lane, step - 1 + after)
        return tally


def _masked_parts(env: Packed, problem: Problem) -> dict[str, Any]:
    def parts(env: Packed) -> dict[str, Any]:
        begun, stepped = (masks.split_mask(problem.actions, x[2], jnp) for x in first_step(env))
        return begun | stepped

    return jax.eval_shape(parts, env)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _start(
    env: Packed, seed: Array, carry_size: int, problem: Problem, masked: tuple[str, ...]
) -> Lanes:
    simulation = Simulation(env.unpack(), problem, masked)
    keys = jax.random.split(jax.random.key(seed), problem.envs)
    seen = simulation.start(keys)
    # Often a state starts as Python's 0 and goes on as floats. A loop needs one type.
    step = jax.vmap(functools.partial(simulation.step, scaled=True))
    actions = jnp.zeros((problem.envs, problem.actions.size), jnp.float32)
    stepped = jax.eval_shape(step, seen.state, actions, keys)[0]
    seen = jax.tree.map(
        lambda x, y: x if is_key(x) else x.astype(jnp.result_type(x, y.dtype)), seen, stepped
    )
    carry = jnp.zeros((problem.envs, carry_size), jnp.float32)
    return Lanes(seen, carry, *(jnp.zeros(problem.envs, t) for t in (jnp.int32, jnp.float32)))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _iterate(
    timetable: Timetable, env: Packed, loop: Loop, problem: Problem, masked: tuple[str, ...]
) -> tuple[Loop, Sums]:
    """One rollout and its update. After a fault no row is valid, so nothing is learned."""
    algorithm: Algorithm = timetable.at(0)
    actor, clock = algorithm.policy(loop.state), loop.clock
    shape = algorithm.rollout_length(problem.envs), problem.envs
    noise = learning.rollout_noise(clock, (*shape, actor.noise_size))
    simulation = Simulation(env.unpack(), problem, masked)
    lanes, outcome = simulation.rollout(actor, loop.lanes, noise, clock.key(learning.ENVS))

    sound = ~outcome.faults.any()
    row, lane, flag = jnp.unravel_index(outcome.faults.argmax(), outcome.faults.shape)
    fault = jnp.where(sound, 0, jnp.stack([flag + 1, lane, outcome.age[row, lane]]))

    rows = outcome.row.replace(valid=outcome.row.valid & sound)
    clock = clock._replace(steps=clock.steps + rows.valid.size)
    state, metrics = learning.learn(timetable, loop.state, rows, clock)
    sums = Sums(
        rollouts=sound.astype(jnp.int32),
        rewards=rows.reward.sum(),
        episodes=rows.done.sum(),
        returns=outcome.earned.sum(where=rows.done),
        lengths=outcome.age.sum(where=rows.done, dtype=jnp.float32),
        info=jax.tree.map(jnp.sum, outcome.info),
        metrics=metrics,
        healthy=metrics.tree()["applied"].astype(jnp.int32),
        fault=fault,
    )
    return Loop(state, lanes, clock._replace(rollouts=clock.rollouts + 1)), sums


@functools.partial(jax.jit, static_argnames=("problem", "masked"), donate_argnames="buffers")
def _run(
    buffers: Any,
    rest: Any,
    timetable: Timetable,
    env: Packed,
    lanes: Lanes,
    clock: Clock,
    per_row: Array,
    most: Array,
    problem: Problem,
    masked: tuple[str, ...],
) -> tuple[Any, Any, tuple[Lanes, Array, Sums]]:
    """The sums of each row, and how many there are. A row that goes wrong is the last."""

    def iterate(loop: Loop) -> tuple[Loop, Sums]:
        return _iterate(timetable, env, loop, problem, masked)

    def body(carry: tuple[Array, Loop, Sums]) -> tuple[Array, Loop, Sums]:
        i, loop, rows = carry
        loop, sums = iterate(loop)
        return i + 1, loop, jax.tree.map(lambda xs, x: xs.at[i // per_row].add(x), rows, sums)

    def unfinished(carry: tuple[Array, Loop, Sums]) -> Array:
        i, _, rows = carry
        return (i < most) & ~rows.fault.any() & ((i % per_row > 0) | (rows.healthy.sum() == i))

    loop = Loop(join_buffers(buffers, rest), lanes, clock)
    one = jax.eval_shape(iterate, loop)[1]
    rows = jax.tree.map(lambda x: jnp.zeros((_CALL_ROWS, *x.shape), x.dtype), one)
    done, loop, rows = jax.lax.while_loop(unfinished, body, (jnp.array(0), loop, rows))
    return *split_buffers(loop.state), (loop.lanes, -(-done // per_row), rows)
