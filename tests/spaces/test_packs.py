"""An observation of many fields is packed, and behaves as if it were not."""

import pickle

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tropism
from tests.support import SMALL, TWO, UNIT, arrays, assert_same_arrays, assert_same_exported, train
from tropism.core.fields import concatenate
from tropism.data.episodes import read_episodes
from tropism.nn.leaf_networks import network_for
from tropism.nn.normalization import Normalizer
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.spaces.validation import read_terminal
from tropism.storage.naming import from_names, name_arrays

KINDS = [
    spaces.Box(-9, 9, ()),
    spaces.Box(-9, 9, (1,)),
    spaces.Box(-9, 9, (2, 3)),
    spaces.Box(-1e9, 1e9, (2,), np.float64),
    spaces.Box(0, 200, (2,), np.uint8),
    spaces.Box(0, 255, (8, 8), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 4], start=[5, 0]),
    spaces.MultiBinary(2),
]
SENSORS = spaces.Dict({f"s{i:02}": UNIT for i in range(12)} | {"t0": TWO, "t1": TWO})


def readings(**changes):
    return {f"s{i:02}": np.float32([i / 20]) for i in range(12)} | {"t0": 0, "t1": 1} | changes


@given(st.lists(st.sampled_from(KINDS), min_size=9, max_size=14), st.integers(0, 99))
def test_packed_fields_are_those_that_each_leaf_reads(parts, seed):
    declared = spaces.Tuple(parts, seed=seed)
    space, value = Space(declared), declared.sample()
    stored = space.zeros(1)
    for array, x in zip(space.arrays(stored), space.read(value), strict=True):
        array[0] = x
    expected = {x.name: x.read(part)[None] for x, part in zip(space.leaves, value, strict=True)}
    expected = {x.name: expected[x.name].astype(x.storage) for x in space.leaves}
    assert len(space.packs) <= 5 + sum(x.shape == (8, 8) for x in parts)
    assert_same_arrays(dict(stored), expected)
    assert_same_arrays(name_arrays(stored), expected)
    assert_same_arrays(dict(from_names(stored, expected)), expected)
    assert jax.tree.structure(pickle.loads(pickle.dumps(stored))) == jax.tree.structure(stored)


def test_inputs_are_joined_in_the_order_of_the_leaves():
    declared = spaces.Tuple(KINDS * 2, seed=0)
    space, value = Space(declared), declared.sample()
    stored = {x.name: x.read(part)[None] for x, part in zip(space.leaves, value, strict=True)}
    names = [leaf.name for leaf in space.leaves]

    @jax.jit
    def both(stored):
        inputs = Normalizer.initial(space, enabled=False)(stored)
        each = [network_for(x).to_input(stored[x.name], None).ravel() for x in space.leaves]
        return concatenate(inputs, names, (1,))[0], each

    joined, each = both(stored)
    np.testing.assert_array_equal(joined, np.concatenate(each))


def test_values_may_be_given_in_any_form_that_a_single_field_takes():
    space = Space(SENSORS, missing={"s03": -1, "s04": -1})
    mixed = readings(s01=0.05, s02=[0.1], s03=None, s04=-1, t1=np.array(1.0))
    clean = readings(s03=np.float32([np.nan]), s04=np.float32([-1]))
    for a, b in zip(space.read(mixed), space.read(clean), strict=True):
        np.testing.assert_array_equal(a.astype("f"), b)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"s07": np.float32([np.inf])}, "observation.s07 must be finite"),
        ({"s07": np.zeros(2), "s08": np.zeros(0)}, r"observation.s07 has shape \(2,\)"),
        (dict.fromkeys(list(SENSORS)[:12], np.zeros(2)), r"observation.s00 has shape \(2,\)"),
        ({"s07": ["0.5"]}, "observation.s07 must be a number"),
        ({"t1": 2}, "observation.t1 must be whole and from 0 to 1"),
    ],
)
def test_an_error_names_the_field(changes, message):
    with pytest.raises(tropism.TropismError, match=message):
        Space(SENSORS).read(readings(**changes))


