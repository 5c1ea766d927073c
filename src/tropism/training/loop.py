"""The loop that `train` and `resume` share: rows of metrics, evaluations, checkpoints and stops."""

import contextlib
import dataclasses
import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tropism.agent.agent import Agent, core_of
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.saving import ResumeState
from tropism.drivers.base import driver_for
from tropism.envs import env_spec
from tropism.metrics.accumulator import (
    ROW_STEPS,
    EpisodeStats,
    EpisodeWindow,
    MetricsAccumulator,
    MetricsRow,
)
from tropism.metrics.progress import ProgressBar
from tropism.metrics.significance import lower_bound, mean, pooled, summarize
from tropism.training.config import Envs, RunConfig
from tropism.training.selector import PolicySelector
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.parsing import read_number
from tropism.utils.signals import deferred_signals

TARGET_EPISODES = 20
"""A target is reached by the mean of at least this many episodes of training."""
_TARGET_RISK = 1e-4
"""The chance that one row or evaluation passes a target by luck. A run has hundreds of them."""

_TICK = 0.2
"""Seconds between two readings of the step count for the progress bar."""


@dataclasses.dataclass
class LoopOptions:
    """The arguments that belong to one call, and not to the run."""

    callback: Callable[[MetricsRow], bool | None] | None
    progress: bool
    max_seconds: float | None

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise TropismError(f"callback must be one function, got {self.callback!r}.")
        seconds = read_number("max_seconds", self.max_seconds, 0)
        self.deadline = time.monotonic() + (math.inf if seconds is None else seconds)


def describe_task(config: RunConfig, description: Mapping[str, Any]) -> list[Any]:
    """Return what a run's scores depend on. Call it before any environment is stepped."""
    evaluated = None if config.eval_env is None else env_spec.describe(config.eval_env, None)
    return [description["env_digest"], description["env_kwargs"], evaluated]


