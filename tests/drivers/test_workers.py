"""Workers as local processes. tests/engines has them on Ray."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import applied_tasks  # noqa: F401
import equinox as eqx
import gymnasium as gym
import numpy as np
import psutil
import pytest

import tropism
from tests.support import (
    SMALL,
    Faulty,
    Scripted,
    Spy,
    assert_same_arrays,
    assert_same_runs,
    resume,
    timeless,
    train,
)
from tropism import TropismError, TropismWarning
from tropism.drivers import distributed, worker_group
from tropism.storage.runs import RunFolder

slow = pytest.mark.slow
TINY = tropism.PPO(learning_rate=1e-3, network=SMALL, rollout_steps=16, epochs=2)
pytestmark = pytest.mark.usefixtures("no_process_is_left")


@slow
def test_the_rows_are_those_of_a_run_without_workers():
    """With an id that is registered here alone, and environments that do not divide evenly."""
    rows = [], []
    for found, workers in zip(rows, (0, 2), strict=True):
        options = {"envs": 3, "workers": workers, "callback": found.append}
        train("applied/Inventory-v0", Spy(length=120), 1000, **options)
        found.append([Spy.seen[-1].action.tolist(), Spy.seen[-1].mask.tolist()])
    assert rows[1][0].pop("restarts") == 0
    assert timeless(rows[1][:1]) == [pytest.approx(timeless(rows[0][:1])[0])]
    assert rows[0][0]["episodes"] == 18
    assert rows[1][-1] == rows[0][-1]


@slow
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.long
def test_a_run_stopped_amid_a_rollout_resumes_to_the_same_bits(overlap, tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "_SLICE_SECONDS", 0.0)
    settings = TINY.replace(network=SMALL.replace(recurrent="gru", recurrent_size=4))
    options = {"envs": 3, "workers": 2, "overlap": overlap, "eval_episodes": 2}
    train("CartPole-v1", settings, 192, out=tmp_path / "whole", **options)
    receive, signals = distributed.DistributedDriver._receive, []

    def interrupted(driver, shard):
        receive(driver, shard)
        if driver._learner.updates >= 2 and shard.batch is not None and not signals:
            signals.append(signal.raise_signal(signal.SIGINT))

    with monkeypatch.context() as patch:
        patch.setattr(distributed.DistributedDriver, "_receive", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train("CartPole-v1", settings, 192, out=tmp_path / "parts", **options)
    assert 96 < tropism.load(tmp_path / "parts").steps < 192
    resume(tmp_path / "parts")
    assert_same_runs(tmp_path / "whole", tmp_path / "parts")
    assert "evaluation" in RunFolder(tmp_path / "parts").rows()[-1]


class Counting(Spy):
    """After n updates its policy takes action 1 with the logit n."""

    def update(self, state, trajectory, key):

        bias = state.head.output.bias + np.array([0, 1], "f")
        state = eqx.tree_at(lambda x: x.head.output.bias, state, bias)
        return super().update(state, trajectory, key)


@slow
@pytest.mark.parametrize(("overlap", "versions"), [(False, [0, 1, 2, 3]), (True, [0, 0, 1, 2])])
def test_overlap_is_exactly_one_update_stale(overlap, versions):
    env = Scripted(observe=lambda t: [0.0])
    train(env, Counting(length=4), 32, envs=2, workers=1, overlap=overlap)
    rows = Spy.take()
    chance = np.exp(rows.log_prob) * (2 * rows.action[:, 0] - 1) + 1 - rows.action[:, 0]
    np.testing.assert_allclose(np.log(chance / (1 - chance)), np.repeat(versions, 4), atol=1e-3)


@slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "environment [01] raised OSError: the solver broke"),
        ("exit", "worker [01] was lost: its process ended with status 3"),
        ("hang", "took over step_seconds=1"),
        ("freeze", "did not answer"),
    ],
)
@pytest.mark.long
def test_after_a_fault_the_episode_is_cut_and_training_goes_on(
    fault, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker_group, "_MARGIN_SECONDS", 2.0)
    monkeypatch.setattr(distributed, "_SLICE_SECONDS", 0.0)
    env = Faulty(fault, tmp_path / "once", at=3)
    with pytest.warns(TropismWarning, match=message):
        agent = train(env, Spy(length=8), 32, envs=2, workers=2, step_seconds=1)
    assert (agent.steps, agent.metrics["restarts"]) == (32, 1)
    seen, columns = Spy.seen, []
    for env_index in (0, 1):
        Spy.seen = seen
        columns.append(Spy.take(env_index))
    harmed, whole = sorted(columns, key=lambda rows: -rows.truncated[2].astype(int))
    assert harmed.observation["observation"][:, 0].tolist() == [0, 1, 2, *[0, 1, 2, 3, 4] * 3][:16]
    assert np.flatnonzero(harmed.truncated).tolist() == [2, 7, 12]
    assert np.flatnonzero(harmed.first).tolist() == [0, 3, 8, 13]
    assert np.flatnonzero(whole.truncated).tolist() == [4, 9, 14]
    assert agent.metrics["length"] == 5


@slow
@pytest.mark.long
def test_an_outage_is_waited_out_and_every_seed_fits_32_bits(tmp_path):
    class Served(Scripted):
        def reset(self, *, seed=None, options=None):
            np.random.RandomState(seed)
            return super().reset(seed=seed)

        def step(self, action):
            if not (down := tmp_path / "down").exists():
                down.touch()
                os._exit(3)
            if not (again := tmp_path / "again").exists():
                again.touch()
            if time.time() < again.stat().st_mtime + 1:
                raise ConnectionError
            return super().step(action)

    with pytest.warns(TropismWarning, match="restarts"):
        agent = train(Served, Spy(), 32, envs=4, workers=1)
    assert (agent.steps, agent.metrics["restarts"]) == (32, 3)


@slow
def test_restarts_are_bounded_and_the_run_is_kept(tmp_path):
    env = Faulty("raise", None, at=3)
    with (
        pytest.warns(TropismWarning, match="restarts") as warned,
        pytest.raises(TropismError, match=r"(?s)max_restarts=2.*Traceback.*the solver broke"),
    ):
        train(env, TINY, 1000, envs=1, workers=1, max_restarts=2, out=tmp_path)
    assert len(warned) == 2
    with warnings.catch_warnings(action="ignore"):
        assert resume(tmp_path, env=Scripted(), steps=32, workers=0).updates == 2


@slow
@pytest.mark.long
def test_a_bad_value_is_an_error_that_counts_environments_over_all_workers():
    class Second(Scripted):
        def reset(self, *, seed=None, options=None):
            self.pay = lambda action, t, odd=seed != first: np.nan if odd else 0.0
            return super().reset(seed=seed)

    first = tropism.Agent(TINY, Scripted().observation_space, Scripted().action_space)
    first = first._core.learner.env_seed()
    with pytest.raises(TropismError, match=r"environment 1\b.*reward must be finite"):
        train(lambda: Second(length=99), TINY, 64, envs=2, workers=2)


@slow
@pytest.mark.long
def test_a_time_limit_learns_from_the_part_of_a_rollout():
    env = Scripted(pay=lambda action, t: time.sleep(0.05) or 1.0)
    agent = train(env, Spy(length=10_000), 20_000, envs=2, workers=2, max_seconds=0)
    assert 0 < agent.steps == Spy.seen[-1].valid.sum() < 100


@slow
@pytest.mark.long
def test_a_killed_learner_leaves_no_worker_and_resumes(tmp_path):
    (tmp_path / "script.py").write_text(
        "import tropism\n"
        "from tests.drivers.test_workers import TINY\n"
        "tropism.train('CartPole-v1', TINY, steps=10**7, envs=2, workers=2, out='run',\n"
        "    eval_episodes=0, checkpoint_seconds=0, callback=lambda row: print(flush=True))"
    )
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, env=variables) as learner:
        learner.stdout.readline()
        workers = psutil.Process(learner.pid).children()
        learner.kill()
    assert len(workers) == 2
    alive = psutil.wait_procs(workers, timeout=20)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    whole = train("CartPole-v1", TINY, 2048, envs=2, workers=2)
    assert_same_arrays(resume(tmp_path / "run", steps=2048), whole)


def test_what_cannot_be_sent_says_what_to_do():
    env = gym.make("CartPole-v1")
    env.unwrapped.lock = threading.Lock()
    with pytest.raises(TropismError, match=r"cannot be sent.*a function that makes"):
        train(env, TINY, 64, workers=2)


@slow
@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Cartpole-v1", "Did you mean"),
        (lambda: gym.make_vec("CartPole-v1", 2), "cannot be a vector"),
        (lambda: os._exit(3), "could not start"),
    ],
)
@pytest.mark.long
def test_a_worker_that_cannot_start_says_why(env, message):
    with pytest.raises(TropismError, match=message):
        train(env, TINY, 64, workers=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "at least 0"),
        ({"workers": 3, "envs": 2}, "Raise envs"),
        ({"cluster": "ray"}, "Add workers"),
        ({"overlap": True}, "Add workers"),
        ({"workers": 2, "cluster": "dask"}, "cluster must be"),
        ({"cluster": "Spark"}, "train_many or tune"),
        ({"workers": 2, "cluster": "local[4]"}, "train_many or tune"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(TropismError, match=message):
        train("CartPole-v1", TINY, 64, **options)


def test_an_address_in_a_folder_is_not_contacted(tmp_path):
    train("CartPole-v1", TINY, 128, out=tmp_path, eval_episodes=0)
    run = RunFolder(tmp_path)
    run.write_description({**run.describe(), "staffing": {"workers": 2, "cluster": "head:6379"}})
    with pytest.raises(TropismError, match=r"tropism resume .* --cluster head:6379"):
        resume(tmp_path, steps=256)
