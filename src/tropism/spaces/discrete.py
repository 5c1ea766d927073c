"""The leaves for Gymnasium's `Discrete`, `MultiDiscrete` and `MultiBinary`."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import gymnasium
import numpy as np

from tropism.core.types import AnyArray, HostArray
from tropism.spaces.leaf import Leaf, all_true, array_module, as_numeric, format_numbers
from tropism.spaces.nesting import innermost
from tropism.utils.errors import TropismError


def is_integer_between(array: AnyArray, low: Any, high: Any) -> AnyArray:
    inside = (array >= low) & (array <= high)
    return inside & (array == array.round()) if array.dtype.kind == "f" else inside


def is_binary_bytes(array: HostArray) -> bool:
    """Return quickly whether an array has a one-byte dtype and holds only zeros and ones."""
    return array.dtype.char in "?bB" and not array.tobytes().strip(b"\0\1")


class DiscreteLeaf(Leaf):
    """A `Discrete` or `MultiDiscrete`. Each element is one of `counts` options, indexed from 0.

    A missing reading is stored as -1.
    """

    storage = np.dtype(np.int32)
    packable = True
    labels: Sequence[Any] = ()
    """What the options stand for, if they are indices of something else, such as characters."""

    @classmethod
    def create(cls, name: str, space: Any, missing: float | None, observed: bool) -> Leaf:
        return cls(name, space, missing)

    @staticmethod
    def count(space: Any) -> int:
        counts = np.asarray(space.nvec if hasattr(space, "nvec") else space.n)
        return counts.size * int(counts.max(initial=0))

    def __init__(self, name: str, space: Any, missing: float | None = None) -> None:
        super().__init__(name, space)
        self.missing = missing
        self.counts = np.asarray(space.nvec if hasattr(space, "nvec") else space.n, np.int64)
        self.start: HostArray = np.asarray(space.start, np.int64)
        self.last = self.start + self.counts - 1
        self.mask_size, self.single_choice = int(self.counts.sum()), self.size == 1
        self.requirement = f"whole and from {self.start.tolist()} to {self.last.tolist()}"
        single = not self.shape and missing is None
        self._options = range(int(self.start), int(self.last) + 1) if single else range(0)

    def read(self, value: Any) -> HostArray:
        if isinstance(value, int | np.integer) and int(value) in self._options:  # The usual case.
            return np.asarray(int(value) - self._options.start)
        return super().read(value)

    def accepts(self, array: AnyArray) -> AnyArray:
        valid = is_integer_between(array, self.start, self.last)
        return valid if self.missing is None else valid | self.is_missing(array)

    def stored(self, array: AnyArray) -> AnyArray:
        if self.missing is None:
            return array - self.start
        return array_module(array).where(self.is_missing(array), -1, array - self.start)

    def as_floats(self, stored: HostArray) -> HostArray:
        return np.where(stored < 0, np.nan, stored + self.start)

    def from_stored(self, array: HostArray) -> HostArray:
        return (array + self.start).astype(self.dtype)

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        return action + self.start

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        if self.shape:
            return super().write(actions, scaled)
        kind: Any = self.dtype.type
        return [_scalar(kind, self._options.start, index) for (index,) in actions.tolist()]

    def to_json(self) -> dict[str, Any]:
        kind = "Discrete" if isinstance(self.space, gymnasium.spaces.Discrete) else "MultiDiscrete"
        options = {"n": self.counts.tolist(), "start": self.start.tolist()}
        return {"type": kind, "dtype": self.dtype.name, **options}

    @staticmethod
    def space_from_json(data: Mapping[str, Any]) -> gymnasium.Space[Any]:
        kind = getattr(gymnasium.spaces, data["type"])
        # Only later versions of Gymnasium's Discrete take a dtype.
        dtype = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}
        return kind(data["n"], start=data["start"], **dtype)

    def signature(self) -> Any:
        return {**self.to_json(), "dtype": None}

    def describe(self) -> str:
        return f"choice from {format_numbers(self.start)} to {format_numbers(self.last)}"

    def random_values(self, rng: np.random.Generator, count: int, scaling: Any) -> HostArray:
        return self.start + rng.integers(self.counts, size=(count, *self.shape))

    def option_values(self) -> list[Sequence[int]]:
        return list(map(range, self.start.flat, (self.last + 1).flat))

    def option_counts(self, bins: int | None = None) -> HostArray:
        return self.counts.ravel()

    def read_mask(self, label: str, mask: Any, xp: ModuleType) -> AnyArray:
        shape: tuple[int, ...] = getattr(mask, "shape", ())
        if len(shape) > 1 and mask.size == self.mask_size:
            by_element = shape[:-1] == self.shape and (self.counts == shape[-1]).all()
            if by_element or not self.shape:  # A row for each element, or a board of options.
                return as_numeric(label, mask, xp).reshape(-1)
        parts = [as_numeric(label, part, xp) for part in innermost(mask)]
        shapes = [part.shape for part in parts]
        if shapes == [(self.mask_size,)]:
            return parts[0]
        if shapes == [(count,) for count in self.counts.flat]:
            return xp.concatenate(parts)
        raise TropismError(
            f"{label} needs one flag for each of its {self.counts.tolist()} options, "
            f"got shape {' and '.join(map(str, shapes))}."
        )

    def dead_ends(self, mask: AnyArray) -> AnyArray:
        if self.single_choice:
            return ~mask.any(-1, keepdims=True)
        counts, legal = self.counts.ravel(), mask.cumsum(-1)
        ends = counts.cumsum()
        return legal[..., ends - 1] == legal[..., ends - counts] - mask[..., ends - counts]

    def is_legal(self, action: HostArray, mask: HostArray) -> bool:
        return all_true(mask[self.counts.cumsum() - self.counts.ravel() + action.astype(int)])

    def random_action(self, mask: HostArray, rng: np.random.Generator) -> HostArray:
        scores = np.split(mask * rng.uniform(1, 2, self.mask_size), self.counts.cumsum()[:-1])
        return np.array([x.argmax() for x in scores])

    def merged(self, members: Sequence[Self]) -> Leaf:
        counts = np.concatenate([member.counts.ravel() for member in members])
        starts = np.concatenate([member.start.ravel() for member in members])
        space = gymnasium.spaces.MultiDiscrete(counts, start=starts)
        return DiscreteLeaf(self.name, space, self.missing)


class BinaryLeaf(Leaf):
    """A `MultiBinary`, whose elements are 0 or 1."""

    storage = np.dtype(np.bool_)
    requirement = "zeros and ones"
    packable = True

    def __init__(self, name: str, space: gymnasium.spaces.MultiBinary) -> None:
        super().__init__(name, space)
        self.mask_size = self.size

    def read(self, value: Any) -> HostArray:
        fast = type(value) is np.ndarray and value.shape == self.shape
        return value if fast and is_binary_bytes(value) else super().read(value)

    def accepts(self, array: AnyArray) -> AnyArray:
        return array == array.astype(bool)

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        return action

    def to_json(self) -> dict[str, Any]:
        return {"type": "MultiBinary", "shape": list(self.shape)}

    @staticmethod
    def space_from_json(data: Mapping[str, Any]) -> gymnasium.Space[Any]:
        shape = data["shape"]
        return gymnasium.spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)

    def describe(self) -> str:
        return "bits"

    def random_values(self, rng: np.random.Generator, count: int, scaling: Any) -> HostArray:
        return rng.random((count, *self.shape)) < 0.7

    def option_values(self) -> list[Sequence[int]]:
        return [(0, 1)] * self.size

    def option_counts(self, bins: int | None = None) -> HostArray:
        return np.full(self.size, 2)

    def read_mask(self, label: str, mask: Any, xp: ModuleType) -> AnyArray:
        flags = as_numeric(label, mask, xp)
        if flags.shape in (self.shape, (self.size,)):
            return flags.reshape(-1)
        raise TropismError(
            f"{label} says which bits may be 1, so it needs shape {self.shape}, got {flags.shape}."
        )

    def is_legal(self, action: HostArray, mask: HostArray) -> bool:
        return all_true(mask | (action == 0))

    def random_action(self, mask: HostArray, rng: np.random.Generator) -> HostArray:
        return mask * rng.uniform(1, 2, self.size) > 1.5

    def merged(self, members: Sequence[Self]) -> Leaf:
        return BinaryLeaf(self.name, gymnasium.spaces.MultiBinary(sum(x.size for x in members)))


@functools.lru_cache(maxsize=4096)
def _scalar(kind: type, start: int, index: float) -> Any:
    """Return an option as the NumPy scalar that Gymnasium needs, which is slow to make."""
    return kind(start + int(index))
