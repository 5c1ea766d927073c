"""Where a step's time goes with a cheap simulator: `python benchmarks/step_costs.py`. Linux only.

The settings are those of `speed.py`. Each figure is the median of five rounds on one core, in which
a bare loop over the simulator alternates with training.
"""

import os
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np

import tropism

ROUNDS = 5


def bare_step(name, steps):
    """The seconds of a step of the simulator alone, without its resets."""
    env = gym.make(name, disable_env_checker=True)
    actions, seconds = [env.action_space.sample() for _ in range(steps)], 0.0
    env.reset(seed=0)
    for start in range(0, steps, 8):  # No episode of CartPole is shorter.
        began = time.perf_counter()
        for action in actions[start : start + 8]:
            env.step(action)
        seconds += time.perf_counter() - began
        env.reset()
    return seconds / steps


def costs(name, agent, envs, steps):
    """The seconds of a step: simulating, checking and recording, acting, updating, and the rest."""
    rows, began = [], time.perf_counter()
    options = {"envs": envs, "progress": False, "eval_episodes": 0, "callback": rows.append}
    tropism.train(name, agent, steps=steps, **options)
    total, simulator = (time.perf_counter() - began) / steps, bare_step(name, steps // 4)
    parts = ("environment", "acting", "update")
    stepping, *others = (sum(row[f"seconds_{x}"] for row in rows) / steps for x in parts)
    return simulator, stepping - simulator, *others, total - stepping - sum(others), total


def main():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    warnings.simplefilter("ignore", tropism.TropismWarning)
    sys.path.insert(0, str(Path(__file__).parent / "runners"))
    import run_tropism as ours

    print("| Path | Simulator | Checking and recording | Acting | Updating | The rest | Total |")
    print(f"{'|---' * 7}|")
    for path, name, settings, envs, steps in [
        ("ppo", "CartPole-v1", ours.PPO, 8, 102_400),
        ("trpo", "CartPole-v1", ours.TRPO, 8, 51_200),
        ("dqn", "CartPole-v1", ours.DQN, 1, 20_480),
        ("ppo-pendulum", "Pendulum-v1", ours.RELU_PPO, 8, 102_400),
    ]:
        agent = tropism.train(name, settings, steps=8192, envs=envs, progress=False)
        medians = np.median([costs(name, agent, envs, steps) for _ in range(ROUNDS)], 0)
        print(f"| {path} |", *(f"{1e6 * x:.1f} |" for x in medians), flush=True)


if __name__ == "__main__":
    main()
