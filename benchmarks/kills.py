"""Kills training at random moments, and compares the end with a run that was never stopped.

    python benchmarks/kills.py [--kills 50]

A checkpoint is taken every 20 ms, so some kills land in a save. Not for Windows.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tropism.storage.runs import RunFolder

CASES = {
    "DQN with priorities, host": "CartPole-v1 --algorithm dqn --set priority_exponent=0.6",
    # PPO's default schedule spans the steps of a run, which differ here between the two runs.
    "PPO with a GRU, host": "Pendulum-v1 --set network.recurrent=gru --set epochs=1 "
    "--set learning_rate=Linear(1e-3,3e-4,200000)",
    "SAC, compiled": "tropism/Pendulum-v1 --algorithm sac --set gradient_steps=2",
}
COMMAND = [sys.executable, "-m", "tropism"]
OPTIONS = "--set network.hidden=16 --eval-every 5k --eval-episodes 2 --steps 1000M"


def kill_once(arguments, folder, environment, wait):
    """Whether the kill left a checkpoint half written."""
    run = RunFolder(folder)
    before = run.checkpoints()[:1], len(run.rows())
    process = subprocess.Popen([*COMMAND, *arguments], env=environment, stderr=subprocess.DEVNULL)
    try:
        while len(run.rows()) <= before[1] or run.checkpoints()[:1] == before[0]:
            assert process.poll() is None, f"{arguments} failed"
            time.sleep(0.05)
        time.sleep(wait)
    finally:
        process.kill()
        process.wait()
    return any(folder.rglob("*.partial"))


def trial(case, kills, scratch, seed=0):
    """The kills that landed in a save, the steps, and whether all arrays and rows are the same."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(scratch / "cache")}  # So that restarts are quick.
    environment = {**os.environ, **cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    killed, whole, chance = scratch / "killed", scratch / "whole", random.Random(seed)
    begin = ["train", *case.split(), *OPTIONS.split()]
    arguments, in_saves = [*begin, "--out", killed, "--checkpoint-seconds", "0.02"], 0
    for _ in range(kills):
        in_saves += kill_once(arguments, killed, environment, chance.uniform(0, 0.5))
        arguments = ["resume", killed]
    steps = str(RunFolder(killed).read_newest()[2]["steps"] + 3000)
    for arguments in (["resume", killed], [*begin, "--out", whole]):
        finish = [*COMMAND, *arguments, "--steps", steps]
        subprocess.run(finish, env=environment, capture_output=True, check=True)
    return in_saves, int(steps), _outcome(killed) == _outcome(whole)


def _outcome(folder):
    run = RunFolder(folder)
    rows = [{name: x for name, x in row.items() if "second" not in name} for row in run.rows()]
    arrays = {name: np.asarray(x).tobytes() for name, x in run.read_newest()[1].items()}
    return rows, arrays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    each = -(-parser.parse_args().kills // len(CASES))
    print(
        "| Run | Kills | While writing a file | Steps | Same weights and rows |\n"
        + "|---" * 5
        + "|"
    )
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            in_saves, steps, same = trial(case, each, Path(scratch))
        print(
            f"| {name} | {each} | {in_saves} | {steps:,} | {'yes' if same else 'no'} |", flush=True
        )


if __name__ == "__main__":
    main()
