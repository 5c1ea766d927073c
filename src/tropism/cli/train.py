"""The commands that run an agent: `train`, `resume` and `evaluate`."""

import contextlib
import json
import math
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import arguments, config_files
from tropism.cli.arguments import count, import_from_current_folder, option
from tropism.cli.env_arguments import read_env_args, read_value_lists
from tropism.cli.saved import load_any, read_fixed, read_player, resolve_env, saved_env_kwargs
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count


def train(
    env: arguments.Env,
    algorithm: arguments.AlgorithmName = None,
    steps: Annotated[str | None, count("Environment steps, such as 1M. Default: 100k.")] = None,
    seed: arguments.TrainingSeed = None,
    seeds: Annotated[int | None, count("Train this many seeds, from --seed up.", "seeds")] = None,
    processes: Annotated[int | None, count("For --seeds. Default: one per core.")] = None,
    config: arguments.Config = None,
    changes: arguments.Changes = None,
    envs: Annotated[str | None, count("How many environments to run.")] = None,
    workers: arguments.Workers = None,
    cluster: arguments.Cluster = None,
    overlap: Annotated[
        bool, option("--overlap", "Workers keep stepping during each update.")
    ] = False,
    step_seconds: arguments.StepSeconds = None,
    max_restarts: arguments.MaxRestarts = None,
    env_args: arguments.EnvArgs = None,
    randomize: Annotated[
        arguments.Repeated, option("KEY=(LOW,HIGH)", "An argument to draw for each episode.")
    ] = None,
    max_seconds: arguments.MaxSeconds = None,
    target_return: Annotated[float | None, option("R", "Stop at this mean return.")] = None,
    eval_env: arguments.EvalEnv = None,
    eval_every: Annotated[int | None, count("Steps between evaluations.", "eval-every")] = None,
    eval_episodes: Annotated[
        int, count("Episodes in each. Default: 10; 0 for none.", "eval-episodes", minimum=0)
    ] = 10,
    checkpoint_seconds: Annotated[
        float | None, option("S", "Between checkpoints. Default: a minute.")
    ] = None,
    out: arguments.OutFolder = None,
    device: arguments.Device = None,
    memory_share: arguments.MemoryShare = None,
    group: Annotated[
        arguments.Repeated, option("--group NAME=AGENTS", "Agents that share a network: a=x,y.")
    ] = None,
    fixed: arguments.Fixed = None,
    rewards: Annotated[str | None, option("KIND", "A team's: shared, separate or opposed.")] = None,
    side: Annotated[
        arguments.Repeated, option("--side AGENTS", "Agents that play together: x,y.")
    ] = None,
    mlflow: arguments.Mlflow = None,
) -> None:
    """Train an agent or a team, and save it in a run folder."""
    if memory_share is not None:
        tropism.configure(memory_share=memory_share)
    flags: dict[str, Any] = {"algorithm": algorithm, "steps": steps, "seed": seed, "envs": envs}
    groups = config_files.read_names(group) or None
    groups = groups and {name: [x] if isinstance(x, str) else x for name, x in groups.items()}
    flags |= {"groups": groups, "fixed": fixed, "rewards": rewards, "mlflow": mlflow}
    flags["sides"] = side and [[name.strip() for name in x.split(",")] for x in side]
    settings, options = config_files.read_settings(config, changes, flags, env)
    import_from_current_folder(env, eval_env)
    kwargs = read_env_args(env, env_args)
    out = out or config_files.new_run_folder(env)
    team = {name: options[name] for name in ("groups", "fixed", "rewards", "sides")}
    if isinstance(team["fixed"], dict):  # It comes from the settings file.
        team["fixed"] = [f"{name}={player}" for name, player in team["fixed"].items()]
    fixed, team["fixed"] = team["fixed"], read_fixed(team["fixed"])
    shared = {"steps": options["steps"], "envs": options["envs"], "out": out, "env_kwargs": kwargs}
    shared |= {"eval_episodes": eval_episodes, "device": device, "cluster": cluster}
    shared |= {"step_seconds": step_seconds, "randomize": read_value_lists(randomize)}
    shared["mlflow"] = arguments.read_mlflow(options["mlflow"])
    if seeds is not None:
        single = {"max-seconds": max_seconds, "target-return": target_return, "eval-env": eval_env}
        single |= {"eval-every": eval_every, "checkpoint-seconds": checkpoint_seconds}
        single |= {"workers": workers or None, "overlap": overlap or None}
        single |= {"max-restarts": max_restarts, "group": team["groups"]}
        single |= {"fixed": team["fixed"], "rewards": team["rewards"], "side": team["sides"]}
        for name, value in single.items():
            if value is not None:
                raise TropismError(f"--{name} is for one run. Leave it out, or leave --seeds out.")
        first = read_count("seed", options["seed"], minimum=0)
        all_seeds = range(first, first + seeds)
        with _resume_hint_on_interrupt(out):
            runs = tropism.train_many(env, settings, seeds=all_seeds, processes=processes, **shared)
        next_command = shlex.join(["tropism", "plot", str(out)])
        print(f"{runs.summaries[0]}\nThe runs are in {out}. Next: {next_command}")
        return
    if processes is not None:
        raise TropismError("--processes is for several runs. Add --seeds N.")
    start = time.monotonic()
    with _resume_hint_on_interrupt(out):
        agent = tropism.train(
            env,
            settings,
            seed=options["seed"],
            max_seconds=max_seconds,
            target_return=target_return,
            eval_env=eval_env,
            eval_every=eval_every,
            checkpoint_seconds=checkpoint_seconds,
            workers=workers or 0,
            overlap=overlap,
            max_restarts=max_restarts,
            **shared,
            **team,
        )
    _print_outcome(agent, out, env, start, max_seconds, fixed)


