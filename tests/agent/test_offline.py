import numpy as np
import pytest

import tropism
from tests.support import SMALL, UNIT, Cue, Scripted, Spy, arrays, assert_same_arrays
from tropism import TropismError, TropismWarning


def agent_for(settings, env, **options):
    return tropism.Agent(settings, env.observation_space, env.action_space, **options)


def at_random(env, episodes):
    policy = tropism.random_policy(env.observation_space, env.action_space)
    return tropism.record(policy, env, episodes=episodes)


def test_an_algorithm_gets_each_step_once_and_apart_from_the_own_loop():
    env = Scripted(pay=lambda action, t: 10 + t)
    agent = agent_for(Spy(length=4), env)
    agent.act([0.5])
    with pytest.raises(TropismError, match="pending"):
        agent.experience(at_random(env, 1))
    agent.observe([0.5], -1, False, False)
    agent.experience(at_random(env, 2))
    with pytest.warns(TropismWarning, match="Call update"):
        agent.policy()
    assert agent.steps == 7
    agent.update()
    rows = Spy.take()
    assert rows.reward.tolist() == [-1, 10, 11, 12, 10, 11, 12]
    assert np.flatnonzero(rows.first).tolist() == [0, 1, 4]
    assert np.flatnonzero(rows.truncated).tolist() == [3, 6]
    assert agent.steps == 7


def test_ppo_learns_from_its_own_recorded_episodes():
    agent = agent_for(tropism.PPO(network=SMALL, learning_rate=1e-2), Cue())
    agent.experience(at_random(Cue(), 128))
    agent.update()
    for seed in range(3):
        policy = agent.policy(deterministic=False, seed=seed)
        agent.experience(tropism.record(policy, Cue(), episodes=128, seed=seed))
        agent.update()
    assert (agent.updates, Cue().score(agent)) == (4, 1)
    with pytest.raises(TropismError, match="takes no gradient_steps"):
        agent.update(gradient_steps=5)


def test_a_replay_is_filled_at_once_and_learned_from_on_request():
    agent = agent_for(tropism.DQN(network=SMALL, replay_capacity=1000), Cue(), envs=2)
    with pytest.raises(TropismError, match="replay is empty"):
        agent.update(gradient_steps=1)
    before = arrays(agent)
    with pytest.raises(TropismError, match=r"replay_capacity=1000.*at least 1202"):
        agent.experience(at_random(Cue(), 600))
    assert_same_arrays(agent, before)
    agent.experience(at_random(Cue(), 200))
    assert (agent.steps, agent.updates) == (200, 0)
    with pytest.raises(TropismError, match="since the last update"):
        agent.experience(at_random(Cue(), 400))
    agent.update(gradient_steps=300)
    assert arrays(agent)["gradient_steps"] == 300
    assert Cue().score(agent) == 1


@pytest.mark.slow
def test_cloning_keeps_td3_near_the_data():
    """The reward 5 + a rises without end, so TD3+BC settles where 2 w (5 + a) a = 1."""
    env = Scripted(
        pay=lambda action, t: 5 + action[0], length=1, ends=(True, False), action_space=UNIT
    )
    random = np.random.default_rng(0)
    episodes = tropism.record(lambda _: random.uniform(-0.5, 0.5, 1), env, episodes=1000)
    for weight, action in [(0.0, 1.0), (0.4, 0.2386)]:
        agent = agent_for(tropism.TD3(network=SMALL, cloning_weight=weight), env)
        agent.experience(episodes)
        agent.update(gradient_steps=3000)
        assert agent.policy()([0.0])[0] == pytest.approx(action, abs=0.04)
