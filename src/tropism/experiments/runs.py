"""The state of one run of `train_many`, and the loop that trains many as a vectorised program."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, core_of
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.core import AgentCore
from tropism.agent.learner import Learner
from tropism.drivers.vectorized import VectorizedDriver
from tropism.envs.factory import CompiledEnvs
from tropism.envs.host import HostEnvs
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
from tropism.training.loop import TARGET_EPISODES, describe_task, metrics_row
from tropism.training.selector import PolicySelector
from tropism.utils.errors import Diverged, TropismError
from tropism.utils.signals import deferred_signals, uninterrupted

_ROWS_WITHOUT_FOLDER = 20
"""The most rows per run if none are saved or merged. With thousands of runs, more cost seconds."""
_MAX_CANDIDATES = 20
"""The most times that a vectorised program pauses to keep each run's policy as a candidate."""
_SAVE_SECONDS, _SAVE_COST = 60.0, 0.01


@dataclasses.dataclass
class RunState:
    agent: Agent
    folder: RunFolder | None
    failure: str | None = None
    evaluated: scoring.Score | None = None
    findings: list[str] = dataclasses.field(default_factory=list)
    """The warnings that its training produced."""
    label: str = ""
    """What distinguishes its settings from those of the other runs."""
    listeners: list[Callable[[MetricsRow], None]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.recent = EpisodeWindow(TARGET_EPISODES)
        self._unsaved: list[MetricsRow] = []

    @property
    def core(self) -> AgentCore:
        return core_of(self.agent)

    @property
    def learner(self) -> Learner:
        return self.core.learner

    @property
    def score(self) -> scoring.Score:
        """The selected policy's evaluation, or without one its mean return in training."""
        if self.evaluated is not None:
            return self.evaluated
        if (selection := self.agent.selection) and selection.earlier:
            return scoring.Score(significance.mean(selection.training[0]))
        return scoring.Score(self.recent.mean_return if self.recent.episodes else math.nan)

    def evaluate(self, envs: HostEnvs | CompiledEnvs, episodes: int) -> None:
        """Score the selected policy. Only the last policy's whole episodes enter the metrics."""
        try:
            self.evaluated = scoring.score(self.agent, envs, episodes)
        except Diverged:
            return
        if self.core.selected is self.learner and self.evaluated.horizon is None:
            self.core.metrics["evaluation"] = self.evaluated.mean

    def add_row(self, accumulator: MetricsAccumulator, seconds: float) -> None:
        row = metrics_row(accumulator, self.learner.steps, self.learner.updates, seconds)
        self.core.metrics = row
        self.recent.add(accumulator)
        if self.folder is not None:
            self._unsaved.append(row)
        self.report(row)

    def report(self, row: MetricsRow) -> None:
        for listener in self.listeners:
            listener(row)

    def create_folder(self, description: dict[str, Any], parent: Path) -> None:
        """Create the run folder in `parent`, so that the run can be resumed before it starts."""
        if self.folder is not None:
            learner = self.learner
            learner.state = learner.initial_state()
            with Checkpointer(RunFolder(parent / self.folder.folder.name), None) as checkpointer:
                checkpointer.create(learner, {**description, "envs": learner.problem.envs})

    def finish(self, selector: PolicySelector, envs: CompiledEnvs, episodes: int) -> None:
        """Select the policy of a vectorised run as `train` would, and score it."""
        if self.failure is None:
            if returns := selector.finish(lambda: False):
                self.core.metrics["evaluation"] = statistics.fmean(returns)
            self.findings = selector.findings
        if episodes:
            self.evaluate(envs, episodes)

    def save(self, selector: PolicySelector, progress: saving.ResumeState, seconds: float) -> None:
        """Write a checkpoint and close the folder, since runs may outnumber the open-file limit."""
        if self.folder is not None:
            selection = selector.selection()
            progress = {**progress, **selector.resume_state(selection), "streak": EpisodeStats()}
            with Checkpointer(self.folder, None) as selector.checkpointer:
                selector.checkpointer.reopen(self.learner, {"seconds": seconds})
                while self._unsaved:
                    selector.checkpointer.log(self._unsaved.pop(0))
                progress["recent"] = list(self.recent.intervals)
                selector.checkpointer.checkpoint(self.learner, progress)
                if self.learner.steps:
                    selector.write_best(selection)


class VectorizedTrainLoop:
    """Trains runs as one vectorised program. Their settings may differ only in float values."""

    def __init__(
        self,
        runs: Sequence[RunState],
        envs: CompiledEnvs,
        config: RunConfig,
        device: str | None,
        cores: int,
    ) -> None:
        self._runs, self._envs, self._config = runs, envs, config
        self._has_folders = runs[0].folder is not None
        self._task = describe_task(config, config.to_json()) if self._has_folders else None
        self._driver = VectorizedDriver([x.learner for x in runs], envs.env, device, cores)
        self._driver.sync_weights()
        unused = contextlib.ExitStack()  # A compiled environment needs no second copy to be opened.
        self._selectors = [
            PolicySelector(x.core, envs, config, unused, has_folder=False) for x in runs
        ]
        self._start_time = time.monotonic()

    def run(self, bar: ProgressBar) -> None:
        """Train all the runs. Their agents and folders are updated even after a fault or Ctrl-C."""
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(deferred_signals()) if self._has_folders else []
            try:
                self._loop(bar, signals)
            except (KeyboardInterrupt, SystemExit, TropismError):
                self._save()
                raise
            self._save(final=not signals)
        self._runs[0].learner.warn_of_outliers()

    def _loop(self, bar: ProgressBar, signals: list[int]) -> None:
        driver, steps = self._driver, self._config.steps
        rollout = math.prod(self._runs[0].learner.rollout_shape)
        total = math.ceil(steps / rollout)
        # Merged updates end with a row, so they need the rows of a single run.
        all_rows = self._has_folders or self._runs[0].learner.mergeable_rollouts > 1
        row_steps = ROW_STEPS if all_rows else max(ROW_STEPS, steps / _ROWS_WITHOUT_FOLDER)
        per_row = math.ceil(row_steps / rollout)
        interval = per_row * math.ceil(total / per_row / _MAX_CANDIDATES)
        due = time.monotonic() + _SAVE_SECONDS if self._has_folders else math.inf
        while driver.rollouts < total and not signals and len(driver.failures) < len(self._runs):
            max_rollouts = min(total - driver.rollouts, interval - driver.rollouts % interval)
            with uninterrupted():
                taken = 0
                for index, accumulator in driver.run(per_row, max_rollouts):
                    self._runs[index].add_row(accumulator, time.monotonic() - self._start_time)
                    self._selectors[index].add(accumulator)
                    bar.add(accumulator)
                    taken += accumulator.steps
            bar.advance(taken)
            if driver.fault is not None:
                raise driver.fault
            if driver.rollouts % interval == 0:
                driver.sync_weights()
                for run, selector in zip(self._runs, self._selectors, strict=True):
                    selector.candidates.end_interval_if_due(run.learner)
            if (now := time.monotonic()) >= due:
                self._save()
                due = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - now) / _SAVE_COST)

    def _save(self, *, final: bool = False) -> None:
        driver, seconds = self._driver, time.monotonic() - self._start_time
        with uninterrupted():
            entries = list(zip(self._runs, self._selectors, driver.sync_learners(), strict=True))
            for run, selector, _ in entries:
                run.core.selection = selector.selection()
        for index, error in driver.failures.items():
            self._runs[index].failure = str(error)
        for run, selector, env_state in entries:
            if final:
                run.finish(selector, self._envs, self._config.eval_episodes)
            valid_state = env_state if driver.fault is None else {}
            run.save(selector, {**valid_state, "task": self._task}, seconds)
