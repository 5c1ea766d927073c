"""Measures how much of what a policy would do was tried in a log."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from tropism.core.types import HostArray
from tropism.evaluation.fitted_q import inverse_gram, kernel_features, pick_centers

_SAMPLES = 100
"""The states that are examined for each row of visits."""
_NEIGHBOURS, _NEIGHBOUR_SHARE = 60, 0.02


class Coverage(NamedTuple):
    share: float
    """The share of the policy's steps whose action the log has tried in similar states."""
    lowest: float
    """That share at the point of the episode where it is lowest."""
    example: int
    """The logged step, of those that are not covered, that the policy visits most."""


def measure(
    states: HostArray, taken: HostArray, chosen: HostArray, tolerance: HostArray, visits: HostArray
) -> Coverage:
    """Look for each element of the chosen action among those taken in the nearest states.

    `tolerance` is 0 for a discrete element. For a continuous one, the part that the state explains
    is removed first, or else a fixed controller would seem to try many actions in each state.
    """
    rng, visits = np.random.default_rng(0), visits.clip(0)
    if (continuous := tolerance > 0).any():
        width = np.sqrt(states.var(0).sum() + 1e-9)
        (features,) = kernel_features(pick_centers(states), width, states)
        usual = features @ (inverse_gram(features, 1.0) @ (features.T @ taken)) * continuous
        taken, chosen = taken - usual, chosen - usual
    count = min(max(_NEIGHBOURS, int(_NEIGHBOUR_SHARE * len(states))), len(states) // 4 + 1)
    order = rng.permutation(len(states))  # So that ties favour no episode.
    shares, masses, missed = [], [], np.zeros(len(states))
    for weights in visits[visits.sum(1) > 0]:
        drawn = rng.choice(len(states), _SAMPLES, p=weights / weights.sum())
        near = order[np.argpartition(cdist(states[drawn], states[order]), count - 1)[:, :count]]
        near = np.hstack([drawn[:, None], near])
        covered = np.all(np.any(abs(taken[near] - chosen[drawn, None]) <= tolerance, 1), -1)
        np.add.at(missed, drawn[~covered], 1)
        shares.append(covered.mean())
        masses.append(min(weights.sum(), 1))
    lost = (1 - np.array(shares)) * masses
    return Coverage(1 - lost.sum() / sum(masses), 1 - lost.max(), int(missed.argmax()))
