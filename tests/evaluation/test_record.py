import json
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import jax
import minari
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import Scripted, Tangle
from tropism import TropismError, TropismWarning
from tropism.cli.record import _resume_hint
from tropism.data.episodes import read_episodes
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.storage.datasets import Dataset, open_episodes

SAMPLE = Path(__file__).parents[1] / "samples" / "episodes-1"


def steps_of(episodes, env):
    problem = Problem(Space(env.observation_space), ActionSpace(env.action_space), 1)
    return read_episodes(problem, open_episodes(episodes), scaled=False, masked=())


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


def test_the_folder_holds_the_finished_episodes_whenever_the_process_dies(tmp_path, monkeypatch):
    """The folder is copied as a kill would leave it, amid each write and before each renaming."""
    log, moments, started = tmp_path / "log", [], []

    def copying(function):
        def copy_first(*args, **kwargs):
            moments.append((len(started) - 1, shutil.copytree(log, tmp_path / str(len(moments)))))
            return function(*args, **kwargs)

        return copy_first

    def observe(t):
        started.extend([t] if t == 3 else [])
        return [t]

    for owner, name in [(json, "dump"), (h5py.File, "close"), (Path, "rename")]:
        monkeypatch.setattr(owner, name, copying(getattr(owner, name)))
    episodes = tropism.record(lambda _: 0, Scripted(observe), episodes=4, out=log)
    monkeypatch.undo()
    assert {count for count, _ in moments} == {0, 1, 2, 3}
    for count, folder in moments:
        assert not count or len(list(Dataset.open(folder))) in (count, count + 1)
    assert_same_steps(log, episodes, Scripted())
    assert [x.name for x in log.iterdir()] == ["data"]


def test_a_credential_is_neither_stored_nor_passed_on(tmp_path):
    given, log = {"api_key": "sk-SECRET", "length": 2}, tmp_path / "log"

    def make(api_key, length):
        return Scripted(length=length)

    tropism.record(lambda _: 0, make, episodes=1, out=log, env_kwargs=given)
    assert not any(b"SECRET" in x.read_bytes() for x in (log / "data").iterdir())
    metadata = json.loads((log / "data" / "metadata.json").read_text())
    first_format = {**metadata, "tropism": {"env": "plant:Plant", "env_kwargs": given}}
    (log / "data" / "metadata.json").write_text(json.dumps(first_format))
    about = Dataset.open(log).description
    assert "SECRET" not in str(about)
    hint = _resume_hint(Path("run"), about)
    assert "plant:Plant(api_key=***, length=2), which needs an import. If you trust it" in hint
    assert hint.endswith("tropism resume run --steps 100k --env plant:Plant")


@pytest.mark.parametrize(
    ("last", "stored"), [(None, {"a": 2, "b": 2}), ({"a": np.nan, "b": 9}, {"a": 2, "b": 9})]
)
def test_an_unreadable_terminal_observation_keeps_the_earlier_values(last, stored):
    space = spaces.Dict(a=spaces.Box(0, 9, ()), b=spaces.Box(0, 9, ()))
    seen = [*({"a": t, "b": t} for t in range(3)), last]
    env = Scripted(seen.__getitem__, ends=(True, False), observation_space=space)
    (episode,) = tropism.record(lambda _: 0, env, episodes=1)
    assert episode["observations"][-1] == stored


def test_readings_that_are_declared_missing_are_recorded(tmp_path):
    env, codes = Scripted(lambda t: None if t == 1 else [t]), {"observation": None}
    with pytest.raises(TropismError, match="episode 0, at step 1"):
        tropism.record(lambda _: 0, env, episodes=1)
    tropism.record(lambda _: 0, env, episodes=1, missing=codes, out=tmp_path / "log")
    (episode,) = Dataset.open(tmp_path / "log")
    np.testing.assert_array_equal(episode.observations, [[0], [np.nan], [2], [3]])


def test_an_endless_episode_is_truncated():
    with pytest.warns(TropismWarning, match="max_steps"):
        (episode,) = tropism.record(lambda _: 0, Scripted(length=99), episodes=1, max_steps=4)
    assert (len(episode["observations"]), len(episode["actions"])) == (5, 4)
    assert (episode["terminated"], episode["unfinished"]) == (False, True)
    assert len(steps_of([episode], Scripted()).steps.reward) == 4
