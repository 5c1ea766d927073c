"""The driver that collects each rollout from workers, each of which fills some of its columns."""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from tropism.agent.collector import EnvShard
from tropism.agent.hindsight import empty_hindsight
from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState, add_prefix, strip_prefix
from tropism.agent.update import merged_rollouts
from tropism.cluster.remote import ProcessLost, RemoteError, Reply, request
from tropism.core.jit_arguments import Flattened
from tropism.core.pytrees import is_key
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.drivers import worker
from tropism.drivers.action_log import LONGEST_SECONDS
from tropism.drivers.worker_group import WorkerGroup, WorkerHandle
from tropism.metrics.accumulator import Intervals, MetricsAccumulator
from tropism.spaces import capacity
from tropism.storage import naming
from tropism.utils.signals import uninterrupted

_SLICE_SECONDS = 1.0
"""A worker reports at least this often, so that the learner can stop or take a checkpoint within a
rollout, and a lost worker loses only this much of its work."""


@dataclasses.dataclass
class _Shard:
    """The driver's record of one worker's shard of the rollout."""

    handle: WorkerHandle
    resume_state: ResumeState = dataclasses.field(default_factory=dict)
    batch: Trajectory | None = None
    """The shard's steps. This and `accumulator` are set once the shard is complete."""
    accumulator: MetricsAccumulator = dataclasses.field(default_factory=MetricsAccumulator)
    call: Future[Reply] | None = None
    has_weights: bool = False
    """Whether the worker has been sent this rollout's weights."""


