"""Other people's environments, as they are: `python benchmarks/suites.py [SUITE ...]`.

Each suite is installed beside this checkout, in a virtual environment of its own. Each of its tasks
gets `check` and a short training with default settings, in a process of its own. A task is the
library's own way of making an environment. Glue is any further code that Tropism needs, and the
task is first tried without it.

Environments and results are kept, so a stopped run continues. Pass --again after a change.
"""

import argparse
import json
import shutil
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
CHECK_STEPS, EPISODES = 1000, 20


class Task(NamedTuple):
    name: str
    code: str
    """Python that sets `env`."""
    steps: int = 20_000
    glue: str = ""


class Suite(NamedTuple):
    packages: list[str]
    """The first is the suite. The others are what it needs in order to run at all."""
    tasks: list[Task]


def by_id(module, name, steps=20_000):
    return Task(name, f"env = '{module}:{name}'", steps)


def by_call(module, function, name, steps=20_000, arguments=""):
    return Task(name, f"import {module}\nenv = {module}.{function}({name!r}{arguments})", steps)


JOB_SHOP = """
from job_shop_lib.benchmarking import load_benchmark_instance
from job_shop_lib.graphs import build_disjunctive_graph
from job_shop_lib.reinforcement_learning import SingleJobShopGraphEnv

graph = build_disjunctive_graph(load_benchmark_instance("ft06"))
env = SingleJobShopGraphEnv(graph, ["is_ready", "duration", "earliest_start_time"])
"""
# The library raises on a finished job or a wrong machine, and has no mask. Machine -1 is the job's.
JOB_SHOP_GLUE = """
jobs = lambda: [job in {x[2] for x in env.get_available_actions_with_ids()} for job in range(6)]
env.action_masks = lambda: (jobs(), [machine == -1 for machine in range(-1, 5)])
"""

SUITES = {
    "highway-env": Suite(
        ["highway-env"],
        [by_id("highway_env", "highway-fast-v0", 5000), by_id("highway_env", "parking-v0", 5000)],
    ),
    "gym-electric-motor": Suite(
        ["gym-electric-motor"],
        [by_id("gym_electric_motor", x) for x in ("Cont-CC-PermExDc-v0", "Finite-CC-PMSM-v0")],
    ),
    "mobile-env": Suite(["mobile-env"], [by_id("mobile_env", "mobile-small-central-v0")]),
    "job-shop-lib": Suite(["job-shop-lib"], [Task("ft06", JOB_SHOP, glue=JOB_SHOP_GLUE)]),
    "MiniGrid": Suite(
        ["minigrid"],
        [by_id("minigrid", f"MiniGrid-{x}-v0") for x in ("Empty-Random-6x6", "DoorKey-5x5")],
    ),
    "Gymnasium-Robotics": Suite(
        ["gymnasium-robotics", "mujoco<3.11"],
        [by_id("gymnasium_robotics", x) for x in ("FetchReachDense-v4", "PointMaze_UMazeDense-v3")],
    ),
    "POPGym": Suite(
        ["popgym"],
        [by_id("popgym", f"popgym-{x}Easy-v0") for x in ("HigherLower", "Battleship")],
    ),
    "EnvPool": Suite(
        ["envpool"],
        [
            by_call("envpool", "make_gymnasium", name, arguments=", num_envs=8")
            for name in ("CartPole-v1", "Hopper-v4")
        ],
    ),
    "Brax": Suite(
        ["brax", "mujoco<4", "mujoco-mjx<4"],
        [by_call("brax.envs", "create", name) for name in ("inverted_pendulum", "hopper")],
    ),
    "MuJoCo Playground": Suite(
        ["playground"],
        [by_call("mujoco_playground", "registry.load", "CartpoleBalance")],
    ),
    "Jumanji": Suite(
        ["jumanji", "dm-tree"],
        [by_call("jumanji", "make", x) for x in ("Knapsack-v1", "Game2048-v1", "BinPack-v2")],
    ),
    "Gym": Suite(
        ["gym", "shimmy"],
        [Task("CartPole-v1", "import gym\nenv = lambda: gym.make('CartPole-v1')")],
    ),
}


