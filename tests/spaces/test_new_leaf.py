"""A new kind of space needs one class for its data and one for its network, and nothing else."""

import ast
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tropism
from tests.support import Scripted, assert_same_exported, train
from tropism.nn.distributions import Categorical
from tropism.nn.leaf_networks import LEAF_NETWORKS, LeafNetwork
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import LEAF_TYPES

DEGREES = np.arange(0, 360, 45)


class Compass(gym.Space):
    """One of eight headings, in degrees."""

    def __init__(self):
        super().__init__((), np.int64)

    def contains(self, x):
        return x in DEGREES

    def __eq__(self, other):
        return isinstance(other, Compass)


class CompassLeaf(Leaf):
    storage, requirement, mask_size = np.dtype(np.int32), "a multiple of 45 below 360", 8

    def accepts(self, array):
        return (array[..., None] == DEGREES).any(-1)

    def to_user(self, action, scaled):
        return 45 * action

    def option_counts(self, bins=None):
        return np.array([8])

    def read_mask(self, label, mask, xp):
        return xp.asarray(mask)

    def random_action(self, mask, rng):
        return rng.choice(np.flatnonzero(mask), 1)

    def random_values(self, rng, count, scaling):
        return rng.choice(DEGREES, count)

    def describe(self):
        return "a heading"

    def to_json(self):
        return {"type": "Compass"}

    @staticmethod
    def space_from_json(data):
        return Compass()


class CompassNetwork(LeafNetwork):
    input_sizes = (2,)

    def to_input(self, stored, scaling):
        angle = stored.astype(jnp.float32) * np.float32(np.pi / 180)
        return jnp.stack([jnp.sin(angle), jnp.cos(angle)], -1)

    def distribution(self, x, mask, family, log_std):
        return Categorical(x[..., None, :], self.legal_options(mask, None))

    def legal_options(self, mask, bins):
        return mask[..., None, :]


class Wind(gym.Env):
    """Pays for steering at a right angle to the wind, and forbids steering into it."""

    observation_space = gym.spaces.Dict(wind=Compass(), speed=gym.spaces.Box(0, 1, ()))
    action_space = Compass()

    def _observe(self):
        self.wind = self.np_random.choice(DEGREES)
        observation = {"wind": self.wind, "speed": np.float32(self.np_random.random())}
        return observation, {"action_mask": np.not_equal(DEGREES, self.wind)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        assert action in self.action_space
        assert action != self.wind
        reward, (observation, info) = float(action == (self.wind + 90) % 360), self._observe()
        return observation, reward, True, False, info


@pytest.fixture
def _compass(monkeypatch):
    monkeypatch.setitem(LEAF_TYPES, Compass, CompassLeaf)
    monkeypatch.setitem(LEAF_NETWORKS, CompassLeaf, CompassNetwork)


@pytest.mark.usefixtures("_compass")
@pytest.mark.parametrize("settings", [tropism.PPO(), tropism.DQN()], ids=["ppo", "dqn"])
def test_it_is_observed_acted_masked_saved_and_exported(settings, tmp_path):
    assert "observation.wind: a heading" in str(tropism.check(Wind, steps=50))
    random = tropism.random_policy(Wind.observation_space, Wind.action_space)
    assert tropism.evaluate(random, Wind).mean < 0.3
    train(Wind, settings, 10_000, eval_episodes=0).save(tmp_path / "agent")
    agent = tropism.load(tmp_path / "agent")
    assert tropism.evaluate(agent, Wind).mean == 1
    assert_same_exported(agent.policy(), Wind(), tmp_path / "policy.onnx")


class WordLeaf(Leaf):
    """Three letters, stored as their character codes."""

    storage, requirement = np.dtype(np.int32), "ASCII"

    def __init__(self, name, space):
        super().__init__(name, gym.spaces.Box(0, 127, (3,), np.int32))
        self.space = space

    def to_array(self, value, xp):
        return xp.array(list(value.encode()))

    def copy_value(self, value):
        return value

    def accepts(self, array):
        return array < 128

    def describe(self):
        return "a word"

    def to_json(self):
        return {"type": "Text"}


class Embedding(eqx.Module):
    table: jax.Array

    def __call__(self, codes):
        return self.table[codes.astype(jnp.int32)].mean(1)


class WordNetwork(LeafNetwork):
    def make_encoder(self, key):
        return Embedding(jax.random.normal(key, (128, 8)))


def test_an_observation_that_is_no_number_has_an_encoder_of_its_own(monkeypatch):
    monkeypatch.setitem(LEAF_TYPES, gym.spaces.Text, WordLeaf)
    monkeypatch.setitem(LEAF_NETWORKS, WordLeaf, WordNetwork)
    text = gym.spaces.Text(3)

    def make():
        observe, pay = lambda t: ("cat", "dog")[t % 2], lambda action, t: float(action == t % 2)
        return Scripted(observe, pay, length=4, observation_space=text)

    assert not tropism.check(make, steps=20).errors
    agent = train(make, tropism.PPO(), 4000, eval_episodes=0)
    (episode,) = tropism.record(agent, make, episodes=1)
    assert (episode["observations"][:2], episode["actions"]) == (["cat", "dog"], [0, 1, 0, 1])
    with pytest.raises(tropism.TropismError, match="cannot be an action"):
        tropism.Agent(tropism.PPO(), text, text)


def test_without_the_two_classes_it_is_refused():
    with pytest.raises(tropism.TropismError, match="Compass space, which Tropism cannot use"):
        tropism.Agent(tropism.PPO(), Wind.observation_space, Wind.action_space)


def test_only_the_space_itself_asks_for_the_class_of_a_leaf():
    kinds = {kind.__name__ for kind in LEAF_TYPES.values()} | {"WideBoxLeaf"}
    source = Path(tropism.__file__).parent
    checks = [
        file.relative_to(source).as_posix()
        for file in source.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Compare)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"))
        if any(getattr(inner, "id", None) in kinds for inner in ast.walk(node))
    ]
    assert checks == ["spaces/space.py"]  # It lists its `boxes`.
