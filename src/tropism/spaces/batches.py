"""Validation of many observations at once, at a cost that barely grows with their number."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.spaces import masks
from tropism.spaces.capacity import concatenate_padded
from tropism.spaces.leaf import Leaf, all_true
from tropism.spaces.problem import Problem
from tropism.spaces.validation import CheckedObservation, read_observation
from tropism.utils.errors import TropismError


class BadObservation(TropismError):
    """The observation at `index` of a batch is invalid."""

    index = 0


def read_observations(
    problem: Problem, values: Sequence[Any], infos: Sequence[Any], required: Collection[str] | None
) -> CheckedObservation:
    """Do what `read_observation` does for each value, and return new arrays with a batch axis."""
    if len(values) > 1 and not (problem.observations.tables or problem.actions.pointers):
        with contextlib.suppress(OverflowError, TypeError, ValueError, TropismError):
            return _read_stacked(problem, values, infos, required)
    checked = []
    for index, (value, info) in enumerate(zip(values, infos, strict=True)):
        try:
            checked.append(read_observation(problem, value, info, None, required))
        except TropismError as error:
            located = BadObservation(*error.args)
            located.index = index
            raise located from None
    columns = zip(*(x.fields for x in checked), strict=True)
    fields = [concatenate_padded([np.asarray(x)[None] for x in column]) for column in columns]
    if all(x.mask is None for x in checked):
        return CheckedObservation(fields, None, ())
    legal = np.ones(problem.actions.mask_size, bool)
    mask = np.array([legal if x.mask is None else x.mask for x in checked])
    return CheckedObservation(fields, mask, {name for x in checked for name in x.masked})


def _read_stacked(
    problem: Problem, values: Sequence[Any], infos: Sequence[Any], required: Collection[str] | None
) -> CheckedObservation:
    """Read values of the usual forms, and raise ValueError for any other."""
    space, count = problem.observations, len(values)
    columns = [*zip(*map(space.split, values), strict=True)] if space.nested else [values]
    stacks = {x: _stack(x, column) for x, column in zip(space.given, columns, strict=False)}
    stacks |= {x: np.zeros((count, *x.shape), x.storage) for x in space.added}
    fields = []
    for pack in space.packs:
        array = stacks[pack.members[0]]
        if len(pack.members) > 1:
            array = np.concatenate([stacks[x].reshape(count, -1) for x in pack.members], 1)
        if not all_true(pack.leaf.accepts(array)):
            raise ValueError
        fields.append(pack.leaf.stored(array))
    given = list(map(masks.find_mask, values, infos)) if space.nested or any(infos) else [None]
    if not required and all(x is None for x in given):
        return CheckedObservation(fields, None, ())
    (leaf,), mask = problem.actions.leaves, np.array(given)
    simple = leaf.single_choice and not problem.actions.nested and mask.dtype.kind in "biuf"
    if not (simple and mask.shape == (count, leaf.mask_size) and masks.is_binary(mask)):
        raise ValueError
    if not mask.any(1).all():
        raise ValueError
    return CheckedObservation(fields, mask.astype(bool), [leaf.name])


def _stack(leaf: Leaf, values: Sequence[Any]) -> HostArray:
    array = np.array(values)
    if array.dtype.kind not in "biuf" or array.shape[1:] != leaf.shape:
        raise ValueError
    return array
