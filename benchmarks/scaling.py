"""What workers, cores and tuning give: `python benchmarks/scaling.py [PART...]`.

The parts are `speed`, `costs`, `cores` and `tuning`. docs/benchmarks.md has the methods. Without
Ray installed, its rows are left out.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import time

import gymnasium as gym
import psutil

import tropism
from tropism.cluster import remote

CLUSTERS = {"Local": None} | ({"Ray": "ray"} if importlib.util.find_spec("ray") else {})

WIDE = {
    "learning_rate": (1e-5, 1e-1),
    "discount": [0.5, 0.8, 0.9, 0.99, 0.999],
    "gae_lambda": (0.0, 1.0),
    "entropy_weight": (1e-5, 1.0),
    "clip_range": (0.01, 1.0),
    "epochs": (1, 30),
}


class Waiting(gym.Wrapper):
    def step(self, action):
        time.sleep(0.02)
        return self.env.step(action)


class Computing(gym.Wrapper):
    def step(self, action):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        return self.env.step(action)


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def rate(wrapper, rows, settings, **options):
    """Steps a second with the updates, after the first two rows, in which they are compiled."""
    marks = []

    def mark(row):
        marks.append((time.perf_counter(), row["steps"]))
        return len(marks) == 2 + rows

    def make():
        return wrapper(gym.make("CartPole-v1"))

    tropism.train(make, settings, steps=10**7, callback=mark, progress=False, **options)
    return (marks[-1][1] - marks[1][1]) / (marks[-1][0] - marks[1][0])


def speed():
    table("Simulator", "Engine", "Workers", "Steps/s", "Against one worker")
    cases = [("Waits 20 ms", Waiting, 16, 8), ("Computes 1 ms", Computing, 2, 10)]
    for (name, wrapper, workers, rows), engine in itertools.product(cases, CLUSTERS):
        options = {"envs": 16, "cluster": CLUSTERS[engine]}
        one = rate(wrapper, 1 if wrapper is Waiting else rows, tropism.PPO(), workers=1, **options)
        row(name, engine, "1", f"{one:,.0f}", "")
        for overlap in (False, True):
            many = rate(wrapper, rows, tropism.PPO(), workers=workers, overlap=overlap, **options)
            label = f"{workers}" + ", `overlap`" * overlap
            row(name, engine, label, f"{many:,.0f}", f"{many / one:.2f}")


class Idle(tropism.PPO):
    """Learns nothing, which leaves the cost of talking to the workers."""

    def update(self, state, rows, key):
        return state, {}


def costs():
    table(
        "Engine",
        "kB to a worker",
        "kB from it",
        "Learner's ms for it",
        "Its MB, resident",
        "Its MB, unshared",
        "Seconds to start",
    )
    for engine, cluster in CLUSTERS.items():
        row(engine, *_costs(cluster))


def _costs(cluster, workers=2):
    """For each worker and rollout, of 128 steps of one environment."""
    sizes, marks, memory, call = [], [], [], remote.Remote.call

    def measured(self, asked):
        answer = self._exchange(asked)
        sizes.append((len(asked), len(answer)))
        if len(sizes) == 2 * workers:  # Each has made its environments, and reset them.
            ready.append(time.perf_counter())
        return pickle.loads(answer)

    def mark(row):
        marks.append((time.process_time(), row["updates"]))
        if len(marks) == 1:
            for child in psutil.Process().children(recursive=True):
                if any(name in " ".join(child.cmdline()) for name in ("cluster.local", "TropismW")):
                    memory.append(child.memory_full_info())

    settings, ready = Idle(rollout_steps=128), []
    options = {"envs": workers, "progress": False}
    tropism.train("CartPole-v1", settings, steps=256, **options)
    remote.Remote.call, began = measured, time.perf_counter()
    options |= {"workers": workers, "cluster": cluster, "callback": mark}
    tropism.train("CartPole-v1", settings, steps=100_000, **options)
    remote.Remote.call = call
    spent = (marks[-1][0] - marks[1][0]) / (marks[-1][1] - marks[1][1]) / workers
    return (
        *(f"{statistics.median(x) / 1e3:.0f}" for x in zip(*sizes, strict=True)),
        f"{1000 * spent:.2f}",
        f"{max(x.rss for x in memory) / 1e6:.0f}",
        f"{max(x.uss for x in memory) / 1e6:.0f}",
        f"{ready[0] - began:.1f}",
    )


def tuning(out, seed):
    options = {"steps": 80_000, "trials": 60, "processes": 1, "out": out, "seed": seed}
    print(f"\n{tropism.tune('Acrobot-v1', space=WIDE, **options)}")


def cores():
    """Time `train_many` in a process that may use one core, and in one that may use them all."""
    every = sorted(os.sched_getaffinity(0))
    print(f"| Environment | Seconds on 1 core | On {len(every)} | Speed-up |\n{'|---' * 4}|")
    for env in ("tropism/CartPole-v1", "CartPole-v1"):
        one, many = (many_runs(env, allowed) for allowed in (every[-1:], every))
        print(f"| `{env}` | {one:.1f} | {many:.1f} | {one / many:.2f} |", flush=True)


def many_runs(env, allowed):
    """The median seconds of three calls, after one that compiles."""
    call = f"tropism.train_many({env!r}, tropism.PPO(), steps=100_000, seeds=8, progress=False)"
    code = f"import timeit, tropism; print(*timeit.repeat(lambda: {call}, number=1, repeat=4))"
    pin = functools.partial(os.sched_setaffinity, 0, allowed)
    printed = subprocess.check_output([sys.executable, "-c", code], preexec_fn=pin)
    return statistics.median(map(float, printed.split()[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "costs", "cores", "tuning"])
    parser.add_argument("--out", help="A folder for the study.")
    parser.add_argument("--seed", type=int, default=0, help="For the study.")
    arguments = parser.parse_args()
    parts = {
        "speed": speed,
        "costs": costs,
        "cores": cores,
        "tuning": lambda: tuning(arguments.out, arguments.seed),
    }
    for name in arguments.parts:
        parts[name]()


if __name__ == "__main__":
    main()
