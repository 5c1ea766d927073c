import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from tropism import SoftTreeClassifier

X = np.random.default_rng(0).normal(size=(400, 2))
XOR = np.where(X.prod(1) > 0, "same", "other")


@pytest.mark.slow
@pytest.mark.long
def test_scikit_learns_estimator_checks():
    results = check_estimator(SoftTreeClassifier(depth=2, epochs=100), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(("depth", "least", "most"), [(3, 0.95, 1), (1, 0, 0.75)])
def test_one_gate_cannot_learn_exclusive_or(depth, least, most):
    tree = SoftTreeClassifier(depth=depth).fit(pd.DataFrame(X, columns=["left", "right"]), XOR)
    assert least <= tree.score(pd.DataFrame(-X, columns=["left", "right"]), XOR) <= most
    assert "left" in str(tree.rules())
    assert "= same" in str(tree.rules())


def test_it_learns_a_teachers_probabilities():
    chances = np.where(X[:, :1] > 0, [0.7, 0.3], [0.1, 0.9])
    beside = SoftTreeClassifier(depth=1).fit(X, XOR, probabilities=chances)
    instead = SoftTreeClassifier(depth=1).fit(X, chances)
    for tree in (beside, instead):
        found = tree.predict_proba([[2, 0], [-2, 0]])
        np.testing.assert_allclose(found, [[0.7, 0.3], [0.1, 0.9]], atol=0.02)
    assert beside.predict([[2, 0]]).tolist() == ["other"]
    with pytest.raises(ValueError, match=r"shape \(400, 2\)"):
        beside.fit(X, XOR, probabilities=chances[:5])


def test_labelled_tables_are_read_by_their_labels():
    frame, high = pd.DataFrame(X, columns=["left", "right"]), 1.0 * (X[:, 0] > 0)
    tree = SoftTreeClassifier(depth=1).fit(frame, pd.DataFrame({"up": high, "down": 1 - high}))
    rules = tree.rules({"left": "level"})
    assert str(rules).startswith("if level")
    assert rules.explain(pd.Series({"right": -2, "left": 2})).action == "up"
