"""The commands for recorded episodes: `record` and `imitate`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import arguments, config_files
from tropism.cli.arguments import count, option
from tropism.cli.env_arguments import read_env_args
from tropism.cli.saved import import_policy, load_agent, resolve_env
from tropism.utils.errors import TropismError
from tropism.utils.parsing import read_count


def record(
    policy: Annotated[
        str,
        typer.Argument(metavar="POLICY", help="A run folder, a saved agent, or module:function."),
    ],
    out: Annotated[Path, option("DIR", "A new folder for the data set.")],
    env: arguments.OtherEnv = None,
    episodes: arguments.Episodes = 100,
    seed: arguments.EpisodeSeed = 0,
    max_steps: arguments.MaxSteps = None,
    env_args: arguments.EnvArgs = None,
    stochastic: Annotated[bool, option("--stochastic", "An agent samples its actions.")] = False,
) -> None:
    """Store an agent's or a controller's episodes as a Minari data set."""
    path = Path(policy).expanduser()
    actor: Any
    if path.exists() or ":" not in policy:
        actor = load_agent(path).policy(deterministic=not stochastic, seed=seed)
        command = ["tropism", "record", policy, "--out", str(out)]
        env, kwargs = resolve_env(path, env, env_args, command)
    elif env is None:
        raise TropismError(f"{policy} needs an environment to run in. Add --env ENV.")
    elif stochastic:
        raise TropismError("--stochastic is for an agent. A function is called as it is written.")
    else:
        actor, kwargs = import_policy(policy), read_env_args(env, env_args)
    recorded = tropism.record(
        actor, env, episodes=episodes, out=out, seed=seed, max_steps=max_steps, env_kwargs=kwargs
    )
    returns = [sum(episode["rewards"]) for episode in recorded if "unfinished" not in episode]
    contents = f"{len(returns):,} episodes"
    if returns:
        contents += f", with a mean return of {sum(returns) / len(returns):.6g},"
    if truncated := len(recorded) - len(returns):
        contents += f" and {truncated:,} that were truncated"
    print(f"{contents} are in {out}. Next: {shlex.join(['tropism', 'imitate', str(out)])}")


def imitate(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A Minari data set's folder or id.")],
    algorithm: arguments.AlgorithmName = None,
    config: arguments.Config = None,
    changes: arguments.Changes = None,
    exploration: Annotated[
        float, option("S", "The randomness to keep for further training.")
    ] = 0.3,
    seed: arguments.TrainingSeed = None,
    envs: Annotated[str | None, count("How many environments further training uses.")] = None,
    out: arguments.OutFolder = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Make an agent that acts like a data set, and save it in a run folder."""
    from tropism.agent.agent import core_of
    from tropism.agent.checkpointer import Checkpointer
    from tropism.envs import env_spec
    from tropism.imitation.imitate import summary
    from tropism.storage.datasets import Dataset
    from tropism.storage.runs import RunFolder

    flags = {"algorithm": algorithm, "steps": None, "seed": seed, "envs": envs}
    settings, options = config_files.read_settings(config, changes, flags)
    dataset = Dataset.open(data)
    run = RunFolder(out or config_files.new_run_folder(f"{dataset.folder.resolve().name}-imitated"))
    run.require_unused()
    num_envs = read_count("envs", options["envs"] or settings.default_envs)
    spaces = dataset.observation_space, dataset.action_space
    agent = tropism.Agent(settings, *spaces, seed=options["seed"], envs=num_envs)
    report = tropism.imitate(
        agent, dataset, exploration=exploration, seed=options["seed"], progress=False
    )
    env_info = {name: dataset.description.get(name) for name in env_spec.KEYS}
    description = {**env_info, "steps": None, "envs": num_envs, "imitated": report}
    with Checkpointer(run, None) as checkpointer:
        checkpointer.create(core_of(agent).learner, description, core_of(agent).resume_state())
    location = f"The agent is in {run.folder}. {_resume_hint(run.folder, env_info)}"
    json_report = {**report, "out": str(run.folder)}
    print(json.dumps(json_report) if as_json else f"{summary(report)}\n{location}")


def _resume_hint(run: Path, env_info: dict[str, Any]) -> str:
    """Return the `resume` command and name its environment, since the data may be untrusted."""
    from tropism.envs import env_spec

    env, command = env_info["env"], ["tropism", "resume", str(run), "--steps", "100k"]
    named = f"The data set names the environment {env_spec.format_env(env_info)}"
    if isinstance(env, str) and ":" in env:
        resume = shlex.join([*command, "--env", env])
        return f"{named}, which needs an import. If you trust it, continue training: {resume}"
    command += [] if isinstance(env, str) else ["--env", "ENV"]
    hint = f"To continue training: {shlex.join(command)}"
    return f"{named}. {hint}" if env_info["env_kwargs"] else hint
