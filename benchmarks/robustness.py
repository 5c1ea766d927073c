"""Randomized against plain training: `python benchmarks/robustness.py [SEED...]`.

Both agents are swept over Pendulum's gravity from 5 to 15, on the same 100 episodes at each point.
"""

import sys

import tropism

ENV, GRAVITY, STEPS = "tropism/Pendulum-v1", [5.0, 7.5, 10.0, 12.5, 15.0], 500_000

if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or range(3)):
        options = {"steps": STEPS, "seed": seed, "progress": False}
        agents = {
            "plain": tropism.train(ENV, tropism.PPO(), **options),
            "randomized": tropism.train(ENV, tropism.PPO(), randomize={"g": (5, 15)}, **options),
        }
        result = tropism.sweep(agents, "Pendulum-v1", {"g": GRAVITY}, episodes=100)
        worst = result.results[result.means("plain").argmin()]
        print(f"Seed {seed}\n{result}\n{worst.verdict('randomized', 'plain')}", flush=True)
