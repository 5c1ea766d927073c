"""Names the elements of a Box that stand out, which a summary of the whole field would hide."""

import numpy as np

from tropism.core.leaves import Box, HostArray

_SHOWN = 8
_FAR = 20
"""A value is taken for a code if it is this many times the others' range away from them."""


def named(name: str, chosen: HostArray) -> str:
    """The elements of a field that a Boolean array of its shape chooses, as `name[1], name[4]`."""
    if chosen.size == 1:
        return name
    places = np.argwhere(chosen)
    listed = ", ".join(f"{name}[{', '.join(map(str, place))}]" for place in places[:_SHOWN])
    return listed if len(places) <= _SHOWN else f"{listed} and {len(places) - _SHOWN:,} more"


def outside(leaf: Box, values: HostArray) -> HostArray:
    """For each element, whether it is beyond its declared bounds in the field's own dtype."""
    with np.errstate(over="ignore"):
        cast = values if leaf.whole else values.astype(leaf.dtype)
    return np.asarray((cast < leaf.space.low) | (cast > leaf.space.high))


def codes(samples: HostArray) -> dict[float, HostArray]:
    """The values, such as -9999, that lie far from all others of an element, and where they came.

    The first axis of `samples` counts the observations.
    """
    found: dict[float, HostArray] = {}
    for place in np.ndindex(samples.shape[1:]):
        values = np.unique(samples[:, *place])
        for code, others in ((values[0], values[1:]), (values[-1], values[:-1])):
            if len(others) > 2 and abs(others - code).min() > _FAR * np.ptp(others):
                found.setdefault(float(code), np.zeros(samples.shape[1:], bool))[place] = True
    return found
