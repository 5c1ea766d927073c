"""PPO's mathematics, and probe environments whose answers are known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, Cue, Scripted, Tangle, arrays, loop, train
from tropism import PPO, Network, TropismError
from tropism.algorithms.ppo import adapt_kl_weight, clipped_objective
from tropism.envs.compiled.base import AsGymnasium

QUICK = PPO(network=SMALL, rollout_steps=16, minibatch_size=64, learning_rate=3e-3)


def test_the_clipped_objective():
    ratio, advantage = jnp.array([1.5, 0.5, 1.5, 0.5, 1.1]), jnp.array([2.0, 2, -2, -2, 2])
    np.testing.assert_allclose(clipped_objective(ratio, advantage, 0.2), [2.4, 1, -3, -1.6, 2.2])
    slope = jax.grad(lambda r: clipped_objective(r, advantage, 0.2).sum())(ratio)
    assert slope.tolist() == [0, 2, -2, 0, 2]


def test_the_kl_weight_adapts_as_in_the_paper():
    kl = jnp.array([0.006, 0.007, 0.014, 0.016])
    assert adapt_kl_weight(jnp.array(4.0), kl, 0.01).tolist() == [2, 4, 4, 8]


@pytest.mark.filterwarnings("ignore:Every reward was 1")  # No action matters here.
@pytest.mark.parametrize(
    ("terminated", "truncated", "value"),
    [(False, True, 10.0), (True, False, 1.87), (True, True, 1.87)],
)
def test_a_time_limit_bootstraps_and_a_termination_does_not(terminated, truncated, value):
    """1.87 is the mean of the three steps' returns: 2.71, 1.9 and 1."""
    agent = train(loop(terminated, truncated), QUICK.replace(discount=0.9, gae_lambda=1), 8000)
    assert tropism.appraise(agent, [0.0, 7.0]).value == pytest.approx(value, abs=0.1)


def test_the_value_is_right_without_reward_scaling_too():
    settings = QUICK.replace(discount=0.9, scale_rewards=False, learning_rate=0.03)
    agent = train(loop(False, True), settings, 10_000)
    assert tropism.appraise(agent, [0.0, 7.0]).value == pytest.approx(10, abs=0.2)
    assert arrays(agent)["critic/scale/count"] == 0


@pytest.mark.parametrize(
    "env",
    [
        {"center": 1e5, "spread": 10},
        {"spread": 1e-7},
        {"unit": 1e4},
        {"unit": 1e-4},
        {"bonus": 1e4},
        {"bonus": 1e4, "unit": 10, "terminated": False, "truncated": True},
    ],
    ids=str,
)
def test_default_settings_learn_in_any_units(env):
    """Episodes are one step long, and the second observed field is constant."""
    assert Cue(**env).score(train(Cue(**env), PPO(), 8000)) == pytest.approx(1, abs=1e-3)


def test_the_critic_starts_at_a_large_return_instead_of_climbing_to_it():
    agent = train(Cue(20, bonus=1e4, terminated=False, truncated=True), PPO(), 1)
    assert tropism.appraise(agent, [1.0, 7.0]).value == pytest.approx(1e6, rel=1e-3)


def test_without_normalisation_the_large_field_is_not_learned():
    env = Cue(center=1e5, spread=10)
    assert env.score(train(env, PPO(normalize_observations=False), 8000)) < 0.75


def test_without_a_memory_the_cue_is_not_recalled():
    """The control for the contract's test of memory."""
    assert Cue(4).score(train(Cue(4), PPO(), 12_000)) < 0.75


@pytest.mark.parametrize(("recurrent", "host"), [("lstm", False), ("gru", True)])
def test_the_ratio_is_one_before_the_first_gradient_step(recurrent, host):
    """With episode ends inside chunks, a padded last chunk, dropout and moving statistics."""
    network = SMALL.replace(recurrent=recurrent, recurrent_size=8, dropout=0.3)
    settings = PPO(
        network=network,
        rollout_steps=23,
        chunk_length=5,
        epochs=1,
        minibatch_size=10_000,
        learning_rate=0.05,
        clip_range=1e-4,
    )
    env, rows = (lambda: AsGymnasium(Tangle())) if host else Tangle(), []
    agent = train(env, settings, 23 * 2 * 6, envs=2, callback=rows.append)
    assert agent.updates == 6
    assert abs(arrays(agent)["actor/head/output/weight"]).max() > 0.1
    assert rows[0]["clip_fraction"] == 0
    assert rows[0]["approx_kl"] < 1e-9


