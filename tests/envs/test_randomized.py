"""`randomize`, and the delay and the noise that it shares with `sweep`."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, UNIT, Spy, assert_same_runs, resume, train
from tropism import TropismError
from tropism.envs.randomized import randomized, read_ranges

TINY = tropism.PPO(network=SMALL, rollout_steps=100, epochs=2)
READING = spaces.Box(-np.inf, np.inf, (1,))


class Echo(gym.Env):
    """Shows its mass and the last action that it got."""

    observation_space, action_space = spaces.Dict(got=READING, mass=READING), UNIT

    def __init__(self, mass=1.0, gain=1.0):
        self.mass, self.gain = mass, gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return {"got": [0.0], "mass": [self.mass]}, {}

    def step(self, action):
        self.t += 1
        reward = self.gain * self.np_random.normal(action[0])
        return {"got": action, "mass": [self.mass]}, reward, False, self.t == 4, {"m": self.mass}


class CompiledEcho:
    observation_space, action_space = Echo.observation_space, UNIT

    def __init__(self, mass=1.0):
        self.mass = mass

    def reset(self, key):
        return 0, {"got": jnp.zeros(1), "mass": jnp.full(1, self.mass)}, {}

    def step(self, t, action, key):
        observation = {"got": action, "mass": jnp.full(1, self.mass)}
        return t + 1, observation, action[0], False, t == 3, {"m": self.mass}


def play(kind, ranges, episodes):
    """The readings after actions of 0.1 to 0.4, by name, with a row for each episode."""
    env, rows = randomized(kind, read_ranges(ranges))(), []
    step = env.step if kind is Echo else jax.jit(env.step)
    for seed in range(episodes):
        keys = jax.random.split(jax.random.key(seed), 5)
        state = env.reset(seed=seed) if kind is Echo else env.reset(keys[4])[0]
        for t in range(4):
            action = np.float32([(t + 1) / 10])
            state, seen = (
                (None, step(action)[0]) if kind is Echo else step(state, action, keys[t])[:2]
            )
            rows.append([seen["got"][0], seen["mass"][0]])
    return dict(
        zip(("got", "mass"), np.reshape(rows, (episodes, 4, 2)).transpose(2, 0, 1), strict=True)
    )


KINDS = pytest.mark.parametrize("kind", [Echo, CompiledEcho])


@KINDS
def test_a_value_is_drawn_for_each_episode(kind):
    masses = play(kind, {"mass": (2, 4)}, 100)["mass"]
    assert (masses == masses[:, :1]).all()
    np.testing.assert_allclose(np.quantile(masses, [0, 0.5, 1]), [2, 3, 4], atol=0.3)
    assert set(play(kind, {"mass": [2.0, 4.0]}, 20)["mass"].ravel()) == {2, 4}


@KINDS
def test_actions_arrive_late(kind):
    got = {tuple(np.round(10 * x)) for x in play(kind, {"action_delay": (0, 2)}, 30)["got"]}
    assert got == {(1, 2, 3, 4), (1, 1, 2, 3), (1, 1, 1, 2)}


@KINDS
def test_noise_is_added_to_the_named_field_in_its_units(kind):
    seen = play(kind, {"observation_noise.mass": 5.0}, 100)
    assert seen["mass"].std(1, ddof=1).mean() == pytest.approx(5 * 0.921, rel=0.12)
    np.testing.assert_allclose(seen["got"], [[0.1, 0.2, 0.3, 0.4]] * 100, rtol=1e-6)


@KINDS
def test_the_learner_sees_the_drawn_values(kind):
    train(kind, Spy(), 200, envs=1, randomize={"mass": (2, 4)}, eval_episodes=0)
    masses = np.concatenate(jax.tree.leaves(Spy.take().observation), -1)[:, -1]
    assert len(set(masses)) == 50
    assert 2 <= masses.min() < masses.max() <= 4


@pytest.mark.parametrize(
    ("kind", "workers"),
    [(Echo, 0), (CompiledEcho, 0), pytest.param(Echo, 2, marks=pytest.mark.slow)],
)
def test_a_stopped_run_resumes_exactly(kind, workers, tmp_path):
    ranges = {"mass": (2, 4), "action_delay": [0, 1], "observation_noise": (0, 0.1)}
    options = {"envs": 2, "workers": workers, "randomize": ranges}
    settings = TINY.replace(rollout_steps=51)  # It stops within an episode.
    agent = train(kind, settings, 5000, out=tmp_path / "whole", **options)
    assert train(kind, settings, 5000, out=tmp_path / "run", callback=bool, **options).steps < 5000
    resume(tmp_path / "run", env=kind)
    assert_same_runs(tmp_path / "run", tmp_path / "whole")
    assert agent.metrics["info/m"] == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    ("env", "ranges", "message"),
    [
        (Echo, {"mass": (4, 2)}, "the lower one first"),
        (Echo, {"mass": (1, 2, 3)}, "give a list"),
        (Echo, {"mass": []}, "no value for mass"),
        (Echo, {"mas": (1, 2)}, "mas"),
        (Echo(), {"mass": (1, 2)}, "not a finished environment"),
        (Echo, {"action_delay": -1}, "from 0 up"),
        (Echo, {"observation_noise.speed": 1}, "These are: got, mass"),
        (Echo, {"action_delay": [0.5]}, "whole number of steps"),
        (Echo, "mass", "must be a dict"),
    ],
)
def test_bad_ranges_are_refused(env, ranges, message):
    with pytest.raises(TropismError, match=message):
        train(env, TINY, 100, randomize=ranges)


@pytest.mark.parametrize("kind", [pytest.param(Echo, marks=pytest.mark.slow), CompiledEcho])
def test_several_seeds_are_randomized(kind):
    agents = tropism.train_many(
        kind, TINY, steps=1000, seeds=2, randomize={"mass": (2, 4)}, progress=False
    )
    assert [x.metrics["info/m"] for x in agents] == pytest.approx([3, 3], abs=0.2)
