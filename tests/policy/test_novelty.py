import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sparse_tasks import Stockroom

import tropism
from tests.support import (
    SMALL,
    Scripted,
    Spy,
    Tangle,
    arrays,
    assert_same_arrays,
    resume,
    train,
)
from tropism import TropismWarning
from tropism.envs.compiled.base import AsGymnasium
from tropism.nn.normalization import Normalizer
from tropism.policy.novelty import cells
from tropism.spaces.space import Space

ROUTE = [0, 1, 2, 1, 3]
pytestmark = pytest.mark.filterwarnings("ignore:The agent has learned nothing yet")


def walk(pay=lambda action, t: 0.0):
    """Each episode visits the cells 1, 2, 1 and 3."""
    return Scripted(ROUTE.__getitem__, pay, length=4, observation_space=spaces.Discrete(4))


def test_the_bonus_is_paid_once_per_episode_and_falls_with_the_count():
    agent = train(walk(), Spy(length=4, explore=True, explore_weight=0.5), 12, eval_episodes=0)
    expected = 0.5 * np.outer([1, 2**-0.5, 3**-0.5], [1, 1, 0, 1]).ravel()
    np.testing.assert_allclose(Spy.take().reward, expected, rtol=1e-6)
    assert agent.metrics["return"] == agent.metrics["reward"] == 0
    assert agent.metrics["novelty_bonus"] == pytest.approx(expected.mean())


@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-4, 0), (1e4, 0), (1, -50)])
def test_the_bonus_is_in_the_unit_of_the_rewards(unit, shift):
    env = walk(lambda action, t: unit * (t % 2) + shift)
    train(env, Spy(length=4, explore=True, explore_weight=1), 4, eval_episodes=0)
    bonus = (Spy.take().reward - shift) / unit - [0, 1, 0, 1]
    np.testing.assert_allclose(bonus, [0.5, 0.5, 0, 0.5], atol=1e-4)


def test_by_default_it_fades_to_a_thousandth_over_the_run():
    train(walk(), Spy(length=4, explore=True), 400, eval_episodes=0)
    assert Spy.take().reward[-1] == pytest.approx(1e-3 / 100**0.5, rel=1e-3)


def test_the_replay_holds_raw_rewards_and_its_bonus_fades():
    settings = tropism.DQN(network=SMALL, explore=True, warmup_steps=10**6, replay_capacity=999)
    learner = train(walk(), settings, 64, eval_episodes=0)._core.learner
    slots, live = learner.state.replay.slots, learner.state.replay.slots.live
    rewards = learner.current_settings.shaped_reward(learner.state, slots)
    assert not slots.reward.any()
    np.testing.assert_allclose(rewards[live], np.tile([1, 1, 0, 1], 16) * 1e-3 / 4, rtol=1e-3)


@pytest.mark.parametrize("shape", [(2,), (40,), (12, 12, 1)])
def test_cells_join_what_is_alike_and_separate_what_is_not(shape):
    space = Space(spaces.Dict(x=spaces.Box(-9, 9, shape), mode=spaces.Discrete(2)))
    normalizer, rng = Normalizer.initial(space, enabled=False), np.random.default_rng(0)
    x, other = rng.normal(size=(2, 200, *shape)).astype(np.float32)

    def share_equal(y, mode):
        fields = (
            {"observation.x": a, "observation.mode": np.full(200, b)}
            for a, b in [(x, 0), (y, mode)]
        )
        return np.mean(np.equal(*(cells(normalizer, field, (200,)) for field in fields)))

    assert share_equal(x + 0.003 * other, 0) > 0.9
    assert share_equal(other, 0) < 0.05
    assert share_equal(x, 1) == 0


@pytest.mark.slow
def test_drivers_agree_and_counts_are_saved_and_resumed(tmp_path):
    settings = tropism.PPO(network=SMALL, explore=True, rollout_steps=10, epochs=1)
    compiled = train(Tangle(), settings, 120, envs=3)
    host = train(lambda: AsGymnasium(Tangle()), settings, 120, envs=3)
    assert_same_arrays(compiled, host, atol=2e-3, rtol=2e-3)
    assert arrays(compiled)["actor/novelty/counts"].sum() > 20

    settings = settings.replace(rollout_steps=500)
    whole = train(Tangle(), settings, 2000, envs=2)
    train(Tangle(), settings, 2000, envs=2, out=tmp_path, callback=lambda row: True)
    assert tropism.load(tmp_path).steps == 1000
    assert_same_arrays(resume(tmp_path, env=Tangle()), whole)


def test_it_can_be_switched_for_a_saved_agent(tmp_path):
    settings = tropism.DQN(network=SMALL, warmup_steps=10**6, replay_capacity=999)
    train(walk(), settings, 32, eval_episodes=0).save(tmp_path / "a", replay=True)
    agent = tropism.load(tmp_path / "a", algorithm=settings.replace(explore=True))
    train(walk(), agent, 32, eval_episodes=0).save(tmp_path / "b", replay=True)
    assert tropism.load(tmp_path / "b", algorithm=settings).algorithm.explore
    off = tropism.load(tmp_path / "b", algorithm=settings.replace(explore=False))
    assert {name for name in arrays(agent) if "novelty" not in name} == arrays(off).keys()


@pytest.mark.parametrize(
    ("reward", "explore", "message"),
    [
        (0.0, False, "No reward was met in 5,120 steps.*explore=True"),
        (-1.0, False, "Every reward was -1 in.*explore=True"),
        (0.0, True, "No reward was met.*Train for longer"),
    ],
)
def test_a_run_that_meets_one_reward_says_so(reward, explore, message):
    settings = tropism.PPO(network=SMALL, epochs=1, explore=explore)
    with pytest.warns(TropismWarning, match=message):
        train(walk(lambda action, t: reward), settings, 5000)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Training ended far below its peak")
@pytest.mark.parametrize("explore", [True, False])
def test_the_bonus_leads_past_a_decoy(explore):
    """About one run in five stays with the decoy even so, and rounding decides which."""
    weight = tropism.Exponential(1, 1e-3, 500_000)  # As in a run of that length.
    settings = tropism.PPO(explore=explore, explore_weight=weight)
    agents = (train(Stockroom, settings, 200_000 if explore else 50_000, seed=x) for x in range(5))
    env = gym.make("applied/Stockroom-v0")
    returns = [tropism.evaluate(agent, env, episodes=1).mean for agent in agents]
    assert returns.count(1.0) >= 3 if explore else returns == [0.1] * 5
