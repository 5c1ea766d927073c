import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import tropism
from tests.support import UNIT, Scripted, Spy, train
from tropism.agent.update import Counters
from tropism.data.trajectory import Trajectory
from tropism.policy.persistence import Persistence


def noise(share, length=40, rollouts=100, xp=np):
    """The noise of consecutive rollouts, as [steps, environments, values]."""
    counters = Counters(np.uint32([5, 6]), xp.arange(rollouts, dtype="uint32"), 0.0)
    return np.asarray(counters.noise((length, 8, 2), share, xp)).reshape(-1, 8, 2)


def repeats(x):
    return np.mean(x[1:] == x[:-1])


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_noise_repeats_for_its_share_of_the_time(share):
    within_a_hold = 1 - np.mean(1 / np.array([4, 8, 16, 32, 64]))
    assert repeats(noise(share)) == pytest.approx(share * within_a_hold, abs=0.04)


def test_held_noise_is_uniform_and_independent_between_environments_and_values():
    held = noise(1.0, rollouts=1000)[::64].reshape(-1, 16)
    assert stats.kstest(held.ravel(), "uniform").pvalue > 0.01
    assert abs(np.corrcoef(held.T) - np.eye(16)).max() < 0.2


def test_a_hold_continues_across_rollouts_and_is_the_same_in_jax():
    np.testing.assert_array_equal(noise(1.0, 5, 80), noise(1.0, 40, 10))
    np.testing.assert_array_equal(noise(0.5, 5, 80), noise(0.5, 5, 80, jnp))


@pytest.mark.parametrize(
    ("pay", "ends", "held"),
    [
        (lambda action, t: 0.0, (False, True), True),
        (lambda action, t: -1.0, (False, True), True),
        (lambda action, t: -1.0, (True, False), False),
        (lambda action, t: 1.0, (False, True), False),
        (lambda action, t: float(t == 4), (False, True), False),
        (lambda action, t: -float(t == 4), (False, True), False),
    ],
    ids=["nothing", "costs", "costs end", "survival", "rewards", "penalties"],
)
def test_discrete_actions_repeat_only_without_a_signal(pay, ends, held):
    env = Scripted(pay=pay, length=10, ends=ends)
    agent = train(env, Spy(length=128), 2048, eval_episodes=0)
    actions = np.array(env.actions[-1500:])
    assert (agent.metrics["held_noise"] > 0.5) == held
    assert repeats(actions) > 0.7 if held else repeats(actions) < 0.55


@pytest.mark.parametrize(
    ("correlated", "terminates", "held"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_continuous_actions_repeat_despite_a_signal(correlated, terminates, held):
    env = Scripted(action_space=UNIT, ends=(terminates, not terminates))
    train(env, Spy(length=128, correlated_noise=correlated), 4096, eval_episodes=0)
    assert (repeats(Spy.take().action) > 0.1) == held


@pytest.mark.parametrize(
    ("elements", "reward", "expected"), [(0, 1, 0.3), (2, 1, 0.3), (3, 1, 0), (3, 0, 0.8)]
)
def test_off_policy_noise_of_many_elements_is_held_only_without_a_signal(
    elements, reward, expected
):
    steps = Trajectory(**dict.fromkeys(Trajectory.__dataclass_fields__))
    ended = np.ones((1000, 1), bool)
    steps = steps.replace(reward=reward * ended, valid=ended, truncated=ended, terminated=~ended)
    share = Persistence.initial().update(steps, off_policy=True, continuous=elements).share
    assert share == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Every reward was -1")
@pytest.mark.parametrize("correlated", [True, False])
def test_momentum_is_found_only_with_correlated_noise(correlated):
    agent = train("tropism/MountainCar-v0", tropism.PPO(correlated_noise=correlated), 100_000)
    assert (tropism.evaluate(agent, "MountainCar-v0", episodes=10).mean > -180) == correlated
