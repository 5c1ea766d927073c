import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import TWO, assert_same_arrays, assert_same_exported, train
from tropism import Network, TropismError, TropismWarning
from tropism.nn.normalization import Normalizer
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.storage.datasets import Dataset

GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)


class Mission(gym.Space):
    """A space of the environment's own, as MiniGrid has."""


class Tiles(gym.Env):
    """Pays for saying whether the code of one tile is odd, which its size does not show."""

    action_space = spaces.Discrete(2)

    def __init__(self, note=None, value="go"):
        self.extra = {} if note is None else {"note": value}
        self.observation_space = spaces.Dict(image=GRID, **dict.fromkeys(self.extra, note))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = np.ones(GRID.shape, np.uint8)
        self.image[3, 3, 0] = self.np_random.integers(256)
        return {"image": self.image, **self.extra}, {}

    def step(self, action):
        reward = float(action == self.image[3, 3, 0] % 2)
        return {"image": self.image, **self.extra}, reward, True, False, {}


def ppo(**network):
    return tropism.PPO(network=Network(hidden=(16,), **network), rollout_steps=64)


def test_a_space_of_the_environment_is_left_out_with_one_warning(tmp_path):
    with pytest.warns(TropismWarning, match=r"observation.note \(Mission\)") as caught:
        agent = train(Tiles(Mission()), ppo(), 128, out=tmp_path / "run")
    assert len(caught) == 1
    assert_same_arrays(agent, train(Tiles(), ppo(), 128))

    loaded, env = tropism.load(tmp_path / "run"), Tiles(Mission())
    assert tropism.evaluate(loaded, env).mean == tropism.evaluate(agent, env).mean
    assert train(env, loaded, 64).steps == 192
    assert_same_exported(loaded.policy(), env, tmp_path / "policy.onnx")
    tropism.record(agent, env, episodes=3, out=tmp_path / "data")
    report = tropism.imitate(agent, tmp_path / "data", gradient_steps=2, progress=False)
    assert report["episodes"] == 3
    from_data = tropism.Agent(ppo(), Dataset.open(tmp_path / "data").observation_space, TWO)
    assert train(env, from_data, 64).steps == 64
    assert tropism.load(tmp_path / "run", algorithm=ppo(ignore="note")).steps == 128
    assert any("Mission" in text for text in tropism.check(env, steps=20).warnings)


@pytest.mark.parametrize(
    ("space", "value"),
    [(spaces.Text(5), "go"), (spaces.Box(0, 1), np.nan), (spaces.Dict(a=Mission()), None)],
)
def test_an_ignored_field_may_hold_anything_or_be_absent(space, value, tmp_path):
    env = Tiles(space, value)
    agent = train(env, ppo(ignore="note"), 128)
    assert_same_arrays(agent, train(Tiles(), ppo(), 128))
    agent.save(tmp_path / "agent")
    loaded, (observation, _) = tropism.load(tmp_path / "agent"), env.reset(seed=0)
    assert loaded.policy()(observation) == agent.policy()({"image": observation["image"]})
    assert tropism.evaluate(loaded, env).mean == tropism.evaluate(agent, env).mean
    assert not tropism.check(env, steps=20, ignore=("note",)).errors
    for policy, ignore in [(agent, None), (loaded, None), (lambda _: 0, ("note",))]:
        (episode,) = tropism.record(policy, env, episodes=1, ignore=ignore)
        assert list(episode["observations"][0]) == ["image"]


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"ignore": ("nose",)}, "ignore names 'nose'.*note"),
        ({"ignore": ("note", "image")}, "empty"),
        ({"ignore": "note", "codes": "imag"}, "codes names 'imag'.*image"),
    ],
)
def test_errors_name_the_field(network, message):
    with pytest.raises(TropismError, match=message):
        train(Tiles(spaces.Text(5)), ppo(**network), 64)


def test_codes_are_read_as_binary_digits():
    space = Space(spaces.Box(0, 6, (2,), np.int64), codes=("observation",))
    inputs = Normalizer.initial(space, enabled=True)({"observation": np.float32([6, 1])})
    np.testing.assert_array_equal(inputs["observation"].T, [[0, 1, 1], [1, 0, 0]])
    with pytest.raises(TropismError, match="whole numbers"):
        Space(spaces.Box(0, 6), codes=("observation",))
    for code in (-1, 8, 0.5):
        with pytest.raises(TropismError, match="from 0 to 6"):
            space.read(np.array([code, 1]))


@pytest.mark.parametrize(
    ("shape", "network", "expected"),
    [
        ((7, 7, 3), Network(), True),
        ((8, 8, 3), Network(), False),
        ((8, 8, 3), Network(codes="observation"), True),
        ((7, 7, 3), Network(codes=()), False),
        ((7, 7, 3), Network(encoder=abs), False),
        ((7, 7, 3), tropism.SoftTree(depth=1), False),
    ],
)
def test_only_a_grid_too_small_for_a_picture_holds_codes_by_default(shape, network, expected):
    problem = Problem(
        Space(spaces.Box(0, 255, shape, np.uint8)), ActionSpace(spaces.Discrete(2)), 1
    )
    (leaf,) = network.read(problem).observations.leaves
    assert leaf.holds_codes == expected


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("codes", [None, ()])
def test_a_rule_about_codes_is_learned_only_if_they_are_read_as_such(codes):
    agent = train(Tiles(), ppo(codes=codes), 4000)
    score = tropism.evaluate(agent, Tiles(), episodes=200).mean
    assert score > 0.95 if codes is None else score < 0.7
