"""Tropism's speed beside its peers, on one pinned core: `python benchmarks/speed.py`. Linux only.

Each peer is installed into an environment of its own on first use. RLtools needs a C++ compiler.
Runs are interleaved, and each ratio compares runs of the same round. `runners/common.py` has the
settings.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent

PACKAGES = {
    "baselines": [
        ["torch==2.13.0"],
        ["stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "sbx-rl==0.28.0"],
    ],
    "rejax": [["rejax==0.1.3", "gymnax<1"]],
    "rltools": [["rltools[mkl]==2.2.1", "gymnasium", "setuptools"]],
    "tensorforce": [
        ["tensorforce==0.6.5", "protobuf==3.20.3", "keras==2.6.0", "gym==0.22.0", "pygame"]
    ],
}
HOMES = {
    "Stable-Baselines3": "baselines",
    "SBX": "baselines",
    "sb3-contrib": "baselines",
    "Rejax": "rejax",
    "RLtools": "rltools",
    "Tensorforce": "tensorforce",
}
RATE, EACH, WHOLE = "steps/s", "µs", "s"
PATHS = {  # The steps, the unit, and the peers.
    "ppo": (102_400, RATE, ["SBX", "Stable-Baselines3"]),
    "ppo-compiled": (1_024_000, RATE, ["Rejax"]),
    "lstm": (20_480, RATE, ["sb3-contrib"]),
    "trpo": (51_200, RATE, ["sb3-contrib"]),
    "dqn": (20_000, RATE, ["SBX"]),
    "dqn-compiled": (100_000, RATE, ["Rejax"]),
    "sac": (2000, RATE, ["SBX"]),
    "ppo-pendulum": (102_400, RATE, ["RLtools"]),
    "sac-small": (5120, RATE, ["RLtools"]),
    "action": (10_000, EACH, ["SBX"]),
    "onnx": (10_000, EACH, ["Stable-Baselines3"]),
    "own-loop": (10_240, EACH, ["Tensorforce"]),
    "first-process": (102_400, WHOLE, ["Stable-Baselines3", "SBX"]),
    "later-process": (102_400, WHOLE, ["Stable-Baselines3"]),
    "first-start": (102_400, WHOLE, []),
    "later-start": (102_400, WHOLE, []),
}


def interpreter(library, peers, old_python="python3.8"):
    if library == "Tropism":
        return sys.executable
    home = peers / HOMES[library]
    python = home / "bin" / "python"
    if not (home / "installed").exists():
        base = old_python if library == "Tensorforce" else sys.executable
        subprocess.run([base, "-m", "venv", home], check=True)
        for packages in PACKAGES[HOMES[library]]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (home / "installed").touch()
    return python


def pinned(command, cache):
    """The JSON that the command prints last, with the times at which it began and ended."""
    settings = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    began = time.time()
    finished = subprocess.run(
        command,
        env={**os.environ, **settings, "TROPISM_CACHE": cache},
        preexec_fn=lambda: os.sched_setaffinity(0, {max(os.sched_getaffinity(0))}),
        stdout=subprocess.PIPE,
        check=True,
    )
    return {**json.loads(finished.stdout.splitlines()[-1]), "began": began, "ended": time.time()}


def measure(python, library, path, seed, cache):
    """A whole process is timed from here. Tropism's cache is empty for a path named `first-`."""
    runner = HERE / "runners" / f"run_{library.lower().replace('-', '_')}.py"
    with tempfile.TemporaryDirectory() as empty:
        command = [python, runner, path, str(PATHS[path][0]), str(seed)]
        found = pinned(command, empty if path.startswith("first-") else cache)
    return {**found, "seconds": found["seconds"] or found["ended"] - found["began"]}


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(path, runs):
    steps, unit, _ = PATHS[path]
    for name, results in runs.items():
        seconds, ours = (
            np.array([run["seconds"] for run in x]) for x in (results, runs["Tropism"])
        )
        figures = {RATE: steps / seconds, EACH: 1e6 * seconds / steps, WHOLE: seconds}[unit]
        returns = [run["return"] for run in results if run["return"] is not None]
        cells = [
            path,
            name,
            f"{spread(figures, ',.0f' if unit == RATE else ',.1f')} {unit}",
            "" if name == "Tropism" else spread(seconds / ours, ".2f"),
            f"{statistics.median(returns):.0f}" if returns else "",
            f"{max(run['MB'] for run in results):.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def plot(curves, file):
    """A line for each run: the mean of its last 20 episodes, from the start of its process."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for color, (label, runs) in enumerate(curves.items()):
        for run in runs:
            times, returns = np.transpose(run["curve"])
            smooth = np.convolve(returns, np.ones(20) / 20, "valid")
            first = label if run is runs[0] else None
            axes.plot(times[19:] - run["began"], smooth, color=f"C{color}", label=first)
    axes.set(xlabel="seconds since the process started", ylabel="return in training", xlim=0)
    axes.set_title("PPO on Gymnasium's CartPole: 102,400 steps, one core")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(curves), frameon=False)
    figure.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", type=Path, default=HERE / ".peers")
    parser.add_argument("--old-python", default="python3.8", help="For Tensorforce.")
    parser.add_argument("--plot", type=Path, help="A picture of the whole processes.")
    arguments, curves = parser.parse_args(), {}

    print(f"| Path | Library | Speed | Tropism is faster by | Return | Peak MB |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as cache:
        for path in arguments.paths:
            runs = {name: [] for name in ["Tropism", *PATHS[path][2]]}
            pythons = {x: interpreter(x, arguments.peers, arguments.old_python) for x in runs}
            if path.startswith("later-"):
                measure(sys.executable, "Tropism", path, arguments.rounds, cache)
            for seed in range(arguments.rounds):
                for name, python in pythons.items():
                    runs[name].append(measure(python, name, path, seed, cache))
            report(path, runs)
            if path.endswith("-process"):
                curves |= {f"Tropism, {path.replace('-', ' ')}": runs.pop("Tropism"), **runs}
    if arguments.plot:
        plot(dict(sorted(curves.items(), reverse=True)), arguments.plot)


if __name__ == "__main__":
    main()
