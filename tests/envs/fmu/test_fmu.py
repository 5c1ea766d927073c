"""Environments of real FMUs, against the closed form of their equation."""

import ctypes
import json
import math
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.c_support import needs_a_compiler
from tests.support import SMALL, assert_same_arrays

pytest.importorskip("fmpy")
from tests.envs.fmu.build import build, copy_heater

pytestmark = needs_a_compiler
QUICK = tropism.PPO(network=SMALL, rollout_steps=16, epochs=2)
TRACK = {"actions": ["u"], "reward": "-abs(plant.x - 1)"}


@pytest.fixture(scope="module", params=[2, 3], ids=["FMI 2", "FMI 3"])
def fmu(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("fmu") / "lag.fmu", request.param)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fmu") / "lag.fmu", 3)


def play(env, action, seed=0):
    steps = [env.reset(seed=seed)]
    while len(steps) == 1 or not any(steps[-1][2:4]):
        steps.append(env.step(action))
    return steps[1:]


def lag(target, time, tau=2.0, start=0.0):
    return target + (start - target) * math.exp(-time / tau)


def test_spaces_units_and_timing_come_from_the_model_description(fmu):
    env = tropism.from_fmu(fmu, actions=["u", "gear", "on"], reward=lambda x: x["time"])
    assert env.observation_space == spaces.Dict(
        {"plant.x": spaces.Box(-50, np.inf, (), np.float64)}
    )
    assert list(env.action_space.items()) == [
        ("u", spaces.Box(-1, 3, (), np.float64)),
        ("gear", spaces.Discrete(3, start=1)),
        ("on", spaces.Discrete(2)),
    ]
    assert env.metadata["units"] == {"observation.plant.x": "K", "action.u": "V"}
    steps = play(env, {"u": 0.5, "gear": np.int64(3), "on": 1})
    assert [x[1] for x in steps] == [10.5 + 0.5 * i for i in range(10)]
    assert [x[0]["plant.x"] for x in steps] == pytest.approx(
        [lag(1.5, 0.5 * i) for i in range(1, 11)]
    )
    assert [x[2:4] for x in steps] == [(False, False)] * 9 + [(False, True)]
    assert play(env, {"u": 0.5, "gear": 3, "on": 0})[-1][0] == {"plant.x": 0}
    report = tropism.check(env, steps=100)
    assert not report.errors
    assert "in K" in str(report)
    assert "Copies can run in one process: yes" in str(report)


def test_parameters_signals_and_formulas(fmu):
    env = tropism.from_fmu(
        fmu,
        actions={"u": (0, 1)},
        observations=["load", "steps", "time", "der(z[1])"],
        reward="-(der(z[1]) - 2 * u)^2 * 2 + (1 if 1 < steps <= 2 and on == true else 0)",
        parameters={"plant.tau": 1e-9, "plant": {"x": 4}},
        inputs={"load": "time - 10"},
        terminated='"plant.x" > 3.5',
        info={"effort": lambda x: x["u"] ** 2},
        step_size=1,
        horizon=100,
    )
    assert env.reset(seed=0)[0] == {"load": 0, "steps": 0, "time": 10, "der(z[1])": 8}
    steps = play(env, {"u": 1})
    assert [x[1] for x in steps] == [0, -7, -32, -72]  # The load of a step is that of its start.
    assert (steps[0][0]["load"], steps[-1][2:]) == (
        1,
        (True, False, {"effort": 1, "solver_failed": False}),
    )


def test_arrays(one):
    env = tropism.from_fmu(
        one, actions=["pair"], observations=["sums"], reward=lambda x: x["sums"][1]
    )
    assert env.action_space["pair"] == spaces.Box(0, 1, (2,), np.float64)
    observation, reward, *_ = play(env, {"pair": np.array([1, 0.25])})[-1]
    assert (observation["sums"].tolist(), reward) == ([10, 2.5], 2.5)


def test_a_range_is_drawn_for_each_episode_from_its_seed(one):
    env = tropism.from_fmu(one, **TRACK, parameters={"plant.x": [2, 3]})
    starts = [env.reset(seed=seed)[0]["plant.x"] for seed in [0, 1, 2, 0]]
    assert all(2 <= x <= 3 for x in starts)
    assert len(set(starts)) == 3


