"""The driver for many runs of the same structure in a compiled environment, as one `vmap`."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tropism.agent import update
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.core import devices
from tropism.drivers import compiled, compiled_loop
from tropism.drivers.compiled_loop import StaticArgs
from tropism.envs.compiled.base import CompiledEnv, pack
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.utils.errors import Diverged, TropismError


@functools.partial(jax.jit, static_argnums=(2, 3))
def _start(env: Any, seeds: Any, carry_size: int, static: StaticArgs) -> Any:
    return jax.vmap(lambda seed: compiled_loop.start(env, seed, carry_size, static))(seeds)


@functools.partial(update.jit_in_place, static_argnums=5)
def _run(buffers: Any, per_run: Any, env: Any, per_row: Any, limit: Any, static: StaticArgs) -> Any:
    def one(buffers: Any, rest: Any, table: Any, states: Any, counts: Any) -> Any:
        return compiled_loop.run(buffers, rest, table, env, states, counts, per_row, limit, static)

    return jax.vmap(one)(buffers, *per_run)


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class VectorizedDriver:
    """Trains the learners' states as one stack. `sync_learners` copies them back."""

    def __init__(
        self, learners: Sequence[Learner], env: CompiledEnv, device: devices.DeviceName
    ) -> None:
        first, self._learners, self._env = learners[0], learners, pack(env)
        chosen = devices.choose(device, small=False, envs=len(learners), least_each=1)
        shapes = first.require_memory(runs=len(learners) // len(chosen))
        masked = compiled_loop.masked_parts(self._env, first.problem)
        self._static = first.problem, tuple(sorted(masked))
        for learner in learners:
            learner.masked = set(masked)
            learner._warned = first._warned  # Shared, so that each outlier is reported once.
        parts = _stack([update.split_state(learner.initial_state()) for learner in learners])
        seeds = np.array([learner.env_seed() for learner in learners], np.uint32)
        states = _start(self._env, seeds, first.algorithm.policy(shapes).carry_size, self._static)
        stacked = *parts, _stack([learner.schedule_table for learner in learners]), states
        placed = jax.device_put(stacked, devices.batch_sharding(chosen))
        self._buffers, self._rest, self._schedule_tables, self._states = placed
        self.failures: dict[int, Diverged] = {}
        """The errors of diverged runs, by index. Such a run keeps its last finite weights."""
        self.fault: TropismError | None = None
        """The environment's first fault, after which no run should continue."""
        self.rollouts = 0
        self._rows_per_call = 1

    def run(self, per_row: int, max_rollouts: int) -> Iterator[tuple[int, MetricsAccumulator]]:
        """Advance every run by up to `max_rollouts`. Yield each row with the index of its run."""
        began, counters = time.perf_counter(), _stack([x.counters for x in self._learners])
        per_run = self._rest, self._schedule_tables, self._states, counters
        max_rollouts = min(max_rollouts, per_row * self._rows_per_call)
        results = _run(self._buffers, per_run, self._env, per_row, max_rollouts, self._static)
        self._buffers, self._rest, (self._states, counts, sums) = results
        rows, sums = int(np.asarray(counts)[0]), jax.device_get(sums)
        arrays, structure = jax.tree.flatten(sums)
        seconds = (time.perf_counter() - began) / rows
        self._rows_per_call = compiled.rows_per_call(seconds)
        self.rollouts += max(int(sums.rollouts.sum(1).max()), 1)
        for index, learner in enumerate(self._learners):
            try:
                for row in range(0 if index in self.failures else rows):
                    sums = jax.tree.unflatten(structure, [x[index, row] for x in arrays])
                    yield index, compiled.record_updates(learner, sums, seconds)
            except Diverged as error:
                self.failures[index] = error
            except TropismError as error:
                self.fault = self.fault or TropismError(f"With seed {learner.seed}: {error}")

    def sync_weights(self) -> None:
        """Copy each learner's state back without the replay, which is slow to copy."""
        rest = jax.device_get(self._rest)
        for index, learner in enumerate(self._learners):
            learner.state = jax.tree.map(lambda x, i=index: x[i], rest).tree()

    def sync_learners(self) -> Iterator[ResumeState]:
        """Copy each learner's state back in turn, and yield its environments' resume state."""
        parts = jax.device_get((self._buffers, self._rest))
        states = compiled.name_env_states(self._states)
        for index, learner in enumerate(self._learners):
            learner.state = update.join_state(*jax.tree.map(lambda x, i=index: x[i], parts))
            yield {name: x[index, ...] for name, x in states.items()}
