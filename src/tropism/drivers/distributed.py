"""Gathers each rollout from workers, which send their columns of it whole."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from tropism.agent.collector import Share
from tropism.agent.learner import Learner
from tropism.agent.saving import Progress
from tropism.cluster.remote import Failed, Lost, Reply, last_line, request
from tropism.core.pytrees import is_key
from tropism.data.trajectory import Trajectory, blank_trajectory
from tropism.drivers import worker
from tropism.drivers.action_log import LONGEST_SECONDS
from tropism.drivers.worker_group import Crew, Hand
from tropism.metrics.accumulator import Tally
from tropism.storage import naming
from tropism.utils.signals import uninterrupted

_SLICE_SECONDS = 1.0
"""A worker reports at least this often. So the learner can stop or take a checkpoint amid a
rollout, and a lost worker takes only the steps of this time with it."""


@dataclasses.dataclass
class _Part:
    """What the learner knows of one worker's share of the rollout."""

    hand: Hand
    progress: Progress = dataclasses.field(default_factory=dict)
    rows: Trajectory | None = None
    tally: Tally = dataclasses.field(default_factory=Tally)
    """These two are there once its share is complete."""
    call: Future[Reply] | None = None
    informed: bool = False
    """Whether it has this rollout's orders."""


class SpreadDriver:
    """The reports that it has taken in are all that it saves, so no worker waits for that."""

    def __init__(self, learner: Learner, crew: Crew, *, resumable: bool) -> None:
        self._learner, self._crew, self._resumable = learner, crew, resumable
        self._parts = [_Part(hand) for hand in crew.hands]
        self._tally, self._rollouts_left = Tally(restarts=crew.restarts), 0
        self._slice = _SLICE_SECONDS
        self._give_orders(learner.bare_actor.leaves)

    def _give_orders(self, weights: list[Any]) -> None:
        weights = [x if is_key(x) else np.asarray(x) for x in weights]
        self._orders = worker.Orders(weights, self._learner.masked)
        self._requests: dict[bool, bytes] = {}
        for part in self._parts:
            part.informed = False

    @property
    def _acting(self) -> Any:
        return self._learner.bare_actor.form.structure.unflatten(self._orders.weights)

    def _beginning(self, part: _Part, progress: Progress | None) -> tuple[Any, ...]:
        """The arguments of `worker.begin`."""
        learner, crew, first = self._learner, self._crew, part.hand.lanes.start
        understudy = worker.Understudy(
            learner.problem,
            learner.rollout_shape,
            learner.reads_next_mask,
            learner.clock,
            learner.rollouts + (part.rows is not None),
            learner.masked,
            learner.env_seed(crew.restarts) + first,
        )
        return understudy, self._acting, Share(first, crew.overlap), self._resumable, progress

    def _begin_all(self, saved: list[Any]) -> str | None:
        calls = {
            part.hand: part.hand.ask(
                request(worker.begin, *self._beginning(part, progress)),
                self._crew.patience(part.hand) + LONGEST_SECONDS,
            )
            for part, progress in zip(self._parts, saved, strict=True)
        }
        reports = self._crew.all_of(calls)
        for part, report in zip(self._parts, reports, strict=True):
            self._take(part, report)
        return next(filter(None, (report.afresh for report in reports)), None)

    def start(self) -> None:
        self._begin_all([None] * len(self._parts))

    @property
    def amid_row(self) -> bool:
        return self._tally.steps > 0

    def run(self, per_row: int, most: int, should_pause: Callable[[], bool]) -> Iterator[Tally]:
        self._rollouts_left = self._rollouts_left if self.amid_row else per_row
        paused = False
        while self._rollouts_left and not paused:
            began = time.perf_counter()
            self._crew.wait(self._set_going())
            for part in self._parts:
                if part.call is not None and part.call.done():
                    self._hear(part)
            self._tally.times["workers"] += time.perf_counter() - began
            if all(part.rows is not None for part in self._parts):
                self._rollouts_left -= 1
                self._learn(ahead=self._crew.overlap)
            paused = should_pause()
        if not self._rollouts_left:
            yield self._take_tally()

    def _set_going(self) -> list[Future[Reply]]:
        for part in self._parts:
            if part.rows is None and part.call is None:
                if part.informed not in self._requests:  # Packed once, for all workers.
                    orders = None if part.informed else self._orders
                    self._requests[part.informed] = request(worker.advance, orders, self._slice)
                seconds = self._slice + self._crew.patience(part.hand)
                part.call = part.hand.ask(self._requests[part.informed], seconds)
                part.informed = True
        return [part.call for part in self._parts if part.call is not None]

    def _hear(self, part: _Part) -> None:
        assert part.call is not None
        call, part.call = part.call, None
        try:
            report = self._crew.reply(call).result()
        except (Lost, Failed) as error:
            self._crew.replace(part.hand, error, self._learner.steps)
            self._tally.restarts = (self._tally.restarts or 0) + 1
            # Without its journal, which might only lead to the same crash again.
            progress = {name: x for name, x in part.progress.items() if name != "origins"}
            part.call = self._crew.take_over(part.hand, self._beginning(part, progress))
        else:
            self._take(part, report)

    def _take(self, part: _Part, report: worker.Report) -> None:
        learner, tally = self._learner, self._tally
        with uninterrupted():
            part.progress = report.progress
            learner.steps += report.steps
            learner.masked |= report.masked
            tally.steps += report.steps
            if report.tally is not None:
                part.rows, part.tally = report.rows, report.tally
        for lane, traceback in report.crashes[:1]:  # Those of one step count as one.
            what = f"At step {learner.steps:,}, environment {lane} raised {last_line(traceback)}"
            self._crew.count(what, traceback)
            tally.restarts = (tally.restarts or 0) + 1

    def _learn(self, *, ahead: bool) -> None:
        """If the workers go `ahead`, they act with the weights from before this update."""
        learner, began = self._learner, time.perf_counter()
        shares = [self._blank(part) if part.rows is None else part.rows for part in self._parts]
        rows = jax.tree.map(lambda *columns: np.concatenate(columns, 1), *shares)
        with uninterrupted():
            for part in self._parts:  # In this order, so that the sums round alike in every run.
                self._tally.add_experience(part.tally)
                part.rows, part.tally = None, Tally()
            if ahead:
                self._give_orders(learner.bare_actor.leaves)
                self._set_going()
            self._tally.times["workers"] += time.perf_counter() - began
            try:
                learner.learn(rows, self._tally)
            finally:
                if not ahead:
                    self._give_orders(learner.bare_actor.leaves)
        if ahead:  # Nobody hears a report during an update.
            self._slice = max(_SLICE_SECONDS, 1.5 * (time.perf_counter() - began))

    def _blank(self, part: _Part) -> Any:
        shape = self._learner.rollout_shape[0], len(part.hand.lanes)
        rows: Any = blank_trajectory(self._learner.problem, shape, self._acting.carry_size, np)
        rows.mask[:] = rows.next_mask[:] = True
        return rows if self._crew.overlap else rows.replace(log_prob=None)

    def _take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally(restarts=0)
        tally.seconds = sum(tally.times.values())
        return tally

    def finish(self) -> Iterator[Tally]:
        for part in self._parts:
            for last in (False, True):
                if last and part.rows is None:
                    part.call = part.hand.ask(request(worker.finish), self._crew.step_seconds)
                while part.call is not None:
                    self._hear(part)
        if any(part.rows is not None for part in self._parts):
            self._learn(ahead=False)
        if self.amid_row:
            yield self._take_tally()

    def progress(self) -> Progress:
        saved: Progress = {"workers": self._form, "rollouts_left": self._rollouts_left}
        saved["tally"] = vars(self._tally)
        if self._crew.overlap:
            saved |= _within("acting/", naming.name_arrays(self._acting))
        for number, part in enumerate(self._parts):
            saved |= _within(f"workers/{number}/", part.progress)
            if part.rows is not None:
                saved |= _within(f"complete/{number}/", naming.name_arrays(part.rows))
                saved[f"tallies/{number}"] = vars(part.tally)
        return saved

    @property
    def _form(self) -> list[int]:
        return [len(self._parts), *self._learner.rollout_shape, self._crew.overlap]

    def restore(self, progress: Progress) -> str | None:
        if progress.get("workers") != self._form:
            self.start()
            return "the checkpoint was taken with other workers or rollouts"
        self._rollouts_left = progress["rollouts_left"]
        self._tally = Tally.from_json(progress["tally"])
        if self._crew.overlap:
            acting = naming.fill(self._acting, _under("acting/", progress))
            self._give_orders(jax.tree.leaves(acting))
        for number, part in enumerate(self._parts):
            if complete := _under(f"complete/{number}/", progress):
                part.rows = naming.fill(self._blank(part), complete)
                part.tally = Tally.from_json(progress[f"tallies/{number}"])
        return self._begin_all([_under(f"workers/{x.hand.number}/", progress) for x in self._parts])


def _within(prefix: str, entries: Progress) -> Progress:
    return {prefix + name: x for name, x in entries.items()}


def _under(prefix: str, entries: Progress) -> Progress:
    return {name.removeprefix(prefix): x for name, x in entries.items() if name.startswith(prefix)}
