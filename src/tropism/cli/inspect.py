"""The commands that examine runs, agents and environments: `plot`, `inspect` and `check`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import arguments, config_files
from tropism.cli.arguments import count, import_from_current_folder, option
from tropism.cli.env_arguments import read_env_args
from tropism.cli.saved import load_any, load_member
from tropism.utils.errors import TropismError, suggest

_AXES = ("steps", "seconds")
_DEFAULT_PLOT = Path("curves.png")


def plot(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders of them.")
    ],
    metric: Annotated[str, option("NAME", "What to draw.")] = "return",
    axis: Annotated[str, option("--against NAME", "steps or seconds.")] = "steps",
    out: Annotated[Path, option("FILE", ".png, .svg or .pdf.")] = _DEFAULT_PLOT,
) -> None:
    """Draw learning curves. Runs that differ only in their seed share a median and a band."""
    from tropism.metrics import curves
    from tropism.storage.runs import RunFolder

    if axis not in _AXES:
        raise TropismError(f"Curves cannot be drawn against {axis!r}. {suggest(axis, _AXES)}")
    folders = (run for path in runs for run in RunFolder(path).subruns or [RunFolder(path)])
    unique = {run.folder: run for run in folders}.values()
    logs = [curves.RunLog(str(run.folder), run.describe(), run.rows()) for run in unique]
    curves.save(curves.draw(logs, metric, axis), out)
    print(f"The curves are in {out}.")


def inspect(
    run: arguments.SavedAgent,
    picture: Annotated[
        Path | None, option("FILE", "Draw the networks: .png, .svg or .pdf.")
    ] = None,
    name: arguments.Member = None,
) -> None:
    """Show an agent's spaces, layers, parameter counts, statistics and settings."""
    from tropism.agent.agent import core_of
    from tropism.agent.team import any_core
    from tropism.evaluation import field_checks, model_summary
    from tropism.evaluation.check_team import describe_team

    loaded, member = (load_any(run), None) if name is None else load_member(run, name)
    agent: Any = loaded if member is None else loaded[member]  # type: ignore[index]
    lines = [f"{type(agent.algorithm).__name__}: {agent.steps:,} steps, {agent.updates:,} updates"]
    if isinstance(agent, tropism.Team):
        lines += ["", *describe_team(any_core(agent).learner.layout)]
        print(*lines, "", "For the layers of one agent, add --agent NAME.", sep="\n")
        return
    learner = core_of(agent).selected
    problem = learner.problem
    lines += ["", "Spaces", *model_summary.describe_spaces(problem, learner.masked)]
    networks = model_summary.networks(learner.state, problem.observations)
    for name, layers in networks.items():
        lines += ["", *model_summary.as_text(name, layers)]
    lines += ["", "Statistics", *(model_summary.statistics(learner.actor.normalizer) or ["  none"])]
    if beyond := field_checks.names_out_of_bounds(learner.actor.normalizer):
        lines.append(f"  Seen outside the declared bounds: {', '.join(beyond)}")
    lines += ["", "Settings"]
    lines += [f"  {name} = {json.dumps(x)}" for name, x in agent.algorithm.to_json().items()]
    print("\n".join(lines))
    if picture is not None:
        from tropism.metrics.curves import save

        save(model_summary.draw(networks), picture)
        print(f"\nThe picture is in {picture}.")


def check(
    env: arguments.Env,
    steps: Annotated[int, count("Default: 5000.", "steps")] = 5000,
    max_seconds: Annotated[float, option("S", "Stop after this long.")] = 30.0,
    env_args: arguments.EnvArgs = None,
    missing: Annotated[
        list[str] | None, option("FIELD=CODE", "A field's code for no reading, or none for NaN.")
    ] = None,
    ignore: Annotated[list[str] | None, option("FIELD", "A field that is never read.")] = None,
    changes: arguments.NetworkChanges = None,
) -> None:
    """Try an environment with random actions, before training on it."""
    import_from_current_folder(env)
    kwargs = read_env_args(env, env_args)
    assignments = [f"network.missing.{code}" for code in missing or ()]
    findings = tropism.check(
        env,
        steps=steps,
        max_seconds=max_seconds,
        env_kwargs=kwargs,
        ignore=tuple(ignore or ()),
        network=config_files.read_network([*assignments, *(changes or ())]),
    )
    print(findings)
    raise typer.Exit(1 if findings.errors else 0)
