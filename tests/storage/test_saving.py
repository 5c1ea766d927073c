import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces

import tropism
from tests.support import SMALL, Cue, Scripted, Tangle, assert_same_arrays, resume, train
from tropism import PPO, TropismError
from tropism.envs.compiled.base import AsGymnasium
from tropism.storage import migrations, tensor_file

SAMPLES = Path(__file__).parents[1] / "samples"
TINY = PPO(network=SMALL, rollout_steps=16, epochs=2)


@pytest.fixture(scope="module")
def agent():
    return train(Cue(), TINY, 256)


@pytest.fixture
def path(agent, tmp_path):
    agent.save(tmp_path / "agent.safetensors")
    return tmp_path / "agent.safetensors"


def test_a_loaded_agent_trains_on_exactly_as_the_original(path, tmp_path):
    original, loaded = train(Cue(), TINY, 256), tropism.load(path)
    assert (loaded.steps, loaded.updates, loaded.algorithm) == (256, 2, original.algorithm)
    assert_same_arrays(train(Cue(), original, 256), train(Cue(), loaded, 256))


@pytest.mark.parametrize("folder", sorted(SAMPLES.glob("format-*/*")), ids=lambda p: p.name)
def test_stored_samples_still_open_and_act(folder):
    """Each folder is a run on `Tangle`, with the returns that its policy earned when stored."""
    expected = json.loads((folder / "expected.json").read_text())
    agent = tropism.load(folder)
    env = Tangle(agent.action_space)
    assert agent.steps == expected["steps"]
    assert tropism.evaluate(agent, env, episodes=1).mean == pytest.approx(expected["return"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "a2c", "ppo-lstm"])
def test_stored_runs_still_resume(name, tmp_path):
    """The first was stopped amid a rollout on the host. Episodes that were cut would warn."""
    folder = shutil.copytree(SAMPLES / "format-1" / name, tmp_path / name)
    before = tropism.load(folder)
    env = (lambda: AsGymnasium(Tangle())) if name == "dqn" else Tangle()
    after = resume(folder, env=env, steps=before.steps + 30)
    assert after.steps >= before.steps + 30
    assert after.updates > before.updates


def test_the_present_format_has_a_sample():
    assert list(SAMPLES.glob(f"release-{migrations.FORMAT}/*/checkpoints/*.safetensors"))


@pytest.mark.slow
@pytest.mark.long
def test_another_process_with_another_hash_seed_acts_and_trains_alike(tmp_path):
    names = [f"valve {letter}" for letter in "qwertyuiopas"]
    actions = spaces.Dict([(name, spaces.Box(0, i + 1, ())) for i, name in enumerate(names)])
    env = Scripted(lambda t: [1000.0 + t], lambda a, t: a[names[t]], action_space=actions)
    agent = train(env, TINY.replace(learning_rate=0.01), 64)
    agent.save(tmp_path / "a.safetensors")
    program = (
        "import json, tropism\n"
        "action = tropism.load('a.safetensors').policy()([1001.0])\n"
        "print(json.dumps({name: float(x) for name, x in action.items()}))\n"
        f"settings = tropism.PPO(**{TINY.to_json()})\n"
        "tropism.train('CartPole-v1', settings, steps=256).save('b.safetensors')"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert json.loads(output) == agent.policy()([1001.0])
    assert_same_arrays(tropism.load(tmp_path / "b.safetensors"), train("CartPole-v1", TINY, 256))


def test_a_flipped_bit_or_a_cut_anywhere_is_refused(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in rng.integers(len(whole), size=150):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            with pytest.raises(TropismError):
                tropism.load(path)


def test_a_pickle_is_refused_and_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "agent.pkl").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(TropismError, match="not a Tropism file"):
        tropism.load(tmp_path / "agent.pkl")
    assert not (tmp_path / "ran").exists()


def test_other_files_are_refused_with_the_cause(path, tmp_path):
    arrays, header = tensor_file.read_arrays(path)
    tensor_file.write_arrays(path, arrays, {**header, "format": migrations.FORMAT + 1})
    with pytest.raises(TropismError, match="Upgrade Tropism"):
        tropism.load(path)
    safetensors.numpy.save_file(arrays, path)
    with pytest.raises(TropismError, match="not a Tropism file"):
        tropism.load(path)
    with pytest.raises(TropismError, match="no file or run folder"):
        tropism.load(tmp_path / "missing")
    with pytest.raises(TropismError, match="holds no saved agent"):
        tropism.load(tmp_path)


def test_settings_that_would_change_the_policys_meaning_are_refused(path):
    with pytest.raises(TropismError, match=r"network\.activation='tanh', not 'relu'"):
        tropism.load(path, algorithm=TINY.replace(network=SMALL.replace(activation="relu")))


def test_a_full_disk_leaves_the_earlier_file_whole(agent, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TropismError, match="No space left"):
        agent.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_arrays_that_are_not_contiguous_or_have_no_axes_survive(tmp_path):
    arrays = {"turned": np.arange(6.0).reshape(2, 3).T, "single": np.float32(2)}
    tensor_file.write_arrays(tmp_path / "x", arrays, {})
    found, _ = tensor_file.read_arrays(tmp_path / "x")
    np.testing.assert_array_equal(found["turned"], arrays["turned"])
    assert found["single"].shape == ()
