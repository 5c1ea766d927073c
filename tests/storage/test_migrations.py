"""What each release stored opens with the same actions and values, and goes on training."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tropism
from tests.samples.store import AGENTS, Tank, behaviour, moves
from tests.support import assert_same_arrays, resume, train
from tropism.core.settings import flatten_settings
from tropism.envs import env_spec
from tropism.experiments import study_config
from tropism.experiments.search_space import SearchSpace
from tropism.storage import migrations
from tropism.storage.runs import RunFolder

RELEASES = sorted((Path(__file__).parents[1] / "samples").glob("release-*"))
each_release = pytest.mark.parametrize("root", RELEASES, ids=lambda path: path.name)
pytestmark = pytest.mark.filterwarnings("ignore:The run used other versions")


def assert_as_stored(agent, root, name):
    expected, found = json.loads((root / "expected.json").read_text())[name], behaviour(agent)
    assert found["steps"] == expected["steps"]
    np.testing.assert_allclose(found["actions"], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(found["values"], expected["values"], rtol=1e-4, atol=1e-4)


@each_release
@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_acts_and_values_as_it_did(root, name, tmp_path):
    agent = tropism.load(root / "agents" / f"{name}.safetensors")
    assert_as_stored(agent, root, name)
    agent.save(tmp_path / "again", replay=True)
    assert_same_arrays(tropism.load(tmp_path / "again"), agent)


@pytest.mark.filterwarnings("ignore:After 5,312 steps the policy is no better")
@pytest.mark.parametrize("root", RELEASES[2:], ids=lambda path: path.name)
def test_a_team_plays_as_it_did_and_trains_on(root, tmp_path):
    expected = json.loads((root / "expected.json").read_text())
    assert moves(tropism.load(root / "agents" / "team.safetensors")) == expected["team"]
    assert moves(tropism.load(root / "self-play")) == expected["self-play"]
    shutil.copytree(root / "self-play", tmp_path / "run")
    assert tropism.resume(tmp_path / "run", steps=5300, progress=False).metrics["rating"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["vpg", "dqn", "valuegradient"])
def test_an_agent_trains_on_with_its_stored_experience(name):
    agent = tropism.load(RELEASES[0] / "agents" / f"{name}.safetensors")
    before, updates = behaviour(agent)["values"], agent.updates
    after = behaviour(train(Tank, agent, 32, envs=2))["values"]
    assert agent.updates > updates
    np.testing.assert_allclose(after, before, atol=0.2 * max(np.abs(before)) + 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stopped-ppo", "stopped-sac"])
def test_a_run_that_was_stopped_midway_resumes(name, tmp_path):
    """Episodes that could not be taken up where they were would warn."""
    folder = shutil.copytree(RELEASES[0] / name, tmp_path / name)
    assert_as_stored(tropism.load(folder), RELEASES[0], name)
    assert resume(folder, env=Tank, eval_env=Tank).steps == 160
    assert RunFolder(folder).describe()["format"] > 1
    assert tropism.load(folder).steps == 160


@pytest.mark.long
def test_a_run_on_a_compiled_environment_resumes(tmp_path):
    folder = shutil.copytree(RELEASES[0] / "compiled", tmp_path / "run")
    assert resume(folder, steps=224).steps == 224
    assert [row["steps"] for row in RunFolder(folder).rows()] == [160, 224]


@pytest.mark.parametrize("root", RELEASES[:2], ids=lambda path: path.name)
def test_an_earlier_agent_keeps_its_settings(root):
    ppo, sac = (
        tropism.load(root / "agents" / f"{x}.safetensors").algorithm for x in ("ppo", "sac")
    )
    assert ppo.learning_rate == tropism.Linear(1e-3, 3e-4, 200_000)
    assert not any([ppo.correlated_noise, sac.correlated_noise, sac.scale_values])
    assert (sac.n_step, sac.policy_delay, sac.pessimism, sac.hindsight) == (1, 1, 1, 0)
    assert sac.network.for_critic == sac.network
    assert sac.network.codes == ()

    dqn = tropism.load(root / "agents" / "dqn.safetensors")
    dqn._core.learner.bind_schedules(1000)
    assert dqn.algorithm.gradient_steps == 2

    changed = tropism.SAC(learning_rate=1e-4, replay_capacity=120)
    agent = tropism.load(root / "agents" / "sac.safetensors", algorithm=changed)
    assert_as_stored(agent, root, "sac")


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC", "TD3"])
def test_a_study_of_format_1_keeps_the_defaults_that_it_began_with(name, tmp_path):
    defaults = json.loads((RELEASES[0].parent / "defaults-1.json").read_text())[name]
    header = {"env_name": "CartPole-v1", "env_kwargs": {}, "algorithm": defaults}
    space = SearchSpace(getattr(tropism, name)(), {"discount": [0.9, 0.99]})
    saved = migrations.upgrade("study", header, tmp_path) | {"space": space.to_json()}
    current = {key: saved.get(key) for key in env_spec.KEYS}
    assert space.base.correlated_noise
    described = study_config.reconcile(saved, current, space, tmp_path)
    kept = dict(flatten_settings(described["algorithm"]))
    assert kept.items() >= dict(flatten_settings(saved["algorithm"])).items()
