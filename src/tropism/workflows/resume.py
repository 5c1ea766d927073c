"""`resume`: go on with the run in a folder."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, holding, require_settings
from tropism.agent.keeper import Keeper
from tropism.algorithms import Algorithm
from tropism.core import devices
from tropism.core.counts import read_count
from tropism.core.errors import TropismError, TropismWarning
from tropism.drivers.crew import Staffing
from tropism.envs.opening import takes_arguments
from tropism.reports.tally import Row
from tropism.storage.runs import Run, versions
from tropism.workflows.plan import Plan, saved_kwargs
from tropism.workflows.training import Training, Watch


def resume(
    folder: str | os.PathLike[str],
    *,
    env: Any = None,
    algorithm: Algorithm | None = None,
    steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    callback: Callable[[Row], bool | None] | None = None,
    progress: bool = True,
    max_seconds: float | None = None,
    device: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    step_seconds: float | None = None,
    max_restarts: int | None = None,
) -> Agent:
    """Finish a run from its newest checkpoint, and return its agent.

    On a CPU it comes to the same weights, bit for bit, as a run that was never stopped. A run that
    is finished already is only loaded, unless `steps` extends it.

    Args:
        folder: The `out` of `train`.
        env: Needed unless the run's environment was a plain id. Nothing in the folder is imported.
        algorithm: Needed if the run used your own module, optimiser or algorithm.
        steps: A new total, in the place of the run's budget and of a target that it has reached.
        env_kwargs: In the place of the run's own.
        eval_env: Needed if the run had one that was not a plain id.
        callback: As for `train`.
        progress: As for `train`.
        max_seconds: As for `train`.
        device: As for `train`. A run may go on on another device than it began on.
        workers: In the place of the run's own. Another number cuts the episodes in progress.
        cluster: Likewise, with `"processes"` for this machine. An address must be given again.
        step_seconds: In the place of the run's own.
        max_restarts: Likewise. Each call counts its restarts from 0.
    """
    run, watch = Run(Path(folder).expanduser()), Watch(callback, progress, max_seconds)
    steps = None if steps is None else read_count("steps", steps)
    run.describe()  # Before the lock, which would create the folder.
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.as_default(device))
        keeper = stack.enter_context(Keeper(run, None))
        saved = run.describe()
        if saved.get("steps") is None and steps is None:
            raise TropismError(
                f"{run.folder} was written by distill, imitate or your own loop, and has no "
                "budget. Give steps to train it on, or run your program again."
            )
        learner, reached = keeper.read(None if algorithm is None else require_settings(algorithm))
        learner.prefer(device)
        agent, known = holding(learner), {field.name for field in dataclasses.fields(Plan)}
        given = {name: saved[name] for name in known & saved.keys() - {"staffing"}}
        plan = Plan(**{"env": None, "env_kwargs": {}, **given, "steps": steps or saved["steps"]})
        if reached.get("reached_target") and steps is not None:
            plan.target_return = None
        if steps is not None and steps <= learner.steps - math.prod(learner.rollout_shape):
            raise TropismError(
                f"steps is the run's new total, and {run.folder} has taken {learner.steps:,} "
                f"already. For {plan.steps:,} more, give {learner.steps + plan.steps}."
            )
        spent = learner.steps >= plan.steps and not reached.get("tally", {}).get("steps")
        if spent or (reached.get("reached_target") and plan.target_return is not None):
            agent._metrics = next(reversed(run.rows()), {})
            return agent

        plan.env, plan.env_kwargs = _named_again(run, "env", saved.get("env"), env), env_kwargs
        if env_kwargs is None and takes_arguments(plan.env):
            plan.env_kwargs = saved_kwargs(saved)
        if eval_env is not None or plan.eval_env is not None:
            plan.eval_env = _named_again(run, "eval_env", plan.eval_env, eval_env)
        changes: dict[str, Any] = {"workers": workers, "cluster": cluster}
        changes |= {"step_seconds": step_seconds, "max_restarts": max_restarts}
        plan.staffing = _staffed_again(run, saved.get("staffing", {}), changes)
        learner.bind(plan.steps - learner.steps)
        keeper.pace(plan.checkpoint_seconds)
        envs = stack.enter_context(
            plan.open(learner.problem.envs if plan.staffing.workers else None, learner.problem.envs)
        )
        learner.problem.require_spaces(envs.observation_space, envs.action_space)
        training = Training(agent, envs, plan, watch, stack, kept=True)
        training.restore(reached)
        agent._metrics = keeper.reopen(learner, reached)
        _describe_again(run, saved, plan, saving.describe(learner))
        training.run(keeper, first_step=0)
    agent._warn_if_untrained()
    return agent


def _describe_again(run: Run, saved: dict[str, Any], plan: Plan, settings: dict[str, Any]) -> None:
    """An object in the place of a named environment leaves the name."""
    now = plan.to_json()
    kept = [] if isinstance(plan.env, str) else ["env", "env_name"]
    kept += ["env_kwargs"] * (plan.env_kwargs is None)
    now |= {name: saved[name] for name in kept if name in saved}
    run.write_description({**saved, **now, **settings, "versions": versions()})
    earlier = saved.get("versions", {})
    if changed := [name for name, x in versions().items() if earlier.get(name, x) != x]:
        message = f"The run used other versions of {', '.join(changed)}, so rounding may differ."
        warnings.warn(message, TropismWarning, stacklevel=3)


def _staffed_again(run: Run, saved: dict[str, Any], changes: dict[str, Any]) -> Staffing:
    given = {name: x for name, x in changes.items() if x is not None}
    if read_count("workers", given.get("workers", 1), minimum=0) == 0:
        return Staffing(**given)
    if saved.get("cluster") not in (None, "ray") and "cluster" not in given:
        raise TropismError(
            "The run used a cluster, and no address that a file names is contacted. If you trust "
            f"it, pass cluster={saved['cluster']!r}, or run: {run.resume_command}"
        )
    known = {field.name for field in dataclasses.fields(Staffing)}
    return Staffing(**{name: saved[name] for name in known & saved.keys()} | given)


def _named_again(run: Run, argument: str, saved: Any, given: Any) -> Any:
    """What the caller gave, or else the saved id if opening it imports nothing."""
    if given is not None:
        return given
    option = f"--{argument.replace('_', '-')}"
    if not isinstance(saved, str):
        raise TropismError(
            f"{run.folder} does not name its environment. Give it as {argument}= or {option}."
        )
    if ":" in saved:
        raise TropismError(
            "The run's environment needs an import, and nothing that a file names is imported. If "
            f"you trust it, pass {argument}={saved!r}, or run: {run.resume_command}"
        )
    return saved
