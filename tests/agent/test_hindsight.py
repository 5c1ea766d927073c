import dataclasses

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, assert_same_arrays, resume, train
from tropism import TropismError, TropismWarning
from tropism.agent.hindsight import Hindsight, _future_steps

pytestmark = pytest.mark.filterwarnings("ignore:The agent has learned nothing yet")

STORE = tropism.DQN(network=SMALL, warmup_steps=10**6, replay_capacity=1000, update_every=16)
LEARN = STORE.replace(warmup_steps=32, batch_size=8)
OFFSET = 1e9


class Line(gym.Env):
    """A walk on a line far from 0. Its reward has a cost from `info`, and is not vectorised."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        time=spaces.Box(0, 7),
        achieved_goal=spaces.Box(-np.inf, np.inf, (1,), np.float64),
        desired_goal=spaces.Box(-np.inf, np.inf, (1,), np.float64),
    )

    def __init__(self, stops=False):
        self.stops = stops

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.position, self.goal = 0, 0, self.np_random.integers(1, 4)
        return self.observe(), {}

    def observe(self):
        goals = {"achieved_goal": self.position, "desired_goal": self.goal}
        return {"time": [self.time], **{k: np.array([OFFSET + x]) for k, x in goals.items()}}

    def compute_reward(self, achieved, desired, info):
        return (achieved.item() == desired.item()) - info["costs"].sum()

    def step(self, action):
        self.time, self.position = self.time + 1, self.position + 2 * action - 1
        seen, info = self.observe(), {"costs": np.array([0.25 * action]), "other": object()}
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)
        return seen, reward, self.stops and self.position == self.goal, self.time == 7, info


class DeclaredLine(Line):
    def compute_terminated(self, achieved, desired, info):
        return self.stops and achieved.item() == desired.item()


def stored(agent, envs):
    """The real steps in the replay, and the relabelled ones, with goals as small integers."""
    steps = jax.device_get(agent._core.learner.state.replay.recent(200))
    columns = {
        "achieved": steps.next_observation["observation.achieved_goal"].sum(-1, float)[..., 0],
        "desired": steps.observation["observation.desired_goal"].sum(-1, float)[..., 0],
        "next_desired": steps.next_observation["observation.desired_goal"].sum(-1, float)[..., 0],
        "action": steps.action[..., 0],
        **{name: getattr(steps, name) for name in ("reward", "terminated", "first")},
    }
    return [
        {name: x.T[part][steps.valid.T[part]] for name, x in columns.items()}
        for part in (np.s_[:envs], np.s_[envs:])
    ]


@pytest.mark.parametrize("env", [Line, lambda: DeclaredLine(stops=True)], ids=["on", "stops"])
def test_each_step_is_stored_four_more_times_as_the_environment_would_have_judged_it(env):
    real, extra = stored(train(env, STORE, 256, envs=2, eval_episodes=0), 2)
    assert len(real["reward"]) == 256
    assert 4 * (256 - 2 * 7) <= len(extra["reward"]) <= 4 * 256
    for steps in (real, extra):
        reached = steps["achieved"] == steps["desired"]
        np.testing.assert_array_equal(steps["reward"], reached - 0.25 * steps["action"])
        np.testing.assert_array_equal(steps["terminated"], reached & env().stops)
        np.testing.assert_array_equal(steps["desired"], steps["next_desired"])
    assert reached[np.append(extra["first"][1:], False)].mean() > 0.9
    assert (extra["desired"] < OFFSET).any()
    assert (real["desired"] > OFFSET).all()


def test_an_end_at_the_goal_is_inferred_once_it_has_been_seen():
    _, extra = stored(train(lambda: Line(stops=True), STORE, 160, envs=1, eval_episodes=0), 1)
    reached = extra["achieved"] == extra["desired"]
    np.testing.assert_array_equal(extra["terminated"][-100:], reached[-100:])


def test_each_step_desires_a_uniform_later_goal():
    rng = np.random.default_rng(0)
    sources = np.array([_future_steps(5, rng) for _ in range(4000)])
    for step, chosen in enumerate(sources.T):
        expected = (np.arange(5) >= step) / (5 - step)
        np.testing.assert_allclose(np.bincount(chosen, minlength=5) / 4000, expected, atol=0.03)


def test_your_own_loop_relabels_with_a_goal_env():
    env = Line()
    agent = tropism.Agent(STORE, env.observation_space, env.action_space, goal_env=env)
    observation, _ = env.reset(seed=0)
    for _ in range(64):
        observation, *result = env.step(agent.act(observation))
        agent.observe(observation, *result)
        observation = env.reset()[0] if result[2] else observation
    assert len(stored(agent, 1)[1]["reward"]) >= 4 * (64 - 7)

    agent.goal_env = None
    with pytest.warns(TropismWarning, match="no compute_reward.*goal_env"):
        agent.act(observation)


@pytest.mark.slow
@pytest.mark.parametrize("reachable", [False, True])
def test_relabelled_rewards_do_not_hide_that_no_real_one_was_met(reachable, recwarn):
    class Free(Line):
        def observe(self):
            return super().observe() | ({} if reachable else {"desired_goal": [OFFSET + 50]})

        def compute_reward(self, achieved, desired, info):
            return float(achieved[0] == desired[0])

    train(Free, tropism.DQN(network=SMALL, gradient_steps=1), 5000)
    assert any("No reward was met" in str(x.message) for x in recwarn) is not reachable


def test_it_can_be_turned_off_and_needs_goals():
    agent = train(Line, STORE.replace(hindsight=0), 32, envs=2, eval_episodes=0)
    assert not len(stored(agent, 2)[1]["reward"])
    with pytest.raises(TropismError, match="achieved_goal"):
        train("CartPole-v1", STORE.replace(hindsight=2), 32)


@pytest.mark.parametrize(("name", "value"), [("hindsight", 0), ("scale_rewards", False)])
def test_a_saved_agent_names_the_setting_that_cannot_change(name, value, tmp_path):
    tropism.Agent(STORE, Line.observation_space, Line.action_space).save(tmp_path / "agent")
    with pytest.raises(TropismError, match=f"trained with {name}="):
        tropism.load(tmp_path / "agent", algorithm=STORE.replace(**{name: value}))


def test_relabelled_rewards_pass_through_a_reward_wrapper():
    env = gym.wrappers.TransformReward(Line(), lambda r: 10 * r + 1)
    for steps in stored(train(env, STORE, 64, eval_episodes=0), 1):
        reached = steps["achieved"] == steps["desired"]
        np.testing.assert_array_equal(steps["reward"], 10 * (reached - 0.25 * steps["action"]) + 1)
    assert reached.any()


class Prize(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 9 * (reward > 0), *rest


def test_another_wrapper_that_changes_rare_rewards_is_reported():
    with pytest.warns(TropismWarning, match="where compute_reward gives"):
        train(Prize(Line()), STORE, 160)


def test_a_reopened_loop_can_be_given_its_goal_env(tmp_path):
    def play(steps, **options):
        env = Line()
        spaces = env.observation_space, env.action_space
        with tropism.Agent(STORE, *spaces, out=tmp_path, **options) as agent:
            observation, _ = env.reset(seed=0)
            for _ in range(steps):
                observation, *result = env.step(agent.act(observation))
                agent.observe(observation, *result)
                observation = env.reset()[0] if result[2] else observation
        return agent

    with pytest.warns(TropismWarning, match="no compute_reward"):
        play(10)
    real, extra = stored(play(38, goal_env=Line()), 1)
    assert len(real["reward"]) == 48
    assert 4 * 28 <= len(extra["reward"]) <= 4 * 38


@pytest.mark.slow
def test_a_run_resumes_exactly_and_can_change_its_environments(tmp_path):
    whole = train(Line, LEARN, 1200, envs=2)
    train(Line, LEARN, 1200, envs=2, out=tmp_path, callback=lambda row: True)
    assert tropism.load(tmp_path).steps < 1200
    assert_same_arrays(resume(tmp_path, env=Line), whole)
    assert train(Line, whole, 48, envs=3).steps > 1200


def test_a_run_resumes_after_relabelling_has_raised(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("The licence server is down.")

    with monkeypatch.context() as patch:
        patch.setattr(Hindsight, "relabel", fail)
        with pytest.raises(OSError, match="licence"):
            train(Line, LEARN, 16, envs=1, out=tmp_path)
    assert resume(tmp_path, env=Line).steps == 16


@pytest.mark.slow
@pytest.mark.long
def test_workers_and_vector_environments_relabel_too():
    options = {"envs": 2, "eval_episodes": 0}
    alone = train(Line, LEARN, 96, **options)
    assert_same_arrays(train(Line, LEARN, 96, workers=2, **options), alone)
    vector = gym.vector.AsyncVectorEnv([Line] * 2, context="spawn")
    try:
        assert len(stored(train(vector, LEARN, 96, **options), 2)[1]["reward"]) > 200
    finally:
        vector.close()


@dataclasses.dataclass(frozen=True)
class CompiledLine:
    action_space = Line.action_space
    observation_space = spaces.Dict(achieved_goal=spaces.Box(-9, 9), desired_goal=spaces.Box(-9, 9))

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all() - 1.0

    def reset(self, key):
        return jnp.zeros(2), {"achieved_goal": jnp.zeros(1), "desired_goal": jnp.full(1, 9.0)}, {}

    def step(self, state, action, key):
        state += jnp.stack([2.0 * action - 1, 1.0])
        seen = {"achieved_goal": state[:1], "desired_goal": jnp.full(1, 9.0)}
        return state, seen, -1.0, False, state[1] == 5, {"is_success": False}


@pytest.mark.slow
def test_a_compiled_environment_is_relabelled():
    agent = train(CompiledLine(), STORE, 64, envs=2, eval_episodes=0)
    rewards = agent._core.learner.state.replay.slots.reward
    live = agent._core.learner.state.replay.slots.live
    assert set(rewards[:2][live[:2]].tolist()) == {-1}
    assert set(rewards[2:][live[2:]].tolist()) == {-1, 0}


class Bits(gym.Env):
    """Flip 12 bits, one at a time, to match a pattern (Andrychowicz et al. 2017)."""

    action_space, pattern = spaces.Discrete(12), spaces.MultiBinary(12)
    observation_space = spaces.Dict(achieved_goal=pattern, desired_goal=pattern)

    def compute_reward(self, achieved, desired, info):
        return -float((achieved != desired).any())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.time = self.np_random.integers(2, size=(2, 12)), 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())

    def step(self, action):
        self.bits, self.time = self.bits ^ (np.arange(12) == action), self.time + 1
        judged, seen = (self.bits, self.goal, {}), {"achieved_goal": self.bits}
        ends = self.compute_terminated(*judged), self.time == 12
        return seen | {"desired_goal": self.goal}, self.compute_reward(*judged), *ends, {}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.filterwarnings("ignore::tropism.TropismWarning")
@pytest.mark.parametrize("hindsight", [None, 0])
def test_a_goal_that_random_play_misses_is_learned_only_in_hindsight(hindsight):
    """The best policy returns -5, and one that never reaches the goal -12."""
    settings = tropism.DQN(hindsight=hindsight)
    mean = tropism.evaluate(train(Bits, settings, 10_000), Bits, episodes=100).mean
    assert mean > -7 if hindsight is None else mean < -11
