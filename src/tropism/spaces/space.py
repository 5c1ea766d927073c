"""A Gymnasium space as a tree of named leaves."""

import dataclasses
import itertools
import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces

from tropism.core.flat import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.spaces.box import BoxLeaf
from tropism.spaces.discrete import BinaryLeaf, DiscreteLeaf
from tropism.spaces.leaf import Leaf, is_sequence
from tropism.utils import limits
from tropism.utils.errors import TropismError, suggest

MASK_KEY = "action_mask"

Node: TypeAlias = Leaf | dict[Any, "Node"] | tuple["Node", ...]

LEAF_TYPES: dict[type, type[Leaf]] = {
    spaces.Box: BoxLeaf,
    spaces.Discrete: DiscreteLeaf,
    spaces.MultiDiscrete: DiscreteLeaf,
    spaces.MultiBinary: BinaryLeaf,
}


def _leaf_type(space: gymnasium.Space[Any]) -> type[Leaf] | None:
    return next((LEAF_TYPES[base] for base in type(space).__mro__ if base in LEAF_TYPES), None)


class Space:
    """Hides nesting: inside Tropism a value is a flat dict from leaf names to arrays.

    Leaves are named by their path from `name`, as in `observation.job.size`. They are sorted by
    key, so a Dict's order matters only to `join`. Spaces are equal when their JSON forms and
    their codes for missing readings are.
    """

    def __init__(
        self,
        space: gymnasium.Space[Any],
        name: str = "observation",
        missing: Mapping[str, float | None] | None = None,
    ) -> None:
        """`missing` is as in `Network`."""
        self.gymnasium = space
        self.name = name
        self.missing = dict(missing or {})
        _require_within_limits(space, name)
        self.tree = self._build(space, name)
        self.nested = not isinstance(self.tree, Leaf)
        self.leaves = tuple(leaves_of(self.tree))
        self.boxes = {leaf.name: leaf for leaf in self.leaves if isinstance(leaf, BoxLeaf)}
        """The leaves that have bounds and, in an observation, running statistics."""
        names = [leaf.name for leaf in self.leaves]
        if not names:
            raise TropismError(f"The {name} space is empty. Give it at least one field.")
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise TropismError(f"Two fields are both called {twice}. Rename one of them.")
        for path in self.missing:
            if not any(self._covers(path, field) for field in names):
                hint = suggest(path, [field.partition(".")[2] or field for field in names])
                raise TropismError(f"missing names {path!r}, which is no field of {name}. {hint}")
        self._order = _order(self.tree)
        self._identity = json.dumps([name, self.to_json(), [x.missing for x in self.leaves]])

    def _covers(self, path: str, name: str) -> bool:
        """Whether the path, with or without the space's own name, is the field or its group."""
        return f"{name}.".startswith((f"{path}.", f"{self.name}.{path}."))

    def _code(self, name: str) -> float | None:
        """The field's code for a missing reading. The longest path that covers the field counts."""
        paths = [path for path in self.missing if self._covers(path, name)]
        if not paths:
            return None
        code = self.missing[max(paths, key=lambda path: len(path.removeprefix(self.name)))]
        return math.nan if code is None else code

    def _build(self, space: gymnasium.Space[Any], name: str) -> Node:
        if isinstance(space, spaces.Dict):
            if not all(isinstance(key, str | int) for key in space.spaces):
                raise TropismError(f"The keys of {name} must be strings or integers.")
            return {key: self._build(space[key], f"{name}.{key}") for key in space.spaces}
        if isinstance(space, spaces.Tuple):
            return tuple(self._build(part, f"{name}.{i}") for i, part in enumerate(space.spaces))
        if 0 in (getattr(space, "shape", None) or ()):
            raise TropismError(
                f"{name} has the empty shape {space.shape}. Leave it out of the space."
            )
        if (kind := _leaf_type(space)) is None:
            *others, last = (x.__name__ for x in LEAF_TYPES)
            raise TropismError(
                f"{name} is a {type(space).__name__} space, which Tropism cannot use. Express it "
                f"with Gymnasium's {', '.join(others)} and {last}, nested in Dict and Tuple."
            )
        leaf = kind.create(name, space, self._code(name), not isinstance(self, ActionSpace))
        if leaf.missing is None and self.missing.keys() & {name, name.partition(".")[2]}:
            raise TropismError(
                f"{name} is {type(space).__name__}, and cannot be missing. Make it a Box."
            )
        return leaf

    def with_missing(self, missing: Mapping[str, float | None]) -> "Space":
        """The same space with these codes for missing readings."""
        return self if dict(missing) == self.missing else Space(self.gymnasium, self.name, missing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.gymnasium})"

    def split(self, value: Any) -> list[Any]:
        """The parts of a user's nested value, in the order of `leaves`, as they are."""
        parts: list[Any] = []
        return (
            parts
            if _taken(self._order, value, parts)
            else list(_split(self.tree, value, self.name))
        )

    def read(self, value: Any) -> list[HostArray]:
        """The parts of a user's value, checked by `Leaf.read`."""
        if not self.nested:
            return [self.leaves[0].read(value)]
        return [leaf.read(part) for leaf, part in zip(self.leaves, self.split(value), strict=True)]

    def join(self, parts: Iterable[Any]) -> Any:
        """The inverse of `split`."""
        return _join(self.tree, dict(zip(self.leaves, parts, strict=True)))

    def zeros(self, *batch: int) -> dict[str, HostArray]:
        """Room for values in their stored form."""
        return {x.name: np.zeros((*batch, *x.stored_shape), x.storage) for x in self.leaves}

    def to_json(self) -> dict[str, Any]:
        return _to_json(self.tree)


