"""Loads a saved agent, its environment and that environment's arguments for a command."""

import contextlib
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tropism
from tropism.cli.arguments import import_from_current_folder
from tropism.cli.env_arguments import parameter_types, read_env_args
from tropism.utils.credentials import redact_command
from tropism.utils.errors import TropismError


def load_agent(path: Path, *, last: bool = False) -> "tropism.Agent":
    """Load a single agent with `load_any`."""
    if isinstance(agent := load_any(path, last=last), tropism.Team):
        raise TropismError(f"{path} holds a team, and this command takes a single agent.")
    return agent


def load_member(path: Path, name: str | None, *, last: bool = False) -> tuple[Any, Any]:
    """Load an agent and None, or else a team and the name of one of its agents."""
    from tropism.spaces.teams import find_name

    loaded = load_any(path, last=last)
    if not isinstance(loaded, tropism.Team):
        if name is not None:
            raise TropismError(f"{path} holds a single agent. Leave --agent out.")
        return loaded, None
    problem = f"{path} holds a team. Name one of its agents with --agent."
    return loaded, find_name(name or "", loaded, problem)


def read_player(text: str | None) -> Any:
    """Return the word random, a path, or an imported controller."""
    if text is None or text.lower() == "random":
        return text
    path = Path(text).expanduser()
    return path if path.exists() or ":" not in text else import_policy(text)


def read_fixed(assignments: list[str] | None) -> dict[str, Any] | None:
    pairs = [word.partition("=") for word in assignments or ()]
    if not all(name.strip() and player.strip() for name, _, player in pairs):
        raise TropismError("Each --fixed takes AGENT=POLICY, as one word.")
    return {name.strip(): read_player(player.strip()) for name, _, player in pairs} or None


def load_any(path: Path, *, last: bool = False) -> "tropism.Agent | tropism.Team":
    """Load an agent or a team, and print on standard error which policy of its run is used."""
    from tropism.agent.team import any_core

    agent = tropism.load(path)
    if last:
        any_core(agent).selection = None
    if agent.selection is not None:
        print(agent.selection, file=sys.stderr)
    elif path.is_dir():
        print("The last policy is used.", file=sys.stderr)
    return agent


def resolve_env(
    path: Path, env: str | None, env_args: list[str] | None, command: list[str]
) -> tuple[str, dict[str, Any]]:
    """Return the environment and its arguments, by default those of the agent's run folder."""
    from tropism.envs import env_spec
    from tropism.envs.version import warn_if_fmu_changed
    from tropism.storage.runs import RunFolder

    candidates = [RunFolder(path)]
    if path.name == RunFolder(path.parent).best.name:
        candidates.append(RunFolder(path.parent))
    if path.parent.name == "checkpoints":
        candidates.append(RunFolder(path.parent.parent))
    saved = next((run.describe() for run in candidates if run.exists), {})
    saved_env = saved.get("env")
    if env is None and not isinstance(saved_env, str):
        raise TropismError(f"{path} does not name its environment. Add --env ENV.")
    if env is None and env_spec.needs_import(str(saved_env)):
        raise TropismError(
            f"The run's environment, {env_spec.format_env(saved)}, needs an import, and nothing "
            "that a file names is imported. If you trust it, run: "
            + redact_command([*command, "--env", str(saved_env)])
        )
    import_from_current_folder(env)
    env, names = env or str(saved_env), env_spec.format_arguments(saved).keys()
    warn_if_fmu_changed(env, saved)
    saved_name = str(saved_env or saved.get("env_name"))
    if names and env.rpartition(":")[2] != saved_name.rpartition(":")[2]:
        accepted = parameter_types(env).keys()
        may_be_same_env = saved_env is None and (names & accepted or "kwargs" in accepted)
        if not (names <= accepted or may_be_same_env):
            original = env_spec.format_env(saved)
            print(f"{env} does not get the arguments of {original}.", file=sys.stderr)
            saved = {}
    if kwargs := saved_env_kwargs(saved, env, env_args):
        call = env_spec.format_env({"env": env, "env_kwargs": env_spec.encode(kwargs)})
        print(f"The environment is {call}.", file=sys.stderr)
    return env, kwargs


def saved_env_kwargs(
    description: Mapping[str, Any], env: str | None, env_args: list[str] | None
) -> dict[str, Any]:
    """Return the run's arguments with `--env-arg` applied. Those not saved must be given again."""
    from tropism.envs import env_spec

    complete = None
    with contextlib.suppress(TropismError):
        complete = env_spec.restore_arguments(description)
    kwargs = read_env_args(env, env_args, complete)
    return env_spec.restore_arguments(description, kwargs) if complete is None else kwargs


def import_policy(name: str) -> Any:
    """Import `module:function`. If it names a class, return an instance."""
    from tropism.envs.factory import import_module

    import_from_current_folder(name)
    module, _, path = name.rpartition(":")
    try:
        policy = functools.reduce(getattr, path.split("."), import_module(module, name))
    except AttributeError as error:
        raise TropismError(f"There is no {name}: {error}.") from None
    try:
        return policy() if isinstance(policy, type) else policy
    except TypeError as error:
        raise TropismError(f"{name} cannot be created: {error}. Name an instance of it.") from None
