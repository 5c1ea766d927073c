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
from tropism.cli import config_files
from tropism.cli.arguments import (
    AlgorithmName,
    AsJson,
    Changes,
    Cluster,
    Config,
    Device,
    Env,
    EnvArgs,
    EvalEnv,
    MaxRestarts,
    MaxSeconds,
    MemoryShare,
    OtherEnv,
    OutFolder,
    SavedAgent,
    StepSeconds,
    Workers,
    count,
    environment_of,
    import_from_current_folder,
)
from tropism.cli.env_arguments import read_env_args
from tropism.cli.saved import Last, load_agent, saved_arguments
from tropism.utils.parsing import read_count


def train(
    env: Env,
    algorithm: AlgorithmName = None,
    steps: Annotated[str | None, count("Environment steps, such as 1M. Default: 100k.")] = None,
    seed: Annotated[str | None, count("Default: 0.")] = None,
    seeds: Annotated[str | None, count("Train this many seeds, counting from --seed.")] = None,
    processes: Annotated[int | None, count("For --seeds. Default: one a core.")] = None,
    config: Config = None,
    changes: Changes = None,
    envs: Annotated[str | None, count("How many environments to run.")] = None,
    workers: Workers = None,
    cluster: Cluster = None,
    overlap: Annotated[
        bool, typer.Option("--overlap", help="Workers go on during each update.")
    ] = False,
    step_seconds: StepSeconds = None,
    max_restarts: MaxRestarts = None,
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
    out: OutFolder = None,
    device: Device = None,
    memory_share: MemoryShare = None,
) -> None:
    """Train an agent, and save it in a run folder."""
    if memory_share is not None:
        tropism.configure(memory_share=memory_share)
    flags = {"algorithm": algorithm, "steps": steps, "seed": seed, "envs": envs}
    chosen, run = config_files.settings_and_plan(config, changes, flags)
    import_from_current_folder(env, eval_env)
    kwargs = read_env_args(env, env_args)
    out = out or config_files.new_run_folder(env)
    episodes = read_count("eval-episodes", eval_episodes, minimum=0)
    shared = {"steps": run["steps"], "envs": run["envs"], "out": out, "env_kwargs": kwargs}
    shared |= {"eval_episodes": episodes, "device": device, "cluster": cluster}
    shared["step_seconds"] = step_seconds
    if seeds is not None:
        single = {"max-seconds": max_seconds, "target-return": target_return, "eval-env": eval_env}
        single |= {"eval-every": eval_every, "checkpoint-seconds": checkpoint_seconds}
        single |= {"workers": workers or None, "overlap": overlap or None}
        single |= {"max-restarts": max_restarts}
        if given := [name for name, option in single.items() if option is not None]:
            raise tropism.TropismError(
                f"--{given[0]} is for one run. Leave it out, or leave --seeds out."
            )
        first = read_count("seed", run["seed"], minimum=0)
        numbers = range(first, first + read_count("seeds", seeds))
        with _saying_how_to_go_on(out):
            agents = tropism.train_many(env, chosen, seeds=numbers, processes=processes, **shared)
        then = shlex.join(["tropism", "plot", str(out)])
        print(f"{agents.summaries[0]}\nThe runs are in {out}. Next: {then}")
        return
    if processes is not None:
        raise tropism.TropismError("--processes is for several runs. Add --seeds N.")
    with _closing(out, env, max_seconds) as trained:
        agent = tropism.train(
            env,
            chosen,
            seed=run["seed"],
            max_seconds=max_seconds,
            target_return=target_return,
            eval_env=eval_env,
            eval_every=None if eval_every is None else read_count("eval-every", eval_every),
            checkpoint_seconds=checkpoint_seconds,
            workers=workers or 0,
            overlap=overlap,
            max_restarts=max_restarts,
            **shared,
        )
        trained.append(agent)


