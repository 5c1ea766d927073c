"""A Gymnasium space as a tree of named leaves."""

import functools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from tropism.core.fields import Layout, Place, pack, places_of
from tropism.core.types import HostArray
from tropism.spaces import collections, nesting, paths
from tropism.spaces.box import BoxLeaf, CodeLeaf, is_code_grid
from tropism.spaces.capacity import capacity_for
from tropism.spaces.discrete import BinaryLeaf, DiscreteLeaf
from tropism.spaces.leaf import Leaf
from tropism.spaces.packs import Pack, packs_of
from tropism.spaces.sets import FixedSet, ItemSet, one_item
from tropism.spaces.tables import Table
from tropism.spaces.teams import NOT_ONE_AGENT, STATE, AgentSpaces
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
COLLECTION_TYPES: dict[type, type[collections.CollectionLeaf]] = {
    spaces.Sequence: collections.SequenceLeaf,
    spaces.Text: collections.TextLeaf,
    spaces.Graph: collections.GraphLeaf,
    spaces.OneOf: collections.OneOfLeaf,
}
"""The kinds of space whose values vary in size, and can only be observed."""


def _kind_of(space: GymSpace, kinds: Mapping[type, Any]) -> Any:
    return next((kinds[base] for base in type(space).__mro__ if base in kinds), None)


def _unreadable_message(name: str, space: GymSpace) -> str:
    *others, last = (x.__name__ for x in LEAF_TYPES)
    use = "use as an action" if name.startswith("action") else "use"
    return (
        f"{name} is a {type(space).__name__} space, which Tropism cannot {use}. Express it "
        f"with Gymnasium's {', '.join(others)} and {last}, nested in Dict and Tuple."
    )


