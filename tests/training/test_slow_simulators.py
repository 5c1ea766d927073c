"""With a slow simulator, compiling overlaps the first rollout, and `train` advises workers."""

import threading

import jax
import pytest

import tropism
from tests.support import Scripted, assert_same_arrays, train
from tropism.drivers import host
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.training import worker_advice
from tropism.training.worker_advice import WorkerAdvisor, best_workers


@pytest.mark.parametrize(
    ("simulating", "busy", "cores", "expected"),
    [
        (99, 1.0, 2, (2, 100 / 50.5)),
        (99, 1.0, 1, (1, 1.0)),
        (99, 0.0, 1, (8, 100 / (1 + 99 / 8))),
        (99, 1.0, 6, (8, 100 / 17.5)),
        (0.1, 1.0, 8, (1, 1.0)),
    ],
)
def test_the_speedup_follows_amdahls_law(simulating, busy, cores, expected):
    found = best_workers(simulating, 1.0, 0, busy=busy, envs=8, cores=cores)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(("simulating", "advised"), [(10.0, "workers=4"), (0.1, None)])
def test_advice_comes_once_and_ignores_the_first_row(simulating, advised, monkeypatch):
    clock = iter([50.0, 61.0])
    monkeypatch.setattr(worker_advice, "_cpu_seconds", lambda: next(clock))
    monkeypatch.setattr(worker_advice, "available_cores", lambda: 4)
    advisor, times = WorkerAdvisor((128, 8)), {"environment": simulating}
    rows = [MetricsAccumulator(1024, seconds=simulating + x, times=times) for x in (900, 1, 1)]
    first, second, third = map(advisor.add, rows)
    assert first is third is None
    assert second is None if advised is None else advised in second


def test_train_prints_it_with_the_progress(capsys, monkeypatch):
    monkeypatch.setattr(WorkerAdvisor, "add", lambda self, row: "Use workers.")
    settings = tropism.PPO(network=tropism.Network((3,)), rollout_steps=4, epochs=1)
    for progress in (False, True):
        tropism.train(Scripted, settings, steps=8, envs=2, progress=progress)
        assert ("Use workers." in capsys.readouterr().err) == progress


def test_the_update_is_compiled_once_in_another_thread(monkeypatch):
    threads = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration") and "try_update" in fun_name:
            threads.append(threading.current_thread())

    settings = tropism.PPO(network=tropism.Network((5,)), rollout_steps=4, epochs=1)
    with monkeypatch.context() as patch:
        patch.setattr(host, "_SLOW_ROLLOUT_SECONDS", 0.0)
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            ahead = train(Scripted, settings, 16, envs=2)
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
    assert len(threads) == 1
    assert threads[0] is not threading.main_thread()
    assert_same_arrays(ahead, train(Scripted, settings, 16, envs=2))
