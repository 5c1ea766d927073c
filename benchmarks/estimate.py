"""The error and the coverage of `estimate`: `python benchmarks/estimate.py [LOGS] [TASK...]`.

Each log has 200 episodes of a controller that takes a random legal action at half of its steps,
and otherwise the policy's. The policy's true return is known exactly.
"""

import sys
import time
from pathlib import Path

import numpy as np

import tropism

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from applied_tasks import Inventory, Thermostat
from limited_tasks import Milling

EPISODES, RANDOM_SHARE = 200, 0.5


def milling_rule(observation):
    return 0 if observation["wear"][0] > 5 else 1 + int(observation["order"])


def clipped(policy):
    """The optimal controller stays within bounds, but not in all the states of a log."""
    return lambda observation: np.clip(policy(observation), 0, 3000)


TASKS = {
    "Inventory": lambda: (Inventory, Inventory.solve().policy, Inventory.OPTIMAL),
    "Thermostat": lambda: (Thermostat, clipped(Thermostat.solve().policy), Thermostat.OPTIMAL),
    "Milling": lambda: (Milling, milling_rule, Milling.expected(milling_rule)[0]),
}


def log_of(task, policy, seed, episodes=EPISODES):
    rng, env = np.random.default_rng(seed), task()
    explore = tropism.random_policy(env.observation_space, env.action_space, seed=seed + 1000)

    def controller(observation):
        return (explore if rng.random() < RANDOM_SHARE else policy)(observation)

    return tropism.record(controller, task, episodes=episodes, seed=seed)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    for name in sys.argv[2:] or TASKS:
        (task, policy, truth), began = TASKS[name](), time.monotonic()
        results = [
            tropism.estimate(policy, log_of(task, policy, x), env=task()) for x in range(count)
        ]
        span = task.OPTIMAL - task.RANDOM
        errors = np.array([x.mean - truth for x in results]) / span
        print(
            f"{name}: mean error {errors.mean():+.3f} of the span, "
            f"largest {abs(errors).max():.3f}, "
            f"half an interval {np.mean([x.high - x.low for x in results]) / 2 / span:.3f}, "
            f"{sum(x.low <= truth <= x.high for x in results)} of {count} cover the truth, "
            f"the log's own return {np.mean([x.logged - truth for x in results]) / span:+.2f}, "
            f"{(time.monotonic() - began) / count:.1f} s a log",
            flush=True,
        )
