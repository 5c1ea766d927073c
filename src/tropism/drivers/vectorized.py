"""Drives many agents of one form through a compiled environment, as one vectorised program."""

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
from tropism.envs.compiled.base import CompiledEnv, pack
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.spaces.space import Problem
from tropism.utils.errors import Diverged, TropismError

Static = tuple[Problem, tuple[str, ...]]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _start(env: Any, seeds: Any, carry_size: int, static: Static) -> Any:
    return jax.vmap(lambda seed: compiled_loop.start(env, seed, carry_size, *static))(seeds)


@functools.partial(
    jax.jit, static_argnums=5, donate_argnums=0, compiler_options=update.COMPILER_OPTIONS
)
def _run(buffers: Any, own: Any, env: Any, per_row: Any, most: Any, static: Static) -> Any:
    def one(buffers: Any, rest: Any, schedule_table: Any, lanes: Any, clock: Any) -> Any:
        return compiled_loop.run(
            buffers, rest, schedule_table, env, lanes, clock, per_row, most, *static
        )

    return jax.vmap(one)(buffers, *own)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class VectorizedDriver:
    """It holds the learners' states, stacked, and gives them back in `sync_learners`."""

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
            learner._warned = first._warned  # So that one warning of an outlier speaks for all.
        parts = _stacked([update.split_state(learner.initial_state()) for learner in learners])
        seeds = np.array([learner.env_seed() for learner in learners], np.uint32)
        lanes = _start(self._env, seeds, first.algorithm.policy(shapes).carry_size, self._static)
        everything = *parts, _stacked([learner.schedule_table for learner in learners]), lanes
        placed = jax.device_put(everything, devices.shared_out(chosen))
        self._buffers, self._rest, self._timetables, self._lanes = placed
        self.failures: dict[int, Diverged] = {}
        """By a run's number. Its weights stay as they were when they were last finite."""
        self.fault: TropismError | None = None
        """The environment's first, after which no run should go on."""
        self.rollouts = 0
        self._rows_per_call = 1

    def run(self, per_row: int, most: int) -> Iterator[tuple[int, MetricsAccumulator]]:
        """Up to `most` rollouts of every run. It yields each row with the number of its run."""
        began, clocks = time.perf_counter(), _stacked([x.counters for x in self._learners])
        own = self._rest, self._timetables, self._lanes, clocks
        most = min(most, per_row * self._rows_per_call)
        self._buffers, self._rest, (self._lanes, counts, sums) = _run(
            self._buffers, own, self._env, per_row, most, self._static
        )
        rows, sums = int(np.asarray(counts)[0]), jax.device_get(sums)
        arrays, structure = jax.tree.flatten(sums)
        seconds = (time.perf_counter() - began) / rows
        self._rows_per_call = compiled.rows_per_call(seconds)
        self.rollouts += max(int(sums.rollouts.sum(1).max()), 1)
        for number, learner in enumerate(self._learners):
            try:
                for row in range(0 if number in self.failures else rows):
                    sums = jax.tree.unflatten(structure, [x[number, row] for x in arrays])
                    yield number, compiled.record_updates(learner, sums, seconds)
            except Diverged as error:
                self.failures[number] = error
            except TropismError as error:
                self.fault = self.fault or TropismError(f"With seed {learner.seed}: {error}")

    def sync_weights(self) -> None:
        """Give each learner its state without the replay, which would take long to copy."""
        rest = jax.device_get(self._rest)
        for number, learner in enumerate(self._learners):
            learner.state = jax.tree.map(lambda x, i=number: x[i], rest).tree()

    def sync_learners(self) -> Iterator[ResumeState]:
        """Give each learner in turn its state, and yield what `resume` needs of its lanes."""
        parts, lanes = (
            jax.device_get((self._buffers, self._rest)),
            compiled.named_lanes(self._lanes),
        )
        for number, learner in enumerate(self._learners):
            learner.state = update.join_state(*jax.tree.map(lambda x, i=number: x[i], parts))
            yield {name: x[number, ...] for name, x in lanes.items()}