class TrainLoop:
    """Begin with `start` or `restore`, then `run`."""

    def __init__(
        self,
        agent: Agent,
        envs: Envs,
        config: RunConfig,
        options: LoopOptions,
        stack: contextlib.ExitStack,
        *,
        task: list[Any] | None,
    ) -> None:
        """A run with a folder gives its `task`, from `describe_task`."""
        kept, self._task = task is not None, task
        self._agent, self._core, self._config = agent, core_of(agent), config
        self._learner, self._options = self._core.learner, options
        self._driver = driver_for(self._learner, envs, resumable=kept)
        self._recent = EpisodeWindow(TARGET_EPISODES)
        self._streak = EpisodeStats()
        """The latest episodes, as far back as their mean has stayed at the target."""
        self._selector = PolicySelector(self._core, envs, config, stack, kept=kept)
        self._checkpointer: Checkpointer | None = None
        self._signals: list[int] = []
        self._began = self._next_tick = time.monotonic()
        self._reached = self._stopped = False

    def start(self) -> None:
        self._driver.start()

    def restore(self, progress: ResumeState, checkpointer: Checkpointer) -> None:
        same_task = progress.get("task") == self._task
        self._selector.restore(progress, checkpointer, same_task=same_task)
        if "recent" not in progress and "filled" not in progress:  # No episode had begun.
            self._driver.start()
            return
        self._recent = EpisodeWindow(TARGET_EPISODES, progress.get("recent", ()))
        if same_task:
            self._streak = EpisodeStats(*progress.get("streak", ()))
        if reason := self._driver.restore(progress):
            warnings.warn(
                f"Some environments cannot be put back where they were, because {reason}. Their "
                "episodes end there as truncated. Training goes on, though not to the same weights "
                "as a run that was never stopped.",
                TropismWarning,
                stacklevel=4,
            )

    def _checkpoint(self) -> None:
        if self._checkpointer is not None:
            selection = self._selector.selection()
            progress = {
                **self._driver.progress(),
                **self._selector.progress(selection),
                "task": self._task,
                "recent": list(self._recent.stretches),
                "streak": self._streak,
                "reached_target": self._reached,
            }
            self._checkpointer.checkpoint(self._learner, progress)
            if self._learner.steps > self._first_step:
                self._selector.write_best(selection)

    def run(self, checkpointer: Checkpointer | None, first_step: int) -> None:
        """With a keeper, a checkpoint is taken however training ends."""
        self._checkpointer = self._selector.checkpointer = checkpointer
        self._first_step = first_step
        try:
            self._run()
        except BaseException as error:
            if self._learner.steps > first_step:
                self._hand_over(error)
            raise
        if self._options.progress and self._selector.had_rivals:
            print(self._agent.selection, file=sys.stderr)

    def _run(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._checkpointer is not None:
                self._signals = stack.enter_context(deferred_signals())
            total, taken = (x - self._first_step for x in (self._config.steps, self._learner.steps))
            self._bar = stack.enter_context(
                ProgressBar(total, taken, enabled=self._options.progress)
            )
            try:
                self._loop()
                if not (self._selector.finished or self._signals):
                    self._selector.finish(self._interrupted)
            except BaseException as error:
                self._keep_after(error)
                raise
            self._checkpoint()

    def _keep_after(self, error: BaseException) -> None:
        learner, checkpointer = self._learner, self._checkpointer
        try:
            self._checkpoint()
        except TropismError as failure:
            error.add_note(f"No checkpoint could be taken either. {failure}")
            return
        if checkpointer and isinstance(error, Exception) and learner.steps > self._first_step:
            done = learner.steps >= self._config.steps and not self._driver.row_in_progress
            then = "It is finished." if done else f"To go on: {checkpointer.run.resume_command}"
            error.add_note(f"The run is kept. {then}")

    def _hand_over(self, error: BaseException) -> None:
        """Attach the agent to the exception, since the caller gets no other result."""
        self._core.selection = self._selector.selection()
        taken = not isinstance(getattr(error, "agent", self._agent), Agent)
        name = "tropism_agent" if taken else "agent"
        vars(error)[name] = self._agent
        if self._checkpointer is None:
            error.add_note(
                f"The agent is kept, after {self._learner.steps:,} steps. Catch this exception as "
                f"error and take error.{name}, or at a prompt take sys.last_value.{name}."
            )

    def warn(self) -> None:
        """Say what went wrong in the run. Call it once the run is saved and closed."""
        self._learner.warn_of_outliers()
        for message in self._selector.findings:
            warnings.warn(message, TropismWarning, stacklevel=3)

    def _interrupted(self) -> bool:
        return bool(self._signals)

    def _must_stop(self) -> bool:
        return bool(self._signals) or time.monotonic() >= self._options.deadline

    def _should_pause(self) -> bool:
        if time.monotonic() >= self._next_tick:
            self._bar.show(self._learner.steps - self._first_step)
            self._next_tick = time.monotonic() + _TICK
        return self._must_stop() or (self._checkpointer is not None and self._checkpointer.due)

    def _loop(self) -> None:
        learner, driver, config = self._learner, self._driver, self._config
        rollout = math.prod(learner.rollout_shape)
        watched = self._options.callback is not None or config.target_return is not None
        while (left := config.steps - learner.steps) > 0 or driver.row_in_progress:
            per_row = math.ceil(min(left, ROW_STEPS) / rollout)
            # A driver may run ahead of the rows, but not past one that needs its own agent.
            rows = 1 if watched else math.inf
            if per_row > 0:
                to_go = self._selector.next_step - learner.steps
                rows = min(rows, max(math.ceil(to_go / (per_row * rollout)), 1))
            most = min(math.ceil(left / rollout), rows * max(per_row, 1))
            self._report(driver.run(per_row, int(most), self._should_pause))
            if self._stopped or self._reached:
                return
            if self._must_stop():
                if (
                    self._checkpointer is None
                ):  # Otherwise the unfinished rollout waits for `resume`.
                    self._report(driver.finish())
                return
            if self._checkpointer is not None and self._checkpointer.due:
                self._checkpoint()

    def _report(self, accumulators: Iterable[MetricsAccumulator]) -> None:
        learner, finished = self._learner, list[MetricsAccumulator]()
        try:
            finished.extend(accumulators)
        finally:  # Rows that came before an error are reported too.
            later = Counter[str]()
            for accumulator in finished:
                later.update(steps=accumulator.steps, updates=accumulator.updates)
            for accumulator in finished:
                later.subtract({"steps": accumulator.steps, "updates": accumulator.updates})
                counts = {name: getattr(learner, name) - later[name] for name in later}
                self._report_row(accumulator, counts)

    def _report_row(self, accumulator: MetricsAccumulator, counts: dict[str, int]) -> None:
        learner, checkpointer, config = self._learner, self._checkpointer, self._config
        self._recent.add(accumulator)
        self._selector.add(accumulator)
        self._bar.add(accumulator)
        row: MetricsRow = {
            **counts,
            "seconds": checkpointer.elapsed if checkpointer else time.monotonic() - self._began,
            "steps_per_second": accumulator.steps / max(accumulator.seconds, 1e-9),
            **accumulator.row(),
        }
        evaluation = EpisodeStats()
        try:
            if counts["steps"] == learner.steps:
                self._bar.show(learner.steps - self._first_step)
                evaluation = summarize(self._selector.end_row(self._recent, self._interrupted))
                if evaluation.episodes:
                    row["evaluation"] = mean(evaluation)
        finally:
            self._core.metrics = row
            if checkpointer is not None:
                checkpointer.log(row)
        if config.target_return is not None:
            self._reached = self._meets(config.target_return, accumulator, evaluation)
        if self._options.callback is not None:
            answer: object = self._options.callback(dict(row))
            # Not merely truthy: a callback may end in `file.write`, which returns a count.
            self._stopped = answer is True or answer is np.True_

    def _meets(
        self, target: float, accumulator: MetricsAccumulator, evaluation: EpisodeStats
    ) -> bool:
        """Return whether the return is at the target beyond the noise.

        A streak gathers episodes, so a return just above the target gets there in the end.
        """
        self._streak = self._streak.merged(accumulator.ended)
        if not mean(self._streak) >= target:
            self._streak = EpisodeStats()
        training = [self._streak, pooled(self._recent.stretches)]
        samples = [evaluation, *(x for x in training if x.episodes >= TARGET_EPISODES)]
        return any(mean(x) >= target and lower_bound(x, _TARGET_RISK) >= target for x in samples)
