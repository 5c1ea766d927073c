"""What ten times the size costs: `python benchmarks/growth.py [WORD...]`. Linux only.

Each size is a process on one core. Time is for one step of training, after compiling. Memory is
the peak of the whole process.
"""

import json
import os
import resource
import subprocess
import sys
import time
import timeit

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tropism


class Still(gym.Env):
    """It costs next to nothing, so the time is Tropism's."""

    action_space = spaces.Discrete(2)

    def __init__(self, fields=1, size=4):
        self.observation_space = spaces.Dict(
            {f"x{i}": spaces.Box(-1, 1, (size,)) for i in range(fields)}
        )
        self.observation_space.seed(0)
        self._shown = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self._shown, {}

    def step(self, action):
        return self._shown, float(action), False, False, {}


class Queue(Still):
    """A set of `items`, one of which the action picks from `most` indices."""

    observation_space = spaces.Sequence(spaces.Box(-1, 1, (4,)), stack=True)

    def __init__(self, items, most):
        self.action_space = spaces.Discrete(most)
        self._shown = np.random.default_rng(0).uniform(-1, 1, (items, 4)).astype("f")


def pointing(items, most):
    network = tropism.Network(pointers={"action": "observation"})
    return lambda: Queue(items, most), tropism.PPO(network=network), 8


def ppo(**changes):
    return tropism.PPO(epochs=2, **{"rollout_steps": 32, **changes})


def lstm(length):
    network = tropism.Network(recurrent="lstm")
    return ppo(
        network=network, rollout_steps=length, chunk_length=length, minibatch_size=8 * length
    )


AXES = {  # The smaller size, and from a size the environment, the settings and their number.
    "environments, host": (32, lambda n: (Still, ppo(), n)),
    "environments, compiled": (256, lambda n: ("tropism/CartPole-v1", ppo(), n)),
    "replay capacity": (
        200_000,
        lambda n: (Still, tropism.DQN(replay_capacity=n, priority_exponent=0.6), 4),
    ),
    "observation size": (1000, lambda n: (lambda: Still(size=n), ppo(), 8)),
    "observation fields": (20, lambda n: (lambda: Still(fields=n), ppo(), 8)),
    "items in a small set": (12, lambda n: pointing(n, 1000)),
    "items in a large set": (100, lambda n: pointing(n, 1000)),
    "a pointer's options, with 12 items": (100, lambda n: pointing(12, n)),
    "sequence length": (32, lambda n: (Still, lstm(n), 8)),
}


PACKED = "one Box of 200, or 200 fields"


def measure(axis, size):
    packed = (lambda: Still(size, 200 // size)), tropism.PPO(), 8
    env, settings, envs = packed if axis == PACKED else AXES[axis][1](size)
    options, began = {"envs": envs, "progress": False}, time.perf_counter()
    agent = tropism.train(env, settings, steps=1100, **options)
    starting, rows = time.perf_counter() - began, []
    tropism.train(env, agent, steps=10**9, max_seconds=2, callback=rows.append, **options)
    each = 1e6 / np.median([row["steps_per_second"] for row in rows])
    return each, starting, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(words):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"| What grows | Sizes | µs a step | Seconds to start | Peak MB |\n{'|---' * 5}|")
    sizes = {axis: (size, 10 * size) for axis, (size, _) in AXES.items()} | {PACKED: (1, 200)}
    for axis, pair in sizes.items():
        if all(word in axis for word in words):
            commands = ([sys.executable, __file__, "--one", axis, str(n)] for n in pair)
            results = zip(*(json.loads(subprocess.check_output(x)) for x in commands), strict=True)
            forms = zip([pair, *results], [",", ".1f", ".1f", ".0f"], strict=True)
            print(
                f"| {axis} |",
                *(f"{a:{form}} to {b:{form}} |" for (a, b), form in forms),
                flush=True,
            )
    shown = Still(200, 1).reset()[0]
    seconds = min(timeit.repeat(lambda: np.concatenate(list(shown.values())), number=1000))
    print(f"\nJoining 200 fields in NumPy, without any check, takes {1e3 * seconds:.1f} µs.")


if __name__ == "__main__":
    tropism.configure(cache=False)
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]))))
    else:
        main(sys.argv[1:])
