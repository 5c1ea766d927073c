"""Against real Gym and Shimmy."""

import importlib.util
import sys
import types

import numpy as np
import pytest

import tropism
from tests.support import SMALL, TWO, UNIT, Spy, assert_same_arrays, resume, train
from tropism import TropismError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # In Gym.


@pytest.fixture(scope="module")
def gym():
    pytest.importorskip("shimmy")
    return pytest.importorskip("gym")


@pytest.fixture(scope="module")
def legacy(gym):
    class Legacy(gym.Env):
        """Has the interface of Gym 0.21. It counts from a random start, and action 1 ends it."""

        observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

        def __init__(self, length=3):
            self.length = length

        def reset(self):
            self.x, self.t = self.np_random.uniform(0, 1, 1), 0
            return self.x

        def step(self, action):
            self.t += 1
            late = self.t == self.length and not action
            return self.x + self.t, 1.0, bool(action or late), {"TimeLimit.truncated": late}

    gym.register("Old-v0", entry_point=Legacy, max_episode_steps=3, kwargs={"length": 9})
    return Legacy


@pytest.mark.parametrize("registered", [False, True])
def test_four_values_keep_truncation_apart_from_termination(legacy, registered):
    train("gym:Old-v0" if registered else legacy, Spy(length=100), 1000, envs=1, eval_episodes=0)
    rows = Spy.take()
    time = rows.next_observation["observation"][:, 0].astype(int)
    np.testing.assert_array_equal(rows.terminated, rows.action[:, 0] == 1)
    np.testing.assert_array_equal(rows.truncated & ~rows.terminated, (time == 3) & ~rows.terminated)
    assert (rows.truncated & ~rows.terminated).any()


def test_four_values_are_seeded_and_resume_exactly(legacy, tmp_path):
    settings = tropism.PPO(network=SMALL, rollout_steps=20, epochs=1, learning_rate=1e-3)
    whole = train(legacy, settings, 160, envs=2, eval_episodes=0)
    train(legacy, settings, 80, envs=2, eval_episodes=0, out=tmp_path)
    assert_same_arrays(resume(tmp_path, env=legacy, steps=160), whole)


def test_five_values_give_the_episodes_of_the_same_task_in_gymnasium(gym):
    def rule(observation):
        return int(observation[2] > 0)

    old, new = (
        tropism.evaluate(rule, x, episodes=5) for x in (gym.make("CartPole-v1"), "CartPole-v1")
    )
    np.testing.assert_array_equal(old.returns, new.returns)
    assert len(set(old.returns)) > 1


def test_without_shimmy_the_error_says_what_to_install(monkeypatch):
    env = type("Env", (), {"unwrapped": property(lambda self: self), "step": None})
    monkeypatch.setitem(sys.modules, "gym", types.SimpleNamespace(Env=env))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TropismError, match="pip install shimmy"):
        train(env, Spy(), 8)


def test_a_class_with_no_base_is_told_which_to_take():
    class Plain:
        observation_space, action_space = UNIT, TWO

        def reset(self): ...

        def step(self, action): ...

    with pytest.raises(TropismError, match=r"subclass of gymnasium.Env.*shimmy"):
        train(Plain, Spy(), 8)
