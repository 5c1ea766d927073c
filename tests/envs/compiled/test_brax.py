"""Against real Brax and MuJoCo Playground. Physics compiles slowly, so most tests use none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tropism
from tests.support import SMALL, Spy, assert_same_arrays, resume, train
from tropism import TropismError
from tropism.envs.factory import as_compiled

pytestmark = pytest.mark.filterwarnings(
    "ignore:Brax System", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


@pytest.fixture(scope="module")
def envs():
    return pytest.importorskip("brax.envs")


@pytest.fixture(scope="module")
def counter(envs):
    class Counter(envs.Env):
        """Counts its steps from a random start, and fails on an action above 0.5."""

        observation_size, action_size, backend = {"x": (1,)}, 1, "none"

        def reset(self, rng):
            zero, obs = jnp.zeros(()), {"x": jax.random.uniform(rng, (1,), maxval=0.5)}
            return envs.State(None, obs, zero, zero, {"push": zero}, {"time_out": zero})

        def step(self, state, action):
            done = jnp.float32(action[0] > 0.5)
            state.metrics.update(push=action[0])
            state.info.update(time_out=done)  # As Brax's inverted pendulum does.
            return state.replace(obs={"x": state.obs["x"] + 1}, reward=jnp.ones(()), done=done)

    return Counter


def doubled(envs, env):
    class Doubled(envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=2 * state.reward)

    return Doubled(env)


@pytest.mark.parametrize("library", ["brax", "playground"])
def test_training_wrappers_leave_final_observations_and_ends_intact(envs, counter, library):
    wrap = envs.training.wrap
    if library == "playground":
        wrap = pytest.importorskip("mujoco_playground").wrapper.wrap_for_brax_training
    env = wrap(doubled(envs, counter()), episode_length=3)
    layers = env.env, env.env.env
    agent = train(env, Spy(length=60), 120, envs=2, eval_episodes=0)
    rows = Spy.take()
    before, after = rows.observation["observation.x"], rows.next_observation["observation.x"]
    np.testing.assert_allclose(after, before + 1, 1e-6)
    np.testing.assert_array_equal(rows.terminated, rows.action[:, 0] > 0.5)
    np.testing.assert_array_equal(rows.truncated, (after[:, 0] >= 3) & ~rows.terminated)
    assert rows.truncated.any()
    assert (rows.terminated & (after[:, 0] >= 3)).any()
    assert (rows.reward == 2).all()
    starts = before[rows.first, 0]
    assert len(set(starts)) == len(starts)  # Brax's own reset returns to one stored state.
    assert "info/push" in agent.metrics
    assert (env.env, env.env.env) == layers


def test_the_default_time_limit_and_repeated_actions(envs, counter):
    repeated = envs.training.EpisodeWrapper(counter(), 10, action_repeat=4)
    for env, length, total in ((counter, 1000, 1000), (repeated, 3, 12)):
        result = tropism.evaluate(lambda x: [0.0], env, episodes=1)
        assert (result.lengths[0], result.mean, result.terminated[0]) == (length, total, False)


def test_each_episode_draws_one_of_the_randomized_models(envs, counter):
    class Paid(counter):
        def step(self, state, action):
            return super().step(state, action).replace(reward=self.sys["pay"] + self.sys["base"])

    def randomize(model):
        return {**model, "pay": jnp.array([1.0, 2.0, 3.0])}, {"pay": 0, "base": None}

    env = Paid()
    model = env.sys = {"pay": jnp.zeros(()), "base": jnp.full((), 10.0)}
    train(envs.training.wrap(env, 3, randomization_fn=randomize), Spy(length=200), 200, envs=1)
    rows = Spy.take()
    assert set(rows.reward) == {11, 12, 13}
    assert not np.diff(rows.reward)[~rows.first[1:]].any()
    assert env.sys is model


def test_wrappers_that_cannot_work_are_named(envs, counter):
    training, env = envs.training, counter()
    cases = {
        "Doubled wraps a batch": doubled(envs, training.wrap(env)),
        "two EpisodeWrappers": training.wrap(training.EpisodeWrapper(env, 5, 1)),
    }
    for message, wrapped in cases.items():
        with pytest.raises(TropismError, match=message):
            train(wrapped, Spy(), 8)


@pytest.mark.long
def test_resuming_and_many_seeds_give_the_weights_of_one_run(counter, tmp_path):
    settings = tropism.PPO(network=SMALL, rollout_steps=32, epochs=1, learning_rate=1e-3)
    options = {"envs": 2, "eval_episodes": 0}
    whole = train(counter, settings, 256, **options)
    train(counter, settings, 128, out=tmp_path, **options)
    assert_same_arrays(resume(tmp_path, env=counter, steps=256), whole)
    many = tropism.train_many(counter, settings, steps=256, seeds=2, progress=False, **options)
    assert_same_arrays(many[0], whole, atol=1e-4)


def assert_follows(env, own, steps):
    """Compare a batch of two with the library's own steps, and return the last flags."""
    adapted, keys = as_compiled(env), jax.random.split(jax.random.PRNGKey(0), 2)
    state, observation, _ = jax.jit(jax.vmap(adapted.reset))(keys)
    expected = jax.jit(jax.vmap(own.reset))(keys)
    np.testing.assert_allclose(observation, expected.obs, atol=1e-6)
    step, own_step = jax.jit(jax.vmap(adapted.step)), jax.jit(jax.vmap(own.step))
    actions = jnp.array([[1.0], [0.0]]) * jnp.ones(own.action_size)
    for _ in range(steps):
        state, observation, reward, terminated, truncated, _ = step(state, actions, keys)
        expected = own_step(expected, actions)
        np.testing.assert_allclose(observation, expected.obs, atol=1e-4)
        np.testing.assert_allclose(reward, expected.reward, atol=1e-4)
        np.testing.assert_array_equal(terminated, expected.done)
    return terminated, truncated


@pytest.mark.long
def test_the_physics_of_brax(envs):
    name, options = "inverted_pendulum", {"backend": "spring"}
    env = envs.create(name, episode_length=10, batch_size=4, **options)
    terminated, truncated = assert_follows(env, envs.get_environment(name, **options), 10)
    assert (terminated.tolist(), truncated.tolist()) == ([True, False], [False, True])


@pytest.mark.long
@pytest.mark.parametrize("implementation", ["jax", "warp"])
def test_the_physics_of_playground(implementation):
    registry = pytest.importorskip("mujoco_playground").registry
    overrides = {"impl": implementation, "episode_length": 4}
    env = registry.load("CartpoleBalance", config_overrides=overrides)
    assert assert_follows(env, env, 4)[1].all()
    train(env, Spy(), 16, envs=2, eval_episodes=0)
    assert Spy.take().truncated.tolist() == [False, False, False, True] * 2