def test_a_state_is_set_through_its_alias_and_a_value_with_no_effect_is_refused(tmp_path):
    env = tropism.from_fmu(build(tmp_path / "lag.fmu", 2), **TRACK)
    assert env(height=3).reset()[0] == {"plant.x": 3}
    with pytest.raises(tropism.TropismError, match="only as a guess"):
        env(**{"der(z[1])": 3}).reset()


def test_parameters_are_what_env_kwargs_sweep_and_randomize_vary(fmu):
    env = tropism.from_fmu(fmu, actions=["u"], observations=["plant.tau"], reward="plant.x")
    taus, seen = [1.0, 4.0], set()

    def rule(observation):
        return {"u": 1.0}

    expected = [sum(lag(1, 0.5 * i, tau) for i in range(1, 11)) for tau in taus]
    swept = tropism.sweep({"rule": rule}, env, {"plant.tau": taus}, episodes=2)
    for tau, wanted in zip(taus, expected, strict=True):
        result = tropism.evaluate(rule, env, episodes=1, env_kwargs={"plant.tau": tau})
        assert result.mean == pytest.approx(wanted)
        assert f"{wanted:.4f}" in str(swept)
    env = tropism.from_fmu(fmu, actions=["u"], reward=lambda x: seen.add(x["plant.tau"]) or 0.0)
    options = {"steps": 128, "envs": 2, "progress": False, "eval_episodes": 0}
    tropism.train(env, QUICK, randomize={"plant.tau": (5, 6)}, **options)
    assert len(seen) > 10
    assert all(5 <= tau <= 6 for tau in seen)


@pytest.mark.parametrize("fault", ["fail_above", "nan_above"])
def test_a_solver_that_fails_cuts_one_episode(fmu, fault, tmp_path):
    file = shutil.copy(fmu, tmp_path)  # The warning comes once for each file.
    task = {"actions": ["u"], "reward": "plant.x", "info": {"cost": "u"}, "failure_reward": -3}
    env = tropism.from_fmu(file, **task, parameters={fault: 0.5})
    cause = "no convergence" if fault == "fail_above" else "plant.x became nan"
    with pytest.warns(tropism.TropismWarning, match=f"failed at time 11: .*{cause}"):
        *good, last = play(env, {"u": 1})
    assert len(good) == 2
    assert last == (good[-1][0], -24, False, True, {"cost": 8, "solver_failed": True})
    assert len(play(env, {"u": 0.4})) == 10
    with pytest.warns(tropism.TropismWarning, match="solver failed in .* of the last episodes"):
        agent = tropism.train(env, QUICK, steps=256, envs=2, progress=False, eval_episodes=0)
    assert 0 < agent.metrics["info/solver_failed"] <= 1


@pytest.mark.filterwarnings("ignore:The solver of")
def test_breaking_the_solver_at_once_on_the_setpoint_does_not_pay(one):
    """The load pushes x away from 0, at a cost that a shorter episode would avoid."""
    drift = {"load": -0.5, "fail_above": 0.3}
    env = tropism.from_fmu(one, actions=["u"], reward="-abs(plant.x)", parameters=drift)
    policies = {"idle": lambda _: {"u": 0.0}, "crash": lambda _: {"u": 3.0}}
    with pytest.warns(tropism.TropismWarning, match="of crash .* solver failed in 2 of 2 episodes"):
        result = tropism.compare(policies, env, episodes=2)
    assert result["crash"].lengths.tolist() == [1, 1]
    assert result["crash"].mean <= 10 * lag(-0.5, 5) < result["idle"].mean
    assert "the solver failed in 2 of 2" in str(result["crash"])


def test_an_fmu_that_never_takes_a_step_or_cannot_start_is_an_error(fmu, tmp_path):
    env = tropism.from_fmu(shutil.copy(fmu, tmp_path), **TRACK)
    with pytest.raises(tropism.TropismError, match=r"'plant.tau': 0.*tau must not be zero"):
        env(**{"plant.tau": 0}).reset()
    with pytest.raises(tropism.TropismError, match="No first step"), pytest.warns(match="solver"):
        tropism.train(env, QUICK, steps=1000, env_kwargs={"fail_above": -9}, progress=False)


