import collections
import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

from tests.support import UNIT
from tropism import TropismError
from tropism.spaces.actions import ActionSpace
from tropism.spaces.masks import dead_ends
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.spaces.validation import read_observation

GRID = spaces.MultiDiscrete([[2], [3]])
MIXED = spaces.Dict(a=spaces.Discrete(2), b=UNIT, c=spaces.MultiBinary((1, 2)))


def read(action_space, mask, required=()):
    problem = Problem(Space(UNIT), ActionSpace(action_space), 1)
    return read_observation(problem, [0.0], None, mask, required).mask.astype(int).tolist()


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (spaces.Discrete(3, start=-1), [True, False, True], [1, 0, 1]),
        (spaces.Discrete(3), np.array([1.0, 0.0, 1.0]), [1, 0, 1]),
        (spaces.Discrete(4), np.array([[1, 1], [0, 1]]), [1, 1, 0, 1]),
        (GRID, [1, 0, 0, 1, 1], [1, 0, 0, 1, 1]),
        (GRID, ([1, 0], [0, 1, 1]), [1, 0, 0, 1, 1]),
        (GRID, ((np.array([1, 0]),), (np.array([0, 1, 1]),)), [1, 0, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 2]), np.eye(2), [1, 0, 0, 1]),
        (MIXED, {"c": [[0, 0]]}, [1, 1, 0, 0]),
        (MIXED, {"c": [1, 0], "a": [0, 1], "b": None}, [0, 1, 1, 0]),
        (spaces.Tuple((UNIT, spaces.Discrete(2))), (None, [0, 1]), [0, 1]),
    ],
)
def test_every_conventional_form(space, mask, flags):
    assert read(space, mask) == flags


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), [1, 1], "one flag for each of its 3 options"),
        (spaces.Discrete(3), [0, 1, 2], "must hold 1 or True"),
        (spaces.Discrete(2), [0, -np.inf], "must hold 1 or True"),
        (spaces.Discrete(2), [0, 0], "no legal action for action"),
        (GRID, [1, 1, 0, 0, 0], "no legal action"),
        (GRID, [0, 0, 1, 0, 0], "no legal action"),
        (spaces.MultiDiscrete([2, 2, 2]), np.ones((2, 3)), "one flag for each"),
        (GRID, ([1, 1, 1], [1, 1]), "one flag for each"),
        (MIXED, [1, 1], "must be a dict"),
        (MIXED, {"aa": [1, 1]}, "Did you mean 'a'"),
        (MIXED, {"b": [1]}, "cannot apply to a Box"),
        (MIXED, {"c": [1, 1, 1, 1]}, "which bits may be 1"),
        (spaces.Tuple((UNIT, spaces.Discrete(2))), ([0, 1],), "tuple of 2"),
    ],
)
def test_bad_masks_are_refused(space, mask, message):
    with pytest.raises(TropismError, match=message):
        read(space, mask)


def test_a_mask_is_only_demanded_where_an_action_is_needed():
    assert read(spaces.Discrete(2), [0, 0], required=None) == [0, 0]
    with pytest.raises(TropismError, match=r"mask for action\.a is missing"):
        read(MIXED, {"c": [1, 1]}, required={"action.a"})


def test_an_explicit_mask_beats_the_observation_which_beats_info():
    problem = Problem(Space(spaces.Dict(x=UNIT)), ActionSpace(spaces.Discrete(3)), 1)
    bare, info = {"x": [0.0]}, {"action_mask": [0, 0, 1]}
    shown = {**bare, "action_mask": [0, 1, 0]}
    given = [(shown, [1, 0, 0]), (shown, None), (bare, None)]
    assert [read_observation(problem, o, info, m, ()).mask.argmax() for o, m in given] == [0, 1, 2]


def test_dead_ends_among_many_leaves_are_named_in_the_actions_order():
    leaves = [spaces.Discrete(2), spaces.MultiBinary(1), spaces.MultiDiscrete([2, 30])] * 4
    actions = ActionSpace(spaces.Tuple([*leaves, spaces.Discrete(500)]))
    mask = np.ones((3, actions.mask_size), bool)
    mask[1, 35:38] = False  # All of action.3, and the bit after it.
    mask[2, 5:35] = False  # The second element of action.2.
    found = dead_ends(actions, mask)
    assert list(found) == [f"action.{i}" for i in (0, 2, 3, 5, 6, 8, 9, 11, 12)]
    dead = {name: x.tolist() for name, x in found.items() if x.any()}
    assert dead == {"action.2": [False, False, True], "action.3": [False, True, False]}


@pytest.mark.parametrize("kind", [collections.namedtuple, dataclasses.make_dataclass])
def test_a_named_tuple_or_a_dataclass_stands_for_a_dict(kind):
    problem = Problem(Space(spaces.Dict(x=UNIT)), ActionSpace(spaces.Discrete(3)), 1)
    observation = kind("Observation", ["action_mask", "x"])([0, 1, 0], [0.5])
    checked = read_observation(problem, observation, None, None, ())
    assert (checked.fields[0].tolist(), checked.mask.tolist()) == ([0.5], [False, True, False])
