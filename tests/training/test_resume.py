"""A stopped run must come to the weights and the rows of one that was never stopped."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from shutil import copytree

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import tropism
from tests.support import (
    SMALL,
    Cue,
    Scripted,
    Spy,
    assert_same_arrays,
    assert_same_runs,
    resume,
    train,
)
from tropism import TropismError, TropismWarning
from tropism.drivers import action_log
from tropism.envs import shared_state
from tropism.storage.runs import RunFolder

TINY = tropism.PPO(network=SMALL, rollout_steps=100, epochs=2)
STEPS = 2400


class Walk(gym.Env):
    """Random in its start, its steps and its length, by generators of all three kinds."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)
    calls, fault_at, fault = 0, None, None

    def call(self):
        Walk.calls += 1
        if Walk.calls == Walk.fault_at:
            Walk.fault()

    def reset(self, *, seed=None, options=None):
        self.call()
        super().reset(seed=seed)
        if seed is not None:
            self.old, self.plain = np.random.RandomState(seed), random.Random(seed)
        self.x = self.np_random.normal()
        return [self.x], {}

    def step(self, action):
        self.call()
        self.x += action - 0.5 + self.old.normal()
        return [self.x], -abs(self.x), abs(self.x) > 3, self.plain.random() < 0.1, {"x": self.x}


@pytest.fixture(autouse=True)
def _no_fault(monkeypatch):
    monkeypatch.setattr(shared_state, "conflict", lambda *arguments: None)  # It would take calls.
    Walk.calls, Walk.fault_at = 0, None


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    train(Walk, TINY, STEPS, envs=3, out=out, eval_every=1000)
    return out


def stopped(out, call, fault, expected, **options):
    Walk.calls, Walk.fault_at, Walk.fault = 0, call, fault
    with pytest.raises(expected) as caught:
        train(Walk, TINY, STEPS, envs=3, out=out, eval_every=1000, **options)
    return caught.value


def broken():
    raise ConnectionError("the simulator went away")


@pytest.mark.parametrize("call", [5, *range(345, 357), 1800, 1801])
def test_an_exception_in_any_step_or_reset_leaves_a_run_that_resumes_exactly(whole, tmp_path, call):
    error = stopped(tmp_path, call, broken, ConnectionError)
    assert error.__notes__ == [f"The run is kept. To continue: tropism resume {tmp_path}"]
    assert_same_arrays(resume(tmp_path, env=Walk), tropism.load(whole))
    assert_same_runs(tmp_path, whole)


