"""Drives one agent through a compiled environment."""

import math
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from tropism.agent import update
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.core import devices
from tropism.core.pytrees import is_key
from tropism.drivers import compiled_loop
from tropism.drivers.compiled_loop import Sums
from tropism.drivers.compiled_rollout import EnvStates, fault_messages
from tropism.envs.compiled.base import CompiledEnv, pack
from tropism.metrics.accumulator import EpisodeStats, MetricsAccumulator
from tropism.policy.host import DIVERGED
from tropism.spaces.validation import locate_error
from tropism.utils.errors import Diverged
from tropism.utils.signals import uninterrupted

_CALL_SECONDS = 0.2
"""Returning to Python costs about a millisecond, so one call computes rows for about this long."""

_EVER = "lanes/ever/"

_run = jax.jit(
    compiled_loop.run,
    static_argnums=(8, 9),
    donate_argnums=0,
    compiler_options=update.COMPILER_OPTIONS,
)


class CompiledDriver:
    def __init__(self, learner: Learner, env: CompiledEnv, envs: int) -> None:
        learner.regroup(envs)
        learner.place(compiled=True)
        self._learner = learner
        self._env = pack(env)
        problem = learner.problem
        masked = learner.masked | set(compiled_loop.masked_parts(self._env, problem))
        self._static = problem, tuple(sorted(masked))
        self._rows_per_call = 1
        self._sound = True

    row_in_progress = False

    def start(self) -> None:
        learner = self._learner
        seed = np.uint32(learner.env_seed())
        self._hold(compiled_loop.start(self._env, seed, learner.actor.carry_size, *self._static))
        learner.masked = set(self._static[1])

    def progress(self) -> ResumeState:
        """After a fault the states are left out, for they may hold what caused it."""
        return named_lanes(self._lanes) if self._sound else {}

    def restore(self, progress: ResumeState) -> str | None:
        self.start()
        leaves, structure = jax.tree.flatten(self._lanes)
        fresh = self.progress()
        # The flags in `info` are no part of the states, so other ones do not make those unfit.
        saved = {k: x for k, x in progress.items() if k.startswith("lanes/") and _EVER not in k}
        saved |= {k: progress.get(k, x) for k, x in fresh.items() if _EVER in k}
        forms = [{k: (x.shape, x.dtype) for k, x in p.items()} for p in (saved, fresh)]
        if forms[0] != forms[1]:
            return "the checkpoint holds no states that fit them"
        arrays = (jnp.asarray(saved[name]) for name in fresh)
        restored = [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if is_key(like) else x
            for x, like in zip(arrays, leaves, strict=True)
        ]
        self._hold(jax.tree.unflatten(structure, restored))
        return None

    def _hold(self, lanes: EnvStates) -> None:
        self._lanes = jax.device_put(lanes, devices.shared_out(self._learner.devices))

    def finish(self) -> Iterator[MetricsAccumulator]:
        yield from ()

    def run(
        self, per_row: int, most: int, should_pause: Callable[[], bool]
    ) -> Iterator[MetricsAccumulator]:
        counts, accumulators = (per_row, min(most, per_row * self._rows_per_call)), []
        try:  # The state is past all the rows, so all are counted before any is reported.
            with uninterrupted():
                rows, seconds = self._compute(*counts)
                for row in rows:
                    self._sound = not row.fault[0]
                    accumulators += [record_updates(self._learner, row, seconds)]
        finally:
            yield from accumulators

    def _compute(self, per_row: int, most: int) -> tuple[list[Sums], float]:
        """The rows, and the seconds that each took."""
        learner, began = self._learner, time.perf_counter()
        arguments = learner.schedule_table, self._env, self._lanes, learner.counters, per_row, most
        with devices.across(learner.devices):
            self._lanes, count, sums = learner.run(_run, *arguments, *self._static)
        arrays, structure = jax.tree.flatten(sums)
        rows = list(zip(*map(np.asarray, arrays), strict=True))[: int(count)]
        seconds = (time.perf_counter() - began) / len(rows)
        self._rows_per_call = rows_per_call(seconds)
        return [jax.tree.unflatten(structure, row) for row in rows], seconds


def rows_per_call(seconds_each: float) -> int:
    return min(math.ceil(_CALL_SECONDS / seconds_each), compiled_loop.MOST_ROWS)


def named_lanes(lanes: EnvStates) -> ResumeState:
    """The arrays in the order of the leaves: the flags by their names, and the rest by number."""
    numbered = {
        f"lanes/{i}": np.asarray(jax.random.key_data(x) if is_key(x) else x)
        for i, x in enumerate(jax.tree.leaves(lanes._replace(ever={})))
    }
    return numbered | {_EVER + name: np.asarray(lanes.ever[name]) for name in sorted(lanes.ever)}


def record_updates(learner: Learner, sums: Sums, seconds: float) -> MetricsAccumulator:
    """Count one row, and raise its fault if it has one."""
    done = sums.rollouts.item()
    steps = done * math.prod(learner.rollout_shape)
    accumulator = MetricsAccumulator(steps, sums.rewards.item(), seconds=seconds)
    accumulator.add_episodes(
        EpisodeStats(*(getattr(sums, name).item() for name in EpisodeStats._fields))
    )
    for name, total in sums.info.items():
        accumulator.add_info(name, total.item(), steps)
    for name, counts in sums.flags.items():
        accumulator.add_flag(name, *counts.tolist())
    learner.steps += steps
    learner.record_updates(
        done, sums.metrics.structure.unflatten(sums.metrics.vector.tolist()), accumulator
    )
    code, env_index, step = sums.fault.tolist()
    if code:
        message, after = fault_messages(learner.problem)[code - 1]
        raise (
            Diverged(message)
            if message == DIVERGED
            else locate_error(message, env_index, step - 1 + after)
        )
    return accumulator
