"""Against a plain list of steps. Each observation is a serial number, so it names its step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.support import TWO
from tropism.data.episode_buffer import EpisodeBuffer
from tropism.data.replay import Replay
from tropism.data.sample import SequenceSample
from tropism.data.sum_tree import SumTree
from tropism.data.trajectory import zero_trajectory
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

KEY = jax.random.key(0)
add = jax.jit(Replay.add)


def problem(envs):
    return Problem(Space(spaces.Box(0, 1e6, ())), ActionSpace(TWO), envs)


def stream(lengths, endings, start=0):
    """Steps as dicts. An ending is "terminated", "truncated", or None for an abandoned episode."""
    steps, serial = [], start
    for length, ending in zip(lengths, endings, strict=True):
        for t in range(length):
            last = t == length - 1
            flags = {name: last and ending == name for name in ("terminated", "truncated")}
            steps.append({"id": serial + t + 1, "first": t == 0, "left": length - t, **flags})
        serial += length + 1
    return steps


def trajectory(columns, length):
    rows = zero_trajectory(problem(len(columns)), (length, len(columns)), 0, np)
    for env, steps in enumerate(columns):
        for t, step in enumerate(steps):
            rows.observation["observation"][t, env] = rows.reward[t, env] = step["id"]
            rows.next_observation["observation"][t, env] = step["id"] + 1
            for flag in ("first", "terminated", "truncated"):
                getattr(rows, flag)[t, env] = step[flag]
            rows.valid[t, env] = True
    return rows


def pieces(columns, length, rng):
    """The columns as trajectories in which each env has its own number of rows."""
    columns = [list(column) for column in columns]
    while any(columns):
        counts = rng.integers(length + 1, size=len(columns))
        yield trajectory([c[:n] for c, n in zip(columns, counts, strict=True)], length)
        columns = [c[n:] for c, n in zip(columns, counts, strict=True)]


def filled(columns, capacity, seed=0):
    replay = Replay.empty(problem(len(columns)), 0, capacity)
    for rows in pieces(columns, 3, np.random.default_rng(seed)):
        replay = add(replay, rows)
    return replay


def random_columns(seed):
    rng = np.random.default_rng(seed)
    endings = rng.choice(["terminated", "truncated", None], (2, 6))
    return [stream(rng.integers(1, 8, 6), endings[env], 1000 * env) for env in (0, 1)]


def ids(observation):
    return np.asarray(observation["observation"]).astype(int)


@jax.jit
def draw_three_step(replay):
    return SequenceSample.at(
        replay, replay.draw(KEY, 400), burn_in=2, length=1, n_step=3, discount=0.5
    )


@given(st.integers(0, 10_000))
def test_n_step_returns_stay_within_their_episode_and_the_ring(seed):
    columns = random_columns(seed)
    steps = {step["id"]: step for column in columns for step in column}
    sample = draw_three_step(filled(columns, 30, seed))
    assert sample.valid.all()
    drawn = ids(sample.current(sample.slots.observation))[0]
    found = zip(
        drawn,
        sample.reward[0].tolist(),
        sample.discount[0].tolist(),
        ids(sample.bootstrap(sample.slots.observation))[0],
        strict=True,
    )
    for serial, reward, discount, later in found:
        n = min(3, steps[serial]["left"])
        assert reward == sum(0.5**k * (serial + k) for k in range(n))
        assert discount == (0 if steps[serial + n - 1]["terminated"] else 0.5**n)
        assert later == serial + n
    newest = {column[-1]["id"] + 1 for column in columns}
    kept = {i for i in steps if any(0 < end - i < 15 for end in newest)}
    assert set(drawn) == kept


def test_no_window_crosses_the_write_head():
    """Capacity 15, and two episodes of 10 steps: serials 1 to 11, and 12 to 22."""
    replay = filled([stream([10, 10], ["truncated"] * 2)], 15)
    slots, exists = replay.window(replay.draw(KEY, 300), 4, 4)
    seen, exists = ids(slots.observation), np.asarray(exists)
    assert set(seen[4]) == {8, 9, 10, *range(12, 22)}
    expected = seen[4] + np.arange(-4, 5)[:, None]
    np.testing.assert_array_equal(exists, (expected >= 8) & (expected <= 22))
    np.testing.assert_array_equal(seen, expected.clip(8, 22))


@pytest.mark.parametrize("weights", [[1.0, 5.0, 2.0], [5.0, 2.0, 1.0]])
def test_a_repeated_index_gets_its_largest_weight_in_any_order(weights):
    tree = SumTree.of(jnp.full(40, 9.0)).set(jnp.array([20, 20, 20]), jnp.array(weights))
    assert (tree[jnp.array(20)], tree.total) == (5, 39 * 9 + 5)


def test_priorities_with_repeated_indices_and_bad_values():
    replay = filled([stream([4], ["terminated"])], 15)
    index = jnp.array([1, 1, 2, 3, 4])
    replay = replay.reprioritize(index, jnp.array([5.0, 5.0, 2.0, jnp.nan, 0.0]))
    assert replay.priorities.total == 9
    counts = np.bincount(replay.draw(KEY, 9000))
    assert len(counts) == 5
    assert counts[0] == 0
    assert stats.chisquare(counts[1:], [5000, 2000, 1000, 1000]).pvalue > 1e-3
    assert add(replay, trajectory([stream([1], [None])], 3)).priorities.total == 9 + 5


def test_the_tree_never_draws_an_empty_place():
    weights = np.random.default_rng(0).lognormal(0, 6, 5000).astype("f") * (
        np.arange(5000) % 3 == 1
    )
    tree = SumTree.of(jnp.zeros(5000)).set(jnp.arange(5000), weights)
    assert tree.total == pytest.approx(weights.sum(), rel=1e-5)
    uniform = np.random.default_rng(1).uniform(-0.2, 1.2, (len(tree.levels), 20_000)).clip(0, 1)
    assert (weights[jax.jit(SumTree.draw)(tree, uniform)] > 0).all()


def test_each_of_ten_million_slots_is_as_likely_as_its_neighbours():
    """One float32 for the whole tree would never choose a third of these slots."""
    size, count = 3 * 2**22, 200_000

    @jax.jit
    def drawn():
        replay = Replay(None, None, None, SumTree.of(jnp.ones(size)), None, size)
        return replay.draw(KEY, count)

    index = np.asarray(drawn())
    for classes in (index % 48, index // 2**18):
        assert stats.chisquare(np.bincount(classes, minlength=48)).pvalue > 1e-3
    one_float = (2 * np.random.default_rng(0).integers(2**23, size=count) + 1) * size // 2**24
    assert stats.chisquare(np.bincount(one_float % 48, minlength=48)).pvalue < 1e-9


def test_the_prefix_sums_ask_every_device_for_full_precision():
    tree = SumTree.of(jnp.zeros(5000))
    text = jax.jit(SumTree.draw).lower(tree, np.zeros((4, 8), np.float32)).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") == 4


def test_recent_steps_and_returns_to_go():
    replay = filled([stream([3, 2, 2], ["terminated", "truncated", None])], 15)
    recent = replay.recent(5)
    assert ids(recent.observation)[:, 0].tolist() == [3, 5, 6, 8, 9]
    assert ids(recent.next_observation)[:, 0].tolist() == [4, 6, 7, 9, 10]
    assert np.flatnonzero(recent.terminated).tolist() == [0]
    assert replay.recent(9).valid.sum() == 7
    total, known = replay.returns_to_go(0.5)
    found = dict(zip(ids(replay.slots.observation)[known], total[known].tolist(), strict=True))
    assert found == {1: 1 + 1 + 0.75, 2: 2 + 1.5, 3: 3, 5: 5 + 3, 6: 6}


@pytest.mark.parametrize("envs", [1, 3])
def test_regrouping_keeps_the_steps_but_for_one_at_each_new_seam(envs):
    before = filled(random_columns(0), 30)
    after = before.regroup(envs)
    old, new = (set(ids(r.slots.observation)[r.slots.live]) for r in (before, after))
    assert new <= old
    assert len(old - new) < envs
    sample = SequenceSample.at(
        after, after.draw(KEY, 200), burn_in=0, length=1, n_step=1, discount=1
    )
    np.testing.assert_array_equal(
        ids(sample.bootstrap(sample.slots.observation)), sample.reward + 1
    )


def test_each_observation_is_stored_once_in_its_own_dtype():
    images = Problem(Space(spaces.Box(0, 255, (32, 32, 3), np.uint8)), ActionSpace(TWO), 2)
    shapes = jax.tree.leaves(jax.eval_shape(lambda: Replay.empty(images, 0, 1000)))
    assert sum(x.size * x.dtype.itemsize for x in shapes) < 1.01 * 1000 * 32 * 32 * 3


@settings(max_examples=15)
@given(st.integers(0, 10_000))
def test_episodes_come_out_whole_and_once(seed):
    columns = [[*column, *stream([1], ["terminated"], 5000)] for column in random_columns(seed)]
    episodes, released = EpisodeBuffer.empty(problem(2), 0, 7), [[], []]
    for rollout in pieces(columns, 3, np.random.default_rng(seed)):
        episodes, rows = jax.device_get(jax.jit(EpisodeBuffer.add)(episodes, rollout))
        for env in (0, 1):
            valid = rows.valid[:, env]
            assert not valid.any() or rows.done[valid, env][-1]
            released[env] += zip(
                ids(rows.observation)[valid, env], rows.done[valid, env], strict=True
            )
    assert released == [[(step["id"], step["left"] == 1) for step in column] for column in columns]


def test_an_episode_that_outgrows_the_buffer_is_released_as_truncated():
    episodes, steps = EpisodeBuffer.empty(problem(1), 0, 4), stream([9], [None])
    episodes, rows = episodes.add(trajectory([steps[:3]], 3))
    assert not rows.valid.any()
    episodes, rows = episodes.add(trajectory([steps[3:6]], 3))
    assert rows.truncated[rows.valid].tolist() == [False] * 5 + [True]
    assert not episodes.held.valid.any()


def test_a_point_that_rounds_onto_a_boundary_draws_no_empty_slot():
    """Optimised code may round the point otherwise than the sums that it is compared with."""
    tree = SumTree.of((jnp.arange(30_000) % 16 > 0).astype(jnp.float32))
    uniform = np.float32(np.arange(0, 28_125, 15) / 28_125)
    draw = jax.jit(SumTree.draw, compiler_options={"xla_backend_optimization_level": 3})
    assert (tree[draw(tree, np.stack([uniform] * len(tree.levels)))] > 0).all()
