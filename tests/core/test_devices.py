"""Devices and the cache belong to a process, so most of these start one."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import tropism
from tests.support import SMALL, Cue, train
from tropism.core import devices
from tropism.utils import runtime

ROOT = Path(__file__).parents[2]
SETTINGS = tropism.PPO(network=SMALL, rollout_steps=8, epochs=2, minibatch_size=16)
PREAMBLE = """
import jax, pytest, tropism
from tests.support import *
from tests.core.test_devices import SETTINGS
"""


def python(program, **variables):
    variables = {**os.environ, **variables}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", program],
        cwd=ROOT,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_several_devices_make_the_update_that_one_does(tmp_path):
    program = f"""
network = SMALL.replace(recurrent="gru", recurrent_size=4)
recurrent = SETTINGS.replace(network=network, chunk_length=4)
for settings in recurrent, tropism.DQN(network=SMALL, bins=3, warmup_steps=32):
    one = train(Tangle(), settings, 128, envs=4, device="cpu:1")
    two = train(Tangle(), settings, 128, envs=4, device="cpu:0,1")
    assert [len(jax.tree.leaves(x._core.learner.state)[0].devices()) for x in (one, two)] == [1, 2]
    assert_same_arrays(one, two, atol=1e-4, rtol=1e-4)
two.save(file := {str(tmp_path / "two")!r})
a, b = (tropism.evaluate(x, Tangle(), episodes=1).mean for x in (two, tropism.load(file)))
assert a == b
with pytest.raises(tropism.TropismError, match="multiple of 2"):
    train(Tangle(), SETTINGS, 128, envs=3, device="cpu:0,1")
agents = tropism.train_many(Cue(), SETTINGS, steps=128, seeds=2, device="cpu:0,1", progress=False)
assert_same_arrays(agents[1], train(Cue(), SETTINGS, 128, seed=1), atol=1e-4, rtol=1e-4)
"""
    python(PREAMBLE + program, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


@pytest.mark.parametrize(
    ("device", "small", "envs", "expected"),
    [
        (None, True, 1, ["cpu"]),
        (None, False, 8, ["a"]),
        (None, False, 4096, ["a", "b"]),
        ("GPU", True, 1, ["a"]),
        ("cuda:1", False, 4096, ["b"]),
        ("gpu:0, 1", False, 2, ["a", "b"]),
        ("cpu", False, 4096, ["cpu"]),
    ],
)
def test_the_choice_on_a_machine_with_two_gpus(device, small, envs, expected, monkeypatch):
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: ["cpu"] if backend == "cpu" else ["a", "b"]
    )
    assert list(devices.choose(device, small=small, envs=envs)) == expected


def test_a_gpu_is_used_for_a_compiled_environment_and_not_for_a_small_host_one():
    if jax.default_backend() == "cpu":
        with pytest.raises(tropism.TropismError, match=r"\.\[cuda\]"):
            train(Cue(), SETTINGS, 64, device="gpu")
    used = [
        train(env, SETTINGS, 64)._core.learner.devices[0].platform for env in (Cue(), "CartPole-v1")
    ]
    assert used == [jax.default_backend(), "cpu"]


@pytest.mark.slow
@pytest.mark.long
def test_the_cache_serves_a_second_process_and_can_be_turned_off(tmp_path):
    program = """
jax.monitoring.register_event_listener(lambda event, **_: "cache_hits" in event and print("hit"))
print(arrays(train("CartPole-v1", SETTINGS, 64))["actor/head/output/bias"].tolist())
"""
    first, second = (python(PREAMBLE + program, TROPISM_CACHE=str(tmp_path)) for _ in range(2))
    assert second == "hit\n" + first
    assert (tmp_path / "xla").stat().st_mode & 0o777 == 0o700
    off = "import tropism; tropism.configure(cache=False, memory_share=0.25)"
    shown = "import os; print(os.environ['XLA_CLIENT_MEM_FRACTION'])"
    assert python(off + PREAMBLE + program + shown, TROPISM_CACHE=str(tmp_path)) == first + "0.25\n"


def test_a_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch, request):
    in_use = jax.config.jax_compilation_cache_dir
    request.addfinalizer(lambda: jax.config.update("jax_compilation_cache_dir", in_use))
    jax.config.update("jax_compilation_cache_dir", None)
    (tmp_path / "xla").mkdir()
    (tmp_path / "xla").chmod(0o777)
    monkeypatch.setenv("TROPISM_CACHE", str(tmp_path))
    with pytest.warns(tropism.TropismWarning, match="others can reach it"):
        runtime.use_cache.__wrapped__()
    assert jax.config.jax_compilation_cache_dir is None


def test_torn_entries_of_the_cache_are_removed_and_can_be_stored_again(tmp_path):
    from jax._src import compilation_cache, lru_cache

    cache = lru_cache.LRUCache(str(tmp_path), max_size=2**20)
    whole = compilation_cache.compress_executable(os.urandom(5000))
    for key, value in {"whole": whole, "cut": whole[:1000], "empty": b"", "undated": whole}.items():
        cache.put(key, value)
    (tmp_path / "undated-atime").unlink()
    assert cache.get("cut") == whole[:1000]  # Another process may have tried it since.
    with contextlib.suppress(FileNotFoundError):  # Before JAX 0.11, nothing more can be stored.
        cache.put("new", whole)
    (tmp_path / "new-cache").unlink(missing_ok=True)

    runtime._remove_torn_entries(tmp_path)
    assert [x.name for x in tmp_path.glob("*-cache")] == ["whole-cache"]
    cache.put("cut", whole)
    assert cache.get("cut") == whole

    later = (tmp_path / ".checked").stat().st_mtime + 1
    (tmp_path / "whole-cache").write_bytes(whole[:-1])
    os.utime(tmp_path / "whole-cache", (later, later))
    runtime._remove_torn_entries(tmp_path)
    assert [x.name for x in tmp_path.glob("*-cache")] == ["cut-cache"]


def test_configure_refuses_what_would_have_no_effect():
    runtime.use_cache()
    with pytest.raises(tropism.TropismError, match="at most 1"):
        tropism.configure(memory_share=50)
    with pytest.raises(tropism.TropismError, match="Call configure first"):
        tropism.configure(cache=False)
