import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from applied_tasks import Inventory  # noqa: F401

import tropism
from tests.support import SMALL, TWO, UNIT, Cue, Scripted, Tangle, assert_same_arrays, resume, train
from tests.training.test_selection import FALL, PEAK, STEPS, Lever, Staged
from tropism import PPO, TropismError, TropismWarning
from tropism.envs.host import EnvList
from tropism.experiments import scoring
from tropism.storage.run_group import RunGroup
from tropism.storage.runs import RunFolder

TINY = PPO(network=SMALL, rollout_steps=8, epochs=2, minibatch_size=16)
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
pytestmark = pytest.mark.usefixtures("no_process_is_left")


def many(env, settings, steps, **options):
    return tropism.train_many(env, settings, steps=steps, progress=False, **options)


@pytest.mark.parametrize(
    "settings",
    [
        TINY,
        pytest.param(
            tropism.DQN(
                network=SMALL,
                bins=3,
                warmup_steps=24,
                update_every=24,
                gradient_steps=6,
                priority_exponent=0.5,
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ppo", "dqn"],
)
def test_each_vectorised_run_is_the_run_alone_and_resumes(settings, tmp_path):
    both = [settings, settings.replace(learning_rate=0.01)]
    agents = many(Tangle(), both, 72, seeds=[3, 1], envs=3, out=tmp_path, eval_episodes=1)
    assert [x.label.split(", ")[1][:14] for x in agents.summaries] == ["learning_rate="] * 2
    assert agents.summaries[1].scores[0] == tropism.evaluate(agents[2], Tangle(), episodes=1).mean
    assert_same_arrays(agents[2], train(Tangle(), both[1], 72, seed=3, envs=3), **CLOSE)
    with pytest.raises(AssertionError):
        assert_same_arrays(agents[2], agents[3], **CLOSE)

    folder = tmp_path / "settings-0-seed-1"
    assert RunFolder(folder).rows() == [agents[1].metrics]
    assert_same_arrays(tropism.load(folder), agents[1])
    longer = train(Tangle(), settings, 120, seed=1, envs=3)
    assert_same_arrays(resume(folder, env=Tangle(), steps=120), longer, **CLOSE)
    with pytest.raises(TropismError, match="holds a run"):
        many(Tangle(), both, 72, seeds=2, out=tmp_path)


class CompiledLever(eqx.Module):
    """Five steps, each of which pays 1 for action 1."""

    observation_space, action_space = UNIT, TWO

    def reset(self, key):
        return 0, jnp.zeros(1), {}

    def step(self, t, action, key):
        return t + 1, jnp.zeros(1), 1.0 * action, False, t == 4, {}


@pytest.mark.parametrize(
    ("env", "episodes", "kept"),
    [
        (CompiledLever(), 10, True),
        (CompiledLever(), 0, False),
        pytest.param(Lever, 10, False, marks=pytest.mark.slow),
        pytest.param(Lever, 10, True, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
@pytest.mark.long
def test_a_run_that_collapses_hands_over_its_good_policy(env, episodes, kept, tmp_path):
    both = [Staged(turn=FALL), Staged(turn=1e9)]
    options = {"seeds": 1, "envs": 1, "eval_episodes": episodes, "processes": 1}
    with pytest.warns(TropismWarning, match="Seed 0 of Staged, turn=8000.0: .* far below its peak"):
        agents = many(env, both, STEPS, out=tmp_path if kept else None, **options)
    assert [x.scores[0] for x in agents.summaries] == pytest.approx([5, 5], abs=0.1)
    assert agents[1].selection.steps == STEPS
    folder, fallen = tmp_path / "settings-0-seed-0", [agents[0]]
    if kept:
        fallen += [tropism.load(folder, algorithm=both[0])]
        assert tropism.load(RunFolder(folder).best, algorithm=both[0]).policy()([0.0]) == 1
    for agent in fallen:
        assert agent.selection.steps in PEAK
        assert (agent.steps, agent.policy()([0.0]), agent.policy(last=True)([0.0])) == (STEPS, 1, 0)


def test_the_agents_survive_an_interruption(monkeypatch):
    def interrupt(bar, steps):
        raise KeyboardInterrupt

    monkeypatch.setattr("tropism.metrics.progress.ProgressBar.advance", interrupt)
    with pytest.raises(KeyboardInterrupt, match=r"error\.agents") as caught:
        many(CompiledLever(), Staged(first=9.0), STEPS, seeds=2, envs=1)
    assert [(x.steps, x.policy()([0.0])) for x in caught.value.agents] == [(1000, 1)] * 2


def test_a_long_episode_is_scored_whole_and_a_cut_one_is_named(monkeypatch):
    agent = tropism.Agent(Staged(), UNIT, TWO)
    costly = Scripted(lambda t: [0.0], lambda a, t: 0.01 - 1000 * (t == 11_999), length=12_000)
    assert scoring.score(agent, EnvList([costly]), 1) == (pytest.approx(-880), None)

    class Endless(CompiledLever):
        def step(self, t, action, key):
            return t, jnp.zeros(1), 1.0, False, False, {}

    monkeypatch.setattr(scoring, "HORIZON", 30)
    monkeypatch.setattr("tropism.evaluation.runner.MAX_STEPS", 30)
    with pytest.warns(TropismWarning, match="not those of whole episodes"):
        agents = many(Endless(), Staged(), 500, seeds=1, envs=1)
    assert str(agents.summaries[0]) == "Staged: return (cut at 30 steps) 30 with one seed"
    assert "evaluation" not in agents[0].metrics


@pytest.mark.slow
@pytest.mark.long
def test_runs_learn_or_diverge_each_by_itself():
    settings = [TINY.replace(optimizer="sgd", learning_rate=rate) for rate in (0.3, 0, 1e38)]
    with pytest.warns(TropismWarning) as caught:
        agents = many(Cue(), settings, 3000, seeds=4, eval_episodes=40)
    assert sum("1e+38 ended early" in str(warning.message) for warning in caught) == 4
    learned, still, _ = agents.summaries
    assert learned.interval == (1, 1)
    assert still.interval[1] < 0.75
    assert agents[0].steps == 3008


@pytest.mark.slow
def test_on_the_host_each_is_a_process(tmp_path, monkeypatch):
    """The id is registered in this process alone."""
    agents = many("applied/Inventory-v0", TINY, 128, seeds=2, out=tmp_path, eval_episodes=2)
    assert_same_arrays(agents[1], train("applied/Inventory-v0", TINY, 128, seed=1))
    assert_same_arrays(agents[0], tropism.load(tmp_path / "seed-0"))
    assert agents.summaries[0].scores == [x.metrics["evaluation"] for x in agents]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pay", "error", "message"),
    [
        (lambda action, t: np.nan, TropismError, "reward must be finite"),
        (lambda action, t: 1 / 0, RuntimeError, "ZeroDivisionError"),
        (lambda action, t: os._exit(3), TropismError, "status 3"),
    ],
)
@pytest.mark.long
def test_a_failure_in_a_process_is_reported(pay, error, message, tmp_path):
    with pytest.raises(error, match=message):
        many(lambda: Scripted(pay=pay), TINY, 64, seeds=2, processes=1, out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.slow
@pytest.mark.long
def test_a_hung_run_starts_again_and_a_slow_one_is_left_alone(tmp_path):
    hung = tmp_path / "hung"

    def pay(action, t):
        with hung.open("a") as file:
            first = file.tell() == 0
            file.write(".")
        time.sleep(1000 if first else 0.2)
        return 1.0

    options = {"seeds": 1, "envs": 1, "eval_episodes": 0, "step_seconds": 2}
    (agent,) = many(lambda: Scripted(pay=pay), TINY, 16, **options)
    assert agent.steps == 16
    assert hung.read_text() == "." * 17


def test_the_folder_has_one_writer(tmp_path):
    with RunGroup(tmp_path).locked(), pytest.raises(TropismError, match="being written"):
        many(Tangle(), TINY, 72, seeds=[5], envs=3, out=tmp_path)
    assert not list(tmp_path.glob("seed-*"))


def test_a_kill_leaves_all_the_runs_or_none(tmp_path, monkeypatch):
    def killed_at(renames):
        def rename(path, target):
            if next(count) == renames:
                raise KeyboardInterrupt
            os.replace(path, target)  # noqa: PTH105

        count, out = itertools.count(), tmp_path / str(renames)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename)
            with pytest.raises(KeyboardInterrupt):
                many(Tangle(), TINY, 72, seeds=3, envs=3, out=out)
        with RunGroup(out).locked():
            return [run.folder.name for run in RunFolder(out).subruns]

    assert killed_at(0) == []
    assert killed_at(2) == ["seed-0", "seed-1", "seed-2"]


@pytest.mark.slow
@pytest.mark.long
def test_a_script_needs_no_guard_and_leaves_no_process_when_killed(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time, gymnasium, tropism\n"
        "class Slow(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        "        print(os.getpid(), flush=True)\n"
        "        time.sleep(100)\n"
        "make = lambda: Slow(gymnasium.make('CartPole-v1'))\n"
        "tropism.train_many(make, tropism.PPO(), steps=10, seeds=1)"
    )
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, stderr=subprocess.PIPE
    ) as parent:
        child = psutil.Process(int(next(x for x in parent.stderr if x.strip().isdigit())))
        parent.kill()
        began = time.monotonic()
        assert parent.stderr.read() == b"", child
    assert time.monotonic() - began < 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [1, 1]}, "twice"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": 1, "device": "graphics"}, "such as 'cpu'"),
        ({"seeds": 1, "device": "cpu:7"}, "no device"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(TropismError, match=message):
        many(Cue(), TINY, 64, **options)


def test_what_cannot_be_sent_says_what_to_do(tmp_path):
    env = gym.make("CartPole-v1")
    with (
        (tmp_path / "log").open("w") as env.unwrapped.log,
        pytest.raises(TropismError, match="an id"),
    ):
        many(env, TINY, 64, seeds=2)


@pytest.mark.slow
@pytest.mark.long
def test_classes_that_cannot_be_imported_keep_their_fields():
    class Torso(eqx.Module):
        layer: eqx.nn.Linear
        gain: float = eqx.field(static=True, default=2.0)

        def __init__(self, size, *, key):
            self.layer = eqx.nn.Linear(size, 4, key=key)

        def __call__(self, x):
            return self.gain * self.layer(x)

    class Mine(tropism.A2C):
        bonus: tropism.extend.Weight = 0.1

        def update(self, state, rows, key):
            state, metrics = super().update(state, rows, key)
            return state, {**metrics, "bonus": self.bonus}

    settings = Mine(bonus=5.0, rollout_steps=8, network=tropism.Network(hidden=4, torso=Torso))
    (agent,) = many(Scripted(), settings, 16, seeds=1, eval_episodes=0)
    assert agent.metrics["bonus"] == 5
    assert_same_arrays(agent, train(Scripted(), settings, 16))
