"""`max_action_change` holds wherever a policy acts."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import (
    SMALL,
    Scripted,
    assert_same_arrays,
    assert_same_exported,
    assert_same_runs,
    resume,
    train,
)
from tropism import TropismError
from tropism.spaces.actions import ActionSpace

VALVES = spaces.Box(np.float32([0, -500]), np.float32([10, 500]))
LIMIT = [0.5, 20.0]
TINY = tropism.PPO(network=SMALL, rollout_steps=64, epochs=2, max_action_change=LIMIT)
REPLAYED = {"network": SMALL, "warmup_steps": 100, "max_action_change": LIMIT}


class Plant(gym.Env):
    """Pays for following a target that jumps, and fails if an action changes too fast."""

    observation_space, action_space = spaces.Box(0, 10, (1,)), VALVES

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.last, self.target = 0, None, self.np_random.uniform(0, 10)
        return np.float32([self.target]), {}

    def step(self, action):
        assert action in VALVES
        assert self.last is None or (abs(action - self.last) <= LIMIT).all()
        reward, self.t, self.last = -abs(action[0] - self.target), self.t + 1, action.copy()
        self.target = self.np_random.uniform(0, 10) if self.t % 5 == 0 else self.target
        return np.float32([self.target]), reward, False, self.t == 13, {}


class CompiledPlant:
    """Gives a NaN reward, which training refuses, if an action changes too fast."""

    observation_space, action_space = Plant.observation_space, VALVES

    def reset(self, key):
        return (0, jnp.zeros(2)), jnp.zeros(1), {}

    def step(self, state, action, key):
        t, last = state
        broken = (t > 0) & (abs(action - last) > jnp.array(LIMIT)).any()
        reward = jnp.where(broken, jnp.nan, action[0] * (-1) ** t)
        return (t + 1, action), jnp.full(1, t % 2), reward, False, t == 12, {}


def limit_of(space, changes):
    return ActionSpace(space).with_max_change(changes).rate_limit


def test_an_output_selects_between_the_lowest_and_the_highest_allowed_value():
    limit = limit_of(spaces.Box(0, 10, (1,)), 1.0)
    outputs = np.float32([[-3], [-1], [0], [0.5], [1]])
    for state, expected in [
        ([0, 0], [0, 0, 5, 7.5, 10]),  # An episode's first action is free.
        ([-0.2, 1], [3, 3, 4, 4.5, 5]),
        ([0.9, 1], [8.5, 8.5, 9.25, 9.625, 10]),
    ]:
        executed = limit.executed(np.float32([state] * 5), outputs)
        np.testing.assert_allclose(5 + 5 * executed[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_executed_actions_lead_back_to_their_outputs(seed):
    limit, rng = limit_of(VALVES, LIMIT), np.random.default_rng(seed)
    outputs, states = rng.uniform(-1, 1, (50, 2)).astype("f"), [np.zeros(3, "f")]
    for output in outputs:
        states.append(limit.next_state(states[-1], output))
    found = limit.read_episode(limit.executed(np.array(states[:-1]), outputs))
    np.testing.assert_allclose(found[0], states[:-1], atol=1e-6)
    np.testing.assert_allclose(found[1], outputs, atol=1e-4)


@pytest.mark.parametrize(
    ("env", "settings", "options"),
    [
        (Plant, TINY, {}),
        (Plant, TINY.replace(network=SMALL.replace(recurrent="gru")), {}),
        (Plant, TINY.replace(correlated_noise=True), {}),
        pytest.param(Plant, TINY, {"workers": 2}, marks=pytest.mark.slow),
        (Plant, tropism.SAC(**REPLAYED), {}),
        (CompiledPlant(), TINY, {}),
        (CompiledPlant(), tropism.TD3(**REPLAYED), {}),
    ],
)
def test_the_limit_holds_in_training_and_afterwards(env, settings, options, tmp_path):
    agent = train(env, settings, 600, envs=2, **options)
    assert 0.5 < agent.metrics["change/action"] < np.mean(LIMIT)
    agent.save(tmp_path / "agent")
    policy = tropism.load(tmp_path / "agent").policy(deterministic=False)
    assert 0 < tropism.evaluate(policy, Plant, episodes=5).action_change["action"] < np.mean(LIMIT)


def test_the_plants_fail_without_the_limit():
    with pytest.raises(AssertionError):
        train(Plant, TINY.replace(max_action_change=None), 100, envs=2)
    with pytest.raises(TropismError, match="reward"):
        train(CompiledPlant(), TINY.replace(max_action_change=None), 100, envs=2)


def test_the_exported_policy_keeps_the_limit(tmp_path):
    agent, file = train(Plant, TINY, 600, envs=2), tmp_path / "policy.onnx"
    assert_same_exported(agent.policy(), Plant(), file)
    result = tropism.compare({"agent": agent, "file": file}, Plant, episodes=4)
    assert abs(result.difference("file", "agent").mean) < 1e-3


@pytest.mark.parametrize("env", [Plant, CompiledPlant()])
def test_a_stopped_run_resumes_exactly(env, tmp_path):
    train(env, TINY, 5000, envs=2, out=tmp_path / "whole")
    assert train(env, TINY, 5000, envs=2, out=tmp_path / "run", callback=bool).steps < 5000
    resume(tmp_path / "run", env=env)
    assert_same_runs(tmp_path / "run", tmp_path / "whole")


def test_an_own_loop_keeps_the_limit_and_appraise_agrees_with_the_policy():
    env = Plant()
    agent = tropism.Agent(TINY, env.observation_space, env.action_space)
    for seed in range(8):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            observation, *outcome = env.step(agent.act(observation))
            agent.observe(observation, *outcome)
            done = outcome[2]
    policy, seen = agent.policy(), np.float32([[1], [9], [4]])
    expected = [policy(x) for x in seen][-1]
    found = tropism.appraise(agent, seen[-1], history=seen[:-1]).action
    np.testing.assert_allclose(found, expected, atol=1e-2)


def test_recorded_episodes_must_keep_the_limit():
    def episode(step):
        actions = np.float32([[2 + step * t, 0] for t in range(6)])
        return {"observations": np.arange(7.0)[:, None], "actions": actions}

    agent = tropism.Agent(TINY, Plant.observation_space, VALVES)
    with pytest.raises(TropismError, match=r"episode 0, at step 1: action changes by 2 times"):
        tropism.imitate(agent, [episode(1)])
    tropism.imitate(agent, [episode(0.25)] * 4, gradient_steps=600, progress=False)
    policy = agent.policy()
    np.testing.assert_allclose([policy([t])[0] for t in range(4)], [2, 2.25, 2.5, 2.75], atol=0.15)


def test_only_the_named_part_is_limited():
    parts = spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Discrete(3), c=spaces.Box(0, 1, (1,)))
    env = Scripted(action_space=parts, length=64)
    agent = train(env, TINY.replace(max_action_change={"c": 0.01}), 64, eval_episodes=0)
    changes = {name: abs(np.diff([x[name][0] for x in env.actions[:64]])) for name in "ac"}
    assert 0.005 < changes["c"].max() <= 0.01 < 0.3 < changes["a"].max()
    for name, values in changes.items():
        assert agent.metrics[f"change/action.{name}"] == pytest.approx(values.mean(), rel=1e-3)


def test_a_transfer_to_the_same_spaces_keeps_everything():
    agent = train(Plant, TINY, 600, envs=2)
    moved = tropism.transfer(agent, Plant, report=False)
    results = [tropism.evaluate(x, Plant, episodes=2).returns for x in (agent, moved)]
    assert_same_arrays({"returns": results[0]}, {"returns": results[1]}, rtol=1e-5)


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        (spaces.Discrete(2), 1.0, "needs a continuous action"),
        (spaces.Box(0, np.inf, (1,)), 1.0, "lacks a bound"),
        (VALVES, [1.0, 2.0, 3.0], "gives 3 numbers for action, which has 2"),
        (spaces.Dict(flow=VALVES), {"flwo": 1.0}, "Did you mean 'flow'"),
        (VALVES, 1e-9, "too small for the precision"),
        (VALVES, -1.0, "max_action_change"),
    ],
)
def test_a_bad_limit_is_refused(space, changes, message):
    with pytest.raises(TropismError, match=message):
        tropism.Agent(tropism.PPO(max_action_change=changes), Plant.observation_space, space)
