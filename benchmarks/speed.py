"""PPO's speed beside its peers, on one pinned core: `python benchmarks/speed.py`. Linux only.

Each peer is installed into an environment of its own on first use. Runs are interleaved, and each
ratio compares runs of the same round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROLLOUT = 1024

PACKAGES = {
    "baselines": [
        ["torch==2.13.0"],
        ["stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "sbx-rl==0.28.0"],
    ],
    "rejax": [["rejax==0.1.3", "gymnax<1"]],
}
HOMES = {
    "Stable-Baselines3": "baselines",
    "SBX": "baselines",
    "sb3-contrib": "baselines",
    "Rejax": "rejax",
}
WORKLOADS = {  # The path: its steps, and its peers.
    "host": (100 * ROLLOUT, ["SBX", "Stable-Baselines3"]),
    "compiled": (1000 * ROLLOUT, ["Rejax"]),
    "lstm": (20 * ROLLOUT, ["sb3-contrib"]),
}


def interpreter(library, peers):
    if library == "Tropism":
        return sys.executable
    home = peers / HOMES[library]
    python = home / "bin" / "python"
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in PACKAGES[HOMES[library]]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (home / "installed").touch()
    return python


def measure(python, library, path, steps, seed, core):
    finished = subprocess.run(
        [python, HERE / "workloads.py", library, path, str(steps), str(seed)],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(finished.stdout.splitlines()[-1])


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=HERE / ".peers")
    arguments = parser.parse_args()
    core = max(os.sched_getaffinity(0))

    print("| Path | Library | Steps/s | Tropism is faster by | Return | Peak MB |")
    print("|---|---|---|---|---|---|")
    for path in arguments.paths:
        steps, peers = WORKLOADS[path]
        pythons = {name: interpreter(name, arguments.peers) for name in ["Tropism", *peers]}
        runs = {name: [] for name in pythons}
        for seed in range(arguments.rounds):
            for name, python in pythons.items():
                runs[name].append(measure(python, name, path, steps, seed, core))
        for name, results in runs.items():
            ratios = [
                a["speed"] / b["speed"] for a, b in zip(runs["Tropism"], results, strict=True)
            ]
            cells = [
                path,
                name,
                spread([run["speed"] for run in results], ",.0f"),
                "" if name == "Tropism" else spread(ratios, ".2f"),
                f"{statistics.median(run['return'] for run in results):.0f}",
                f"{max(run['MB'] for run in results):.0f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
