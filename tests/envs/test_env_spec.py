import functools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from tropism import TropismError
from tropism.envs import env_spec
from tropism.storage import migrations


class Plant(gym.Env):
    def __init__(self, price=1, api_key=None):
        self.price, self.api_key = price, api_key


def saved(env, **kwargs):
    return json.loads(json.dumps(env_spec.describe(env, kwargs)))


def test_plain_arguments_come_back_as_they_were():
    given = {"limits": (0, (1, 2)), "sizes": [1], "file": Path("a/b.csv"), "map": {1: {"$x": 2}}}
    given |= {"tags": {"a"}, "raw": b"\xff", "z": 1j, "top": float("inf"), "max_tokens": 5}
    assert env_spec.restore_arguments(saved("Plant-v0", **given)) == given
    about = saved("Plant-v0", price=np.float32(0.5), gains=np.float32([[1, 2]]))
    assert about["env_kwargs"]["price"] == 0.5
    np.testing.assert_array_equal(
        env_spec.restore_arguments(about)["gains"], np.float32([[1, 2]]), strict=True
    )


def test_what_was_left_out_is_asked_for_and_the_rest_is_kept():
    given = {"db": {"host": "h", "password": "hunter2"}, "url": "mqtt://anna:hunter2@broker"}
    given |= {"headers": [("X-Api-Key", "hunter2")], "model": Plant(api_key="hunter2"), "price": 2}
    about = saved("Plant-v0", **given)
    assert "hunter2" not in json.dumps(about) + env_spec.format_env(about)
    assert "url=mqtt://anna:***@broker" in env_spec.format_env(about)
    with pytest.raises(TropismError, match=r"(?s)withheld: db.password, url, headers.*model"):
        env_spec.restore_arguments(about)
    again = {name: given[name] for name in ("url", "headers", "model")}
    assert env_spec.restore_arguments(about, {**again, "db": {"password": "hunter2"}}) == given


def closing_over(price, api_key):
    return lambda: Plant(price, api_key)


def local_class(price, api_key):
    class Local(Plant):
        def __init__(self, api_key=api_key):
            super().__init__(price, api_key)

    return Local


@pytest.mark.parametrize(
    "describe",
    [
        lambda price, key: saved("Plant-v0", price=np.float32(price), api_key=key),
        lambda price, key: saved(Plant, model=Plant(np.full(2000, price), key)),
        lambda price, key: saved(Plant, url=f"mqtt://anna:{key}@plant{price}"),
        lambda price, key: saved(Plant, vendor_key=str(price), password=key),
        lambda price, key: saved(functools.partial(Plant, price, api_key=key)),
        lambda price, key: saved(gym.wrappers.TimeLimit(Plant(price, key), 5)),
        lambda price, key: saved(closing_over(price, key)),
        lambda price, key: saved(local_class(price, key)),
    ],
)
def test_environments_differ_by_their_values_and_not_by_their_credentials(describe):
    assert env_spec.is_same_env(describe(1, "old"), describe(1, "new"))
    assert not env_spec.is_same_env(describe(1, "old"), describe(100, "old"))


def test_lambdas_differ_by_their_constants_and_what_cannot_be_pickled_equals_nothing():
    assert env_spec.is_same_env(saved(lambda: Plant(price=1)), saved(lambda: Plant(price=1)))
    assert not env_spec.is_same_env(saved(lambda: Plant(price=1)), saved(lambda: Plant(price=100)))
    locked = saved("Plant-v0", lock=threading.Lock())
    assert not env_spec.is_same_env(locked, locked)


SCRIPT = """
import dataclasses, equinox as eqx, gymnasium as gym, jax, numpy as np
from tropism.envs import env_spec
@dataclasses.dataclass
class Tariff:
    names: frozenset = frozenset("abcdef")
class Model(eqx.Module):
    gain: jax.Array
    def __call__(self, x):
        return double(x) * self.gain
@jax.jit
def double(x):
    return 2 * x
class Plant(gym.Env):
    action_space, noise = gym.spaces.Discrete(2), np.random.default_rng()
    def step(self, action):
        return action in {"up", "down", "hold"}, Tariff()
model, made = Model(jax.numpy.ones(2)), gym.make("CartPole-v1")
print(env_spec.describe(lambda: (Plant(), model, made), {})["env_digest"])
"""


@pytest.mark.slow
def test_the_digest_of_a_script_is_the_same_in_every_process():
    def digest(seed):
        command = [sys.executable, "-c", "\n" * seed + SCRIPT]
        variables = {**os.environ, "PYTHONHASHSEED": str(seed)}
        return subprocess.check_output(command, env=variables, text=True).strip()

    assert digest(1) == digest(2) != "None"


@pytest.mark.parametrize("kind", ["run", "study", "dataset"])
def test_the_encodings_of_format_1_come_through_without_their_credentials(kind):
    def upgraded(kwargs):
        old = {"env": "Plant-v0", "env_name": "Plant-v0", "env_kwargs": kwargs, "algorithm": {}}
        return migrations.upgrade(kind, old, Path())

    for old, limits in [({"limits": [0, 2]}, [0, 2]), ("{'limits': (0, 2)}", (0, 2))]:
        assert env_spec.restore_arguments(upgraded(old)) == {"limits": limits}
        assert env_spec.is_same_env(upgraded(old), saved("Plant-v0", limits=limits))
    for old in [{"token": "hunter2"}, "{'token': 'hunter2', 'limits': (0, 2)}"]:
        assert "hunter2" not in json.dumps(upgraded(old))
    with pytest.raises(TropismError, match="not plain data"):
        env_spec.restore_arguments(upgraded(None))
    assert not env_spec.is_same_env(upgraded(None), saved("Plant-v0"))
