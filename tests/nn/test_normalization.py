import jax
import numpy as np
import pytest
from gymnasium import spaces

from tropism.core.moments import RunningMeanStd
from tropism.nn.field_warnings import constant_fields, drift_warnings, outlier_warnings
from tropism.nn.normalization import Normalizer
from tropism.spaces.space import Space


def test_running_moments_match_numpy_in_physical_units_and_skip_padding():
    rng = np.random.default_rng(0)
    data = rng.normal([1e5, 0, 3e-7], [10, 1, 1e-8], (20, 50, 3)).astype("f")
    valid = rng.random((20, 50)) < 0.7
    valid[[0, 5]] = False
    moments = RunningMeanStd.initial((3,))
    for x, rows in zip(data, valid, strict=True):
        moments = moments.update(np.where(rows[:, None], x, 0), rows)
    kept = data[valid].astype("f8")
    assert moments.count == valid.sum()
    assert np.all(abs(moments.mean - kept.mean(0)) < 0.005 * kept.std(0))
    np.testing.assert_allclose(moments.std, kept.std(0), rtol=1e-3)


_update = jax.jit(Normalizer.update)


def fitted(space, *batches, half_life=None, missing=None, enabled=True):
    space = Space(space, missing=missing)
    normalizer = Normalizer.initial(space, enabled=enabled)
    for batch in batches:
        stored = {"observation": space.leaves[0].stored(batch).astype(space.leaves[0].storage)}
        normalizer = _update(normalizer, stored, np.ones(len(batch), bool), half_life)
    return normalizer


def inputs(normalizer, *values):
    (leaf,) = normalizer.space.leaves
    found = normalizer({"observation": np.array([leaf.read(x) for x in values], leaf.storage)})
    return found["observation"].tolist() if len(found) == 1 else found


def scaling(normalizer):
    return normalizer.scaling(normalizer.space.leaves[0])


NUMBER, WIDE = spaces.Box(-np.inf, np.inf, ()), spaces.Box(-np.inf, np.inf, (), np.float64)
NOISE = np.random.default_rng(0).normal(size=(40, 32))


def test_an_outlier_is_clipped_and_named():
    spoiled = NOISE.copy()
    spoiled[3, 5] = 1e5
    normalizer = fitted(NUMBER, *spoiled)
    assert inputs(normalizer, 1, 1e5, -1e5) == pytest.approx([1, 10, -10], abs=0.08)
    assert "missing={'observation': 100000}" in outlier_warnings(normalizer)["observation"]
    assert not outlier_warnings(fitted(NUMBER, *NOISE))


