"""A run records where it began, and `repeat` reaches its weights again."""

import pytest

import tropism
from tests.support import SMALL, Cue, assert_same_arrays, resume, train
from tests.training.test_resume import Walk
from tropism import TropismError, TropismWarning
from tropism.storage.runs import RunFolder

TINY = tropism.PPO(network=SMALL, rollout_steps=50, epochs=2)


def repeated(folder, **options):
    return tropism.repeat(folder, out=folder.with_name("again"), progress=False, **options)


@pytest.mark.parametrize("env", ["CartPole-v1", "tropism/CartPole-v1"])
def test_a_new_agents_run(env, tmp_path):
    agent = train(env, TINY, 600, seed=3, envs=2, out=tmp_path / "run")
    assert_same_arrays(repeated(tmp_path / "run"), agent)
    saved = RunFolder(tmp_path / "run").describe()
    assert saved["simulator"].keys() == {"name", "package_version", "source_sha256"}
    assert "CartPole" in saved["simulator"]["name"]
    assert (saved["start"], saved["data"]) == (None, [])


@pytest.mark.parametrize("settings", [TINY, tropism.DQN(network=SMALL, warmup_steps=50)])
def test_a_run_from_an_agent_that_has_imitated_and_trained(settings, tmp_path):
    episodes = tropism.record(lambda x: int(x[0] < 0), Walk, episodes=12)
    agent = tropism.Agent(settings, Walk.observation_space, Walk.action_space)
    tropism.imitate(agent, episodes, gradient_steps=20, progress=False)
    before = train(Walk, agent, 200, envs=2).steps
    train(Walk, agent, 400, envs=2, seed=5, out=tmp_path / "run")
    assert_same_arrays(repeated(tmp_path / "run", env=Walk), agent)
    saved = RunFolder(tmp_path / "run").describe()
    assert saved["start"]["steps"] == before
    (data,) = saved["data"]
    steps = sum(len(x["actions"]) for x in episodes)
    assert (data["use"], data["episodes"], data["steps"]) == ("imitate", 12, steps)
    assert tropism.load(tmp_path / "run")._core.data == [data]


def test_other_data_has_another_digest():
    digests = []
    for seed in (0, 0, 1):
        agent = tropism.Agent(TINY, Walk.observation_space, Walk.action_space)
        for episode in tropism.record(lambda x: 0, Walk, episodes=2, seed=seed):
            agent.experience([episode])
        (record,) = agent._core.data
        digests.append(record["sha256"])
    assert digests[0] == digests[1] != digests[2]


def test_a_difference_is_said_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(Walk, "version", "1.0", raising=False)
    train(Walk, TINY, 200, envs=2, out=tmp_path / "run")
    resume(tmp_path / "run", env=Walk, steps=400, algorithm=TINY.replace(epochs=3))
    monkeypatch.setattr(Walk, "version", "1.1")
    with pytest.warns(TropismWarning, match=r"'version': '1.0'.*settings, which resume changed"):
        repeated(tmp_path / "run", env=Walk)


def test_nothing_that_the_folder_names_is_imported(tmp_path):
    train("tests.support:Cue", TINY, 200, envs=2, out=tmp_path / "run")
    with pytest.raises(TropismError, match=r"run: tropism repeat \S+ --env tests\.support:Cue"):
        repeated(tmp_path / "run")
    assert repeated(tmp_path / "run", env=Cue).steps == 200
