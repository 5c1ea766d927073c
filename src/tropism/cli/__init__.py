"""The command line. JAX is imported only once a command runs, so `--help` answers at once."""

import json
import math
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import tropism
from tropism.cli import options
from tropism.core.counts import read_count
from tropism.core.errors import TropismError, TropismWarning

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

EnvArgs = Annotated[
    list[str] | None,
    typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for the environment."),
]


def _show_version(asked: bool) -> None:
    if asked:
        print(tropism.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Deep reinforcement learning for your own simulator."""


def _count(description: str) -> Any:
    return typer.Option(metavar="N", help=description, show_default=False)


@app.command()
def train(
    env: Annotated[
        str,
        typer.Argument(
            metavar="ENV",
            help="A Gymnasium id, module:Id, module:Class, or a built-in: tropism/CartPole-v1.",
        ),
    ],
    algorithm: Annotated[str | None, typer.Option(metavar="NAME", help="Default: ppo.")] = None,
    steps: Annotated[str | None, _count("Environment steps, such as 1M. Default: 100k.")] = None,
    seed: Annotated[str | None, _count("Default: 0.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in TOML or JSON.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting: network.recurrent=lstm."),
    ] = None,
    envs: Annotated[str | None, _count("How many environments to run.")] = None,
    env_args: EnvArgs = None,
    max_seconds: Annotated[
        float | None, typer.Option(metavar="S", help="Stop after this much wall time.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: a new folder under runs/.")
    ] = None,
) -> None:
    """Train an agent, and save it in a run folder."""
    settings = options.assign(options.read_file(config) if config else {}, changes)
    run: dict[str, Any] = {"algorithm": "ppo", "steps": 100_000, "seed": 0, "envs": None}
    flags = {"algorithm": algorithm, "steps": steps, "seed": seed, "envs": envs}
    for name, flag in flags.items():
        run[name] = settings.pop(name, run[name])
        run[name] = run[name] if flag is None else flag
    budget, kwargs = read_count("steps", run["steps"]), options.assign({}, env_args)

    from tropism.algorithms import named

    _import_from_current_folder(env)
    chosen = named(str(run["algorithm"]))(**settings)
    out = out or options.new_run_folder(env)
    try:
        agent = tropism.train(
            env,
            chosen,
            steps=budget,
            seed=run["seed"],
            envs=run["envs"],
            out=out,
            env_kwargs=kwargs,
            max_seconds=max_seconds,
        )
    except KeyboardInterrupt:
        if (out / "checkpoints").exists():
            print(f"Interrupted. The agent so far is in {out}.", file=sys.stderr)
        raise
    print(f"Trained for {agent.steps:,} steps. The run is in {out}. Next: {_evaluate(out, env)}")


def _import_from_current_folder(env: str) -> None:
    """Only for `module:Id`, and after our own imports, which the user's files must not shadow."""
    if ":" in env:
        tropism.train, tropism.evaluate  # noqa: B018
        sys.path.insert(0, str(Path.cwd()))


def _evaluate(run: Path, env: str) -> str:
    """The command that evaluates a run."""
    return shlex.join(["tropism", "evaluate", str(run), *(["--env", env] if ":" in env else [])])


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a saved agent.")],
    env: Annotated[
        str | None, typer.Option("--env", metavar="ENV", help="Default: the run's own.")
    ] = None,
    episodes: Annotated[str, _count("Default: 100.")] = "100",
    seed: Annotated[str, _count("Selects the episodes. Default: 0.")] = "0",
    max_steps: Annotated[str, _count("Stop an episode after this many. Default: 10k.")] = "10k",
    env_args: EnvArgs = None,
    stochastic: Annotated[
        bool, typer.Option("--stochastic", help="Sample actions instead of playing the best.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a trained agent's return."""
    from tropism.storage.runs import Run

    agent = tropism.load(run)
    trained = Run(run).describe() if (run / "run.json").exists() else {}
    own = trained.get("env")
    if env is None and not isinstance(own, str):
        raise TropismError(f"{run} does not name its environment. Add --env ENV.")
    if env is None and ":" in str(own):
        raise TropismError(
            f"The run's environment needs an import, and nothing that a file names is imported. "
            f"If you trust it, run: {_evaluate(run, str(own))}"
        )
    _import_from_current_folder(env or "")
    same = env is None or env.rpartition(":")[2] == str(own).rpartition(":")[2]
    number = read_count("seed", seed, minimum=0)
    result = tropism.evaluate(
        agent.policy(deterministic=not stochastic, seed=number),
        env or own,
        episodes=read_count("episodes", episodes),
        seed=number,
        max_steps=read_count("max-steps", max_steps),
        env_kwargs=options.assign(trained.get("env_kwargs", {}) if same else {}, env_args),
    )
    summary = {
        "mean": result.mean,
        "stderr": None if math.isnan(result.stderr) else result.stderr,
        "returns": result.returns.tolist(),
        "lengths": result.lengths.tolist(),
        "unfinished": result.unfinished,
    }
    print(json.dumps(summary) if as_json else result)


def main() -> None:

    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *rest: (
        f"Warning: {message}\n" if category is TropismWarning else usual(message, category, *rest)
    )
    try:
        app(prog_name="tropism")
    except TropismError as error:
        sys.exit(f"Error: {error}")