class DistributedDriver:
    """Learns from workers' rollouts. It saves their latest reports, so saving stalls no worker."""

    def __init__(self, learner: Learner, workers: WorkerGroup, *, resumable: bool) -> None:
        self._learner, self._workers, self._resumable = learner, workers, resumable
        self._shards = [_Shard(handle) for handle in workers.handles]
        self._accumulator, self._rollouts_left = MetricsAccumulator(restarts=workers.restarts), 0
        self._slice_seconds = _SLICE_SECONDS
        # With overlap, a rollout begins before the count of updates that would decide is known.
        self._mergeable = 1 if workers.overlap else learner.mergeable_rollouts
        self._set_weights(learner.flattened_actor.leaves)

    def _set_weights(self, weights: list[Any]) -> None:
        weights = [x if is_key(x) else np.asarray(x) for x in weights]
        self._weight_update = worker.WeightUpdate(weights, self._learner.masked)
        self._requests: dict[bool, bytes] = {}
        for shard in self._shards:
            shard.has_weights = False

    @property
    def _worker_actor(self) -> Any:
        """The actor with the weights that the workers are using."""
        return Flattened(self._weight_update.weights, self._learner.flattened_actor.treedef).tree()

    @property
    def _merged(self) -> int:
        """The number of rollouts that the next update takes."""
        return merged_rollouts(self._rollouts_left, self._mergeable, self._learner.updates)

    def _begin_args(self, shard: _Shard, saved: ResumeState | None) -> worker.Args:
        """Return the arguments of `worker.begin`."""
        learner, workers, first = self._learner, self._workers, shard.handle.env_indices.start
        proxy = worker.LearnerProxy(
            learner.problem,
            learner.rollout_shape,
            self._mergeable,
            learner.reads_next_mask,
            learner.relabelled_copies,
            learner.counters,
            learner.rollouts + self._merged * (shard.batch is not None),
            learner.masked,
            learner.env_seed(workers.restarts) + first,
        )
        return proxy, self._worker_actor, EnvShard(first, workers.overlap), self._resumable, saved

    def _begin_all(self, states: list[Any]) -> str | None:
        calls = {}
        for shard, saved in zip(self._shards, states, strict=True):
            message = request(worker.begin, *self._begin_args(shard, saved))
            seconds = self._workers.timeout(shard.handle) + LONGEST_SECONDS
            calls[shard.handle] = shard.handle.submit(message, seconds)
        reports = self._workers.wait_for_startup(calls)
        for shard, report in zip(self._shards, reports, strict=True):
            self._record_report(shard, report)
        return next(filter(None, (report.restart_reason for report in reports)), None)

    def start(self) -> None:
        self._begin_all([None] * len(self._shards))

    @property
    def row_in_progress(self) -> bool:
        return self._accumulator.steps > 0

    def run(self, per_row: int, max_rollouts: int, should_pause: Callable[[], bool]) -> Intervals:
        self._rollouts_left = self._rollouts_left if self.row_in_progress else per_row
        paused = False
        while self._rollouts_left and not paused:
            began = time.perf_counter()
            self._workers.wait(self._request_steps())
            for shard in self._shards:
                if shard.call is not None and shard.call.done():
                    self._receive(shard)
            self._accumulator.times["workers"] += time.perf_counter() - began
            if all(shard.batch is not None for shard in self._shards):
                self._rollouts_left -= self._merged
                self._learn(overlap=self._workers.overlap)
            paused = should_pause()
        if not self._rollouts_left:
            yield self._take_accumulator()

    def _request_steps(self) -> list[Future[Reply]]:
        """Request steps from each idle worker with an incomplete shard. Return all open calls."""
        for shard in self._shards:
            if shard.batch is None and shard.call is None:
                if shard.has_weights not in self._requests:  # Pickled once for all workers.
                    weights = None if shard.has_weights else self._weight_update
                    args = weights, self._slice_seconds, self._merged
                    self._requests[shard.has_weights] = request(worker.advance, *args)
                seconds = self._slice_seconds + self._workers.timeout(shard.handle)
                shard.call = shard.handle.submit(self._requests[shard.has_weights], seconds)
                shard.has_weights = True
        return [shard.call for shard in self._shards if shard.call is not None]

    def _receive(self, shard: _Shard) -> None:
        """Wait for a worker's report and record it, or replace the worker if it failed."""
        assert shard.call is not None
        call, shard.call = shard.call, None
        try:
            report = self._workers.reply(call).result()
        except (ProcessLost, RemoteError) as error:
            self._workers.replace(shard.handle, error, self._learner.steps)
            self._accumulator.restarts = (self._accumulator.restarts or 0) + 1
            # Its episodes are not replayed, since that might repeat the crash.
            saved = {name: x for name, x in shard.resume_state.items() if name != "origins"}
            shard.call = self._workers.take_over(shard.handle, self._begin_args(shard, saved))
        else:
            self._record_report(shard, report)

    def _record_report(self, shard: _Shard, report: worker.WorkerReport) -> None:
        learner, accumulator = self._learner, self._accumulator
        with uninterrupted():
            shard.resume_state = report.resume_state
            learner.steps += report.steps
            learner.masked |= report.masked
            accumulator.steps += report.steps
            if report.accumulator is not None:
                shard.batch, shard.accumulator = report.batch, report.accumulator
        for env_index, traceback in report.crashes[:1]:  # One step's crashes count as one.
            subject = f"At step {learner.steps:,}, environment {env_index}"
            self._workers.count_crash(subject, traceback)
            accumulator.restarts = (accumulator.restarts or 0) + 1

    def _learn(self, *, overlap: bool) -> None:
        """Update from the joined shards. With `overlap`, workers continue with the old weights."""
        learner, began = self._learner, time.perf_counter()
        columns = [self._empty_batch(x) if x.batch is None else x.batch for x in self._shards]
        columns = capacity.equalize(learner.problem.observations.tables, columns)
        batch = jax.tree.map(lambda *xs: np.concatenate(xs, 1), *columns)
        with uninterrupted():
            for shard in self._shards:  # A fixed order makes the rounding reproducible.
                self._accumulator.add_experience(shard.accumulator)
                shard.batch, shard.accumulator = None, MetricsAccumulator()
            if overlap:
                self._set_weights(learner.flattened_actor.leaves)
                self._request_steps()
            self._accumulator.times["workers"] += time.perf_counter() - began
            try:
                learner.learn(batch, self._accumulator)
            finally:
                if not overlap:
                    self._set_weights(learner.flattened_actor.leaves)
        if overlap:  # No report is received during an update.
            self._slice_seconds = max(_SLICE_SECONDS, 1.5 * (time.perf_counter() - began))

    def _empty_batch(self, shard: _Shard) -> Any:
        shape = self._mergeable * self._learner.rollout_shape[0], len(shard.handle.env_indices)
        carry_size = self._worker_actor.carry_size
        batch: Any = zero_trajectory(self._learner.problem, shape, carry_size, np)
        batch.mask[:] = batch.next_mask[:] = True
        if copies := self._learner.relabelled_copies:
            batch = batch.replace(hindsight=empty_hindsight(batch, shape[0], copies))
        return batch if self._workers.overlap else batch.replace(log_prob=None)

    def _take_accumulator(self) -> MetricsAccumulator:
        accumulator, self._accumulator = self._accumulator, MetricsAccumulator(restarts=0)
        accumulator.seconds = sum(accumulator.times.values())
        return accumulator

    def finish(self) -> Intervals:
        for shard in self._shards:
            while shard.call is not None:
                self._receive(shard)
            if shard.batch is None:
                shard.call = shard.handle.submit(request(worker.finish), self._workers.step_seconds)
            while shard.call is not None:
                self._receive(shard)
        if any(shard.batch is not None for shard in self._shards):
            self._learn(overlap=False)
        if self.row_in_progress:
            yield self._take_accumulator()

    def resume_state(self) -> ResumeState:
        saved: ResumeState = {"workers": self._layout, "rollouts_left": self._rollouts_left}
        saved["tally"] = vars(self._accumulator)
        if self._workers.overlap:
            saved |= add_prefix("acting/", naming.name_arrays(self._worker_actor))
        for index, shard in enumerate(self._shards):
            saved |= add_prefix(f"workers/{index}/", shard.resume_state)
            if shard.batch is not None:
                saved |= add_prefix(f"complete/{index}/", naming.name_arrays(shard.batch))
                saved[f"tallies/{index}"] = vars(shard.accumulator)
        return saved

    @property
    def _layout(self) -> list[int]:
        """The worker and rollout sizes that a checkpoint must match."""
        return [len(self._shards), *self._learner.rollout_shape, self._workers.overlap]

    def restore(self, saved: ResumeState) -> str | None:
        if saved.get("workers") != self._layout:
            self.start()
            return "the checkpoint was taken with other workers or rollouts"
        self._rollouts_left = saved["rollouts_left"]
        self._accumulator = MetricsAccumulator.from_json(saved["tally"])
        if self._workers.overlap:
            actor = naming.fill(self._worker_actor, strip_prefix("acting/", saved))
            self._set_weights(jax.tree.leaves(actor))
        for index, shard in enumerate(self._shards):
            if complete := strip_prefix(f"complete/{index}/", saved):
                shard.batch = self._padded(shard, complete)
                shard.accumulator = MetricsAccumulator.from_json(saved[f"tallies/{index}"])
        states = [strip_prefix(f"workers/{shard.handle.index}/", saved) for shard in self._shards]
        return self._begin_all(states)

    def _padded(self, shard: _Shard, arrays: ResumeState) -> Trajectory:
        """Return a saved batch, which may have had room for fewer merged rollouts."""
        capacities = capacity.of_saved(self._learner.problem.observations.tables, arrays)
        batch = capacity.resize(self._empty_batch(shard), capacities)
        start = jax.tree.map(lambda x: x[: len(arrays["valid"])], batch)
        jax.tree.map(np.copyto, start, naming.fill(start, arrays))
        return batch
