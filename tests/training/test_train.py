import contextlib
import json
import random

import gymnasium as gym
import jax
import numpy as np
import pytest

import tropism
from tests.support import SMALL, Cue, Scripted, Spy, arrays, assert_same_arrays, train
from tropism import PPO, TropismError, TropismWarning

TINY = PPO(network=SMALL, rollout_steps=16, epochs=2)


@pytest.mark.parametrize(
    ("env", "envs"),
    [
        ("CartPole-v1", 8),
        ("gymnasium.envs.classic_control:CartPole-v1", 8),
        ("tests.support:Scripted", 8),
        (Scripted, 8),
        (Scripted(), 1),
        (lambda env=Scripted(): env, 1),  # noqa: B008
        (lambda: gym.make_vec("CartPole-v1", 3, "sync"), 3),
        ("tropism/CartPole-v1", 8),
        (Cue, 8),
    ],
)
def test_every_kind_of_environment_and_a_budget_that_rounds_up(env, envs):
    assert train(env, Spy(), 8 * envs + 1).steps == 16 * envs


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "CartPole"),
        ("tropism/CartPole", {}, "Did you mean 'tropism/CartPole-v1'"),
        ("nowhere:Plant-v0", {}, "Cannot import 'nowhere'"),
        ("CartPole-v1", {"env_kwargs": {"gravty": 1}}, "gravty"),
        (Scripted(), {"env_kwargs": {"length": 1}}, "id or a factory"),
        (Scripted(), {"envs": 4}, "holds 1"),
        (object(), {}, "not an environment"),
        ("tests/support.py:Scriptd", {}, "Did you mean 'Scripted'"),
        (lambda size: Scripted(), {}, "env_kwargs"),
        (gym.Env, {}, "has no observation_space"),
        (lambda: Scripted(pay=lambda action, t: np.nan), {}, "reward must be finite"),
        (Scripted, {"envs": 0}, "envs must be"),
        (Scripted, {"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_leave_no_folder(tmp_path, env, options, message):
    with pytest.raises(TropismError, match=message):
        train(env, Spy(), 8, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_only_the_environments_made_here_are_closed():
    closed = []

    class Closing(Scripted):
        def close(self):
            closed.append(self)

    held = Closing()
    train(held, Spy(), 8)
    train(lambda: held, Spy(), 8)
    assert not closed
    train(Closing, Spy(), 8, envs=2)
    assert len(closed) == 2


def test_a_run_folder(tmp_path):
    out, rows = tmp_path / "run", []
    options = {"out": out, "env_kwargs": {"max_episode_steps": 5}, "callback": rows.append}
    agent = train("CartPole-v1", TINY, 2000, **options)
    assert [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()] == rows
    assert [(row["steps"], row["return"]) for row in rows] == [(1024, 5), (2048, 5)]
    assert json.loads((out / "run.json").read_text())["settings"]["rollout_steps"] == 16
    with pytest.raises(TropismError, match="already holds a run"):
        train("CartPole-v1", TINY, 100, out=out)
    assert_same_arrays(tropism.load(out), agent)


def test_an_exception_in_the_environment_passes_through_and_leaves_the_agent(tmp_path):
    env = Scripted(pay=lambda action, t: 1 / (20 - len(env.actions)))
    with pytest.raises(ZeroDivisionError):
        train(env, TINY, 100, out=tmp_path)
    assert tropism.load(tmp_path).updates == 1


def test_a_callback_or_the_clock_stops_training():
    assert train(Scripted, Spy(), 10**6, callback=lambda row: True).steps == 1024
    assert train(Scripted, Spy(), 2048, callback=len).steps == 2048
    agent = train(Scripted(), Spy(), 10**6, max_seconds=1e-9)
    assert (agent.steps, agent.updates) == (1, 1)


def test_an_endless_episode_still_reports_progress(capsys):
    agent = tropism.train(Scripted(length=None), Spy(), steps=16)
    assert (agent.metrics["return"], agent.metrics["reward"]) == (None, 1)
    out, err = capsys.readouterr()
    assert not out
    assert "16/16  reward per step 1" in err


def test_a_schedule_binds_to_the_first_budget_and_holds(tmp_path):
    agent = train(Scripted(), TINY.replace(learning_rate=tropism.Linear(1e-2, 2e-3)), 32)
    assert agent.metrics["learning_rate"] == pytest.approx((6e-3 + 2e-3) / 2)
    agent.save(tmp_path / "agent.safetensors")
    agent = train(Scripted(), tropism.load(tmp_path / "agent.safetensors"), 1000)
    assert agent.algorithm.learning_rate == tropism.Linear(1e-2, 2e-3, 32)
    assert agent.metrics["learning_rate"] == pytest.approx(2e-3)


def test_a_schedule_given_on_loading_ends_with_the_next_budget(tmp_path):
    train(Scripted(), TINY, 32).save(tmp_path / "agent.safetensors")
    settings = TINY.replace(learning_rate=tropism.Linear(1e-2, 0))
    agent = train(Scripted(), tropism.load(tmp_path / "agent.safetensors", algorithm=settings), 96)
    assert agent.algorithm.learning_rate.steps == 128


@pytest.mark.parametrize("env", [Cue(), "CartPole-v1"])
def test_a_second_agent_compiles_nothing(env, tmp_path):
    events = []
    train(env, TINY, 300).save(tmp_path / "agent.safetensors")

    def listen(event, seconds, **details):
        events.extend([details] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        other = TINY.replace(learning_rate=0.1, discount=0.5, initial_std=1, entropy_weight=0)
        train(
            env, other, 3000, seed=1, out=tmp_path / "run", eval_episodes=0, checkpoint_seconds=0.01
        )
        train(env, tropism.load(tmp_path / "agent.safetensors"), 100)
        assert events == []
        jax.jit(lambda: 1)()
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_seed_fixes_the_weights_and_global_generators_are_untouched():
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    assert_same_arrays(*(train("CartPole-v1", TINY, 300, seed=3) for _ in range(2)))
    assert before == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


@pytest.mark.parametrize("env", [Cue(), "CartPole-v1"])
def test_an_update_that_is_not_finite_is_never_applied(env, tmp_path):
    train(env, TINY, 256).save(tmp_path / "good.safetensors")
    agent = tropism.load(tmp_path / "good.safetensors", algorithm=TINY.replace(learning_rate=1e30))
    before = arrays(agent)
    with pytest.warns(TropismWarning, match="skipped"):
        train(env, agent, 128)
    with pytest.raises(TropismError, match=r"in a row were not finite.*learning_rate"):
        train(env, agent, 10_000, out=tmp_path / "run")
    assert_same_arrays(before, agent)
    assert_same_arrays(before, tropism.load(tmp_path / "run"))


@pytest.mark.filterwarnings("ignore::tropism.TropismWarning")
def test_a_learning_rate_of_1000_leaves_finite_weights_and_legal_actions():
    agent = train("Pendulum-v1", TINY.replace(learning_rate=1e3), 1)
    with contextlib.suppress(TropismError):  # Whether its updates overflow is a matter of chance.
        train("Pendulum-v1", agent, 1000)
    assert all(np.isfinite(x).all() for x in arrays(agent).values())
    assert agent.policy()([1.0, 0.0, 0.0]) in agent.action_space


def test_another_environments_spaces_are_refused():
    agent = train(Scripted(), Spy(), 8)
    for call in (lambda: train("CartPole-v1", agent, 8), lambda: tropism.evaluate(agent, Cue())):
        with pytest.raises(TropismError, match="where the agent has observation"):
            call()