def test_a_terminal_observation_keeps_only_its_unreadable_fields():
    problem = Problem(Space(SENSORS), ActionSpace(TWO), 1)
    space, last = problem.observations, readings(s01=np.nan, s02=-0.5)
    checked = read_terminal(problem, last, {}, None, space.read(readings()))
    np.testing.assert_allclose(checked.fields[0][:4], [0, 0.05, -0.5, 0.15])


def test_a_recorded_tuple_keeps_its_order_beyond_ten_parts():
    parts = [spaces.Box(0, 99, (8, 8), np.uint8)] * 12  # These are images, and are not packed.
    problem = Problem(Space(spaces.Tuple(parts)), ActionSpace(TWO), 1)
    observation = tuple(np.full((8, 8), i) for i in range(12))
    episode = {"observations": [observation] * 2, "actions": [0]}
    steps = read_episodes(problem, [episode], scaled=True, masked=(), needs_rewards=False).steps
    assert [steps.observation[f"observation.{i}"].max() for i in range(12)] == list(range(12))


class Plant(gym.Env):
    """Shows the same numbers as four fields, or one by one."""

    action_space = UNIT

    def __init__(self, split):
        def one(i):
            return spaces.Box(-9, 9, (1,) if i % 2 else ())

        self.split, clock = split, spaces.Box(0, 2e9, (3,), np.float64)
        fields = {"a": spaces.Box(-9, 9, (6,)), "b": spaces.MultiDiscrete([3, 3]), "c": clock}
        fields["d"] = spaces.Box(-9, 9, (2,))
        if split:
            fields = {
                "a": spaces.Tuple([one(i) for i in range(6)]),
                "b": spaces.Tuple([spaces.Discrete(3)] * 2),
                "c": spaces.Tuple([spaces.Box(0, 2e9, (), np.float64)] * 3),
                "d": spaces.Tuple([one(0)] * 2),
            }
        self.observation_space = spaces.Dict(fields)

    def _show(self):
        rng = self.np_random
        self.target = rng.normal(size=6) * np.arange(1, 7) / 9
        gappy = np.where(rng.random(2) < 0.3, -7.0, rng.random(2))
        shown = {"a": self.target, "b": rng.integers(3, size=2), "c": 1.7e9 + rng.normal(size=3)}
        shown["d"] = gappy
        if not self.split:
            return shown
        parts = {key: zip(x, self.observation_space[key], strict=True) for key, x in shown.items()}
        return {key: tuple(x.reshape(s.shape) for x, s in pairs) for key, pairs in parts.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show(), {}

    def step(self, action):
        self.t += 1
        reward = -abs(float(action[0]) - self.target[1])
        return self._show(), reward, self.t == 7, False, {}


NETWORK = SMALL.replace(missing={"d": -7})
OFF_POLICY = {"network": NETWORK, "warmup_steps": 32, "batch_size": 16, "replay_capacity": 200}


@pytest.mark.parametrize(
    "settings",
    [
        tropism.PPO(network=NETWORK, rollout_steps=16, epochs=2, explore=True),
        pytest.param(tropism.DQN(bins=3, **OFF_POLICY), marks=pytest.mark.slow),
    ],
)
def test_an_agent_learns_the_same_from_many_fields_as_from_few(settings, tmp_path):
    few, many = (
        train(Plant, settings, 96, envs=2, env_kwargs={"split": x}, eval_episodes=0)
        for x in (False, True)
    )
    kept = ({k: x for k, x in arrays(a).items() if "/observation" not in k} for a in (few, many))
    assert_same_arrays(*kept, atol=1e-4, rtol=1e-3)
    assert few.updates
    assert len(many._core.learner.problem.observations.packs) == 4

    many.save(tmp_path / "agent", replay=True)
    assert_same_arrays(tropism.load(tmp_path / "agent"), many)
    assert_same_exported(many.policy(), Plant(True), tmp_path / "policy.onnx", episodes=1)
