"""`compare`, `sweep`, and what `evaluate` tells of episodes."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import tropism
from tests.support import UNIT, Scripted
from tropism import TropismError, TropismWarning


class Market(gym.Env):
    """One step. The return is a large, skewed shared term, plus the action times a noisy gain."""

    observation_space, action_space = UNIT, UNIT

    def __init__(self, gain=1.0, fee=0.0, seeded=True):
        self.gain, self.fee, self.unseeded = gain, fee, None if seeded else np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, "f"), {}

    def step(self, action):
        rng = self.unseeded or self.np_random
        reward = rng.exponential(10) + action[0] * rng.normal(self.gain) - self.fee
        return np.zeros(1, "f"), reward, True, False, {"used": float(action[0])}


RULES = {"idle": lambda x: np.float32([0]), "full": lambda x: np.float32([1])}


def test_the_difference_is_that_of_a_paired_t_test():
    result = tropism.compare(RULES, Market, episodes=40)
    assert (
        result["full"].returns == tropism.evaluate(RULES["full"], Market, episodes=40).returns
    ).all()
    expected = stats.ttest_rel(result["full"].returns, result["idle"].returns).confidence_interval()
    np.testing.assert_allclose(result.difference("full", "idle")[1:], expected)
    assert result.difference("full", "idle", of="used") == (1, 1, 1)
    assert "full beats idle by" in repr(result)
    assert result.verdict("idle", "full").startswith("idle loses to full by")
    equal = tropism.compare(RULES, Market, env_kwargs={"gain": 0})
    assert "cannot be told apart" in equal.verdict("full", "idle")


def test_an_environment_that_ignores_its_seed_is_not_paired():
    with pytest.warns(TropismWarning, match="not paired"):
        result = tropism.compare(RULES, Market, episodes=40, env_kwargs={"seeded": False})
    test = stats.ttest_ind(result["full"].returns, result["idle"].returns, equal_var=False)
    np.testing.assert_allclose(result.difference("full", "idle")[1:], test.confidence_interval())
    assert "not paired" in repr(result)


@pytest.mark.long
@pytest.mark.parametrize(("episodes", "trials"), [(30, 1000), (200, 600)])
def test_the_interval_covers_a_known_difference(episodes, trials):
    results = (tropism.compare(RULES, Market, episodes=episodes, seed=x) for x in range(trials))
    gaps = [result.difference("full", "idle") for result in results]
    assert 0.93 <= np.mean([x.low <= 1 <= x.high for x in gaps]) <= 0.97
    assert np.mean([x.low <= 0 <= x.high for x in gaps]) < 0.01


def test_a_sweep_covers_the_grid(tmp_path):
    grid = {"gain": [-20, 20], "fee": np.array([0, 100, 200])}
    result = tropism.sweep(RULES, Market, grid, episodes=20)
    gaps = result.means("full") - result.means("idle")
    np.testing.assert_allclose(gaps, [[-20] * 3, [20] * 3], atol=1)
    np.testing.assert_allclose(np.diff(result.means("idle")), -100)
    assert result.worst("full") == ({"gain": -20, "fee": 200}, result.means("full")[0, 2])
    assert repr(result).splitlines()[0].split() == ["gain", "fee", "idle", "full"]
    result.plot(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_delays_a_finished_environment():
    env = Scripted(pay=lambda action, t: action[0], action_space=UNIT)
    result = tropism.sweep({"ramp": lambda x: x / 2}, env, {"action_delay": [0, 1, 2]}, episodes=2)
    assert result.means("ramp").tolist() == [1.5, 0.5, 0]
    reused = np.zeros(1)
    policies = {"ramp": lambda x: np.divide(x, 2, out=reused)}
    assert tropism.sweep(policies, env, {"action_delay": 1}, episodes=2).means("ramp") == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tropism.compare([RULES["idle"]], Market), "dict by name"),
        (lambda: tropism.compare({"a": 3}, Market), r"policies\['a'\] must be"),
        (lambda: tropism.compare(RULES, Market, episodes=2)["ful"], "Did you mean 'full'"),
        (lambda: tropism.sweep(RULES, Market, {"gain": []}), "at least one value"),
        (lambda: tropism.sweep(RULES, Market, {"gain": range(10**9)}), "Points in the grid"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(TropismError, match=message):
        call()


def test_evaluate_tells_what_happened_in_the_episodes():
    def inform(t):
        return {"heat": 2.0 * t, "is_success": t == 3, "text": "", "deep": {"trip": t == 1}}

    env = Scripted(inform=inform, ends=(True, False), action_space=UNIT)
    result = tropism.evaluate(lambda x: x**2 / 4, env, episodes=2)
    assert {name: x.tolist() for name, x in result.sums.items()} == {
        "heat": [12, 12],
        "is_success": [1, 1],
        "deep.trip": [1, 1],
    }
    assert (result.last["heat"].tolist(), result.last["deep.trip"].any()) == ([6, 6], False)
    assert (result.success, result.terminated.all()) == (1, True)
    assert result.action_change == {"action": 0.5}
    assert "Mean sum of heat: 12\n" in result.details()
    spread = tropism.evaluate(RULES["idle"], Market, episodes=21)
    assert spread.quantile(0.05) == sorted(spread.returns)[1]
    assert spread.success is None
