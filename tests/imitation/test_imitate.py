import collections
import contextlib

import applied_tasks
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, Cue, Scripted, Tangle, arrays, assert_same_arrays, loop, train
from tropism import TropismError
from tropism.agent.agent import core_of
from tropism.imitation.critic_fitting import _returns_to_go

slow = pytest.mark.slow
long = slow, pytest.mark.long
MEMORY = tropism.Network(hidden=(16,), recurrent="gru", recurrent_size=8)


def imitated(settings, env, episodes, steps=400, **options):
    agent = tropism.Agent(settings, env.observation_space, env.action_space)
    tropism.imitate(agent, episodes, gradient_steps=steps, progress=False, **options)
    return agent


def operator(observation):
    """Legal in `Tangle`, and different at every step."""
    t = int(observation["sensors"][0][1])
    rest = np.array([12.5 + 2.5 * (t % 2), 17.5], "f"), np.arange(2) != t % 2
    return {"tool": (t + 1) % 3 - 1, "rest": rest, "gears": [t % 2, (t + 2) % 3]}


@pytest.mark.parametrize(
    "settings",
    [
        tropism.PPO(),
        pytest.param(tropism.PPO(distribution="beta"), marks=long),
        pytest.param(tropism.TRPO(network=tropism.SoftTree(depth=3)), marks=long),
        pytest.param(tropism.SAC(), marks=long),
        pytest.param(tropism.DQN(bins=5), marks=long),
    ],
    ids=["ppo", "beta", "tree", "sac", "dqn"],
)
def test_every_kind_of_policy_takes_over_mixed_and_masked_actions(settings):
    episodes = tropism.record(operator, Tangle(), episodes=12)
    agent = imitated(settings, Tangle, episodes, steps=1000)
    assert agent.metrics["agreement"] == 1
    earned = tropism.evaluate(agent, Tangle(), episodes=1).mean
    assert earned == pytest.approx(sum(episodes[0]["rewards"]), abs=0.5)
    with pytest.raises(TropismError, match="mask"):
        agent.policy()(episodes[0]["observations"][0])


class Recall:
    def reset(self):
        self.cue = None

    def __call__(self, observation):
        self.cue = int(observation[0] > 0) if self.cue is None else self.cue
        return self.cue


@slow
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:These readings never varied")
def test_only_a_memory_can_follow_a_controller_that_has_one():
    episodes = tropism.record(Recall(), Cue(4), episodes=200)
    with_one, without = (
        imitated(tropism.PPO(network=x), Cue(4), episodes) for x in (MEMORY, SMALL)
    )
    assert with_one.metrics["agreement"] == Cue(4).score(with_one) == 1
    assert without.metrics["agreement"] < 0.85
    assert Cue(4).score(without) < 0.7


def test_agreement_is_measured_on_episodes_that_were_not_fitted():
    """Random labels can be learned by heart, but not foreseen."""
    random = np.random.default_rng(0)
    episodes = [
        {"observations": random.normal(size=(6, 20)), "actions": random.integers(2, size=5)}
        for _ in range(60)
    ]
    env = Scripted(observation_space=spaces.Box(-9, 9, (20,)))
    report = imitated(tropism.PPO(), env, episodes, validation=0.5).metrics
    assert 0.35 < report["agreement"] < 0.65
    assert "explained_variance" not in report


@pytest.mark.parametrize(
    "kind", [tropism.PPO, *(pytest.param(x, marks=long) for x in (tropism.DQN, tropism.TD3))]
)
@pytest.mark.filterwarnings("ignore:These readings never varied")
def test_the_critic_learns_returns_that_only_a_time_limit_extends(kind):
    continuous = kind is tropism.TD3
    for ends, network, value in [((True, False), MEMORY, 2.71), ((False, True), SMALL, 10.0)]:
        env = loop(*ends, continuous=continuous)
        episodes = tropism.record(lambda _: np.zeros(1) if continuous else 0, env, episodes=10)
        agent = imitated(kind(discount=0.9, network=network), env, episodes, steps=1200)
        assert tropism.appraise(agent, [0.0, 7.0]).value == pytest.approx(value, rel=0.03)