def test_a_model_that_asks_to_end_terminates_its_episode(fmu):
    steps = play(tropism.from_fmu(fmu, **TRACK, parameters={"stop_above": 0.5}), {"u": 1})
    assert (len(steps), *steps[-1][2:]) == (3, True, False, {"solver_failed": False})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": ["plant.X"]}, r"observations names 'plant.X'.*Did you mean 'plant.x'"),
        ({"actions": ["gaer"]}, "Did you mean 'gear'"),
        ({"actions": ["plant.tau"]}, "causality is parameter.*inputs are: u, load, gear, on"),
        ({"actions": ["load"]}, "no min and max"),
        ({"actions": {"u": (0, 5)}}, "from -1 to 3 V"),
        ({"actions": {"u": (1, 0)}}, r"must be \(low, high\)"),
        ({"actions": {"u": [0, 1, 2]}}, "needs bounds"),
        ({"reward": "-abs(plant.y)"}, "reward names 'plant.y'.*Did you mean 'plant.x'"),
        ({"reward": "0,5 * u"}, "decimal point"),
        ({"reward": "__import__('os').system('true')"}, "cannot contain"),
        ({"reward": "u.__class__"}, "no variable"),
        ({"reward": "u +"}, "cannot be read as a formula"),
        ({"reward": "sums"}, "uses the array sums"),
        ({"parameters": {"plant.tua": 1}}, "Did you mean 'plant.tau'"),
        ({"parameters": {"plant.tau": -1}}, "from 0 to 100 s"),
        ({"parameters": {"plant.tau": "1,5"}}, "must be made of numbers"),
        ({"parameters": {"gear": 1.5}}, "must be whole"),
        ({"parameters": {"steps": 1}}, "cannot be set"),
        ({"parameters": {"u": 1}}, "is an action"),
        ({"step_size": 0}, "step_size"),
    ],
)
def test_a_mistake_is_named(one, changes, message):
    with pytest.raises(tropism.TropismError, match=message):
        tropism.from_fmu(one, **TRACK | changes)


def test_a_mistake_that_shows_only_in_a_step_is_named(one):
    for reward, message in (
        (lambda x: x["lod"], "Did you mean 'load'"),
        ("1 / load", "at time 10.5"),
        (lambda x: None, "reward must be a number"),
    ):
        with pytest.raises(tropism.TropismError, match=message):
            play(tropism.from_fmu(one, actions=["u"], reward=reward), {"u": 0})


def test_a_file_that_cannot_run_here_is_named(tmp_path, monkeypatch):
    (tmp_path / "text.fmu").write_text("no archive")
    files = {
        tmp_path / "text.fmu": "cannot be read as an FMU",
        tmp_path / "absent.fmu": "No such file",
        build(tmp_path / "me.fmu", 2, kind="ModelExchange"): "model exchange only",
        build(tmp_path / "other.fmu", 2, platform="win32"): "only for: win32",
        build(tmp_path / "fixed.fmu", 3, attributes='fixedInternalStepSize="0.2"'): "multiple",
    }
    for file, message in files.items():
        with pytest.raises(tropism.TropismError, match=message):
            tropism.from_fmu(file, **TRACK)
    monkeypatch.setitem(sys.modules, "fmpy", None)
    with pytest.raises(tropism.TropismError, match=r"\.\[fmu\]"):
        tropism.from_fmu(file, **TRACK)


def test_instances_that_share_state_without_saying_so_are_noticed(tmp_path):
    env = tropism.from_fmu(build(tmp_path / "lag.fmu", 2, "-DGLOBAL"), **TRACK)
    with pytest.warns(tropism.TropismWarning, match="share state.*envs=1"):
        tropism.train(env, QUICK, steps=32, progress=False, eval_episodes=0)


@pytest.mark.slow
def test_a_unit_that_allows_one_instance_runs_on_workers(one, tmp_path):
    attributes = 'canBeInstantiatedOnlyOncePerProcess="true"'
    env = tropism.from_fmu(
        build(tmp_path / "lag.fmu", 3, "-DGLOBAL", attributes=attributes), **TRACK
    )
    options = {"steps": 128, "envs": 2, "progress": False, "eval_episodes": 0}
    agent = tropism.train(env, QUICK, out=tmp_path / "run", **options)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["staffing"]["workers"] == 2
    ordinary = tropism.from_fmu(one, **TRACK)
    assert_same_arrays(agent, tropism.train(ordinary, QUICK, workers=2, **options))
    results = [tropism.evaluate(agent, x, episodes=3).mean for x in (env, ordinary)]
    assert results[0] == results[1]
    env.reset()
    with pytest.raises(tropism.TropismError, match="allows one instance"):
        env().reset()


