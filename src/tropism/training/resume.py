"""`resume`: go on with the run in a folder."""

import contextlib
import dataclasses
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, agent_from, core_of, require_settings
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.learner import Learner
from tropism.algorithms import CATALOG, Algorithm
from tropism.core import devices
from tropism.core.settings import custom_fields
from tropism.drivers.worker_group import WorkerConfig
from tropism.envs import env_spec
from tropism.envs.factory import takes_arguments
from tropism.metrics.accumulator import MetricsRow
from tropism.storage.runs import RunFolder, versions
from tropism.training.config import RunConfig
from tropism.training.loop import LoopOptions, TrainLoop, describe_task
from tropism.utils.credentials import MASK
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_count


def resume(
    folder: str | os.PathLike[str],
    *,
    env: Any = None,
    algorithm: Algorithm | None = None,
    steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    callback: Callable[[MetricsRow], bool | None] | None = None,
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
        env_kwargs: In the place of the run's own. If the folder lacks some, such as a credential,
            these are added to the rest.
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
    run, options = (
        RunFolder(Path(folder).expanduser()),
        LoopOptions(callback, progress, max_seconds),
    )
    steps = None if steps is None else read_count("steps", steps)
    run.describe()  # Before the lock, which would create the folder.
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.as_default(device))
        checkpointer = stack.enter_context(Checkpointer(run, None))
        saved = run.describe()
        if saved.get("steps") is None and steps is None:
            raise TropismError(
                f"{run.folder} was written by distill, imitate or your own loop, and has no "
                "budget. Give steps to train it on, or run your program again."
            )
        learner, reached = _read(run, saved, algorithm)
        learner.prefer(device)
        agent, known = (
            agent_from(learner, reached),
            {field.name for field in dataclasses.fields(RunConfig)},
        )
        given = {name: saved[name] for name in known & saved.keys() - {"staffing"}}
        config = RunConfig(
            **{"env": None, "env_kwargs": {}, **given, "steps": steps or saved["steps"]}
        )
        if reached.get("reached_target") and steps is not None:
            config.target_return = None
        if steps is not None and steps <= learner.steps - math.prod(learner.rollout_shape):
            raise TropismError(
                f"steps is the run's new total, and {run.folder} has taken {learner.steps:,} "
                f"already. For {config.steps:,} more, give {learner.steps + config.steps}."
            )
        if _is_finished(saved, learner.steps, reached, steps):
            _warn_of_unused(run, saved, learner if algorithm else None, env_kwargs)
            core_of(agent).metrics = next(reversed(run.rows()), {})
            return agent

        config.env = _named_again(run, "env", saved, env)
        config.env_kwargs = _arguments_again(saved, config.env, env_kwargs)
        if eval_env is not None or config.eval_env is not None:
            config.eval_env = _named_again(run, "eval_env", saved, eval_env)
        changes: dict[str, Any] = {"workers": workers, "cluster": cluster}
        changes |= {"step_seconds": step_seconds, "max_restarts": max_restarts}
        config.staffing = _staffed_again(run, saved.get("staffing", {}), changes)
        learner.bind(config.steps - learner.steps)
        checkpointer.pace(config.checkpoint_seconds)
        description = config.to_json()
        task = describe_task(config, description)
        envs = stack.enter_context(
            config.open(
                learner.problem.envs if config.staffing.workers else None, learner.problem.envs
            )
        )
        learner.problem.require_spaces(envs.observation_space, envs.action_space)
        training = TrainLoop(agent, envs, config, options, stack, task=task)
        training.restore(reached, checkpointer)
        core_of(agent).metrics = checkpointer.reopen(learner, reached)
        _describe_again(run, saved, config, {**description, **saving.describe(learner)})
        training.run(checkpointer, first_step=0)
    core_of(agent).warn_if_untrained()
    training.warn()
    return agent


def _read(
    run: RunFolder, saved: dict[str, Any], algorithm: Algorithm | None
) -> tuple[Learner, saving.ResumeState]:
    """Read the newest checkpoint, with the given settings, or else those of `run.json`.

    Those differ from the checkpoint's if the user edited them, or an earlier `resume` changed them.
    """
    path, arrays, header = run.read_newest()
    if algorithm is not None:
        return saving.restore(path, arrays, header, require_settings(algorithm))
    own = header.get("settings", {})
    settings = _overlay(own, saved.get("settings", {}))
    kind = CATALOG.get(str(header.get("algorithm")))
    if (
        settings == own
        or not saved.get("settings_apply", True)
        or kind is None
        or custom_fields(own)
    ):
        return saving.restore(path, arrays, header, None)
    try:
        return saving.restore(path, arrays, header, kind(**settings))
    except TropismError as error:
        raise TropismError(
            f"The settings in {run.folder / 'run.json'} do not fit: {error}"
        ) from None


