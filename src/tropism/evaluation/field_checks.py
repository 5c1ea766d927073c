"""Finds anomalous elements of a Box, which a summary of the whole field would hide."""

import numpy as np

from tropism.core.types import HostArray
from tropism.nn.field_warnings import format_elements
from tropism.nn.normalization import Normalizer
from tropism.spaces.box import BoxLeaf

_MIN_DISTINCT = 4
_CODE_DISTANCE = 20
"""The distance from the other values, in multiples of their range, beyond which one is a code."""


def out_of_bounds(leaf: BoxLeaf, values: HostArray) -> HostArray:
    """Return a mask of the elements outside their declared bounds, in the field's dtype."""
    with np.errstate(over="ignore"):
        cast = values if leaf.whole else values.astype(leaf.dtype)
    return np.asarray((cast < leaf.space.low) | (cast > leaf.space.high))


def names_out_of_bounds(normalizer: Normalizer) -> list[str]:
    """Return the names of the elements that an agent has seen outside their declared bounds."""
    names = []
    for part, leaf in ((n, x) for n in normalizer.parts for x in n.space.boxes.values()):
        if (statistics := part.statistics(leaf)) is not None:
            moments, origin = statistics.moments, np.asarray(statistics.scaling.origin, float)
            lowest, highest = (origin + np.asarray(x) for x in (moments.lowest, moments.highest))
            low, high, _ = leaf.bounds
            slack = 1e-6 * np.maximum(abs(lowest), abs(highest))  # The statistics are float32.
            beyond = (lowest < low - slack) | (highest > high + slack)
            if (beyond := (np.asarray(moments.seen) > 0) & beyond).any():
                names.append(format_elements(leaf, beyond))
    return names


def missing_codes(samples: HostArray) -> dict[float, HostArray]:
    """Find values, such as -9999, that lie far from all the others of their element.

    The first axis of `samples` runs over observations. Each value maps to a mask of its elements.
    """
    masks: dict[float, HostArray] = {}
    for index in np.ndindex(samples.shape[1:]):
        values = np.unique(samples[:, *index])
        if len(values := values[~np.isnan(values)]) < _MIN_DISTINCT:
            continue
        for code, others in ((values[0], values[1:]), (values[-1], values[:-1])):
            if abs(others - code).min() > _CODE_DISTANCE * np.ptp(others):
                masks.setdefault(float(code), np.zeros(samples.shape[1:], bool))[index] = True
    return masks
