"""The driver for one agent in a compiled environment."""

import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tropism.agent import update
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.agent.trace_cache import cache_trace
from tropism.core import devices
from tropism.core.pytrees import is_key
from tropism.drivers import compiled_loop
from tropism.drivers.compiled_loop import Sums
from tropism.drivers.compiled_rollout import EnvStates, fault_messages
from tropism.envs.compiled.base import CompiledEnv, pack
from tropism.metrics.accumulator import EpisodeStats, Intervals, MetricsAccumulator
from tropism.policy.host import DIVERGED
from tropism.spaces.validation import locate_error
from tropism.utils.errors import Diverged
from tropism.utils.signals import uninterrupted

_CALL_SECONDS = 0.2
"""The target duration of one compiled call. Returning to Python costs about a millisecond."""

# In a checkpoint, the states of the environments are under "lanes/". These serve only the metrics.
_FLAGS, _LAST_ACTION = _FOR_METRICS = "lanes/ever/", "lanes/last_action"

_run = update.jit_in_place(cache_trace(compiled_loop.run, static=1), static_argnums=8)


class CompiledDriver:
    """Runs rollouts and updates on the device, several rows of metrics in each call."""

    row_in_progress = False

    def __init__(self, learner: Learner, env: CompiledEnv, envs: int) -> None:
        learner.regroup(envs)
        learner.move_to_devices(compiled=True)
        self._learner, self._env = learner, pack(env)
        problem = learner.problem
        masked = learner.masked | set(compiled_loop.masked_parts(self._env, problem))
        self._static = problem, tuple(sorted(masked))
        self._rows_per_call = 1
        self._faulted = False

    def start(self) -> None:
        learner = self._learner
        seed = np.uint32(learner.env_seed())
        self._put(compiled_loop.start(self._env, seed, learner.actor.carry_size, self._static))
        learner.make_room(self._states.output.observation)
        learner.masked = set(self._static[1])

    def resume_state(self) -> ResumeState:
        """Return the environments' states, except after a fault, whose cause they may contain."""
        return {} if self._faulted else name_env_states(self._states)

    def restore(self, state: ResumeState) -> str | None:
        self.start()
        leaves, structure = jax.tree.flatten(self._states)
        initial = self.resume_state()
        saved = {k: x for k, x in state.items() if k.startswith("lanes/")}
        saved = {k: x for k, x in saved.items() if not k.startswith(_FOR_METRICS)}
        saved |= {k: state.get(k, x) for k, x in initial.items() if k.startswith(_FOR_METRICS)}
        old, new = ({k: (x.shape, x.dtype) for k, x in p.items()} for p in (saved, initial))
        if old != new:
            return "the checkpoint holds no states that fit them"
        arrays = (jnp.asarray(saved[name]) for name in initial)
        restored = [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if is_key(like) else x
            for x, like in zip(arrays, leaves, strict=True)
        ]
        self._put(jax.tree.unflatten(structure, restored))
        return None

    def _put(self, states: EnvStates) -> None:
        self._states = jax.device_put(states, devices.batch_sharding(self._learner.devices))

    def finish(self) -> Intervals:
        yield from ()

    def run(self, per_row: int, max_rollouts: int, should_pause: Callable[[], bool]) -> Intervals:
        max_rollouts, accumulators = min(max_rollouts, per_row * self._rows_per_call), []
        try:  # The state already includes every row, so all are counted before any is yielded.
            with uninterrupted():
                rows, seconds = self._run_rows(per_row, max_rollouts)
                for row in rows:
                    self._faulted = bool(row.fault[0])
                    accumulators += [record_updates(self._learner, row, seconds)]
        finally:
            yield from accumulators

    def _run_rows(self, per_row: int, max_rollouts: int) -> tuple[list[Sums], float]:
        """Make one compiled call. Return the sums of its rows, and the seconds per row."""
        learner, began = self._learner, time.perf_counter()
        arguments = learner.schedule_table, self._env, self._states, learner.counters, per_row
        with devices.use_mesh(learner.devices):
            self._states, count, sums = learner.run(_run, *arguments, max_rollouts, self._static)
        arrays, structure = jax.tree.flatten(sums)
        rows = list(zip(*map(np.asarray, arrays), strict=True))[: int(count)]
        seconds = (time.perf_counter() - began) / len(rows)
        self._rows_per_call = rows_per_call(seconds)
        return [jax.tree.unflatten(structure, row) for row in rows], seconds


def rows_per_call(seconds_each: float) -> int:
    """Return how many rows of metrics one compiled call should produce."""
    return min(math.ceil(_CALL_SECONDS / seconds_each), compiled_loop.MAX_ROWS)


def name_env_states(states: EnvStates) -> ResumeState:
    """Name the states' arrays for a checkpoint: flags by name, and the rest by leaf order."""
    numbered = {
        f"lanes/{i}": np.asarray(jax.random.key_data(x) if is_key(x) else x)
        for i, x in enumerate(jax.tree.leaves(states._replace(ever={}, last_action=None)))
    }
    named = {_FLAGS + name: states.ever[name] for name in sorted(states.ever)}
    named |= {} if states.last_action is None else {_LAST_ACTION: states.last_action}
    return numbered | {name: np.asarray(x) for name, x in named.items()}


def record_updates(learner: Learner, sums: Sums, seconds: float) -> MetricsAccumulator:
    """Add one row's sums to the learner's counters, and raise the row's fault if it has one."""
    rollouts = sums.rollouts.item()
    steps = rollouts * math.prod(learner.rollout_shape)
    accumulator = MetricsAccumulator(steps, sums.rewards.item(), seconds=seconds)
    stats = EpisodeStats(*(getattr(sums, name).item() for name in EpisodeStats._fields))
    accumulator.add_episodes(stats)
    for name, total in sums.info.items():
        accumulator.add_info(name, total.item(), steps)
    for name, counts in sums.flags.items():
        accumulator.add_flag(name, *counts.tolist())
    for name, change in sums.changes.items():
        accumulator.add_change(name, *change.tolist())
    learner.steps += steps
    metrics = sums.metrics.structure.unflatten(sums.metrics.vector.tolist())
    learner.record_updates(rollouts, metrics, accumulator)
    code, env_index, step = sums.fault.tolist()
    if code:
        message, after = fault_messages(learner.problem)[code - 1]
        if message == DIVERGED:
            raise Diverged(message)
        raise locate_error(message, env_index, step - 1 + after)
    return accumulator