@pytest.mark.parametrize(
    ("sensors", "batch", "half_life"), [(8, 500, None), (40, 500, 2000), (40, 10_000, None)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_sparse_values_are_scaled_by_their_range(sensors, batch, half_life, dtype):
    """The other twenty values are held for five steps each, which does not make them sparse."""
    rng = np.random.default_rng(0)
    contacts = (rng.random((20_000, sensors)) < 0.1) * rng.uniform(-5, 5, (20_000, sensors))
    held = rng.normal(0, 3, (4000, 20)).repeat(5, 0)
    batches = np.concatenate([held, contacts], -1).reshape(-1, batch, 20 + sensors)
    space = spaces.Box(-np.inf, np.inf, (20 + sensors,), dtype)
    scale = scaling(fitted(space, *batches, half_life=half_life)).scale
    np.testing.assert_allclose(scale[:20], 3, rtol=0.1)
    np.testing.assert_allclose(scale[20:], 5 if sensors > 8 else contacts.std(), rtol=0.15)


def test_a_constant_has_no_influence_and_is_named():
    batch = np.c_[NOISE[0], np.full(32, 300.0)]
    normalizer = fitted(spaces.Box(-400, 400, (2,)), batch)
    assert [x[1] for x in inputs(normalizer, [0, 300], [0, 300.01], [0, -7])] == [0, 0, 0]
    assert constant_fields(normalizer) == ["observation[1]"]


def test_a_number_that_barely_varied_stays_in_the_range_that_was_seen():
    assert inputs(fitted(NUMBER, *(300 + 1e-3 * NOISE)), 299, 301) == pytest.approx(
        [-3.5, 3.5], abs=0.6
    )
    assert inputs(fitted(NUMBER, *(300 + 10 * NOISE)), 220) == pytest.approx([-8], abs=0.3)


def test_a_constant_that_begins_to_move_does_not_swamp_the_others():
    normalizer = fitted(NUMBER, *np.full((100, 32), 300.0), 300.5 + 0.01 * NOISE[0])
    assert 0 < inputs(normalizer, 300.5)[0] <= 4


@pytest.mark.parametrize(("first", "count"), [(0, 0), (0, 1), (0.1, 1), (-9999, 20), (-9999, 100)])
def test_a_large_offset_loses_no_precision(first, count):
    clock = 1.7e9 + 3 * NOISE
    clock.flat[:count] = first
    found = inputs(fitted(WIDE, *clock), 1.7e9 - 3, 1.7e9 + 0.3, 1.7e9 + 3)
    assert found == pytest.approx([-1, 0.1, 1], abs=0.1)


@pytest.mark.parametrize("space", [NUMBER, WIDE, spaces.Box(-9999, 99, (), np.int16)])
def test_a_missing_reading_gives_a_flag_and_zero_and_is_in_no_statistic(space):
    readings = np.where(NOISE > 0, -9999, (50 + 10 * NOISE[::-1]).round())
    normalizer = fitted(space, *readings, missing={"observation": -9999})
    present = readings[readings > 0]
    found = inputs(normalizer, -9999, np.nan, None, 60)
    expected = (60 - present.mean()) / present.std()
    assert found["observation"].tolist() == pytest.approx([0, 0, 0, expected], rel=1e-4)
    assert found["observation is missing"].tolist() == [1, 1, 1, 0]
    assert not outlier_warnings(normalizer)


def test_a_missing_choice_is_none_of_its_options():
    normalizer = fitted(spaces.Discrete(2, start=1), missing={"observation": -1})
    assert inputs(normalizer, 1, 2, -1, None) == [[1, 0], [0, 1], [0, 0], [0, 0]]


def test_bounds_far_wider_than_the_data_give_way_to_statistics():
    normalizer = fitted(spaces.Box(-1e6, 1e6, ()), *NOISE, enabled="bounds")
    assert inputs(normalizer, -1, 1) == pytest.approx([-1, 1], abs=0.2)


def test_bounds_take_the_place_of_statistics_where_there_are_two():
    space = Space(spaces.Box(np.float32([280, 0]), np.float32([300, np.inf])))
    batch = {"observation": np.float32([[281, 1], [282, 3]])}
    normalizer = Normalizer.initial(space, enabled="bounds").update(batch, np.ones(2, bool), None)
    found = normalizer({"observation": np.float32([[280, 1], [295, 5]])})["observation"]
    np.testing.assert_allclose(found, [[-2, -1], [1, 3]], rtol=1e-6)


@pytest.mark.parametrize(("half_life", "mean"), [(None, 3.0), (100.0, 4.0), (50.0, 4.8)])
def test_a_half_life_forgets(half_life, mean):
    batches = np.zeros(100, "f"), np.full(100, 6, "f")
    found = scaling(fitted(spaces.Box(0, 9, ()), *batches, half_life=half_life))
    np.testing.assert_allclose(found.mean, mean, rtol=1e-6)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_images_have_statistics_for_each_channel(order):
    pixels = np.random.default_rng(0).integers(0, [2, 50, 255], (6, 8, 9, 3), np.uint8)
    batch = pixels.transpose(order)
    found = scaling(fitted(spaces.Box(0, 255, batch.shape[1:], np.uint8), batch))
    np.testing.assert_allclose(found.scale.ravel(), pixels.std((0, 1, 2)), rtol=1e-4)


@pytest.mark.parametrize(
    ("box", "axis"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), 0),
        (spaces.Box(0, 255, (3, 16, 16), np.uint8), 1),
        (spaces.Box(0, 255, (4, 32, 32, 3), np.uint8), 1),
        (spaces.Box(0, 1, (16, 16)), 0),
        (spaces.Box(0, 1, (12, 8, 8)), 1),
        (spaces.Box(0, 1, (8, 8, 12)), 0),
        (spaces.Box(-5, 5, (10, 10, 4)), 0),
        (spaces.Box(-5, 5, (30, 12)), None),
        (spaces.Box(0, 1, (3, 3, 2)), None),
        (spaces.Box(0, 255, (128,), np.uint8), None),
    ],
)
def test_what_counts_as_an_image(box, axis):
    assert Space(box).leaves[0].image_axis == axis


def test_a_grid_in_physical_units_has_statistics_for_each_element():
    batch = np.random.default_rng(0).normal(np.arange(8) * 1e4, 1, (50, 2, 8, 8)).astype("f")
    inputs = fitted(spaces.Box(-np.inf, np.inf, (2, 8, 8)), batch)({"observation": batch})
    np.testing.assert_allclose(inputs["observation"].std(0), 1, atol=0.01)


def test_choices_become_one_hot():
    normalizer = Normalizer.initial(Space(spaces.MultiDiscrete([[2], [3]])), enabled=True)
    found = normalizer({"observation": np.array([[[1], [0]], [[0], [2]]])})["observation"]
    assert found.tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]


def test_a_clock_is_told_from_a_number_that_wanders():
    ramp = np.arange(NOISE.size).reshape(NOISE.shape)
    for values, drifts in [
        (1.7e9 + ramp, True),
        (NOISE, False),
        (NOISE.cumsum().reshape(-1, 32), False),
    ]:
        found = drift_warnings(fitted(WIDE, *values), fitted(WIDE, *values[:20]))
        assert bool(found) == drifts
