import numpy as np
import pytest
from gymnasium import spaces

from tropism.core.moments import Moments
from tropism.core.normalization import Normalizer, image_axis
from tropism.core.spaces import Space


def test_running_moments_match_numpy_in_physical_units_and_skip_padding():
    rng = np.random.default_rng(0)
    data = rng.normal([1e5, 0, 3e-7], [10, 1, 1e-8], (20, 50, 3)).astype("f")
    valid = rng.random((20, 50)) < 0.7
    valid[[0, 5]] = False
    moments = Moments.initial((3,))
    for x, rows in zip(data, valid, strict=True):
        moments = moments.update(np.where(rows[:, None], x, 0), rows)
    kept = data[valid].astype("f8")
    assert moments.count == valid.sum()
    assert np.all(abs(moments.mean - kept.mean(0)) < 0.005 * kept.std(0))
    np.testing.assert_allclose(moments.std, kept.std(0), rtol=1e-3)


def fitted(space, *batches, half_life=None):
    normalizer = Normalizer.initial(Space(space), enabled=True)
    for batch in batches:
        normalizer = normalizer.update({"observation": batch}, np.ones(len(batch), bool), half_life)
    return normalizer


def test_a_constant_is_exactly_zero_and_an_outlier_is_clipped():
    normalizer = fitted(spaces.Box(0, 1e6, ()), np.full(1000, 101325.3, "f"))
    assert normalizer({"observation": np.array([101325.3, 0], "f")})["observation"].tolist() == [
        0,
        -10,
    ]


def test_bounds_take_the_place_of_statistics_where_there_are_two():
    space = Space(spaces.Box(np.float32([280, 0]), np.float32([300, np.inf])))
    batch = {"observation": np.float32([[281, 1], [282, 3]])}
    normalizer = Normalizer.initial(space, enabled="bounds").update(batch, np.ones(2, bool), None)
    found = normalizer({"observation": np.float32([[280, 1], [295, 5]])})["observation"]
    np.testing.assert_allclose(found, [[-2, -1], [1, 3]], rtol=1e-6)


@pytest.mark.parametrize(("half_life", "mean"), [(None, 3.0), (100.0, 4.0), (50.0, 4.8)])
def test_a_half_life_forgets(half_life, mean):
    batches = np.zeros(100, "f"), np.full(100, 6, "f")
    statistics = fitted(spaces.Box(0, 9, ()), *batches, half_life=half_life).statistics
    np.testing.assert_allclose(statistics["observation"].mean, mean, rtol=1e-6)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_images_have_statistics_for_each_channel(order):
    pixels = np.random.default_rng(0).integers(0, [2, 50, 255], (6, 8, 9, 3), np.uint8)
    batch = pixels.transpose(order)
    statistics = fitted(spaces.Box(0, 255, batch.shape[1:], np.uint8), batch).statistics
    np.testing.assert_allclose(
        statistics["observation"].std.ravel(), pixels.std((0, 1, 2)), rtol=1e-4
    )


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
    assert image_axis(Space(box).leaves[0]) == axis


def test_a_grid_in_physical_units_has_statistics_for_each_element():
    batch = np.random.default_rng(0).normal(np.arange(8) * 1e4, 1, (50, 2, 8, 8)).astype("f")
    inputs = fitted(spaces.Box(-np.inf, np.inf, (2, 8, 8)), batch)({"observation": batch})
    np.testing.assert_allclose(inputs["observation"].std(0), 1, atol=0.01)


def test_choices_become_one_hot():
    normalizer = Normalizer.initial(Space(spaces.MultiDiscrete([[2], [3]])), enabled=True)
    found = normalizer({"observation": np.array([[[1], [0]], [[0], [2]]])})["observation"]
    assert found.tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]
