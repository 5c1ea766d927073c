"""The commands that give evidence on a policy: `compare`, `sweep`, `report` and `repeat`."""

import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import arguments, config_files
from tropism.cli.arguments import Repeated, count, import_from_current_folder, option
from tropism.cli.env_arguments import read_env_args, read_value_lists
from tropism.cli.saved import load_any, read_fixed, read_player, resolve_env, saved_env_kwargs
from tropism.utils.errors import TropismError

_KINDS = "A run folder, a saved agent, an .onnx file or module:function, after an optional NAME=."
Policies = Annotated[list[str], typer.Argument(metavar="POLICY...", help=_KINDS)]
Grid = Annotated[Repeated, option("--grid KEY=[VALUES]", "Values to sweep: mass=[1,2,4].")]
_DEFAULT_REPORT = Path("report.html")


def _read_policies(words: list[str]) -> dict[str, Any]:
    """Return a path or an imported controller for each name."""
    policies = {}
    for word in words:
        name, _, target = (word, "", word) if Path(word).exists() else word.partition("=")
        target = target or name
        if name in policies:
            raise TropismError(f"Two policies are called {name!r}. Write each as NAME=POLICY.")
        policies[name] = read_player(target)
    return policies


def _environment(
    policies: dict[str, Any], env: str | None, env_args: Repeated
) -> tuple[str, dict[str, Any]]:
    """Return the given environment or that of the first run folder, with that run's arguments."""
    for path in policies.values():
        if isinstance(path, Path) and path.is_dir():
            return resolve_env(path, env, env_args, ["tropism", *sys.argv[1:]])
    if env is None:
        raise TropismError("No run folder names the environment. Add --env ENV.")
    import_from_current_folder(env)
    return env, read_env_args(env, env_args)


def _players(fixed: Repeated, opponent: str | None) -> dict[str, Any]:
    return {"fixed": read_fixed(fixed), "opponent": read_player(opponent)}


def compare(
    words: Policies,
    env: arguments.OtherEnv = None,
    episodes: arguments.Episodes = 100,
    seed: arguments.EpisodeSeed = 0,
    max_steps: arguments.MaxSteps = None,
    env_args: arguments.EnvArgs = None,
    as_json: arguments.AsJson = False,
    fixed: arguments.Fixed = None,
    opponent: arguments.Opponent = None,
) -> None:
    """Run policies on the same episodes, and compare each with the first."""
    env, kwargs = _environment(policies := _read_policies(words), env, env_args)
    result = tropism.compare(
        policies,
        env,
        episodes=episodes,
        seed=seed,
        max_steps=max_steps,
        env_kwargs=kwargs,
        **_players(fixed, opponent),
    )
    first, *others = policies
    gaps = {name: result.difference(name, first)._asdict() for name in others}
    summary = {
        "paired": result.paired,
        "returns": {name: result[name].returns.tolist() for name in policies},
        "differences": {
            name: {k: None if math.isnan(x) else x for k, x in gap.items()}
            for name, gap in gaps.items()
        },
    }
    print(json.dumps(summary) if as_json else result)


def sweep(
    words: Policies,
    grid: Grid = None,
    env: arguments.OtherEnv = None,
    episodes: Annotated[int, count("At each point. Default: 30.", "episodes")] = 30,
    seed: arguments.EpisodeSeed = 0,
    max_steps: arguments.MaxSteps = None,
    env_args: arguments.EnvArgs = None,
    plot: Annotated[Path | None, option("FILE", "Draw the table: .png, .svg or .pdf.")] = None,
    fixed: arguments.Fixed = None,
    opponent: arguments.Opponent = None,
) -> None:
    """Compare policies over a grid of the environment's arguments, delays and noise."""
    if not grid:
        raise TropismError('Give the values to sweep, as in --grid "mass=[1, 2, 4]".')
    env, kwargs = _environment(policies := _read_policies(words), env, env_args)
    options: Any = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
    options |= _players(fixed, opponent)
    result = tropism.sweep(policies, env, read_value_lists(grid), env_kwargs=kwargs, **options)
    print(result)
    if plot is not None:
        result.plot(plot)


def report(
    run: arguments.SavedAgent,
    against: Annotated[Repeated, option("--against POLICY", f"A rival. {_KINDS}")] = None,
    out: Annotated[Path, option("FILE", "The page to write.")] = _DEFAULT_REPORT,
    grid: Grid = None,
    limit: Annotated[Repeated, option("COST=LIMIT", "A further limit to judge by.")] = None,
    env: arguments.OtherEnv = None,
    episodes: arguments.Episodes = 100,
    seed: arguments.EpisodeSeed = 0,
    max_steps: arguments.MaxSteps = None,
    env_args: arguments.EnvArgs = None,
    fixed: arguments.Fixed = None,
    opponent: arguments.Opponent = None,
) -> None:
    """Write one self-contained HTML page of the evidence on a policy."""
    agent, rivals = load_any(run), _read_policies(against or [])
    env, kwargs = resolve_env(run, env, env_args, ["tropism", *sys.argv[1:]])
    options: Any = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
    options |= {"sweep": read_value_lists(grid) or None, "limits": read_value_lists(limit)}
    options |= _players(fixed, opponent)
    result = tropism.report(agent, env, against=rivals, out=out, env_kwargs=kwargs, **options)
    print(*(result.verdict("agent", x) for x in rivals), f"The report is in {out}.", sep="\n")


def repeat(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    out: arguments.OutFolder = None,
    env: arguments.OtherEnv = None,
    env_args: arguments.EnvArgs = None,
    eval_env: arguments.EvalEnv = None,
    cluster: arguments.Cluster = None,
    device: arguments.Device = None,
    fixed: arguments.Fixed = None,
    mlflow: arguments.Mlflow = None,
) -> None:
    """Train a run again from where it began, and check that the weights are the same."""
    from tropism.storage.runs import RunFolder

    saved = RunFolder(run).describe()
    import_from_current_folder(env, eval_env)
    kwargs = saved_env_kwargs(saved, env, env_args) if env_args else None
    out = out or config_files.new_run_folder(f"{run.resolve().name}-repeated")
    options: Any = {"eval_env": eval_env, "cluster": cluster, "device": device}
    options["mlflow"] = arguments.read_mlflow(mlflow)
    tropism.repeat(run, out=out, env=env, env_kwargs=kwargs, fixed=read_fixed(fixed), **options)
    print(f"The repeated run is in {out}.")
