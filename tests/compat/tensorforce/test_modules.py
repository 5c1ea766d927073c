"""The modules that Tensorforce's programs import from."""

import importlib
import pkgutil

import pytest

import tropism
from tests.compat.tensorforce.plants import Valve
from tropism.compat import tensorforce
from tropism.compat.tensorforce import Agent, Environment, Runner, TensorforceError
from tropism.compat.tensorforce.agents import ConstantAgent, DQNAgent, Recorder, TensorforceAgent
from tropism.compat.tensorforce.environments import OpenAIGym, ViZDoom

SPECS = Valve().states(), Valve().actions()


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("agents", "Agent", Agent),
        ("agents.agent", "Agent", Agent),
        ("agents.dqn", "DeepQNetwork", DQNAgent),
        ("environments", "Environment", Environment),
        ("environments.environment", "Environment", Environment),
        ("environments.openai_gym", "OpenAIGym", OpenAIGym),
        ("execution", "Runner", Runner),
        ("execution.runner", "Runner", Runner),
        ("exception", "TensorforceError", tropism.TropismError),
    ],
)
def test_names_are_where_tensorforce_has_them(module, name, expected):
    assert getattr(importlib.import_module(f"{tensorforce.__name__}.{module}"), name) is expected
    assert pkgutil.resolve_name(f"{tensorforce.__name__}:{module}.{name}") is expected


def test_an_agents_class_makes_what_its_key_does(tmp_path):
    valve, sizes = Environment.create(Valve), {"memory": 500, "batch_size": 8}
    by_class = DQNAgent(*SPECS, 500, 8), Agent.create(DQNAgent, valve, **sizes)
    assert {str(x) for x in by_class} == {str(Agent.create("dqn", valve, **sizes))}
    agent = ConstantAgent(*SPECS, action_values=1)
    agent.initialize()
    agent.save(tmp_path)
    assert ConstantAgent.load(tmp_path).act([0.5]) == 1
    assert Recorder(lambda x: int(x[0] > 0.5), *SPECS).act([0.8]) == 1


def test_the_gym_class_keeps_its_time_limit():
    environment = OpenAIGym("MountainCar-v0", max_episode_steps=3)
    for _ in range(2):
        environment.reset()
        assert [environment.execute(1)[1] for _ in range(3)] == [0, 0, 2]


@pytest.mark.parametrize("make", [lambda: ViZDoom("basic"), lambda: TensorforceAgent(*SPECS)])
def test_what_is_not_translated_is_refused_when_it_is_made(make):
    with pytest.raises(TensorforceError, match="does not translate"):
        make()
