"""`estimate`, against returns that are known exactly."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, UNIT, Scripted, scrambled
from tropism import TropismError


class Tank(gym.Env):
    """The level keeps half its value, and gains the action and noise. It costs its square."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.uniform(-1, 1, 1)
        return self.x, {}

    def step(self, action):
        self.t, self.x = self.t + 1, self.x / 2 + action + self.np_random.uniform(-0.5, 0.5)
        return self.x, -(self.x[0] ** 2), False, self.t == 10, {}


def best(x):
    return np.clip(-x / 2, -1, 1)


BEST = -10 / 12


def noisy(seed):
    rng = np.random.default_rng(seed)
    return lambda x: rng.uniform(-1, 1, 1)


def test_the_interval_covers_the_truth_and_excludes_the_logs_own_return():
    logs = (tropism.record(noisy(x), Tank, episodes=60, seed=x) for x in range(20))
    results = [tropism.estimate(best, log, env=Tank) for log in logs]
    assert sum(x.low <= BEST <= x.high for x in results) >= 17
    for x in results:
        assert abs(x.mean - BEST) < 0.1 * (BEST - x.logged)
        assert x.logged < -4 < x.low


def test_a_controller_is_estimated_from_its_own_log():
    result = tropism.estimate(best, tropism.record(best, Tank, episodes=100), env=Tank)
    assert result.low < BEST < result.high < result.low + 0.15


@pytest.mark.parametrize(
    "controller", [lambda x: np.clip(x / 4, -1, 1), lambda x: np.float32([0.8]), np.sign]
)
def test_a_log_that_never_tries_the_policys_actions_is_refused(controller):
    with pytest.raises(TropismError, match=r"does not cover.*in episode \d+, at step \d+ it would"):
        tropism.estimate(best, tropism.record(controller, Tank, episodes=100), env=Tank)


def test_one_untried_choice_at_the_start_is_refused():
    env = Scripted(length=50, observation_space=spaces.Box(0, 50, (1,)))
    rng = np.random.default_rng(0)
    log = tropism.record(lambda x: int(rng.integers(2) * (x[0] > 5)), env, episodes=20)
    with pytest.raises(TropismError, match="100% at one point"):
        tropism.estimate(lambda x: int(x[0] == 0), log, env=env)


def chain_log(fails, length=200):
    """Action 0 earns 1 and action 1 earns 2. Each ends the episode with its chance in `fails`."""
    rng, rows = np.random.default_rng(0), []
    for batch in range(600):
        for _ in range(length):
            rows.append((batch, 0.0, action := int(rng.integers(2)), 1 + action))
            if rng.random() < fails[action]:
                break
    frame = pd.DataFrame(rows, columns=["batch", "x", "a", "r"])
    return tropism.read_log(frame, observations="x", actions="a", reward="r", episode="batch")


def test_a_time_limit_is_not_taken_for_a_failure():
    result = tropism.estimate(lambda x: 1, chain_log([0, 0.1], 5), env=Scripted())
    assert result.low < 2 * (1 - 0.9**5) / 0.1 < result.high < result.low + 1


def test_a_policy_that_outlasts_the_log_needs_the_time_limit():
    log = chain_log([0, 0.3])
    with pytest.raises(TropismError, match="Give the time limit as max_steps"):
        tropism.estimate(lambda x: 0, log, env=Scripted())
    assert tropism.estimate(lambda x: 0, log, env=Scripted(), max_steps=100).mean == pytest.approx(
        100, 0.05
    )


@pytest.mark.parametrize(
    "settings",
    [
        tropism.PPO(network=SMALL.replace(recurrent="gru")),
        tropism.PPO(network=SMALL, max_action_change=0.2),
    ],
)
def test_a_policy_with_a_state(settings):
    policy = scrambled(settings, Tank())
    explore = noisy(0)
    log = tropism.record(lambda x: np.clip(1.5 * explore(x) + x / 4, -1, 1), Tank, episodes=300)
    result = tropism.estimate(policy, log)
    truth = tropism.evaluate(policy, Tank, episodes=1000)
    assert result.low < truth.mean < result.high
    assert not result.low < result.logged < result.high


def test_what_is_lacking_is_named():
    log = tropism.record(best, Tank, episodes=9)
    with pytest.raises(TropismError, match="needs 10 episodes, and there are 9"):
        tropism.estimate(best, log, env=Tank)
    with pytest.raises(TropismError, match="Give env"):
        tropism.estimate(best, log)


@pytest.mark.parametrize("space", [spaces.MultiBinary(2), spaces.Box(0, 1, (2,))])
def test_a_combination_that_was_never_tried_is_refused(space):
    env, rng = Scripted(action_space=space, length=10), np.random.default_rng(0)
    log = tropism.record(lambda x: np.eye(3)[rng.integers(3), :2], env, episodes=50)
    with pytest.raises(TropismError, match="for 100% of the policy's steps"):
        tropism.estimate(lambda x: np.ones(2), log, env=env)


def test_a_small_departure_from_a_fixed_controller_is_refused():
    def rule(threshold):
        return lambda x: int(x[2] + 0.5 * x[3] > threshold)

    env = gym.make("CartPole-v1", max_episode_steps=100)
    log = tropism.record(rule(0), env, episodes=15)
    assert tropism.estimate(rule(0), log, env=env).mean == pytest.approx(100, abs=1)
    with pytest.raises(TropismError, match="always acts alike"):
        tropism.estimate(rule(0.03), log, env=env)


def test_a_few_untried_steps_widen_the_interval():
    rng, rows = np.random.default_rng(0), []
    for batch in range(1000):
        x = int(rng.integers(25))
        action = int(rng.integers(2)) if x else 0
        rows.append((batch, x, action, action + rng.normal(0, 0.1)))
    frame = pd.DataFrame(rows, columns=["batch", "x", "a", "r"])
    log = tropism.read_log(frame, observations="x", actions="a", reward="r", episode="batch")
    tried, untried = (
        tropism.estimate(x, log, env=Scripted()) for x in (lambda x: int(x[0] > 0), lambda x: 1)
    )
    assert tried.coverage == 1 > untried.coverage > 0.9
    assert untried.low < 0.96 < untried.high
