"""One program on Tensorforce and on Tropism: `python benchmarks/migrated.py`. Linux only.

Each run is a process on one pinned core, with Tropism's compilation cache off.
"""

import argparse
from pathlib import Path

import speed

MODULES = {"Tropism": "tropism.compat.tensorforce", "Tensorforce": "tensorforce"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peers", type=Path, default=speed.HERE / ".peers")
    parser.add_argument("--old-python", default="python3.8", help="For Tensorforce.")
    arguments, runs = parser.parse_args(), {name: [] for name in MODULES}
    program = speed.HERE / "runners" / "tensorforce_program.py"
    for seed in range(arguments.seeds):
        for name, module in MODULES.items():
            python = speed.interpreter(name, arguments.peers, arguments.old_python)
            runs[name].append(speed.pinned([python, program, module, str(seed)], cache="off"))

    print(f"| Library | Episodes, by seed | Seconds, whole process | Steps/s |\n{'|---' * 4}|")
    for name, found in runs.items():
        episodes = ", ".join(str(x["episodes"]) if x["reached"] else "never" for x in found)
        whole = speed.spread([x["ended"] - x["began"] for x in found], ".1f")
        rate = speed.spread([x["steps"] / x["seconds"] for x in found], ",.0f")
        print(f"| {name} | {episodes} | {whole} | {rate} |")


if __name__ == "__main__":
    main()
