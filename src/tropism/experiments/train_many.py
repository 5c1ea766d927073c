"""`train_many`: several seeds and settings at once."""

import contextlib
import dataclasses
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tropism.agent.agent import Agent, agent_from, core_of, require_settings
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.learner import Learner
from tropism.algorithms import Algorithm
from tropism.cluster.factory import open_pool, read_cluster
from tropism.core import devices
from tropism.core.settings import flatten_settings
from tropism.drivers.base import runs_compiled
from tropism.envs import watchdog
from tropism.envs.factory import CompiledEnvs
from tropism.envs.version import simulator_version
from tropism.experiments import scoring
from tropism.experiments.pool_training import train_in_pool
from tropism.experiments.runs import RunState, VectorizedTrainLoop
from tropism.experiments.tracking import tracking_runs
from tropism.metrics.progress import ProgressBar
from tropism.metrics.statistics import Summary, summary_table
from tropism.spaces.problem import Problem
from tropism.storage.run_group import RunGroup
from tropism.storage.runs import RunFolder
from tropism.training.config import RunConfig
from tropism.training.tracking.target import MlflowOption, read_target
from tropism.utils.errors import TropismError, warn
from tropism.utils.parsing import read_count
from tropism.utils.runtime import available_cores


class Agents(list[Agent]):
    """The result of `train_many`: a list of agents, ordered by setting and then by seed."""

    summaries: list[Summary]
    """A summary of each setting: its `scores`, their `interquartile_mean`, and its `interval`."""

    def _repr_html_(self) -> str:
        return summary_table(self.summaries)


def train_many(
    env: Any,
    algorithm: Algorithm | Sequence[Algorithm],
    *,
    steps: int,
    seeds: int | Iterable[int],
    envs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    randomize: Mapping[str, Any] | None = None,
    eval_episodes: int = 10,
    cluster: str | None = None,
    processes: int | None = None,
    device: str | None = None,
    step_seconds: float | None = None,
    mlflow: MlflowOption = None,
) -> Agents:
    """Train an agent for each seed and each setting, and return them as a list.

    With a compiled environment, runs whose settings differ only in floats are one vectorised
    program. On the host, each is a process. A run that diverges ends early, with a warning.
    Each agent uses the policy that its run selected, as after `train`.

    Args:
        env: As for `train`.
        algorithm: Settings, or a list of them.
        steps: The steps of each run.
        seeds: The seeds, or how many, counting from 0.
        envs: The environments of each run, as for `train`.
        out: A folder to hold a run folder for each agent.
        progress: Whether to show progress on standard error.
        env_kwargs: As for `train`.
        randomize: As for `train`.
        eval_episodes: The episodes that score each selected policy. With 0, the returns of training
            select and score it.
        cluster: Train each run separately on `"ray"`, a Ray address, `"spark"` or a Spark master.
        processes: The most runs at a time, or with a compiled environment the most threads. By
            default, one for each core.
        device: As for `train`. The runs are divided among several devices.
        step_seconds: On the host or a cluster, a run whose simulator takes longer for one step or
            reset counts as hung, and starts again. By default 600.
        mlflow: As for `train`. Each agent has an MLflow run, nested in one for the whole call.
    """
    several = isinstance(algorithm, list | tuple)
    settings = [require_settings(x) for x in (algorithm if several else [algorithm])]  # type: ignore[union-attr]
    is_count = isinstance(seeds, str) or not np.iterable(seeds)
    seed_values: Any = range(read_count("seeds", seeds)) if is_count else seeds
    seed_list = [read_count("seed", seed, minimum=0) for seed in seed_values]
    if not (settings and seed_list) or len(set(seed_list)) < len(seed_list):
        raise TropismError("train_many needs at least one setting and one seed, and no seed twice.")
    config = RunConfig(env, env_kwargs, steps, eval_episodes=eval_episodes, randomize=randomize)
    envs = None if envs is None else read_count("envs", envs)
    max_processes = None if processes is None else read_count("processes", processes)
    cluster, limit = read_cluster(cluster), watchdog.read_seconds(step_seconds)
    folder = None if out is None else Path(out).expanduser()
    target, labels = read_target(mlflow), _labels(settings)
    description = config.to_json() if folder or target else {}
    local_device = None if cluster else device
    with devices.as_default(local_device), config.open(envs, 1) as opened:
        problem = Problem.of(opened)
        description["simulator"] = simulator_version(env, opened)
    envs = envs if isinstance(opened, CompiledEnvs) or opened.repeatable else opened.size

    runs = []
    for index, chosen in enumerate(settings):
        for seed in seed_list:
            name = f"settings-{index}-seed-{seed}" if several else f"seed-{seed}"
            run_folder = None if folder is None else RunFolder(folder / name)
            num_envs = envs or chosen.default_envs
            learner = Learner(chosen, dataclasses.replace(problem, envs=num_envs), seed)
            learner.set_device(local_device)
            learner.bind_schedules(config.steps)
            runs.append(RunState(agent_from(learner), run_folder, label=labels[index]))

    runs[0].learner.problem.observations.warn_of_unreadable()
    bar = ProgressBar(config.steps * len(runs), 0, enabled=progress)
    folders = _run_folders(runs, folder, description)
    for run in runs:
        run.listeners.append(functools.partial(bar.plot, label=run.label))
    tracking = tracking_runs(target, runs, description, env_kwargs, progress=progress)
    with devices.as_default(local_device), _attach_agents_on_error(runs), folders, tracking, bar:
        if (
            isinstance(opened, CompiledEnvs)
            and not (cluster or any(chosen.limits for chosen in settings))
            and all(runs_compiled(run.learner, opened) for run in runs)
        ):
            for group in _vectorizable_groups(runs):
                compiled = CompiledEnvs(opened.env, group[0].learner.problem.envs)
                cores = max_processes or available_cores()
                VectorizedTrainLoop(group, compiled, config, device, cores).run(bar)
        else:
            with open_pool(cluster, max_processes, device) as pool:
                placements = [device] if cluster else devices.split_device_name(device)
                train_in_pool(runs, config, pool, placements, limit, bar)
    return _summarize_runs(runs, labels)


