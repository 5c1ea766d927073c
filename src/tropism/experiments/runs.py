"""One of many runs, and how it is trained: in a fleet, or in a process of its own."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, agent_from, core_of
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.learner import Learner
from tropism.cluster.pool import Pool
from tropism.cluster.remote import WorkerContext, sendable
from tropism.drivers.vectorized import VectorizedDriver
from tropism.envs import watchdog
from tropism.envs.factory import CompiledEnvs, open_envs
from tropism.envs.host import HostEnvs
from tropism.envs.source import EnvSource
from tropism.experiments import scoring
from tropism.metrics import significance
from tropism.metrics.accumulator import (
    ROW_STEPS,
    EpisodeStats,
    EpisodeWindow,
    MetricsAccumulator,
    MetricsRow,
)
from tropism.metrics.progress import ProgressBar
from tropism.storage.runs import RunFolder
from tropism.training.config import RunConfig
from tropism.training.loop import TARGET_EPISODES, describe_task
from tropism.training.resume import resume
from tropism.training.selector import PolicySelector
from tropism.training.train import train
from tropism.utils.errors import Diverged, TropismError
from tropism.utils.signals import deferred_signals, uninterrupted

_UNKEPT_ROWS = 20
"""Without a folder nobody reads the rows, and with thousands of runs they would cost seconds."""
_CANDIDATES = 20
"""A fleet stops at most this often for its members to keep their policies as candidates."""
_SAVE_SECONDS, _SAVE_COST = 60.0, 0.01


@dataclasses.dataclass
class RunState:
    agent: Agent
    run: RunFolder | None
    failure: str | None = None
    evaluated: scoring.Score | None = None
    findings: list[str] = dataclasses.field(default_factory=list)
    """The warnings of its training."""

    def __post_init__(self) -> None:
        self.recent = EpisodeWindow(TARGET_EPISODES)
        self._unsaved: list[MetricsRow] = []

    @property
    def learner(self) -> Learner:
        return core_of(self.agent).learner

    @property
    def score(self) -> scoring.Score:
        """The selected policy's evaluation, or without one its mean return in training."""
        if self.evaluated is not None:
            return self.evaluated
        if (selection := self.agent.selection) and selection.earlier:
            return scoring.Score(significance.mean(selection.training[0]))
        return scoring.Score(self.recent.mean_return if self.recent.episodes else math.nan)

    def evaluate(self, envs: HostEnvs | CompiledEnvs, episodes: int) -> None:
        """A row's `evaluation` is always that of the last policy, on whole episodes."""
        try:
            self.evaluated = scoring.score(self.agent, envs, episodes)
        except Diverged:
            return
        if core_of(self.agent).selected is self.learner and self.evaluated.horizon is None:
            core_of(self.agent).metrics["evaluation"] = self.evaluated.mean

    def report(self, accumulator: MetricsAccumulator, seconds: float) -> None:
        counts = {"steps": self.learner.steps, "updates": self.learner.updates, "seconds": seconds}
        row: MetricsRow = {
            **counts,
            "steps_per_second": accumulator.steps / accumulator.seconds,
            **accumulator.row(),
        }
        core_of(self.agent).metrics = row
        self.recent.add(accumulator)
        if self.run is not None:
            self._unsaved.append(row)

    def create(self, description: dict[str, Any], folder: Path) -> None:
        """Make its run folder within `folder`, so that it can be resumed before its turn."""
        if self.run is not None:
            self.learner.state = self.learner.initial_state()
            with Checkpointer(RunFolder(folder / self.run.folder.name), None) as checkpointer:
                checkpointer.create(
                    self.learner, {**description, "envs": self.learner.problem.envs}
                )

    def select(self, selector: PolicySelector, envs: CompiledEnvs, episodes: int) -> None:
        """End its training in a fleet as `train` would, and score the selected policy."""
        if self.failure is None:
            if returns := selector.finish(lambda: False):
                core_of(self.agent).metrics["evaluation"] = statistics.fmean(returns)
            self.findings = selector.findings
        if episodes:
            self.evaluate(envs, episodes)

    def save(self, selector: PolicySelector, progress: saving.ResumeState, seconds: float) -> None:
        """The folder is opened only for this, since there may be more runs than open files."""
        if self.run is not None:
            selection = selector.selection()
            progress = {**progress, **selector.progress(selection), "streak": EpisodeStats()}
            with Checkpointer(self.run, None) as selector.checkpointer:
                selector.checkpointer.reopen(self.learner, {"seconds": seconds})
                while self._unsaved:
                    selector.checkpointer.log(self._unsaved.pop(0))
                progress["recent"] = list(self.recent.stretches)
                selector.checkpointer.checkpoint(self.learner, progress)
                if self.learner.steps:
                    selector.write_best(selection)


