"""The commands for recorded episodes: `record` and `imitate`."""

import functools
import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import config_files
from tropism.cli.arguments import (
    AlgorithmName,
    AsJson,
    Changes,
    Config,
    EnvArgs,
    OtherEnv,
    OutFolder,
    count,
    environment_of,
    import_from_current_folder,
)
from tropism.cli.env_arguments import read_env_args
from tropism.cli.saved import load_agent
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count


def record(
    policy: Annotated[
        str,
        typer.Argument(metavar="POLICY", help="A run folder, a saved agent, or module:function."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the data set.")],
    env: OtherEnv = None,
    episodes: Annotated[str, count("Default: 100.")] = "100",
    seed: Annotated[str, count("Selects the episodes. Default: 0.")] = "0",
    max_steps: Annotated[
        str | None, count("Cut an episode after this many. Default: 10k, or as long as they last.")
    ] = None,
    env_args: EnvArgs = None,
    stochastic: Annotated[
        bool, typer.Option("--stochastic", help="An agent samples its actions.")
    ] = False,
) -> None:
    """Store an agent's or a controller's episodes as a Minari data set."""
    number, saved = read_count("seed", seed, minimum=0), Path(policy).expanduser()
    player: Any
    if saved.exists() or ":" not in policy:
        player = load_agent(saved).policy(deterministic=not stochastic, seed=number)
        command = ["tropism", "record", policy, "--out", str(out)]
        env, kwargs = environment_of(saved, env, env_args, command)
    elif env is None:
        raise TropismError(f"{policy} needs an environment to play in. Add --env ENV.")
    elif stochastic:
        raise TropismError("--stochastic is for an agent. A function plays as it is written.")
    else:
        player, kwargs = _function(policy), read_env_args(env, env_args)
    played = tropism.record(
        player,
        env,
        episodes=read_count("episodes", episodes),
        out=out,
        seed=number,
        max_steps=None if max_steps is None else read_count("max-steps", max_steps),
        env_kwargs=kwargs,
    )
    returns = [sum(episode["rewards"]) for episode in played if "unfinished" not in episode]
    whole = f", with a mean return of {sum(returns) / len(returns):.6g}," if returns else ""
    cut = f" and {len(played) - len(returns):,} that were cut" if len(returns) < len(played) else ""
    then = shlex.join(["tropism", "imitate", str(out)])
    print(f"{len(returns):,} episodes{whole}{cut} are in {out}. Next: {then}")


def _function(name: str) -> Any:
    """A class stands for an instance of it."""
    from tropism.envs.factory import imported

    import_from_current_folder(name)
    module, _, path = name.rpartition(":")
    try:
        found = functools.reduce(getattr, path.split("."), imported(module, name))
    except AttributeError as error:
        raise TropismError(f"There is no {name}: {error}.") from None
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise TropismError(f"{name} cannot be made: {error}. Name an instance of it.") from None


def imitate(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A Minari data set's folder or id.")],
    algorithm: AlgorithmName = None,
    config: Config = None,
    changes: Changes = None,
    exploration: Annotated[
        float, typer.Option(metavar="S", help="The randomness to keep, for training on.")
    ] = 0.3,
    seed: Annotated[str | None, count("Default: 0.")] = None,
    envs: Annotated[str | None, count("How many environments it is to train on with.")] = None,
    out: OutFolder = None,
    as_json: AsJson = False,
) -> None:
    """Make an agent that acts like a data set, and save it in a run folder."""
    from tropism.agent.agent import core_of
    from tropism.agent.checkpointer import Checkpointer
    from tropism.envs import env_spec
    from tropism.imitation.imitate import summary
    from tropism.storage.datasets import Dataset
    from tropism.storage.runs import RunFolder

    flags = {"algorithm": algorithm, "steps": None, "seed": seed, "envs": envs}
    chosen, plan = config_files.settings_and_plan(config, changes, flags)
    dataset = Dataset.open(data)
    run = RunFolder(out or config_files.new_run_folder(f"{dataset.folder.resolve().name}-imitated"))
    run.require_unused()
    lanes = read_count("envs", plan["envs"] or chosen.default_envs)
    spaces = dataset.observation_space, dataset.action_space
    agent = tropism.Agent(chosen, *spaces, seed=plan["seed"], envs=lanes)
    report = tropism.imitate(
        agent, dataset, exploration=exploration, seed=plan["seed"], progress=False
    )
    about = {name: dataset.about.get(name) for name in env_spec.KEYS}
    with Checkpointer(run, None) as checkpointer:
        checkpointer.create(
            core_of(agent).learner, {**about, "steps": None, "envs": lanes, "imitated": report}
        )
    where = f"The agent is in {run.folder}. {_how_to_train_on(run.folder, about)}"
    print(
        json.dumps({**report, "out": str(run.folder)}) if as_json else f"{summary(report)}\n{where}"
    )


def _how_to_train_on(run: Path, about: dict[str, Any]) -> str:
    """Say what `resume` would call, since the data set may come from anyone."""
    from tropism.envs import env_spec

    env, command = about["env"], ["tropism", "resume", str(run), "--steps", "100k"]
    if isinstance(env, str) and ":" in env:
        return (
            f"The data set names the environment {env_spec.shown(about)}, which needs an import. "
            f"If you trust it, train it on: {shlex.join([*command, '--env', env])}"
        )
    command += [] if isinstance(env, str) else ["--env", "ENV"]
    named = f"The data set names the environment {env_spec.shown(about)}. "
    return f"{named if about['env_kwargs'] else ''}To train it on: {shlex.join(command)}"
