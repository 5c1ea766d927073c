"""A Gymnasium space as a tree of named leaves."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import spaces

from tropism.core.fields import Layout, Place, pack, places_of
from tropism.core.pytrees import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.spaces import nesting
from tropism.spaces.box import BoxLeaf, CodeLeaf, is_code_grid
from tropism.spaces.discrete import BinaryLeaf, DiscreteLeaf
from tropism.spaces.leaf import Leaf
from tropism.spaces.packs import Pack, packs_of
from tropism.utils import limits
from tropism.utils.errors import TropismError, suggest, warn

MASK_KEY = "action_mask"

GymSpace = spaces.Space[Any]
Codes = Mapping[str, float | None]
Node: TypeAlias = Leaf | dict[Any, "Node"] | tuple["Node", ...] | None

LEAF_TYPES: dict[type, type[Leaf]] = {
    spaces.Box: BoxLeaf,
    spaces.Discrete: DiscreteLeaf,
    spaces.MultiDiscrete: DiscreteLeaf,
    spaces.MultiBinary: BinaryLeaf,
}


def _leaf_type(space: GymSpace) -> type[Leaf] | None:
    return next((LEAF_TYPES[base] for base in type(space).__mro__ if base in LEAF_TYPES), None)


def _unreadable_message(name: str, space: GymSpace) -> str:
    *others, last = (x.__name__ for x in LEAF_TYPES)
    return (
        f"{name} is a {type(space).__name__} space, which Tropism cannot use. Express it "
        f"with Gymnasium's {', '.join(others)} and {last}, nested in Dict and Tuple."
    )


class Space:
    """A possibly nested space. Inside Tropism its values are flat mappings from leaf names.

    Leaves are named by their path from `name`, as in `observation.job.size`. They are sorted by
    key, so a Dict's order matters only to `join`. `missing`, `ignore` and `codes` are as in
    `Network`. A part of an observation that no leaf can read is ignored too. Spaces are equal if
    their JSON forms are equal, and they read their leaves in the same way.
    """

    def __init__(
        self,
        space: GymSpace,
        name: str = "observation",
        missing: Codes | None = None,
        ignore: Collection[str] = (),
        codes: Collection[str] | None = (),
    ) -> None:
        self.gymnasium = space
        self.name = name
        self.missing = dict(missing or {})
        self._ignore, self._codes = ignore, codes
        self.ignored: dict[str, GymSpace] = {}
        """The spaces of the parts that are never read, by name."""
        _require_within_limits(space, name)
        self.tree = self._build(space, name)
        self.nested = not isinstance(self.tree, Leaf)
        self.leaves = tuple(nesting.leaves_of(self.tree))
        boxes = (leaf for leaf in self.leaves if isinstance(leaf, BoxLeaf))
        self.boxes = {leaf.name: leaf for leaf in boxes if not leaf.holds_codes}
        """The leaves that have bounds and, in an observation, running statistics."""
        names = [leaf.name for leaf in self.leaves]
        if not names:
            for field, part in self.unreadable.items():
                raise TropismError(_unreadable_message(field, part))
            raise TropismError(f"The {name} space is empty. Give it at least one field.")
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise TropismError(f"Two fields are both called {duplicate}. Rename one of them.")
        self.require_paths("missing", self.missing)
        self.require_paths("codes", codes or ())
        self._nesting = nesting.layout_of(self.tree)
        reading = [(x.missing, x.holds_codes) for x in self.leaves]
        self.identity = json.dumps([name, self.to_json(), reading])

    def require_paths(self, setting: str, paths: Iterable[str]) -> None:
        """Raise if a path that a setting gives names no part of the space."""
        names = [*(leaf.name for leaf in self.leaves), *self.ignored]
        for path in paths:
            if not any(self._covers(path, field) for field in names):
                hint = suggest(path, [field.partition(".")[2] or field for field in names])
                raise TropismError(f"{setting} names {path!r}, which is not in {self.name}. {hint}")

    @property
    def unreadable(self) -> dict[str, GymSpace]:
        """The parts that are ignored although `ignore` does not name them, by name."""
        parts = self.ignored.items()
        unnamed = ((name, x) for name, x in parts if not self._is_named(self._ignore, name))
        return {name: x for name, x in unnamed if type(x) is not spaces.Space}

    def require_readable(self) -> None:
        """Raise if an unreadable part is of one of Gymnasium's kinds, which tend to matter."""
        for name, part in self.unreadable.items():
            if type(part).__module__.startswith("gymnasium."):
                remedy = f"Or leave it out, with Network(ignore={name.partition('.')[2]!r})."
                raise TropismError(f"{_unreadable_message(name, part)} {remedy}")

    def warn_of_unreadable(self) -> None:
        if parts := self.unreadable:
            listed = ", ".join(f"{name} ({type(x).__name__})" for name, x in parts.items())
            paths = tuple(name.partition(".")[2] for name in parts)
            warn(
                f"Tropism cannot read {listed}, so the policy ignores it. If it matters, express "
                f"it in numbers. If not, Network(ignore={paths!r}) silences this warning.",
                stacklevel=3,
            )

    def _covers(self, path: str, name: str) -> bool:
        """Return whether a path, with or without the space's name, is the field or contains it."""
        return f"{name}.".startswith((f"{path}.", f"{self.name}.{path}."))

    def _is_named(self, paths: Iterable[str], name: str) -> bool:
        return any(self._covers(path, name) for path in paths)

    def _missing_code(self, name: str) -> float | None:
        """Return the field's code for a missing reading, from the longest path that covers it."""
        paths = [path for path in self.missing if self._covers(path, name)]
        if not paths:
            return None
        code = self.missing[max(paths, key=lambda path: len(path.removeprefix(self.name)))]
        return math.nan if code is None else code

    def _build(self, space: GymSpace, name: str) -> Node:
        kind, observed = _leaf_type(space), not isinstance(self, ActionSpace)
        readable = kind is not None or isinstance(space, spaces.Dict | spaces.Tuple)
        if observed and (not readable or self._is_named(self._ignore, name)):
            self.ignored[name] = space
            return None
        if isinstance(space, spaces.Dict):
            if not all(isinstance(key, str | int) for key in space.spaces):
                raise TropismError(f"The keys of {name} must be strings or integers.")
            return {key: self._build(space[key], f"{name}.{key}") for key in space.spaces}
        if isinstance(space, spaces.Tuple):
            return tuple(self._build(part, f"{name}.{i}") for i, part in enumerate(space.spaces))
        if kind is None:
            raise TropismError(_unreadable_message(name, space))
        if 0 in (shape := space.shape or ()):
            raise TropismError(f"{name} has the empty shape {shape}. Leave it out of the space.")
        missing = self._missing_code(name)
        by_default = self._codes is None and missing is None and is_code_grid(space)
        if by_default or self._is_named(self._codes or (), name):
            return CodeLeaf(name, space)
        leaf = kind.create(name, space, missing, observed)
        if leaf.missing is None and self.missing.keys() & {name, name.partition(".")[2]}:
            type_name = type(space).__name__
            raise TropismError(f"{name} is {type_name}, and cannot be missing. Make it a Box.")
        return leaf

    @property
    def reading(self) -> dict[str, Any]:
        """The settings with which another `Network` reads this space in the same way."""
        codes = tuple(leaf.name for leaf in self.leaves if leaf.holds_codes)
        return {"missing": self.missing, "ignore": tuple(self.ignored), "codes": codes}

    def read_as(
        self, missing: Codes, ignore: Collection[str], codes: Collection[str] | None
    ) -> "Space":
        """Return the same space with these settings for reading it."""
        same = (dict(missing), ignore, codes) == (self.missing, self._ignore, self._codes)
        space = self if same else Space(self.gymnasium, self.name, missing, ignore, codes)
        space.require_paths("ignore", ignore)
        space.require_readable()
        return space

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.gymnasium})"

    def split(self, value: Any) -> list[Any]:
        """Split a user's nested value into its unchecked parts, in the order of `leaves`."""
        parts: list[Any] = []
        if nesting.try_fast_split(self._nesting, value, parts):
            return parts
        return list(nesting.split(self.tree, value, self.name, ("observation", MASK_KEY)))

    @functools.cached_property
    def packs(self) -> tuple[Pack, ...]:
        """The arrays in which an observation is stored. With few leaves, each has its own."""
        return packs_of(self.leaves)

    @functools.cached_property
    def layout(self) -> Layout:
        """The places of the leaves in the arrays of the `packs`."""
        places: dict[str, Place] = {}
        for one in self.packs:
            tail = one.leaf.stored_shape[len(one.leaf.shape) :]
            places |= places_of({leaf.name: leaf.shape for leaf in one.members}, tail)
        return Layout((leaf.name for leaf in self.leaves), places)

    def fields(self, arrays: Sequence[Any]) -> Mapping[str, Any]:
        """Return stored values by leaf name, given one array for each pack."""
        names = (one.leaf.name for one in self.packs)
        return self.layout.fields(dict(zip(names, arrays, strict=True)))

    def arrays(self, fields: Mapping[str, Any]) -> list[Any]:
        """Return one array for each pack, given stored values by leaf name."""
        arrays = pack(fields, self.layout)
        return [arrays[one.leaf.name] for one in self.packs]

    def read(self, value: Any) -> list[HostArray]:
        """Validate a user's value as `Leaf.read` does, and return one array for each pack."""
        if not self.nested:
            return [self.leaves[0].read(value)]
        parts = self.split(value)
        try:
            return [one.read(parts) for one in self.packs]
        except TropismError as error:
            of_pack = error
        for leaf, part in zip(self.leaves, parts, strict=True):
            leaf.read(part)  # Its error names the field.
        raise of_pack

    def join(self, parts: Iterable[Any]) -> Any:
        """Nest one part for each leaf into a value. This is the inverse of `split`."""
        return nesting.join(self.tree, dict(zip(self.leaves, parts, strict=True)))

    def zeros(self, *batch: int, xp: Any = np) -> Mapping[str, Any]:
        """Allocate zeros for a batch of values in their stored form."""
        leaves = (one.leaf for one in self.packs)
        return self.fields([xp.zeros((*batch, *x.stored_shape), x.storage) for x in leaves])

    def to_json(self) -> dict[str, Any]:
        return _to_json(self.tree)


