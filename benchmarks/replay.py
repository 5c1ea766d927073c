"""The cost of an insert and of a draw as the replay grows: `python benchmarks/replay.py`."""

import statistics
import time

import jax
import numpy as np
from gymnasium import spaces

from tropism.data.replay import Replay
from tropism.data.sample import SequenceSample
from tropism.data.trajectory import zero_trajectory
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

PROBLEM = Problem(Space(spaces.Box(-1, 1, (16,))), ActionSpace(spaces.Discrete(4)), envs=4)
REPEATS = 200


def rows(length):
    blank = zero_trajectory(PROBLEM, (length, PROBLEM.envs), 0, np)
    return blank.replace(valid=~blank.valid)


def insert(replay, i):
    return replay.add(rows(8))


def draw(replay, i):
    index = replay.draw(jax.random.key(i), 128)
    sample = SequenceSample.at(replay, index, burn_in=0, length=1, n_step=3, discount=0.99)
    seen = sample.slots.observation["observation"].sum((0, 2)) + sample.reward[0]
    return replay.reprioritize(index, 1 + seen)


def microseconds(operation, capacity):
    replay = Replay.empty(PROBLEM, 0, capacity)
    for _ in range(4):
        replay = jax.jit(Replay.add)(replay, rows(capacity // 16))
    repeat = jax.jit(
        lambda replay: jax.lax.fori_loop(0, REPEATS, lambda i, r: operation(r, i), replay),
        donate_argnums=0,
    )
    times = []
    for _ in range(8):
        began = time.perf_counter()
        replay = jax.block_until_ready(repeat(replay))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) / REPEATS * 1e6


if __name__ == "__main__":
    print("| Capacity | Insert 32 steps (µs) | Draw and reprioritise 128 (µs) |\n|---|---|---|")
    for capacity in (10_000, 1_000_000):
        cells = [f"{microseconds(operation, capacity):.0f}" for operation in (insert, draw)]
        print(f"| {capacity:,} | {' | '.join(cells)} |")
