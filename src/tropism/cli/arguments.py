"""Arguments that several commands take."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.utils.errors import TropismError

Env = Annotated[
    str,
    typer.Argument(
        metavar="ENV",
        help="A Gymnasium id, module:Id, module:Class, or a built-in: tropism/CartPole-v1.",
    ),
]
OtherEnv = Annotated[
    str | None, typer.Option("--env", metavar="ENV", help="Default: the run's own.")
]
EvalEnv = Annotated[
    str | None, typer.Option(metavar="ENV", help="Where to evaluate. Default: as for training.")
]
EnvArgs = Annotated[
    list[str] | None,
    typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for the environment."),
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting: network.recurrent=lstm."),
]
MaxSeconds = Annotated[
    float | None, typer.Option(metavar="S", help="Stop after this much wall time.")
]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, gpu or gpu:0,1. Default: what suits.")
]
MemoryShare = Annotated[
    float | None, typer.Option(metavar="S", help="The most of a GPU's memory to take, up to 1.")
]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Processes that step the environments.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="NAME", help="ray, spark, or the address of either.")
]
StepSeconds = Annotated[
    float | None, typer.Option(metavar="S", help="Replace a worker after this. Default: 600.")
]
MaxRestarts = Annotated[
    int | None, typer.Option(metavar="N", help="Default: 10, and 3 more for each worker.")
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--name", metavar="FIELD=NAMES", help="In a tree's rules: observation=speed,angle."
    ),
]
AlgorithmName = Annotated[
    str | None, typer.Option("--algorithm", metavar="NAME", help="Default: ppo.")
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML or JSON.")]
OutFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Default: a new folder under runs/.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
SavedAgent = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a saved agent.")]


def count(description: str) -> Any:
    return typer.Option(metavar="N", help=description, show_default=False)


def import_from_current_folder(*envs: str | None) -> None:
    """Only for `module:Id`, and after our own imports, which the user's files must not shadow."""
    if any(":" in (env or "") for env in envs):
        for name in tropism.__all__:
            getattr(tropism, name)
        sys.path.insert(0, str(Path.cwd()))


def environment_of(
    run: Path, env: str | None, env_args: list[str] | None, command: list[str]
) -> tuple[str, dict[str, Any]]:
    """The environment and its arguments: as given, or else those of the agent's run folder."""
    from tropism.cli.env_arguments import _parameters
    from tropism.cli.saved import saved_arguments
    from tropism.envs import env_spec
    from tropism.storage.runs import RunFolder

    near = [RunFolder(folder) for folder in (run, run.parent, run.parent.parent)]
    inside = [True, run.name == near[1].best.name, run.parent.name == "checkpoints"]
    folders = [folder for folder, fits in zip(near, inside, strict=True) if fits and folder.exists]
    trained = folders[0].describe() if folders else {}
    own = trained.get("env")
    if env is None and not isinstance(own, str):
        raise TropismError(f"{run} does not name its environment. Add --env ENV.")
    if env is None and ":" in str(own):
        raise TropismError(
            f"The run's environment, {env_spec.shown(trained)}, needs an import, and nothing that "
            "a file names is imported. If you trust it, run: "
            + shlex.join([*command, "--env", str(own)])
        )
    import_from_current_folder(env)
    env, names = env or str(own), env_spec.shown_arguments(trained).keys()
    if names and env.rpartition(":")[2] != str(own or trained.get("env_name")).rpartition(":")[2]:
        accepted = _parameters(env).keys()
        if not (names <= accepted or (own is None and (names & accepted or "kwargs" in accepted))):
            print(
                f"{env} does not get the arguments of {env_spec.shown(trained)}.", file=sys.stderr
            )
            trained = {}
    kwargs = saved_arguments(trained, env, env_args)
    if kwargs:
        call = env_spec.shown({"env": env, "env_kwargs": env_spec.encode(kwargs)})
        print(f"The environment is {call}.", file=sys.stderr)
    return env, kwargs