class VectorizedTrainLoop:
    """Trains members as one vectorised program. Their settings may differ in their floats alone."""

    def __init__(
        self, members: Sequence[RunState], envs: CompiledEnvs, config: RunConfig, device: str | None
    ) -> None:
        self._members, self._envs, self._config = members, envs, config
        self._kept = members[0].run is not None
        self._task = describe_task(config, config.to_json()) if self._kept else None
        self._fleet = VectorizedDriver([x.learner for x in members], envs.env, device)
        self._fleet.sync_weights()
        unused = contextlib.ExitStack()  # A compiled environment needs no second copy to be opened.
        self._selectors = [
            PolicySelector(core_of(x.agent), envs, config, unused, kept=False) for x in members
        ]
        self._began = time.monotonic()

    def run(self, bar: ProgressBar) -> None:
        """After a fault or Ctrl-C too, each member's agent and folder hold what it has learned."""
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(deferred_signals()) if self._kept else []
            try:
                self._loop(bar, signals)
            except (KeyboardInterrupt, SystemExit, TropismError):
                self._save()
                raise
            self._save(final=not signals)
        self._members[0].learner.warn_of_outliers()

    def _loop(self, bar: ProgressBar, signals: list[int]) -> None:
        fleet, steps = self._fleet, self._config.steps
        rollout = math.prod(self._members[0].learner.rollout_shape)
        total = math.ceil(steps / rollout)
        per_row = math.ceil(max(ROW_STEPS, 0 if self._kept else steps / _UNKEPT_ROWS) / rollout)
        stretch = per_row * math.ceil(total / per_row / _CANDIDATES)
        due = time.monotonic() + _SAVE_SECONDS if self._kept else math.inf
        while fleet.rollouts < total and not signals and len(fleet.failures) < len(self._members):
            most = min(total - fleet.rollouts, stretch - fleet.rollouts % stretch)
            with uninterrupted():
                taken = 0
                for number, accumulator in fleet.run(per_row, most):
                    self._members[number].report(accumulator, time.monotonic() - self._began)
                    self._selectors[number].add(accumulator)
                    bar.add(accumulator)
                    taken += accumulator.steps
            bar.advance(taken)
            if fleet.fault is not None:
                raise fleet.fault
            if fleet.rollouts % stretch == 0:
                fleet.sync_weights()
                for member, selector in zip(self._members, self._selectors, strict=True):
                    selector.candidates.offer(member.learner)
            if (now := time.monotonic()) >= due:
                self._save()
                due = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - now) / _SAVE_COST)

    def _save(self, *, final: bool = False) -> None:
        fleet, seconds = self._fleet, time.monotonic() - self._began
        with uninterrupted():
            every = list(zip(self._members, self._selectors, fleet.sync_learners(), strict=True))
            for member, selector, _ in every:
                core_of(member.agent).selection = selector.selection()
        for number, error in fleet.failures.items():
            self._members[number].failure = str(error)
        for member, selector, lanes in every:
            if final:
                member.select(selector, self._envs, self._config.eval_episodes)
            sound = lanes if fleet.fault is None else {}
            member.save(selector, {**sound, "task": self._task}, seconds)


def take_agent(error: BaseException) -> Agent | None:
    """Remove the agent that `train` attached to the error, and the note that tells of it."""
    notes = [x for x in getattr(error, "__notes__", ()) if not x.startswith("The agent is kept")]
    error.__notes__ = notes
    names = [x for x in ("agent", "tropism_agent") if isinstance(vars(error).get(x), Agent)]
    return vars(error).pop(names[0]) if names else None


