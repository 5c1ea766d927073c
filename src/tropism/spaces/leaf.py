"""The three kinds of leaf in a space, and how each checks and converts one value."""

import math
import reprlib
from functools import cached_property
from types import ModuleType
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np
from jax import Array

from tropism.core.types import AnyArray, HostArray
from tropism.utils.errors import TropismError

LARGEST = np.float32(1e18)
"""The largest magnitude accepted in a value. Variances of such numbers still fit a float32."""

ABSENT = np.float32(2e38)
"""What is stored in the place of a missing reading."""

_WIDE_SIZE = 2**14


def all_true(flags: HostArray) -> bool:
    """`flags.all()`, at a third of its cost on the small arrays of the per-step path."""
    return np.count_nonzero(flags) == flags.size


def is_binary_bytes(array: HostArray) -> bool:
    """A quick test for zeros and ones, which only arrays of one byte to a number can pass."""
    return array.dtype.char in "?bB" and not array.tobytes().strip(b"\0\1")


def as_numeric(name: str, value: Any, xp: ModuleType = np) -> AnyArray:
    """`value` as a numeric array of the module `xp`, not necessarily a copy."""
    try:
        array = xp.asarray(value)
        objects = array.dtype.kind == "O" and value is not None
        if objects and not any(isinstance(x, str | bytes) for x in array.flat):
            array = np.array(array.tolist(), float)  # None among them becomes NaN.
        if array.dtype.kind in "biuf":
            return array
    except (OverflowError, TypeError, ValueError):
        pass
    raise TropismError(f"{name} must be a number or an array of them, got {reprlib.repr(value)}.")


class Leaf:
    """One array in an observation or an action.

    A value has two forms: the user's, and the stored one, in the dtype `storage` and the shape
    `stored_shape`. The class is abstract, but no `abc.ABC`, whose `isinstance` is too slow for the
    per-step path.
    """

    storage: np.dtype[Any]
    mask_size: int
    requirement: str
    missing: float | None = None
    """The code for "no reading", if one was declared. NaN and infinity then mean the same."""

    def __init__(self, name: str, space: gymnasium.Space[Any]) -> None:
        self.name = name
        self.space = space
        self.shape: tuple[int, ...] = tuple(int(n) for n in space.shape or ())
        self.stored_shape = self.shape
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(space.dtype)

    def read(self, value: Any) -> HostArray:
        """A user's value, checked, for copying into an array of the dtype `storage`."""
        array = self._shaped(value, np)
        if not all_true(self.accepts(array)):
            raise TropismError(self.bad_value_message(reprlib.repr(array.tolist())))
        return self.stored(array)

    def trace(self, value: Any) -> tuple[Array, Array]:
        """`read` for compiled code, which cannot raise: the stored form, and whether it is good."""
        array = self._shaped(value, jnp)
        return self.stored(array).astype(self.storage), jnp.all(self.accepts(array))

    def bad_value_message(self, value: str) -> str:
        """The message for a value that `accepts` rejects."""
        return (
            f"{self.name} must be {self.requirement}, got {value}. "
            "Correct the value in the environment, or the space that it declares."
        )

    def _shaped(self, value: Any, xp: ModuleType) -> AnyArray:
        if value is None and self.missing is not None:
            value = np.full(self.shape, np.nan)
        array = as_numeric(self.name, value, xp)
        if array.shape == self.shape:
            return array
        if array.shape == () and self.size == 1:
            return array.reshape(self.shape)
        raise TropismError(
            f"{self.name} has shape {array.shape}, but its space has shape {self.shape}. "
            "Return that shape, or correct the space."
        )

    def stored(self, array: AnyArray) -> AnyArray:
        """The stored form of accepted values with any batch axes, but for its dtype."""
        return array

    def is_missing(self, array: AnyArray) -> AnyArray:
        """For each element of a user's value, whether it stands for "no reading"."""
        coarsest = np.float16 if array.dtype == np.float16 else np.float32
        with np.errstate(over="ignore"):  # The code matches however it was rounded on its way.
            rounded = array.astype(coarsest)
            return (rounded == coarsest(self.missing)) | ~_module(array).isfinite(rounded)

    def accepts(self, array: AnyArray) -> AnyArray:
        """For each element of a user's value, whether it can be used."""
        raise NotImplementedError

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        """This leaf's `[..., *shape]` part of an action in the user's units, still as floats."""
        raise NotImplementedError

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        """This leaf's part of `[batch, size]` vectors as members of its space, in new memory."""
        rows = self.to_user(actions.reshape(-1, *self.shape), scaled).astype(self.dtype)
        return [rows[i, ...] for i in range(len(rows))]

    def from_user(self, value: Any, scaled: bool) -> HostArray:
        """The inverse of `to_user`, for one value, checked."""
        return self.read(value)

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError


