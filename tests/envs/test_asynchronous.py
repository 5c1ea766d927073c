"""An `AsyncVectorEnv` must give the run that the same environments give in one process."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

import tropism
from tests.support import SMALL, assert_same_arrays, resume, train

pytestmark = pytest.mark.slow

TINY = tropism.PPO(network=SMALL, rollout_steps=50, epochs=1, learning_rate=1e-3)


class Drift(gym.Env):
    """Random in its start, its steps and its length. It reuses its buffer, and has a mask."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, seed_every_reset):
        self.metadata = {"seed_every_reset": seed_every_reset}
        self.x = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None or self.metadata["seed_every_reset"]:
            self.rng = np.random.default_rng(seed)
        self.x[:] = self.rng.normal()
        return self.x, {}

    def action_masks(self):
        return [True, True, self.x[0] < 0]

    def step(self, action):
        assert self.action_masks()[action]
        self.x += action - 1 + self.rng.normal()
        return self.x, -abs(float(self.x[0])), abs(self.x[0]) > 4, self.rng.random() < 0.05, {}


MAKERS = [lambda: Drift(True), lambda: Drift(False)]


def vector(**options):
    return contextlib.closing(AsyncVectorEnv(MAKERS, context="spawn", **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"autoreset_mode": AutoresetMode.SAME_STEP}, marks=pytest.mark.long),
    ],
)
def test_it_trains_resumes_and_evaluates_like_a_synchronous_one(options, tmp_path):
    synchronous = gym.vector.SyncVectorEnv(MAKERS)
    expected = train(synchronous, TINY, 600, eval_episodes=0)
    with vector(**options) as env:
        whole = train(env, TINY, 600, eval_episodes=0)
        train(env, TINY, 200, eval_episodes=0, out=tmp_path)
        for _ in range(20):  # One step at a time, so that it also stops at the ends of episodes.
            env.reset(seed=99)
            resume(tmp_path, env=env, steps=600, max_seconds=0)
    with vector(**options) as env:
        resumed = resume(tmp_path, env=env)
        returns = [tropism.evaluate(whole, x, episodes=5).returns for x in (env, synchronous)]
        assert "A run would resume exactly: yes" in tropism.check(env, steps=100).facts
    assert_same_arrays(resumed, whole)
    assert_same_arrays(whole, expected)
    np.testing.assert_array_equal(*returns)
