"""The training loop of `train` and `resume`, with its metrics, checkpoints and stopping rules."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tropism.agent.agent import Agent
from tropism.agent.checkpointer import Checkpointer
from tropism.agent.saving import ResumeState
from tropism.agent.team import Team, any_core
from tropism.agent.team_learner import TeamLearner
from tropism.drivers.base import driver_for
from tropism.envs import env_spec
from tropism.envs.host import EnvList
from tropism.envs.metadata import SOLVER_FAILED
from tropism.metrics.accumulator import (
    ROW_STEPS,
    EpisodeStats,
    EpisodeWindow,
    MetricsAccumulator,
    MetricsRow,
)
from tropism.metrics.progress import ProgressBar
from tropism.metrics.significance import lower_bound, mean, pool_stats, summarize
from tropism.training.config import Envs, RunConfig
from tropism.training.limited import LimitedSelector
from tropism.training.selector import PolicySelector
from tropism.training.self_play import RatingSelector
from tropism.training.tracking.agents import Tracking
from tropism.training.worker_advice import WorkerAdvisor
from tropism.utils.errors import TropismError, warn
from tropism.utils.notebook import kernel_shell
from tropism.utils.parsing import read_number
from tropism.utils.signals import deferred_signals

TARGET_EPISODES = 20
"""The fewest training episodes whose mean return can reach a target."""
_TARGET_RISK = 1e-4
"""The chance that one row or evaluation passes a target by luck. A run has hundreds of them."""

_FAILED_SHARE = 0.1
_BAR_SECONDS = 0.2
"""Seconds between updates of the progress bar."""
_KEPT = "The agent is kept"


@dataclasses.dataclass
class LoopOptions:
    """The arguments that apply to one call of `train` or `resume`, and are not saved."""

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
    task = [description["env_digest"], description["env_kwargs"], evaluated]
    return [*task, description["randomize"]] if config.randomize else task


def explain_interrupt(error: KeyboardInterrupt) -> str | None:
    """Return what a notebook's user is told about the interrupted run, if it left an agent."""
    if not isinstance(agent := getattr(error, "agent", None), Agent | Team):
        return None
    run = any_core(agent).run_folder
    advice = (
        f"tropism.resume({str(run.folder)!r}) finishes the run" if run else "train continues it"
    )
    notes = [x for x in getattr(error, "__notes__", ()) if not x.startswith(_KEPT)]
    text = f"Training was interrupted after {agent.steps:,} steps, and returned the agent so far."
    return " ".join([text, f"It is ready to use, and {advice}.", *notes])


def metrics_row(stats: MetricsAccumulator, steps: int, updates: int, seconds: float) -> MetricsRow:
    """Return a row of metrics, given the run's totals at the end of the row."""
    speed = stats.steps / max(stats.seconds, 1e-9)
    totals = {"steps": steps, "updates": updates, "seconds": seconds, "steps_per_second": speed}
    return {**totals, **stats.row()}


