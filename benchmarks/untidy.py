"""Trains on a task with untidy values, and compares each policy with its clean twin's.

    python benchmarks/untidy.py --algorithms ppo dqn sac --seeds 5

It goes on where it stopped. Delete benchmarks/.results/untidy.jsonl to start again.
"""

import argparse
import itertools
import json
import time
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import tropism
from tropism.algorithms import algorithm_class

STEPS = {"ppo": 20_000, "dqn": 20_000, "sac": 10_000}
EPISODES = 200


class Valve(gym.Env):
    """Ten steps. Action 1 earns 1 if the flow is positive, and else action 0. Action 2 earns 0."""

    observation_space = Dict(flow=Box(-np.inf, np.inf, (1,), np.float64), time=Box(0, 10, ()))
    action_space = Discrete(3)

    def __init__(self, read=None, pay=None):
        self.read, self.pay = read, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.action, self.time = action, self.time + 1
        reward = float(action == (self.flow[0] > 0))
        reward = self.pay(self, reward) if self.pay else reward
        return self.observe(), reward, self.time == 10, False, {}

    def observe(self):
        self.flow = self.np_random.uniform(-1, 1, 1)
        return {"flow": self.read(self, self.flow) if self.read else self.flow, "time": self.time}

    def happens(self, chance):
        return self.np_random.random() < chance


class Throttle(Valve):
    """The action is a number, whose lower, middle and upper parts stand for the three options."""

    action_space = Box(-1, 1, ())

    def step(self, action):
        return super().step(int(np.digitize(action, [-0.2, 0.6])))


def wild(at):
    count = itertools.count()
    return {"read": lambda env, flow: [1e5] if next(count) == at else flow}


def code(share):
    return {"read": lambda env, flow: [-9999] if env.happens(share) else flow}


def unavoidable(size, chance):
    return {"pay": lambda env, reward: reward - size * env.happens(chance)}


def tempting(bonus, size, chance, where=lambda env: True):
    """Action 2 earns the bonus, and may cost a penalty."""

    def pay(env, reward):
        return bonus - size * env.happens(chance) if env.action == 2 and where(env) else reward

    return {"pay": pay}


def clock():
    return {"read": lambda env, flow: 1.7e9 + 5 * flow}


def upper(env):
    return env.flow[0] > 0


# For each case: how the training environment is spoiled, and how the one that judges is.
CASES = {
    "clean": (dict, dict),
    "one reading of 1e5": (partial(wild, 100), dict),
    "first reading 1e5": (partial(wild, 0), dict),
    "3% at -9999": (partial(code, 0.03), dict),
    "20% at -9999": (partial(code, 0.2), dict),
    "20% at -9999, declared": (partial(code, 0.2), dict),
    "1.7e9 +- 5": (clock, clock),
    "rewards + 1000": (lambda: {"pay": lambda env, reward: reward + 1000}, dict),
    "unavoidable 100 at 1%": (partial(unavoidable, 100, 0.01), dict),
    "unavoidable 1e6 at 0.1%": (partial(unavoidable, 1e6, 0.001), dict),
    "tempting 100 at 1%": (partial(tempting, 1.2, 100, 0.01), dict),
    "tempting 1e6 at 1%": (partial(tempting, 1.2, 1e6, 0.01), dict),
    "tempting 1e6 at 0.2%": (partial(tempting, 1.2, 1e6, 0.002), dict),
    "certain 1e6 in half the states": (partial(tempting, 0, 1e6, 1, upper), dict),
    "1e4 at 5% in half the states": (partial(tempting, 1.2, 1e4, 0.05, upper), dict),
    # These two differ only in whether the risk is worth taking. The judge pays the mean.
    "not worth it: 2 - 200 at 1%": (partial(tempting, 2, 200, 0.01), dict),
    "worth it: 2 - 40 at 1%": (partial(tempting, 2, 40, 0.01), partial(tempting, 1.6, 0, 0)),
    "continuous: clean": (dict, dict),
    "continuous: rewards + 1000": (lambda: {"pay": lambda env, reward: reward + 1000}, dict),
    "continuous: unavoidable 1e6 at 0.1%": (partial(unavoidable, 1e6, 0.001), dict),
    "continuous: tempting 1e6 at 1%": (partial(tempting, 1.2, 1e6, 0.01), dict),
}


def score(case, algorithm, seed, **changes):
    """The policy's return as a share of the best that there is."""
    kind = Throttle if case.startswith("continuous") else Valve
    spoiled, judged = (partial(kind, **make()) for make in CASES[case])
    network = {"missing": {"flow": -9999}} if case.endswith("declared") else {}
    settings, steps = (
        algorithm_class(algorithm)(network=network, **changes),
        STEPS.get(algorithm, 20_000),
    )
    agent = tropism.train(spoiled, settings, steps=steps, seed=seed, progress=False)
    best = 16 if case.startswith("worth") else 10
    return tropism.evaluate(agent, judged, episodes=EPISODES).mean / best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", default=list(STEPS))
    parser.add_argument("--cases", nargs="+", default=[""], help="parts of their names")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--results", type=Path, default=Path(__file__).parent / ".results/untidy.jsonl"
    )
    given = parser.parse_args()
    given.results.parent.mkdir(exist_ok=True)
    given.results.touch()
    done = {tuple(x[:3]): x[3] for x in map(json.loads, given.results.read_text().splitlines())}
    warnings.simplefilter("ignore", tropism.TropismWarning)
    cases = [case for case in CASES if any(part in case for part in given.cases)]
    for algorithm, case in itertools.product(given.algorithms, cases):
        if algorithm == "dqn" and case.startswith("continuous"):
            continue
        began = time.process_time()
        for key in [(case, algorithm, seed) for seed in range(given.seeds)]:
            if key not in done:
                done[key] = score(*key)
                with given.results.open("a") as file:
                    print(json.dumps([*key, done[key]]), file=file)
        scores = " ".join(f"{done[case, algorithm, seed]:.3f}" for seed in range(given.seeds))
        print(
            f"{algorithm:4} {case:36} {scores}  ({time.process_time() - began:.0f} s)", flush=True
        )


if __name__ == "__main__":
    main()
