"""Arguments and options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.utils.parsing import read_count


def option(usage: str, description: str) -> Any:
    """Declare an option as `--name VALUE`, `--flag`, or `VALUE` to keep the parameter's name."""
    names = [word for word in usage.split() if word.startswith("--")]
    metavar = next((word for word in usage.split() if word not in names), None)
    return typer.Option(*names, metavar=metavar, help=description)


def count(description: str, name: str | None = None, *, minimum: int = 1) -> Any:
    """Declare an option that takes a whole number.

    With `name`, the text (such as 1M) is parsed before the command runs, and errors use that name.
    Without it, the command receives the annotated type, and the library validates the value.
    """

    def parse(text: str) -> int:
        return read_count(str(name), text, minimum=minimum)

    parser = parse if name else None
    return typer.Option(metavar="N", help=description, show_default=False, parser=parser)


Repeated = list[str] | None
"""The values of an option that may be given several times."""

_ENV_HELP = (
    "A Gymnasium id, module:Id, module:Class, pettingzoo:ID, NAME.fmu, or tropism/CartPole-v1."
)
Env = Annotated[str, typer.Argument(metavar="ENV", help=_ENV_HELP)]
OtherEnv = Annotated[str | None, option("--env ENV", "Default: the run's own.")]
EvalEnv = Annotated[str | None, option("ENV", "Where to evaluate. Default: as for training.")]
EnvArgs = Annotated[Repeated, option("--env-arg KEY=VALUE", "An argument for the environment.")]
Changes = Annotated[Repeated, option("--set KEY=VALUE", "A setting: network.recurrent=lstm.")]
NetworkChanges = Annotated[
    Repeated, option("--set KEY=VALUE", "A setting of the network: network.pointers.action=jobs.")
]
MaxSeconds = Annotated[float | None, option("S", "Stop after this much wall time.")]
Device = Annotated[str | None, option("NAME", "cpu, gpu or gpu:0,1. Default: automatic.")]
MemoryShare = Annotated[float | None, option("S", "Largest share of GPU memory to use, up to 1.")]
Workers = Annotated[int | None, option("N", "Processes that step the environments.")]
Cluster = Annotated[str | None, option("NAME", "ray, spark, or the address of either.")]
StepSeconds = Annotated[float | None, option("S", "Replace a worker after this. Default: 600.")]
MaxRestarts = Annotated[int | None, option("N", "Default: 10, and 3 more for each worker.")]
Mlflow = Annotated[
    str | None, option("--mlflow WHERE", "Track in MLflow: true, an experiment's name or a URI.")
]
Names = Annotated[
    Repeated, option("--name FIELD=NAMES", "In a tree's rules: observation=speed,angle.")
]
AlgorithmName = Annotated[str | None, option("--algorithm NAME", "Default: ppo.")]
Config = Annotated[Path | None, option("FILE", "Settings in TOML or JSON.")]
OutFolder = Annotated[Path | None, option("DIR", "Default: a new folder under runs/.")]
AsJson = Annotated[bool, option("--json", "Print one JSON object.")]
SavedAgent = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a saved agent.")]
Last = Annotated[bool, option("--last", "Use the run's last policy instead of the selected one.")]
Fixed = Annotated[
    Repeated,
    option("--fixed AGENT=POLICY", "Who plays an agent: a run, module:function or random."),
]
Opponent = Annotated[str | None, option("POLICY", "In a game, who plays the other sides.")]
Member = Annotated[str | None, option("--agent NAME", "For a team: the agent to take.")]
Episodes = Annotated[int, count("Default: 100.", "episodes")]
EpisodeSeed = Annotated[int, count("Selects the episodes. Default: 0.", "seed", minimum=0)]
TrainingSeed = Annotated[str | None, count("Default: 0.")]
MaxSteps = Annotated[
    int | None,
    count("Truncate episodes at this length. Default: 10k, or as long as they last.", "max-steps"),
]


def read_mlflow(option: Any) -> Any:
    """Return the argument `mlflow`, in which the words true and false are Booleans."""
    return {"true": True, "false": False}.get(str(option).lower(), option)


def import_from_current_folder(*envs: str | None) -> None:
    """Put the current folder on `sys.path`, if an environment is given as `module:Id`."""
    if any(":" in (env or "") for env in envs):
        # Import these first, so the user's files cannot shadow them.
        for name in vars(tropism)["__all__"]:
            getattr(tropism, name)
        sys.path.insert(0, str(Path.cwd()))