class ActionSpace(Space):
    """An action space. Inside Tropism an action is one float vector, and a mask one bool vector.

    The action holds discrete elements as indices from 0, binary ones as 0 or 1, and bounded
    continuous ones scaled to -1..1. The mask has a flag for each discrete option or binary element.
    """

    def __init__(self, space: GymSpace) -> None:
        super().__init__(space, "action")
        self.size = sum(leaf.size for leaf in self.leaves)
        self.mask_size = sum(leaf.mask_size for leaf in self.leaves)
        self.continuous = np.concatenate([[leaf.continuous] * leaf.size for leaf in self.leaves])
        """For each element of the vector, whether it is continuous."""
        self.slices = consecutive(leaf.size for leaf in self.leaves)
        self.mask_slices = consecutive(leaf.mask_size for leaf in self.leaves)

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


@dataclasses.dataclass(frozen=True)
class Problem:
    """The environments as given to an algorithm: their spaces and their number."""

    observations: Space
    actions: ActionSpace
    envs: int

    @classmethod
    def of(
        cls,
        env: Any,
        envs: int = 1,
        missing: Mapping[str, Any] | None = None,
        ignore: Collection[str] = (),
    ) -> Self:
        """Make the problem for any object with an `observation_space` and an `action_space`."""
        observations = Space(env.observation_space, missing=missing, ignore=ignore)
        return cls(observations, ActionSpace(env.action_space), envs)

    def require_spaces(self, observation_space: GymSpace, action_space: GymSpace) -> None:
        """Raise an error if a policy for this problem cannot be used with these spaces."""
        ignore = tuple(self.observations.ignored)
        others = Space(observation_space, ignore=ignore), ActionSpace(action_space)
        for expected, actual in zip((self.observations, self.actions), others, strict=True):
            for a, b in itertools.zip_longest(expected.leaves, actual.leaves):
                if a is None or b is None or (a.name, a.signature()) != (b.name, b.signature()):
                    has, needs = (f"{x.name} as {x.space}" if x else "nothing" for x in (b, a))
                    raise TropismError(
                        f"The environment has {has} where the agent has {needs}. "
                        "Use an environment with the agent's spaces, or train a new agent."
                    )


