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
from numpy.typing import NDArray

from tropism.core.errors import TropismError

HostArray = NDArray[Any]
AnyArray = Any
"""A NumPy or a JAX array: the function uses only what the two share."""

LARGEST = np.float32(1e18)
"""The largest magnitude accepted in a value. Variances of such numbers still fit a float32."""


def all_true(flags: HostArray) -> bool:
    """`flags.all()`, at a third of its cost on the small arrays of the per-step path."""
    return np.count_nonzero(flags) == flags.size


def plainly_binary(array: HostArray) -> bool:
    """A quick test for zeros and ones, which only arrays of one byte to a number can pass."""
    return array.dtype.char in "?bB" and not array.tobytes().strip(b"\0\1")


def as_numbers(name: str, value: Any, xp: ModuleType = np) -> AnyArray:
    """`value` as a numeric array of the module `xp`, not necessarily a copy."""
    try:
        array = xp.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    except (TypeError, ValueError):
        pass
    raise TropismError(f"{name} must be a number or an array of them, got {reprlib.repr(value)}.")


class Leaf:
    """One array in an observation or an action.

    A value has two forms: the user's, and the stored one, in the dtype `storage`. The class is
    abstract, but no `abc.ABC`, whose `isinstance` is too slow for the per-step path.
    """

    storage: np.dtype[Any]
    mask_size: int
    requirement: str

    def __init__(self, name: str, space: gymnasium.Space[Any]) -> None:
        self.name = name
        self.space = space
        self.shape: tuple[int, ...] = tuple(int(n) for n in space.shape or ())
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(space.dtype)

    def read(self, value: Any) -> HostArray:
        """A user's value, checked, for copying into an array of the dtype `storage`."""
        array = self._shaped(value, np)
        if not all_true(self.accepts(array)):
            raise TropismError(self.refusal(reprlib.repr(array.tolist())))
        return self._stored(array)

    def trace(self, value: Any) -> tuple[Array, Array]:
        """`read` for compiled code, which cannot raise: the stored form, and whether it is good."""
        array = self._shaped(value, jnp)
        return self._stored(array).astype(self.storage), jnp.all(self.accepts(array))

    def refusal(self, value: str) -> str:
        """The message for a value that `accepts` rejects."""
        return (
            f"{self.name} must be {self.requirement}, got {value}. "
            "Correct the value in the environment, or the space that it declares."
        )

    def _shaped(self, value: Any, xp: ModuleType) -> AnyArray:
        array = as_numbers(self.name, value, xp)
        if array.shape == self.shape:
            return array
        if array.shape == () and self.size == 1:
            return array.reshape(self.shape)
        raise TropismError(
            f"{self.name} has shape {array.shape}, but its space has shape {self.shape}. "
            "Return that shape, or correct the space."
        )

    def _stored(self, array: AnyArray) -> AnyArray:
        return array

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


def _whole_between(array: AnyArray, low: Any, high: Any) -> AnyArray:
    inside = (array >= low) & (array <= high)
    return inside & (array == array.round()) if array.dtype.kind == "f" else inside


def _compact(array: HostArray) -> Any:
    """An array for JSON, which has no infinity: one number if all are equal, else nested lists."""
    if (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    return np.where(np.isinf(array), array.astype(str).astype(object), array).tolist()


class Box(Leaf):
    """Numbers. Those of up to two bytes are stored as they are, and wider ones as float32."""

    space: gymnasium.spaces.Box
    mask_size = 0

    def __init__(self, name: str, space: gymnasium.spaces.Box) -> None:
        super().__init__(name, space)
        self.storage = self.dtype if self.dtype.itemsize <= 2 else np.dtype(np.float32)
        self.whole = self.dtype.kind != "f"
        short = self.storage == np.float32 and len(self.shape) == 1 and self.size <= 32
        self._short, self._largest_norm = self.shape if short else None, float(LARGEST)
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
            return value
        return super().read(value)

    def accepts(self, array: AnyArray) -> AnyArray:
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
        xp = np if isinstance(action, np.ndarray) else jnp  # NumPy's own clip is slow.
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
        return {"type": "Box", "shape": list(self.shape), "dtype": self.dtype.name, **bounds}


class Choice(Leaf):
    """`Discrete` or `MultiDiscrete`: for each element, one of `counts` options, stored from 0."""

    storage = np.dtype(np.int32)

    def __init__(
        self,
        name: str,
        # Quoted, because these classes are generic only in later versions of Gymnasium.
        space: "gymnasium.spaces.Discrete[Any] | gymnasium.spaces.MultiDiscrete[Any]",
    ) -> None:
        super().__init__(name, space)
        counts = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
        self.counts: HostArray = np.asarray(counts, np.int64)
        self.start: HostArray = np.asarray(space.start, np.int64)
        self.last = self.start + self.counts - 1
        self.mask_size = int(self.counts.sum())
        self.requirement = f"whole and from {self.start.tolist()} to {self.last.tolist()}"
        self._options = range(0) if self.shape else range(int(self.start), int(self.last) + 1)

    def read(self, value: Any) -> HostArray:
        if isinstance(value, int | np.integer) and int(value) in self._options:  # The usual case.
            return np.asarray(int(value) - self._options.start)
        return super().read(value)

    def accepts(self, array: AnyArray) -> AnyArray:
        return _whole_between(array, self.start, self.last)

    def _stored(self, array: AnyArray) -> AnyArray:
        return array - self.start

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


class Bits(Leaf):
    """`MultiBinary`: zeros and ones."""

    storage = np.dtype(np.bool_)
    requirement = "zeros and ones"

    def __init__(self, name: str, space: gymnasium.spaces.MultiBinary) -> None:
        super().__init__(name, space)
        self.mask_size = self.size

    def read(self, value: Any) -> HostArray:
        usual = type(value) is np.ndarray and value.shape == self.shape
        return value if usual and plainly_binary(value) else super().read(value)

    def accepts(self, array: AnyArray) -> AnyArray:
        return array == array.astype(bool)

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        return action

    def to_json(self) -> dict[str, Any]:
        return {"type": "MultiBinary", "shape": list(self.shape)}