@slow
@pytest.mark.parametrize("rewarded", [True, False])
def test_a_replay_agent_goes_on_with_the_exploration_asked_for(rewarded):
    env = Scripted()
    episodes = tropism.record(lambda _: 1, env, episodes=3)
    episodes = [x if rewarded else {**x, "rewards": None} for x in episodes]
    agent = imitated(tropism.DQN(network=SMALL), env, episodes, exploration=0.2)
    train(env, agent, 640)
    assert np.mean(env.actions[9:]) == pytest.approx(0.9, abs=0.04)


@slow
@pytest.mark.parametrize("rewarded", [True, False])
def test_a_replay_agent_keeps_the_episodes_if_they_have_rewards(rewarded):
    env = Scripted(pay=lambda action, t: 10.0 * (t + 1))
    episodes = tropism.record(lambda _: 1, env, episodes=3)
    episodes = [x if rewarded else {**x, "rewards": None} for x in episodes]
    agent = imitated(tropism.DQN(network=SMALL), env, episodes, exploration=0.2)
    slots = core_of(agent).learner.state.replay.slots
    assert sorted(slots.reward[slots.live].tolist()) == sorted([10, 20, 30] * 3 * rewarded)
    assert agent.steps == 0
    assert "held_noise" not in train(env, agent, 64).metrics


def test_returns_to_go():
    terminated, truncated = np.eye(5, dtype=bool)[[1, 2]]
    rows = collections.namedtuple("Rows", "reward terminated truncated valid")(
        np.float32([1, 2, 4, 8, 16]), terminated, truncated | (np.arange(5) == 4), np.ones(5, bool)
    )
    assert _returns_to_go(rows, 100 * np.float32(rows.truncated), 0.5).tolist() == [
        2,
        2,
        54,
        41,
        66,
    ]


def test_bad_input_changes_nothing():
    env = Scripted()
    agent = tropism.Agent(tropism.PPO(network=SMALL), env.observation_space, env.action_space)
    before, good = arrays(agent), tropism.record(lambda _: 0, env, episodes=2)
    with pytest.raises(TropismError, match="episode 2, at step 1"):
        tropism.imitate(agent, [*good, {**good[0], "actions": [0, 5, 0]}])
    with pytest.raises(TropismError, match="exploration"):
        tropism.imitate(agent, good, exploration=30)
    with pytest.raises(TropismError, match="needs an Agent"):
        tropism.imitate(tropism.PPO(), good)
    assert_same_arrays(agent, before)


@slow
@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [tropism.PPO(), tropism.SAC(), tropism.TD3(), tropism.ValueGradient()],
    ids=lambda settings: type(settings).__name__,
)
def test_training_on_does_not_first_destroy_the_policy(settings):
    name = "applied/Thermostat-v0"
    task = applied_tasks.TASKS[name]
    episodes = tropism.record(task.solve().policy, name, episodes=30)
    agent = imitated(settings, gym.make(name), episodes, steps=1000)
    for _ in range(3):
        assert task.score(tropism.evaluate(agent, name, episodes=30).mean) > 0.9
        train(name, agent, {tropism.ValueGradient: 150}.get(type(settings), 1100))


@pytest.mark.parametrize(("noise", "later"), [(0, 300.01), (0, 250), (1e-3, 300.1)])
def test_a_reading_that_never_or_barely_varied_does_not_move_the_clone(noise, later):
    random = np.random.default_rng(0)
    seen = np.c_[random.uniform(-1, 1, 1001), random.normal(300, noise, 1001)]
    agent = tropism.Agent(tropism.PPO(), spaces.Box(-400, 400, (2,)), spaces.Box(-1, 1, (1,)))
    told = pytest.warns(tropism.TropismWarning, match=r"never varied.*observation\[1\]")
    with contextlib.nullcontext() if noise else told:
        episode = {"observations": seen, "actions": seen[:-1, :1]}
        tropism.imitate(agent, episode, gradient_steps=800, progress=False)
    assert agent.policy()([0.5, later]) == pytest.approx([0.5], abs=0.03)
