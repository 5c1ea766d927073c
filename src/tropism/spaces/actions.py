"""An action space, whose values are one vector inside Tropism."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tropism.core.pytrees import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.spaces import nesting, paths
from tropism.spaces.discrete import DiscreteLeaf
from tropism.spaces.leaf import Leaf
from tropism.spaces.pointers import PairLeaf, pointer_leaf
from tropism.spaces.rate_limit import RateLimit
from tropism.spaces.space import GymSpace, Node, Space
from tropism.utils.errors import TropismError, suggest


class ActionSpace(Space):
    """An action space. Inside Tropism an action is one float vector, and a mask one bool vector.

    The action holds discrete elements as indices from 0, binary ones as 0 or 1, and bounded
    continuous ones scaled to -1..1. The mask has a flag for each discrete option or binary element.

    `pointers` maps the paths of parts to the full names of sets. The two choices that `joint`
    names are one leaf, the `pair`, so every algorithm treats them as a single choice.
    `max_change` is the setting `max_action_change`.
    """

    observed = False

    def __init__(
        self,
        space: GymSpace,
        pointers: Mapping[str, str] | None = None,
        joint: Sequence[str] = (),
        max_change: Any = None,
    ) -> None:
        self._pointers, self._joint = dict(pointers or {}), joint
        super().__init__(space, "action")
        self.parts = self.leaves
        """The leaves as the user's actions have them, with the halves of any pair."""
        for path in self._pointers:
            self._part("pointers", path)
        self.pointers = {x.name: axis.target or "" for x in self.parts for axis in x.axes}
        self.pair = self._join(*(self._part("joint", path) for path in joint)) if joint else None
        self.joint = tuple(half.name for half in self.pair.halves) if self.pair else ()
        if self.pointers or self.pair:
            self.identity += json.dumps([self.pointers, self.joint])
        self.size = sum(leaf.size for leaf in self.leaves)
        self.mask_size = sum(leaf.mask_size for leaf in self.leaves)
        self.continuous = np.concatenate([[leaf.continuous] * leaf.size for leaf in self.leaves])
        """For each element of the vector, whether it is continuous."""
        self.slices = consecutive(leaf.size for leaf in self.leaves)
        self.mask_slices = consecutive(leaf.mask_size for leaf in self.leaves)
        self._max_change, self.rate_limit = max_change, None
        if max_change is not None:
            self.rate_limit = RateLimit(max_change, self.leaves, self.slices, self.boxes)
            self.identity += self.rate_limit.identity

    def with_max_change(self, max_change: Any) -> "ActionSpace":
        if max_change == self._max_change:
            return self
        return ActionSpace(self.gymnasium, self._pointers, self._joint, max_change)

    def _build(self, space: GymSpace, name: str) -> Node:
        node = super()._build(space, name)
        for path, target in self._pointers.items():
            if paths.find(path, [name]):
                return pointer_leaf(name, space, target)
        declared = [*self._pointers, *self._joint]
        if declared and isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1:
            pairs = enumerate(zip(space.nvec, space.start, strict=True))
            elements = {f"{name}.{i}": spaces.Discrete(n, start=start) for i, (n, start) in pairs}
            if any(paths.find(path, elements) for path in declared):
                leaves = [self._build(element, path) for path, element in elements.items()]
                return nesting.Elements(leaves, DiscreteLeaf(name, space))
        return node

    def _part(self, setting: str, path: str) -> Leaf:
        by_name = {leaf.name: leaf for leaf in self.parts}
        if (name := paths.find(path, by_name)) is None:
            hint = suggest(path, map(paths.short, by_name))
            raise TropismError(f"{setting} names {path!r}, which is no part of the action. {hint}")
        return by_name[name]

    def _join(self, *halves: Leaf) -> PairLeaf:
        """Replace two leaves by their pair, in the place of the first."""
        if not (len(set(halves)) == len(halves) == 2 and all(x.single_choice for x in halves)):
            given = ", ".join(f"{leaf.name} ({leaf.space})" for leaf in halves)
            raise TropismError(f"joint needs two different discrete choices, got {given}.")
        pair = PairLeaf(*halves)
        self.leaves = tuple(pair if x is halves[0] else x for x in self.parts if x is not halves[1])
        return pair

    @property
    def choices(self) -> dict[str, int]:
        """The number of options of each discrete choice that `joint` or `pointers` could name."""
        counts = {}
        for leaf in self.parts:
            if leaf.single_choice:
                counts[leaf.name] = leaf.mask_size
            elif isinstance(leaf.space, spaces.MultiDiscrete) and len(leaf.shape) == 1:
                counts |= {f"{leaf.name}.{i}": int(n) for i, n in enumerate(leaf.space.nvec)}
        return counts

    def split(self, value: Any) -> list[Any]:
        parts = super().split(value)
        if self.pair is None:
            return parts
        by_leaf: dict[Leaf, Any] = dict(zip(self.parts, parts, strict=True))
        by_leaf[self.pair] = [by_leaf[half] for half in self.pair.halves]
        return [by_leaf[leaf] for leaf in self.leaves]

    def by_part(self, values: Iterable[Any]) -> dict[Leaf, Any]:
        """Convert a user's value for each leaf to one for each of the `parts`."""
        by_leaf: dict[Leaf, Any] = dict(zip(self.leaves, values, strict=True))
        if self.pair is not None:
            by_leaf.update(zip(self.pair.halves, by_leaf.pop(self.pair), strict=True))
        return by_leaf

    def join(self, parts: Iterable[Any]) -> Any:
        return nesting.join(self.tree, self.by_part(parts))

    def to_user(self, action: AnyArray, scaled: bool) -> list[AnyArray]:
        """Split `[..., size]` vectors by leaf and convert them to the user's units, as floats."""
        batch, pairs = action.shape[:-1], zip(self.leaves, self.slices, strict=True)
        return [x.to_user(action[..., part].reshape(batch + x.shape), scaled) for x, part in pairs]

    def to_vector(self, action: Any, scaled: bool) -> HostArray:
        """Validate a user's action and convert it to a vector."""
        parts = zip(self.leaves, self.split(action), strict=True)
        return np.concatenate([leaf.from_user(x, scaled).ravel() for leaf, x in parts], dtype="f")

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        """Convert `[batch, size]` vectors to newly allocated members of the Gymnasium space."""
        if not self.nested:
            return self.leaves[0].write(actions, scaled)
        pairs = zip(self.leaves, self.slices, strict=True)
        columns = [leaf.write(actions[:, part], scaled) for leaf, part in pairs]
        return [self.join(parts) for parts in zip(*columns, strict=True)]
