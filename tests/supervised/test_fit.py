import json
import pickle
import re
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import huber

import tropism
from tests.support import SMALL
from tropism import TropismError, fit

SAMPLES = Path(__file__).parents[1] / "samples"
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 2))
Y = 3 * X[:, 0] - X[:, 1] + 50


def plant(count, seed):
    random = np.random.default_rng(seed)
    inputs = {"pressure": random.normal(1e5, 10, count), "line": random.choice(["a", "b"], count)}
    flow = 2e-4 * (inputs["pressure"] - 1e5) + 1e-3 * (inputs["line"] == "b")
    return inputs, {"flow": flow, "state": np.where(inputs["pressure"] > 1e5, "high", "low")}


@pytest.fixture(scope="module")
def model():
    return fit(SMALL, *plant(1000, 0), loss={"flow": "absolute"}, epochs=150, learning_rate=0.02)


def test_named_inputs_and_several_outputs_in_physical_units(model):
    inputs, targets = plant(300, 1)
    predicted, chances = model.predict(inputs), model.probabilities(inputs)["state"]
    error, right = abs(predicted["flow"] - targets["flow"]), predicted["state"] == targets["state"]
    assert error.mean() < 0.05 * targets["flow"].std()
    assert right.mean() > 0.97
    assert model.classes["state"].tolist() == ["high", "low"]
    surprise = -np.log(chances[range(300), 1 * (targets["state"] == "low")]).mean()
    expected = {
        "loss": error.mean() / plant(1000, 0)[1]["flow"].std() + surprise,
        "flow/absolute": error.mean(),
        "state/accuracy": right.mean(),
        "state/cross_entropy": surprise,
    }
    assert model.evaluate(inputs, targets) == pytest.approx(expected, rel=1e-3)


def test_data_as_users_hold_it_gives_the_same(model):
    inputs = plant(5, 1)[0]
    frame, expected = pd.DataFrame(inputs)[["line", "pressure"]], model.predict(inputs)["flow"]
    for form in (frame, frame.astype({"line": "category"}), frame.to_dict("list")):
        np.testing.assert_array_equal(model.predict(form)["flow"], expected)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(inputs)["flow"], expected
    )