def _overlay(own: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
    network = {"network": {**own.get("network", {}), **changed.get("network", {})}}
    return {**own, **changed, **network}


def is_finished(run: RunFolder, steps: int | None) -> bool:
    """Return whether `resume`, given these `steps`, would only load the run."""
    saved, header = run.describe(), run.read_newest()[2]
    return _is_finished(saved, header["steps"], header.get("progress", {}), steps)


def _is_finished(
    saved: dict[str, Any], taken: int, progress: saving.ResumeState, steps: int | None
) -> bool:
    if steps is None and progress.get("reached_target") and saved.get("target_return") is not None:
        return True
    total = steps or saved.get("steps") or math.inf
    return taken >= total and not progress.get("tally", {}).get("steps")


def _warn_of_unused(
    run: RunFolder, saved: dict[str, Any], given: Learner | None, kwargs: Mapping[str, Any] | None
) -> None:
    """A finished run is only loaded, so settings and arguments that differ change nothing."""
    changed = []
    if given is not None:
        settings = json.loads(json.dumps(given.algorithm.to_json()))
        changed += [
            k for k, x in _overlay(settings, saved["settings"]).items() if settings.get(k) != x
        ]
    if kwargs is not None:
        own = saved.get("env_kwargs", {})
        changed += [k for k, x in env_spec.encode(kwargs).items() if own.get(k) != x]
    if changed:
        warnings.warn(
            f"{run.folder} is finished, so it was only loaded, and was not trained with the new "
            f"{', '.join(changed)}. Give steps to train it on.",
            TropismWarning,
            stacklevel=3,
        )


def _arguments_again(
    saved: dict[str, Any], env: Any, given: Mapping[str, Any] | None
) -> Mapping[str, Any] | None:
    if given is None:
        return env_spec.arguments(saved) if takes_arguments(env) else None
    with contextlib.suppress(TropismError):
        env_spec.arguments(saved)
        return given
    # The folder lacks some, and these are likely to be just those.
    return env_spec.arguments(saved, given)


def _describe_again(
    run: RunFolder, saved: dict[str, Any], config: RunConfig, now: dict[str, Any]
) -> None:
    """An object in the place of a named environment leaves the name."""
    kept = [] if isinstance(config.env, str) else ["env", "env_name"]
    if config.env_kwargs is None:
        kept.append("env_kwargs")
    now |= {name: saved[name] for name in kept if name in saved}
    run.write_description({**saved, **now, "settings_apply": True, "versions": versions()})
    earlier = saved.get("versions", {})
    if changed := [name for name, x in versions().items() if earlier.get(name, x) != x]:
        message = f"The run used other versions of {', '.join(changed)}, so rounding may differ."
        warnings.warn(message, TropismWarning, stacklevel=3)


def _staffed_again(run: RunFolder, saved: dict[str, Any], changes: dict[str, Any]) -> WorkerConfig:
    given = {name: x for name, x in changes.items() if x is not None}
    if read_count("workers", given.get("workers", 1), minimum=0) == 0:
        return WorkerConfig(**given)
    if MASK in str(saved.get("cluster")) and "cluster" not in given:
        raise TropismError(
            f"The run used the cluster {saved['cluster']}, whose credential was withheld. Give its "
            "whole address again, as cluster= or --cluster."
        )
    if saved.get("cluster") not in (None, "ray") and "cluster" not in given:
        raise TropismError(
            "The run used a cluster, and no address that a file names is contacted. If you trust "
            f"it, pass cluster={saved['cluster']!r}, or run: {run.resume_command}"
        )
    known = {field.name for field in dataclasses.fields(WorkerConfig)}
    return WorkerConfig(**{name: saved[name] for name in known & saved.keys()} | given)


def _named_again(run: RunFolder, argument: str, description: dict[str, Any], given: Any) -> Any:
    """What the caller gave, or else the saved id if opening it imports nothing."""
    if given is not None:
        return given
    option, saved = f"--{argument.replace('_', '-')}", description.get(argument)
    if not isinstance(saved, str):
        raise TropismError(
            f"{run.folder} does not name its environment. Give it as {argument}= or {option}."
        )
    if ":" in saved:
        call = env_spec.shown(description) if argument == "env" else saved
        raise TropismError(
            f"The run's environment, {call}, needs an import, and nothing that a file names is "
            f"imported. If you trust it, pass {argument}={saved!r}, or run: {run.resume_command}"
        )
    return saved
