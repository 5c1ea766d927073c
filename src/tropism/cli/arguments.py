"""Arguments that several commands take."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism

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
SavedAgent = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a saved agent.")]


def count(description: str) -> Any:
    return typer.Option(metavar="N", help=description, show_default=False)


def import_from_current_folder(*envs: str | None) -> None:
    """Only for `module:Id`, and after our own imports, which the user's files must not shadow."""
    if any(":" in (env or "") for env in envs):
        tropism.train, tropism.resume, tropism.evaluate, tropism.check  # noqa: B018
        sys.path.insert(0, str(Path.cwd()))
