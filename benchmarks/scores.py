"""What the algorithms learn, over three seeds: `python benchmarks/scores.py [WORD...]`.

Only rows whose names hold all the words are run. Finished runs are kept in `benchmarks/.results`,
so the command goes on where it stopped. A run is repeated if its settings have changed; after any
other change, delete that folder. LunarLander and Hopper need `gymnasium[box2d,mujoco]`.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

import gymnasium as gym

import tropism
from tropism.algorithms import algorithm_class
from tropism.cli.config_files import read_file

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
sys.path.insert(0, str(EXAMPLES))
import hidden_velocity  # noqa: E402, F401
from applied_tasks import TASKS  # noqa: E402

SEEDS = (0, 1, 2)
EVALUATION_SEED = 1000


@dataclasses.dataclass(frozen=True)
class Row:
    algorithm: str
    env: str
    budget: int
    episodes: int = 100
    changes: dict = dataclasses.field(default_factory=dict)
    published: float | None = None
    test_env: str | None = None

    @property
    def label(self):
        changes = self.changes.get("network", {}) | self.changes
        shown = [f"`{key}={value!r}`" for key, value in changes.items() if key != "network"]
        return ", ".join([self.algorithm, *shown]).replace("'", '"')

    @property
    def task(self):
        return f"`{self.env}`" + f", played on `{self.test_env}`" * bool(self.test_env)

    @property
    def file(self):
        """The row's settings file, if the defaults were not enough."""
        path = EXAMPLES / "settings" / f"{self.algorithm}-{self.env.split('-')[0]}.toml".lower()
        return path if path.exists() else None

    def plan(self):
        """The settings, the number of environments, and the most whole rollouts in the budget."""
        given = (read_file(self.file) if self.file else {}) | self.changes
        kind = algorithm_class(given.pop("algorithm", self.algorithm))
        envs, steps = given.pop("envs", kind.default_envs), given.pop("steps", self.budget)
        settings = kind(**given)
        rollout = envs * settings.rollout_length(envs)
        return settings, envs, min(steps, self.budget) // rollout * rollout

    def measure(self, seed):
        settings, envs, steps = self.plan()
        began = time.process_time()
        agent = tropism.train(self.env, settings, steps=steps, envs=envs, seed=seed, progress=False)
        seconds = time.process_time() - began
        env = self.test_env or self.env
        result = tropism.evaluate(agent, env, episodes=self.episodes, seed=EVALUATION_SEED)
        score = TASKS[env].score if env in TASKS else float
        error = score(result.mean + result.stderr) - score(result.mean)
        return {"score": score(result.mean), "stderr": error, "seconds": seconds}

    def result(self, seed):
        identity = hashlib.sha256(repr((self.task, self.episodes, self.plan())).encode())
        name = f"{self.algorithm} {self.env.split('/')[-1]} {identity.hexdigest()[:8]} {seed}.json"
        file = HERE / ".results" / name
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            text = json.dumps(self.measure(seed))
            file.write_text(text)
        return json.loads(file.read_text())

    def bar(self):
        """95% of the way from a random policy's return to the published one."""
        if self.env == "MountainCar-v0":  # Every random episode returns -200.
            return -115.0
        env = gym.make(self.env)
        policy = tropism.random_policy(env.observation_space, env.action_space)
        random = tropism.evaluate(policy, env, seed=EVALUATION_SEED).mean
        return random + 0.95 * (self.published - random)


LSTM, GRU = ({"network": {"recurrent": cell}} for cell in ("lstm", "gru"))
INVENTORY, THERMOSTAT, DISPATCH = TASKS

