"""A team's speed on one pinned core: `python benchmarks/team_speed.py [agents|rllib]`. Linux only.

`agents` times a step with 3 and with 30 alike agents, less the simulator's own time. `rllib` times
PPO on simple_spread beside RLlib, with equal settings, which runs in a network namespace with only
the loopback device. It is installed under `--peers` on first use. Compiling is not timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import tropism

HERE = Path(__file__).parent
PACKAGES = ["torch==2.13.0", "ray[rllib]==2.61.0", "pettingzoo==1.28.0", "mpe2==1.2.0"]


class Crowd(ParallelEnv):
    """Alike agents that observe 8 numbers, in episodes of 25 steps."""

    metadata = {}  # noqa: RUF012
    _space, _actions = spaces.Box(-1, 1, (8,)), spaces.Discrete(5)

    def __init__(self, count):
        self.possible_agents = [f"agent_{i}" for i in range(count)]
        self._shown = np.random.default_rng(0).uniform(-1, 1, (26, count, 8)).astype("f")

    def observation_space(self, agent):
        return self._space

    def action_space(self, agent):
        return self._actions

    def reset(self, seed=None, options=None):
        self.agents, self._time = self.possible_agents[:], 0
        return dict(zip(self.agents, self._shown[0], strict=True)), {x: {} for x in self.agents}

    def step(self, actions):
        names, self._time = self.agents, self._time + 1
        self.agents = names if self._time < 25 else []
        outcome = float(actions["agent_0"]), False, not self.agents
        observations = dict(zip(names, self._shown[self._time], strict=True))
        return observations, *(dict.fromkeys(names, x) for x in outcome), {x: {} for x in names}


def seconds_a_step(env, settings, steps, **options):
    """Time all but the first rows of a run. Like RLlib's, it evaluates nothing."""
    marks = []

    def mark(row):
        if not marks and row["steps"] >= 3000:
            marks.extend([time.perf_counter(), row["steps"]])

    options |= {"callback": mark, "progress": False, "eval_episodes": 0}
    team = tropism.train(env, settings, steps=steps, **options)
    return (time.perf_counter() - marks[0]) / (team.steps - marks[1])


def simulator_seconds(env):
    actions, began = dict.fromkeys(env.possible_agents, 0), time.perf_counter()
    for _ in range(400):
        env.reset()
        while env.agents:
            env.step(actions)
    return (time.perf_counter() - began) / (400 * 25)


def agents(rounds):
    for kind, steps in ((tropism.PPO, 40_000), (tropism.DQN, 12_000)):
        times = {3: [], 30: []}
        for seed in range(rounds):
            for count, own in times.items():
                options = {"env_kwargs": {"count": count}, "seed": seed}
                total = seconds_a_step(Crowd, kind(), steps, **options)
                own.append(1e6 * (total - simulator_seconds(Crowd(count))))
        few, many = map(statistics.median, times.values())
        print(f"{kind.__name__}: {few:.0f} µs with 3 agents, {many:.0f} with 30: {many / few:.2f}x")


def rllib(rounds, peers):
    python = peers / "rllib" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", peers / "rllib"], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    settings, rates = tropism.PPO(rollout_steps=128, minibatch_size=256, epochs=10), []
    for seed in range(rounds):
        ours = 1 / seconds_a_step("mpe2:mpe/simple_spread-v4", settings, 20_000, seed=seed, envs=8)
        with tempfile.TemporaryDirectory() as home:
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks about clouds.
            variables = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0"}
            variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            runner = [python, HERE / "runners" / "run_rllib.py", "8192", str(seed)]
            command = ["unshare", "--net", "--map-root-user", *runner]
            output = subprocess.check_output(command, env=os.environ | variables)
        rates.append((ours, json.loads(output.splitlines()[-1])["rate"]))
        print("Tropism {:,.0f} steps/s, RLlib {:,.0f}".format(*rates[-1]), flush=True)
    ratios = [a / b for a, b in rates]
    print(f"{statistics.median(ratios):.1f}x, from {min(ratios):.1f} to {max(ratios):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["agents", "rllib"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=HERE / ".peers")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if arguments.part != "rllib":
        agents(arguments.rounds)
    if arguments.part != "agents":
        rllib(arguments.rounds, arguments.peers)
