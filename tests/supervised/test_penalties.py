"""A tree's loss, its penalties and its pruning, by literal values."""

import math

import jax
import numpy as np
import pytest

from tropism.nn.tree import Tree
from tropism.supervised.penalties import Traffic, TreePenalties, penalty
from tropism.supervised.pruning import drop_terms, prune

TREE = Tree.initial(2, 1, 2, False, None, jax.random.key(0))
REACH = [np.float32(x) for x in ([1], [0.2, 0.8], [0.1, 0.2, 0.1, 0.6])]
"""The root says yes to 0.8. Its no-child says yes to half, and its yes-child to 0.75."""


def test_balance_is_the_cross_entropy_with_an_even_split_and_halves_with_depth():
    def uneven(share):
        return -(math.log(share) + math.log(1 - share)) / 2

    found = penalty(TREE, Traffic.initial(TREE).update(REACH), TreePenalties(3.0, 0.0, 1, 1), 0)
    assert found == pytest.approx(3 * (uneven(0.8) + uneven(0.5) / 2 + uneven(0.75) / 2), 1e-5)


def test_the_window_doubles_with_depth():
    even = [np.float32(x) for x in ([1], [0.5] * 2, [0.25] * 4)]
    traffic = Traffic.initial(TREE).update(REACH).update(even)
    np.testing.assert_allclose(traffic.yes, [0.5, 0.1 / 4 + 0.25 / 2, 0.6 / 4 + 0.25 / 2])


def test_sparsity_counts_terms_whatever_their_size():
    tree = TREE.replace(weight=np.float32([[3, 0, 30], [-4, 9, 40]]))
    found = penalty(tree, Traffic.initial(TREE).update(REACH), TreePenalties(0.0, 1.0, 1, 1), 0.9)
    assert found == pytest.approx(1.4 + 1 / 2 + 1.4 / 2)


@pytest.mark.parametrize(
    ("visits", "needless", "most", "forced", "left"),
    [
        ([5, 5, 5, 5], 0.5, 4, [0, 0, 0], [5, 5, 5, 5]),
        ([0, 5, 0, 5], 0.5, 4, [1, -1, 0], [0, 5, 0, 5]),
        ([5, 5, 5, 5], 1.0, 4, [0, 0, 1], [5, 0, 5, 10]),
        ([5, 5, 5, 5], 0.0, 2, [0, -1, 1], [10, 0, 0, 10]),
    ],
)
def test_pruning(visits, needless, most, forced, left):
    """Gate 1 leads to leaves 0 and 2, and gate 2 to leaves 1 and 3."""
    misses = np.array([[0, 9, 4, 9], [9, 0, 9, 1], [3, 9, 0, 9], [9, 2, 9, 0.0]])
    found = prune(np.array(visits, float), misses, needless, most)
    assert [x.tolist() for x in found] == [forced, left]


def test_a_term_that_changes_no_answer_is_replaced_by_its_mean():
    x = np.array([[-1, 11], [1, 10], [-1, 8], [1, 13.0]])
    weight, bias = drop_terms(x, np.array([1, 0.1]), -1.0, [1, 1], 0.0)
    assert (weight.tolist(), bias) == ([1, 0], pytest.approx(0.05))
    assert drop_terms(x, np.array([1, 0.8]), -8.2, [1, 1], 0.0)[0].tolist() == [1, 0.8]
