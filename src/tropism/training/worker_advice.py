"""Estimates from a run's timings how many workers would speed it up."""

import contextlib
import math
import time

import psutil

from tropism.metrics.accumulator import MetricsAccumulator
from tropism.utils.runtime import available_cores

_SLOW_STEP = 5e-4
"""A simulator that takes fewer seconds for a step gains too little from workers."""
_MESSAGE_SECONDS = 1.5e-3
"""The learner's time for each worker and rollout, as docs/benchmarks.md measures it."""
_MIN_SPEEDUP, _NEARLY_BEST = 1.3, 0.9


class WorkerAdvisor:
    """Watches the rows of a run without workers. The first row is skipped, since it compiles."""

    def __init__(self, rollout_shape: tuple[int, int]) -> None:
        self._rollout_shape, self._rows, self._cpu_before = rollout_shape, 0, 0.0

    def add(self, row: MetricsAccumulator) -> str | None:
        """Return the advice after the second row, if there is any."""
        self._rows += 1
        simulating = row.times["environment"]
        if self._rows > 2 or simulating < _SLOW_STEP * row.steps:
            return None
        before, self._cpu_before = self._cpu_before, _cpu_seconds()
        if not before:
            return None
        other = row.seconds - simulating
        busy = (self._cpu_before - before - other) / simulating
        length, envs = self._rollout_shape
        shared = simulating, other, row.steps / (length * envs)
        workers, speedup = best_workers(*shared, busy=busy, envs=envs, cores=available_cores())
        if speedup < _MIN_SPEEDUP:
            return None
        return (
            f"The simulator takes {1e3 * simulating / row.steps:.3g} ms a step, which is "
            f"{simulating / row.seconds:.0%} of the time. With workers={workers}, training would "
            f"be about {speedup:.1f} times as fast."
        )


def best_workers(
    simulating: float, other: float, rollouts: float, *, busy: float, envs: int, cores: int
) -> tuple[int, float]:
    """Return the fewest workers that are nearly as fast as any number, and their speed-up.

    The first two arguments are the seconds that `rollouts` took. `busy` is the number of cores that
    a step keeps busy: about 1 for a simulator that computes, and 0 for one that waits.
    """

    def speedup(workers: int) -> float:
        share = max(math.ceil(envs / workers) / envs, busy / cores)
        messages = workers * rollouts * _MESSAGE_SECONDS
        return (simulating + other) / (share * simulating + other + messages)

    speedups = {workers: speedup(workers) for workers in range(1, envs + 1)}
    enough = _NEARLY_BEST * max(speedups.values())
    return next(pair for pair in speedups.items() if pair[1] >= enough)


def _cpu_seconds() -> float:
    """Return the CPU time of this process and its children, in which a simulator may run."""
    total = time.process_time() + sum(psutil.Process().cpu_times()[2:4])
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total
