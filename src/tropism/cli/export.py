"""The commands that convert a policy for deployment: `export`, `distill` and `rules`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import tropism
from tropism.cli import arguments, config_files
from tropism.cli.arguments import count, option
from tropism.cli.saved import load_member, read_fixed, resolve_env
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically


def export(
    run: arguments.SavedAgent,
    out: Annotated[
        Path | None, option("FILE", "NAME.onnx or NAME.c. Default: policy.onnx in the run folder.")
    ] = None,
    max_items: Annotated[
        arguments.Repeated, option("[SET=]N", "For C: the most items in a set, or in every set.")
    ] = None,
    stochastic: Annotated[
        bool, option("--stochastic", "Sample actions, from an input of noise.")
    ] = False,
    valid: Annotated[
        bool | None,
        option(
            "--valid/--no-valid",
            "Add the output valid. Default: only with masks or continuous actions.",
        ),
    ] = None,
    last: arguments.Last = False,
    agent: arguments.Member = None,
) -> None:
    """Write the policy as an ONNX file, or as a C file and its header."""
    loaded, member = load_member(run, agent, last=last)
    policy = loaded.policy(deterministic=False) if stochastic else loaded.policy()
    suffix = "" if agent is None else "-" + re.sub(r"[^\w.-]+", "-", agent)
    stem = run / "policy" if run.is_dir() else run.with_name(run.stem)
    out = out or stem.with_name(f"{stem.name}{suffix}.onnx")
    (policy if member is None else policy[member]).export(
        out, valid=valid, max_items=_read_max_items(max_items)
    )
    header = f" and {out.with_suffix('.h')}" if out.suffix.lower() == ".c" else ""
    print(f"The policy is in {out}{header}.")


def _read_max_items(texts: arguments.Repeated) -> Any:
    """Return the number for all sets, or a number by path. The library reads the numbers."""
    parts = [text.rpartition("=") for text in texts or ()]
    by_path = {path.strip(): count for path, _, count in parts}
    if "" in by_path and len(parts) > 1:
        raise TropismError("Give --max-items one number for all sets, or SET=N for each of them.")
    return by_path.get("", by_path or None)


def distill(
    run: arguments.SavedAgent,
    depth: Annotated[int, option("D", "The most questions on a path.")],
    linear_leaves: Annotated[
        bool, option("--linear-leaves", "A linear model in each leaf.")
    ] = False,
    max_leaves: Annotated[int | None, count("The most leaves.")] = None,
    sparsity: Annotated[float, option("S", "For fewer terms in each question. Try 0.02.")] = 0.0,
    names: arguments.Names = None,
    steps: Annotated[int, count("Steps to learn from. Default: 100k.", "steps")] = 100_000,
    episodes: Annotated[int, count("Episodes for the report. Default: 100.", "episodes")] = 100,
    seed: Annotated[int, count("Default: 0.", "seed", minimum=0)] = 0,
    envs: Annotated[int | None, count("How many environments to run. Default: 4.")] = None,
    env: arguments.OtherEnv = None,
    env_args: arguments.EnvArgs = None,
    out: arguments.OutFolder = None,
    as_json: arguments.AsJson = False,
    agent: arguments.Member = None,
    fixed: arguments.Fixed = None,
) -> None:
    """Turn an agent into a decision tree, and save that in a run folder with its rules."""
    from tropism.agent.team import any_core
    from tropism.imitation.distill import summary
    from tropism.training.team import fixed_players

    (teacher, member), field_names = load_member(run, agent), config_files.read_names(names)
    if member is not None:
        learner = any_core(teacher).selected
        learner.fixed = fixed_players(teacher, read_fixed(fixed))
        teacher = teacher.policy()[member]
    if field_names:  # Check the names on an untrained tree, so that a mistake is reported early.
        spaces = teacher.observation_space, teacher.action_space
        tropism.Agent(tropism.PPO(network=tropism.SoftTree(depth=1)), *spaces).rules(field_names)
    command = ["tropism", "distill", str(run), "--depth", str(depth)]
    env, kwargs = resolve_env(run, env, env_args, command)
    out = out or config_files.new_run_folder(f"{env}-tree")
    tree = tropism.distill(
        teacher,
        env,
        depth=depth,
        linear_leaves=linear_leaves,
        max_leaves=max_leaves,
        sparsity=sparsity,
        steps=steps,
        episodes=episodes,
        seed=seed,
        envs=envs,
        env_kwargs=kwargs,
        out=out,
    )
    tree_rules = tree.rules(field_names)
    write_atomically(out / "rules.txt", f"{tree_rules}\n".encode())
    tree_rules.draw(out / "tree.png")
    location = f"The tree is in {out}, with rules.txt and tree.png."
    report = json.dumps({**tree.metrics, "out": str(out)})
    print(report if as_json else f"{tree_rules}\n\n{summary(tree)}\n{location}")


def rules(
    run: arguments.SavedAgent,
    names: arguments.Names = None,
    picture: Annotated[Path | None, option("FILE", "Draw the tree: .png, .svg or .pdf.")] = None,
    leaves: Annotated[int, count("The most leaves in the picture. Default: 32.")] = 32,
    agent: arguments.Member = None,
) -> None:
    """Print the rules of an agent whose policy is a tree."""
    loaded, member = load_member(run, agent)
    tree_rules = (loaded if member is None else loaded[member]).rules(
        config_files.read_names(names)
    )
    print(tree_rules)
    if picture is not None:
        tree_rules.draw(picture, leaves=leaves)
