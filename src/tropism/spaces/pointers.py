"""The leaves of an action that refer to the items of a set, and the leaf for a pair of choices."""

import itertools
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from tropism.core.types import AnyArray, HostArray
from tropism.spaces import paths
from tropism.spaces.box import BoxLeaf
from tropism.spaces.discrete import BinaryLeaf, DiscreteLeaf
from tropism.spaces.leaf import Axis, Leaf, array_module, as_numeric
from tropism.utils import limits
from tropism.utils.errors import TropismError


class PointerLeaf(DiscreteLeaf):
    """A `Discrete` whose options are a set's items. Negative values are further options."""

    def __init__(self, name: str, space: Any, target: str) -> None:
        super().__init__(name, space)
        self.axes = (Axis(target, max(-int(self.start), 0), self.mask_size),)

    def describe(self) -> str:
        return f"{super().describe()}, an item of {self.axes[0].target}"


class ItemBoxLeaf(BoxLeaf):
    """A `Box` with a row for each item of a set. Its mask flags the items that are present."""

    def __init__(self, name: str, space: Any, target: str) -> None:
        super().__init__(name, space)
        self.axes, self.mask_size = (Axis(target, 0, self.shape[0]),), self.shape[0]

    def describe(self) -> str:
        return f"{super().describe()}, for each item of {self.axes[0].target}"


class ItemBinaryLeaf(BinaryLeaf):
    """A `MultiBinary` with a row for each item of a set."""

    def __init__(self, name: str, space: Any, target: str) -> None:
        super().__init__(name, space)
        self.axes = (Axis(target, 0, self.shape[0]),)

    def describe(self) -> str:
        return f"bits for each item of {self.axes[0].target}"


class PairLeaf(DiscreteLeaf):
    """Two choices as one, with an option for each pair. Its value for the user is a 2-vector."""

    def __init__(self, first: Leaf, second: Leaf) -> None:
        name, count = f"{first.name},{paths.short(second.name)}", first.mask_size * second.mask_size
        remedy = "Choose them independently, with Network(joint=())."
        limits.require_at_most(f"Pairs in {name}", count, limits.PAIRS, remedy)
        super().__init__(name, spaces.Discrete(count))
        self.halves: tuple[Any, Any] = first, second
        axes = (x.axes or (Axis(None, x.mask_size, x.mask_size),) for x in self.halves)
        self.axes = tuple(axis for (axis,) in axes)

    def indices(self, action: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Split the index of a pair into those of its halves."""
        width = self.axes[1].size
        first = array_module(action).floor((action + 0.5) / width)
        return first, action - first * width

    def to_user(self, action: AnyArray, scaled: bool) -> AnyArray:
        pairs = zip(self.halves, self.indices(action), strict=True)
        return array_module(action).stack([half.to_user(x, scaled) for half, x in pairs], -1)

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        pairs = zip(self.halves, self.indices(actions), strict=True)
        return list(zip(*(half.write(x, scaled) for half, x in pairs), strict=True))

    def read(self, value: Any) -> HostArray:
        first, second = (x.read(part) for x, part in zip(self.halves, value, strict=True))
        return np.asarray(first * self.axes[1].size + second)

    def copy_value(self, value: Any) -> Any:
        return tuple(x.copy_value(part) for x, part in zip(self.halves, value, strict=True))

    def read_mask(self, label: str, mask: Any, xp: ModuleType) -> AnyArray:
        flags, shape = as_numeric(label, mask, xp), tuple(axis.size for axis in self.axes)
        if flags.shape != shape:
            rows, columns = (half.name for half in self.halves)
            raise TropismError(
                f"{label} needs shape {shape}, with a row for each option of {rows} and a column "
                f"for each of {columns}, got {flags.shape}."
            )
        return flags.reshape(-1)

    def option_values(self) -> list[Sequence[Any]]:
        return [list(itertools.product(*(half.option_values()[0] for half in self.halves)))]

    def signature(self) -> Any:
        return [(half.name, half.signature()) for half in self.halves]

    def describe(self) -> str:
        return "a pair: " + ", and ".join(half.describe() for half in self.halves)


def pointer_leaf(name: str, space: Any, target: str) -> Leaf:
    """Return the leaf for an action part that `Network.pointers` names."""
    if isinstance(space, spaces.Discrete):
        return PointerLeaf(name, space, target)
    if isinstance(space, spaces.Box) and space.shape:
        return ItemBoxLeaf(name, space, target)
    if isinstance(space, spaces.MultiBinary):
        return ItemBinaryLeaf(name, space, target)
    raise TropismError(
        f"pointers names {name}, which is {space}. Name a Discrete, one element of a "
        f"MultiDiscrete as in {name}.0, or a Box or MultiBinary with a row for each item."
    )


def existing_options(leaf: Leaf, counts: Mapping[str, Any], xp: Any) -> AnyArray:
    """Return a leaf's mask for the options that exist, given the number of items in each set."""
    flags = xp.ones(1, bool)
    for axis in leaf.axes:
        exists = xp.arange(axis.size) < axis.extra + counts.get(axis.target or "", 0)
        flags = (flags[:, None] & exists).reshape(-1)
    repeats = leaf.mask_size // math.prod(axis.size for axis in leaf.axes)
    return xp.broadcast_to(flags[:, None], (len(flags), repeats)).reshape(-1)


def require_room(leaf: Leaf, counts: Mapping[str, int]) -> None:
    """Raise if a set has items that the leaf cannot refer to."""
    for axis in leaf.axes:
        if axis.target and counts.get(axis.target, 0) > axis.size - axis.extra:
            raise TropismError(
                f"{axis.target} has {counts[axis.target]} items, but {leaf.name} can refer to "
                f"only {axis.size - axis.extra}. Enlarge the action space; `transfer` keeps what "
                "an agent has learned."
            )


def pad_mask(leaf: Leaf, label: str, mask: Any, counts: Mapping[str, int], xp: Any) -> Any:
    """Extend a mask that covers just the items present to the whole action space."""
    flags = as_numeric(label, mask, xp)
    present = tuple(axis.extra + counts.get(axis.target or "", 0) for axis in leaf.axes)
    if not flags.size and 0 in present:
        flags = flags.reshape(present + leaf.shape[1:])
    declared = tuple(axis.size for axis in leaf.axes)
    if flags.shape[: len(present)] != present:
        if leaf.single_choice and flags.shape != declared:
            raise TropismError(
                f"{label} needs one flag for each option: shape {declared}, or {present} for just "
                f"the items present and any options below 0. It has shape {flags.shape}."
            )
        return flags
    padding = [(0, axis.size - count) for axis, count in zip(leaf.axes, present, strict=True)]
    return xp.pad(flags, padding + [(0, 0)] * (flags.ndim - len(padding)))
