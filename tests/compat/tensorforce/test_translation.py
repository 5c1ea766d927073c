"""Each argument is translated, approximated with one warning, or refused."""

import re
import warnings

import optax
import pytest

import tropism
from tests.compat.tensorforce.plants import Dose, Valve
from tropism.compat.tensorforce import Agent, Environment, TensorforceError

PPO = dict(agent="ppo", batch_size=3)
DQN = dict(agent="dqn", batch_size=8, memory=500)
A2C = dict(agent="a2c", batch_size=8)


def decay(kind="linear", unit="timesteps", **more):
    return dict(type=kind, unit=unit, num_steps=100, initial_value=0.5, **more)


def settings(given, environment=Valve, **more):
    """By way of what the agent prints."""
    agent = Agent.create(given, Environment.create(environment), **more)
    return eval(str(agent), {"tropism": tropism, "optax": optax})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            dict(PPO, multi_step=5, likelihood_ratio_clipping=0.1, entropy_regularization=0.02),
            dict(epochs=5, clip_range=0.1, entropy_weight=0.02, minibatch_size=30, gae_lambda=1),
        ),
        (dict(PPO, agent="TRPO", learning_rate=0.03), dict(max_kl=0.03, discount=0.99)),
        (dict(PPO, agent="vpg"), dict(baseline=False, learning_rate=1e-3)),
        (dict(A2C, parallel_interactions=2), dict(rollout_steps=4, gae_lambda=0)),
        (dict(DQN, exploration=dict(float=0.9, int=0.1)), dict(epsilon=0.1)),
        (dict(PPO, config=dict(device="/device:CPU:0")), dict(normalize_observations="bounds")),
        (dict(DQN, horizon=3), dict(double=False, dueling=False, n_step=3, update_every=2)),
        (dict(DQN, agent="double_dqn", update_frequency=0.5), dict(double=True, update_every=4)),
        (dict(DQN, batch_size=30, update_frequency=0.25), dict(update_every=7)),
        (dict(DQN, network=dict(type="auto", rnn=None)), dict(network=tropism.Network())),
        (dict(DQN, agent="dueling_dqn", start_updating=50), dict(dueling=True, warmup_steps=50)),
        (
            dict(DQN, target_update_weight=0.1, target_sync_frequency=7, huber_loss=2.0),
            dict(target_rate=0.1, target_every=7, huber=2.0, replay_capacity=500),
        ),
        (
            dict(DQN, exploration=decay(final_value=0.1)),
            dict(epsilon=tropism.Linear(0.5, 0.1, 100)),
        ),
        (
            dict(DQN, learning_rate=decay("cosine", "updates", alpha=0.5)),
            dict(learning_rate=tropism.Cosine(0.5, 0.25, 200)),
        ),
        (dict(PPO, state_preprocessing=None), dict(normalize_observations=False)),
        (
            dict(PPO, network=dict(type="auto", size=8, depth=3, rnn=5)),
            dict(network=tropism.Network((8, 8, 8), "tanh", "lstm", 8), chunk_length=5),
        ),
        (
            dict(
                DQN,
                network=[
                    dict(type="dense", size=7, activation="relu"),
                    dict(type="gru", size=6, horizon=4),
                ],
            ),
            dict(network=tropism.Network((7,), "relu", "gru", 6), sequence_length=4),
        ),
    ],
)
def test_translated(given, expected):
    found = settings(given)
    assert {name: getattr(found, name) for name in expected} == expected


def test_noise_is_in_the_actions_units():
    found = settings(dict(DQN, agent="ddpg"), Dose, exploration=1.5)
    assert (type(found), found.ddpg, found.noise_std) == (tropism.TD3, True, 0.5)


def test_an_exponential_decay_goes_on_past_its_steps():
    found = settings(DQN, exploration=decay("exponential", decay_rate=0.5)).epsilon
    assert [float(found(steps)) for steps in (0, 100, 300)] == pytest.approx(
        [0.5, 0.25, 0.0625], 1e-4
    )


def test_l2_regularization_pulls_a_weight_towards_zero():
    optimizer = settings(PPO, l2_regularization=0.1).optimizer(0.01)
    step, _ = optimizer.update(0.0, optimizer.init(3.0), 3.0)
    assert step == pytest.approx(-0.01, 1e-4)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (dict(PPO, subsampling_fraction=0.3), "subsampling_fraction"),
        (dict(PPO, exploration=0.1), "exploration"),
        (dict(PPO, baseline=dict(type="auto", size=8)), "baseline"),
        (
            dict(PPO, baseline="auto", baseline_optimizer=dict(learning_rate=1)),
            "baseline_optimizer",
        ),
        (dict(PPO, state_preprocessing="exponential_normalization"), "state_preprocessing"),
        (dict(PPO, advantage_processing="batch_normalization"), "advantage_processing"),
        (dict(PPO, network=[dict(type="conv1d", size=4)] * 2), "The layer conv1d"),
        (dict(DQN, exploration=decay(unit="episodes", final_value=0)), "exploration"),
        (
            dict(PPO, network=[dict(type="gru", size=4, horizon=2), dict(type="dense", size=4)]),
            "network",
        ),
        (dict(PPO, states=dict(shape=(8, 8, 3)), network=[dict(type="flatten")]), "network"),
        (dict(A2C, agent="ac"), "The agent ac"),
        (dict(A2C, horizon=10), "horizon"),
    ],
)
def test_approximated_with_one_warning(given, name):
    with warnings.catch_warnings(record=True, action="always") as caught:
        settings(given)
    assert [str(x.message).partition(" is approximated: ")[0] for x in caught] == [name]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (dict(PPO, learning_rat=0.1), "learning_rate"),
        (dict(agent="ppo"), "needs the argument batch_size"),
        (dict(PPO, agent="pop"), "no agent 'pop'"),
        (dict(agent="tensorforce"), "Name the nearest agent"),
        (dict(PPO, variable_noise=0.1), "Use exploration"),
        (dict(PPO, network=[dict(type="keras", layer="Dense")]), "Equinox module"),
        (dict(PPO, network=[dict(type="dense", size=4, colour=1)]), "no argument 'colour'"),
        (dict(PPO, state_preprocessing=[dict(type="deltafier")]), "in the environment"),
        (dict(PPO, config=dict(sed=1)), "seed"),
        (dict(PPO, saver=dict(directory="x", unit="days")), "unit"),
        (dict(DQN, exploration=decay("inverse_time")), "Use 'linear'"),
        (dict(PPO, discount=1.5), "discount"),
    ],
)
def test_refused_with_the_remedy(given, words):
    with pytest.raises(TensorforceError, match=re.escape(words)):
        settings(given)