def _require_within_limits(space: GymSpace, name: str) -> None:
    """Check a space's size. Iterate and stop early, since it may contain itself or share parts."""
    pending, fields, size = [(space, 0)], 0, 0
    while pending:
        part, depth = pending.pop()
        limits.require_at_most(f"Levels of nesting in {name}", depth, limits.NESTING, "Flatten it.")
        fields += 1
        remedy = "Put similar fields into one Box."
        limits.require_at_most(f"Fields and groups in {name}", fields, limits.FIELDS, remedy)
        if isinstance(part, spaces.Dict | spaces.Tuple):
            inner = part.values() if isinstance(part, spaces.Dict) else part.spaces
            pending += [(child, depth + 1) for child in inner]
        elif kind := _leaf_type(part):
            size += kind.count(part)
        _require_size(name, size)


def _require_size(name: str, count: int) -> None:
    remedy = "Scale images down, and split a large choice into several."
    limits.require_at_most(f"Numbers and options in {name}", count, limits.NUMBERS, remedy)


def _to_json(node: Node) -> dict[str, Any]:
    if node is None:
        return {"type": "Ignored"}
    if isinstance(node, Leaf):
        return node.to_json()
    if isinstance(node, dict):
        return {"type": "Dict", "items": [[key, _to_json(child)] for key, child in node.items()]}
    return {"type": "Tuple", "items": [_to_json(child) for child in node]}


def _size_in_json(data: Mapping[str, Any]) -> int:
    children = [item[1] if data["type"] == "Dict" else item for item in data.get("items", ())]
    return sum(map(_size_in_json, children)) + math.prod(map(int, data.get("shape", [0])))


def space_from_json(data: Mapping[str, Any]) -> GymSpace:
    """Rebuild the Gymnasium space that `Space.to_json` described."""
    _require_size("the saved space", _size_in_json(data))  # Before it is allocated.
    if data["type"] == "Dict":
        return spaces.Dict([(key, space_from_json(child)) for key, child in data["items"]])
    if data["type"] == "Tuple":
        return spaces.Tuple([space_from_json(child) for child in data["items"]])
    if data["type"] == "Ignored":
        return spaces.Space()
    for space_type, kind in LEAF_TYPES.items():
        if space_type.__name__ == data["type"]:
            return kind.space_from_json(data)
    raise ValueError(f"unknown type of space {data['type']!r}")
