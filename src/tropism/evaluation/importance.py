"""Measures how much a policy depends on each field, by permuting it (Breiman 2001)."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.policy.policy import Policy, problem_of
from tropism.spaces import paths
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import MASK_KEY
from tropism.utils.errors import TropismError

_MOST_STEPS, _MOST_CALLS = 1000, 40_000
_MOST_ELEMENTS = 32
"""The elements of a field of up to this size are treated separately."""


def named_elements(leaf: Leaf) -> list[tuple[str, Any]]:
    """Return the name and the index of each element of a small field, or else of the whole."""
    name = paths.short(leaf.name)
    if leaf.tables or leaf.in_set or not 1 < leaf.size <= _MOST_ELEMENTS:
        return [(name, None)]
    return [(f"{name}[{', '.join(map(str, i))}]", i) for i in np.ndindex(leaf.shape)]


def field_importance(policy: Policy, episodes: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Return, by field, how much the action changes if it has its value of a random other step.

    That is the share of changed choices, or the mean change over the range that the policy uses.
    """
    problem = problem_of(policy)
    space, actions = problem.observations, problem.actions
    read = [(i, x) for i, x in enumerate(space.given) if not paths.covers(MASK_KEY, x.name)]
    units = [(name, i, index) for i, leaf in read for name, index in named_elements(leaf)]
    every = [(x, t) for x in episodes for t in range(len(x["actions"]))]
    steps = every[: min(_MOST_STEPS, max(_MOST_CALLS // len(units), 10))]
    drawn = np.random.default_rng(0).integers(len(every), size=len(steps))
    donors = [space.split(every[i][0]["observations"][every[i][1]]) for i in drawn]

    def play(change: Callable[[list[Any], list[Any]], None]) -> Iterator[HostArray]:
        for (episode, t), donor in zip(steps, donors, strict=True):
            if t == 0:
                policy.reset()
            change(parts := space.split(episode["observations"][t]), donor)
            action = np.full(actions.size, np.nan)
            mask = episode["masks"][t] if "masks" in episode else None
            with contextlib.suppress(TropismError):  # Another step's set may not fit this mask.
                action = actions.to_vector(policy(space.join(parts), mask=mask), True)
            yield action

    usual, result = np.array([*play(lambda *_: None)]), {}
    ranges = np.nan_to_num(np.ptp(usual, axis=0)).clip(1e-3)
    for name, i, index in units:

        def swap(parts: list[Any], donor: list[Any], i: int = i, index: Any = index) -> None:
            if index is None:
                parts[i] = donor[i]
            else:
                parts[i] = np.array(parts[i])
                parts[i][index] = donor[i][index]

        changes = abs(np.array([*play(swap)]) - usual)
        changes = changes[~np.isnan(changes).any(1)]
        if len(changes):
            result[name] = float(np.where(actions.continuous, changes / ranges, changes > 0).mean())
    return dict(sorted(result.items(), key=lambda x: -x[1]))
