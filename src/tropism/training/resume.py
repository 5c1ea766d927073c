"""`resume`: continue the run in a folder."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, require_settings
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.loading import agent_or_team
from tropism.agent.provenance import Start
from tropism.agent.team import Team, any_core
from tropism.agent.team_learner import AnyLearner, TeamLearner
from tropism.algorithms import CATALOG, Algorithm
from tropism.core import devices
from tropism.core.settings import custom_fields
from tropism.drivers.worker_group import WorkerConfig
from tropism.envs import env_spec
from tropism.envs.factory import takes_arguments
from tropism.envs.version import simulator_version, warn_if_fmu_changed
from tropism.metrics.accumulator import MetricsRow
from tropism.storage.runs import RunFolder, versions
from tropism.training.config import RunConfig
from tropism.training.loop import LoopOptions, TrainLoop, describe_task, explain_interrupt
from tropism.training.team import fixed_players
from tropism.training.tracking.agents import Tracking
from tropism.training.tracking.target import MlflowOption, read_target
from tropism.utils.credentials import MASK
from tropism.utils.errors import TropismError, warn
from tropism.utils.notebook import returning_on_interrupt
from tropism.utils.parsing import read_count

_Json = dict[str, Any]
_Kwargs = Mapping[str, Any] | None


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
    fixed: Mapping[Any, Any] | None = None,
    mlflow: MlflowOption = None,
) -> Agent | Team:
    """Finish a run from its newest checkpoint, and return its `Agent` or `Team`.

    On a CPU it reaches the same weights, bit for bit, as a run that was never stopped. A run that
    is finished already is only loaded, unless `steps` extends it.

    Args:
        folder: The `out` of `train`.
        env: Needed unless the run's environment was a plain id. Nothing in the folder is imported.
        algorithm: Needed if the run used your own module, optimiser or algorithm.
        steps: A new total, which replaces the run's budget and any target that it has reached.
        env_kwargs: Replaces the saved arguments. If some were not saved, such as a credential,
            these are added to the saved ones instead.
        eval_env: Needed if the run had one that was not a plain id.
        callback: As for `train`.
        progress: As for `train`.
        max_seconds: As for `train`.
        device: As for `train`. A run may continue on a different device.
        workers: Replaces the saved number. A different one truncates the episodes in progress.
        cluster: Replaces the saved one; `"processes"` is this machine. Give any address again.
        step_seconds: Replaces the saved limit.
        max_restarts: Replaces the saved limit. Each call counts its restarts from 0.
        fixed: Needed for those of a team's fixed agents that a function or a policy played.
        mlflow: As for `train`. A tracked run continues its MLflow run unless this is False, but
            give any URI again. For a finished run, it sends whatever MLflow lacks.
    """
    run = RunFolder(Path(folder).expanduser())
    options = LoopOptions(callback, progress, max_seconds)
    steps = None if steps is None else read_count("steps", steps)
    run.describe()  # Before the lock, which would create the folder.
    with returning_on_interrupt(explain_interrupt), contextlib.ExitStack() as stack:
        stack.enter_context(devices.as_default(device))
        checkpointer = stack.enter_context(Checkpointer(run, None))
        saved = run.describe()
        if saved.get("steps") is None and steps is None:
            raise TropismError(
                f"{run.folder} was written by distill, imitate, transfer or your own loop, and "
                "has no budget. Give steps to train it further, or run your program again."
            )
        learner, resume_state = _read_checkpoint(run, saved, algorithm)
        learner.set_device(device)
        agent = agent_or_team(learner, resume_state)
        core, players = any_core(agent), fixed_players(agent, fixed)
        if isinstance(learner, TeamLearner):
            learner.fixed |= {name: x for name, x in players.items() if not isinstance(x, str)}
        total = steps or saved["steps"]
        if steps is not None and steps <= learner.steps - math.prod(learner.rollout_shape):
            raise TropismError(
                f"steps is the run's new total, and {run.folder} has taken {learner.steps:,} "
                f"already. For {total:,} more, give {learner.steps + total}."
            )
        if _is_finished(saved, learner.steps, resume_state, steps):
            _warn_of_unused(run, saved, learner if algorithm else None, env_kwargs)
            core.metrics = next(reversed(run.rows()), {})
            core.remember_run(run)
            if mlflow is not None and (target := read_target(mlflow, run)):
                Tracking(target, saved, env_kwargs, run, progress).send_finished(core)
            return agent

        target = read_target(mlflow, run)
        changes: dict[str, Any] = {"workers": workers, "cluster": cluster}
        changes |= {"step_seconds": step_seconds, "max_restarts": max_restarts}
        given = {"env": env, "env_kwargs": env_kwargs, "eval_env": eval_env}
        config = saved_config(run, {**saved, "steps": total}, changes, command="resume", **given)
        config.fixed = players
        if resume_state.get("reached_target") and steps is not None:
            config.target_return = None
        earlier = Start(learner, core.resume_state()) if saved.get("steps") is None else None
        learner.bind_schedules(config.steps - learner.steps)
        checkpointer.set_interval(config.checkpoint_seconds)
        description = config.to_json()
        task = describe_task(config, description)
        num_envs = learner.envs
        requested = num_envs if config.staffing.workers else None
        envs = stack.enter_context(config.open(requested, num_envs))
        learner.require_spaces(envs.observation_space, envs.action_space)
        loop = TrainLoop(agent, envs, config, options, stack, task=task)
        loop.restore(resume_state, checkpointer)
        core.metrics = checkpointer.reopen(learner, resume_state)
        description |= saving.describe(learner)
        if earlier is not None:  # The run begins here.
            description |= {"start": earlier.write(run), "data": core.data}
            description["simulator"] = simulator_version(config.env, envs)
        _update_description(run, saved, config, description)
        tracking = None
        if target is not None:
            tracking = Tracking(target, run.describe(), config.env_kwargs, run, progress)
        loop.run(checkpointer, 0, tracking)
    core.warn_if_untrained()
    loop.warn()
    return agent


def saved_config(
    run: RunFolder,
    saved: _Json,
    workers: _Json,
    *,
    command: str,
    env: Any,
    env_kwargs: _Kwargs,
    eval_env: Any,
) -> RunConfig:
    """Return a run's configuration, with what the caller gives. Errors suggest the `command`."""
    fields = {"env": None, "env_kwargs": {}, **_saved_fields(RunConfig, saved)}
    fields["randomize"] = env_spec.restore_arguments({"env_kwargs": saved.get("randomize", {})})
    config, retry = RunConfig(**fields), run.command(command)
    config.env = _resolve_env(run, "env", saved, env, retry)
    config.env_kwargs = _resolve_env_kwargs(saved, config.env, env_kwargs)
    if eval_env is not None or config.eval_env is not None:
        config.eval_env = _resolve_env(run, "eval_env", saved, eval_env, retry)
    config.staffing = _worker_config(saved.get("staffing", {}), workers, retry)
    return config


