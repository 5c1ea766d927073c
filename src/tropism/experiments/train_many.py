"""`train_many`: several seeds and settings at once."""

import contextlib
import os
import re
import warnings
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
from tropism.core.settings import flattened
from tropism.envs import watchdog
from tropism.envs.factory import CompiledEnvs, open_envs
from tropism.experiments import scoring
from tropism.experiments.runs import RunState, VectorizedTrainLoop, train_in_pool
from tropism.metrics.progress import ProgressBar
from tropism.metrics.statistics import Summary
from tropism.spaces.space import ActionSpace, Problem, Space
from tropism.storage.run_group import RunGroup
from tropism.storage.runs import RunFolder
from tropism.training.config import RunConfig
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_count


class Agents(list[Agent]):
    """The first setting's agents in the order of their seeds, and then the next one's."""

    summaries: list[Summary]
    """One for each setting: its `scores`, their `interquartile_mean`, and its `interval`."""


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
    eval_episodes: int = 10,
    cluster: str | None = None,
    processes: int | None = None,
    device: str | None = None,
    step_seconds: float | None = None,
) -> Agents:
    """Train an agent for each seed and each setting, and return them as a list.

    With a compiled environment, runs whose settings differ only in floats are one vectorised
    program. On the host, each is a process. A run that diverges ends early, with a warning.
    Each agent uses the policy that its run selected, as after `train`.

    Args:
        env: As for `train`.
        algorithm: Settings, or a list of them.
        steps: For each run.
        seeds: The seeds, or how many, counting from 0.
        envs: For each run, as for `train`.
        out: A folder to hold a run folder for each agent.
        progress: Whether to show progress on standard error.
        env_kwargs: As for `train`.
        eval_episodes: The episodes that score each selected policy. With 0, the returns of training
            select and score it.
        cluster: Run each by itself on `"ray"`, a Ray address, `"spark"` or a Spark master.
        processes: On the host or a cluster, the most at a time. By default, one for each core.
        device: As for `train`. Several devices share the runs out.
        step_seconds: On the host or a cluster, a run whose simulator takes longer for one step or
            reset counts as hung, and starts again. By default 600.
    """
    several = isinstance(algorithm, list | tuple)
    settings = [require_settings(x) for x in (algorithm if several else [algorithm])]  # type: ignore[union-attr]
    counted = isinstance(seeds, str) or not np.iterable(seeds)
    given: Any = range(read_count("seeds", seeds)) if counted else seeds
    numbers = [read_count("seed", seed, minimum=0) for seed in given]
    if not (settings and numbers) or len(set(numbers)) < len(numbers):
        raise TropismError("train_many needs at least one setting and one seed, and no seed twice.")
    config = RunConfig(env, env_kwargs, steps, eval_episodes=eval_episodes)
    envs = None if envs is None else read_count("envs", envs)
    most = None if processes is None else read_count("processes", processes)
    cluster, limit = read_cluster(cluster), watchdog.read_seconds(step_seconds)
    folder = None if out is None else Path(out).expanduser()
    description = {} if folder is None else config.to_json()
    here = None if cluster else device
    with devices.as_default(here), open_envs(env, envs, 1, env_kwargs) as opened:
        spaces = Space(opened.observation_space), ActionSpace(opened.action_space)
    envs = envs if isinstance(opened, CompiledEnvs) or opened.repeatable else opened.size

    members = []
    for place, chosen in enumerate(settings):
        for seed in numbers:
            name = f"settings-{place}-" * several + f"seed-{seed}"
            run = None if folder is None else RunFolder(folder / name)
            learner = Learner(chosen, Problem(*spaces, envs or chosen.default_envs), seed)
            learner.prefer(here)
            learner.bind(config.steps)
            members.append(RunState(agent_from(learner), run))

    bar = ProgressBar(config.steps * len(members), 0, enabled=progress)
    with devices.as_default(here), bar, _handing_over(members), _kept(members, folder, description):
        if isinstance(opened, CompiledEnvs) and not cluster:
            _vectorised(members, opened, config, device, bar)
        else:
            with open_pool(cluster, most, device) as pool:
                places = [device] if cluster else devices.singly(device)
                train_in_pool(members, config, pool, places, limit, bar)
    return _gathered(members, _labels(settings))


