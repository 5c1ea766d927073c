"""The leaf for Gymnasium's `Box`."""

import functools
import math
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array

from tropism.core.types import AnyArray, HostArray
from tropism.spaces.discrete import is_integer_between
from tropism.spaces.leaf import LARGEST, Leaf, all_true, array_module, format_numbers
from tropism.utils.errors import TropismError

_MAX_WIDE_SIZE = 2**14
_MIN_IMAGE_SIDE = 7
_MAX_CODE_GRID_SIDE = 7
_MAX_CODE_BITS = 24
ABSENT = np.float32(2e38)
"""The stored value of a missing reading."""


def _array_to_json(array: HostArray) -> Any:
    """Convert an array for JSON: one number if constant, else lists, with infinity as text."""
    if (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    return np.where(np.isinf(array), array.astype(str).astype(object), array).tolist()


class BoxLeaf(Leaf):
    """A `Box`. Dtypes of up to two bytes are stored as they are, and wider ones as float32."""

    space: Box
    continuous = True
    wide = False

    @classmethod
    def create(cls, name: str, space: Any, missing: float | None, observed: bool) -> Leaf:
        return (WideBoxLeaf if observed and needs_two_floats(space) else cls)(name, space, missing)

    def __init__(self, name: str, space: Box, missing: float | None = None) -> None:
        super().__init__(name, space)
        self.missing = missing
        compact = self.dtype.itemsize <= 2 and missing is None
        self.storage = self.dtype if compact else np.dtype(np.float32)
        self.whole = self.dtype.kind != "f"
        """Whether the values are integers."""
        self.set_image(None)
        short = self.storage == np.float32 and len(self.shape) == 1 and self.size <= 32
        self._short_shape = self.shape if short and missing is None else None
        self._largest_norm = float(LARGEST)
        if self.storage.kind == "f":
            self._largest = min(LARGEST, np.float32(np.finfo(self.storage).max))
            self.requirement = f"finite (no NaN or infinity) and within ±{self._largest:.0e}"
        else:
            info = np.iinfo(self.storage.name) if self.storage.kind != "b" else None
            self._range = np.array([info.min, info.max] if info else [0, 1], np.int32)
            self.requirement = "whole numbers from {} to {}".format(*self._range)

    @cached_property
    def has_pixel_values(self) -> bool:
        """Whether all elements have the range of a pixel, unlike a table of mixed quantities."""
        low, high = self.space.low, self.space.high
        unit_range = not low.any() and np.unique(high).tolist() in ([1], [255])
        return self.dtype.itemsize == 1 or unit_range

    def set_image(self, is_image: bool | None) -> None:
        """Say whether the leaf is an image. With None, a 2-D box is one only if it holds pixels."""
        rank = len(self.shape)
        if is_image and rank < 2:
            raise TropismError(f"images names {self.name}, which has no height and width.")
        self.image_axis = None
        if is_image or (is_image is None and (rank > 2 or (rank == 2 and self.has_pixel_values))):
            # The height and the width are the most nearly square pair of long adjacent axes.
            pairs = np.array([self.shape[:-1], self.shape[1:]])
            shortest = min(_MIN_IMAGE_SIDE, pairs.min(0).max()) if is_image else _MIN_IMAGE_SIDE
            squareness = (pairs.min(0) >= shortest) * pairs.min(0) / pairs.max(0)
            self.image_axis = int(squareness.argmax()) if squareness.any() else None
        # Joined with wider values, a float16 would no longer equal its rounded missing-value code.
        coarse = self.missing is not None and self.dtype == np.float16
        self.packable = self.image_axis is None and not (coarse or self.holds_codes)

    def read(self, value: Any) -> HostArray:
        short = type(value) is np.ndarray and value.shape == self._short_shape
        # For a short vector, `hypot` checks the values faster than NumPy does.
        if short and value.dtype.kind == "f" and math.hypot(*value.tolist()) <= self._largest_norm:
            return self.stored(value) if self.wide else value
        return super().read(value)

    def bad_value_message(self, value: str) -> str:
        message = super().bad_value_message(value)
        if self.name.startswith("action") or self.missing is not None or self.whole:
            return message
        field = self.name.partition(".")[2] or self.name
        return f'{message} If NaN means "no reading", use Network(missing={{{field!r}: None}}).'

    def stored(self, array: AnyArray) -> AnyArray:
        if self.missing is None:
            return array
        return array_module(array).where(self.is_missing(array), ABSENT, array)

    def as_floats(self, stored: HostArray) -> HostArray:
        values = stored.sum(-1, dtype=float) if self.wide else stored.astype(float)
        return np.where(values == ABSENT, np.nan, values)

    def parts(self, stored: Array) -> tuple[Array, Array | None]:
        """Return stored values as float32, and their rounding remainders if those are stored."""
        return stored.astype(jnp.float32), None

    def accepts(self, array: AnyArray) -> AnyArray:
        if self.missing is not None:
            return (abs(array) <= self._largest) | self.is_missing(array)
        if self.storage.kind == "f":
            return abs(array) <= self._largest
        if array.dtype == self.storage:
            return np.True_
        return is_integer_between(array, *self._range)

    @cached_property
    def bounds(self) -> tuple[HostArray, HostArray, float]:
        """The float64 `(low, high, limit)`, where a bound of `±limit` means unbounded."""
        if not self.whole:
            limit = float(self._largest)
        elif self.dtype.itemsize == 8:
            limit = float(LARGEST)
        else:
            limit = 2.0**31 - 128  # The largest float32 that fits an int32.
        low, high = (np.asarray(end, np.float64) for end in (self.space.low, self.space.high))
        return low.clip(-limit, limit), high.clip(-limit, limit), limit

    @property
    def bounded(self) -> bool:
        """Whether every element has both bounds."""
        low, high, limit = self.bounds
        return bool(np.all((low > -limit) & (high < limit)))

    @cached_property
    def scaling(self) -> tuple[HostArray, HostArray]:
        """The centre and half-width that map an action in -1..1 to the bounds, or beside one."""
        low, high, limit = self.bounds
        below, above = low > -limit, high < limit
        center = np.select([below & above, below, above], [(low + high) / 2, low + 1, high - 1])
        margin = 0.5 * self.whole  # Rounding then gives each integer an equal share.
        return center, np.where(below & above, (high - low) / 2 + margin, 1.0)

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        return self._to_user(action, scaled, (*self.scaling, *self.bounds[:2]))

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        values = actions.astype(float).reshape(-1, *self.shape)
        values = self._to_user(values, scaled, _repeated_ranges(self, len(values)))
        return self.unbatch(values)

    def _to_user(self, action: AnyArray, scaled: bool, ranges: Sequence[HostArray]) -> AnyArray:
        center, radius, low, high = ranges
        if scaled:
            action = action * radius + center
        xp = array_module(action)  # NumPy's own clip is slow.
        return xp.minimum(xp.maximum(action.round() if self.whole else action, low), high)

    def from_user(self, value: Any, scaled: bool) -> HostArray:
        array = self.read(value).astype(np.float64)
        low, high, _ = self.bounds
        slack = 1e-6 * np.maximum(abs(low), abs(high)) * self.bounded  # For rounding.
        if not all_true((array >= low - slack) & (array <= high + slack)):
            text = reprlib.repr(array.tolist())
            raise TropismError(f"{self.name} is {text}, outside {self.space}.")
        return self.to_scaled(array) if scaled else array

    def to_scaled(self, array: AnyArray) -> AnyArray:
        """Convert from the user's units to -1..1."""
        center, radius = self.scaling
        return (array - center) / np.where(radius > 0, radius, 1.0)

    def to_json(self) -> dict[str, Any]:
        bounds = {"low": _array_to_json(self.space.low), "high": _array_to_json(self.space.high)}
        return {"type": "Box", "shape": list(self.shape), "dtype": self.dtype.name, **bounds}

    @staticmethod
    def space_from_json(data: Mapping[str, Any]) -> Box:
        ends = (np.array(data[end], object).astype(data["dtype"]) for end in ("low", "high"))
        low, high = (np.broadcast_to(end, data["shape"]).copy() for end in ends)
        return Box(low, high, dtype=data["dtype"])

    def signature(self) -> Any:
        if self.name.startswith("observation"):  # A policy does not rely on their bounds.
            return self.shape, self.dtype.name if self.dtype.itemsize <= 2 else None
        return self.to_json()

    def describe(self) -> str:
        low, high = format_numbers(self.space.low), format_numbers(self.space.high)
        return f"{self.dtype} from {low} to {high}"

    def random_values(self, rng: np.random.Generator, count: int, scaling: Any) -> HostArray:
        values = rng.normal(size=(count, *self.shape))
        if scaling is not None:
            values = scaling.mean + np.asarray(scaling.scale) * values
        values = self.to_user(values, scaled=scaling is None)
        if self.missing is not None and (not self.whole or math.isfinite(self.missing)):
            values = np.where(rng.random(values.shape) < 0.2, self.missing, values)
        return values

    def random_action(self, mask: HostArray, rng: np.random.Generator) -> HostArray:
        return rng.uniform(-1, 1, self.size)

    def tolerance(self, action: HostArray, share: float) -> Any:
        span = self.space.high.astype(float) - self.space.low if self.bounded else 2 + abs(action)
        return share * span + (0 if self.whole else np.finfo(self.dtype).eps * abs(action))

    def merged(self, members: Sequence[Self]) -> Leaf:
        space = Box(0, 1, (sum(x.size for x in members),), self.storage.type)
        return type(self)(self.name, space, self.missing)


@functools.lru_cache(maxsize=256)
def _repeated_ranges(leaf: BoxLeaf, count: int) -> list[HostArray]:
    """Repeat an action's scaling and bounds for a batch, since NumPy broadcasts slowly."""
    return [np.full((count, *leaf.shape), x) for x in (*leaf.scaling, *leaf.bounds[:2])]


class WideBoxLeaf(BoxLeaf):
    """An observed `Box` that needs more precision than float32, such as a Unix time.

    Each value is stored as two float32 along a last axis: the nearest one, and the remainder.
    """

    wide = True

    def __init__(self, name: str, space: Box, missing: float | None = None) -> None:
        super().__init__(name, space, missing)
        self.stored_shape = (*self.shape, 2)

    def stored(self, array: AnyArray) -> AnyArray:
        if self.missing is not None:
            absent, xp = self.is_missing(array), array_module(array)
            pairs = self._split(xp.where(absent, 0, array))
            return xp.where(absent[..., None], np.array([ABSENT, 0], np.float32), pairs)
        return self._split(array)

    @staticmethod
    def _split(array: AnyArray) -> AnyArray:
        nearest = array.astype(np.float32)
        if array_module(array) is jnp:
            return jnp.stack([nearest, (array - nearest.astype(array.dtype)).astype("f")], -1)
        pairs = np.empty((*array.shape, 2), np.float32)
        pairs[..., 0], pairs[..., 1] = nearest, np.subtract(array, nearest, dtype=float)
        return pairs

    def parts(self, stored: Array) -> tuple[Array, Array | None]:
        return stored[..., 0], stored[..., 1]

    def from_stored(self, array: HostArray) -> HostArray:
        return array.sum(-1, dtype=float).astype(self.dtype)


class CodeLeaf(BoxLeaf):
    """An observed `Box` of whole numbers that are labels, such as the tiles of a map."""

    continuous = False
    holds_codes = True

    def __init__(self, name: str, space: Any) -> None:
        whole = isinstance(space, Box) and np.dtype(space.dtype).kind in "iu"
        if not (whole and space.low.min() >= 0 and space.high.max() < 2**_MAX_CODE_BITS):
            raise TropismError(
                f"codes names {name}, which is {space}. Codes need a Box of whole numbers from 0 "
                f"to below 2**{_MAX_CODE_BITS}."
            )
        super().__init__(name, space)
        self.image_axis = None
        self._highest = int(space.high.max())
        self.bits = max(self._highest.bit_length(), 1)
        self.requirement = f"whole numbers from 0 to {self._highest}"
        self._short_shape = None

    def accepts(self, array: AnyArray) -> AnyArray:
        if array.dtype == np.uint8 and self._highest >= 255:
            return np.True_
        return is_integer_between(array, np.int32(0), np.int32(self._highest))

    def describe(self) -> str:
        return f"codes, {super().describe()}"


def is_code_grid(space: Any) -> bool:
    """Return whether a space is a grid of bytes that is too small to be a picture."""
    is_bytes = isinstance(space, Box) and space.dtype == np.uint8 and space.high.max() == 255
    return is_bytes and len(space.shape) == 3 and max(space.shape) <= _MAX_CODE_GRID_SIDE


def needs_two_floats(space: Box) -> bool:
    """Return whether the space admits values that need over 24 bits, unless it is very large."""
    dtype = np.dtype(space.dtype)
    if dtype.itemsize <= 2 or dtype == np.float32 or space.low.size > _MAX_WIDE_SIZE:
        return False
    largest = max(-float(space.low.min()), float(space.high.max()))
    return largest > (256 if dtype.kind == "f" else 2**24)
