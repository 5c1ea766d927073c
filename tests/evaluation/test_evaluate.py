import gymnasium as gym
import numpy as np
import pytest
from applied_tasks import Dispatch
from scipy import stats

import tropism
from tests.support import Scripted


def lean(observation):
    return int(observation[2] > 0)


def test_statistics_and_seeds():
    result = tropism.evaluate(lean, "CartPole-v1", episodes=12, seed=1)
    assert result.returns.tolist() == result.lengths.tolist()
    assert result.mean == pytest.approx(np.mean(result.returns))
    assert result.stderr == pytest.approx(stats.sem(result.returns))
    same = tropism.evaluate(lean, gym.make_vec("CartPole-v1", 5, "sync"), episodes=12, seed=1)
    assert same.returns.tolist() == result.returns.tolist()
    assert tropism.evaluate(lean, "CartPole-v1", episodes=12, seed=2).mean != result.mean


def test_every_actor_meets_the_same_episodes():
    class Recorder:
        def __init__(self, action):
            self.action, self.episodes = action, []

        def reset(self):
            self.episodes.append([])

        def __call__(self, observation):
            self.episodes[-1].append(observation.tolist())
            return self.action

    actors = Recorder(0), Recorder(1)
    for actor in actors:
        tropism.evaluate(actor, "tropism/CartPole-v1", episodes=4)
    left, right = ([episode[0] for episode in actor.episodes] for actor in actors)
    assert left == right
    assert len(set(map(tuple, left))) == 4


def test_a_function_that_takes_info_gets_the_mask():
    env = Scripted(pay=lambda action, t: action)
    env.action_masks = lambda: [env.t == 1, env.t != 1]
    result = tropism.evaluate(lambda x, info: np.argmax(info["action_mask"]), env, episodes=1)
    assert result.returns.tolist() == [2]


def test_the_random_policy_is_legal_uniform_and_repeatable():
    env = Dispatch()
    policy = tropism.random_policy(env.observation_space, env.action_space)
    first, again = (tropism.evaluate(policy, env, episodes=400) for _ in range(2))
    assert abs(first.mean - Dispatch.RANDOM) < 3 * first.stderr
    assert first.mean == again.mean


def test_an_endless_episode_stops_at_the_limit_and_says_so():
    with pytest.warns(tropism.TropismWarning, match="2 of 2 episodes had not ended after 10000"):
        result = tropism.evaluate(lambda x: 0, Scripted(length=None), episodes=2)
    assert (result.returns.tolist(), result.unfinished) == ([10_000] * 2, 2)
    assert np.isnan(result.mean)
    assert repr(result).startswith("No episode ended; 2 unfinished")


@pytest.mark.parametrize(
    ("max_steps", "mean", "printed"),
    [
        (None, 3, "Mean return 3 ± 1 over 2 episodes; 1 unfinished"),
        (6, 4, "Mean of the first 6 steps' rewards 4 ± 1.2 over 3 episodes; 1 were unfinished"),
    ],
)
def test_a_cut_episode_counts_only_within_a_horizon_that_was_asked_for(max_steps, mean, printed):
    lengths = iter([2, None, 4])
    env = Scripted(observe=lambda t: t or setattr(env, "length", next(lengths)) or 0)
    with pytest.warns(tropism.TropismWarning, match="1 of 3 episodes had not ended after"):
        result = tropism.evaluate(lambda x: 0, env, episodes=3, max_steps=max_steps)
    assert (result.mean, result.cut.tolist()) == (mean, [False, True, False])
    assert repr(result).startswith(printed)


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_the_environments_of_a_vector_do_not_share_a_controllers_memory(mode):
    class Counter:
        def reset(self):
            self.t = -1

        def __call__(self, observation):
            self.t += 1
            return self.t % 2

    def pay(action, t):
        return float(action == t % 2)

    makers = [lambda n=n: Scripted(pay=pay, length=n) for n in (10, 7, 3)]
    env = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode or "NextStep")
    result = tropism.evaluate(Counter(), gym.vector.VectorWrapper(env) if mode else env, episodes=5)
    assert result.returns.tolist() == [10, 7, 3, 10, 7]


def test_a_bad_reward_is_an_error():
    with pytest.raises(tropism.TropismError, match=r"step 1.*reward must be finite"):
        tropism.evaluate(lambda x: 0, Scripted(pay=lambda action, t: np.nan))
