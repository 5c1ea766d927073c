"""The command line. JAX is imported only once a command runs, so `--help` is fast."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

import tropism
from tropism.cli import evidence, export, inspect, record, train, transfer, tune
from tropism.utils.errors import TropismError, TropismWarning

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_COMMANDS: list[Callable[..., None]] = [train.train, train.resume, train.evaluate]
_COMMANDS += [evidence.compare, evidence.sweep, evidence.report, evidence.repeat]
_COMMANDS += [inspect.plot, inspect.inspect, inspect.check]
_COMMANDS += [export.export, export.distill, export.rules]
_COMMANDS += [record.record, record.imitate, transfer.transfer, tune.tune]
for _command in _COMMANDS:
    app.command()(_command)


def _show_version(requested: bool) -> None:
    if requested:
        print(tropism.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Deep reinforcement learning for your own simulator."""


def main() -> None:
    default = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *rest: (
        f"Warning: {message}\n" if category is TropismWarning else default(message, category, *rest)
    )
    try:
        app(prog_name="tropism")
    except TropismError as error:
        sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
