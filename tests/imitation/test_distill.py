"""Trees as agents: distilled, and trained from scratch."""

import importlib
import json
import re

import numpy as np
import pytest

import tropism
from tests.support import (
    SMALL,
    Cue,
    Scripted,
    Tangle,
    arrays,
    assert_same_arrays,
    assert_same_exported,
    train,
)
from tropism import PPO, SoftTree, TropismError, TropismWarning
from tropism.envs.compiled.base import AsGymnasium

QUICK = {"steps": 2000, "episodes": 20, "progress": False}
TEACHER = PPO(network=SMALL, rollout_steps=32, learning_rate=5e-3)


@pytest.fixture(scope="module")
def teacher():
    return train(Tangle(), TEACHER, 8000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "tree"


@pytest.fixture(scope="module")
def tree(teacher, folder):
    """Any illegal action would raise."""
    before = arrays(teacher)
    tree = tropism.distill(teacher, lambda: AsGymnasium(Tangle()), depth=3, out=folder, **QUICK)
    assert_same_arrays(before, teacher)
    return tree


@pytest.mark.slow
@pytest.mark.long
class TestMixedAndMasked:
    def test_the_report_is_what_both_earn(self, teacher, tree):
        ours, theirs = (tropism.evaluate(x, Tangle(), episodes=1).mean for x in (tree, teacher))
        assert tree.metrics["return"] == pytest.approx(ours, abs=1e-4)
        assert tree.metrics["teacher_return"] == pytest.approx(theirs, abs=1e-4)
        assert ours == pytest.approx(theirs, rel=0.05)
        assert tree.metrics["agreement/action.tool"] == 1

    def test_the_shares_of_traffic_add_up(self, tree):
        shares = re.findall(r"# ([\d.]+)%\n\s+(?!if )\S", str(tree.rules()))
        assert sum(map(float, shares)) == pytest.approx(100, abs=2)

    def test_it_is_an_ordinary_agent(self, tree, folder, tmp_path):
        loaded = tropism.load(folder)
        assert loaded.updates == 1  # So it is a candidate, and no baseline, when it trains on.
        assert str(loaded.rules()) == str(tree.rules())
        assert json.loads((folder / "run.json").read_text())["distilled"] == tree.metrics
        assert_same_exported(loaded.policy(), AsGymnasium(Tangle()), tmp_path / "tree.onnx")
        _, observation, info = Tangle().reset(None)
        assert loaded.explain(observation, info).action in loaded.action_space
        with pytest.raises(TropismError, match="mask"):
            loaded.explain(observation)
        trained = train(Tangle(), loaded, 4000)
        assert str(trained.rules()) != str(tree.rules())
        assert tropism.evaluate(trained, Tangle(), episodes=1).mean > 0.95 * tree.metrics["return"]

    def test_bad_input(self, teacher, tree, folder):
        with pytest.raises(TropismError, match="observation"):
            tropism.distill(teacher, Cue(), depth=2)
        with pytest.raises(TropismError, match="must be an Agent"):
            tropism.distill(lambda observation: 0, Tangle(), depth=2)
        with pytest.raises(TropismError, match="holds a run"):
            tropism.distill(teacher, Tangle(), depth=2, out=folder)


@pytest.mark.slow
@pytest.mark.long
def test_it_says_what_a_tree_cannot_see():
    env, network = Cue(2), SMALL.replace(recurrent="gru", recurrent_size=8)
    teacher = train(env, TEACHER.replace(network=network), 15_000)
    with pytest.warns(TropismWarning, match="cannot see earlier observations"):
        tree = tropism.distill(teacher, env, depth=1, **QUICK)
    assert tree.metrics["teacher_return"] == 1
    assert env.score(tree) < 0.75
    assert tree.metrics["memory"] == pytest.approx(0.25, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        PPO(rollout_steps=32),
        tropism.TRPO(rollout_steps=32),
        tropism.DQN(warmup_steps=200),
        tropism.SAC(warmup_steps=200, batch_size=32),
    ],
    ids=lambda settings: type(settings).__name__,
)
@pytest.mark.long
def test_a_tree_learns_from_scratch(settings):
    env = Cue(center=1e5, spread=10, continuous=isinstance(settings, tropism.SAC))
    agent = train(env, settings.replace(network=SoftTree(depth=2, hidden=16)), 4000)
    assert env.score(agent) == 1
    assert re.match(r"if .*  # [45]\d%", str(agent.rules()))


@pytest.mark.slow
@pytest.mark.long
def test_episodes_longer_than_a_round_are_learned_to_their_end():
    def env():
        return Scripted(
            lambda t: [t / 100], lambda a, t: a == (t >= 70), length=100, ends=(True, False)
        )

    teacher = train(env, TEACHER.replace(discount=0), 20_000)
    tree = tropism.distill(teacher, env, depth=1, **QUICK)
    assert tree.metrics["return"] >= tree.metrics["teacher_return"] - 2 > 90
    assert sorted(map(int, re.findall(r"(\d+)%", str(tree.rules())))) == pytest.approx(
        [30, 70], abs=5
    )


def test_the_folder_is_tried_first_and_a_failure_leaves_none(tmp_path):
    env = Scripted(pay=lambda action, t: 1 / 0)
    agent = tropism.Agent(PPO(), env.observation_space, env.action_space)
    (tmp_path / "file").touch()
    with pytest.raises(TropismError, match="Cannot write"):
        tropism.distill(agent, env, depth=1, out=tmp_path / "file" / "tree")
    assert not env.actions
    with pytest.raises(TropismError, match="where the agent has"):
        tropism.distill(agent, "CartPole-v1", depth=1, out=tmp_path / "tree")
    assert not (tmp_path / "tree").exists()


def test_a_tree_reads_missing_readings_as_its_teacher_does(monkeypatch):
    for name in ("_ROUNDS", "_STEPS", "_LAST_STEPS", "_CRITIC_STEPS"):
        monkeypatch.setattr(importlib.import_module("tropism.imitation.distill"), name, 3)
    env = Scripted(observe=lambda t: [[0.5, np.nan, -9999, -0.5][t]])
    settings = tropism.PPO(network=tropism.Network(hidden=(), missing={"observation": -9999}))
    teacher = tropism.Agent(settings, env.observation_space, env.action_space)
    tree = tropism.distill(teacher, env, depth=1, steps=300, episodes=2, progress=False)
    assert tree.algorithm.network.missing == {"observation": -9999}
    actor = tree._core.learner.actor
    assert actor.normalizer.statistics(actor.normalizer.space.leaves[0]).moments.lowest == 0.5
    assert tree.explain([np.nan]).action == tree.policy()([-9999])