class ActionSpace(Space):
    """Inside Tropism an action is one float vector of length `size`, and its mask one bool vector.

    The vector holds each choice as an index from 0, each bit as 0 or 1, and each bounded number
    scaled to -1..1. The mask holds one flag for each option of each choice, and one for each bit.
    """

    def __init__(self, space: gymnasium.Space[Any]) -> None:
        super().__init__(space, "action")
        self.size = sum(leaf.size for leaf in self.leaves)
        self.mask_size = sum(leaf.mask_size for leaf in self.leaves)
        self.continuous = np.concatenate([[leaf.continuous] * leaf.size for leaf in self.leaves])
        """For each element of the vector, whether it is a real number."""
        self.slices = consecutive(leaf.size for leaf in self.leaves)
        self.mask_slices = consecutive(leaf.mask_size for leaf in self.leaves)

    def to_user(self, action: AnyArray, scaled: bool) -> list[AnyArray]:
        """Each leaf's part of `[..., size]` vectors, in the user's units but still as floats."""
        batch = action.shape[:-1]
        return [
            leaf.to_user(action[..., part].reshape(batch + leaf.shape), scaled)
            for leaf, part in zip(self.leaves, self.slices, strict=True)
        ]

    def to_vector(self, action: Any, scaled: bool) -> HostArray:
        """A user's action, checked."""
        parts = zip(self.leaves, self.split(action), strict=True)
        return np.concatenate([leaf.from_user(x, scaled).ravel() for leaf, x in parts], dtype="f")

    def write(self, actions: HostArray, scaled: bool) -> list[Any]:
        """`[batch, size]` vectors as members of the Gymnasium space, in memory of their own."""
        if not self.nested:
            return self.leaves[0].write(actions, scaled)
        pairs = zip(self.leaves, self.slices, strict=True)
        columns = [leaf.write(actions[:, part], scaled) for leaf, part in pairs]
        return [self.join(parts) for parts in zip(*columns, strict=True)]


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that an algorithm knows of the environments: their spaces and their number."""

    observations: Space
    actions: ActionSpace
    envs: int

    @classmethod
    def of(cls, env: Any, envs: int = 1, missing: Mapping[str, Any] | None = None) -> Self:
        """Make the problem for any object with an `observation_space` and an `action_space`."""
        observations = Space(env.observation_space, missing=missing)
        return cls(observations, ActionSpace(env.action_space), envs)

    def require_spaces(
        self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]
    ) -> None:
        """Refuse an environment that a policy for this problem does not fit."""
        pairs = (
            (self.observations, Space(observation_space)),
            (self.actions, ActionSpace(action_space)),
        )
        for ours, theirs in pairs:
            for a, b in itertools.zip_longest(ours.leaves, theirs.leaves):
                if a is None or b is None or (a.name, a.signature()) != (b.name, b.signature()):
                    has, needs = (f"{x.name} as {x.space}" if x else "nothing" for x in (b, a))
                    raise TropismError(
                        f"The environment has {has} where the agent has {needs}. "
                        "Use an environment with the agent's spaces, or train a new agent."
                    )


def leaves_of(node: Node) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    else:
        for child in (
            map(node.__getitem__, sorted(node, key=str)) if isinstance(node, dict) else node
        ):
            yield from leaves_of(child)


def _require_within_limits(space: gymnasium.Space[Any], name: str) -> None:
    """Without recursion, and stopping at once, for a space may hold itself or share its parts."""
    pending, fields, numbers = [(space, 0)], 0, 0
    while pending:
        part, depth = pending.pop()
        limits.require_at_most(f"Levels of nesting in {name}", depth, limits.NESTING, "Flatten it.")
        fields += 1
        remedy = "Put like numbers into one Box."
        limits.require_at_most(f"Fields and groups in {name}", fields, limits.FIELDS, remedy)
        if isinstance(part, spaces.Dict | spaces.Tuple):
            inner = part.values() if isinstance(part, spaces.Dict) else part.spaces
            pending += [(child, depth + 1) for child in inner]
        elif kind := _leaf_type(part):
            numbers += kind.count(part)
        _require_few_numbers(name, numbers)


def _require_few_numbers(name: str, count: int) -> None:
    remedy = "Scale images down, and split a large choice into several."
    limits.require_at_most(f"Numbers and options in {name}", count, limits.NUMBERS, remedy)


def _order(node: Node) -> Any:
    """For `_taken`: the usual type of a value, and each key with what it leads to."""
    if isinstance(node, Leaf):
        return None
    keys: Any = sorted(node, key=str) if isinstance(node, dict) else range(len(node))
    return type(node), [(key, _order(node[key])) for key in keys]


def _taken(order: Any, value: Any, parts: list[Any]) -> bool:
    """`_split` for a value that is nested just as its space is, at a fifth of the cost."""
    if order is None or type(value) is not order[0] or len(value) != len(order[1]):
        return False
    for key, inner in order[1]:
        if order[0] is dict and key not in value:
            return False
        if inner is None:
            parts.append(value[key])
        elif not _taken(inner, value[key], parts):
            return False
    return True


def _split(node: Node, value: Any, name: str) -> Iterator[Any]:
    if isinstance(node, Leaf):
        yield value
    elif isinstance(node, dict):
        value = dict(value) if hasattr(value, "keys") else value  # Such as a row of a table.
        if not isinstance(value, Mapping) or value.keys() != node.keys():
            _check_keys(node, value, name)
        for key in sorted(node, key=str):
            yield from _split(node[key], value[key], f"{name}.{key}")
    else:
        if not is_sequence(value) or len(value) != len(node):
            raise TropismError(f"{name} must be a tuple of {len(node)}, got {reprlib.repr(value)}.")
        for i, (child, part) in enumerate(zip(node, value, strict=True)):
            yield from _split(child, part, f"{name}.{i}")


def _check_keys(node: dict[Any, Node], value: Any, name: str) -> None:
    if not isinstance(value, Mapping):
        raise TropismError(f"{name} must be a dict of {list(node)}, got {reprlib.repr(value)}.")
    for key in node:
        if key not in value:
            raise TropismError(f"{name}.{key} is missing. Return it, or remove it from the space.")
    for key in value:
        if key not in node and (name, key) != ("observation", MASK_KEY):
            raise TropismError(f"{name}.{key} is not in the space. Declare it, or leave it out.")


def _join(node: Node, parts: Mapping[Leaf, Any]) -> Any:
    if isinstance(node, Leaf):
        return parts[node]
    if isinstance(node, dict):
        return {key: _join(child, parts) for key, child in node.items()}
    return tuple(_join(child, parts) for child in node)


def _to_json(node: Node) -> dict[str, Any]:
    if isinstance(node, Leaf):
        return node.to_json()
    if isinstance(node, dict):
        return {"type": "Dict", "items": [[key, _to_json(child)] for key, child in node.items()]}
    return {"type": "Tuple", "items": [_to_json(child) for child in node]}


def _numbers_in_json(data: Mapping[str, Any]) -> int:
    children = [item[1] if data["type"] == "Dict" else item for item in data.get("items", ())]
    return sum(map(_numbers_in_json, children)) + math.prod(map(int, data.get("shape", [0])))


def space_from_json(data: Mapping[str, Any]) -> gymnasium.Space[Any]:
    """The Gymnasium space that `Space.to_json` described."""
    _require_few_numbers("the saved space", _numbers_in_json(data))  # Before it is allocated.
    if data["type"] == "Dict":
        return spaces.Dict([(key, space_from_json(child)) for key, child in data["items"]])
    if data["type"] == "Tuple":
        return spaces.Tuple([space_from_json(child) for child in data["items"]])
    for space_type, kind in LEAF_TYPES.items():
        if space_type.__name__ == data["type"]:
            return kind.space_from_json(data)
    raise ValueError(f"unknown type of space {data['type']!r}")
