"""Scores on problems with sets: `python benchmarks/sets.py [ppo|dqn|salesman] [SEED...]`.

Each run has the default settings and one declaration, the pointer. AdSlots is scored on 5,000
episodes, and AdSlots30, which training never sees, on 1,000.
"""

import sys
import time
from pathlib import Path

import tropism

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from set_tasks import AdSlots, AdSlots30, Salesman

RUNS = {
    "ppo": (tropism.PPO, AdSlots, "slots", 300_000),
    "dqn": (tropism.DQN, AdSlots, "slots", 100_000),
    "salesman": (tropism.PPO, Salesman(), "cities", 4_000_000),
}


def run(name, seed):
    algorithm, env, items, steps = RUNS[name]
    settings = algorithm(network=tropism.Network(pointers={"action": items}))
    began = time.monotonic()
    agent = tropism.train(env, settings, steps=steps, seed=seed, progress=False)
    cells = [name, f"seed {seed}", f"{steps:,} steps", f"{time.monotonic() - began:.0f} s"]
    if env is AdSlots:
        for task, episodes in ((AdSlots, 5000), (AdSlots30, 1000)):
            result = tropism.evaluate(agent, task, episodes=episodes)
            error = result.stderr / task.OPTIMAL
            cells.append(f"{task.__name__} {task.score(result.mean):.3f} ± {error:.3f}")
    else:
        result = tropism.evaluate(agent, env, episodes=2000)
        cells.append(f"tour {-result.mean:.3f} ± {result.stderr:.3f}")
    print(", ".join(cells), flush=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:2] or RUNS:
        for number in sys.argv[2:] or range(3):
            run(chosen, int(number))
