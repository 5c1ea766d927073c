import json
import shutil
from pathlib import Path

import gymnasium as gym
import jax
import minari
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import Scripted, Tangle
from tropism import TropismError, TropismWarning
from tropism.core.recorded import read_episodes
from tropism.core.spaces import ActionSpace, Problem, Space
from tropism.storage.datasets import Dataset, opened

SAMPLE = Path(__file__).parents[1] / "samples" / "episodes-1"


def steps_of(episodes, env):
    problem = Problem(Space(env.observation_space), ActionSpace(env.action_space), 1)
    return read_episodes(problem, opened(episodes), scaled=False, masked=())


def assert_same_steps(a, b, env):
    a, b = steps_of(a, env), steps_of(b, env)
    assert a.masked == b.masked
    jax.tree.map(np.testing.assert_array_equal, a.steps, b.steps)


def tangled(**options):
    policy = tropism.random_policy(Tangle.observation_space, Tangle.action_space)
    return tropism.record(policy, Tangle(), episodes=3, **options)


def test_it_plays_the_episodes_that_evaluate_plays():
    def lean(observation):
        return int(observation[2] > 0)

    episodes = tropism.record(lean, "CartPole-v1", episodes=3, seed=5)
    returns = tropism.evaluate(lean, "CartPole-v1", episodes=3, seed=5).returns
    assert [sum(episode["rewards"]) for episode in episodes] == returns.tolist()
    for episode in episodes:
        assert episode["terminated"]
        assert episode["actions"] == list(map(lean, episode["observations"][:-1]))


def test_nested_and_masked_episodes_come_back_from_their_folder(tmp_path):
    episodes = tangled(out=tmp_path / "log")
    assert len(steps_of(episodes, Tangle).masked) == 3
    assert_same_steps(tmp_path / "log", episodes, Tangle)
    dataset = minari.MinariDataset(tmp_path / "log" / "data")
    assert dataset.total_steps == sum(len(episode["rewards"]) for episode in episodes)
    assert_same_steps(dataset, episodes, Tangle)
    with pytest.raises(TropismError, match="is in use"):
        tangled(out=tmp_path / "log")


def test_the_stored_sample_still_opens():
    recording = steps_of(SAMPLE, Tangle)
    expected = json.loads((SAMPLE / "expected.json").read_text())
    assert recording.steps.reward.tolist() == pytest.approx(expected["rewards"])
    assert sorted(recording.masked) == expected["masked"]


def test_images_are_stored_exactly_and_buffers_copied(tmp_path):
    buffer = np.zeros((64, 64, 3), np.uint8)

    def observe(t):
        buffer[:] = np.random.default_rng(t).integers(256, size=buffer.shape)
        return buffer

    env = Scripted(observe, observation_space=spaces.Box(0, 255, buffer.shape, np.uint8))
    tropism.record(lambda _: 0, env, episodes=1, out=tmp_path / "log")
    (episode,) = Dataset.open(tmp_path / "log")
    np.testing.assert_array_equal(episode.observations, [observe(t).copy() for t in range(4)])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::ResourceWarning")
def test_a_data_set_that_minari_collected_opens_by_its_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1"))
    seen, done = [env.reset(seed=0)[0]], False
    while not done:
        observation, _, done, _, _ = env.step(1)
        seen.append(observation)
    env.create_dataset("pole/right-v0")
    env.close()
    count = len(seen) - 1
    own = {"observations": seen, "actions": [1] * count, "rewards": [1] * count, "terminated": True}
    assert_same_steps("pole/right-v0", own, env)


def test_a_folder_that_is_no_sound_data_set_is_refused(tmp_path):
    with pytest.raises(TropismError, match="no data set"):
        Dataset.open(tmp_path)
    data = shutil.copytree(SAMPLE, tmp_path / "log") / "data"
    (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:999])
    with pytest.raises(TropismError, match="Minari cannot"):
        list(Dataset.open(data))
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(TropismError, match="does not state its spaces"):
        Dataset.open(data)


def test_a_fault_is_placed_and_the_earlier_episodes_stay(tmp_path):
    actions = iter([0] * 7 + [2])
    with pytest.raises(TropismError, match="episode 2, at step 1") as caught:
        tropism.record(lambda _: next(actions), Scripted(), episodes=5, out=tmp_path / "log")
    assert "first 2 episodes" in caught.value.__notes__[0]
    assert len(list(Dataset.open(tmp_path / "log"))) == 2


def test_an_endless_episode_is_truncated():
    with pytest.warns(TropismWarning, match="max_steps"):
        (episode,) = tropism.record(lambda _: 0, Scripted(length=99), episodes=1, max_steps=4)
    assert (len(episode["observations"]), len(episode["actions"])) == (5, 4)
    assert not episode["terminated"]