def _saved_fields(kind: type, saved: _Json) -> _Json:
    return {x.name: saved[x.name] for x in dataclasses.fields(kind) if x.name in saved}


def _read_checkpoint(
    run: RunFolder, saved: _Json, algorithm: Algorithm | None
) -> tuple[AnyLearner, saving.ResumeState]:
    """Read the newest checkpoint, with the given settings, or else those of `run.json`.

    The latter differ from the checkpoint's after an edit, or a change by an earlier `resume`.
    """
    path, arrays, header = run.read_newest()
    if algorithm is not None:
        return saving.restore(path, arrays, header, require_settings(algorithm))
    original = header.get("settings", {})
    settings = _merge_settings(original, saved.get("settings", {}))
    kind = CATALOG.get(str(header.get("algorithm")))
    changed = settings != original and saved.get("settings_apply", True)
    if not changed or kind is None or custom_fields(original):
        return saving.restore(path, arrays, header, None)
    try:
        return saving.restore(path, arrays, header, kind(**settings))
    except TropismError as error:
        file = run.folder / "run.json"
        raise TropismError(f"The settings in {file} do not fit: {error}") from None


def _merge_settings(base: _Json, changed: _Json) -> _Json:
    network = {**base.get("network", {}), **changed.get("network", {})}
    return {**base, **changed, "network": network}


def is_finished(run: RunFolder, steps: int | None) -> bool:
    """Return whether `resume`, given these `steps`, would only load the run."""
    saved, header = run.describe(), run.read_newest()[2]
    return _is_finished(saved, header["steps"], header.get("progress", {}), steps)