def test_a_run_resumes_exactly_and_a_changed_file_is_noticed(fmu, tmp_path):
    env = tropism.from_fmu(file := shutil.copy(fmu, tmp_path), **TRACK, parameters={"load": (0, 1)})
    settings, options = QUICK.replace(learning_rate=1e-3), {"envs": 2, "progress": False}
    whole = tropism.train(env, settings, steps=2048, eval_episodes=0, **options)
    tropism.train(env, settings, steps=1024, eval_episodes=0, out=tmp_path / "run", **options)
    assert_same_arrays(whole, tropism.resume(tmp_path / "run", env=env, steps=2048, progress=False))
    pickled = pickle.dumps(env)
    build(Path(file), 2, "-O1")
    with pytest.raises(tropism.TropismError, match="has changed"):
        pickle.loads(pickled)


def test_the_command_line(one, tmp_path, monkeypatch, capsys):
    from tropism.cli import main

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tropism", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return bool(ended.value.code), "".join(capsys.readouterr()) + str(ended.value.code)

    monkeypatch.chdir(tmp_path)
    shutil.copy(one, "my plant.fmu")
    assert "needs a settings file my plant.toml" in run("train", "my plant.fmu")[1]
    text = 'steps = 256\r\nrollout_steps = 8\r\n[fmu]\r\nreward = "-abs(plant.x - 1)"\r\n'
    settings = Path("my plant.toml")
    settings.write_text(text + "horizont = 5", "utf-8-sig")
    assert "Did you mean 'horizon'" in run("check", "my plant.fmu")[1]
    settings.write_text(text + "actions = {u = [0, 2]}\r\nparameters.plant.tau = 3", "utf-8-sig")
    train = "train", "my plant.fmu", "--out", "run", "--env-arg", "plant.x=1", "--config"
    assert "beside" in run(*train, shutil.copy(settings, "other.toml"))[1]
    code, printed = run(*train, str(settings))
    assert (code, "Trained for 256 steps" in printed) == (0, True), printed
    code, printed = run("evaluate", "run")  # An FMU is code, so a run folder cannot have it loaded.
    assert (code, "--env 'my plant.fmu'" in printed) == (1, True)
    assert run("evaluate", "run", "--env", "my plant.fmu", "--episodes", "2")[0] == 0
    settings.write_text(settings.read_text("utf-8-sig").replace("- 1)", "- 2)"))
    for command in ["evaluate", "--episodes", "1"], ["resume", "--steps", "300"]:
        with pytest.warns(tropism.TropismWarning) as caught:
            run(*command, "run", "--env", "my plant.fmu")
        assert re.search(r"have changed.*x - 1\).*Now.*x - 2\)", str(caught[0].message))
    assert run("export", "run", "--out", "policy.c")[0] == 0
    assert "float plant_x;" in Path("policy.h").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_a_policy_beats_a_tuned_pi_controller_on_a_modelica_plant(tmp_path, monkeypatch):
    from fmu import heater

    copy_heater(tmp_path)
    monkeypatch.chdir(tmp_path)
    agent = tropism.train("Heater.fmu", tropism.PPO(), steps=50_000, progress=False)
    untrained = tropism.Agent(tropism.PPO(), agent.observation_space, agent.action_space)
    policies = {"agent": agent, "pi": heater.PI(), "untrained": untrained}
    result = tropism.compare(policies, "Heater.fmu", episodes=50)
    assert result.difference("agent", "pi").low > 0
    assert result.difference("untrained", "pi").high < 0


@pytest.mark.slow
@pytest.mark.long
def test_openmodelicas_instances_are_reused_without_a_trace_and_print_nothing(tmp_path, capfd):
    """A new instance for each episode would use up the process's thread-local storage."""
    copy_heater(tmp_path)
    env, power = (
        tropism.from_fmu(tmp_path / "Heater.fmu", reward="outlet", step_size=5, horizon=3),
        {"power": 9e3},
    )
    first = play(env, power)
    assert play(env(mass=5), power) != first
    for _ in range(1100):
        assert play(env, power) == first
    assert ctypes.CDLL(None).pthread_key_create(ctypes.byref(ctypes.c_uint()), None) == 0
    assert capfd.readouterr() == ("", "")