def attempt(code, steps):
    """Check, train and evaluate the environment that the code makes. This runs beside the suite."""
    import tropism

    names = {}
    exec(code, names)
    env = names["env"]
    if errors := tropism.check(env, steps=CHECK_STEPS).errors:
        raise tropism.TropismError(errors[0])
    agent = tropism.train(env, tropism.PPO(), steps=steps, progress=False)
    results = {
        name: tropism.evaluate(actor, env, episodes=EPISODES)
        for name, actor in (("random", "random"), ("trained", agent))
    }
    return {name: [x.mean, x.stderr] for name, x in results.items()}


def measure(suite, task):
    from importlib.metadata import version

    result = {"version": version(suite.packages[0]), "jax": version("jax"), "errors": []}
    warnings.simplefilter("ignore")
    for glue in dict.fromkeys(["", task.glue.strip()]):
        try:
            return result | attempt(f"{task.code}\n{glue}", task.steps) | {"glue": glue}
        except Exception as error:
            traceback.print_exc()
            result["errors"].append(f"{type(error).__name__}: {error}".splitlines()[0])
    return result


def interpreter(name, folder):
    """Return the Python of the suite's environment, after installing what is missing."""
    home, packages = folder / name.replace(" ", "-"), SUITES[name].packages
    python, record = home / "bin" / "python", home / "installed.json"
    if not (record.exists() and json.loads(record.read_text()) == packages):
        if uv := shutil.which("uv"):
            create = [uv, "venv", "--quiet", "--clear", "--python", sys.executable, home]
            install = [uv, "pip", "install", "--python", python]
        else:
            create = [sys.executable, "-m", "venv", "--clear", home]
            install = [python, "-m", "pip", "install"]
        subprocess.run(create, check=True)
        subprocess.run([*install, "--quiet", "--editable", HERE.parent, *packages], check=True)
        record.write_text(json.dumps(packages))
    return python


def result_of(name, task, arguments):
    """Return a task's saved result, or else measure it. A failure is never saved."""
    file = arguments.results / f"{name}-{task.name}.json".replace(" ", "-")
    if arguments.again:
        file.unlink(missing_ok=True)
    if not file.exists():
        try:
            python = interpreter(name, arguments.environments)
            command = [python, __file__, name, "--task", task.name, "--out", file]
            subprocess.run(command, stdout=sys.stderr, check=True)
        except subprocess.CalledProcessError as error:
            stage = "Its process" if "--task" in error.cmd else "Installing it"
            return {"version": "", "errors": [f"{stage} failed with status {error.returncode}"]}
    result = json.loads(file.read_text())
    if "glue" not in result:
        file.unlink()
    return result


def format_return(mean, stderr):
    return f"{float(f'{mean:.4g}'):g} ± {float(f'{stderr:.2g}'):g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--environments", type=Path, default=HERE / ".peers" / "suites")
    parser.add_argument("--results", type=Path, default=HERE / ".results" / "suites")
    parser.add_argument("--again", action="store_true", help="Discard the saved results.")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"There is no suite {min(unknown)}. Choose from {', '.join(SUITES)}.")
    if arguments.task:
        suite = SUITES[arguments.suites[0]]
        result = measure(suite, next(x for x in suite.tasks if x.name == arguments.task))
        (partial := arguments.out.with_suffix(".partial")).write_text(json.dumps(result))
        partial.replace(arguments.out)
        return

    arguments.results.mkdir(parents=True, exist_ok=True)
    rows, notes, failed = [], [], False
    for name in arguments.suites or SUITES:
        for task in SUITES[name].tasks:
            result = result_of(name, task, arguments)
            outcome = ["failed", "", ""]
            if "glue" in result:
                returns = (format_return(*result[actor]) for actor in ("random", "trained"))
                outcome = [len(result["glue"].splitlines()), *returns]
            failed |= "glue" not in result
            cells = f"{name} {result['version']}", f"`{task.name}`", f"{task.steps:,}", *outcome
            rows.append(f"| {' | '.join(map(str, cells))} |")
            notes += [f"\n{name}, {task.name}: {error}" for error in result["errors"]]
            notes += [f"Its glue:\n{glue}"] if (glue := result.get("glue")) else []
    print("| Suite | Task | Steps | Lines of glue | Random return | Trained return |")
    print("|---" * 6 + "|", *rows, *notes, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
