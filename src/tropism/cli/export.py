"""The commands that hand a policy over: `export`, `distill` and `rules`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import tropism
from tropism.cli import config_files
from tropism.cli.arguments import (
    AsJson,
    EnvArgs,
    Names,
    OtherEnv,
    OutFolder,
    SavedAgent,
    count,
    environment_of,
)
from tropism.cli.saved import Last, load_agent
from tropism.utils.files import write_atomically
from tropism.utils.parsing import read_count


def export(
    run: SavedAgent,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: policy.onnx in the run folder.")
    ] = None,
    stochastic: Annotated[
        bool, typer.Option("--stochastic", help="Sample actions, from an input of noise.")
    ] = False,
    valid: Annotated[
        bool | None,
        typer.Option(
            "--valid/--no-valid",
            help="Add the output valid. By default it is there for masks and continuous actions.",
        ),
    ] = None,
    last: Last = False,
) -> None:
    """Write the policy as one ONNX file."""
    out = out or (run / "policy.onnx" if run.is_dir() else run.with_name(f"{run.stem}.onnx"))
    load_agent(run, last=last).policy(deterministic=not stochastic).export(out, valid=valid)
    print(f"The policy is in {out}.")


def distill(
    run: SavedAgent,
    depth: Annotated[int, typer.Option(metavar="D", help="The most questions on a path.")],
    linear_leaves: Annotated[
        bool, typer.Option("--linear-leaves", help="A linear model in each leaf.")
    ] = False,
    max_leaves: Annotated[int | None, count("The most leaves.")] = None,
    sparsity: Annotated[
        float, typer.Option(metavar="S", help="For fewer terms in each question. Try 0.02.")
    ] = 0.0,
    names: Names = None,
    steps: Annotated[str, count("Environment steps to learn from. Default: 100k.")] = "100k",
    episodes: Annotated[str, count("Episodes for the report. Default: 100.")] = "100",
    seed: Annotated[str, count("Default: 0.")] = "0",
    envs: Annotated[int | None, count("How many environments to run. Default: 4.")] = None,
    env: OtherEnv = None,
    env_args: EnvArgs = None,
    out: OutFolder = None,
    as_json: AsJson = False,
) -> None:
    """Turn an agent into a decision tree, and save that in a run folder with its rules."""
    from tropism.imitation.distill import summary

    teacher, named = load_agent(run), config_files.read_names(names)
    if named:  # A mistake in them should not wait for the training.
        spaces = teacher.observation_space, teacher.action_space
        tropism.Agent(tropism.PPO(network=tropism.SoftTree(depth=1)), *spaces).rules(named)
    command = ["tropism", "distill", str(run), "--depth", str(depth)]
    env, kwargs = environment_of(run, env, env_args, command)
    out = out or config_files.new_run_folder(f"{env}-tree")
    tree = tropism.distill(
        teacher,
        env,
        depth=depth,
        linear_leaves=linear_leaves,
        max_leaves=max_leaves,
        sparsity=sparsity,
        steps=read_count("steps", steps),
        episodes=read_count("episodes", episodes),
        seed=read_count("seed", seed, minimum=0),
        envs=envs,
        env_kwargs=kwargs,
        out=out,
    )
    found = tree.rules(named)
    write_atomically(out / "rules.txt", f"{found}\n".encode())
    found.draw(out / "tree.png")
    where = f"The tree is in {out}, with rules.txt and tree.png."
    report = json.dumps({**tree.metrics, "out": str(out)})
    print(report if as_json else f"{found}\n\n{summary(tree)}\n{where}")


def rules(
    run: SavedAgent,
    names: Names = None,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the tree: .png, .svg or .pdf.")
    ] = None,
    leaves: Annotated[int, count("The most ends in the picture. Default: 32.")] = 32,
) -> None:
    """Print the rules of an agent that is a tree."""
    found = load_agent(run).rules(config_files.read_names(names))
    print(found)
    if picture is not None:
        found.draw(picture, leaves=leaves)
