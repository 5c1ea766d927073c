"""What every algorithm in the catalogue must do. All of it runs with a memory."""

import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import (
    Cue,
    Tangle,
    arrays,
    assert_same_arrays,
    assert_same_exported,
    loop,
    resume,
    train,
)
from tropism.algorithms import CATALOG
from tropism.algorithms.common.off_policy import OffPolicy
from tropism.envs.compiled.base import AsGymnasium

ENVS, LENGTH, ROLLOUTS = 3, 10, 4


QUICK, CONTINUOUS = ("ppo", "dqn"), ("td3", "valuegradient")
LONG = pytest.mark.slow, pytest.mark.long
NAMES = [pytest.param(name, marks=() if name in QUICK else LONG) for name in CATALOG]


@pytest.fixture(params=NAMES, scope="module")
def name(request):
    return request.param


def settings_for(name, length, envs):
    kind = CATALOG[name]
    cell = "lstm" if name in ("ppo", "dqn") else "gru"
    network = tropism.Network((16,), "tanh", cell, recurrent_size=8, layer_norm=False)
    if issubclass(kind, OffPolicy):
        sizes = {"batch_size": 48, "sequence_length": 6, "burn_in": 2, "replay_capacity": 900}
        own = {
            "dqn": {"bins": 5, "priority_exponent": 0.6},
            "td3": {"noise": "ou"},
            "valuegradient": {"gradient_steps": 6, "model_lead": 4, "models": 2, "horizon": 4},
        }.get(name, {})
        return kind(network=network, update_every=length * envs, warmup_steps=40, **sizes, **own)
    own = {"longest_episode": 8} if name == "vpg" else {}
    sizes = {"chunk_length": 6, "minibatch_size": 32, "epochs": 4}
    return kind(network=network, rollout_steps=length, **sizes, **own)


def own_loop(settings, env, seed):
    """With the simulators finishing each round of steps in a random order."""
    agent = tropism.Agent(settings, env.observation_space, env.action_space, seed=seed, envs=ENVS)
    simulators = [AsGymnasium(env) for _ in range(ENVS)]
    seen = [simulator.reset() for simulator in simulators]
    order = np.random.default_rng(0)
    for _ in range(LENGTH * ROLLOUTS):
        actions = {i: agent.act(*seen[i], env=i) for i in order.permutation(ENVS)}
        for i in order.permutation(ENVS):
            result = simulators[i].step(actions[i])
            agent.observe(*result, env=i)
            seen[i] = simulators[i].reset() if result[2] or result[3] else (result[0], result[4])
    return agent


class TestTangle:
    """Nested, mixed and masked. Any illegal action would raise."""

    @pytest.fixture
    def env(self, name):
        return Tangle(spaces.Dict(speed=spaces.Box(10, 20, (2,))) if name in CONTINUOUS else None)

    @pytest.fixture
    def settings(self, name):
        schedule = tropism.Linear(3e-3, 1e-3, 100)
        return settings_for(name, LENGTH, ENVS).replace(learning_rate=schedule)

    def test_three_drivers_make_the_same_agent(self, env, settings):
        steps = ENVS * LENGTH * ROLLOUTS
        compiled = train(env, settings, steps, envs=ENVS, seed=4)
        host = train(lambda: AsGymnasium(env), settings, steps, envs=ENVS, seed=4)
        assert compiled.updates >= ROLLOUTS - 1
        for agent in (host, own_loop(settings, env, seed=4)):
            assert (agent.steps, agent.updates) == (steps, compiled.updates)
            assert_same_arrays(agent, compiled, atol=1e-3, rtol=1e-3)
        other = train(env, settings, steps, envs=ENVS, seed=5)
        with pytest.raises(AssertionError):
            assert_same_arrays(other, compiled, atol=1e-3, rtol=1e-3)

    @pytest.mark.slow
    def test_workers_make_it_too(self, env, settings):
        steps = ENVS * LENGTH * ROLLOUTS
        here, spread = (
            train(lambda: AsGymnasium(env), settings, steps, envs=ENVS, workers=n) for n in (0, 2)
        )
        assert (spread.steps, spread.updates) == (here.steps, here.updates)
        assert_same_arrays(spread, here, atol=1e-3, rtol=1e-3)

    def test_a_saved_or_exported_agent_is_the_original(self, env, settings, tmp_path):
        agent = train(env, settings, 1500, envs=ENVS)
        assert_same_exported(agent.policy(), AsGymnasium(env), tmp_path / "policy.onnx", episodes=1)
        agent.save(tmp_path / "whole", replay=True)
        agent.save(tmp_path / "light")
        whole, light = (tropism.load(tmp_path / file) for file in ("whole", "light"))
        returns = [tropism.evaluate(a, env, episodes=1).mean for a in (agent, whole, light)]
        assert len(set(returns)) == 1
        assert_same_arrays(*(train(env, a, 90, envs=ENVS) for a in (agent, whole)))
        updates = light.updates
        assert train(env, light, 90, envs=ENVS).updates > updates

    @pytest.mark.parametrize("compiled", [True, False])
    def test_a_stopped_run_resumes_to_the_same_weights(self, env, settings, compiled, tmp_path):
        """The host's is stopped amid a rollout too."""
        env, options = env if compiled else lambda env=env: AsGymnasium(env), {"envs": ENVS}
        whole = train(env, settings, 210, **options)
        train(env, settings, 90, out=tmp_path, eval_episodes=0, **options)
        if not compiled:
            assert resume(tmp_path, env=env, steps=210, max_seconds=0).steps == 90 + ENVS
        assert_same_arrays(resume(tmp_path, env=env, steps=210), whole)

    def test_it_moves_to_another_number_of_environments(self, env, settings):
        agent = train(env, settings, 90, envs=ENVS)
        _, observation, info = env.reset(None)
        assert agent.act(observation, info) in env.action_space
        agent = train(env, agent, 90, envs=ENVS)
        assert all(np.isfinite(x).all() for x in arrays(agent).values())


