import pickle

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings

import tropism
from tests.strategies import nested_spaces
from tests.support import (
    SMALL,
    UNIT,
    Scripted,
    Spy,
    arrays,
    assert_same_arrays,
    random_legal,
    train,
)
from tropism import PPO, Agent, TropismError, TropismWarning
from tropism.spaces.actions import ActionSpace

TWO = spaces.Discrete(2)
TINY = PPO(network=SMALL, rollout_steps=8, epochs=2)


def step(agent, t=0, terminated=False, reward=1.0, env=0):
    action = agent.act([t], env=env)
    agent.observe([t + 1], reward, terminated, False, env=env)
    return action


def test_the_loop_learns():
    agent = Agent(PPO(network=SMALL, rollout_steps=64, learning_rate=0.01), UNIT, TWO)
    rewards = []
    for cue in np.random.default_rng(0).integers(2, size=640):
        action = agent.act([1000.0 + cue])
        rewards.append(float(action == cue))
        agent.observe([0.0], rewards[-1], True, False)
    assert (agent.steps, agent.updates) == (640, 10)
    assert np.mean(rewards[-64:]) > 0.9
    assert agent.metrics["return"] == np.mean(rewards)
    assert [agent.policy()([1000.0 + cue]) for cue in (0, 1)] == [0, 1]


def test_calls_out_of_turn_point_to_abort_episode():
    agent = Agent(Spy(), UNIT, TWO)
    with pytest.raises(TropismError, match="abort_episode"):
        agent.observe([0], 0, False, False)
    agent.act([0])
    with pytest.raises(TropismError, match="abort_episode"):
        agent.act([0])
    with pytest.raises(TropismError, match="envs=N"):
        agent.act([0], env=1)


def test_abort_drops_the_action_and_cuts_the_episode():
    agent = Agent(Spy(network=SMALL.replace(recurrent="gru")), UNIT, TWO)
    step(agent, 1), step(agent, 2), agent.act([3])
    agent.abort_episode()
    step(agent, 7)
    agent.update()
    rows = Spy.take()
    assert rows.observation["observation"][:, 0].tolist() == [1, 2, 7]
    assert rows.truncated.tolist() == [False, True, False]
    assert rows.first.tolist() == [True, False, True]
    assert rows.carry.any(1).tolist() == [False, True, False]
    assert agent.steps == 3


@pytest.mark.parametrize("bad", [([np.nan], 0.0), ([0.0], np.inf), ([0.0, 0.0], 0.0)])
def test_a_refused_call_changes_nothing(bad):
    clean, tried = Agent(TINY, UNIT, TWO), Agent(TINY, UNIT, TWO)
    for t in range(16):
        with pytest.raises(TropismError, match="environment 0"):
            tried.act([np.inf])
        assert tried.act([t]) == step(clean, t)
        with pytest.raises(TropismError, match=f"step {t + 1}"):
            tried.observe(*bad, False, False)
        tried.observe([t + 1], 1.0, False, False)
    assert_same_arrays(clean, tried)


def test_simulators_of_different_speeds_lose_no_step():
    agent = Agent(Spy(network=SMALL.replace(recurrent="gru")), UNIT, TWO, envs=3)
    times, rng = [0, 0, 0], np.random.default_rng(0)
    played = [[agent.act([0], env=i)] for i in range(3)]
    for i in rng.choice(3, 100, p=[0.7, 0.25, 0.05]):
        times[i] += 1
        agent.observe([times[i]], i, False, False, env=i)
        played[i].append(agent.act([times[i]], env=i))
    agent.update()
    jax.effects_barrier()
    seen, actor = Spy.seen, agent._core.learner.actor
    for i in range(3):
        Spy.seen = seen
        rows = Spy.take(i)
        assert rows.observation["observation"][:, 0].tolist() == list(range(times[i]))
        assert rows.action[:, 0].tolist() == played[i][:-1]
        assert (rows.reward == i).all()
        assert np.flatnonzero(rows.first).tolist() == [0]
        following = actor.act(rows.carry, rows.observation, rows.mask, None)[0]
        np.testing.assert_allclose(rows.carry[1:], following[:-1], atol=1e-5)


def test_a_mask_passed_to_act_is_obeyed_and_then_demanded():
    agent = Agent(Spy(), UNIT, spaces.Discrete(3, start=-1))
    for t in range(12):
        given = {"mask": np.eye(3)[t % 3]} if t % 2 else {"info": {"action_mask": np.eye(3)[t % 3]}}
        assert agent.act([0], **given) == t % 3 - 1
        agent.observe([0], 0, False, False)
    for call in (agent.act, agent.policy()):
        with pytest.raises(TropismError, match="mask for action is missing"):
            call([0])


def test_too_few_steps_are_pointed_out():
    agent = Agent(TINY, UNIT, TWO)
    step(agent)
    with pytest.warns(TropismWarning, match="learned nothing yet.*1 steps.*every 8"):
        agent.policy()
    agent.update()
    assert agent.updates == 1
    agent.policy()


def test_an_unbound_schedule_needs_a_budget():
    agent = Agent(TINY.replace(learning_rate=tropism.Linear(1e-3, 0)), UNIT, TWO)
    with pytest.raises(TropismError, match="Give it a length"):
        agent.act([0])


def test_an_agent_moves_between_train_and_its_own_loop():
    agent = train(Scripted, PPO(network=SMALL, epochs=1), 1)
    assert (agent.steps, agent.algorithm.rollout_steps) == (1024, 128)
    step(agent), agent.act([0])
    assert agent.algorithm.rollout_steps == 1024
    train(Scripted, agent, 1)
    assert (agent.steps, agent.updates) == (2049, 3)
    agent.envs = 2
    assert step(agent, env=1) in TWO


def test_a_policy_is_frozen_and_keeps_its_own_memory():
    network = SMALL.replace(recurrent="gru")
    env = Scripted(pay=lambda action, t: action[0] * (t - 1), action_space=UNIT)
    # Squashed, since a clipped Gaussian's actions can all be equal to a bound.
    settings = TINY.replace(network=network, learning_rate=0.02, distribution="squashed")
    agent = train(env, settings, 32)
    policy = agent.policy()
    first, second = policy([1.0]), policy([1.0])
    assert first != second
    train(env, agent, 32)
    policy.reset()
    assert policy.copy()([1.0]) == policy([1.0]) == first != agent.policy()([1.0])
    draws = [agent.policy(deterministic=False, seed=seed)([1.0]) for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    assert pickle.loads(pickle.dumps(policy))([1.0]) == policy([1.0]) == second


def test_dict_actions_keep_their_declared_order():
    space = spaces.Dict([("throttle", UNIT), ("brake", TWO)])
    assert list(Agent(Spy(), UNIT, space).act([0])) == ["throttle", "brake"]


@pytest.mark.slow
@settings(max_examples=12)
@given(nested_spaces, nested_spaces)
def test_any_spaces_act_save_and_load(tmp_path_factory, observation_space, action_space):
    agent = Agent(Spy(network=SMALL), observation_space, action_space)
    maker, rng = ActionSpace(observation_space), np.random.default_rng(0)
    (observation,) = maker.write(random_legal(maker, rng)[None].clip(-1, 9), scaled=True)
    assert action_space.contains(agent.act(observation))
    path = tmp_path_factory.mktemp("agent") / "agent.safetensors"
    agent.save(path)
    loaded = tropism.load(path, algorithm=agent.algorithm)
    assert_same_arrays(arrays(agent), loaded)
    assert action_space.contains(loaded.policy()(observation))
