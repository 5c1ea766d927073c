"""What the algorithms learn, over three seeds: `python benchmarks/scores.py [WORD...]`.

Only rows whose names hold all the words are run. Finished runs are kept in `benchmarks/.results`,
so the command goes on where it stopped. A run is repeated if its settings have changed; after any
other change, delete that folder. Some rows need `gymnasium[box2d,mujoco]`, `minigrid` or
`gymnasium-robotics`.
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

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
sys.path.insert(0, str(EXAMPLES))
import applied_tasks  # noqa: E402
import hidden_velocity  # noqa: E402, F401
import sparse_tasks  # noqa: E402


class LongDispatch(applied_tasks.Dispatch):
    """The contract has to be remembered for 13 steps, and not 8."""

    HORIZON = 14


_solution = LongDispatch.solve()
LongDispatch.OPTIMAL, LongDispatch.RANDOM = _solution.optimal, _solution.random
gym.register("LongDispatch-v0", LongDispatch)
TASKS = applied_tasks.TASKS | sparse_tasks.TASKS | {"LongDispatch-v0": LongDispatch}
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

    def plan(self):
        """The settings, the number of environments, and the most whole rollouts in the budget."""
        kind = algorithm_class(self.algorithm)
        settings, envs = kind(**self.changes), kind.default_envs
        rollout = envs * settings.rollout_length(envs)
        return settings, envs, self.budget // rollout * rollout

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
        task = self.env.split("/")[-1].split(":")[-1]
        file = HERE / ".results" / f"{self.algorithm} {task} {identity.hexdigest()[:8]} {seed}.json"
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
INVENTORY, THERMOSTAT, DISPATCH, STOCKROOM, CRANE, LONG_DISPATCH = TASKS
EXPLORE = {"explore": True}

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
    Row("TRPO", LONG_DISPATCH, 300_000, 1000, LSTM),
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

RARE = [
    Row("PPO", STOCKROOM, 500_000),
    Row("PPO", STOCKROOM, 500_000, changes=EXPLORE),
    Row("DQN", STOCKROOM, 200_000, changes=EXPLORE),
    Row("PPO", "minigrid:MiniGrid-MultiRoom-N4-S5-v0", 1_500_000, changes=EXPLORE),
    Row("PPO", INVENTORY, 300_000, 3000, EXPLORE),
    Row("PPO", "MountainCarContinuous-v0", 100_000),
    Row("SAC", CRANE, 60_000, 1000),
    Row("SAC", "gymnasium_robotics:FetchReach-v4", 20_000),
]

MUJOCO = [
    Row("SAC", f"{name}-v5", 100_000, 20) for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant")
]


def cells(row, seeds):
    results = [row.result(seed) for seed in range(seeds)]
    scores = [result["score"] for result in results]
    median, form = statistics.median(scores), ".3f" if max(map(abs, scores)) < 10 else ".1f"
    found = {
        "Task": row.task,
        "Algorithm": row.label,
        "Steps": f"{math.ceil(row.budget / 1000):,}k",
        "Median": f"{median:{form}}",
        f"Seeds {', '.join(map(str, range(seeds)))}": ", ".join(
            f"{score:{form}}" for score in scores
        ),
    }
    if row.published is None:
        found["Standard error"] = f"{max(result['stderr'] for result in results):{form}}"
    else:
        bar = row.bar()
        found["Published"], found["Bar"] = f"{row.published:g}", f"{bar:.1f}"
        found["Met"] = f"{sum(score >= bar for score in scores)} of {seeds}"
    return found | {"Seconds": f"{statistics.median(result['seconds'] for result in results):.0f}"}


def select(rows, words):
    return [row for row in rows if all(x.lower() in (row.label + row.task).lower() for x in words)]


def print_table(rows):
    for number, found in enumerate(rows):
        if not number:
            print(f"\n| {' | '.join(found)} |\n{'|---' * len(found)}|")
        print(f"| {' | '.join(found.values())} |", flush=True)


def main():
    tables = {"defaults": DEFAULTS, "zoo": ZOO, "rare": RARE, "mujoco": MUJOCO}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--table", action="append", choices=tables)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    for name in given.table or tables:
        print_table(cells(row, given.seeds) for row in select(tables[name], given.words))


if __name__ == "__main__":
    main()
