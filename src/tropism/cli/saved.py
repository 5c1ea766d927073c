"""Reads an agent, and its environment's arguments, from a run folder for a command."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tropism
from tropism.cli.env_arguments import read_env_args

if TYPE_CHECKING:
    from tropism.agent.agent import Agent

Last = Annotated[
    bool, typer.Option("--last", help="Use the run's last policy, and not the selected one.")
]


def load_agent(path: Path, *, last: bool = False) -> "Agent":
    """Load an agent, and say on standard error which policy of its run is used."""
    from tropism.agent.agent import core_of

    agent = tropism.load(path)
    if last:
        core_of(agent).selection = None
    if agent.selection is not None:
        print(agent.selection, file=sys.stderr)
    elif path.is_dir():
        print("The last policy is used.", file=sys.stderr)
    return agent


def saved_arguments(
    description: Mapping[str, Any], env: str | None, env_args: list[str] | None
) -> dict[str, Any]:
    """Return the run's arguments with `--env-arg` applied, or ask for those that were withheld."""
    from tropism.envs import env_spec

    complete = None
    with contextlib.suppress(tropism.TropismError):
        complete = env_spec.arguments(description)
    given = read_env_args(env, env_args, complete)
    return env_spec.arguments(description, given) if complete is None else given