DEFAULTS = [
    Row("PPO", INVENTORY, 300_000, 3000),
    Row("TRPO", INVENTORY, 300_000, 1500),
    Row("DQN", INVENTORY, 300_000, 1500),
    Row("SAC", INVENTORY, 75_000, 1500),
    Row("PPO", THERMOSTAT, 300_000, 1000),
    Row("TRPO", THERMOSTAT, 300_000, 300),
    Row("SAC", THERMOSTAT, 30_000, 300),
    Row("TD3", THERMOSTAT, 30_000, 300),
    Row("PPO", DISPATCH, 300_000, 1000),
    Row("PPO", DISPATCH, 300_000, 1000, LSTM),
    Row("PPO", DISPATCH, 300_000, 1000, GRU),
    Row("TRPO", DISPATCH, 150_000, 1000, LSTM),
    Row("DQN", DISPATCH, 150_000, 1000, LSTM | {"bins": 11}),
    Row("SAC", DISPATCH, 20_000, 1000, LSTM),
    Row("PPO", "tropism/CartPole-v1", 100_000),
    Row("PPO", "tropism/CartPole-v1", 100_000, test_env="CartPole-v1"),
    Row("PPO", "tropism/Catch-v0", 100_000, 500),
    Row("DQN", "tropism/Catch-v0", 30_000, 500),
]

ZOO = [  # RL Baselines3 Zoo's tuned results, each with its budget of steps.
    Row(algorithm, env, budget, published=published, changes=LSTM if "NoVelocity" in env else {})
    for env, algorithm, published, budget in [
        ("CartPole-v1", "PPO", 500, 100_000),
        ("CartPole-v1", "A2C", 500, 500_000),
        ("CartPole-v1", "TRPO", 500, 100_000),
        ("CartPole-v1", "DQN", 500, 50_000),
        ("Acrobot-v1", "PPO", -73.5, 1_000_000),
        ("Acrobot-v1", "A2C", -83.4, 500_000),
        ("Acrobot-v1", "TRPO", -83.1, 100_000),
        ("Acrobot-v1", "DQN", -76.6, 100_000),
        ("MountainCar-v0", "PPO", -110.4, 1_000_000),
        ("MountainCar-v0", "DQN", -100.8, 120_000),
        ("Pendulum-v1", "PPO", -172.2, 100_000),
        ("Pendulum-v1", "TRPO", -174.6, 100_000),
        ("Pendulum-v1", "SAC", -157.0, 20_000),
        ("Pendulum-v1", "TD3", -151.9, 20_000),
        ("LunarLander-v3", "PPO", 242.1, 1_000_000),
        ("LunarLander-v3", "DQN", 154.4, 100_000),
        ("Hopper-v5", "PPO", 2410, 1_000_000),
        ("CartPoleNoVelocity-v1", "PPO", 500, 100_000),
    ]
]


def cells(row):
    results = [row.result(seed) for seed in SEEDS]
    scores = [result["score"] for result in results]
    median, form = statistics.median(scores), ".3f" if max(map(abs, scores)) < 10 else ".1f"
    found = {
        "Task": row.task,
        "Algorithm": row.label,
        "Steps": f"{math.ceil(row.budget / 1000):,}k",
        "Median": f"{median:{form}}",
        "Seeds 0, 1, 2": ", ".join(f"{score:{form}}" for score in scores),
    }
    if row.published is None:
        found["Standard error"] = f"{max(result['stderr'] for result in results):{form}}"
    else:
        bar = row.bar()
        found["Published"], found["Bar"] = f"{row.published:g}", f"{bar:.1f}"
        found["Met"] = "yes" if median >= bar else "no"
        found["Settings"] = f"`{row.file.name}`" if row.file else "default"
    return found | {"Seconds": f"{statistics.median(result['seconds'] for result in results):.0f}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = [word.lower() for word in parser.parse_args().words]
    for table in (DEFAULTS, ZOO):
        chosen = [row for row in table if all(w in (row.label + row.task).lower() for w in words)]
        for number, found in enumerate(map(cells, chosen)):
            if not number:
                print(f"\n| {' | '.join(found)} |\n{'|---' * len(found)}|")
            print(f"| {' | '.join(found.values())} |", flush=True)


if __name__ == "__main__":
    main()