@contextlib.contextmanager
def _attach_agents_on_error(runs: list[RunState]) -> Iterator[None]:
    """Attach the agents to an exception, since the caller gets no other result."""
    try:
        yield
    except BaseException as error:
        if trained := [x.agent for x in runs if x.agent.steps]:
            vars(error)["agents"] = trained
            if runs[0].folder is None:
                error.add_note(
                    f"{len(trained)} of the {len(runs)} agents are kept. Catch this exception "
                    "as error and take error.agents, or at a prompt take sys.last_value.agents."
                )
        raise


@contextlib.contextmanager
def _run_folders(runs: list[RunState], folder: Path | None, info: dict[str, Any]) -> Iterator[None]:
    """Create the run folders, and hold the lock of the folder that contains them."""
    if folder is None:
        yield
        return
    folders, group = [x.folder for x in runs if x.folder is not None], RunGroup(folder)
    RunFolder(folder).require_unused()
    with group.locked():
        for run_folder in folders:
            run_folder.require_unused()
        with group.creating() as staging:
            for run in runs:
                run.create_folder(info, staging)
        try:
            yield
        except Exception as error:
            if any(run_folder.has_trained for run_folder in folders):
                error.add_note(f"To finish all the runs: {RunFolder(folder).resume_command}")
            else:  # Free the folder for a corrected call.
                for run_folder in folders:
                    Checkpointer(run_folder, None).discard()
            raise


def _vectorizable_groups(runs: list[RunState]) -> list[list[RunState]]:
    """Group the runs whose settings differ only in float values."""
    groups: dict[Any, list[RunState]] = defaultdict(list)
    for run in runs:
        groups[run.learner.schedule_table.treedef, run.learner.problem].append(run)
    return list(groups.values())


def _labels(settings: list[Algorithm]) -> list[str]:
    """Label each setting with its algorithm, and the values in which it differs from the others."""
    entries = [(type(x), dict(flatten_settings(x.to_json()))) for x in settings]
    labels = []
    for kind, values in entries:
        peers = [other for other_kind, other in entries if other_kind is kind]
        differing = [f"{k}={x}" for k, x in values.items() if any(p.get(k) != x for p in peers)]
        labels.append(", ".join([kind.__name__, *differing]))
    return labels


def _summarize_runs(runs: list[RunState], labels: list[str]) -> Agents:
    agents, each = Agents(x.agent for x in runs), len(runs) // len(labels)
    agents.summaries, messages = [], list[str]()
    for index, label in enumerate(labels):
        group = runs[index * each :][:each]
        scores = [x.score for x in group]
        horizon = max((x.horizon for x in scores if x.horizon), default=None)
        agents.summaries.append(Summary(label, [x.mean for x in scores], horizon))
        messages += _warning_messages(group, label)
    if horizons := [x.horizon for x in agents.summaries if x.horizon]:
        messages.append(scoring.truncation_message(max(horizons)))
    for message in messages:
        warn(message, stacklevel=3)
    if not any(x.findings for x in runs):  # Otherwise the findings include this warning.
        core_of(agents[0]).warn_if_untrained()
    return agents


def _warning_messages(runs: list[RunState], label: str) -> Iterator[str]:
    """Yield each failure, and each kind of finding once, with the seeds that it concerns."""
    kinds: dict[str, dict[int, str]] = defaultdict(dict)
    for run in runs:
        if run.failure:
            yield f"Seed {run.learner.seed} of {label} ended early. {run.failure}"
        for text in run.findings:
            kinds[re.sub(r"-?\d[\d.,e+-]*", "", text)].setdefault(run.learner.seed, text)
    for by_seed in kinds.values():
        (seed, text), *others = by_seed.items()
        if others:
            text += f" The same holds for {len(others)} more of its {len(runs)} seeds."
        yield f"Seed {seed} of {label}: {text}"
