import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tropism.agent.update import Counters
from tropism.core import randomness

KEY = jax.random.key(0)


def assert_independent_and_uniform(*streams):
    """Successive numbers of each stream, and the streams side by side, fill a grid evenly."""
    streams = [np.ravel(x) for x in streams]
    pairs = [(x[::2], x[1::2]) for x in streams] + [(streams[0], x) for x in streams[1:]]
    for a, b in pairs:
        counts = np.histogram2d(a, b, 32, [(0, 1)] * 2)[0]
        assert 1e-4 < stats.chisquare(counts.ravel()).pvalue < 1 - 1e-4


def test_neighbouring_keys_and_their_children_share_nothing():
    keys = [KEY, jax.random.key(1), *randomness.split(KEY, 3), randomness.fold(KEY, 2**20)]
    streams = [np.asarray(randomness.uniform(key, (2**17,))) for key in keys]
    assert_independent_and_uniform(*streams)
    assert 0 < np.min(streams) < np.max(streams) < 1
    with pytest.raises(AssertionError):
        assert_independent_and_uniform(streams[0], (streams[0] + streams[1] / 2) % 1)


def test_noise_is_fresh_in_each_rollout_and_the_same_in_numpy_and_jax():
    rollouts = np.arange(2**16, dtype=np.uint32)
    noise = Counters(np.uint32([0, 0]), rollouts, 0).noise((1, 1, 3), None, np)
    assert_independent_and_uniform(*noise.T)
    compiled = jax.jit(lambda clock: clock.noise((1, 1, 3), None, jnp))
    np.testing.assert_array_equal(compiled(Counters(np.uint32([0, 0]), rollouts[9], 0)), noise[9])
