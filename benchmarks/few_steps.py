"""Learning from little experience: `python benchmarks/few_steps.py [PART...]`.

The parts are `imitation`, `head-start`, `offline` and `model`. docs/benchmarks.md has the methods.
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import tropism

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from applied_tasks import TASKS
from controllers import noisy, reorder, thermostat

INVENTORY, THERMOSTAT, DISPATCH = TASKS
SEEDS, RECORDED, EVALUATION_SEED = range(5), 200, 1000


def score(actor, env, episodes):
    mean = tropism.evaluate(actor, env, episodes=episodes, seed=EVALUATION_SEED).mean
    return TASKS[env].score(mean) if env in TASKS else mean


def new_agent(settings, env, seed):
    made = gym.make(env)
    return tropism.Agent(settings, made.observation_space, made.action_space, seed=seed)


def imitated(settings, controller, env, seed):
    agent = new_agent(settings, env, seed)
    episodes = tropism.record(controller, env, episodes=RECORDED, seed=seed)
    tropism.imitate(agent, episodes, seed=seed, progress=False)
    return agent


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def until(goal, env, agent, seed, every, episodes, most, **options):
    """The steps until a score reaches the goal, the seconds of training, and all scores."""
    scores, reached, paused = [], math.inf, 0.0

    def look(row):
        nonlocal reached, paused
        began = time.perf_counter()
        if row["steps"] >= every * (len(scores) + 1):
            scores.append(score(agent, env, episodes))
            reached = row["steps"] if scores[-1] >= goal else reached
        paused += time.perf_counter() - began
        return reached < math.inf

    began, options = time.perf_counter(), {"progress": False, "eval_episodes": 0, **options}
    tropism.train(env, agent, steps=most, seed=seed, callback=look, **options)
    return reached, time.perf_counter() - began - paused, scores


def imitation():
    table("Task", "Recorded policy", "Imitated", "Agreement")
    for env, task in TASKS.items():
        settings = tropism.PPO(network={"recurrent": "lstm" if env == DISPATCH else None})
        agents = [imitated(settings, task.solve().policy, env, seed) for seed in SEEDS]
        row(
            f"`{env}`",
            f"{score(task.solve().policy, env, 500):.3f}",
            spread([score(agent, env, 500) for agent in agents], ".3f"),
            spread([agent.metrics["agreement"] for agent in agents], ".0%"),
        )


def erratic(env):
    """An Inventory manager who knows the best order, but a third of the time picks any."""
    best, random = TASKS[env].solve().policy, np.random.default_rng(0)

    def order(seen):
        legal = np.flatnonzero(seen["action_mask"])
        return random.choice(legal) if random.random() < 1 / 3 else best(seen)

    return order


def head_start():
    table("Settings", "Start", "Its score", "Lowest score after it", "Steps to 0.95")
    starts = {"Nothing": None, "`reorder`": reorder, "`erratic`": erratic(INVENTORY)}
    for label, settings in [("", tropism.PPO()), ("`gae_lambda=0.5`", tropism.PPO(gae_lambda=0.5))]:
        for name, controller in starts.items():
            runs = []
            for seed in SEEDS:
                agent = new_agent(settings, INVENTORY, seed)
                if controller is not None:
                    agent = imitated(settings, controller, INVENTORY, seed)
                runs.append(until(0.95, INVENTORY, agent, seed, 4096, 300, 400_000))
            steps, _, scores = zip(*runs, strict=True)
            own = f"{score(controller, INVENTORY, 300):.3f}" if controller else ""
            lowest = f"{min(map(min, scores)):.3f}" if controller else ""
            row(label or "Default", name, own, lowest, spread(steps, ",.0f"))


def offline():
    table("Policy", "Score")
    row("`thermostat`", f"{score(thermostat, THERMOSTAT, 100):.3f}")
    row("With noise, as recorded", f"{score(noisy(thermostat, 0), THERMOSTAT, 100):.3f}")
    scores = []
    for seed in SEEDS:
        agent = new_agent(tropism.TD3(cloning_weight=0.4), THERMOSTAT, seed)
        controller = noisy(thermostat, seed)
        agent.experience(tropism.record(controller, THERMOSTAT, episodes=RECORDED, seed=seed))
        agent.update()
        scores.append(score(agent, THERMOSTAT, 100))
    row("`TD3(cloning_weight=0.4)`", spread(scores, ".3f"))


def own_loop_until(goal, env, settings, seed, most=10_000):
    """As `until`, but looking every 200 steps, which is more often than `train` makes a row."""
    agent, simulator, seconds = new_agent(settings, env, seed), gym.make(env), 0.0
    observation, _ = simulator.reset(seed=seed)
    while agent.steps < most:
        began = time.perf_counter()
        for _ in range(200):
            observation, *result = simulator.step(agent.act(observation))
            agent.observe(observation, *result)
            if result[1] or result[2]:
                observation, _ = simulator.reset()
        seconds += time.perf_counter() - began
        if agent.updates and score(agent, env, 100) >= goal:
            return agent.steps, seconds
    return math.inf, seconds


def model():
    table("Task", "Algorithm", "Steps", "Seconds", "Better above, in ms a step")
    ours = tropism.ValueGradient()
    sac = tropism.SAC(update_every=1, warmup_steps=ours.warmup_steps)
    for env, goal in [("Pendulum-v1", -200), (THERMOSTAT, 0.98)]:
        found = []
        for settings in (sac, ours):
            own_loop_until(goal, env, settings, 0, most=1)  # Compiling is not timed.
            runs = np.array([own_loop_until(goal, env, settings, seed) for seed in SEEDS])
            found.append(np.median(runs, 0))
            saved, spent = (found[0] - found[-1]) * [1, -1]
            even = f"{1000 * spent / saved:.0f}" if saved > 0 else ""
            shown = spread(runs[:, 0], ",.0f"), spread(runs[:, 1], ".1f")
            row(f"`{env}`, {goal}", type(settings).__name__, *shown, even)


def main():
    parts = {"imitation": imitation, "head-start": head_start, "offline": offline, "model": model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
