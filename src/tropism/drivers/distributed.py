"""Gathers each rollout from workers, which send their columns of it whole."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from tropism.agent.collector import EnvShard
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.cluster.remote import ProcessLost, RemoteError, Reply, last_line, request
from tropism.core.pytrees import is_key
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.drivers import worker
from tropism.drivers.action_log import LONGEST_SECONDS
from tropism.drivers.worker_group import WorkerGroup, WorkerHandle
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.storage import naming
from tropism.utils.signals import uninterrupted

_SLICE_SECONDS = 1.0
"""A worker reports at least this often. So the learner can stop or take a checkpoint amid a
rollout, and a lost worker takes only the steps of this time with it."""


@dataclasses.dataclass
class _Part:
    """What the learner knows of one worker's share of the rollout."""

    hand: WorkerHandle
    progress: ResumeState = dataclasses.field(default_factory=dict)
    rows: Trajectory | None = None
    accumulator: MetricsAccumulator = dataclasses.field(default_factory=MetricsAccumulator)
    """These two are there once its share is complete."""
    call: Future[Reply] | None = None
    informed: bool = False
    """Whether it has this rollout's orders."""


class DistributedDriver:
    """The reports that it has taken in are all that it saves, so no worker waits for that."""

    def __init__(self, learner: Learner, workers: WorkerGroup, *, resumable: bool) -> None:
        self._learner, self._workers, self._resumable = learner, workers, resumable
        self._parts = [_Part(hand) for hand in workers.hands]
        self._accumulator, self._rollouts_left = MetricsAccumulator(restarts=workers.restarts), 0
        self._slice = _SLICE_SECONDS
        self._give_orders(learner.flattened_actor.leaves)

    def _give_orders(self, weights: list[Any]) -> None:
        weights = [x if is_key(x) else np.asarray(x) for x in weights]
        self._orders = worker.WeightUpdate(weights, self._learner.masked)
        self._requests: dict[bool, bytes] = {}
        for part in self._parts:
            part.informed = False

    @property
    def _acting(self) -> Any:
        return self._learner.flattened_actor.form.structure.unflatten(self._orders.weights)

    def _beginning(self, part: _Part, progress: ResumeState | None) -> tuple[Any, ...]:
        """The arguments of `worker.begin`."""
        learner, workers, first = self._learner, self._workers, part.hand.lanes.start
        understudy = worker.LearnerProxy(
            learner.problem,
            learner.rollout_shape,
            learner.reads_next_mask,
            learner.counters,
            learner.rollouts + (part.rows is not None),
            learner.masked,
            learner.env_seed(workers.restarts) + first,
        )
        return understudy, self._acting, EnvShard(first, workers.overlap), self._resumable, progress

    def _begin_all(self, saved: list[Any]) -> str | None:
        calls = {
            part.hand: part.hand.ask(
                request(worker.begin, *self._beginning(part, progress)),
                self._workers.patience(part.hand) + LONGEST_SECONDS,
            )
            for part, progress in zip(self._parts, saved, strict=True)
        }
        reports = self._workers.all_of(calls)
        for part, report in zip(self._parts, reports, strict=True):
            self._take(part, report)
        return next(filter(None, (report.afresh for report in reports)), None)

    def start(self) -> None:
        self._begin_all([None] * len(self._parts))

    @property
    def row_in_progress(self) -> bool:
        return self._accumulator.steps > 0

    def run(
        self, per_row: int, most: int, should_pause: Callable[[], bool]
    ) -> Iterator[MetricsAccumulator]:
        self._rollouts_left = self._rollouts_left if self.row_in_progress else per_row
        paused = False
        while self._rollouts_left and not paused:
            began = time.perf_counter()
            self._workers.wait(self._set_going())
            for part in self._parts:
                if part.call is not None and part.call.done():
                    self._hear(part)
            self._accumulator.times["workers"] += time.perf_counter() - began
            if all(part.rows is not None for part in self._parts):
                self._rollouts_left -= 1
                self._learn(ahead=self._workers.overlap)
            paused = should_pause()
        if not self._rollouts_left:
            yield self._take_tally()

    def _set_going(self) -> list[Future[Reply]]:
        for part in self._parts:
            if part.rows is None and part.call is None:
                if part.informed not in self._requests:  # Packed once, for all workers.
                    orders = None if part.informed else self._orders
                    self._requests[part.informed] = request(worker.advance, orders, self._slice)
                seconds = self._slice + self._workers.patience(part.hand)
                part.call = part.hand.ask(self._requests[part.informed], seconds)
                part.informed = True
        return [part.call for part in self._parts if part.call is not None]

    def _hear(self, part: _Part) -> None:
        assert part.call is not None
        call, part.call = part.call, None
        try:
            report = self._workers.reply(call).result()
        except (ProcessLost, RemoteError) as error:
            self._workers.replace(part.hand, error, self._learner.steps)
            self._accumulator.restarts = (self._accumulator.restarts or 0) + 1
            # Without its journal, which might only lead to the same crash again.
            progress = {name: x for name, x in part.progress.items() if name != "origins"}
            part.call = self._workers.take_over(part.hand, self._beginning(part, progress))
        else:
            self._take(part, report)

    def _take(self, part: _Part, report: worker.WorkerReport) -> None:
        learner, accumulator = self._learner, self._accumulator
        with uninterrupted():
            part.progress = report.progress
            learner.steps += report.steps
            learner.masked |= report.masked
            accumulator.steps += report.steps
            if report.accumulator is not None:
                part.rows, part.accumulator = report.rows, report.accumulator
        for env_index, traceback in report.crashes[:1]:  # Those of one step count as one.
            what = (
                f"At step {learner.steps:,}, environment {env_index} raised {last_line(traceback)}"
            )
            self._workers.count(what, traceback)
            accumulator.restarts = (accumulator.restarts or 0) + 1

    def _learn(self, *, ahead: bool) -> None:
        """If the workers go `ahead`, they act with the weights from before this update."""
        learner, began = self._learner, time.perf_counter()
        shares = [self._blank(part) if part.rows is None else part.rows for part in self._parts]
        rows = jax.tree.map(lambda *columns: np.concatenate(columns, 1), *shares)
        with uninterrupted():
            for part in self._parts:  # In this order, so that the sums round alike in every run.
                self._accumulator.add_experience(part.accumulator)
                part.rows, part.accumulator = None, MetricsAccumulator()
            if ahead:
                self._give_orders(learner.flattened_actor.leaves)
                self._set_going()
            self._accumulator.times["workers"] += time.perf_counter() - began
            try:
                learner.learn(rows, self._accumulator)
            finally:
                if not ahead:
                    self._give_orders(learner.flattened_actor.leaves)
        if ahead:  # Nobody hears a report during an update.
            self._slice = max(_SLICE_SECONDS, 1.5 * (time.perf_counter() - began))

    def _blank(self, part: _Part) -> Any:
        shape = self._learner.rollout_shape[0], len(part.hand.lanes)
        rows: Any = zero_trajectory(self._learner.problem, shape, self._acting.carry_size, np)
        rows.mask[:] = rows.next_mask[:] = True
        return rows if self._workers.overlap else rows.replace(log_prob=None)

    def _take_tally(self) -> MetricsAccumulator:
        accumulator, self._accumulator = self._accumulator, MetricsAccumulator(restarts=0)
        accumulator.seconds = sum(accumulator.times.values())
        return accumulator

    def finish(self) -> Iterator[MetricsAccumulator]:
        for part in self._parts:
            for last in (False, True):
                if last and part.rows is None:
                    part.call = part.hand.ask(request(worker.finish), self._workers.step_seconds)
                while part.call is not None:
                    self._hear(part)
        if any(part.rows is not None for part in self._parts):
            self._learn(ahead=False)
        if self.row_in_progress:
            yield self._take_tally()

    def progress(self) -> ResumeState:
        saved: ResumeState = {"workers": self._form, "rollouts_left": self._rollouts_left}
        saved["tally"] = vars(self._accumulator)
        if self._workers.overlap:
            saved |= _within("acting/", naming.name_arrays(self._acting))
        for number, part in enumerate(self._parts):
            saved |= _within(f"workers/{number}/", part.progress)
            if part.rows is not None:
                saved |= _within(f"complete/{number}/", naming.name_arrays(part.rows))
                saved[f"tallies/{number}"] = vars(part.accumulator)
        return saved

    @property
    def _form(self) -> list[int]:
        return [len(self._parts), *self._learner.rollout_shape, self._workers.overlap]

    def restore(self, progress: ResumeState) -> str | None:
        if progress.get("workers") != self._form:
            self.start()
            return "the checkpoint was taken with other workers or rollouts"
        self._rollouts_left = progress["rollouts_left"]
        self._accumulator = MetricsAccumulator.from_json(progress["tally"])
        if self._workers.overlap:
            acting = naming.fill(self._acting, _under("acting/", progress))
            self._give_orders(jax.tree.leaves(acting))
        for number, part in enumerate(self._parts):
            if complete := _under(f"complete/{number}/", progress):
                part.rows = naming.fill(self._blank(part), complete)
                part.accumulator = MetricsAccumulator.from_json(progress[f"tallies/{number}"])
        return self._begin_all([_under(f"workers/{x.hand.number}/", progress) for x in self._parts])


def _within(prefix: str, entries: ResumeState) -> ResumeState:
    return {prefix + name: x for name, x in entries.items()}


def _under(prefix: str, entries: ResumeState) -> ResumeState:
    return {name.removeprefix(prefix): x for name, x in entries.items() if name.startswith(prefix)}
