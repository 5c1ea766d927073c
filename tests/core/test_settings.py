import dataclasses
import math
import pickle
from collections.abc import Mapping

import jax
import numpy as np
import optax
import pytest

from tropism import DQN, PPO, Cosine, Exponential, Linear, Network, SoftTree, TropismError
from tropism.algorithms import CATALOG
from tropism.core import schedules
from tropism.core.settings import Settings, custom_fields, flatten_settings
from tropism.utils.parsing import read_count


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PPO(learning_rte=1), "no setting 'learning_rte'. Did you mean 'learning_rate'"),
        (lambda: PPO(network={"hiden": [4]}), "'network.hiden'. Did you mean 'hidden'"),
        (lambda: PPO(discount=1.5), "discount should be between 0 and 1, got 1.5"),
        (lambda: PPO(discount=Linear(0.9, 1.1)), "discount should be between 0 and 1"),
        (lambda: PPO(learning_rate=float("nan")), "learning_rate should be 0 or more"),
        (lambda: PPO(learning_rate=lambda t: 1), "a number or a schedule"),
        (lambda: PPO(max_grad_norm=False), "by None"),
        (lambda: PPO(max_kl=0), "above 0, or None"),
        (lambda: PPO(recurrent="lstm"), r"network=Network\(recurrent="),
        (lambda: PPO(gamma=0.9), "Did you mean 'discount'"),
        (lambda: PPO(optimizer=optax.adam(0.1)), "optax.adam itself"),
        (lambda: PPO(epochs=0), "epochs should be greater than or equal to 1"),
        (lambda: PPO(optimizer="adan"), "one of sgd"),
        (lambda: PPO(learning_rate={"schedule": "lineal"}), "Did you mean 'linear'"),
        (lambda: PPO(learning_rate={"start": 1}), "end"),
        (lambda: Network(recurrent="rnn"), "'lstm' or 'gru'"),
        (lambda: Network(hidden=(64, 0)), "hidden"),
        (lambda: Exponential(1, 0), "positive"),
    ],
)
def test_bad_settings_name_the_cause(make, message):
    with pytest.raises(TropismError, match=message):
        make()


def test_loose_forms_equal_the_clean_ones():
    loose = PPO(
        epochs=np.int64(3),
        minibatch_size=1e2,
        discount=1,
        optimizer="SGD",
        network={"hidden": [8], "recurrent": "LSTM", "activation": "ReLU"},
    )
    network = Network(hidden=8, recurrent="lstm", activation="relu")
    assert loose == PPO(
        epochs=3, minibatch_size=100, discount=1.0, optimizer="sgd", network=network
    )


def test_settings_are_frozen_and_survive_json():
    settings = PPO(learning_rate=Cosine(1e-3, 1e-4, 5000), network=Network(recurrent="gru"))
    assert PPO(**settings.to_json()) == settings
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.epochs = 1


class Narrow(PPO):
    network: Network = dataclasses.field(default_factory=lambda: Network((4,), "elu"))


@pytest.mark.parametrize("kind", [*CATALOG.values(), Narrow])
def test_a_network_changes_only_what_it_states(kind):
    expected = {**kind().network.to_json(), "recurrent": "lstm"}
    memory = Network(recurrent="lstm")
    for network in (
        memory,
        Network().replace(recurrent="lstm"),
        pickle.loads(pickle.dumps(memory)),
    ):
        assert kind(network=network).network.to_json() == expected
        assert kind().replace(network=network).network.to_json() == expected


def test_a_stated_default_holds():
    def looks(network):
        found = DQN(network=network).replace(discount=0.5).network
        return found.activation, found.layer_norm

    class Smooth(Network, static=True):
        activation: str = "elu"

    assert looks(Network(hidden=8)) == looks(SoftTree(depth=2)) == ("relu", True)
    assert looks(Network(activation="tanh")) == looks(Network((8,), "tanh")) == ("tanh", True)
    assert looks(Smooth()) == ("elu", True)
    # An algorithm's network states every field, as does one that was saved.
    for whole in (PPO(), PPO(network=Network(8)), PPO(network={"depth": 2})):
        assert looks(whole.network) == looks(whole.network.to_json()) == ("tanh", False)


def test_what_was_stated_changes_neither_equality_nor_the_compiled_program():
    brief, full = DQN(network=Network(8)), DQN(network=Network(8, "relu", layer_norm=True))
    assert (brief, hash(brief)) == (full, hash(full))
    assert jax.tree.structure(brief) == jax.tree.structure(full)
    assert jax.tree.structure(brief) != jax.tree.structure(DQN(network=Network(8, "tanh")))


def test_saved_values_fill_only_the_fields_that_were_left_out():
    saved = PPO(network=Network(8, dropout=0.5, torso=len)).network.to_json()
    given = DQN(network=Network(dropout=0.1, torso=abs)).replace(discount=0.5)
    expected = Network(8, "tanh", layer_norm=False, dropout=0.1, torso=abs)
    assert given.with_saved({"network": saved}) == DQN(discount=0.5, network=expected)


def test_a_mapping_is_taken_for_neither_code_nor_a_schedule():
    class Codes(Settings, static=True):
        codes: Mapping[str, object]

    data = Codes(codes={"custom": math.nan, "schedule": -1}).to_json()
    assert data == {"codes": {"custom": "nan", "schedule": -1}}
    assert custom_fields(data) == []
    assert dict(flatten_settings(data)) == {"codes.custom": "nan", "codes.schedule": "-1"}
    assert custom_fields(PPO(network=Network(torso=len)).to_json()) == ["network.torso"]


def test_floats_are_traced_and_sizes_static():
    def structure(**settings):
        return jax.tree.structure(schedules.ScheduleTable.of(PPO(**settings)))

    assert structure(clip_range=0.5, discount=Cosine(0, 1), initial_std=2) == structure()
    assert structure(epochs=1) != structure()


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (Linear(4, 0, 100), [4, 3, 0, 0]),
        (Cosine(4, 0, 100), [4, 2 + 2**0.5, 0, 0]),
        (Exponential(16, 1, 100), [16, 8, 1, 1]),
    ],
)
def test_schedules_hold_their_last_value(schedule, values):
    np.testing.assert_allclose([schedule(s) for s in (0, 25, 100, 1e10)], values, atol=1e-6)


def test_binding_touches_only_schedules_without_a_length():
    bound = schedules.bind(PPO(learning_rate=Linear(1, 0), clip_range=Linear(1, 0, 10)), 100)
    assert (bound.learning_rate.steps, bound.clip_range.steps) == (100, 10)
    now = schedules.ScheduleTable.of(bound).at(5)
    assert (now.learning_rate, now.clip_range) == (pytest.approx(0.95), 0.5)


@pytest.mark.parametrize(
    "text", ["1e6", "1_000_000", "1M", " 1000k", "1,000,000", 1e6, np.int32(10**6)]
)
def test_counts_as_people_write_them(text):
    assert read_count("steps", text) == 1_000_000


@pytest.mark.parametrize("text", [0, -5, 2.5, "1,5", "many", True, float("inf"), None])
def test_bad_counts(text):
    with pytest.raises(TropismError, match="steps must be a whole number of at least 1"):
        read_count("steps", text)
