"""Against real gymnax. It pins its dependencies, so `.ci/run` gives each version an environment."""

import jax
import numpy as np
import pytest

import tropism
from tests.support import Spy, train

# gymnax 0 uses parts of JAX that are on their way out.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def gymnax():
    return pytest.importorskip("gymnax")


def test_a_time_limit_truncates_and_keeps_the_final_observation(gymnax):
    env, params = gymnax.make("Pendulum-v1")
    train((env, params.replace(max_steps_in_episode=4)), Spy(), 8, envs=1)
    rows = Spy.take()
    assert rows.truncated.tolist() == [False, False, False, True] * 2
    assert not rows.terminated.any()
    before, after = rows.observation["observation"], rows.next_observation["observation"]
    assert np.all(abs(after[3, :2] - before[3, :2]) < 0.4)
    assert not np.array_equal(after[3], before[4])


def test_a_failure_on_the_last_step_still_terminates(gymnax):
    env, params = gymnax.make("CartPole-v1")
    adapted, key = (
        tropism.from_gymnax(env, params.replace(max_steps_in_episode=1)),
        jax.random.key(0),
    )
    state = adapted.reset(key)[0]
    assert [bool(flag) for flag in adapted.step(state, 0, key)[3:5]] == [False, True]
    assert adapted.step(state.replace(x=9.0), 0, key)[3]


def test_ppo_learns_cartpole(gymnax):
    env, _ = gymnax.make("CartPole-v1")
    agent = train(env, tropism.PPO(), 40_000)
    assert tropism.evaluate(agent, env, episodes=5).mean > 200


def test_minatar_is_an_image(gymnax):
    agent = train(gymnax.make("Breakout-MinAtar"), Spy(), 8, envs=1)
    assert agent._core.learner.actor.backbone.encoder.images
    assert Spy.take().observation["observation"].shape == (8, 10, 10, 4)


@pytest.mark.parametrize("name", ["Reacher-misc", "Swimmer-misc", "PointRobot-misc"])
def test_bounds_that_are_computed_in_jax(gymnax, name):
    assert train(gymnax.make(name), Spy(), 8, envs=1).updates == 1


def test_a_wrapper_is_refused_rather_than_skipped(gymnax):
    from gymnax.wrappers import FlattenObservationWrapper

    with pytest.raises(tropism.TropismError, match="without wrappers"):
        train(FlattenObservationWrapper(gymnax.make("CartPole-v1")[0]), Spy(), 8)
