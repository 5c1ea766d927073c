"""Warnings about observation fields, derived from a normaliser's statistics."""

import jax
import numpy as np

from tropism.core.types import HostArray
from tropism.nn.normalization import FieldStatistics, Normalizer
from tropism.spaces.leaf import Leaf

_OUTLIER_DISTANCE, _OUTLIER_SHARE = 100, 0.01
"""Outliers are reported from this many deviations out, or a tenth of that above this share."""
_MAX_NAMES = 6


def outlier_warnings(normalizer: Normalizer) -> dict[str, str]:
    """Return a warning for each field that has had values far from all its others."""
    messages = {}
    for leaf, (moments, _, scaling) in _field_statistics(normalizer):
        below, above = moments.least - moments.lowest, moments.highest - moments.most
        distance = np.maximum(below, above) / scaling.scale
        share = 1 - moments.count / np.maximum(moments.seen, 1)
        limit = np.where(share > _OUTLIER_SHARE, _OUTLIER_DISTANCE / 10, _OUTLIER_DISTANCE)
        outlying = distance > limit
        if not outlying.any():
            continue
        i = np.unravel_index(np.where(outlying, distance, 0).argmax(), leaf.shape)
        origin = float(scaling.origin[i])
        extreme = moments.lowest[i] if below[i] > above[i] else moments.highest[i]
        value = origin + float(extreme)
        value = float(f"{value:.6g}") if abs(value) > 1e-6 * abs(origin) else 0.0
        digits = 10 if abs(origin) > 1e3 * scaling.scale[i] else 4
        least, most = (f"{origin + float(x[i]):.{digits}g}" for x in (moments.least, moments.most))
        path = leaf.name.partition(".")[2] or leaf.name
        messages[leaf.name] = (
            f"{format_elements(leaf, outlying)} has had readings as far out as {value:g}, where "
            f"the others lie from {least} to {most}. They are left out of its statistics, and the "
            'policy sees them as very high or low. If a code means "no reading", declare it, as in '
            f"Network(missing={{{path!r}: {value:g}}}). Otherwise check the sensor."
        )
    return messages


def drift_warnings(normalizer: Normalizer, earlier: Normalizer) -> dict[str, str]:
    """Return a warning for each field whose range grows in proportion to its number of values."""
    messages = {}
    pairs = zip(_field_statistics(normalizer), _field_statistics(earlier), strict=True)
    for (leaf, (now, *_)), (_, (past, *_)) in pairs:
        ratio = now.count / np.maximum(past.count, 1)
        growth = (now.most - now.least) / np.maximum(past.most - past.least, 1e-30)
        std = np.sqrt(now.variance)  # `now.std` is in JAX, where each operation would be compiled.
        uniform = abs(std / np.maximum(now.most - now.least, 1e-30) - 12**-0.5) < 0.01
        drifts = np.asarray(uniform & (ratio > 1.5) & (abs(growth / ratio - 1) < 0.1))
        if drifts.any():
            messages[f"drift of {leaf.name}"] = (
                f"{format_elements(leaf, drifts)} grows or falls steadily across episodes, as a "
                "clock or a counter does. The policy is fitted to its latest values, and may do "
                "badly at others. Leave it out, or give it relative to the episode or the day."
            )
    return messages


def constant_fields(normalizer: Normalizer) -> list[str]:
    """Return the names of continuous elements that have never varied, and so have no influence."""
    fields = _field_statistics(normalizer)
    flags = [(leaf, scaling.lower == scaling.upper) for leaf, (_, _, scaling) in fields]
    return [format_elements(leaf, constant) for leaf, constant in flags if constant.any()]


def _field_statistics(normalizer: Normalizer) -> list[tuple[Leaf, FieldStatistics]]:
    parts = jax.device_get(normalizer).parts
    fields = [(x, part) for part in parts for x in part.space.plain if x.image_axis is None]
    fields = [(x, part) for x, part in fields if x not in part.space.added]
    return [(leaf, x) for leaf, part in fields if (x := part.statistics(leaf)) is not None]


def format_elements(leaf: Leaf, selected: HostArray) -> str:
    """Return the field's name if all elements are selected, or else the first few with indices."""
    if selected.all():
        return leaf.name
    names = [f"{leaf.name}{index}" for index in np.argwhere(selected).tolist()]
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