@dataclasses.dataclass
class _Result:
    """What comes back of a member. After an error, it has what was learned until then."""

    contents: Any = None
    metrics: MetricsRow = dataclasses.field(default_factory=dict)
    score: scoring.Score | None = None
    failure: str | None = None
    error: Exception | None = None
    files: dict[str, bytes] | None = None


@dataclasses.dataclass
class _Job:
    """What a process needs to train one member."""

    member: dict[str, Any]
    source: EnvSource
    config: RunConfig
    device: str | None
    step_seconds: float
    folder: Path | dict[str, bytes] | None
    """Its run folder, or where there may be no shared file system, what that holds."""

    def __call__(self, home: WorkerContext) -> _Result:
        with watchdog.limit(self.step_seconds):
            if not isinstance(self.folder, dict):
                return self._run(self.folder)
            with tempfile.TemporaryDirectory() as folder:
                RunFolder(Path(folder)).put_files(self.folder)
                result = self._run(Path(folder))
                result.files = RunFolder(Path(folder)).files()
                return result

    def _run(self, out: Path | None) -> _Result:
        member, result = RunState(agent_from(Learner(**self.member)), None), _Result()
        env, kwargs = self.source.unpacked()
        try:
            try:
                self._train(member, env, kwargs, out)
            except Diverged as error:
                member.agent, result.failure = take_agent(error) or member.agent, str(error)
            if self.config.eval_episodes:
                with open_envs(env, None, 1, kwargs) as envs:
                    member.evaluate(envs, self.config.eval_episodes)
        except Exception as error:
            member.agent = take_agent(error) or member.agent
            if out is not None:
                error.__notes__ = []  # They name this run's folder, which may be a temporary one.
            result.error = sendable(error)
        if result.error is None or member.learner.steps:
            progress = core_of(member.agent).resume_state()
            result.contents = saving.contents(member.learner, replay=True, progress=progress)
            result.metrics, result.score = core_of(member.agent).metrics, member.score
        return result

    def _train(self, member: RunState, env: Any, kwargs: dict[str, Any], out: Path | None) -> None:
        def note(row: Any) -> None:
            count = row["episodes"]
            member.recent.add(
                MetricsAccumulator(episodes=count, returns=count * (row["return"] or 0))
            )

        learner, config = member.learner, self.config
        given: dict[str, Any] = {"callback": note, "progress": False, "device": self.device}
        given |= {"env": env, "env_kwargs": kwargs}
        learner.state = learner.initial_state()
        if out is None:
            given |= {"envs": learner.problem.envs, "eval_episodes": config.eval_episodes}
            train(algorithm=member.agent, steps=config.steps, **given)
        else:
            member.agent = resume(out, algorithm=learner.requested, **given)


def train_in_pool(
    members: Sequence[RunState],
    config: RunConfig,
    pool: Pool,
    places: Sequence[str | None],
    step_seconds: float,
    bar: ProgressBar,
) -> None:
    """They take the devices of `places` in turn. An error in one stops the others."""
    source = EnvSource.of(config.env, config.env_kwargs)
    config = dataclasses.replace(config, env=None, env_kwargs=None)
    waiting = list(zip(members, itertools.cycle(places)))
    while waiting or pool.running:
        while waiting and pool.running < pool.size:
            member, place = waiting.pop(0)
            facts = {x: getattr(member.learner, x) for x in ("requested", "problem", "seed")}
            run = member.run
            folder = None if run is None else run.folder if pool.shares_files else run.files()
            pool.submit(member, _Job(facts, source, config, place, step_seconds, folder))
        member, reply = pool.next()
        result = reply._replace(warned=[]).result()
        if result.files is not None:
            with member.run.locked():
                member.run.put_files(result.files)
        if result.contents is not None:
            arrays, header = result.contents
            member.agent = agent_from(
                *saving.restore(Path(), arrays, header, member.learner.requested)
            )
            core_of(member.agent).metrics, member.evaluated = result.metrics, result.score
        if result.error is not None:
            raise result.error
        member.failure, member.findings = result.failure, [text for text, _ in reply.warned]
        bar.advance(config.steps)
