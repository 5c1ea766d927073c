"""Measures how much of what a policy would do was tried in a log."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from tropism.core.types import HostArray
from tropism.evaluation.fitted_q import inverse_gram, kernel_features, pick_centers

SHARE_OF_RANGE = 0.05
"""Two continuous actions are alike within this share of the range that is used."""
_SAMPLES = 100
"""The states that are examined for each row of visits."""
_NEIGHBOURS, _NEIGHBOUR_SHARE = 60, 0.02
_REPEATS_PER_ACTION = 6
"""A state that was logged this often for each action needs no similar states."""
_FIXED_ERROR, _FITTED_STEPS = 0.015, 6000
"""A controller is fixed if a rule of the state predicts all but this share of its actions."""


class Coverage(NamedTuple):
    share: float
    """The share of the policy's steps whose action the log has tried in similar states."""
    lowest: float
    """That share at the point of the episode where it is lowest."""
    missed_steps: float
    """The mean number of steps in an episode that are not covered."""
    example: int
    """The logged step, of those that are not covered, that the policy visits most."""


def _features(states: HostArray) -> HostArray:
    return kernel_features(pick_centers(states), np.sqrt(states.var(0).sum() + 1e-9), states)[0]


def _explained(states: HostArray, actions: HostArray) -> HostArray:
    features = _features(states)
    return features @ (inverse_gram(features, 1.0) @ (features.T @ actions))


def is_fixed(states: HostArray, taken: HostArray, tolerance: HostArray) -> bool:
    """Return whether the logged action is a function of the state, as far as simple rules show.

    They are the nearest other step's action, a regression, and a logistic regression.
    """
    rows = np.random.default_rng(0).permutation(len(states))[:_FITTED_STEPS]
    states, taken = states[rows], taken[rows]
    nearest = KDTree(states).query(states, 2)[1]
    other = np.where(nearest[:, 0] == np.arange(len(rows)), nearest[:, 1], nearest[:, 0])
    for action, margin in zip(taken.T, tolerance / 2, strict=True):
        if np.mean(abs(action[other] - action) > margin) <= _FIXED_ERROR:
            continue
        predicted = _explained(states, action) if margin else _classified(states, action)
        if np.mean(abs(predicted - action) > margin) > _FIXED_ERROR:
            return False
    return True


def _classified(states: HostArray, action: HostArray) -> HostArray:
    options, labels = np.unique(action, return_inverse=True)
    inputs, targets = (
        np.pad(states, [(0, 0), (0, 1)], constant_values=1),
        np.eye(len(options))[labels],
    )

    def loss(weights: HostArray) -> tuple[float, HostArray]:
        logs = log_softmax(inputs @ weights.reshape(-1, len(options)), 1)
        return -(logs * targets).sum(), (inputs.T @ (np.exp(logs) - targets)).ravel()

    start = np.zeros(inputs.shape[1] * len(options))
    weights = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 200}).x
    return options[(inputs @ weights.reshape(-1, len(options))).argmax(1)]


def measure(
    states: HostArray,
    taken: HostArray,
    chosen: HostArray,
    tolerance: HostArray,
    visits: HostArray,
    horizon: int,
) -> Coverage:
    """Look for the chosen action among those taken in the nearest states.

    `tolerance` is 0 for a discrete element. For a continuous one, the part that the state explains
    is removed first, or else a fixed controller would seem to try many actions in each state.
    """
    rng, visits = np.random.default_rng(0), visits.clip(0)
    continuous, repeats = tolerance > 0, np.inf
    if continuous.any():
        usual = _explained(states, taken) * continuous
        taken, chosen = taken - usual, chosen - usual
    else:
        repeats = _REPEATS_PER_ACTION * max(len(np.unique(taken, axis=0)), 5)
    # Near matches of several numbers at once are rare, so their tolerance keeps its volume.
    joint = tolerance * (2 * SHARE_OF_RANGE) ** (1 / max(continuous.sum(), 1) - 1)
    count = min(max(_NEIGHBOURS, int(_NEIGHBOUR_SHARE * len(states))), len(states) // 4 + 1)
    order = rng.permutation(len(states))  # So that ties favour no episode.
    shares, masses, missed = [], [], np.zeros(len(states))
    for weights in visits[visits.sum(1) > 0]:
        drawn = rng.choice(len(states), _SAMPLES, p=weights / weights.sum())
        distances = cdist(states[drawn], states[order])
        near = np.hstack([drawn[:, None], order[np.argpartition(distances, count - 1)[:, :count]]])
        same = np.all(states[near] == states[drawn, None], -1)
        counts = same | (same.sum(1, keepdims=True) < repeats)
        gaps = np.where(counts[..., None], abs(taken[near] - chosen[drawn, None]), np.inf)
        covered = np.all(gaps.min(1) <= tolerance, -1) & np.any(np.all(gaps <= joint, -1), -1)
        np.add.at(missed, drawn[~covered], 1)
        shares.append(covered.mean())
        masses.append(min(weights.sum(), 1))
    lost = (1 - np.array(shares)) * masses
    return Coverage(
        1 - lost.sum() / sum(masses),
        1 - lost.max(),
        lost.sum() * horizon / len(visits),
        int(missed.argmax()),
    )