class TrainLoop:
    """The loop of one run. Call `start` or `restore`, and then `run`."""

    def __init__(
        self,
        agent: Agent | Team,
        envs: Envs,
        config: RunConfig,
        options: LoopOptions,
        stack: contextlib.ExitStack,
        *,
        task: list[Any] | None,
    ) -> None:
        """Pass the `task` from `describe_task` if the run has a folder, and otherwise None."""
        has_folder, self._task = task is not None, task
        self._agent, self._core, self._config = agent, any_core(agent), config
        self._learner, self._options = self._core.learner, options
        self._driver = driver_for(self._learner, envs, resumable=has_folder)
        self._recent = EpisodeWindow(TARGET_EPISODES)
        self._streak = EpisodeStats()
        """The latest episodes, as far back as their mean has stayed at the target."""
        kind: Any = LimitedSelector if self._learner.algorithm.limits else PolicySelector
        if isinstance(self._learner, TeamLearner) and self._learner.layout.self_play:
            kind = RatingSelector
        self._selector: PolicySelector | LimitedSelector | RatingSelector = kind(
            self._core, envs, config, stack, has_folder=has_folder
        )
        advises = options.progress and isinstance(envs, EnvList) and envs.repeatable
        self._advisor = WorkerAdvisor(self._learner.rollout_shape) if advises else None
        self._checkpointer: Checkpointer | None = None
        self._signals: list[int] = []
        self._track: Callable[[MetricsRow], None] | None = None
        self._start_time = self._next_tick = time.monotonic()
        self._reached_target = self._stopped = False

    def start(self) -> None:
        self._driver.start()

    def restore(self, state: ResumeState, checkpointer: Checkpointer) -> None:
        same_task = state.get("task") == self._task
        self._selector.restore(state, checkpointer, same_task=same_task)
        if "recent" not in state and "filled" not in state:  # No episode had begun.
            self._driver.start()
            return
        self._recent = EpisodeWindow(TARGET_EPISODES, state.get("recent", ()))
        if same_task:
            self._streak = EpisodeStats(*state.get("streak", ()))
        if reason := self._driver.restore(state):
            warn(
                f"Some environments cannot be put back where they were, because {reason}. Their "
                "episodes end there as truncated. Training continues, though not to the same "
                "weights as a run that was never stopped.",
                stacklevel=4,
            )

    def _checkpoint(self) -> None:
        if self._checkpointer is not None:
            selection = self._selector.selection()
            state = {
                **self._driver.resume_state(),
                **self._selector.resume_state(selection),
                "task": self._task,
                "data": self._core.data,
                "recent": list(self._recent.intervals),
                "streak": self._streak,
                "reached_target": self._reached_target,
            }
            self._checkpointer.checkpoint(self._learner, state)
            if self._learner.steps > self._first_step:
                self._selector.write_best(selection)

    def run(
        self, checkpointer: Checkpointer | None, first_step: int, tracking: Tracking | None
    ) -> None:
        """Train until the run ends. With a checkpointer, save a checkpoint however it ends."""
        self._checkpointer = self._selector.checkpointer = checkpointer
        self._first_step = first_step
        with self._attaching_agent(), contextlib.ExitStack() as stack:
            if tracking is not None:
                self._track = stack.enter_context(tracking.running(self._core, first_step))
            try:
                self._run()
            except BaseException:
                if self._learner.steps > first_step:
                    self._core.selection = self._selector.selection()
                raise
            finally:
                if self._learner.steps > first_step:
                    self._core.remember_run(checkpointer.run if checkpointer else None)
            if self._options.progress and self._selector.had_rivals:
                print(self._agent.selection, file=sys.stderr)

    def _run(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._checkpointer is not None:
                self._signals = stack.enter_context(deferred_signals())
            total, taken = (x - self._first_step for x in (self._config.steps, self._learner.steps))
            bar = ProgressBar(total, taken, enabled=self._options.progress)
            self._bar = stack.enter_context(bar)
            if self._checkpointer is not None and self._options.progress and kernel_shell():
                for row in self._checkpointer.run.rows():
                    bar.plot(row)
            try:
                self._loop()
                if not (self._selector.finished or self._signals):
                    self._selector.finish(self._interrupted)
            except BaseException as error:
                self._checkpoint_after(error)
                raise
            self._checkpoint()

    def _checkpoint_after(self, error: BaseException) -> None:
        learner, checkpointer = self._learner, self._checkpointer
        try:
            self._checkpoint()
        except TropismError as failure:
            error.add_note(f"No checkpoint could be taken either. {failure}")
            return
        if checkpointer and isinstance(error, Exception) and learner.steps > self._first_step:
            done = learner.steps >= self._config.steps and not self._driver.row_in_progress
            command = checkpointer.run.resume_command
            advice = "It is finished." if done else f"To continue: {command}"
            error.add_note(f"The run is kept. {advice}")

    @contextlib.contextmanager
    def _attaching_agent(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._learner.steps > self._first_step:
                self._attach_agent(error)
            raise

    def _attach_agent(self, error: BaseException) -> None:
        """Attach the agent to the exception, since the caller gets no other result."""
        name_is_free = isinstance(getattr(error, "agent", self._agent), Agent | Team)
        name = "agent" if name_is_free else "tropism_agent"
        vars(error)[name] = self._agent
        if self._checkpointer is None:
            error.add_note(
                f"{_KEPT}, after {self._learner.steps:,} steps. Catch this exception as "
                f"error and take error.{name}, or at a prompt take sys.last_value.{name}."
            )

    def warn(self) -> None:
        """Warn of any problems in the run. Call this once the run is saved and closed."""
        self._learner.warn_of_outliers()
        for message in self._selector.findings:
            warn(message, stacklevel=3)
        if (failed := self._core.metrics.get(f"info/{SOLVER_FAILED}") or 0) > _FAILED_SHARE:
            warn(
                f"The solver failed in {failed:.0%} of the last episodes of training, so their "
                "returns are partly assumed. If the actions cause that, lower failure_reward.",
                stacklevel=3,
            )

    def _interrupted(self) -> bool:
        return bool(self._signals)

    def _must_stop(self) -> bool:
        return bool(self._signals) or time.monotonic() >= self._options.deadline

    def _should_pause(self) -> bool:
        if time.monotonic() >= self._next_tick:
            self._bar.set_steps(self._learner.steps - self._first_step)
            self._next_tick = time.monotonic() + _BAR_SECONDS
        return self._must_stop() or (self._checkpointer is not None and self._checkpointer.due)

    def _loop(self) -> None:
        learner, driver, config = self._learner, self._driver, self._config
        rollout = math.prod(learner.rollout_shape)
        needs_every_row = self._options.callback is not None or config.target_return is not None
        while (remaining := config.steps - learner.steps) > 0 or driver.row_in_progress:
            per_row = math.ceil(min(remaining, ROW_STEPS) / rollout)
            # A driver may run several rows at once, but not past one whose weights are needed.
            rows = 1 if needs_every_row else math.inf
            if per_row > 0:
                until_selector = self._selector.next_step - learner.steps
                rows = min(rows, max(math.ceil(until_selector / (per_row * rollout)), 1))
            max_rollouts = min(math.ceil(remaining / rollout), rows * max(per_row, 1))
            self._report(driver.run(per_row, int(max_rollouts), self._should_pause))
            if self._stopped or self._reached_target:
                return
            if self._must_stop():
                if self._checkpointer is None:  # A checkpoint would keep the unfinished rollout.
                    self._report(driver.finish())
                return
            if self._checkpointer is not None and self._checkpointer.due:
                self._checkpoint()

    def _report(self, accumulators: Iterable[MetricsAccumulator]) -> None:
        learner, finished = self._learner, list[MetricsAccumulator]()
        try:
            finished.extend(accumulators)
        finally:  # Rows that came before an error are reported too.
            later_steps = sum(accumulator.steps for accumulator in finished)
            later_updates = sum(accumulator.updates for accumulator in finished)
            for accumulator in finished:
                later_steps -= accumulator.steps
                later_updates -= accumulator.updates
                steps, updates = learner.steps - later_steps, learner.updates - later_updates
                self._report_row(accumulator, steps, updates)

    def _report_row(self, accumulator: MetricsAccumulator, steps: int, updates: int) -> None:
        learner, checkpointer = self._learner, self._checkpointer
        self._recent.add(accumulator)
        self._selector.add(accumulator)
        self._bar.add(accumulator)
        if self._advisor and (advice := self._advisor.add(accumulator)):
            print(advice, file=sys.stderr)
        seconds = checkpointer.elapsed if checkpointer else time.monotonic() - self._start_time
        row = metrics_row(accumulator, steps, updates, seconds)
        evaluation = EpisodeStats()
        try:
            if steps == learner.steps:
                self._bar.set_steps(learner.steps - self._first_step)
                evaluation = summarize(self._selector.end_row(self._recent, self._interrupted))
                if evaluation.episodes:
                    row["evaluation"] = mean(evaluation)
        finally:
            self._core.metrics = row
            if checkpointer is not None:
                checkpointer.log(row)
            else:
                kept = (
                    x for x in row if x.partition("/")[0] in ("steps", "return", "rating", "cost")
                )
                self._core.curve.append({name: row[name] for name in kept})
            self._bar.plot(row)
            if self._track is not None:
                self._track(row)
        if (target := self._config.target_return) is not None:
            reached = self._reaches_target(target, accumulator, evaluation)
            self._reached_target = reached and self._selector.within_limits
        if self._options.callback is not None:
            answer: object = self._options.callback(dict(row))
            # Not merely truthy: a callback may end in `file.write`, which returns a count.
            self._stopped = answer is True or answer is np.True_

    def _reaches_target(
        self, target: float, accumulator: MetricsAccumulator, evaluation: EpisodeStats
    ) -> bool:
        """Return whether the mean return is significantly at or above the target.

        The streak accumulates episodes, so a return just above the target passes eventually.
        """
        self._streak = self._streak.merge(accumulator.episode_stats)
        if not mean(self._streak) >= target:
            self._streak = EpisodeStats()
        training = [self._streak, pool_stats(self._recent.intervals)]
        samples = [evaluation, *(x for x in training if x.episodes >= TARGET_EPISODES)]
        return any(mean(x) >= target and lower_bound(x, _TARGET_RISK) >= target for x in samples)
