"""Finds the elements of a Box that stand out, which a summary of the whole field would hide."""

import numpy as np

from tropism.core.types import HostArray
from tropism.nn.field_warnings import named_elements
from tropism.nn.normalization import Normalizer
from tropism.spaces.box import BoxLeaf

_FEWEST_VALUES = 4
_FAR = 20
"""A value is taken for a code if it is this many times the others' range away from them."""


def outside(leaf: BoxLeaf, values: HostArray) -> HostArray:
    """For each element, whether it is beyond its declared bounds in the field's own dtype."""
    with np.errstate(over="ignore"):
        cast = values if leaf.whole else values.astype(leaf.dtype)
    return np.asarray((cast < leaf.space.low) | (cast > leaf.space.high))


def beyond_bounds(normalizer: Normalizer) -> list[str]:
    """The names of the elements that an agent has seen outside their declared bounds."""
    found = []
    for leaf in normalizer.space.boxes.values():
        if (numbers := normalizer.statistics(leaf)) is not None:
            moments, origin = numbers.moments, np.asarray(numbers.scaling.origin, float)
            lowest, highest = (origin + np.asarray(x) for x in (moments.lowest, moments.highest))
            low, high, _ = leaf.bounds
            slack = 1e-6 * np.maximum(abs(lowest), abs(highest))  # The statistics are float32.
            beyond = (np.asarray(moments.seen) > 0) & (
                (lowest < low - slack) | (highest > high + slack)
            )
            if beyond.any():
                found.append(named_elements(leaf, beyond))
    return found


def codes(samples: HostArray) -> dict[float, HostArray]:
    """The values, such as -9999, that lie far from all others of an element, and where they came.

    The first axis of `samples` counts the observations.
    """
    found: dict[float, HostArray] = {}
    for place in np.ndindex(samples.shape[1:]):
        values = np.unique(samples[:, *place])
        if len(values := values[~np.isnan(values)]) < _FEWEST_VALUES:
            continue
        for code, others in ((values[0], values[1:]), (values[-1], values[:-1])):
            if abs(others - code).min() > _FAR * np.ptp(others):
                found.setdefault(float(code), np.zeros(samples.shape[1:], bool))[place] = True
    return found