@pytest.mark.parametrize(
    ("loss", "name", "reference"),
    [
        ("squared", "squared", np.square),
        ("Huber", "huber", lambda error: huber(1, error)),
        (lambda a, b: jnp.maximum(b - a, 0), "custom", lambda error: np.maximum(-error, 0)),
    ],
)
def test_losses(loss, name, reference):
    model = fit(SMALL, X, Y, loss=loss, epochs=1)
    assert model.evaluate(X, Y)[name] == pytest.approx(reference(model.predict(X) - Y).mean(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["gru", None])
def test_padded_sequences_with_both_kinds_of_target(recurrent):
    """Without a memory, the control, neither can be learned."""
    lengths, cues = RANDOM.integers(2, 7, 500), RANDOM.choice([-1.0, 1.0], (500, 6))
    padding = np.arange(6) >= lengths[:, None]
    inputs = np.where(padding, np.nan, cues)
    earlier = np.where(padding, np.nan, np.pad(cues[:, :-1], [(0, 0), (1, 0)]))
    targets = {"earlier": earlier, "first": cues[:, 0] > 0}
    network = SMALL.replace(recurrent=recurrent, recurrent_size=12)
    model = fit(network, inputs, targets, lengths=lengths, epochs=150, learning_rate=0.02)
    found = model.predict(inputs, lengths)
    error = ((found["earlier"] - earlier)[~padding] ** 2).mean()
    accuracy = (found["first"] == targets["first"]).mean()
    assert (error < 0.02 and accuracy == 1) if recurrent else (error > 0.5 and accuracy < 0.65)
    scores = model.evaluate(inputs, targets, lengths)
    assert (scores["earlier/squared"], scores["first/accuracy"]) == pytest.approx(
        (error, accuracy), 1e-3
    )


def test_dropout_is_for_training_only():
    model = fit(SMALL.replace(dropout=0.5), X, Y, epochs=60, learning_rate=0.02, validation=(X, Y))
    np.testing.assert_array_equal(model.predict(X), model.predict(X))
    assert model.history[-1]["loss"] > 3 * model.history[-1]["validation_loss"]


def test_early_stopping_keeps_the_best_epoch():
    opposite = X, 100 - Y
    model = fit(SMALL, X, Y, validation=opposite, patience=3, epochs=50)
    losses = [epoch["validation_loss"] for epoch in model.history]
    assert len(losses) == 4
    assert model.evaluate(*opposite)["loss"] == losses[0] < losses[-1]


def test_the_seed_decides_and_a_model_can_be_fitted_further():
    a, b, c = (fit(SMALL, X, Y, epochs=2, seed=seed) for seed in (0, 0, 1))
    assert a.history == b.history != c.history
    assert fit(a, X, Y, epochs=50).evaluate(X, Y)["loss"] < a.evaluate(X, Y)["loss"] / 4
    np.testing.assert_array_equal(a.predict(X), b.predict(X))


@pytest.mark.parametrize(
    ("inputs", "targets", "options", "message"),
    [
        (X, Y[:5], {}, r"target has shape \(5,\)"),
        ({"a": np.where(np.arange(600) == 7, np.nan, 1)}, Y, {}, r"input\.a is NaN.* row 7"),
        ([[1, 2], [3]], [1, 2], {}, "differ in length"),
        ({"a": ["x", None]}, [1, 2], {}, "no value missing"),
        (X, Y, {"loss": "sqared"}, "squared"),
        (X, {"y": Y}, {"weights": {"z": 1}}, "'z', which is no target"),
        (X, np.arange(600), {}, "amounts"),
        (X, np.arange(600) % 30, {}, "30 different whole numbers"),
        ({"a": [*Y[:7], "n/a", *Y[8:]]}, Y, {}, r"input\.a is text.* row 7, 'n/a'"),
        ({"a": np.array([*Y[:7], "1,5", *Y[8:]], object)}, Y, {}, r"input\.a .*'1,5' at row 7"),
        ({"a": [f"{y:.2f}".replace(".", ",") for y in Y]}, Y, {}, r"input\.a is text"),
        (X, {"y": Y.astype(str)}, {}, r"target\.y is text"),
        (X, Y, {"batch_size": 10**13}, "bytes of memory.*Lower batch_size"),
        (X, X, {"loss": "cross_entropy"}, "add up to 1"),
        (X, Y, {"lengths": [3] * 600}, "from 1 to 2"),
        (X, abs(X[:, 0]), {"loss": "cross_entropy"}, "labels as whole numbers"),
        (pd.DataFrame(X, columns=["a", "a"]), Y, {}, "Two columns"),
        ({"day": np.arange(600).astype("M8[D]")}, Y, {}, r"input\.day holds datetime"),
        (X, Y, {"weights": np.ones(600)}, "dict by target"),
        (X, Y, {"optimizer": "adm"}, "adam"),
        (X, Y, {"validation": 1}, "validation"),
        (X, Y, {"learning_rate": 1e30, "optimizer": "sgd"}, "Lower learning_rate"),
    ],
)
def test_bad_input(inputs, targets, options, message):
    with pytest.raises(TropismError, match=message):
        fit(SMALL, inputs, targets, **options)


def test_a_network_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(TropismError, match=r"bytes of memory.*Lower network\.hidden"):
        fit(tropism.Network(hidden=(10**7, 10**7)), X, Y)


def test_a_dozen_whole_numbers_are_classes_with_a_warning():
    """The warning is made an error, so that nothing is compiled."""
    with pytest.raises(tropism.TropismWarning, match=r"12 different whole numbers.*as classes"):
        fit(SMALL, X, np.arange(600) % 12)
    with pytest.raises(tropism.TropismWarning, match=r"12 different numbers.*as labels"):
        fit(SMALL, {"code": (np.arange(600) % 12).astype(str)}, Y)


def test_a_target_with_a_large_offset_is_learned_as_well_as_without():
    plain, shifted = (fit(SMALL, X, Y + offset, epochs=50) for offset in (0, 1.7e9))
    assert abs(plain.predict(X) - Y).mean() < 0.2 * Y.std()
    np.testing.assert_allclose(shifted.predict(X) - 1.7e9, plain.predict(X), atol=0.01)


def test_a_clock_and_missing_readings_are_learned_from(tmp_path):
    absent = np.arange(600) % 5 == 0
    inputs = {"time": 1.7e9 + X[:, 0], "flow": np.where(absent, -9999, X[:, 1])}
    targets = X[:, 0] + np.where(absent, 5, X[:, 1])
    network = SMALL.replace(missing={"flow": -9999})
    fit(network, inputs, targets, epochs=100, learning_rate=0.02).save(tmp_path / "model")
    model = tropism.Model.load(tmp_path / "model")
    found = model.predict({"time": [1.7e9 + 1] * 4, "flow": [0, -9999, np.nan, None]})
    np.testing.assert_allclose(found, [1, 6, 6, 6], atol=0.2)
    with pytest.raises(tropism.TropismWarning, match=r"input\.flow.*-9999.*missing"):
        fit(SMALL, inputs, targets)


def test_the_stored_model_still_opens():
    model = tropism.Model.load(SAMPLES / "model-2" / "model.safetensors")
    expected = json.loads((SAMPLES / "model-2" / "expected.json").read_text())
    found = model.predict(expected["inputs"])
    assert found["state"].tolist() == expected["state"]
    np.testing.assert_allclose(found["flow"], expected["flow"], rtol=1e-4)


def test_a_saved_model_predicts_evaluates_and_is_fitted_as_before(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    loaded, data = tropism.Model.load(path), plant(1000, 0)
    np.testing.assert_equal(loaded.predict(data[0]), model.predict(data[0]))
    assert loaded.evaluate(*data) == model.evaluate(*data)
    assert (loaded.network, loaded.history) == (model.network, model.history)
    assert fit(loaded, *data, epochs=1).history == fit(model, *data, epochs=1).history
    with pytest.raises(TropismError, match=r"saved model.*tropism\.Model\.load"):
        tropism.load(path)
    with pytest.raises(TropismError, match=r"saved agent.*tropism\.load"):
        tropism.Model.load(SAMPLES / "release-1" / "agents" / "ppo.safetensors")


def test_a_model_with_code_of_your_own_asks_for_it(tmp_path):
    def torso(size, *, key):
        return eqx.nn.Linear(size, 3, key=key)

    def loss(a, b):
        return (a - b) ** 2

    network, path = tropism.Network(torso=torso), tmp_path / "model.safetensors"
    (model := fit(network, X, Y, loss=loss, epochs=1)).save(path)
    with pytest.raises(TropismError, match="your own torso"):
        tropism.Model.load(path)
    loaded = tropism.Model.load(path, network=network)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(TropismError, match="a loss of your own"):
        loaded.evaluate(X, Y)
    assert tropism.Model.load(path, network=network, loss=loss).evaluate(X, Y) == model.evaluate(
        X, Y
    )


def test_bad_input_to_a_model(model):
    with pytest.raises(TropismError, match=r"input\.line was never 'c'"):
        model.predict({"pressure": [1e5], "line": ["c"]})
    with pytest.raises(TropismError, match=r"input\.line is missing"):
        model.predict({"pressure": [1e5]})
    with pytest.raises(TropismError, match="Only a tree has rules"):
        model.rules()


def test_a_tree_finds_the_rule_behind_the_data(tmp_path):
    inputs, targets = plant(1000, 0)
    tree = fit(tropism.SoftTree(depth=2), inputs, {"state": targets["state"]}, epochs=300)
    rules = tree.rules()
    assert rules.leaves == 2
    explained = rules.explain({"pressure": 100_020, "line": "a"})
    ((question, answer),) = explained.path
    name, sign, limit = question.split()
    assert (name, answer, float(limit)) == ("pressure", sign == ">", pytest.approx(1e5, abs=0.5))
    assert explained.action == {"state": "high"}
    near = {"pressure": [100_000.2], "line": ["a"]}
    hard, soft = (tree.probabilities(near, mixture=x)["state"].max() for x in (False, True))
    assert hard > soft
    tree.save(tmp_path / "tree")
    assert str(tropism.Model.load(tmp_path / "tree").rules()) == str(rules)


def test_a_tree_keeps_a_rare_case():
    x = RANDOM.normal(size=(4000, 3))
    alarm = x[:, 0] > 2.33
    tree = fit(tropism.SoftTree(depth=2), x, alarm)
    assert tree.predict(x)[alarm].mean() > 0.8


def test_nothing_in_the_training_data_is_clipped_and_a_loss_may_have_any_unit():
    fault = 1.0 * (np.arange(600) < 3)
    inputs, targets = {"heat": X[:, 0], "fault": fault}, 1e-5 * (X[:, 0] + 30 * fault)
    network = tropism.SoftTree(depth=1, linear_leaves=True, max_leaves=1)
    rules = fit(network, inputs, targets, loss=lambda a, b: (a - b) ** 2, validation=0).rules()
    assert float(re.search(r"(\S+) \* fault", str(rules))[1]) == pytest.approx(3e-4, 0.02)


def test_inputs_that_cannot_mean_what_was_meant():
    with pytest.warns(tropism.TropismWarning, match="Subtract its mean"):
        fit(SMALL, np.float32(1e8 + 10 * X), Y, epochs=1)
    with pytest.raises(TropismError, match="lengths"):
        fit(SMALL.replace(recurrent="gru"), X, Y)
