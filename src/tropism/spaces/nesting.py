"""Splitting and joining of values that are nested in dicts and tuples, as their space is."""

import dataclasses
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tropism.spaces.leaf import Leaf, array_module, is_sequence
from tropism.spaces.teams import NOT_PETTINGZOO
from tropism.utils.errors import TropismError

_Node = Leaf | dict[Any, Any] | tuple[Any, ...] | None
"""None stands for an ignored field, which may hold anything or be absent."""


class Elements(tuple[Any, ...]):
    """A `MultiDiscrete` as a leaf for each element, so that settings can name them."""

    whole: Leaf

    def __new__(cls, leaves: Iterable[Any], whole: Leaf | None = None) -> "Elements":
        return super().__new__(cls, leaves)

    def __init__(self, leaves: Iterable[Any], whole: Leaf) -> None:
        self.whole = whole


def leaves_of(node: _Node) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    elif node is not None:
        children = [node[key] for key in sorted(node, key=str)] if isinstance(node, dict) else node
        for child in children:
            yield from leaves_of(child)


def layout_of(node: _Node) -> Any:
    """Precompute for `try_fast_split` a node's type, its size, and how to get its children.

    The last item is the children's layouts, or None if they are all leaves.
    """
    if node is None or isinstance(node, Leaf):
        return None
    keys: Any = sorted(node, key=str) if isinstance(node, dict) else range(len(node))
    if not keys or any(node[key] is None for key in keys):
        return None, 0, None, None  # No value has this type, so `split` is used.
    inner = [layout_of(node[key]) for key in keys]
    # With a single key, the getter would not return a tuple.
    return type(node), len(keys), operator.itemgetter(*keys, keys[0]), inner if any(inner) else None


def try_fast_split(layout: Any, value: Any, parts: list[Any]) -> bool:
    """Append the value's parts to `parts`, at a fraction of the cost of `split`.

    Return False unless the value has exactly the container types and keys of its space.
    """
    if layout is None or type(value) is not layout[0] or len(value) != layout[1]:
        return False
    try:
        children = layout[2](value)[:-1]
    except KeyError:
        return False
    if layout[3] is None:
        parts += children
        return True
    for inner, child in zip(layout[3], children, strict=True):
        if inner is None:
            parts.append(child)
        elif not try_fast_split(inner, child, parts):
            return False
    return True


def split(node: _Node, value: Any, name: str, ignored: tuple[str, str]) -> Iterator[Any]:
    """Yield a value's part for each leaf. `ignored` is a dict's name and an extra key to allow."""
    if isinstance(node, Leaf):
        yield value
    elif isinstance(node, dict):
        value = as_dict(value)
        if not isinstance(value, Mapping) or value.keys() != node.keys():
            _check_keys(node, value, name, ignored)
        for key in sorted(node, key=str):
            yield from split(node[key], value.get(key), f"{name}.{key}", ignored)
    elif node is not None:
        if not is_sequence(value) or len(value) != len(node):
            raise TropismError(f"{name} must be a tuple of {len(node)}, got {reprlib.repr(value)}.")
        for i, (child, part) in enumerate(zip(node, value, strict=True)):
            yield from split(child, part, f"{name}.{i}", ignored)


def as_dict(value: Any) -> Any:
    """Convert a row of a table, a named tuple or a dataclass to a dict. Leave other values."""
    if hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _check_keys(node: dict[Any, _Node], value: Any, name: str, ignored: tuple[str, str]) -> None:
    if not isinstance(value, Mapping):
        raise TropismError(f"{name} must be a dict of {list(node)}, got {reprlib.repr(value)}.")
    for key in node:
        if key not in value and node[key] is not None:
            if value and all(isinstance(x, Mapping) and key in x for x in value.values()):
                raise TropismError(f"{name} has an entry for each of {[*value]}. {NOT_PETTINGZOO}")
            raise TropismError(f"{name}.{key} is missing. Return it, or remove it from the space.")
    for key in value:
        if key not in node and (name, key) != ignored:
            raise TropismError(f"{name}.{key} is not in the space. Declare it, or leave it out.")


def join(node: _Node, parts: Mapping[Leaf, Any]) -> Any:
    if isinstance(node, Leaf):
        return parts[node]
    if isinstance(node, dict):
        return {key: join(child, parts) for key, child in node.items() if child is not None}
    if isinstance(node, Elements):
        values = [parts[leaf] for leaf in node]
        xp = array_module(values[0])
        return xp.array(values, node.whole.dtype if xp is np else None)
    return None if node is None else tuple(join(child, parts) for child in node)


def innermost(value: Any) -> Iterator[Any]:
    """Yield the innermost sequences of a nested one."""
    if is_sequence(value) and len(value) and is_sequence(value[0]):
        for part in value:
            yield from innermost(part)
    else:
        yield value
