"""The leaves for Gymnasium's `Sequence`, `Text`, `Graph` and `OneOf`, stored as tables."""

import copy
import functools
import operator
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tropism.core.types import AnyArray
from tropism.spaces.discrete import is_integer_between
from tropism.spaces.leaf import Leaf, all_true, as_numeric, is_sequence
from tropism.spaces.tables import Checks, Columns, Table
from tropism.utils.errors import TropismError

ItemReader = Callable[[spaces.Space[Any], str], Any]
"""A function that makes the `Space` of an item, given its Gymnasium space and its name."""


class CollectionLeaf(Leaf):
    """An observed value whose size varies. It has no array of its own, only `tables`."""

    requirement = "made of values that its space allows"

    def __init__(
        self, name: str, space: Any, read_item: ItemReader, *, inner: bool, ordered: bool
    ) -> None:
        """With `inner`, the value is a field of another set's items."""
        self.name, self.space = name, space
        self.shape, self.stored_shape, self.size = (), (), 0
        self._indices, self._ordered = ("owner",) if inner else (), ordered
        self.own_tables = self._make_tables(read_item)
        edges: Any = [table.edges for table in self.own_tables if table.edges]
        self.tables = tuple(inner for table in [*self.own_tables, *edges] for inner in table.tables)

    def _make_tables(self, read_item: ItemReader) -> tuple[Table, ...]:
        raise NotImplementedError

    @staticmethod
    def inner_spaces(space: Any) -> list[spaces.Space[Any]]:
        """Return the Gymnasium spaces that this kind of space is made of."""
        return []

    def read(self, value: Any) -> Any:
        return self.read_tables([value], None)

    def copy_value(self, value: Any) -> Any:
        return copy.deepcopy(value)

    def signature(self) -> Any:
        leaves = [(x.name, x.signature()) for table in self.tables for x in table.item.leaves]
        return type(self), leaves

    def _require_host(self, checks: Checks) -> None:
        if checks is not None:
            raise TropismError(
                f"{self.name} is a {type(self.space).__name__}, which a compiled environment "
                "cannot return, since JAX needs arrays of fixed shapes. Use a Dict of arrays."
            )


class SequenceLeaf(CollectionLeaf):
    """A `Sequence`, which is a set unless it is declared ordered."""

    space: spaces.Sequence

    @staticmethod
    def inner_spaces(space: Any) -> list[spaces.Space[Any]]:
        return [space.feature_space]

    def _make_tables(self, read_item: ItemReader) -> tuple[Table, ...]:
        item = read_item(self.space.feature_space, self.name)
        item.require_fields()
        return (Table(self.name, item, self._indices, ordered=self._ordered),)

    def read_tables(self, values: Sequence[Any], checks: Checks) -> list[AnyArray]:
        (table,) = self.own_tables
        return table.read([table.columns(x, stacked=self.space.stack) for x in values], checks)

    def to_json(self) -> dict[str, Any]:
        item = self.own_tables[0].item.to_json()
        return {"type": "Sequence", "stack": bool(self.space.stack), "items": [item]}

    def describe(self) -> str:
        return "ordered sequence" if self._ordered else "set"


class TextLeaf(CollectionLeaf):
    """A `Text`: an ordered sequence of indices into its sorted `characters`."""

    space: spaces.Text

    def _make_tables(self, read_item: ItemReader) -> tuple[Table, ...]:
        self.characters = "".join(sorted(self.space.character_set))
        self._index_of = {character: i for i, character in enumerate(self.characters)}
        item = read_item(spaces.Discrete(len(self.characters)), self.name)
        item.leaves[0].labels = self.characters
        return (Table(self.name, item, self._indices, ordered=True),)

    def read_tables(self, values: Sequence[Any], checks: Checks) -> list[AnyArray]:
        self._require_host(checks)
        return self.tables[0].read([(len(x), [x]) for x in map(self._encode, values)], checks)

    def _encode(self, text: Any) -> list[int]:
        if not isinstance(text, str):
            raise TropismError(f"{self.name} must be a string, got {reprlib.repr(text)}.")
        try:
            return [self._index_of[character] for character in text]
        except KeyError as error:
            raise TropismError(
                f"{self.name} is {reprlib.repr(text)}, but {error} is not among the characters of "
                "its space. Add it to the Text's charset."
            ) from None

    def to_json(self) -> dict[str, Any]:
        lengths = {name: int(getattr(self.space, name)) for name in ("min_length", "max_length")}
        return {"type": "Text", "charset": self.characters, **lengths}

    def signature(self) -> Any:
        return self.characters

    def describe(self) -> str:
        return f"text, from {len(self.characters)} different characters"


