"""The loop that `train` and `resume` share: rows of metrics, evaluations, checkpoints and stops."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from tropism.agent.agent import Agent
from tropism.agent.keeper import Keeper
from tropism.agent.saving import Progress
from tropism.core.counts import read_number
from tropism.core.errors import TropismError, TropismWarning
from tropism.drivers import driver_for
from tropism.reports.progress import ProgressBar
from tropism.reports.tally import ROW_STEPS, Recent, Row, Tally
from tropism.workflows.examiner import Examiner
from tropism.workflows.plan import Envs, Plan
from tropism.workflows.signals import deferred_signals

TARGET_EPISODES = 20
"""A target is reached by the mean of at least this many episodes of training."""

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
        kept: bool,
    ) -> None:
        self._agent, self._learner, self._plan, self._watch = agent, agent._learner, plan, watch
        self._driver = driver_for(self._learner, envs, resumable=kept)
        self._recent = Recent(TARGET_EPISODES)
        self._examiner = None
        asked = plan.eval_env is not None or plan.eval_every is not None
        if (kept or asked) and Examiner.possible(plan, envs):
            self._examiner = Examiner(plan, envs, stack)
            self._examiner.require_fit(self._learner)
            self._examiner.wait_from(self._learner.steps)
        elif asked and plan.eval_episodes:
            raise TropismError(
                "Evaluating needs an environment of its own. Pass eval_env, or give env as an id "
                "or a function that makes a new one."
            )
        self._keeper: Keeper | None = None
        self._signals: list[int] = []
        self._began = self._next_tick = time.monotonic()
        self._reached = self._stopped = False

    def start(self) -> None:
        self._driver.start()

    def restore(self, progress: Progress) -> None:
        if "recent" not in progress and "filled" not in progress:  # No episode had begun.
            self._driver.start()
            return
        self._recent = Recent(TARGET_EPISODES, progress.get("recent", ()))
        if self._examiner and progress.get("evaluations"):
            self._examiner.last_step, self._examiner.next_step = progress["evaluations"]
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
            examiner = self._examiner
            progress = {
                **self._driver.progress(),
                "recent": list(self._recent.stretches),
                "evaluations": examiner and [examiner.last_step, examiner.next_step],
                "reached_target": self._reached,
            }
            self._keeper.checkpoint(self._learner, progress)

    def run(self, keeper: Keeper | None, first_step: int) -> None:
        """With a keeper, a checkpoint is taken however training ends."""
        self._keeper, self._first_step = keeper, first_step
        with contextlib.ExitStack() as stack:
            if keeper is not None:
                self._signals = stack.enter_context(deferred_signals())
            total, taken = self._plan.steps - first_step, self._learner.steps - first_step
            self._bar = stack.enter_context(ProgressBar(total, taken, enabled=self._watch.progress))
            try:
                self._loop()
            except BaseException as error:
                try:
                    self._checkpoint()
                    if keeper and isinstance(error, Exception) and self._learner.steps > first_step:
                        done = self._learner.steps >= self._plan.steps and not self._driver.amid_row
                        then = (
                            "It is finished." if done else f"To go on: {keeper.run.resume_command}"
                        )
                        error.add_note(f"The run is kept. {then}")
                except TropismError as failure:
                    error.add_note(f"No checkpoint could be taken either. {failure}")
                raise
            self._checkpoint()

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
            if self._examiner and per_row > 0:
                to_go = self._examiner.next_step - learner.steps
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
        self._bar.add(tally)
        row: Row = {
            **counts,
            "seconds": keeper.elapsed if keeper else time.monotonic() - self._began,
            "steps_per_second": tally.steps / max(tally.seconds, 1e-9),
            **tally.row(),
        }
        scores = [self._recent.mean_return] if self._recent.full else []
        try:
            if counts["steps"] == learner.steps:
                self._bar.show(learner.steps - self._first_step)
                final = learner.steps >= plan.steps
                score = self._examiner and self._examiner(learner, self._recent, final=final)
                if isinstance(score, float):
                    row["evaluation"] = score
                    scores.append(score)
                    if keeper is not None:
                        keeper.offer(learner, score)
        finally:
            self._agent._metrics = row
            if keeper is not None:
                keeper.log(row)
        if plan.target_return is not None:
            self._reached = any(score >= plan.target_return for score in scores)
        if self._watch.callback is not None:
            answer: object = self._watch.callback(dict(row))
            # Not merely truthy: a callback may end in `file.write`, which returns a count.
            self._stopped = answer is True or answer is np.True_
