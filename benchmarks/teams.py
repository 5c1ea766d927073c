"""Scores of teams and of self-play: `python benchmarks/teams.py [NAME [SEED...]]`.

Every run has the default settings. A score is on episodes that training never saw.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pettingzoo

import tropism

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import team_tasks
from team_tasks import Feeder

SPREAD, SPEAKER = "mpe2:mpe/simple_spread-v4", "mpe2:mpe/simple_speaker_listener-v4"
TIC_TAC_TOE, CONNECT_FOUR = "pettingzoo:classic/tictactoe-v3", "pettingzoo:classic/connect_four-v3"
RPS = "pettingzoo:classic/rps-v2"


def feeder(team, env):
    result = tropism.evaluate(team, env, episodes=5000)
    error = result.stderr / (Feeder.OPTIMAL - Feeder.RANDOM)
    return f"score {Feeder.score(result.mean):.3f} ± {error:.3f}"


def spread(team, env):
    rules = {"own": team_tasks.own_landmark, "nearest": team_tasks.nearest_landmarks}
    result = tropism.compare({"team": team, **rules}, env, episodes=1000)
    gaps = (f"{x} {result[x].mean:.2f}, lead {result.difference('team', x)}" for x in rules)
    return f"return {result['team'].mean:.2f}; " + "; ".join(gaps)


def speaker(team, env):
    scrambled = tropism.evaluate(team, env, episodes=500, fixed={"speaker_0": "random"})
    result = tropism.evaluate(team, env, episodes=500)
    return f"return {result.mean:.2f}, and with a random speaker {scrambled.mean:.2f}"


def tic_tac_toe(team, env):
    policy = team.policy()
    lost = [team_tasks.losing_lines(policy[name], i == 0) for i, name in enumerate(team)]
    return f"losing lines from each seat {lost}"


def connect_four(team, env):
    opponents = {"random": "random", "two moves ahead": team_tasks.TwoMovesAhead()}
    games = {
        k: tropism.evaluate(team, env, episodes=1000, opponent=x) for k, x in opponents.items()
    }
    return ", ".join(f"wins {(x.returns > 0).mean():.1%} against {k}" for k, x in games.items())


def rock_paper_scissors(team, env):
    policy, shares = team.policy(), []
    for name in team:
        for seen in range(pettingzoo.make("parallel", "classic/rps-v2").observation_space(name).n):
            actions = [policy[name](seen) for _ in range(5000)]
            shares += list(np.bincount(actions, minlength=3) / len(actions))
    return (
        f"each action's share, over seats and observations: {min(shares):.3f} to {max(shares):.3f}"
    )


RUNS = {
    "feeder-ppo": (tropism.PPO, Feeder, 500_000, feeder),
    "feeder-dqn": (tropism.DQN, Feeder, 300_000, feeder),
    "unnumbered": (tropism.PPO, lambda: Feeder(numbered=False), 500_000, feeder),
    "spread": (tropism.PPO, SPREAD, 1_500_000, spread),
    "spread-long": (tropism.PPO, SPREAD, 3_000_000, spread),
    "speaker": (tropism.PPO, SPEAKER, 1_000_000, speaker),
    "tic-tac-toe": (tropism.PPO, TIC_TAC_TOE, 1_000_000, tic_tac_toe),
    "connect-four": (tropism.PPO, CONNECT_FOUR, 1_000_000, connect_four),
    "rps": (tropism.PPO, RPS, 200_000, rock_paper_scissors),
}


def run(name, seed, steps=None, **settings):
    algorithm, env, budget, measure = RUNS[name]
    began = time.monotonic()
    team = tropism.train(
        env, algorithm(**settings), steps=steps or budget, seed=seed, progress=False
    )
    seconds = time.monotonic() - began
    print(
        f"{name}, seed {seed}, {team.steps:,} steps, {seconds:.0f} s: {measure(team, env)}",
        flush=True,
    )
    return team


if __name__ == "__main__":
    for chosen in sys.argv[1:2] or RUNS:
        for number in sys.argv[2:] or range(3):
            run(chosen, int(number))