@pytest.mark.slow
class TestProbes:
    @pytest.fixture
    def settings(self, name):
        settings = settings_for(name, 12, 4).replace(learning_rate=5e-3, discount=0.9)
        return settings.replace(target_rate=0.1) if isinstance(settings, OffPolicy) else settings

    @pytest.mark.parametrize(
        ("terminated", "truncated", "value"),
        [(False, True, 10.0), (True, False, 2.71), (True, True, 2.71)],
    )
    @pytest.mark.filterwarnings("ignore:Every reward was 1")  # No action matters here.
    def test_only_a_time_limit_bootstraps(self, name, settings, terminated, truncated, value):
        if name == "sac":  # Its values would include the entropy.
            settings = settings.replace(initial_temperature=1e-6, temperature_rate=0)
        env = loop(terminated, truncated, continuous=name in CONTINUOUS)
        agent = train(env, settings, 15_000, envs=4)
        assert tropism.appraise(agent, [0.0, 7.0]).value == pytest.approx(value, rel=0.03)

    def test_it_recalls_a_cue_in_physical_units(self, name, settings):
        if name in CONTINUOUS:  # The reward is flat but for a step at 0, which noise has to cross.
            settings = settings.replace(noise_std=0.8)
        if name == "td3":
            settings = settings.replace(target_noise=0.5, learning_rate=1e-3)
        env = Cue(4, center=1e5, spread=10, unit=1e-4, continuous=name in CONTINUOUS)
        agent = train(env, settings, 20_000, envs=4)
        assert env.score(agent) == pytest.approx(1)
        for cue in (-10, 10):
            history = [[1e5 + cue, 7], [1e5, 7], [1e5, 7]]
            assert (tropism.appraise(agent, [1e5, 7], history=history).action > 0) == (cue > 0)


@pytest.mark.parametrize(
    ("settings", "part", "message"),
    [
        (tropism.TD3(), spaces.Discrete(2), "SAC"),
        (tropism.DQN(), spaces.Box(0, 1, ()), "bins=.*SAC"),
        (tropism.DQN(bins=3), spaces.Box(0, np.inf, ()), "PPO"),
        (tropism.SAC(), spaces.Box(0, np.inf, ()), "PPO"),
        (tropism.ValueGradient(), spaces.Discrete(2), "SAC"),
        (tropism.ValueGradient(), spaces.Box(0, np.inf, ()), "PPO"),
        (tropism.TD3(), spaces.Box(-np.inf, 0, ()), "PPO"),
    ],
)
def test_a_combination_that_does_not_exist_is_refused(settings, part, message):
    with pytest.raises(tropism.TropismError, match=rf"action\.valve.*{message}"):
        tropism.Agent(settings, spaces.Discrete(2), spaces.Dict(valve=part))
