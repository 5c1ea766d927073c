"""What critics learn from, given rewards with a large constant or with rare outliers."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

from tropism.algorithms.common.rewards import RewardTransform, outlier_warnings
from tropism.data.trajectory import zero_trajectory
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

STEPS, ENVS, ROLLOUT = 4000, 8, 50
OPTIONS = spaces.Discrete(3)
TIME = np.arange(STEPS)[:, None] + np.zeros(ENVS, int)


class Log:
    """Random actions in episodes of ten steps, with ordinary rewards of 0 or 1."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.action = self.random.integers(3, size=TIME.shape)
        self.seen = self.random.normal(size=(*TIME.shape, 2)).astype("f")
        self.ordinary = 1.0 * self.happens(0.5)
        self.terminated = TIME % 10 == 9

    def happens(self, chance):
        return self.random.random(TIME.shape) < chance

    def transformed(self, reward, actions=OPTIONS):
        problem = Problem(Space(spaces.Box(-9, 9, (2,))), ActionSpace(actions), ENVS)
        rows = zero_trajectory(problem, TIME.shape, 0, np).replace(
            observation={"observation": self.seen},
            action=np.float32(self.action[..., None]),
            reward=np.float32(reward),
            terminated=self.terminated,
            first=np.roll(self.terminated, 1, 0) | (TIME == 0),
            valid=TIME >= 0,
        )
        transform = RewardTransform.initial(problem, 0)
        for start in range(0, STEPS, ROLLOUT):
            part = jax.tree.map(lambda x, start=start: x[start : start + ROLLOUT], rows)
            transform = transform.update(part, part.observation, part.carry)
        self.transform = transform
        return np.asarray(transform(rows.reward, rows.action))


@pytest.mark.parametrize("kind", ["binary", "normal", "sparse", "constant", "a goal"])
def test_tidy_rewards_are_unchanged(kind):
    log = Log()
    reward = {
        "binary": log.ordinary,
        "normal": 3 * log.seen[..., 0] - 6,
        "sparse": 100.0 * log.happens(0.001),
        "constant": -1.0 + 0 * TIME,
        "a goal": np.where(
            (TIME == 2009) & (np.arange(ENVS) == 0), 100, -0.1 * np.tanh(log.seen[..., 0]) ** 2
        ),
    }[kind]
    np.testing.assert_allclose(log.transformed(reward), reward, rtol=1e-5, atol=1e-6)
    found = log.transform.statistics
    size = np.hypot(found.mean, found.std)
    assert size == pytest.approx(np.sqrt(np.mean(reward**2)), rel=0.05)


def test_a_constant_is_subtracted_only_while_no_episode_ends_early():
    log = Log()
    np.testing.assert_allclose(log.transformed(log.ordinary + 1000), log.ordinary - 0.5, atol=0.1)
    left = [log.transform.offset_value(0.5, step) for step in (0, 8, 9)]
    assert left == pytest.approx([1000.5 * x for x in (2 - 2**-9, 1.5, 1)], rel=1e-3)

    log.terminated[3005, 2] = True  # Now every step that is survived earns 1000.
    np.testing.assert_array_equal(log.transformed(log.ordinary + 1000), log.ordinary + 1000)
    assert log.transform.offset_value(0.5, 0) == 0


@pytest.mark.parametrize("size", [1e6, -1e6])
def test_a_single_outlier_has_bounded_influence(size):
    log = Log()
    reward = np.where((TIME == 1001) & (np.arange(ENVS) == 3), size, log.ordinary)
    np.testing.assert_allclose(log.transformed(reward), reward.clip(-4.5, 5.5), atol=0.01)
    assert log.transform.statistics.std == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_an_unavoidable_penalty_is_spread_over_all_steps(seed):
    log = Log(seed)
    log.terminated = log.happens(0.1)
    reward = log.ordinary - 100 * log.happens(0.01)
    found = log.transformed(reward)
    assert found.mean() == pytest.approx(reward.mean(), abs=0.01)
    assert found.std() < 1 < reward.std() / 9
    assert "Nothing that the agent sees or does" in str(outlier_warnings(log.transform))


