"""Fitted Q evaluation with kernel features (Le et al. 2019; Duan and Wang 2020).

With fixed features, each of its regressions is linear. The estimate is then a smooth function of
the episodes, and their influences on it give its standard error (Hao et al. 2021).
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

from tropism.core.types import HostArray

_MOST_CENTERS, _STEPS_PER_CENTER = 600, 8
_RIDGES = (1e-2, 1e-1, 1.0, 10.0, 100.0)
_UNDERSMOOTHING = (0.4, 0.1)
"""Factors on the penalty that predicts best. In a value, noise cancels and bias adds up."""


@dataclasses.dataclass(frozen=True)
class LoggedSteps:
    """Episodes end to end, with states and actions as vectors of about unit spread."""

    states: HostArray
    taken: HostArray
    chosen: HostArray
    """The logged action, and the one that the policy chooses."""
    rewards: HostArray
    episode: HostArray
    """The number of each step's episode."""
    starts: HostArray
    continues: HostArray
    ends: HostArray
    """Whether the step starts an episode, is followed by the next, or leaves no further reward."""


class Fit(NamedTuple):
    value: float
    error: float
    """The standard error of the value."""
    bias: float
    """How far the value moves with a higher penalty, which shows the effect of smoothing."""
    residual: float
    """The mean squared error of predicting held-out steps' targets."""
    visits: HostArray
    """For some of the policy's steps, a row of each logged step's weight in predicting it."""


def kernel_features(centers: HostArray, width: float, *inputs: HostArray) -> list[HostArray]:
    """Return Nyström features of a Gaussian kernel, with the inputs themselves and a constant."""

    def kernel(x: HostArray) -> HostArray:
        return np.exp(cdist(x, centers, "sqeuclidean") / (-2 * width**2))

    values, vectors = linalg.eigh(kernel(centers))
    kept = values > 1e-9 * values[-1]
    basis = vectors[:, kept] / np.sqrt(values[kept])
    return [np.hstack([kernel(x) @ basis, x, np.full((len(x), 1), 100.0)]) for x in inputs]


def pick_centers(inputs: HostArray) -> HostArray:
    count = min(_MOST_CENTERS, len(inputs) // _STEPS_PER_CENTER + 1)
    return inputs[np.random.default_rng(0).permutation(len(inputs))[:count]]


def inverse_gram(features: HostArray, ridge: float) -> HostArray:
    return linalg.inv(features.T @ features + ridge * np.eye(features.shape[1]))


def _best_ridge(features: HostArray, targets: HostArray) -> tuple[float, float]:
    """Return the lowest leave-one-out error of a ridge regression, and its penalty."""
    values, vectors = linalg.eigh(features.T @ features)
    rotated, results = features @ vectors, []
    moments, squares = rotated.T @ targets, rotated**2
    for ridge in _RIDGES:
        shrink = 1 / (values.clip(0) + ridge)
        errors = targets - rotated @ (shrink[:, None] * moments)
        results.append((float(np.mean((errors.T / (1 - squares @ shrink)) ** 2)), ridge))
    return min(results)


def fit(steps: LoggedSteps, horizon: int, width: float, targets: HostArray) -> Fit:
    """Evaluate the policy for `horizon` steps. `targets` has columns by which to judge the fit."""
    inputs = [np.hstack([steps.states, x]) for x in (steps.taken, steps.chosen)]
    centers = pick_centers(np.vstack(inputs))
    taken, chosen = kernel_features(
        centers, width * np.sqrt(inputs[0].var(0).sum() + 1e-9), *inputs
    )
    known, following = steps.continues | steps.ends, np.flatnonzero(steps.continues)
    residual, ridge = _best_ridge(taken, targets)
    gram, unknown = taken.T @ taken, taken[~known].T @ taken[~known]
    moments, start = taken[following].T @ chosen[following + 1], chosen[steps.starts].mean(0)
    values = []
    for penalty in np.eye(len(gram)) * ridge * np.reshape(_UNDERSMOOTHING, (-1, 1, 1)):
        inverse, known_inverse = linalg.inv(gram + penalty), linalg.inv(gram - unknown + penalty)
        reward, transition = inverse @ (steps.rewards @ taken), known_inverse @ moments
        weights, means = [0 * reward], [start]
        for _ in range(horizon):  # The Q function by the steps left, and the mean features.
            weights.append(reward + transition @ weights[-1])
            means.append(means[-1] @ transition)
        values.append(float(start @ weights[-1]))
    visited, value = np.array(means[:-1]), values[-1]

    projected = taken @ inverse
    inflation = 1 / (1 - np.einsum("ij,ij->i", projected, taken)).clip(0.05)  # As if held out.
    errors = (projected @ visited.sum(0)) * (steps.rewards - taken @ reward)
    paths = known_inverse @ visited.T @ np.array(weights[-2::-1])
    errors -= known * np.einsum("ij,ij->i", taken @ (paths @ transition.T), taken)
    errors[following] += np.einsum("ij,ij->i", taken[following] @ paths, chosen[following + 1])
    errors *= inflation
    errors[steps.starts] += (chosen[steps.starts] @ weights[-1] - value) / steps.starts.sum()

    times = np.unique(np.linspace(0, max(horizon - 2, 0), 50).astype(int))
    onward = (visited[times] @ known_inverse @ taken.T) * steps.continues
    visits = np.vstack([steps.starts / steps.starts.sum(), np.roll(onward, 1, 1)])[:horizon]
    error = np.nan_to_num(np.linalg.norm(np.bincount(steps.episode, errors)), nan=np.inf)
    return Fit(value, float(error), abs(values[0] - value), residual, visits)
