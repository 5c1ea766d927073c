"""Draws the pictures of docs/teams.md: `python benchmarks/team_pictures.py spread|game [FILE]`.

It trains the team as that page does, unless FILE holds one. A game needs its run folder.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pettingzoo
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from mpe2 import simple_spread_v4
from teams import SPREAD, TIC_TAC_TOE

import tropism
from tropism.storage.runs import RunFolder

DOCS = Path(__file__).parents[1] / "docs"


def spread(path):
    team = tropism.load(path) if path else tropism.train(SPREAD, tropism.PPO(), steps=3_000_000)
    env, policy = simple_spread_v4.parallel_env(), team.policy()
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    for seed, axes in enumerate(figure.subplots(1, 4)):
        observations, places = env.reset(seed=seed)[0], []
        first = observations["agent_0"]
        axes.plot(*(first[4:10].reshape(3, 2) + first[2:4]).T, "kx", markersize=10)
        while env.agents:
            places.append([x[2:4] for x in observations.values()])
            observations = env.step(policy(observations))[0]
        for i, track in enumerate(np.swapaxes(places, 0, 1)):
            axes.plot(*track.T, color=f"C{i}", marker="o", markevery=[-1], markersize=14, alpha=0.6)
        axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), xticks=[], yticks=[], aspect=1)
    figure.savefig(DOCS / "spread.png", dpi=90)


def game(folder):
    if not folder:
        folder = tempfile.mkdtemp()
        tropism.train(TIC_TAC_TOE, tropism.PPO(), steps=1_000_000, out=folder)
    rows, policy = RunFolder(Path(folder)).rows(), tropism.load(folder).policy()
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    curve, board = figure.subplots(1, 2, width_ratios=(2.4, 1))
    for name in ("rating", "return/random", "return/pool"):
        curve.plot(
            *zip(*((x["steps"], x[name]) for x in rows if name in x), strict=True), label=name
        )
    curve.xaxis.set_major_formatter(EngFormatter(sep=""))
    curve.set_xlabel("steps")
    curve.legend(ncols=3, loc="upper left")
    curve.set_ylim(top=1.3 * curve.get_ylim()[1])
    env = pettingzoo.make("aec", "classic/tictactoe-v3")
    env.reset()
    for number in range(9):
        cell = int(policy[env.agent_selection](env.last()[0]))
        env.step(cell)
        text = f"${'XO'[number % 2]}_{number + 1}$"
        board.text(
            *divmod(cell, 3), text, color=f"C{number % 2}", size=18, ha="center", va="center"
        )
    board.set(xlim=(-0.5, 2.5), ylim=(2.5, -0.5), aspect=1, title="Against itself")
    board.set_xticks([0.5, 1.5], [])
    board.set_yticks([0.5, 1.5], [])
    board.grid()
    figure.savefig(DOCS / "tic-tac-toe.png", dpi=90)


if __name__ == "__main__":
    {"spread": spread, "game": game}[sys.argv[1]](next(iter(sys.argv[2:]), None))
