"""The pool on a cluster that places fewer processes than it promised."""

import os
import threading

import pytest

import tropism
from tropism.cluster import pool as pools
from tropism.cluster.remote import (
    Engine,
    ProcessLost,
    Remote,
    WorkerContext,
    answer,
    prepare_process,
)


class Cluster(Engine):
    """As on Ray, a process waits until there is room, and keeps its room until it ends."""

    cores = 4

    def __init__(self, room):
        self.room, self.started = threading.Semaphore(room), []

    def start(self, variables, *, cores, gpus=0):
        self.started.append(Process(self.room))
        return self.started[-1]


class Process(Remote):
    def __init__(self, room):
        self.room, self.placed, self.ended, self.jobs = room, False, False, 0

    def wait_until_placed(self, seconds):
        self.placed = self.placed or self.room.acquire(timeout=seconds)
        return self.placed or self.ended

    def _exchange(self, payload):
        if self.ended or b"crash" in payload:
            raise ProcessLost("it ended")
        assert self.placed
        self.jobs += 1
        return answer(WorkerContext(), payload)

    def end(self, grace=0.0):
        if self.placed and not self.ended:
            self.room.release()
        self.ended = True


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(pools, "_POLL_SECONDS", 0.01)


def results(cluster, values):
    with pools.Pool(cluster, None) as pool:
        for value in values:
            pool.submit(None, lambda context, x: x, value)
        return sorted(pool.next()[1].result() for _ in values)


def test_the_jobs_share_the_processes_that_are_placed():
    cluster = Cluster(room=1)
    assert results(cluster, range(50)) == list(range(50))
    assert max(process.jobs for process in cluster.started) == 20
    assert all(process.ended for process in cluster.started)


def test_a_cluster_that_places_nothing_says_so(monkeypatch):
    monkeypatch.setattr(pools, "PLACEMENT_SECONDS", 0.05)
    cluster = Cluster(room=0)
    with pytest.raises(tropism.TropismError, match="has not placed a process"):
        results(cluster, range(2))
    assert all(process.ended for process in cluster.started)


def test_a_job_is_tried_three_times():
    cluster = Cluster(room=1)
    with pytest.raises(tropism.TropismError, match="lost 3 times: it ended"):
        results(cluster, ["crash"])
    assert len(cluster.started) == 3


@pytest.mark.parametrize(("own", "expected"), [(None, "false"), ("true", "true")])
def test_a_clusters_process_claims_no_gpu_memory_in_advance(own, expected, monkeypatch):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.setattr(os, "environ", {name: own} if own else {})
    prepare_process({}, [])
    assert os.environ == {name: expected}