def resume(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a folder of them.")],
    steps: Annotated[int | None, count("A new total. Default: the run's own.", "steps")] = None,
    changes: arguments.Changes = None,
    env: arguments.OtherEnv = None,
    env_args: arguments.EnvArgs = None,
    eval_env: arguments.EvalEnv = None,
    max_seconds: arguments.MaxSeconds = None,
    device: arguments.Device = None,
    memory_share: arguments.MemoryShare = None,
    workers: arguments.Workers = None,
    cluster: arguments.Cluster = None,
    step_seconds: arguments.StepSeconds = None,
    max_restarts: arguments.MaxRestarts = None,
    fixed: arguments.Fixed = None,
    mlflow: arguments.Mlflow = None,
) -> None:
    """Finish a run that was stopped, or extend one that is finished."""
    if memory_share is not None:
        tropism.configure(memory_share=memory_share)
    from tropism.algorithms import algorithm_class
    from tropism.envs import env_spec
    from tropism.storage.run_group import RunGroup
    from tropism.storage.runs import RunFolder
    from tropism.training.resume import is_finished

    worker_options: dict[str, Any] = {"workers": workers, "cluster": cluster}
    worker_options |= {"step_seconds": step_seconds, "max_restarts": max_restarts}
    tracking = arguments.read_mlflow(mlflow)
    if (group := RunGroup(run)).exists:
        options = steps, changes, env, env_args, eval_env, max_seconds, device
        with group.locked():
            runs = RunFolder(run).subruns
            for inner in [x for x in runs if tracking or not is_finished(x, steps)] or runs:
                resume(inner.folder, *options, **worker_options, mlflow=mlflow)
        return
    saved, algorithm = RunFolder(run).describe(), None
    if (steps is None or steps >= (saved.get("steps") or 0)) and is_finished(RunFolder(run), steps):
        finished = f"The run in {run} is finished"
        if changes or env_args:
            raise TropismError(
                f"{finished}, so --set and --env-arg would change nothing. To continue training "
                "with them, add --steps with a higher total."
            )
        if tracking:
            tropism.resume(run, mlflow=tracking)
        command = _evaluate_command(run, env or "")
        print(f"{finished}, and --steps with a higher total would extend it. Next: {command}")
        return
    if changes:
        algorithm_type = algorithm_class(str(saved["algorithm"]))
        algorithm = algorithm_type(**config_files.apply_assignments(saved["settings"], changes))
    import_from_current_folder(env, eval_env)
    saved_env = str(saved.get("env"))
    trusted_env = env or (
        saved_env if saved.get("env") and not env_spec.needs_import(saved_env) else None
    )
    start = time.monotonic()
    with _resume_hint_on_interrupt(run):
        agent = tropism.resume(
            run,
            env=env,
            algorithm=algorithm,
            steps=steps,
            env_kwargs=saved_env_kwargs(saved, trusted_env, env_args) if env_args else None,
            eval_env=eval_env,
            max_seconds=max_seconds,
            device=device,
            fixed=read_fixed(fixed),
            mlflow=tracking,
            **worker_options,
        )
    _print_outcome(agent, run, env or saved_env, start, max_seconds, fixed)


