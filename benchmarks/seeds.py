"""How dependably the defaults learn: `python benchmarks/seeds.py [WORD...] [--set NAME=VALUE]`.

Each row trains 20 seeds on a compiled environment, and evaluates them on Gymnasium's version of
it. Rows are chosen and resumed as in `scores.py`. `--set` changes a setting, for an ablation.
"""

import argparse
import dataclasses

from scores import Row, print_table, select

from tropism.cli.config_files import apply_assignments
from tropism.metrics.statistics import Summary

BARS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -250}

ROWS = [
    Row(algorithm, f"tropism/{env}", budget, test_env=env)
    for env, algorithm, budget in [
        ("CartPole-v1", "PPO", 100_000),
        ("CartPole-v1", "TRPO", 100_000),
        ("CartPole-v1", "DQN", 50_000),
        ("Acrobot-v1", "PPO", 100_000),
        ("Acrobot-v1", "TRPO", 100_000),
        ("Acrobot-v1", "DQN", 100_000),
        ("Pendulum-v1", "PPO", 100_000),
        ("Pendulum-v1", "TRPO", 100_000),
        ("Pendulum-v1", "A2C", 500_000),
        ("Pendulum-v1", "SAC", 20_000),
        ("Pendulum-v1", "TD3", 20_000),
    ]
]


def cells(row, seeds):
    scores, bar = [row.result(seed)["score"] for seed in range(seeds)], BARS[row.test_env]
    summary = Summary(row.label, scores)
    return {
        "Task": f"`{row.env}`",
        "Algorithm": row.label,
        "Steps": f"{row.budget // 1000}k",
        "Bar": str(bar),
        "Seeds that reach it": f"{sum(score >= bar for score in scores)} of {seeds}",
        "Worst seed": f"{min(scores):.1f}",
        "Interquartile mean": f"{summary.interquartile_mean:.1f} ± {summary.margin:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    given = parser.parse_args()
    changes = apply_assignments({}, given.set)
    rows = [dataclasses.replace(row, changes=changes) for row in select(ROWS, given.words)]
    print_table(cells(row, given.seeds) for row in rows)


if __name__ == "__main__":
    main()