def test_a_penalty_of_one_option_is_charged_to_it_at_its_mean():
    log = Log()
    reward = log.ordinary - 100 * log.happens(0.02) * (log.action == 2)
    found = log.transformed(reward)
    for option in range(3):
        taken = log.action == option
        assert found[taken].mean() == pytest.approx(reward[taken].mean(), abs=0.05)
        assert found[taken].std() < 1
    assert not outlier_warnings(log.transform)


@pytest.mark.parametrize("cause", ["state", "state and action", "earlier action", "size"])
def test_a_penalty_with_any_other_cause_stays_where_it_was(cause):
    log = Log()
    high = log.seen[..., 1] > 0
    risk = {
        "state": 0.2 * (abs(log.seen[..., 0]) < 0.05),
        "state and action": 0.02 * (high == (log.action == 0)),
        "earlier action": 0.02 * (np.roll(log.action, 1, 0) == 1),
        "size": 0.01,
    }[cause]
    reward = log.ordinary - log.happens(risk) * np.where(high | (cause != "size"), 100, 20)
    np.testing.assert_allclose(log.transformed(reward), reward, atol=1e-3)


def test_a_penalty_that_dwarfs_all_else_is_scaled_down_and_still_outweighs_it():
    log = Log()
    hit = log.happens(0.1) & (log.seen[..., 0] > 1)
    found = log.transformed(log.ordinary - 1e6 * hit)
    np.testing.assert_array_equal(found[~hit], log.ordinary[~hit])
    assert -3 < found.mean() < -1
    assert log.transform.dominated


def test_a_gamble_that_loses_still_does_beside_a_tiny_cost_per_step():
    log = Log()
    log.terminated = log.happens(0.04) & (log.action == 1)
    prize = np.where(log.happens(0.5), 100, -200)
    reward = log.terminated * prize - 0.01 * log.random.random(TIME.shape)
    np.testing.assert_allclose(log.transformed(reward), reward, atol=1e-3)


def test_a_smaller_kind_of_penalty_keeps_its_size_beside_one_that_is_scaled_down():
    log = Log()
    small = log.happens(0.05) & (log.seen[..., 0] < -1)
    reward = log.ordinary - 20 * small - 1e6 * (log.happens(0.05) & (log.seen[..., 0] > 1))
    np.testing.assert_allclose(log.transformed(reward)[small], reward[small], atol=1e-3)


@pytest.mark.parametrize("size", [50, -50])
def test_an_outlier_that_depends_on_inputs_only_together_stays_where_it_was(size):
    log = Log()
    cause = (log.action == 0) == ((log.seen[..., 0] > 0) ^ (log.seen[..., 1] > 0))
    reward = log.ordinary + size * (log.happens(0.03) & cause)
    np.testing.assert_allclose(log.transformed(reward), reward, atol=1e-3)


@pytest.mark.parametrize("spread", [0, 1000])
def test_a_rare_penalty_among_constant_rewards_is_spread_too(spread):
    log = Log()
    log.terminated = log.happens(0.1)
    reward = 1 - log.happens(0.001) * (500 + spread * log.random.random(TIME.shape))
    found = log.transformed(reward)
    assert found.mean() == pytest.approx(reward.mean(), abs=0.05)
    assert found.std() < reward.std() / 3


@pytest.mark.parametrize(("chance", "edge"), [(0.005, 0.5), (1.0, 0.96)])
def test_a_risky_range_of_a_number_is_charged_by_bins_unless_the_risk_is_frequent(chance, edge):
    log = Log()
    log.action = log.random.uniform(-1, 1, TIME.shape)
    risky = log.action > edge
    reward = log.ordinary - 100 * (log.happens(chance) & risky) * np.where(chance < 1, 1, 0.5)
    found = log.transformed(reward, spaces.Box(-1, 1, ()))
    assert found[risky].mean() == pytest.approx(reward[risky].mean(), abs=0.05)
    assert found[~risky].mean() == pytest.approx(0.5, abs=0.02)
    assert found[risky].std() < 0.7