def _is_finished(saved: _Json, taken: int, state: saving.ResumeState, steps: int | None) -> bool:
    if steps is None and state.get("reached_target") and saved.get("target_return") is not None:
        return True
    total = steps or saved.get("steps") or math.inf
    return taken >= total and not state.get("tally", {}).get("steps")


def _warn_of_unused(
    run: RunFolder, saved: _Json, learner: AnyLearner | None, kwargs: _Kwargs
) -> None:
    """Warn of new settings and arguments that have no effect because the run is finished."""
    changed = []
    if learner is not None:
        settings = json.loads(json.dumps(learner.algorithm.to_json()))
        merged = _merge_settings(settings, saved["settings"])
        changed += [name for name, x in merged.items() if settings.get(name) != x]
    if kwargs is not None:
        saved_kwargs = saved.get("env_kwargs", {})
        changed += [k for k, x in env_spec.encode(kwargs).items() if saved_kwargs.get(k) != x]
    if changed:
        message = (
            f"{run.folder} is finished, so it was only loaded, and was not trained with the new "
            f"{', '.join(changed)}. Give steps to train it further."
        )
        warn(message, stacklevel=3)


def _resolve_env_kwargs(saved: _Json, env: Any, kwargs: _Kwargs) -> _Kwargs:
    if kwargs is None:
        return env_spec.restore_arguments(saved) if takes_arguments(env) else None
    with contextlib.suppress(TropismError):
        env_spec.restore_arguments(saved)
        return kwargs
    # Some arguments were not saved, and the caller probably passed only those.
    return env_spec.restore_arguments(saved, kwargs)


def _update_description(run: RunFolder, saved: _Json, config: RunConfig, current: _Json) -> None:
    """Rewrite `run.json`. An environment passed as an object does not replace a saved id."""
    unchanged = [] if isinstance(config.env, str) else ["env", "env_name"]
    if config.env_kwargs is None:
        unchanged.append("env_kwargs")
    current |= {name: saved[name] for name in unchanged if name in saved}
    if saved.get("steps") is not None:
        now = json.loads(json.dumps(current))
        changed = [x for x in ("steps", "settings", "env_digest") if now[x] != saved.get(x)]
        current["changed"] = sorted({*saved.get("changed", ()), *changed})
    run.write_description({**saved, **current, "settings_apply": True, "versions": versions()})
    earlier = saved.get("versions", {})
    if changed := [name for name, x in versions().items() if earlier.get(name, x) != x]:
        message = f"The run used other versions of {', '.join(changed)}, so rounding may differ."
        warn(message, stacklevel=3)


def _worker_config(saved: _Json, changes: _Json, retry: str) -> WorkerConfig:
    changes = {name: x for name, x in changes.items() if x is not None}
    if read_count("workers", changes.get("workers", 1), minimum=0) == 0:
        return WorkerConfig(**changes)
    if MASK in str(saved.get("cluster")) and "cluster" not in changes:
        raise TropismError(
            f"The run used the cluster {saved['cluster']}, whose credential was withheld. Give its "
            "whole address again, as cluster= or --cluster."
        )
    if saved.get("cluster") not in (None, "ray") and "cluster" not in changes:
        raise TropismError(
            "The run used a cluster, and no address that a file names is contacted. If you trust "
            f"it, pass cluster={saved['cluster']!r}, or run: {retry}"
        )
    return WorkerConfig(**_saved_fields(WorkerConfig, saved) | changes)


def _resolve_env(run: RunFolder, argument: str, description: _Json, env: Any, retry: str) -> Any:
    """Return the caller's environment, or else the saved id if opening it imports nothing."""
    if env is not None:
        if argument == "env":
            warn_if_fmu_changed(env, description)
        return env
    option, saved = f"--{argument.replace('_', '-')}", description.get(argument)
    if not isinstance(saved, str):
        raise TropismError(
            f"{run.folder} does not name its environment. Give it as {argument}= or {option}."
        )
    if env_spec.needs_import(saved):
        call = env_spec.format_env(description) if argument == "env" else saved
        raise TropismError(
            f"The run's environment, {call}, needs an import, and nothing that a file names is "
            f"imported. If you trust it, pass {argument}={saved!r}, or run: {retry}"
        )
    return saved