@pytest.mark.parametrize(
    ("number", "expected"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_takes_a_checkpoint_at_once(whole, tmp_path, number, expected, request):
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A shell may have ignored it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    usual = signal.getsignal(number)
    stopped(tmp_path, 500, lambda: signal.raise_signal(number), expected)
    assert signal.getsignal(number) == usual
    assert 400 < tropism.load(tmp_path).steps < 500
    resume(tmp_path, env=Walk)
    assert_same_runs(tmp_path, whole)


def test_a_run_that_is_stopped_after_every_step_resumes_exactly(tmp_path):
    settings = TINY.replace(rollout_steps=4)
    expected = train(Walk, settings, 30, envs=3, out=tmp_path / "whole")
    with pytest.warns(TropismWarning, match="learned nothing"):  # noqa: PT031
        agent = train(Walk, settings, 30, envs=3, out=tmp_path / "run", max_seconds=0)
        while agent.steps < expected.steps:
            agent = resume(tmp_path / "run", env=Walk, max_seconds=0)
    assert_same_runs(tmp_path / "run", tmp_path / "whole")


@pytest.fixture
def three_checkpoints(tmp_path):
    """A finished run whose older checkpoints lie before its last rows, as after a kill."""
    train(Walk, TINY, 1200, envs=3, out=tmp_path, eval_every=1000, callback=lambda row: True)
    resume(tmp_path, env=Walk, steps=STEPS, max_seconds=0)
    resume(tmp_path, env=Walk)
    return RunFolder(tmp_path).checkpoints()


def test_a_damaged_newest_checkpoint_falls_back(whole, tmp_path, three_checkpoints):
    assert [int(path.stem[5:]) for path in three_checkpoints] == [2400, 1203, 1200]
    three_checkpoints[0].write_bytes(three_checkpoints[0].read_bytes()[:-9])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 99')
    (tmp_path / "checkpoints" / ".step.partial").touch()
    with pytest.warns(TropismWarning, match=r"2400.* is damaged, so .*1203"):
        assert tropism.load(tmp_path).steps == 1203
    with pytest.warns(TropismWarning, match="is damaged"):
        resume(tmp_path, env=Walk)
    assert_same_runs(tmp_path, whole)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("name", ["checkpoints", "metrics.jsonl"])
def test_a_full_disk_loses_only_the_steps_since_the_last_checkpoint(whole, tmp_path, name):
    resource = pytest.importorskip("resource")
    train(Walk, TINY, STEPS, envs=3, out=tmp_path, eval_every=1000, callback=lambda row: True)
    written = (tmp_path / "metrics.jsonl").stat().st_size
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():  # Python ignores SIGXFSZ, so a write beyond this size fails as on a full disk.
        size = written + 10 if name == "metrics.jsonl" else 6000
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))

    Walk.calls, Walk.fault_at, Walk.fault = 0, 300, fill
    try:
        with pytest.raises(TropismError, match=r"Cannot write .*File too large"):
            resume(tmp_path, env=Walk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert tropism.load(tmp_path).steps == 1200
    resume(tmp_path, env=Walk)
    assert_same_runs(tmp_path, whole)


class Drifting(Scripted):
    """Its observations ignore the seed."""

    def __init__(self):
        super().__init__(lambda t: [random.SystemRandom().random()], length=None)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Drifting, "did not repeat"),
        (lambda: Scripted(length=None), "too long"),
        (lambda: VectorWrapper(SyncVectorEnv([lambda: Scripted(length=None)] * 2)), "vector"),
    ],
)
def test_episodes_that_cannot_be_replayed_end_as_truncated(env, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(action_log, "LONGEST_EPISODE", 0 if reason == "too long" else 99)
    with pytest.warns(TropismWarning, match="learned nothing"):
        train(env, Spy(), 16, envs=2, out=tmp_path, max_seconds=0)
    with pytest.warns(TropismWarning, match=reason) as caught:
        assert resume(tmp_path, env=env, algorithm=Spy()).steps == 16
    assert len(caught) == 1
    rows = Spy.take()
    assert np.flatnonzero(rows.truncated).tolist() == [0]
    assert np.flatnonzero(rows.first).tolist() == [0, 1]


def test_a_compiled_state_with_a_key_in_it_resumes_exactly(tmp_path):
    class Keyed(Cue):
        def reset(self, key):
            state, *rest = super().reset(key)
            return (key, state), *rest

        def step(self, state, action, key):
            after, observation, *rest = super().step(state[1], action, key)
            return (key, after), observation + jax.random.normal(state[0]), *rest

    train(Keyed(7), TINY, STEPS, envs=3, out=tmp_path / "whole")
    train(Keyed(7), TINY, STEPS, envs=3, out=tmp_path / "run", callback=lambda row: True)
    resume(tmp_path / "run", env=Keyed(7))
    assert_same_runs(tmp_path / "run", tmp_path / "whole")


def test_a_finished_run_is_only_loaded_unless_it_is_extended(tmp_path):
    options = {"envs": 3, "env_kwargs": {"max_episode_steps": 7}}
    train("CartPole-v1", TINY, 500, out=tmp_path, **options)
    assert resume(tmp_path).steps == 600
    with pytest.raises(TropismError, match=r"new total.*give 700"):
        resume(tmp_path, steps=100)
    extended = resume(tmp_path, steps="1.2k")
    assert_same_arrays(extended, train("CartPole-v1", TINY, 1200, **options))
    assert json.loads((tmp_path / "run.json").read_text())["steps"] == 1200


def test_what_the_folder_cannot_name_is_asked_for(whole, tmp_path):
    with pytest.raises(TropismError, match="does not name its environment"):
        resume(whole, steps=10_000)
    with pytest.raises(TropismError, match="where the agent has"):
        resume(whole, steps=10_000, env="CartPole-v1")
    with pytest.raises(TropismError, match="not a run folder"):
        resume(tmp_path / "nowhere")
    assert not list(tmp_path.iterdir())
    assert RunFolder(whole).describe()["steps"] == STEPS


class Prices:
    def get(self, key, default):
        return default


class Paid(Scripted):
    def __init__(self, prices=None, extra=0):
        super().__init__(pay=lambda action, t: (prices or {}).get((t,), 0) + extra)


def test_the_environments_arguments_come_back_unchanged_or_are_asked_for(tmp_path):
    def earned(folder, steps, **options):
        return resume(folder, env=Paid, algorithm=Spy(), steps=steps, **options).metrics["return"]

    def begin(folder, **kwargs):
        train(Paid, Spy(), 24, envs=1, out=folder, env_kwargs=kwargs)

    begin(tmp_path / "a", prices={(0,): 5})
    assert earned(tmp_path / "a", 48) == 5
    with pytest.warns(TropismWarning, match="did not repeat"):
        assert earned(tmp_path / "a", 72, env_kwargs={"extra": 1}) == 3
    assert earned(tmp_path / "a", 96) == 3
    begin(tmp_path / "b", extra=2, prices=Prices())
    with pytest.raises(TropismError, match="not plain data"):
        earned(tmp_path / "b", 48)
    assert earned(tmp_path / "b", 48, env_kwargs={"prices": Prices()}) == 6


def test_an_environment_may_change_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "case").mkdir()
    train(Scripted(pay=lambda action, t: os.chdir(tmp_path / "case") or 1), Spy(), 8, out="run")
    assert tropism.load(tmp_path / "run", algorithm=Spy()).steps == 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Only a forked child inherits handlers.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_the_simulator_still_ends_on_sigterm(tmp_path):
    def pay(action, t):
        fork = multiprocessing.get_context("fork")
        ready = fork.Event()
        child = fork.Process(target=lambda: (ready.set(), time.sleep(30)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        return child.exitcode

    assert train(Scripted(pay=pay), Spy(length=1), 1, out=tmp_path).metrics["reward"] == -15


def test_a_trained_checkpoint_is_never_taken_for_a_leftover(whole, tmp_path):
    kept = tmp_path / "checkpoints" / RunFolder(whole).checkpoints()[0].name
    tropism.load(whole).save(kept)
    with pytest.raises(TropismError, match="already holds a run"):
        train(Walk, TINY, 1, out=tmp_path)
    assert kept.exists()


def test_a_folder_has_one_writer(tmp_path):
    def intrude(row):
        with pytest.raises(TropismError, match=r"being written.*tropism resume"):
            resume(tmp_path, env=Walk)
        with pytest.raises(TropismError, match=r"already holds a run.*tropism resume"):
            train(Walk, TINY, 1, out=tmp_path)
        return True

    assert train(Walk, TINY, STEPS, envs=3, out=tmp_path, callback=intrude).steps == 1200


def test_the_own_loop_saves_itself_and_goes_on(tmp_path):
    def play(steps, **options):
        agent = tropism.Agent(Spy(), Walk.observation_space, Walk.action_space, **options)
        for _ in range(steps):
            agent.act([0.0])
            agent.observe([0.0], 1.0, False, False)
        return agent

    with play(1003, out=tmp_path), pytest.raises(TropismError, match="not closed"):
        play(0, out=tmp_path)
    Spy.take()
    agent = play(5, out=tmp_path, checkpoint_seconds=0)
    assert agent.steps == tropism.load(tmp_path, algorithm=Spy()).steps == 1008
    rows = Spy.take()
    assert (np.flatnonzero(rows.truncated), np.flatnonzero(rows.first)) == ([2], [3])
    assert [row["steps"] for row in RunFolder(tmp_path).rows()] == [1000]
    agent.close()
    assert len(os.listdir(tmp_path / "checkpoints")) == 3  # noqa: PTH208
    with pytest.raises(TropismError, match="or your own loop"):
        resume(tmp_path)
    with pytest.raises(TropismError, match="where the agent has"):
        tropism.Agent(Spy(), Walk.observation_space, gym.spaces.Discrete(3), out=tmp_path)


def test_files_and_lines_of_the_users_own_stay_and_change_nothing(whole, tmp_path):
    train(Walk, TINY, STEPS, envs=3, out=tmp_path, eval_every=1000, callback=lambda row: True)
    strays = [tmp_path / "checkpoints" / f"step-{x}.safetensors" for x in (1, 2, 3, "first")]
    for stray in strays:
        stray.write_bytes(RunFolder(tmp_path).checkpoints()[-1].read_bytes())
    file, own = tmp_path / "metrics.jsonl", ["# new pump", '{"steps": 0, "baseline": 2}', "5"]
    lost = '{"steps": 2400, "updates": 8}\n{"ste'
    file.write_text("\n".join([*own, file.read_text() + lost]))
    assert tropism.load(tmp_path).steps == 1200
    assert_same_arrays(resume(tmp_path, env=Walk), tropism.load(whole))
    assert all(stray.exists() for stray in strays)
    assert tropism.load(tmp_path).steps == STEPS
    lines = file.read_text().splitlines()
    assert (lines[:3], [json.loads(x)["steps"] for x in lines[3:]]) == (own, [1200, 2400])


def test_the_settings_in_run_json_are_those_that_resume_uses(whole, tmp_path):
    run, killed = tmp_path / "run", tmp_path / "killed"
    copytree(whole, run)
    changed = TINY.replace(learning_rate=1e-5)
    with pytest.warns(TropismWarning, match="is finished.*learning_rate"):
        resume(run, algorithm=changed)
    resume(run, env=Walk, algorithm=changed, steps=2700, callback=lambda _: copytree(run, killed))
    assert tropism.load(killed).steps == STEPS
    assert resume(killed, env=Walk).metrics["learning_rate"] == pytest.approx(1e-5)
    file = run / "run.json"
    file.write_text(file.read_text().replace("1e-05", "0.002"))
    assert resume(run, env=Walk, steps=3000).metrics["learning_rate"] == pytest.approx(0.002)
    file.write_text(file.read_text().replace('"learning_rate"', '"lerning_rate"'))
    with pytest.raises(TropismError, match=r"run\.json.*lerning_rate"):
        resume(run, env=Walk, steps=3300)


def test_an_agent_that_is_dropped_takes_a_last_checkpoint(tmp_path):
    agent = tropism.Agent(Spy(), Walk.observation_space, Walk.action_space, out=tmp_path)
    agent.act([0.0])
    agent.observe([0.0], 1.0, False, False)
    assert tropism.load(tmp_path, algorithm=Spy()).steps == 0
    del agent
    with tropism.Agent(Spy(), Walk.observation_space, Walk.action_space, out=tmp_path) as again:
        assert again.steps == 1


@pytest.mark.slow
def test_an_agent_that_is_open_at_exit_takes_a_last_checkpoint(tmp_path):
    program = """if True:
        import sys, gymnasium, tropism
        space = gymnasium.spaces.Discrete(2)
        agent = tropism.Agent(tropism.PPO(), space, space, out=sys.argv[1])
        agent.act(0)
        agent.observe(0, 1.0, False, False)
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert tropism.load(tmp_path).steps == 1
