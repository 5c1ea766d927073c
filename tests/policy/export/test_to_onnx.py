"""Exported files, played beside their policies through whole episodes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import hypothesis
import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from applied_tasks import Dispatch, Thermostat
from gymnasium import spaces

import tropism
from tests import strategies
from tests.support import SMALL, Scripted, Tangle, assert_same_exported, scrambled, train
from tropism.backends import onnx_ops
from tropism.envs.compiled.base import AsGymnasium

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "policy.onnx"


def sampled(observation_space, action_space):
    observation_space.seed(0)
    return Scripted(
        lambda t: observation_space.sample(),
        length=8,
        observation_space=observation_space,
        action_space=action_space,
    )


def test_the_interface(file):
    network = tropism.Network(hidden=(8,), recurrent="lstm", recurrent_size=4)
    env = AsGymnasium(Tangle())
    policy = scrambled(tropism.PPO(network=network), env)
    assert_same_exported(policy, env, file)
    model = onnx.load(file)
    onnx.checker.check_model(model, full_check=True)

    def described(values):
        kinds = {value.name: value.type.tensor_type for value in values}
        return {
            name: (
                onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name,
                *(size.dim_param or size.dim_value for size in kind.shape.dim),
            )
            for name, kind in kinds.items()
        }

    assert described(model.graph.input) == {
        "observation.flags": ("int8", "batch", 2, 2),
        "observation.gears": ("int64", "batch", 2, 1),
        "observation.sensors.0": ("float32", "batch", 2),
        "observation.sensors.1": ("int64", "batch"),
        "action_mask.gears": ("bool", "batch", 5),
        "action_mask.rest.1": ("bool", "batch", 2),
        "action_mask.tool": ("bool", "batch", 3),
        "carry": ("float32", "batch", 8),
    }
    assert described(model.graph.output) == {
        "action.gears": ("int64", "batch", 2),
        "action.rest.0": ("float32", "batch", 2),
        "action.rest.1": ("int8", "batch", 2),
        "action.tool": ("int64", "batch"),
        "next_carry": ("float32", "batch", 8),
        "valid": ("bool", "batch"),
    }
    about = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    tool = {"type": "Discrete", "dtype": "int64", "n": 3, "start": -1}
    assert dict(about["action_space"]["items"])["tool"] == tool
    assert about["masked"] == ["action.gears", "action.rest.1", "action.tool"]
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.parametrize("distribution", ["squashed", "beta"])
def test_raw_kelvins_and_pascals(distribution, file):
    policy = scrambled(tropism.PPO(distribution=distribution), Thermostat())
    assert_same_exported(policy, Thermostat(), file)


@pytest.mark.slow
@hypothesis.settings(max_examples=8, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(observations=strategies.nested_spaces, actions=strategies.nested_spaces)
def test_any_space(observations, actions, file):
    random = tropism.random_policy(spaces.Discrete(2), observations)
    env = Scripted(lambda t: random(0), observation_space=observations, action_space=actions)
    assert_same_exported(scrambled(tropism.PPO(network=SMALL), env), env, file)


def test_convolutions(file):
    screens = spaces.Dict(a=spaces.Box(0, 255, (2, 14, 15), np.uint8), b=spaces.Box(0, 1, (8, 8)))
    env = sampled(screens, spaces.Box(-5, 5, (2,)))
    assert_same_exported(scrambled(tropism.PPO(network=SMALL), env, spread=0.05), env, file)


class Eyes(eqx.Module):
    convolution: eqx.nn.Conv2d
    dropout: eqx.nn.Dropout
    last: object = eqx.field(static=True)

    def __init__(self, space, *, key, last=jax.nn.gelu):
        self.convolution, self.dropout = eqx.nn.Conv2d(1, 2, 3, key=key), eqx.nn.Dropout(0.5)
        self.last = last

    def __call__(self, x, key=None):
        return self.last(self.dropout(eqx.nn.MaxPool2d(2, 2)(self.convolution(x)), key=key))


def test_the_users_own_modules(file):
    def torso(size, *, key):
        return eqx.nn.MLP(size, 8, 8, 1, key=key)

    env = sampled(spaces.Box(-1, 1, (1, 6, 6)), spaces.Box(-5, 5, (2,)))
    settings = tropism.PPO(network=tropism.Network(encoder=Eyes, torso=torso))
    assert_same_exported(scrambled(settings, env), env, file)


class Lookup(eqx.Module):
    table: jax.Array

    def __init__(self, space, *, key):
        self.table = jax.random.normal(key, (5, 4))

    def __call__(self, one_hot):
        return self.table[one_hot.argmax()]


def test_a_module_that_indexes_its_weights(file):
    env = sampled(spaces.Discrete(5), spaces.Box(-5, 5, (2,)))
    settings = tropism.PPO(network=tropism.Network(encoder=Lookup))
    assert_same_exported(scrambled(settings, env), env, file)


def test_an_unknown_primitive_is_refused_by_name(file):
    def encoder(space, *, key):
        return Eyes(space, key=key, last=jax.lax.bessel_i0e)

    env = sampled(spaces.Box(-1, 1, (1, 6, 6)), spaces.Discrete(2))
    with pytest.raises(tropism.TropismError, match="bessel_i0e"):
        scrambled(tropism.PPO(network=tropism.Network(encoder=encoder)), env).export(file)
    assert not file.exists()


@pytest.mark.parametrize(("primitive", "wrong"), [("tanh", "Sigmoid"), ("sub", "Add")])
def test_a_wrong_translation_is_not_written(primitive, wrong, file, monkeypatch):
    file.write_text("the earlier policy")
    monkeypatch.setitem(onnx_ops._ELEMENTWISE, primitive, wrong)
    with pytest.raises(tropism.TropismError, match="action differs"):
        scrambled(tropism.PPO(distribution="squashed"), Thermostat()).export(file)
    assert file.read_text() == "the earlier policy"


def test_a_policy_that_samples_takes_its_noise(file):
    env = gym.make("Pendulum-v1")
    agent = tropism.Agent(tropism.PPO(initial_std=0.1), env.observation_space, env.action_space)
    agent.policy(deterministic=False).export(file)
    noise = np.random.default_rng(0).uniform(1e-6, 1, (4000, 2)).astype("f")
    feed = {"observation": np.zeros((4000, 3), "f"), "noise": noise}
    torque, _ = onnxruntime.InferenceSession(file).run(None, feed)
    assert (torque.mean(), torque.std()) == pytest.approx((0, 0.2), abs=0.01)


def run(file, **feed):
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def test_bad_input_gives_a_legal_action_and_is_flagged(file):
    env = sampled(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))
    env.inform = lambda t: {"action_mask": [1, 1, 1]}
    scrambled(tropism.PPO(network=SMALL), env).export(file)
    seen = np.float32([[0, 0.5], [np.nan, 0.5], [np.inf, 0], [3e30, 0], [0, 0.5]])
    masks = np.array([[0, 0, 1], [0, 0, 1], [0, 1, 0], [0, 0, 1], [0, 0, 0]], bool)
    found = run(file, observation=seen, action_mask=masks)
    assert found["action"][:4].tolist() == [2, 2, 1, 2]
    assert found["valid"].tolist() == [True, False, False, False, False]


def test_a_number_stays_in_bounds_whatever_the_input_and_the_memory(file):
    space = spaces.Dict(x=spaces.Box(-1, 1, (1,)), gear=spaces.Discrete(2))
    network = tropism.Network(hidden=(8,), recurrent="gru", recurrent_size=2)
    scrambled(tropism.PPO(network=network), sampled(space, spaces.Box(10, 20, (1,)))).export(file)
    feed = {"observation.x": np.float32([[0], [np.nan], [0], [0]])}
    feed["observation.gear"] = np.array([1, 1, 7, 1])
    found = run(file, **feed, carry=np.float32([[0, 0], [0, 0], [0, 0], [np.nan, 0]]))
    assert ((found["action"] >= 10) & (found["action"] <= 20)).all()
    assert np.isfinite(found["next_carry"]).all()
    assert found["valid"].tolist() == [True, False, False, False]


def test_a_clock_and_missing_readings_are_read_as_the_policy_reads_them(file):
    space = spaces.Dict(
        clock=spaces.Box(0, np.inf, (), np.float64),
        count=spaces.Box(0, 2**40, (), np.int64),
        flow=spaces.Box(-1, 1, (1,)),
    )
    flows = [0.5, -9999, np.nan, -0.5]

    def observe(t):
        t += env.np_random.integers(4)
        return {"clock": 1.7e9 + t / 2, "count": 2**39 + t, "flow": [flows[t % 4]]}

    env = Scripted(observe, length=8, observation_space=space, action_space=spaces.Box(-5, 5, ()))
    policy = scrambled(tropism.PPO(network=SMALL.replace(missing={"flow": -9999})), env, 0.1)
    assert_same_exported(policy, env, file)
    usual = {"clock": 1.7e9, "count": 2**39, "flow": [0.0]}
    for change in [{"clock": 1.7e9 + 2}, {"count": 2**39 + 3}, {"flow": [-9999]}]:
        assert abs(policy(usual | change) - policy(usual)) > 1e-3
    assert policy(usual | {"flow": [-9999]}) == policy(usual | {"flow": [None]})


def test_a_missing_package_names_its_extra(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(tropism.TropismError, match=r"\.\[export\]"):
        tropism.random_policy(spaces.Discrete(2), spaces.Discrete(2)).export(file)


@pytest.mark.slow
def test_the_example_needs_only_numpy_gymnasium_and_onnx_runtime(file, tmp_path):
    network = tropism.Network(hidden=(16,), recurrent="gru", recurrent_size=8)
    agent = train(Dispatch, tropism.PPO(network=network), 2000)
    assert_same_exported(agent.policy(), Dispatch(), file)
    for name in ("applied_tasks.py", "run_exported.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    without = "tropism", "jax", "equinox", "onnx", "pydantic"
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({without})); "
        "runpy.run_path('run_exported.py', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, file]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    policy, env, returns = agent.policy(), Dispatch(), np.zeros(100)
    for seed in range(100):
        observation, done = env.reset(seed=seed)[0], policy.reset()
        while not done:
            observation, reward, done, _, _ = env.step(policy(observation))
            returns[seed] += reward
    assert float(printed.stdout.split()[-1]) == pytest.approx(returns.mean(), abs=0.01)
