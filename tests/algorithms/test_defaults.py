"""The defaults that adapt to the problem, or to the length of the run."""

import gymnasium as gym
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, UNIT, Scripted, train
from tropism import Linear
from tropism.algorithms.common.q_critic import rescale_heads
from tropism.algorithms.common.rewards import Rescaling
from tropism.nn.q_head import ActionBranches, QHead
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

pytestmark = pytest.mark.filterwarnings("ignore:The agent has learned nothing yet")


def test_the_default_learning_rate_follows_the_run(tmp_path):
    agent = tropism.Agent(tropism.PPO(network=SMALL), UNIT, UNIT)
    learner = agent._core.learner
    assert agent.algorithm.learning_rate == Linear(1e-3, 3e-4, 200_000)
    for steps, more, planned in [
        (0, 5_000, 100_000),
        (5_000, 995_000, 1_000_000),
        (10_000, 390_000, 400_000),
        (390_000, 10_000, 400_000),  # An interrupted run keeps its plan.
        (400_000, 10_000, 600_000),
    ]:
        learner.steps = steps
        learner.bind_schedules(more)
        assert agent.algorithm.learning_rate == Linear(1e-3, 3e-5, planned)

    agent.save(tmp_path / "agent")
    own = Linear(1e-3, 3e-5, 500_000)
    for changes, planned in [(None, 10**6), ({"epochs": 3}, 10**6), ({"learning_rate": own}, 5e5)]:
        settings = changes and agent.algorithm.replace(**changes)
        loaded = tropism.load(tmp_path / "agent", algorithm=settings)
        loaded._core.learner.bind_schedules(600_000)
        assert loaded.algorithm.learning_rate.steps == planned


def test_the_default_schedules_begin_anew_when_explore_is_turned_on(tmp_path):
    agent = tropism.Agent(tropism.PPO(network=SMALL), UNIT, UNIT)
    agent._core.learner.bind_schedules(400_000)
    agent._core.learner.steps = 400_000
    agent.save(tmp_path / "agent")
    exploring = tropism.load(tmp_path / "agent", algorithm=tropism.PPO(explore=True))
    exploring._core.learner.bind_schedules(200_000)
    exploring.save(tmp_path / "agent")
    settings = tropism.load(tmp_path / "agent").algorithm
    weights = [settings.explore_weight(steps) for steps in (0, 400_000, 500_000, 600_000)]
    np.testing.assert_allclose(weights, [1, 1, 1e-3**0.5, 1e-3], rtol=1e-5)
    assert settings.learning_rate == Linear(1e-3, 3e-5, 200_000, after=400_000)


def test_your_own_loop_does_not_inherit_the_final_learning_rate():
    agent = tropism.Agent(tropism.PPO(network=SMALL), UNIT, UNIT)
    agent._core.learner.bind_schedules(1000)
    agent.act(np.zeros(1))
    assert agent.algorithm.learning_rate == Linear(1e-3, 3e-4, 200_000)


@pytest.mark.parametrize(
    ("size", "network", "expected"),
    [
        (11, {}, (64, 64)),
        (12, {}, (128, 128)),
        (12, {"hidden": (300, 8, 8)}, (300, 128, 128)),
        (12, {"hidden": (64, 64)}, (128, 128)),
        (12, {"hidden": (64, 64), "critic_hidden": None}, (64, 64)),
        (2, {"critic_hidden": 9}, (9,)),
    ],
)
def test_many_inputs_widen_the_networks(size, network, expected):
    settings = tropism.SAC(network=network, replay_capacity=99)
    networks = tropism.Agent(settings, spaces.Box(0, 1, (size,)), UNIT)._core.learner.state.networks
    critic, actor = networks.critic.torsos[0], networks.actor.backbone.torso
    width = 128 if size >= 12 else 64
    assert tuple(len(layer.bias) for layer in critic.layers) == expected
    assert tuple(len(layer.bias) for layer in actor.layers) == network.get("hidden", (width,) * 2)
    assert critic.norms
    assert not actor.norms


@pytest.mark.parametrize("kind", [tropism.SAC, tropism.TD3])
@pytest.mark.parametrize(
    ("size", "network", "gain", "gradient_steps"),
    [
        (11, {}, 1, 32),
        (12, {}, 6, 64),
        (48, {}, 12, 64),
        (75, {}, 15, 32),
        (48, {"critic_action_gain": 2}, 2, 64),
        (48, {"hidden": 256}, 12, 32),
        (48, {"critic_layer_norm": False}, 12, 32),
        (48, {"recurrent": "gru"}, 1, 8),
    ],
)
def test_many_inputs_amplify_the_action_and_raise_the_replay_ratio(
    kind, size, network, gain, gradient_steps
):
    problem = Problem(Space(spaces.Box(0, 1, (size,))), ActionSpace(UNIT), 1)
    settings = kind(network=network).resolve_shared(problem, 0, None).resolve(problem)
    assert settings.network.critic_action_gain == gain
    assert settings.gradient_steps == gradient_steps


