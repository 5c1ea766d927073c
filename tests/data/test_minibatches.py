import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tropism.data.minibatches import chunks, run_epochs, shuffle


def visits(valid, size, length, stop_after=99):
    """How often each row is used over two epochs, and the rows in each minibatch."""

    def step(state, rows, valid, key):
        counts, sizes, i = state
        state = counts.at[rows].add(valid), sizes.at[i].set(valid.sum()), i + 1
        return state, {"rows": valid.sum()}, i + 1 >= stop_after

    start = jnp.zeros(valid.size, int), jnp.zeros(20, int), jnp.array(0)
    rows = jnp.arange(valid.size).reshape(valid.shape)
    settings = {"epochs": 2, "minibatch_size": size, "chunk_length": length}
    (counts, sizes, done), metrics = run_epochs(
        step, start, rows, valid, jax.random.key(0), **settings
    )
    assert metrics["gradient_steps"] == done
    assert metrics["rows"] == pytest.approx(sizes.sum() / max(done, 1))
    return counts.reshape(valid.shape), sizes[:done].tolist()


def test_65_rows_in_minibatches_of_64_are_shared_evenly():
    counts, sizes = visits(jnp.ones((13, 5), bool), 64, 1)
    assert (counts == 2).all()
    assert sizes == [33, 32, 33, 32]


@pytest.mark.parametrize("length", [1, 4, 32])
def test_each_valid_row_is_used_once_an_epoch_and_padding_never(length):
    valid = jnp.arange(10)[:, None] < jnp.array([10, 0, 3, 7])
    counts, sizes = visits(valid, 8, length)
    np.testing.assert_array_equal(counts, 2 * valid)
    assert min(sizes) > 0


def test_stopping_early_and_having_no_rows():
    assert visits(jnp.ones((8, 4), bool), 8, 1, stop_after=3)[1] == [8, 8, 8]
    assert visits(jnp.zeros((8, 4), bool), 8, 1)[1] == []


def test_chunks_keep_time_in_order():
    cut = chunks(jnp.array([[1, 10], [2, 20], [3, 30]]), 2)
    assert cut.T.tolist() == [[1, 2], [10, 20], [3, 0], [30, 0]]


def test_the_shuffle_is_fair_and_parts_neighbours():
    bits = jax.random.bits(jax.random.key(0), (4000, 4, 2), jnp.uint32)
    orders = np.asarray(jax.vmap(shuffle, (0, None))(bits, jnp.ones(200, bool)))
    assert (np.sort(orders) == np.arange(200)).all()
    places = orders.argsort(1)
    assert stats.chisquare(np.bincount(places[:, 0] // 10)).pvalue > 1e-3
    for distance in (1, 8, 128):
        together = places[:, :-distance] // 50 == places[:, distance:] // 50
        assert together.mean() == pytest.approx(49 / 199, abs=0.01)
