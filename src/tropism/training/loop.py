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

from tropism.agent.agent import Agent
from tropism.agent.checkpointer import Keeper
from tropism.agent.saving import Progress
from tropism.drivers.base import driver_for
from tropism.envs import env_spec
from tropism.metrics.accumulator import ROW_STEPS, Episodes, Recent, Row, Tally
from tropism.metrics.progress import ProgressBar
from tropism.metrics.significance import lower_bound, mean, pooled, summarize
from tropism.training.config import Envs, Plan
from tropism.training.selector import Selector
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
class Watch:
    """The arguments that belong to one call, and not to the run."""

    callback: Callable[[Row], bool | None] | None
    progress: bool
    max_seconds: float | None

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise TropismError(f"callback must be one function, got {self.callback!r}.")
        seconds = read_number("max_seconds", self.max_seconds, 0)
        self.deadline = time.monotonic() + (math.inf if seconds is None else seconds)


def describe_task(plan: Plan, description: Mapping[str, Any]) -> list[Any]:
    """Return what a run's scores depend on. Call it before any environment is stepped."""
    evaluated = None if plan.eval_env is None else env_spec.describe(plan.eval_env, None)
    return [description["env_digest"], description["env_kwargs"], evaluated]


class Training:
    """Begin with `start` or `restore`, then `run`."""

    def __init__(
        self,
        agent: Agent,
        envs: Envs,
        plan: Plan,
        watch: Watch,
        stack: contextlib.ExitStack,
        *,
        task: list[Any] | None,
    ) -> None:
        """A run with a folder gives its `task`, from `describe_task`."""
        kept, self._task = task is not None, task
        self._agent, self._learner, self._plan, self._watch = agent, agent._learner, plan, watch
        self._driver = driver_for(self._learner, envs, resumable=kept)
        self._recent = Recent(TARGET_EPISODES)
        self._streak = Episodes()
        """The latest episodes, as far back as their mean has stayed at the target."""
        self._selector = Selector(agent, envs, plan, stack, kept=kept)
        self._keeper: Keeper | None = None
        self._signals: list[int] = []
        self._began = self._next_tick = time.monotonic()
        self._reached = self._stopped = False

    def start(self) -> None:
        self._driver.start()

    def restore(self, progress: Progress, keeper: Keeper) -> None:
        same_task = progress.get("task") == self._task
        self._selector.restore(progress, keeper, same_task=same_task)
        if "recent" not in progress and "filled" not in progress:  # No episode had begun.
            self._driver.start()
            return
        self._recent = Recent(TARGET_EPISODES, progress.get("recent", ()))
        if same_task:
            self._streak = Episodes(*progress.get("streak", ()))
        if reason := self._driver.restore(progress):
            warnings.warn(
                f"Some environments cannot be put back where they were, because {reason}. Their "
                "episodes end there as truncated. Training goes on, though not to the same weights "
                "as a run that was never stopped.",
                TropismWarning,
                stacklevel=4,
            )

    def _checkpoint(self) -> None:
        if self._keeper is not None:
            selection = self._selector.selection()
            progress = {
                **self._driver.progress(),
                **self._selector.progress(selection),
                "task": self._task,
                "recent": list(self._recent.stretches),
                "streak": self._streak,
                "reached_target": self._reached,
            }
            self._keeper.checkpoint(self._learner, progress)
            if self._learner.steps > self._first_step:
                self._selector.write_best(selection)

    def run(self, keeper: Keeper | None, first_step: int) -> None:
        """With a keeper, a checkpoint is taken however training ends."""
        self._keeper = self._selector.keeper = keeper
        self._first_step = first_step
        try:
            self._run()
        except BaseException as error:
            if self._learner.steps > first_step:
                self._hand_over(error)
            raise
        if self._watch.progress and self._selector.had_rivals:
            print(self._agent.selection, file=sys.stderr)

    def _run(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._keeper is not None:
                self._signals = stack.enter_context(deferred_signals())
            total, taken = (x - self._first_step for x in (self._plan.steps, self._learner.steps))
            self._bar = stack.enter_context(ProgressBar(total, taken, enabled=self._watch.progress))
            try:
                self._loop()
                if not (self._selector.finished or self._signals):
                    self._selector.finish(self._interrupted)
            except BaseException as error:
                self._keep_after(error)
                raise
            self._checkpoint()

    def _keep_after(self, error: BaseException) -> None:
        learner, keeper = self._learner, self._keeper
        try:
            self._checkpoint()
        except TropismError as failure:
            error.add_note(f"No checkpoint could be taken either. {failure}")
            return
        if keeper and isinstance(error, Exception) and learner.steps > self._first_step:
            done = learner.steps >= self._plan.steps and not self._driver.amid_row
            then = "It is finished." if done else f"To go on: {keeper.run.resume_command}"
            error.add_note(f"The run is kept. {then}")

    def _hand_over(self, error: BaseException) -> None:
        """Attach the agent to the exception, since the caller gets no other result."""
        self._agent._selection = self._selector.selection()
        taken = not isinstance(getattr(error, "agent", self._agent), Agent)
        name = "tropism_agent" if taken else "agent"
        vars(error)[name] = self._agent
        if self._keeper is None:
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
        return bool(self._signals) or time.monotonic() >= self._watch.deadline

    def _should_pause(self) -> bool:
        if time.monotonic() >= self._next_tick:
            self._bar.show(self._learner.steps - self._first_step)
            self._next_tick = time.monotonic() + _TICK
        return self._must_stop() or (self._keeper is not None and self._keeper.due)

    def _loop(self) -> None:
        learner, driver, plan = self._learner, self._driver, self._plan
        rollout = math.prod(learner.rollout_shape)
        watched = self._watch.callback is not None or plan.target_return is not None
        while (left := plan.steps - learner.steps) > 0 or driver.amid_row:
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
                if self._keeper is None:  # Otherwise the unfinished rollout waits for `resume`.
                    self._report(driver.finish())
                return
            if self._keeper is not None and self._keeper.due:
                self._checkpoint()

    def _report(self, tallies: Iterable[Tally]) -> None:
        learner, finished = self._learner, list[Tally]()
        try:
            finished.extend(tallies)
        finally:  # Rows that came before an error are reported too.
            later = Counter[str]()
            for tally in finished:
                later.update(steps=tally.steps, updates=tally.updates)
            for tally in finished:
                later.subtract({"steps": tally.steps, "updates": tally.updates})
                counts = {name: getattr(learner, name) - later[name] for name in later}
                self._report_row(tally, counts)

    def _report_row(self, tally: Tally, counts: dict[str, int]) -> None:
        learner, keeper, plan = self._learner, self._keeper, self._plan
        self._recent.add(tally)
        self._selector.add(tally)
        self._bar.add(tally)
        row: Row = {
            **counts,
            "seconds": keeper.elapsed if keeper else time.monotonic() - self._began,
            "steps_per_second": tally.steps / max(tally.seconds, 1e-9),
            **tally.row(),
        }
        evaluation = Episodes()
        try:
            if counts["steps"] == learner.steps:
                self._bar.show(learner.steps - self._first_step)
                evaluation = summarize(self._selector.end_row(self._recent, self._interrupted))
                if evaluation.episodes:
                    row["evaluation"] = mean(evaluation)
        finally:
            self._agent._metrics = row
            if keeper is not None:
                keeper.log(row)
        if plan.target_return is not None:
            self._reached = self._meets(plan.target_return, tally, evaluation)
        if self._watch.callback is not None:
            answer: object = self._watch.callback(dict(row))
            # Not merely truthy: a callback may end in `file.write`, which returns a count.
            self._stopped = answer is True or answer is np.True_

    def _meets(self, target: float, tally: Tally, evaluation: Episodes) -> bool:
        """Return whether the return is at the target beyond the noise.

        A streak gathers episodes, so a return just above the target gets there in the end.
        """
        self._streak = self._streak.merged(tally.ended)
        if not mean(self._streak) >= target:
            self._streak = Episodes()
        training = [self._streak, pooled(self._recent.stretches)]
        samples = [evaluation, *(x for x in training if x.episodes >= TARGET_EPISODES)]
        return any(mean(x) >= target and lower_bound(x, _TARGET_RISK) >= target for x in samples)