@contextlib.contextmanager
def _resume_hint_on_interrupt(folder: Path) -> Iterator[None]:
    from tropism.storage.runs import RunFolder

    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if (run := RunFolder(folder)).exists or run.subruns:
            print(f"Stopped. To continue: {run.resume_command}", file=sys.stderr)
        raise


def _print_outcome(
    agent: "tropism.Agent | tropism.Team",
    folder: Path,
    env: str,
    start: float,
    max_seconds: float | None,
    fixed: arguments.Repeated,
) -> None:
    """Print which policy was selected, and the command to run next."""
    from tropism.storage.runs import RunFolder

    run = RunFolder(folder)
    timed_out = max_seconds is not None and time.monotonic() - start >= max_seconds
    unfinished = timed_out and agent.steps < run.describe()["steps"]
    next_command = run.resume_command if unfinished else _evaluate_command(folder, env)
    for player in (x for x in fixed or () if ":" in x):  # No file holds a function.
        next_command += f" --fixed {shlex.quote(player)}"
    selected = "last policy"
    if agent.selection is not None and agent.selection.earlier is not None:
        selected = f"best policy, of step {agent.selection.steps:,}"
    print(f"Trained for {agent.steps:,} steps, and selected the {selected}.")
    print(f"The run is in {folder}. Next: {next_command}")


def _evaluate_command(run: Path, env: str) -> str:
    from tropism.envs import env_spec
    from tropism.storage.runs import RunFolder

    words = [
        "tropism",
        "evaluate",
        str(run),
        *(["--env", env] if env_spec.needs_import(env) else []),
    ]
    withheld = env_spec.withheld_names(RunFolder(run).describe()) if RunFolder(run).exists else []
    return " ".join([shlex.join(words), *(f"--env-arg {name}=..." for name in withheld)])


def evaluate(
    run: arguments.SavedAgent,
    env: arguments.OtherEnv = None,
    episodes: arguments.Episodes = 100,
    seed: arguments.EpisodeSeed = 0,
    max_steps: arguments.MaxSteps = None,
    env_args: arguments.EnvArgs = None,
    stochastic: Annotated[
        bool, option("--stochastic", "Sample actions instead of taking the best.")
    ] = False,
    last: arguments.Last = False,
    details: Annotated[
        bool, option("--details", "Add quantiles, sums of info and changes of actions.")
    ] = False,
    as_json: arguments.AsJson = False,
    video: Annotated[Path | None, option("FILE", "Record the first episode: .mp4 or .gif.")] = None,
    fixed: arguments.Fixed = None,
    opponent: arguments.Opponent = None,
) -> None:
    """Measure a trained agent's return."""
    from tropism.agent.team import any_core

    agent = load_any(run, last=last)
    env, kwargs = resolve_env(run, env, env_args, ["tropism", "evaluate", str(run)])
    result = tropism.evaluate(
        agent.policy(deterministic=False, seed=seed) if stochastic else agent,
        env,
        episodes=episodes,
        seed=seed,
        max_steps=max_steps,
        env_kwargs=kwargs,
        video=video,
        fixed=read_fixed(fixed),
        opponent=read_player(opponent),
    )
    summary: dict[str, Any] = {
        "mean": None if math.isnan(result.mean) else result.mean,
        "stderr": None if math.isnan(result.stderr) else result.stderr,
        "returns": result.returns.tolist(),
        "lengths": result.lengths.tolist(),
        "unfinished": result.unfinished,
        "terminated": result.terminated.tolist(),
        "success": result.success,
        "sums": {
            name: [x if math.isfinite(x) else None for x in sums.tolist()]
            for name, sums in result.sums.items()
        },
        "action_change": result.action_change,
        "policy_steps": any_core(agent).selected.steps,
    }
    if result.by_agent:
        summary["by_agent"] = {name: x.tolist() for name, x in result.by_agent.items()}
    print(json.dumps(summary) if as_json else result)
    if details and not as_json:
        print(result.details())
