"""Scores within a limit: `python benchmarks/limits.py [ppo|dqn|sac] [COST_SCALE] [SEED...]`.

Each run has the default settings and the limit. The policy that `train` returns is scored exactly,
by backward induction. A seed passes with a score of 0.93 and at most 1.03 times the limit.
"""

import sys
import time
import warnings
from pathlib import Path

import tropism

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from limited_tasks import Milling

RUNS = {"ppo": (tropism.PPO, 500_000), "dqn": (tropism.DQN, 100_000), "sac": (tropism.SAC, 100_000)}


def run(name, scale, seed):
    algorithm, steps = RUNS[name]
    settings, began = algorithm(limits={"cost": Milling.LIMIT * scale}), time.monotonic()
    options = {"steps": steps, "seed": seed, "env_kwargs": {"cost_scale": scale}}
    with warnings.catch_warnings(record=True, action="always") as caught:
        agent = tropism.train(Milling, settings, progress=False, **options)
    total, cost = Milling.expected(agent.policy())
    score, share = Milling.score(total), cost / Milling.LIMIT
    passed = score >= 0.93 and share <= 1.03
    print(
        f"{name}, costs times {scale:g}, seed {seed}: score {score:.3f}, {share:.3f} of the limit, "
        f"price {agent.prices['cost'] * scale:.1f}, {len(caught)} warnings, "
        f"{time.monotonic() - began:.0f} s{'' if passed else ', FAILED'}",
        flush=True,
    )
    if not passed:
        print(f"  {agent.selection}")
    for warning in caught:
        print(f"  {warning.message}")
    return passed


if __name__ == "__main__":
    for chosen in sys.argv[1:2] or RUNS:
        for factor in sys.argv[2:3] or (1, 1e-3, 1e3):
            results = [run(chosen, float(factor), int(x)) for x in sys.argv[3:] or range(10)]
            print(f"{sum(results)} of {len(results)} seeds passed")
