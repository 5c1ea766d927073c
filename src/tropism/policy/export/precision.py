"""Chooses types of at most 32 bits for a controller, except where the values need more."""

import math
from typing import Any

import numpy as np

from tropism.core.types import HostArray
from tropism.nn.normalization import Scaling

_LARGEST_OFFSET = 256
"""A float32 resolves a value to 1.5e-5 of its spread if its mean is at most this many spreads."""


def narrow_dtype(leaf: Any, scaling: Scaling | None, *, is_action: bool) -> np.dtype[Any]:
    """Return the dtype for a field or for a part of the action."""
    dtype, missing = leaf.dtype, leaf.missing
    if dtype.kind == "f" or (missing is not None and not math.isfinite(missing)):
        offset, spread = leaf.scaling if is_action else (0, 1)
        if scaling is not None:  # An element that has never varied is clipped to one value.
            offset, spread = scaling.mean * (scaling.lower < scaling.upper), scaling.scale
        wide = dtype.itemsize == 8 if is_action else getattr(leaf, "wide", False)
        return np.dtype("f8" if wide and np.any(abs(offset) > _LARGEST_OFFSET * spread) else "f4")
    if dtype.itemsize <= 2 and missing is None:
        return dtype
    ends = (leaf.space.low, leaf.space.high) if hasattr(leaf, "bounds") else (leaf.start, leaf.last)
    largest = max(abs(np.asarray(x, float)).max() for x in (*ends, missing or 0))
    if largest < (2**24 if is_action else 2**31):  # An action is computed as a float.
        return np.dtype(np.int32)
    return np.dtype(np.uint64 if dtype == np.uint64 else np.int64)


def rounded_inwards(leaf: Any) -> tuple[HostArray, HostArray]:
    """Return the lowest and the highest float32 within the bounds of a Box."""
    low, high, _ = leaf.bounds
    near_low, near_high, infinity = low.astype("f"), high.astype("f"), np.float32(np.inf)
    return (
        np.where(near_low < low, np.nextafter(near_low, infinity), near_low),
        np.where(near_high > high, np.nextafter(near_high, -infinity), near_high),
    )
