"""The command that searches for settings: `tune`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import arguments, config_files
from tropism.cli.arguments import count, import_from_current_folder, option
from tropism.cli.env_arguments import read_env_args
from tropism.utils.credentials import redact_command
from tropism.utils.settings_files import read_file


def tune(
    env: arguments.Env,
    algorithm: arguments.AlgorithmName = None,
    steps: Annotated[str | None, count("For each run. Default: 100k.")] = None,
    trials: Annotated[str, count("Settings to try in all. Default: 40.")] = "40",
    space: Annotated[Path | None, option("FILE", "What to vary, in TOML or JSON.")] = None,
    seeds: Annotated[str, count("Runs in each trial. Default: 1.")] = "1",
    test_seeds: Annotated[str, count("For the winner and the defaults. Default: 5.")] = "5",
    seed: arguments.TrainingSeed = None,
    prune: Annotated[bool, typer.Option(help="Stop trials that are behind.")] = True,
    eval_episodes: Annotated[str, count("In each evaluation. Default: 20.")] = "20",
    config: arguments.Config = None,
    changes: arguments.Changes = None,
    envs: Annotated[str | None, count("How many environments each run uses.")] = None,
    env_args: arguments.EnvArgs = None,
    out: arguments.OutFolder = None,
    cluster: arguments.Cluster = None,
    processes: Annotated[int | None, count("Runs at a time. Default: one per core.")] = None,
    device: arguments.Device = None,
    step_seconds: arguments.StepSeconds = None,
    mlflow: arguments.Mlflow = None,
) -> None:
    """Search for better settings. Repeat the command with the same --out to continue."""
    flags = {"algorithm": algorithm, "steps": steps, "seed": seed, "envs": envs, "mlflow": mlflow}
    settings, options = config_files.read_settings(config, changes, flags, env)
    options["mlflow"] = arguments.read_mlflow(options["mlflow"])
    import_from_current_folder(env)
    folder = out or config_files.new_run_folder(f"{env}-tuning")
    counts: dict[str, Any] = {"trials": trials, "seeds": seeds, "test_seeds": test_seeds}
    counts |= {"eval_episodes": eval_episodes, "processes": processes, **options}
    try:
        result = tropism.tune(
            env,
            settings,
            space=None if space is None else read_file(space),
            prune=prune,
            env_kwargs=read_env_args(env, env_args),
            out=folder,
            cluster=cluster,
            device=device,
            step_seconds=step_seconds,
            **counts,
        )
    except KeyboardInterrupt:
        command = ["tropism", *sys.argv[1:], *([] if out else ["--out", str(folder)])]
        print(f"Stopped. To continue: {redact_command(command)}", file=sys.stderr)
        raise
    next_command = ["tropism", "train", env, "--config", str(folder / "best.json")]
    next_command += [word for argument in env_args or () for word in ("--env-arg", argument)]
    print(f"{result}\nThe study is in {folder}. Next: {redact_command(next_command)}")