@pytest.mark.parametrize(
    "changes",
    [
        {"distribution": "gaussian"},
        {"distribution": "squashed", "objective": "kl"},
        {"distribution": "beta", "value_clip": 0.2, "max_kl": 0.1, "normalizer_half_life": 500},
    ],
    ids=str,
)
def test_every_head_and_objective_finds_the_best_mixed_action(changes):
    agent = train(Tangle(), QUICK.replace(discount=0, **changes), 12_000)
    _, observation, info = Tangle().reset(None)
    action = agent.policy()(observation, info)
    assert action["tool"] == 1
    assert action["rest"][0][0] == pytest.approx(12, abs=0.7)
    assert action["rest"][1].tolist() == [0, 1]


def test_max_kl_stops_an_update_early():
    settings = QUICK.replace(learning_rate=0.05)
    runs = [train(Cue(), settings.replace(max_kl=limit), 128).metrics for limit in (0.01, 1e6)]
    assert runs[0]["gradient_steps"] < 6
    assert runs[1]["gradient_steps"] == 20


def test_the_kl_penalty_holds_the_divergence_near_its_target():
    def later(target):
        rows, settings = [], QUICK.replace(objective="kl", target_kl=target, learning_rate=1e-3)
        train(Cue(), settings, 2000, callback=rows.append)
        return rows[1]

    tight, loose = later(1e-4), later(0.1)
    assert 1e-4 / 3 < tight["approx_kl"] < 3e-4 < loose["approx_kl"]
    assert tight["kl_weight"] > 1 > loose["kl_weight"]


def test_value_clipping_stops_the_gradient_beyond_the_range():
    def moved(clip):
        settings = QUICK.replace(
            scale_rewards=False, value_clip=clip, optimizer="sgd", learning_rate=0.1
        )
        return tropism.appraise(train(loop(True, False), settings, 128), [0.0, 7.0]).value

    assert 0.2 <= moved(0.2) < 0.3
    assert moved(100.0) > 0.9


def test_65_samples_in_minibatches_of_64():
    agent = train(Cue(), QUICK.replace(rollout_steps=65, epochs=1), 65, envs=1)
    assert agent.metrics["gradient_steps"] == 2
    assert all(np.isfinite(x).all() for x in arrays(agent).values())


def test_1400_options_with_changing_masks_down_to_one():
    def inform(t):
        return {
            "action_mask": np.arange(1400) % 1400 ** (t % 2) == 0
            if t < 2
            else np.arange(1400) > 700
        }

    env = Scripted(inform=inform, pay=lambda a, t: a / 1400, action_space=spaces.Discrete(1400))
    agent = train(env, QUICK.replace(rollout_steps=30), 90)
    assert agent.updates == 3
    assert None not in agent.metrics.values()
    assert set(env.actions[1::3]) == {0}
    assert min(env.actions[2::3]) > 700


@pytest.mark.parametrize("distribution", ["beta", "squashed"])
def test_heads_that_need_bounds_refuse_at_construction(distribution):
    actions = spaces.Dict(flow=spaces.Box(0, np.inf, (1,)))
    with pytest.raises(TropismError, match=r"action\.flow.*gaussian"):
        tropism.Agent(PPO(distribution=distribution), spaces.Discrete(2), actions)


class Encoder(eqx.Module):
    """Has a function, a dropout layer and an integer array among its leaves."""

    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array

    def __init__(self, observation_space, *, key):
        self.mlp = eqx.nn.MLP(observation_space.shape[0], 8, 8, 1, key=key)
        self.dropout = eqx.nn.Dropout(0.2)
        self.order = jnp.array([1, 0])

    def __call__(self, x, *, key=None):
        return self.dropout(self.mlp(x[self.order]), key=key)


def test_a_users_encoder_torso_and_optimiser_train_and_load(tmp_path):
    def settings(width=8):
        torso = eqx.nn.MLP(8, width, 8, 1, jnp.tanh, key=jax.random.key(0))
        return QUICK.replace(network=Network(encoder=Encoder, torso=torso), optimizer=optax.nadam)

    env, path = Cue(center=300), tmp_path / "agent.safetensors"
    agent = train(env, settings(), 4000)
    assert env.score(agent) == 1
    agent.save(path)
    assert env.score(tropism.load(path, algorithm=settings())) == 1
    with pytest.raises(TropismError, match=r"optimizer and network\.encoder and network\.torso"):
        tropism.load(path)
    with pytest.raises(TropismError, match=r"need float32\[9\] for actor/backbone/torso"):
        tropism.load(path, algorithm=settings(9))


def test_a_users_encoder_sees_the_nesting_of_the_observation():
    shapes = []

    def encode(x):
        shapes.append(jax.tree.map(lambda leaf: leaf.size, x))
        return x["sensors"][0]

    network = Network(encoder=eqx.nn.Sequential([eqx.nn.Lambda(encode)]))
    tropism.Agent(PPO(network=network), Tangle.observation_space, Tangle.action_space)
    assert shapes[0] == {"sensors": (2, 3), "flags": 4, "gears": 5}
