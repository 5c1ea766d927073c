"""Running moments beside NumPy's, on clean data and on data with each kind of outlier."""

import jax
import numpy as np
import pytest

from tropism.core.robust_moments import RobustMeanStd

STEPS, STREAMS = 8192, 50
_update = jax.jit(RobustMeanStd.update)


def moments_of(x, batch=32):
    """Each row of `x` is a stream of its own, so one call tries many draws."""
    moments = RobustMeanStd.initial(len(x))
    for part in np.split(np.float32(x), x.shape[1] // batch, 1):
        moments = _update(moments, part, np.ones(part.shape, bool))
    return jax.device_get(moments)


def draws(seed=0):
    return np.random.default_rng(seed).normal(size=(STREAMS, STEPS))


def chance(share):
    return np.random.default_rng(1).random((STREAMS, STEPS)) < share


CLEAN = {
    "normal": lambda: draws(),
    "an offset": lambda: 1e5 + 10 * draws(),
    "tiny": lambda: 3e-7 + 1e-8 * draws(),
    "a flag": lambda: 1.0 * chance(0.01),
    "a counter": lambda: np.arange(STEPS) % 10 + 0 * draws(),
    "a random walk": lambda: draws().cumsum(1),
    "a clock": lambda: np.arange(STEPS) + 0 * draws(),
    "mostly zero": lambda: chance(0.05) * (300 + 100 * draws()),
    "on and off": lambda: np.where(chance(0.3), 500 + 50 * draws(), 0.01 * draws()),
    "a sudden rise": lambda: draws() * np.where(np.arange(STEPS) < 2000, 1, 1000),
}


@pytest.mark.parametrize("kind", CLEAN)
def test_data_without_outliers_has_its_ordinary_moments(kind):
    x = CLEAN[kind]()
    found = moments_of(x)
    assert np.all(abs(found.mean - x.mean(1)) < 0.1 * x.std(1))
    np.testing.assert_allclose(found.std, x.std(1), rtol=0.1)


def test_they_are_exact_for_normal_data_and_skip_what_is_not_valid():
    x, valid = draws()[:, :32], chance(0.7)[:, :32]
    moments = RobustMeanStd.initial(STREAMS)
    for rows in (valid & False, valid, valid & False, ~valid):
        moments = _update(moments, np.float32(np.where(rows, x, 7e7)), rows)
    np.testing.assert_allclose(moments.mean, x.mean(1), atol=1e-6)
    np.testing.assert_allclose(moments.std, x.std(1), rtol=1e-5)


STEP = np.arange(STEPS)
OUTLIERS = {
    "one": lambda: (STEP == 100, 1e5),
    "the first": lambda: (STEP == 0, 1e18),
    "a code": lambda: (chance(0.03), -9999),
    "a common code": lambda: (chance(0.4), -9999),
    "two codes": lambda: (chance(0.2), 9999 * np.sign(draws(2))),
    "a sensor that warms up": lambda: (STEP < 500, -9999),
    "an outage": lambda: ((STEP > 1000) & (STEP < 4000), -9999),
    "spikes": lambda: (chance(0.03), 1e4 * np.sign(draws(2)) * np.exp(draws(3))),
    "an episode that blew up": lambda: ((STEP > 3000) & (STEP < 3100), 1e9 * draws(2)),
}


@pytest.mark.parametrize("batch", [32, 1024])
@pytest.mark.parametrize("kind", OUTLIERS)
def test_outliers_have_no_influence(kind, batch):
    where, value = OUTLIERS[kind]()
    x = np.where(where, value, draws())
    assert x.std(1).min() > 100
    found = moments_of(x, batch)
    np.testing.assert_allclose(found.mean, 0, atol=0.1)
    np.testing.assert_allclose(found.std, 1, atol=0.1)


def test_a_flag_with_a_code_keeps_its_scale():
    x = np.where(chance(0.05), -9999, draws() > 0)
    np.testing.assert_allclose(moments_of(x).std, 0.5, atol=0.01)


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("outlier", [-1e6, 1e6])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1), (2, 1, 0)])
def test_an_outlier_is_left_out_when_three_values_come_in_separate_batches(order, outlier, batch):
    """A good policy's rewards may hold one value for a long while, and then a penalty."""
    values = np.array([0.0, 1.0, outlier])[list(order)]
    found = moments_of(np.repeat(values, 8)[None], batch)
    assert 0 <= found.least[0] <= found.most[0] <= 1