def _module(array: AnyArray) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def _whole_between(array: AnyArray, low: Any, high: Any) -> AnyArray:
    inside = (array >= low) & (array <= high)
    return inside & (array == array.round()) if array.dtype.kind == "f" else inside


def _compact(array: HostArray) -> Any:
    """An array for JSON, which has no infinity: one number if all are equal, else nested lists."""
    if (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    return np.where(np.isinf(array), array.astype(str).astype(object), array).tolist()


class BoxLeaf(Leaf):
    """Numbers. Those of up to two bytes are stored as they are, and wider ones as float32."""

    space: gymnasium.spaces.Box
    mask_size = 0
    wide = False

    def __init__(
        self, name: str, space: gymnasium.spaces.Box, missing: float | None = None
    ) -> None:
        super().__init__(name, space)
        self.missing = missing
        compact = self.dtype.itemsize <= 2 and missing is None
        self.storage = self.dtype if compact else np.dtype(np.float32)
        self.whole = self.dtype.kind != "f"
        short = self.storage == np.float32 and len(self.shape) == 1 and self.size <= 32
        self._short = self.shape if short and missing is None else None
        self._largest_norm = float(LARGEST)
        if self.storage.kind == "f":
            self._largest = min(LARGEST, np.float32(np.finfo(self.storage).max))
            self.requirement = f"finite (no NaN or infinity) and within ±{self._largest:.0e}"
        else:
            info = np.iinfo(self.storage.name) if self.storage.kind != "b" else None
            self._range = np.array([info.min, info.max] if info else [0, 1], np.int32)
            self.requirement = "whole numbers from {} to {}".format(*self._range)

    def read(self, value: Any) -> HostArray:
        usual = type(value) is np.ndarray and value.shape == self._short and value.dtype.kind == "f"
        if usual and math.hypot(*value.tolist()) <= self._largest_norm:  # Quicker than NumPy.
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
        return _module(array).where(self.is_missing(array), ABSENT, array)

    def parts(self, stored: Array) -> tuple[Array, Array | None]:
        """Stored values as float32, and what that rounding left out, if it was kept."""
        return stored.astype(jnp.float32), None

    def accepts(self, array: AnyArray) -> AnyArray:
        if self.missing is not None:
            return (abs(array) <= self._largest) | self.is_missing(array)
        if self.storage.kind == "f":
            return abs(array) <= self._largest
        if array.dtype == self.storage:
            return np.True_
        return _whole_between(array, *self._range)

    @cached_property
    def bounds(self) -> tuple[HostArray, HostArray, float]:
        """Low and high as float64, cut to a magnitude that stands for no bound; that magnitude."""
        if not self.whole:
            limit = float(min(LARGEST, np.float32(np.finfo(self.storage).max)))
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
        """The centre and radius that take -1..1 to the bounds, or to beside a single bound."""
        low, high, limit = self.bounds
        below, above = low > -limit, high < limit
        center = np.select([below & above, below, above], [(low + high) / 2, low + 1, high - 1])
        margin = 0.5 * self.whole  # Rounding then gives each whole number an equal share.
        return center, np.where(below & above, (high - low) / 2 + margin, 1.0)

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        if scaled:
            center, radius = self.scaling
            action = action * radius + center
        low, high, _ = self.bounds
        xp = _module(action)  # NumPy's own clip is slow.
        return xp.minimum(xp.maximum(action.round() if self.whole else action, low), high)

    def from_user(self, value: Any, scaled: bool) -> HostArray:
        array = self.read(value).astype(np.float64)
        low, high, _ = self.bounds
        slack = 1e-6 * np.maximum(abs(low), abs(high)) * self.bounded  # For rounding.
        if not all_true((array >= low - slack) & (array <= high + slack)):
            raise TropismError(
                f"{self.name} is {reprlib.repr(array.tolist())}, outside {self.space}."
            )
        return self.to_scaled(array) if scaled else array

    def to_scaled(self, array: AnyArray) -> AnyArray:
        """From the user's units to -1..1."""
        center, radius = self.scaling
        return (array - center) / np.where(radius > 0, radius, 1.0)

    def to_json(self) -> dict[str, Any]:
        bounds = {"low": _compact(self.space.low), "high": _compact(self.space.high)}
        return {"type": "BoxLeaf", "shape": list(self.shape), "dtype": self.dtype.name, **bounds}


class WideBoxLeaf(BoxLeaf):
    """Observed numbers that float32 might blur, such as a Unix time.

    Each is stored as two float32 along a last axis: the nearest one, and the remainder.
    """

    wide = True

    def __init__(
        self, name: str, space: gymnasium.spaces.Box, missing: float | None = None
    ) -> None:
        super().__init__(name, space, missing)
        self.stored_shape = (*self.shape, 2)

    @staticmethod
    def suits(space: gymnasium.spaces.Box) -> bool:
        """Whether the space is no large image, and admits values that need over 24 bits."""
        dtype = np.dtype(space.dtype)
        if dtype.itemsize <= 2 or dtype == np.float32 or space.low.size > _WIDE_SIZE:
            return False
        largest = max(-float(space.low.min()), float(space.high.max()))
        return largest > (256 if dtype.kind == "f" else 2**24)

    def stored(self, array: AnyArray) -> AnyArray:
        if self.missing is not None:
            absent, xp = self.is_missing(array), _module(array)
            pairs = self._split(xp.where(absent, 0, array))
            return xp.where(absent[..., None], np.array([ABSENT, 0], np.float32), pairs)
        return self._split(array)

    @staticmethod
    def _split(array: AnyArray) -> AnyArray:
        nearest = array.astype(np.float32)
        if _module(array) is jnp:
            return jnp.stack([nearest, (array - nearest.astype(array.dtype)).astype("f")], -1)
        pairs = np.empty((*array.shape, 2), np.float32)
        pairs[..., 0], pairs[..., 1] = nearest, np.subtract(array, nearest, dtype=float)
        return pairs

    def parts(self, stored: Array) -> tuple[Array, Array | None]:
        return stored[..., 0], stored[..., 1]


class DiscreteLeaf(Leaf):
    """`Discrete` or `MultiDiscrete`: for each element, one of `counts` options, stored from 0.

    A missing reading is stored as -1, which is none of the options.
    """

    storage = np.dtype(np.int32)

    def __init__(
        self,
        name: str,
        # Quoted, because these classes are generic only in later versions of Gymnasium.
        space: "gymnasium.spaces.Discrete[Any] | gymnasium.spaces.MultiDiscrete[Any]",
        missing: float | None = None,
    ) -> None:
        super().__init__(name, space)
        self.missing = missing
        counts = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
        self.counts: HostArray = np.asarray(counts, np.int64)
        self.start: HostArray = np.asarray(space.start, np.int64)
        self.last = self.start + self.counts - 1
        self.mask_size = int(self.counts.sum())
        self.requirement = f"whole and from {self.start.tolist()} to {self.last.tolist()}"
        single = not self.shape and missing is None
        self._options = range(int(self.start), int(self.last) + 1) if single else range(0)

    def read(self, value: Any) -> HostArray:
        if isinstance(value, int | np.integer) and int(value) in self._options:  # The usual case.
            return np.asarray(int(value) - self._options.start)
        return super().read(value)

    def accepts(self, array: AnyArray) -> AnyArray:
        known = _whole_between(array, self.start, self.last)
        return known if self.missing is None else known | self.is_missing(array)

    def stored(self, array: AnyArray) -> AnyArray:
        if self.missing is None:
            return array - self.start
        return _module(array).where(self.is_missing(array), -1, array - self.start)

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        return action + self.start

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        if self.shape:
            return super().write(actions, scaled)
        number, start = self.dtype.type, self._options.start  # Gymnasium wants NumPy's scalars.
        return [number(int(index) + start) for (index,) in actions.tolist()]

    def to_json(self) -> dict[str, Any]:
        kind = "Discrete" if isinstance(self.space, gymnasium.spaces.Discrete) else "MultiDiscrete"
        options = {"n": self.counts.tolist(), "start": self.start.tolist()}
        return {"type": kind, "dtype": self.dtype.name, **options}


class BinaryLeaf(Leaf):
    """`MultiBinary`: zeros and ones."""

    storage = np.dtype(np.bool_)
    requirement = "zeros and ones"

    def __init__(self, name: str, space: gymnasium.spaces.MultiBinary) -> None:
        super().__init__(name, space)
        self.mask_size = self.size

    def read(self, value: Any) -> HostArray:
        usual = type(value) is np.ndarray and value.shape == self.shape
        return value if usual and is_binary_bytes(value) else super().read(value)

    def accepts(self, array: AnyArray) -> AnyArray:
        return array == array.astype(bool)

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        return action

    def to_json(self) -> dict[str, Any]:
        return {"type": "MultiBinary", "shape": list(self.shape)}
