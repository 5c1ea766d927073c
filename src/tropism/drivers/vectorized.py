"""The driver for many runs of the same structure in a compiled environment, as one `vmap`."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from tropism.agent import update
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.core import devices
from tropism.core.jit_arguments import Flattened
from tropism.drivers import compiled, compiled_loop
from tropism.drivers.compiled_loop import StaticArgs, Sums
from tropism.envs.compiled.base import CompiledEnv, pack
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.spaces import capacity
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


class _Stack:
    """The states of some runs along a first axis, which repeats the last run up to `size`."""

    def __init__(
        self, learners: dict[int, Learner], size: int, env: Any, static: StaticArgs, sharding: Any
    ) -> None:
        self.learners, self.rollouts, self._env = learners, 0, env
        runs = list(learners.values())
        self._runs = runs + runs[-1:] * (size - len(runs))
        initial = [learner.unchecked_initial_state() for learner in self._runs]
        seeds = np.array([learner.env_seed() for learner in self._runs], np.uint32)
        states = _start(env, seeds, runs[0].algorithm.policy(initial[0]).carry_size, static)
        tables = static[0].observations.tables
        needed = capacity.largest(tables, (initial[0], states.output.observation))
        initial = capacity.resize(initial, needed)
        parts = update.split_state(_stack(initial))
        stacked = *parts, _stack([learner.schedule_table for learner in self._runs]), states
        self.buffers, self.rest, self._tables, self.states = jax.device_put(stacked, sharding)

    def arguments(self, per_row: int, until: int) -> tuple[Any, ...]:
        per_run = self.rest, self._tables, self.states, _stack([x.counters for x in self._runs])
        return self.buffers, per_run, self._env, np.int32(per_row), np.int32(until - self.rollouts)

    def advance(self, program: Any, per_row: int, until: int) -> tuple[int, Sums]:
        """Run towards rollout `until`, and return the number of rows and their sums."""
        results = program(*self.arguments(per_row, until))
        self.buffers, self.rest, (self.states, counts, sums) = results
        sums = jax.device_get(sums)
        self.rollouts += max(int(sums.rollouts.sum(1).max()), 1)
        return int(np.asarray(counts)[0]), sums


class VectorizedDriver:
    """Trains the learners' states in stacks. `sync_learners` copies them back.

    XLA runs a program of small kernels on one core, so a CPU has a stack and a thread for each of
    its `cores`. Other devices have a single stack.
    """

    def __init__(
        self, learners: Sequence[Learner], env: CompiledEnv, device: devices.DeviceName, cores: int
    ) -> None:
        first, packed, runs = learners[0], pack(env), len(learners)
        chosen = devices.choose(device, small=False, envs=runs, least_each=1)
        first.require_memory(runs=runs // len(chosen))
        masked = compiled_loop.masked_parts(packed, first.problem)
        static = first.problem, tuple(sorted(masked))
        for learner in learners:
            learner.masked = set(masked)
            learner._warned = first._warned  # Shared, so that each outlier is reported once.
        size = -(-runs // cores) if len(chosen) == 1 and chosen[0].platform == "cpu" else runs
        shared, numbered = (
            (size, packed, static, devices.batch_sharding(chosen)),
            enumerate(learners),
        )
        shares = (dict(itertools.islice(numbered, size)) for _ in range(0, runs, size))
        self._stacks = [_Stack(share, *shared) for share in shares]
        self._compile = functools.cache(
            lambda: _run.lower(*self._stacks[0].arguments(1, 1), static).compile()
        )
        self.failures: dict[int, Diverged] = {}
        """The errors of diverged runs, by index. Such a run keeps its last finite weights."""
        self.fault: TropismError | None = None
        """The environment's first fault, after which no run should continue."""
        self.rollouts = 0
        self._rows_per_call = 1

    def run(self, per_row: int, max_rollouts: int) -> Iterator[tuple[int, MetricsAccumulator]]:
        """Advance every run by up to `max_rollouts`. Yield each row with the index of its run."""
        self.rollouts += min(max_rollouts, per_row * self._rows_per_call)
        arguments = self._compile(), per_row, self.rollouts
        while self.fault is None and (stacks := self._unfinished()):  # A failure ends a call early.
            began = time.perf_counter()
            with ThreadPoolExecutor(len(stacks)) as threads:
                results = list(threads.map(lambda stack: stack.advance(*arguments), stacks))
            seconds = (time.perf_counter() - began) / max(rows for rows, _ in results)
            self._rows_per_call = compiled.rows_per_call(seconds)
            for stack, (rows, sums) in zip(stacks, results, strict=True):
                yield from self._record(stack, rows, sums, seconds)

    def _unfinished(self) -> list[_Stack]:
        live = (x for x in self._stacks if x.learners.keys() - self.failures.keys())
        return [stack for stack in live if stack.rollouts < self.rollouts]

    def _record(
        self, stack: _Stack, rows: int, sums: Sums, seconds: float
    ) -> Iterator[tuple[int, MetricsAccumulator]]:
        arrays, structure = jax.tree.flatten(sums)
        for position, (index, learner) in enumerate(stack.learners.items()):
            try:
                for row in range(0 if index in self.failures else rows):
                    sums = jax.tree.unflatten(structure, [x[position, row] for x in arrays])
                    yield index, compiled.record_updates(learner, sums, seconds)
            except Diverged as error:
                self.failures[index] = error
            except TropismError as error:
                self.fault = self.fault or TropismError(f"With seed {learner.seed}: {error}")

    def sync_weights(self) -> None:
        """Copy each learner's state back without the replay, which is slow to copy."""
        for stack in self._stacks:
            no_buffers, rest = update.split_state(jax.device_get(stack.rest).tree())
            for index, learner in enumerate(stack.learners.values()):
                leaves = [x[index, ...].copy() for x in rest.leaves]
                learner.set_host_state(no_buffers, Flattened(leaves, rest.treedef))

    def sync_learners(self) -> Iterator[ResumeState]:
        """Copy each learner's state back in turn, and yield its environments' resume state."""
        for stack in self._stacks:
            parts = jax.device_get((stack.buffers, stack.rest))
            states = compiled.name_env_states(stack.states)
            for index, learner in enumerate(stack.learners.values()):
                learner.set_split_state(*jax.tree.map(lambda x, i=index: x[i, ...], parts))
                yield {name: x[index, ...] for name, x in states.items()}
