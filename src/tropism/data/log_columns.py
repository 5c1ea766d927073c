"""Matches the columns of a log to the fields of a space."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tropism.spaces import nesting, paths
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import MASK_KEY, Space
from tropism.utils.errors import TropismError

_UNIT = re.compile(r"\s*(\([^()]*\)|\[(?!\d+\])[^][]*\])\s*$")


class Row(dict[str, Any]):
    """A step's observation or action, by the names that were given to `read_log`."""

    __slots__ = ("number",)
    number: int
    """The row's number in the log."""


def fold(name: Any) -> str:
    """Return a name without the differences that typing makes: of case, and of separators."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return re.sub(r"[\s_.-]+", "_", text.strip()).strip("_")


def without_unit(name: Any) -> str:
    return fold(_UNIT.sub("", str(name)))


def matching(name: str, known: Iterable[Any]) -> list[int]:
    """Return the places of the names that best match: exactly, folded, or without a unit."""
    known = list(known)
    for form, wanted in ((str, name), (fold, fold(name)), (without_unit, fold(name))):
        if places := [i for i, x in enumerate(known) if form(x) == wanted]:
            return places
    return []


def binder(space: Space, example: Row, *, needs_mask: bool) -> Callable[[Row], Any]:
    """Return a function from such a row to a value of the space.

    A space without names takes the columns in their order. Unless `needs_mask`, an observed
    action mask that the log lacks allows every action.
    """
    leaves: Sequence[Leaf] = getattr(space, "parts", space.given)
    if sets := [leaf.name for leaf in leaves if leaf.tables]:
        raise TropismError(f"{sets[0]} varies in size, so the columns of a log cannot fill it.")
    sizes = [np.size(x) for x in example.values()]
    spans = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    places: dict[Leaf, Any] = {}
    if not isinstance(space.tree, dict):
        if sum(sizes) != (needed := sum(leaf.size for leaf in leaves)):
            raise TropismError(
                f"The {space.name} has {needed} numbers, but the log gives {sum(sizes)}: "
                f"{', '.join(example)}. Name one column for each, in their order."
            )
        ends = np.cumsum([leaf.size for leaf in leaves])[:-1]
        places = dict(zip(leaves, np.split(np.arange(needed), ends), strict=True))
    for leaf in () if places else leaves:
        found = [x for i in _columns_of(leaf, leaves, list(example)) for x in spans[i]]
        optional = not needs_mask and paths.covers(MASK_KEY, leaf.name)
        if len(found) != leaf.size and (found or not optional):
            name = paths.short(leaf.name)
            raise TropismError(
                f"{leaf.name} has {leaf.size} numbers, but the log gives {len(found)} for it among "
                f"{', '.join(example)}. Tell read_log which columns hold it, as in "
                f"{space.name}s={{{name!r}: {'[...]' if leaf.size > 1 else '...'}}}."
            )
        places[leaf] = np.array(found or [-1] * leaf.size)
    used = {int(i) for x in places.values() for i in x}
    unused = [name for name, x in zip(example, spans, strict=True) if x[0] not in used]
    if unused and not space.observed:
        raise TropismError(f"The log's {unused[0]!r} is no part of the action {space.gymnasium}.")

    def bind(row: Row) -> Any:
        values = np.hstack([*map(row.__getitem__, example), 1.0])
        parts = {leaf: values[i].reshape(leaf.shape) for leaf, i in places.items()}
        return nesting.join(space.tree, {leaf: _typed(leaf, x) for leaf, x in parts.items()})

    return bind


def _typed(leaf: Leaf, value: Any) -> Any:
    """Give whole numbers the dtype of a space that is discrete. Others are refused later."""
    exact = leaf.dtype.kind != "f" and (abs(value) < 2**53).all()
    return (value.astype(np.int64) if exact and not (value % 1).any() else value)[()]


def _columns_of(leaf: Leaf, leaves: Sequence[Leaf], columns: list[str]) -> list[int]:
    """Find a field's column by its path or its own name, or else numbered ones: `x[0]`, `x_1`."""
    names, own = [paths.short(leaf.name), leaf.name], leaf.name.rpartition(".")[2]
    names += [own] if sum(x.name.rpartition(".")[2] == own for x in leaves) == 1 else []
    others = {fold(paths.short(x.name)) for x in leaves}
    for name in names:
        if found := matching(name, columns):
            return found
        pattern, folded = re.escape(fold(name)) + r"_?\[?(\d+)\]?", map(without_unit, columns)
        matches = [(x not in others and re.fullmatch(pattern, x), i) for i, x in enumerate(folded)]
        if numbered := sorted((int(x[1]), i) for x, i in matches if x):
            return [i for _, i in numbered]
    return []