class GraphLeaf(CollectionLeaf):
    """A `Graph`: a set of nodes, and a set of directed edges between them."""

    space: spaces.Graph

    @staticmethod
    def inner_spaces(space: Any) -> list[spaces.Space[Any]]:
        return [x for x in (space.node_space, space.edge_space) if x is not None]

    def _make_tables(self, read_item: ItemReader) -> tuple[Table, ...]:
        node = read_item(self.space.node_space, f"{self.name}.nodes")
        node.require_fields()
        name, edge_space = f"{self.name}.edges", self.space.edge_space
        edge = read_item(spaces.Dict() if edge_space is None else edge_space, name)
        nodes = Table(self.name, node, self._indices, ordered=False)
        nodes.edges = self._edges = Table(name, edge, ("source", "target"), ordered=False)
        return (nodes,)

    def read_tables(self, values: Sequence[Any], checks: Checks) -> list[AnyArray]:
        xp: Any = np if checks is None else jnp
        nodes, edges, links, first_node = [], list[Columns](), [xp.zeros((0, 2))], 0
        for node_values, edge_values, edge_links in map(self._split, values):
            nodes.append(self.tables[0].columns(node_values, stacked=True))
            links.append(first_node + self._read_links(edge_links, nodes[-1][0], checks))
            first_node, count = first_node + nodes[-1][0], len(links[-1])
            if edge_links is None and edge_values is not None and len(edge_values):
                raise TropismError(
                    f"{self.name} has edges, which are their features, but no edge_links. Give "
                    "the pairs of node indices as edge_links."
                )
            if not self._edges.item.leaves:
                edges.append((count, ()))
                continue
            given = () if edge_values is None else edge_values
            edges.append(self._edges.columns(given, stacked=True))
            if edges[-1][0] != count:
                raise TropismError(f"{self.name} has {edges[-1][0]} edges, but {count} edge_links.")
        ends = list(xp.concatenate(links).T)
        return self.tables[0].read(nodes, checks) + self._edges.read(edges, checks, ends)

    def _split(self, value: Any) -> Sequence[Any]:
        names = spaces.GraphInstance._fields
        if hasattr(value, "keys") and "nodes" in value and value.keys() <= {*names}:
            return [value.get(name) for name in names]
        if isinstance(value, tuple) and len(value) == 3:
            return value
        raise TropismError(
            f"{self.name} must be a GraphInstance(nodes, edges, edge_links), or a dict with those "
            f"keys, got {reprlib.repr(value)}."
        )

    def _read_links(self, value: Any, nodes: int, checks: Checks) -> AnyArray:
        name, xp = f"{self.name}.edge_links", np if checks is None else jnp
        links = as_numeric(name, () if value is None else value, xp)
        if not links.size:
            return links.reshape(0, 2)
        if links.shape[1:] != (2,):
            raise TropismError(
                f"{name} needs a row of two node indices for each edge, got shape {links.shape}."
            )
        valid = is_integer_between(links, 0, nodes - 1)
        if checks is not None:
            checks.append(jnp.all(valid))
        elif not all_true(valid):
            raise TropismError(f"{name} holds {links[~valid][0]}, but there are {nodes} nodes.")
        return links.astype(np.int32)

    def to_json(self) -> dict[str, Any]:
        tables = [self.tables[0], self._edges][: len(self.inner_spaces(self.space))]
        return {"type": "Graph", "items": [table.item.to_json() for table in tables]}

    def describe(self) -> str:
        return "graph"


class OneOfLeaf(CollectionLeaf):
    """A `OneOf`. Each alternative is a set that holds the value if it is chosen, or nothing."""

    space: "spaces.OneOf[Any]"  # It is not generic in Gymnasium 1.1.

    @staticmethod
    def inner_spaces(space: Any) -> list[spaces.Space[Any]]:
        return list(space.spaces)

    def _make_tables(self, read_item: ItemReader) -> tuple[Table, ...]:
        named = {f"{self.name}.{i}": space for i, space in enumerate(self.space.spaces)}
        make = functools.partial(Table, indices=self._indices, ordered=False, single=True)
        return tuple(make(name, read_item(space, name)) for name, space in named.items())

    def read_tables(self, values: Sequence[Any], checks: Checks) -> list[AnyArray]:
        self._require_host(checks)
        chosen, arrays = list(map(self._choice, values)), []
        for i, table in enumerate(self.own_tables):
            items = ([x[1]] if index == i else [] for index, x in zip(chosen, values, strict=True))
            arrays += table.read([table.columns(x, stacked=False) for x in items], checks)
        return arrays

    def _choice(self, value: Any) -> int:
        count = len(self.own_tables)
        is_pair = is_sequence(value) and len(value) == 2 and hasattr(value[0], "__index__")
        if not (is_pair and 0 <= (index := operator.index(value[0])) < count):
            raise TropismError(
                f"{self.name} must be a pair of an index from 0 to {count - 1} and a value of "
                f"that alternative, got {reprlib.repr(value)}."
            )
        return index

    def to_json(self) -> dict[str, Any]:
        return {"type": "OneOf", "items": [table.item.to_json() for table in self.own_tables]}

    def describe(self) -> str:
        return f"one of {len(self.own_tables)} alternatives"
