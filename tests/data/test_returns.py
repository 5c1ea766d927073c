import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tropism.data.returns import generalized_advantages

NO, ALL = np.zeros(3, bool), np.ones(3, bool)
MIDDLE = np.array([False, True, False])


@pytest.mark.parametrize(
    ("terminated", "truncated", "valid", "expected"),
    [
        (NO, NO, ALL, [6.9375, 11.75, 15.0]),
        (MIDDLE, NO, ALL, [3.5, -2.0, 15.0]),
        (NO, MIDDLE, ALL, [6.0, 8.0, 15.0]),
        (MIDDLE, MIDDLE, ALL, [3.5, -2.0, 15.0]),
        (NO, NO, np.array([True, True, False]), [6.0, 8.0, 0.0]),
    ],
)
def test_literal_advantages(terminated, truncated, valid, expected):
    reward, value, following = np.array([[1.0, 2, 3], [2, 4, 3], [10, 20, 30]])
    found = generalized_advantages(reward, value, following, terminated, truncated, valid, 0.5, 0.5)
    np.testing.assert_allclose(found, expected)


@given(st.integers(0, 10_000), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_discounted_sums_of_errors_within_an_episode(seed, discount, decay):
    rng = np.random.default_rng(seed)
    reward, value, following = rng.normal(size=(3, 12))
    terminated, truncated = rng.random((2, 12)) < 0.15
    errors = reward + discount * ~terminated * following - value
    ends = [*np.flatnonzero(terminated | truncated), 11]
    expected = [
        sum(
            (discount * decay) ** (k - t) * errors[k]
            for k in range(t, min(e for e in ends if e >= t) + 1)
        )
        for t in range(12)
    ]
    flags = terminated, truncated, np.ones(12, bool)
    found = generalized_advantages(reward, value, following, *flags, discount, decay)
    np.testing.assert_allclose(found, expected, atol=1e-4)