def resume(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a folder of them.")],
    steps: Annotated[str | None, count("A new total. Default: the run's own.")] = None,
    changes: Changes = None,
    env: OtherEnv = None,
    env_args: EnvArgs = None,
    eval_env: EvalEnv = None,
    max_seconds: MaxSeconds = None,
    device: Device = None,
    memory_share: MemoryShare = None,
    workers: Workers = None,
    cluster: Cluster = None,
    step_seconds: StepSeconds = None,
    max_restarts: MaxRestarts = None,
) -> None:
    """Finish a run that was stopped, or extend one that is finished."""
    if memory_share is not None:
        tropism.configure(memory_share=memory_share)
    from tropism.algorithms import algorithm_class
    from tropism.storage.run_group import RunGroup
    from tropism.storage.runs import RunFolder
    from tropism.training.resume import is_finished

    staffing: dict[str, Any] = {"workers": workers, "cluster": cluster}
    staffing |= {"step_seconds": step_seconds, "max_restarts": max_restarts}
    total = None if steps is None else read_count("steps", steps)
    if (group := RunGroup(run)).exists:
        given = steps, changes, env, env_args, eval_env, max_seconds, device
        with group.locked():
            runs = RunFolder(run).inner
            for each in [x for x in runs if not is_finished(x, total)] or runs:
                resume(each.folder, *given, **staffing)
        return
    saved, algorithm = RunFolder(run).describe(), None
    if (total is None or total >= (saved.get("steps") or 0)) and is_finished(RunFolder(run), total):
        finished = f"The run in {run} is finished"
        if changes or env_args:
            raise tropism.TropismError(
                f"{finished}, so --set and --env-arg would change nothing. To train it on with "
                "them, add --steps with a higher total."
            )
        then = evaluate_command(run, env or "")
        print(f"{finished}, and --steps with a higher total would extend it. Next: {then}")
        return
    if changes:
        algorithm = algorithm_class(str(saved["algorithm"]))(
            **config_files.assign(saved["settings"], changes)
        )
    import_from_current_folder(env, eval_env)
    own = str(saved.get("env"))
    named_env = env or (own if saved.get("env") and ":" not in own else None)
    with _closing(run, env or own, max_seconds) as trained:
        agent = tropism.resume(
            run,
            env=env,
            algorithm=algorithm,
            steps=total,
            env_kwargs=saved_arguments(saved, named_env, env_args) if env_args else None,
            eval_env=eval_env,
            max_seconds=max_seconds,
            device=device,
            **staffing,
        )
        trained.append(agent)


@contextlib.contextmanager
def _saying_how_to_go_on(folder: Path) -> Iterator[None]:
    from tropism.storage.runs import RunFolder

    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if (run := RunFolder(folder)).exists or run.inner:
            print(f"Stopped. To go on: {run.resume_command}", file=sys.stderr)
        raise


@contextlib.contextmanager
def _closing(folder: Path, env: str, max_seconds: float | None) -> Iterator[list[Any]]:
    """Says what to do next. The block puts the agent into the list."""
    from tropism.storage.runs import RunFolder

    run, began, trained = RunFolder(folder), time.monotonic(), list[Any]()
    with _saying_how_to_go_on(folder):
        yield trained
    late = max_seconds is not None and time.monotonic() - began >= max_seconds
    agent = trained[0]
    unfinished = late and agent.steps < run.describe()["steps"]
    then = run.resume_command if unfinished else evaluate_command(folder, env)
    used = "last policy"
    if agent.selection is not None and agent.selection.earlier is not None:
        used = f"best policy, of step {agent.selection.steps:,}"
    print(f"Trained for {agent.steps:,} steps, and selected the {used}.")
    print(f"The run is in {folder}. Next: {then}")


def evaluate_command(run: Path, env: str) -> str:
    from tropism.envs import env_spec
    from tropism.storage.runs import RunFolder

    words = ["tropism", "evaluate", str(run), *(["--env", env] if ":" in env else [])]
    withheld = env_spec.withheld(RunFolder(run).describe()) if RunFolder(run).exists else []
    return " ".join([shlex.join(words), *(f"--env-arg {name}=..." for name in withheld)])


def evaluate(
    run: SavedAgent,
    env: OtherEnv = None,
    episodes: Annotated[str, count("Default: 100.")] = "100",
    seed: Annotated[str, count("Selects the episodes. Default: 0.")] = "0",
    max_steps: Annotated[
        str | None, count("Cut an episode after this many. Default: 10k, or as long as they last.")
    ] = None,
    env_args: EnvArgs = None,
    stochastic: Annotated[
        bool, typer.Option("--stochastic", help="Sample actions instead of playing the best.")
    ] = False,
    last: Last = False,
    as_json: AsJson = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film the first episode: .mp4 or .gif.")
    ] = None,
) -> None:
    """Measure a trained agent's return."""
    from tropism.agent.agent import core_of

    agent = load_agent(run, last=last)
    env, kwargs = environment_of(run, env, env_args, ["tropism", "evaluate", str(run)])
    number = read_count("seed", seed, minimum=0)
    result = tropism.evaluate(
        agent.policy(deterministic=not stochastic, seed=number),
        env,
        episodes=read_count("episodes", episodes),
        seed=number,
        max_steps=None if max_steps is None else read_count("max-steps", max_steps),
        env_kwargs=kwargs,
        video=video,
    )
    summary = {
        "mean": None if math.isnan(result.mean) else result.mean,
        "stderr": None if math.isnan(result.stderr) else result.stderr,
        "returns": result.returns.tolist(),
        "lengths": result.lengths.tolist(),
        "unfinished": result.unfinished,
        "policy_steps": core_of(agent).selected.steps,
    }
    print(json.dumps(summary) if as_json else result)