@pytest.mark.parametrize(
    ("size", "actions", "given", "expected"),
    [
        (11, UNIT, {}, (0.05, -1)),
        (12, UNIT, {}, (0.3, -0.5)),
        (20, spaces.Discrete(3), {}, (0.05, -1)),
        (12, UNIT, {"initial_temperature": 2, "target_entropy": 0}, (2, 0)),
    ],
)
def test_sac_explores_for_longer_with_many_inputs(size, actions, given, expected):
    problem = Problem(Space(spaces.Box(0, 1, (size,))), ActionSpace(actions), 1)
    settings = tropism.SAC(**given).resolve(problem)
    assert (settings.initial_temperature, settings.target_entropy) == expected


def test_the_action_gain_multiplies_the_action_and_belongs_to_the_saved_critic(tmp_path):
    def agent(gain):
        settings = tropism.SAC(network={"critic_action_gain": gain}, replay_capacity=99)
        return tropism.Agent(settings, UNIT, UNIT)

    plain, amplified = (agent(gain)._core.learner.state.networks.critic for gain in (1, 4))
    features, action = jnp.ones((1, 1, 1)), jnp.full((1, 1, 1), 0.2)
    np.testing.assert_allclose(amplified(features, action), plain(features, 4 * action), rtol=1e-5)
    assert not np.allclose(amplified(features, action), plain(features, action))

    agent(4).save(tmp_path / "agent")
    loaded = tropism.load(tmp_path / "agent", algorithm=tropism.SAC(replay_capacity=99))
    assert loaded.algorithm.network.critic_action_gain == 4
    with pytest.raises(tropism.TropismError, match=r"critic_action_gain=4\.0, not 1\.0"):
        tropism.load(tmp_path / "agent", algorithm=agent(1).algorithm)


def test_a_new_gain_preserves_the_values():
    branches = ActionBranches(ActionSpace(spaces.Discrete(3)))
    head = QHead(4, branches, True, jax.random.key(0), gain=True)
    features, actions = jnp.eye(4)[:3], jnp.arange(3.0)[:, None]
    changed = rescale_heads(head, Rescaling(2.0, 5.0, 1.0, horizon=100.0))
    assert changed.gain == 10
    expected = 2 * head.value(features, actions) + 5
    np.testing.assert_allclose(changed.value(features, actions), expected, rtol=1e-6)


@pytest.mark.parametrize("scale_values", [True, False])
def test_the_gain_is_the_root_of_the_horizon(scale_values):
    settings = tropism.DQN(network=SMALL, discount=0.5, warmup_steps=0, scale_values=scale_values)
    gain = train(Scripted(length=3), settings, 64)._core.learner.actor.head.gain
    assert gain == pytest.approx(1.75**0.5) if scale_values else gain is None


class Falls(gym.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, bool(action[0] > 0.5), truncated, info


@pytest.mark.slow
@pytest.mark.parametrize(("falls", "n_step", "pessimism"), [(False, 1, 0), (True, 3, 1)])
def test_sac_is_pessimistic_and_looks_further_if_episodes_end_early(falls, n_step, pessimism):
    def critic(**changes):
        env = Scripted(length=6, action_space=UNIT)
        settings = tropism.SAC(network=SMALL, warmup_steps=64, batch_size=16, **changes)
        networks = train(Falls(env) if falls else env, settings, 96)._core.learner.state.networks
        return jax.flatten_util.ravel_pytree(networks.critic)[0]

    default = critic()
    np.testing.assert_allclose(default, critic(n_step=n_step, pessimism=pessimism), atol=1e-4)
    assert abs(default - critic(n_step=n_step, pessimism=1 - pessimism)).max() > 1e-3


@pytest.mark.parametrize("given", [tropism.Network, dict])
def test_an_explicit_layer_norm_false_covers_the_critic(given):
    def normalized(**network):
        return tropism.SAC(network=given(**network)).network.for_critic.layer_norm

    assert normalized(hidden=(32,))
    assert not normalized(layer_norm=False)
    assert not normalized(layer_norm="false")
    assert normalized(layer_norm=False, critic_layer_norm=True)
