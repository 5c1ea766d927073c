"""The commands that run an agent: `train`, `resume` and `evaluate`."""

import contextlib
import json
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import options
from tropism.cli.arguments import (
    Env,
    EnvArgs,
    EvalEnv,
    MaxSeconds,
    OtherEnv,
    SavedAgent,
    count,
    import_from_current_folder,
)
from tropism.core.counts import read_count
from tropism.core.errors import TropismError


def train(
    env: Env,
    algorithm: Annotated[str | None, typer.Option(metavar="NAME", help="Default: ppo.")] = None,
    steps: Annotated[str | None, count("Environment steps, such as 1M. Default: 100k.")] = None,
    seed: Annotated[str | None, count("Default: 0.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in TOML or JSON.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting: network.recurrent=lstm."),
    ] = None,
    envs: Annotated[str | None, count("How many environments to run.")] = None,
    env_args: EnvArgs = None,
    max_seconds: MaxSeconds = None,
    target_return: Annotated[
        float | None, typer.Option(metavar="R", help="Stop at this mean return.")
    ] = None,
    eval_env: EvalEnv = None,
    eval_every: Annotated[str | None, count("Steps between evaluations.")] = None,
    eval_episodes: Annotated[str, count("Episodes in each. Default: 10; 0 for none.")] = "10",
    checkpoint_seconds: Annotated[
        float | None, typer.Option(metavar="S", help="Between checkpoints. Default: a minute.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: a new folder under runs/.")
    ] = None,
) -> None:
    """Train an agent, and save it in a run folder."""
    settings = options.assign(options.read_file(config) if config else {}, changes)
    run: dict[str, Any] = {"algorithm": "ppo", "steps": 100_000, "seed": 0, "envs": None}
    flags = {"algorithm": algorithm, "steps": steps, "seed": seed, "envs": envs}
    for name, flag in flags.items():
        run[name] = settings.pop(name, run[name])
        run[name] = run[name] if flag is None else flag
    budget, kwargs = read_count("steps", run["steps"]), options.assign({}, env_args)

    from tropism.algorithms import named

    import_from_current_folder(env, eval_env)
    chosen = named(str(run["algorithm"]))(**settings)
    out = out or options.new_run_folder(env)
    with _pointing_to_resume(out, env):
        agent = tropism.train(
            env,
            chosen,
            steps=budget,
            seed=run["seed"],
            envs=run["envs"],
            out=out,
            env_kwargs=kwargs,
            max_seconds=max_seconds,
            target_return=target_return,
            eval_env=eval_env,
            eval_every=None if eval_every is None else read_count("eval-every", eval_every),
            eval_episodes=read_count("eval-episodes", eval_episodes, minimum=0),
            checkpoint_seconds=checkpoint_seconds,
        )
    _close(agent.steps, out, env)


def resume(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    steps: Annotated[str | None, count("A new total. Default: the run's own.")] = None,
    env: OtherEnv = None,
    env_args: EnvArgs = None,
    eval_env: EvalEnv = None,
    max_seconds: MaxSeconds = None,
) -> None:
    """Finish a run that was stopped, or extend one that is finished."""
    from tropism.storage.runs import Run

    saved = Run(run).describe()
    import_from_current_folder(env, eval_env)
    named = env or str(saved.get("env"))
    with _pointing_to_resume(run, named):
        agent = tropism.resume(
            run,
            env=env,
            steps=None if steps is None else read_count("steps", steps),
            env_kwargs=options.assign(saved.get("env_kwargs", {}), env_args),
            eval_env=eval_env,
            max_seconds=max_seconds,
        )
    _close(agent.steps, run, named)


@contextlib.contextmanager
def _pointing_to_resume(run: Path, env: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if (run / "run.json").exists():
            print(f"Stopped. To go on: {_command('resume', run, env)}", file=sys.stderr)
        raise


def _close(steps: int, run: Path, env: str) -> None:
    from tropism.storage.runs import Run

    saved = Run(run).describe()
    finished = steps >= saved["steps"] or saved.get("target_return") is not None
    then = _command("evaluate" if finished else "resume", run, env)
    print(f"Trained for {steps:,} steps. The run is in {run}. Next: {then}")


def _command(name: str, run: Path, env: str) -> str:
    return shlex.join(["tropism", name, str(run), *(["--env", env] if ":" in env else [])])


def evaluate(
    run: SavedAgent,
    env: OtherEnv = None,
    episodes: Annotated[str, count("Default: 100.")] = "100",
    seed: Annotated[str, count("Selects the episodes. Default: 0.")] = "0",
    max_steps: Annotated[str, count("Stop an episode after this many. Default: 10k.")] = "10k",
    env_args: EnvArgs = None,
    stochastic: Annotated[
        bool, typer.Option("--stochastic", help="Sample actions instead of playing the best.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film the first episode: .mp4 or .gif.")
    ] = None,
) -> None:
    """Measure a trained agent's return."""
    from tropism.storage.runs import Run

    agent = tropism.load(run)
    near = [Run(folder) for folder in (run, run.parent, run.parent.parent)]
    inside = [True, run.name == near[1].best.name, run.parent.name == "checkpoints"]
    folders = [folder for folder, fits in zip(near, inside, strict=True) if fits and folder.exists]
    trained = folders[0].describe() if folders else {}
    own = trained.get("env")
    if env is None and not isinstance(own, str):
        raise TropismError(f"{run} does not name its environment. Add --env ENV.")
    if env is None and ":" in str(own):
        raise TropismError(
            f"The run's environment needs an import, and nothing that a file names is imported. "
            f"If you trust it, run: {_command('evaluate', run, str(own))}"
        )
    import_from_current_folder(env)
    same = env is None or env.rpartition(":")[2] == str(own).rpartition(":")[2]
    number = read_count("seed", seed, minimum=0)
    result = tropism.evaluate(
        agent.policy(deterministic=not stochastic, seed=number),
        env or own,
        episodes=read_count("episodes", episodes),
        seed=number,
        max_steps=read_count("max-steps", max_steps),
        env_kwargs=options.assign(trained.get("env_kwargs", {}) if same else {}, env_args),
        video=video,
    )
    summary = {
        "mean": result.mean,
        "stderr": None if math.isnan(result.stderr) else result.stderr,
        "returns": result.returns.tolist(),
        "lengths": result.lengths.tolist(),
        "unfinished": result.unfinished,
    }
    print(json.dumps(summary) if as_json else result)