@contextlib.contextmanager
def _handing_over(members: list[RunState]) -> Iterator[None]:
    """Attach the agents to an exception, since the caller gets no other result."""
    try:
        yield
    except BaseException as error:
        if trained := [x.agent for x in members if x.agent.steps]:
            vars(error)["agents"] = trained
            if members[0].run is None:
                error.add_note(
                    f"{len(trained)} of the {len(members)} agents are kept. Catch this exception "
                    "as error and take error.agents, or at a prompt take sys.last_value.agents."
                )
        raise


@contextlib.contextmanager
def _kept(
    members: list[RunState], folder: Path | None, description: dict[str, Any]
) -> Iterator[None]:
    """Create the members' run folders, and be the one writer of the folder that holds them."""
    if folder is None:
        yield
        return
    runs, group = [x.run for x in members if x.run is not None], RunGroup(folder)
    RunFolder(folder).require_unused()
    with group.locked():
        for run in runs:
            run.require_unused()
        with group.creating() as staging:
            for member in members:
                member.create(description, staging)
        try:
            yield
        except Exception as error:
            if any(run.trained for run in runs):
                error.add_note(f"To finish all the runs: {RunFolder(folder).resume_command}")
            else:  # So that the corrected call can have the folder.
                for run in runs:
                    Checkpointer(run, None).discard()
            raise


def _vectorised(
    members: list[RunState],
    opened: CompiledEnvs,
    config: RunConfig,
    device: str | None,
    bar: ProgressBar,
) -> None:
    fleets: dict[Any, list[RunState]] = defaultdict(list)
    for member in members:
        fleets[member.learner.schedule_table.form, member.learner.problem].append(member)
    for (_, problem), fleet in fleets.items():
        VectorizedTrainLoop(fleet, CompiledEnvs(opened.env, problem.envs), config, device).run(bar)


def _labels(settings: list[Algorithm]) -> list[str]:
    facts = [dict(flattened(x.to_json())) for x in settings]
    labels = []
    for chosen, own in zip(settings, facts, strict=True):
        peers = [other for x, other in zip(settings, facts, strict=True) if type(x) is type(chosen)]
        differing = [f"{k}={x}" for k, x in own.items() if any(p.get(k) != x for p in peers)]
        labels.append(", ".join([type(chosen).__name__, *differing]))
    return labels


def _gathered(members: list[RunState], labels: list[str]) -> Agents:
    agents, each = Agents(x.agent for x in members), len(members) // len(labels)
    agents.summaries, messages = [], list[str]()
    for place, label in enumerate(labels):
        own = members[place * each :][:each]
        scores = [x.score for x in own]
        horizon = max((x.horizon for x in scores if x.horizon), default=None)
        agents.summaries.append(Summary(label, [x.mean for x in scores], horizon))
        messages += _warnings(own, label)
    if horizons := [x.horizon for x in agents.summaries if x.horizon]:
        messages.append(scoring.cut_message(max(horizons)))
    for message in messages:
        warnings.warn(message, TropismWarning, stacklevel=3)
    if not any(x.findings for x in members):  # Or else its own process has said so.
        core_of(agents[0]).warn_if_untrained()
    return agents


def _warnings(members: list[RunState], label: str) -> Iterator[str]:
    """Yield each failure, and each kind of finding once, with the seeds that it concerns."""
    kinds: dict[str, dict[int, str]] = defaultdict(dict)
    for member in members:
        if member.failure:
            yield f"Seed {member.learner.seed} of {label} ended early. {member.failure}"
        for text in member.findings:
            kinds[re.sub(r"-?\d[\d.,e+-]*", "", text)].setdefault(member.learner.seed, text)
    for found in kinds.values():
        (seed, text), *others = found.items()
        if others:
            text += f" The same holds for {len(others)} more of its {len(members)} seeds."
        yield f"Seed {seed} of {label}: {text}"
