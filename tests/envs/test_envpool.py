"""Against real EnvPool."""

import gymnasium as gym
import numpy as np
import pytest

import tropism
from tests.support import SMALL, Spy, assert_same_arrays, resume, train
from tropism import TropismError, TropismWarning
from tropism.envs.factory import open_envs
from tropism.evaluation.runner import time_limit

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")  # In EnvPool's spaces.

TINY = tropism.PPO(network=SMALL, rollout_steps=60, epochs=1, learning_rate=1e-3)


@pytest.fixture(scope="module")
def make():
    return pytest.importorskip("envpool").make_gymnasium


@pytest.mark.parametrize("form", ["plain", "wrapped", "asynchronous"])
def test_the_transitions_are_those_of_the_pools_own_stepping(make, form):
    options = {"num_envs": 3, "max_episode_steps": 15}
    pool = make("CartPole-v1", **options, batch_size=2 if form == "asynchronous" else 3)
    env = gym.wrappers.vector.ClipReward(pool, 0, 0.5) if form == "wrapped" else pool
    agent = tropism.Agent(Spy(length=80), pool.observation_space, pool.action_space)
    seed = agent._core.learner.env_seed() % (2**31 - 3)
    train(env, Spy(length=80), 240, eval_episodes=0)
    rows = Spy.take(2)
    assert rows.terminated.any()
    assert rows.truncated.any()
    assert (rows.reward == (0.5 if form == "wrapped" else 1)).all()

    own = make("CartPole-v1", max_episode_steps=15, seed=seed + 2)
    observation = own.reset()[0]
    for t, action in enumerate(rows.action.astype(int)):
        np.testing.assert_array_equal(rows.observation["observation"][t], observation[0])
        observation, _, terminated, truncated, _ = own.step(action)
        np.testing.assert_array_equal(rows.next_observation["observation"][t], observation[0])
        assert (rows.terminated[t], rows.truncated[t]) == (terminated[0], truncated[0])
        if terminated[0] or truncated[0]:
            observation = own.step(action)[0]  # The dummy step, which resets.


def test_seeds_select_the_episodes_although_the_pool_ignores_them(make):
    pool = make("Pendulum-v1", num_envs=2, max_episode_steps=5)
    first, again, other = (
        tropism.evaluate(lambda x: [0.0], pool, episodes=4, seed=seed).returns for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert len({*first, *other}) == 8
    findings = tropism.check(pool, steps=100)
    assert not findings.errors
    assert not [fact for fact in findings.facts if fact.endswith(": no")]


def test_a_run_resumes_exactly(make, tmp_path):
    options = {"env_kwargs": {"task_id": "CartPole-v1", "num_envs": 3}, "eval_episodes": 0}
    whole = train(make, TINY, 1200, **options)
    train(make, TINY, 600, out=tmp_path, **options)
    for _ in range(10):
        resume(tmp_path, env=make, steps=1200, max_seconds=0)
    assert_same_arrays(resume(tmp_path, env=make), whole)
    assert '"envpool.classic_control' in (tmp_path / "run.json").read_text()
    assert not [name for name in whole.metrics if "env_id" in name or "elapsed" in name]


def test_a_task_with_random_steps_says_that_it_cannot_resume_exactly(make, tmp_path):
    pool = make("FrozenLake8x8-v1", num_envs=8)
    train(pool, Spy(length=100), 1600, out=tmp_path, eval_episodes=0)
    with pytest.warns(TropismWarning, match="did not repeat"):
        assert resume(tmp_path, env=pool, algorithm=Spy(length=100), steps=2400).steps == 2400


def test_a_nested_observation_and_the_time_limit(make):
    pool = make("MiniGrid-Empty-5x5-v0", num_envs=2)
    train(pool, Spy(), 16, eval_episodes=0)
    assert Spy.take().observation["observation.direction"].shape == (8,)
    for env, limit in ((pool, 100), (gym.vector.VectorWrapper(pool), 100), (make("Catch-v0"), 0)):
        with open_envs(env, None, 1, None) as opened:
            assert time_limit(opened) == limit


def test_the_other_interface_and_games_are_refused(make):
    import envpool

    with pytest.raises(TropismError, match="several players"):
        train(make("TicTacToe-v1"), Spy(), 8)
    with pytest.raises(TropismError, match="make_gymnasium"):
        train(envpool.make_dm("CartPole-v1"), Spy(), 8)
