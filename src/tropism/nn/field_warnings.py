"""What a normaliser's statistics show to be wrong with the fields, as messages for the user."""

import jax
import numpy as np

from tropism.core.types import HostArray
from tropism.nn.normalization import FieldStatistics, Normalizer
from tropism.spaces.leaf import Leaf

_WILD, _COMMON = 100, 0.01
"""Outliers are reported if one is this many deviations out, or if they are this common."""
_NAMED = 6


def outlying_fields(normalizer: Normalizer) -> dict[str, str]:
    """A message for each field that has had readings far from all its others."""
    messages = {}
    for leaf, (moments, scaling) in _statistics(normalizer):
        below, above = moments.least - moments.lowest, moments.highest - moments.most
        distance = np.maximum(below, above) / scaling.scale
        share = 1 - moments.count / np.maximum(moments.seen, 1)
        odd = (distance > _WILD) | ((distance > _WILD / 10) & (share > _COMMON))
        if not odd.any():
            continue
        at = np.unravel_index(np.where(odd, distance, 0).argmax(), leaf.shape)
        origin = float(scaling.origin[at])
        end = moments.lowest[at] if below[at] > above[at] else moments.highest[at]
        value = origin + float(end)
        value = float(f"{value:.6g}") if abs(value) > 1e-6 * abs(origin) else 0.0
        digits = 10 if abs(origin) > 1e3 * scaling.scale[at] else 4
        least, most = (f"{origin + float(x[at]):.{digits}g}" for x in (moments.least, moments.most))
        path = leaf.name.partition(".")[2] or leaf.name
        messages[leaf.name] = (
            f"{named_elements(leaf, odd)} has had readings as far out as {value:g}, where the "
            f"others lie from {least} to {most}. They are left out of its statistics, and the "
            'policy sees them as very high or low. If a code means "no reading", declare it, as in '
            f"Network(missing={{{path!r}: {value:g}}}). Otherwise check the sensor."
        )
    return messages


def drifting_fields(normalizer: Normalizer, earlier: Normalizer) -> dict[str, str]:
    """A message for each field whose range has grown in step with the number of its readings."""
    messages = {}
    pairs = zip(_statistics(normalizer), _statistics(earlier), strict=True)
    for (leaf, (now, _)), (_, (then, _)) in pairs:
        steps = now.count / np.maximum(then.count, 1)
        growth = (now.most - now.least) / np.maximum(then.most - then.least, 1e-30)
        even = abs(now.std / np.maximum(now.most - now.least, 1e-30) - 12**-0.5) < 0.01
        drifts = np.asarray(even & (steps > 1.5) & (abs(growth / steps - 1) < 0.1))
        if drifts.any():
            messages[f"drift of {leaf.name}"] = (
                f"{named_elements(leaf, drifts)} grows or falls steadily across episodes, as a "
                "clock or a counter does. The policy is fitted to its latest values, and may do "
                "badly at others. Leave it out, or give it relative to the episode or the day."
            )
    return messages


def constant_fields(normalizer: Normalizer) -> list[str]:
    """The names of the numbers that have never varied, and so have no influence."""
    return [
        named_elements(leaf, constant)
        for leaf, (_, scaling) in _statistics(normalizer)
        if (constant := scaling.lower == scaling.upper).any()
    ]


def _statistics(normalizer: Normalizer) -> list[tuple[Leaf, FieldStatistics]]:
    normalizer = jax.device_get(normalizer)
    leaves = [leaf for leaf in normalizer.space.leaves if leaf.image_axis is None]
    return [(leaf, x) for leaf in leaves if (x := normalizer.statistics(leaf)) is not None]


def named_elements(leaf: Leaf, which: HostArray) -> str:
    """The field's name if all its elements are meant, and else the first few by their index."""
    if which.all():
        return leaf.name
    names = [f"{leaf.name}{index}" for index in np.argwhere(which).tolist()]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