class Space:
    """A possibly nested space. Inside Tropism its values are flat mappings from leaf names.

    Leaves are named by their path from `name`, as in `observation.job.size`. They are sorted by
    key, so a Dict's order matters only to `join`. The settings are as in `Network`. A part of an
    observation that no leaf can read is ignored too. Spaces are equal if their JSON forms are
    equal, and they read their leaves in the same way.
    """

    observed = True

    def __init__(
        self,
        space: GymSpace,
        name: str = "observation",
        missing: Codes | None = None,
        ignore: Collection[str] = (),
        codes: Collection[str] | None = (),
        *,
        images: Collection[str] | None = None,
        ordered: Collection[str] = (),
        sets: Mapping[str, Collection[str]] | None = None,
        critic_only: Collection[str] = (),
        is_item: bool = False,
        added: Mapping[str, GymSpace] | None = None,
    ) -> None:
        """With `is_item` it describes one item of a set, and the outer space holds all the sets.

        `added` has the spaces of fields that the policy adds to what the environment gives.
        """
        if isinstance(space, AgentSpaces):
            raise TropismError(NOT_ONE_AGENT)
        self.gymnasium, self.name, self._is_item = space, name, is_item
        self.missing = dict(missing or {})
        self._settings: dict[str, Any] = {"missing": self.missing, "ignore": ignore, "codes": codes}
        self._settings |= {"images": images, "ordered": ordered, "critic_only": critic_only}
        self._sets = dict(sets or {})
        self.ignored: dict[str, GymSpace] = {}
        """The spaces of the parts that are never read, by name."""
        _require_within_limits(space, name)
        self.tree = self._build(space, name)
        self.nested = not isinstance(self.tree, Leaf)
        self._added = dict(added or {})
        self.added = tuple(LEAF_TYPES[type(x)](name, x) for name, x in self._added.items())
        """The last of the `leaves`, which the policy fills. `split` gives zeros for them."""
        for leaf in self.added:
            leaf.packable = False
        self._placeholders = [np.zeros(leaf.shape, leaf.storage) for leaf in self.added]
        self.leaves = (*nesting.leaves_of(self.tree), *self.added)
        self.plain = tuple(leaf for leaf in self.leaves if not (leaf.tables or leaf.in_set))
        """The leaves that belong to no set."""
        boxes = (leaf for leaf in self.plain if isinstance(leaf, BoxLeaf))
        self.boxes = {leaf.name: leaf for leaf in boxes if not leaf.holds_codes}
        """Those of them that have bounds and, in an observation, running statistics."""
        tables = [] if is_item else [table for leaf in self.leaves for table in leaf.tables]
        self.tables: dict[str, Table] = {table.name: table for table in tables}
        self.fixed_sets = [self._fixed_set(*entry) for entry in sorted(self._sets.items())]
        self.sets: dict[str, ItemSet] = {x.name: x for x in (*tables, *self.fixed_sets)}
        """All the sets by name, with edges and sets within items."""
        if not is_item:
            self._validate([*self.plain, *tables, *self.fixed_sets])
        self._nesting = nesting.layout_of(self.tree)
        reading = [(x.missing, x.holds_codes, x.image_axis, x.in_set) for x in self.leaves]
        by_set = [(x.name, x.ordered, x.item.identity) for x in self.sets.values()]
        self.identity = json.dumps([name, self.to_json(), reading, by_set, [*critic_only]])
        self.identity += "".join(f"{leaf.name}{leaf.shape}" for leaf in self.added)

    def _validate(self, named: Sequence[Leaf | ItemSet]) -> None:
        self.require_fields()
        names = [x.name for x in named]
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise TropismError(f"Two fields are both called {duplicate}. Rename one of them.")
        for setting in ("missing", "codes", "images", "critic_only"):
            self.require_paths(setting, self._settings[setting] or ())
        for path in self._settings["ordered"]:
            if not (name := paths.find(path, self.sets)) or not self.sets[name].ordered:
                raise TropismError(f"ordered names {path!r}, which is no Sequence or declared set.")

    def require_fields(self) -> None:
        if not self.given:
            for field, part in self.unreadable.items():
                raise TropismError(_unreadable_message(field, part))
            raise TropismError(f"The {self.name} space is empty. Give it at least one field.")

    @property
    def all_leaves(self) -> list[Leaf]:
        """The leaves that the networks read: the plain ones, and those of every set's item."""
        return [*self.plain, *(leaf for x in self.sets.values() for leaf in x.item.plain)]

    def require_paths(self, setting: str, given: Iterable[str]) -> None:
        """Raise if a path that a setting gives names no part of the space."""
        names = [*(leaf.name for leaf in (*self.leaves, *self.all_leaves)), *self.ignored]
        for path in given:
            if not any(paths.covers(path, field) for field in names):
                hint = suggest(path, dict.fromkeys(map(paths.short, names)))
                raise TropismError(f"{setting} names {path!r}, which is not in {self.name}. {hint}")

    def _names(self, setting: str, name: str) -> bool:
        return paths.is_named(self._settings[setting] or (), name)

    @property
    def unreadable(self) -> dict[str, GymSpace]:
        """The parts that are ignored although `ignore` does not name them, by name."""
        unnamed = ((name, x) for name, x in self.ignored.items() if not self._names("ignore", name))
        return {name: x for name, x in unnamed if type(x) is not spaces.Space}

    def warn_of_unreadable(self) -> None:
        if parts := self.unreadable:
            listed = ", ".join(f"{name} ({type(x).__name__})" for name, x in parts.items())
            ignore = tuple(map(paths.short, parts))
            warn(
                f"Tropism cannot read {listed}, so the policy ignores it. If it matters, express "
                f"it in numbers. If not, Network(ignore={ignore!r}) silences this warning.",
                stacklevel=3,
            )

    def _missing_code(self, name: str) -> float | None:
        """Return the field's code for a missing reading, from the longest path that covers it."""
        covering, root = [x for x in self.missing if paths.covers(x, name)], name.partition(".")[0]
        if not covering:
            return None
        code = self.missing[max(covering, key=lambda path: len(path.removeprefix(root)))]
        return math.nan if code is None else code

    def _build(self, space: GymSpace, name: str) -> Node:
        kind = _kind_of(space, LEAF_TYPES)
        collection = _kind_of(space, COLLECTION_TYPES) if self.observed else None
        readable = kind or collection or isinstance(space, spaces.Dict | spaces.Tuple)
        if self.observed and (not readable or self._names("ignore", name)):
            self.ignored[name] = space
            return None
        if isinstance(space, spaces.Dict):
            if not all(isinstance(key, str | int) for key in space.spaces):
                raise TropismError(f"The keys of {name} must be strings or integers.")
            return {key: self._build(space[key], f"{name}.{key}") for key in space.spaces}
        if isinstance(space, spaces.Tuple):
            return tuple(self._build(part, f"{name}.{i}") for i, part in enumerate(space.spaces))
        if any(paths.is_named(members, name) for members in self._sets.values()):
            return self._item_space(one_item(name, space), name).leaves[0].for_set(space)
        if collection:
            ordered = any(paths.find(path, [name]) for path in self._settings["ordered"])
            return collection(name, space, self._item_space, inner=self._is_item, ordered=ordered)
        if kind is None:
            raise TropismError(_unreadable_message(name, space))
        return self._leaf(kind, space, name)

    def _leaf(self, kind: type[Leaf], space: GymSpace, name: str) -> Leaf:
        if 0 in (shape := space.shape or ()):
            raise TropismError(f"{name} has the empty shape {shape}. Leave it out of the space.")
        missing, is_image = self._missing_code(name), self._names("images", name)
        by_default = self._settings["codes"] is None and missing is None and is_code_grid(space)
        if (by_default and not is_image) or self._names("codes", name):
            return CodeLeaf(name, space)
        leaf = kind.create(name, space, missing, self.observed)
        if leaf.missing is None and self.missing.keys() & {name, name.partition(".")[2]}:
            type_name = type(space).__name__
            raise TropismError(f"{name} is {type_name}, and cannot be missing. Make it a Box.")
        if self._settings["images"] is not None:
            leaf.set_image(is_image)
        return leaf

    def _item_space(self, space: GymSpace, name: str) -> "Space":
        name = f"{name}.item" if _kind_of(space, COLLECTION_TYPES) else name
        item = Space(space, name, **self._settings, is_item=True)
        self.ignored |= item.ignored
        return item

    def _fixed_set(self, path: str, fields: Collection[str]) -> FixedSet:
        members = [leaf for leaf in self.leaves if paths.is_named(fields, leaf.name)]
        for field in fields:
            if not any(paths.covers(field, leaf.name) for leaf in members):
                hint = suggest(field, [paths.short(leaf.name) for leaf in self.leaves])
                raise TropismError(f"sets names {field!r}, which is not in {self.name}. {hint}")
        for leaf in members:
            if sum(paths.is_named(other, leaf.name) for other in self._sets.values()) > 1:
                raise TropismError(f"{leaf.name} is in two sets. Leave it in one of them.")
        parts = {paths.short(leaf.name): one_item(leaf.name, leaf.space) for leaf in members}
        item = self._item_space(spaces.Dict(parts) if self.nested else parts[self.name], self.name)
        name = path if path.partition(".")[0] == self.name else f"{self.name}.{path}"
        ordered = any(paths.find(x, [name]) for x in self._settings["ordered"])
        return FixedSet(name, item, ordered, members)

    @property
    def reading(self) -> dict[str, Any]:
        """The settings with which another `Network` reads this space in the same way."""
        codes = tuple(leaf.name for leaf in self.all_leaves if leaf.holds_codes)
        return {**self._settings, "ignore": tuple(self.ignored), "codes": codes, "sets": self._sets}

    def read_as(self, *, sets: Mapping[str, Collection[str]], **settings: Any) -> "Space":
        """Return the same space with these settings for reading it."""
        same = (settings, sets) == (self._settings, self._sets)
        space = self if same else Space(self.gymnasium, self.name, **settings, sets=sets)
        space.require_paths("ignore", settings["ignore"])
        return space

    def with_added(self, added: Mapping[str, GymSpace]) -> "Space":
        if added == self._added:
            return self
        return Space(self.gymnasium, self.name, **self._settings, sets=self._sets, added=added)

    @functools.cached_property
    def for_policy(self) -> "Space":
        """The space that a policy reads, which ignores the fields that are only for critics."""
        hidden = self._settings["critic_only"]
        added = {name: x for name, x in self._added.items() if name != STATE}
        if not hidden:
            return self.with_added(added)
        ignore = *self._settings["ignore"], *hidden
        settings = {**self._settings, "ignore": ignore, "critic_only": ()}
        settings["ordered"] = [x for x in settings["ordered"] if not self._is_hidden(x)]
        sets = {k: [x for x in xs if not self._is_hidden(x)] for k, xs in self._sets.items()}
        sets = {name: fields for name, fields in sets.items() if fields}
        return Space(self.gymnasium, self.name, **settings, sets=sets, added=added)

    def _is_hidden(self, path: str) -> bool:
        name = path if path.partition(".")[0] == self.name else f"{self.name}.{path}"
        return self._names("critic_only", name)

    def without_added(self, name: str) -> "Space":
        return self.with_added({key: x for key, x in self._added.items() if key != name})

    @property
    def given(self) -> tuple[Leaf, ...]:
        """The leaves that the environment gives."""
        return self.leaves[: len(self.leaves) - len(self.added)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.gymnasium})"

    def split(self, value: Any) -> list[Any]:
        """Split a user's nested value into its unchecked parts, in the order of `leaves`."""
        parts: list[Any] = []
        if not nesting.try_fast_split(self._nesting, value, parts):
            parts = list(nesting.split(self.tree, value, self.name, ("observation", MASK_KEY)))
        return parts + self._placeholders if self.added else parts

    @functools.cached_property
    def packs(self) -> tuple[Pack, ...]:
        """The arrays of a fixed size that store an observation. With few leaves, each has one."""
        return packs_of(self.leaves)

    @functools.cached_property
    def layout(self) -> Layout:
        """The places of the leaves in the arrays of the `packs`. Each table is an array too."""
        places: dict[str, Place] = {}
        for one in self.packs:
            tail = one.leaf.stored_shape[len(one.leaf.shape) :]
            places |= places_of({leaf.name: leaf.shape for leaf in one.members}, tail)
        return Layout([*(x.name for x in self.leaves if not x.tables), *self.tables], places)

    @functools.cached_property
    def array_names(self) -> list[str]:
        return [*(one.leaf.name for one in self.packs), *self.tables]

    def fields(self, arrays: Sequence[Any]) -> Mapping[str, Any]:
        """Return stored values by name, given one array for each pack and then each table."""
        return self.layout.fields(dict(zip(self.array_names, arrays, strict=True)))

    def arrays(self, fields: Mapping[str, Any]) -> list[Any]:
        """Return one array for each pack and then each table, given stored values by name."""
        arrays = pack(fields, self.layout)
        return [arrays[name] for name in self.array_names]

    def packed(self, fields: Mapping[str, Any]) -> Iterator[tuple[Pack, Any]]:
        """Yield each pack of `plain` leaves, with its array."""
        pairs = zip(self.packs, self.arrays(fields), strict=False)
        return ((one, array) for one, array in pairs if not one.leaf.in_set)

    def read(self, value: Any) -> list[HostArray]:
        """Validate a user's value, and return its `arrays`. Tables have no padding."""
        if not (self.nested or self.tables or self.added):
            return [self.leaves[0].read(value)]
        parts = self.split(value)
        try:
            arrays = [one.read(parts) for one in self.packs]
        except TropismError:
            for leaf, part in zip(self.leaves, parts, strict=True):
                leaf.read(part)  # Its error names the field.
            raise
        for leaf, part in zip(self.leaves, parts, strict=True) if self.tables else ():
            arrays += leaf.read(part) if leaf.tables else []
        return arrays

    def counts(self, arrays: Sequence[Any]) -> dict[str, int]:
        """Return the number of items in each set, given the result of `read`."""
        rows = zip(self.tables, arrays[len(self.packs) :], strict=True)
        return {name: len(x) for name, x in rows} | {x.name: x.count for x in self.fixed_sets}

    def join(self, parts: Iterable[Any]) -> Any:
        """Nest one part for each leaf into a value. This is the inverse of `split`."""
        return nesting.join(self.tree, dict(zip(self.leaves, parts, strict=True)))

    def zeros(self, *batch: int, xp: Any = np) -> Mapping[str, Any]:
        """Allocate zeros for a batch of values in their stored form, in which sets are empty."""
        kinds: list[Any] = [(one.leaf.stored_shape, one.leaf.storage) for one in self.packs]
        kinds += [((capacity_for(x, 0), x.width), np.float32) for x in self.tables.values()]
        return self.fields([xp.zeros((*batch, *shape), dtype) for shape, dtype in kinds])

    def to_json(self) -> dict[str, Any]:
        return _to_json(self.tree)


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
        elif kind := _kind_of(part, COLLECTION_TYPES):
            pending += [(child, depth + 1) for child in kind.inner_spaces(part)]
        elif kind := _kind_of(part, LEAF_TYPES):
            size += kind.count(part)
        require_size(name, size)


def require_size(name: str, count: int) -> None:
    remedy = "Scale images down, and split a large choice into several."
    limits.require_at_most(f"Numbers and options in {name}", count, limits.NUMBERS, remedy)


def _to_json(node: Node) -> dict[str, Any]:
    if node is None:
        return {"type": "Ignored"}
    if isinstance(node, Leaf):
        return node.to_json()
    if isinstance(node, nesting.Elements):
        return node.whole.to_json()
    if isinstance(node, dict):
        return {"type": "Dict", "items": [[key, _to_json(child)] for key, child in node.items()]}
    return {"type": "Tuple", "items": [_to_json(child) for child in node]}
