import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

from tests.strategies import nested_spaces
from tests.support import random_legal
from tropism import TropismError
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import Space


@given(nested_spaces)
def test_every_action_is_in_its_space_with_its_dtype(space):
    actions, rng = ActionSpace(space), np.random.default_rng(0)
    vectors = np.stack([random_legal(actions, rng) for _ in range(5)])
    for scaled in (True, False):
        for action in actions.write(vectors, scaled):
            assert space.contains(action)
            for leaf, part in zip(actions.leaves, actions.split(action), strict=True):
                assert part.dtype == leaf.space.dtype
                assert np.isfinite(part).all()


@given(nested_spaces)
def test_json_gives_the_space_back(space):
    again = space_from_json(json.loads(json.dumps(Space(space).to_json(), allow_nan=False)))
    assert Space(again) == Space(space)
    assert hash(Space(again)) == hash(Space(space))
    for ours, theirs in zip(Space(again).leaves, Space(space).leaves, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        for name in ("low", "high", "nvec", "start"):
            np.testing.assert_array_equal(
                getattr(ours.space, name, 0), getattr(theirs.space, name, 0)
            )


def test_box_actions_scale_to_every_kind_of_bound():
    low = np.array([10, -np.inf, 5, -np.inf, 7, np.finfo("f").min], "f")
    high = np.array([20, np.inf, np.inf, -5, 7, np.finfo("f").max], "f")
    vectors = np.array([[-3.0] * 6, [0.0] * 6, [0.5] * 6], "f")
    expected = [[10, -3, 5, -9, 7, -3], [15, 0, 6, -6, 7, 0], [17.5, 0.5, 6.5, -5.5, 7, 0.5]]
    actions = ActionSpace(spaces.Box(low, high))
    np.testing.assert_array_equal(actions.write(vectors, scaled=True), expected)
    assert not actions.leaves[0].bounded


def test_each_value_of_an_integer_box_has_an_equal_share():
    actions = ActionSpace(spaces.Box(2, 5, (), np.int64))
    played = actions.write(np.linspace(-0.999, 0.999, 400, dtype="f")[:, None], scaled=True)
    assert np.bincount(played).tolist() == [0, 0, 100, 100, 100, 100]


def test_offsets_hold_both_ways():
    assert Space(spaces.Discrete(3, start=-1)).read(-1) == [0]
    assert Space(spaces.Discrete(1, start=2)).read(np.array(2)) == [0]
    vectors = np.array([[0.0], [2.0]], "f")
    assert ActionSpace(spaces.Discrete(3, start=-1)).write(vectors, True) == [-1, 1]


NESTED = Space(
    spaces.Dict(
        b=spaces.Box(0, 1, (2,)),
        a=spaces.Tuple(
            (spaces.Discrete(3), spaces.MultiBinary(2), spaces.Box(0, 9, (1,), np.uint8))
        ),
    )
)


def nested(b=(0.5, 1.25), choice=2, bits=(1, 0), byte=(7,), **more):
    return {"b": b, "a": (choice, bits, byte), **more}


@pytest.mark.parametrize(
    "value",
    [
        nested(b=np.array([0.5, 1.25], "f8"), choice=np.int8(2), bits=np.array([True, False])),
        nested(choice=2.0, bits=[1.0, 0.0], byte=7),
        {"a": [np.array(2), [1, 0], np.array([7.0])], "b": [0.5, 1.25], "action_mask": [1]},
    ],
)
def test_loose_forms_read_as_the_clean_value(value):
    assert [part.tolist() for part in NESTED.read(value)] == [2, [1, 0], [7], [0.5, 1.25]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (nested(b=[1.0]), r"observation\.b has shape \(1,\).*\(2,\)"),
        (nested(b=np.array([0, np.nan], "f")), r"observation\.b must be finite.*nan"),
        (nested(b=np.array([0, 1e300])), r"observation\.b must be finite"),
        (nested(b=["a", "b"]), r"observation\.b must be a number"),
        (nested(b=[1, [2]]), r"observation\.b must be a number"),
        (nested(b=None), r"observation\.b must be a number"),
        (nested(choice=3), r"observation\.a\.0 must be whole and from 0 to 2, got 3"),
        (nested(choice=-1), r"observation\.a\.0"),
        (nested(choice=0.5), r"observation\.a\.0"),
        (nested(bits=[2, 0]), r"observation\.a\.1 must be zeros and ones"),
        (nested(byte=[256]), r"observation\.a\.2 must be whole numbers from 0 to 255"),
        (nested(byte=[0.5]), r"observation\.a\.2"),
        (nested(c=1), r"observation\.c is not in the space"),
        ({"a": nested()["a"]}, r"observation\.b is missing"),
        ({"a": (1,), "b": [0, 0]}, r"observation\.a must be a tuple of 3"),
        ((nested(), {}), "observation must be a dict"),
    ],
)
def test_bad_values_are_refused_by_name(value, message):
    with pytest.raises(TropismError, match=message):
        NESTED.read(value)


@pytest.mark.parametrize(
    "part",
    [
        type("Note", (spaces.Space,), {})(),
        spaces.Sequence(spaces.Space()),
        spaces.Box(0, 1, (0,)),
    ],
)
def test_unsupported_spaces_are_refused_by_name(part):
    with pytest.raises(TropismError, match=r"observation\.note"):
        Space(spaces.Dict(note=part))


def test_storage_keeps_small_dtypes():
    space = Space(
        spaces.Dict(image=spaces.Box(0, 255, (3, 8, 8), np.uint8), x=spaces.Box(0, 1, (), "f8"))
    )
    assert [x.dtype for x in space.zeros(2).values()] == [np.uint8, np.float32]


def test_other_spaces_are_refused_but_observation_bounds_may_differ():
    action = spaces.Box(0, 1, (1,))
    problem = Problem(Space(spaces.Box(0, 1, (2,))), ActionSpace(action), 1)
    problem.require_spaces(spaces.Box(-5, 5, (2,), np.float64), action)
    with pytest.raises(TropismError, match="observation as Box"):
        problem.require_spaces(spaces.Box(0, 1, (3,)), action)
    with pytest.raises(TropismError, match="action as Box"):
        problem.require_spaces(spaces.Box(0, 1, (2,)), spaces.Box(0, 2, (1,)))
