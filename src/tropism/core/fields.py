"""Named arrays that are packed into a few larger ones, so that no cost grows with their number."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from tropism.core.pytrees import consecutive, take
from tropism.core.types import AnyArray

Shape = tuple[int, ...]


class Place(NamedTuple):
    """A field's elements `start:stop` in the packed array of shape `[*batch, elements, *tail]`."""

    array: str
    start: int
    stop: int
    shape: Shape
    tail: Shape


class Layout:
    """The names of all fields, and the places of those that share an array. It is immutable."""

    def __init__(self, names: Iterable[str], places: Mapping[str, Place]) -> None:
        self.names, self.places = tuple(names), dict(places)
        self._hash = hash((self.names, tuple(self.places.items())))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and vars(self) == vars(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.names, self.places)  # The hash of a string differs between processes.

    def fields(self, arrays: dict[str, Any]) -> Mapping[str, Any]:
        """Return the fields in these arrays: a `Fields`, or the dict itself if none is shared."""
        return Fields(arrays, self) if self.places else arrays


def places_of(shapes: Mapping[str, Shape], tail: Shape = ()) -> dict[str, Place]:
    """Place fields end to end in an array that has the name of the first. One needs no place."""
    if len(shapes) < 2:
        return {}
    array, pieces = next(iter(shapes)), consecutive(map(math.prod, shapes.values()))
    pairs = zip(shapes.items(), pieces, strict=True)
    return {name: Place(array, at.start, at.stop, shape, tail) for (name, shape), at in pairs}


@jax.tree_util.register_pytree_node_class
class Fields(Mapping[str, Any]):
    """Fields by name, whose pytree leaves are the packed arrays. In NumPy a field is a view.

    A saved file holds the arrays of `tree()`, and so does not depend on the packing.
    """

    def __init__(self, arrays: dict[str, Any], layout: Layout) -> None:
        self.arrays, self.layout = arrays, layout

    def tree_flatten(self) -> tuple[tuple[Any], Layout]:
        return (self.arrays,), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: tuple[Any]) -> Self:
        return cls(children[0], layout)

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.names)

    def __len__(self) -> int:
        return len(self.layout.names)

    def __getitem__(self, name: str) -> Any:
        if (place := self.layout.places.get(name)) is None:
            return self.arrays[name]
        array = self.arrays[place.array]
        batch = array.shape[: array.ndim - 1 - len(place.tail)]
        piece = array[(*[slice(None)] * len(batch), slice(place.start, place.stop))]
        return piece.reshape(batch + place.shape + place.tail)

    def tree(self) -> dict[str, Any]:
        return dict(self)


def pack(fields: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """Return the arrays that hold the fields in this layout, whichever one they have now."""
    if isinstance(fields, Fields) and fields.layout == layout:
        return fields.arrays
    parts: dict[str, list[Any]] = {}
    axes = {}
    for name, place in layout.places.items():
        x = fields[name]
        axis = axes[place.array] = x.ndim - len(place.shape) - len(place.tail)
        flat = x.reshape(*x.shape[:axis], place.stop - place.start, *place.tail)
        parts.setdefault(place.array, []).append(flat)
    arrays = {name: fields[name] for name in layout.names if name not in layout.places}
    for name, members in parts.items():
        on_host = all(isinstance(x, np.ndarray) for x in members)
        arrays[name] = (np if on_host else jnp).concatenate(members, axes[name])
    return arrays


def replace(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace fields that have an array of their own."""
    if isinstance(fields, Fields):
        return Fields({**fields.arrays, **changes}, fields.layout)
    return {**fields, **changes}


def concatenate(fields: Mapping[str, Any], names: Sequence[str], batch: Shape) -> AnyArray:
    """Join the named fields in that order as `[*batch, elements]`, without unpacking them."""
    if not isinstance(fields, Fields):
        return jnp.concatenate([fields[name].reshape(*batch, -1) for name in names], -1)
    places = [fields.layout.places.get(name) for name in names]
    keys = [place.array if place else name for name, place in zip(names, places, strict=True)]
    parts = {key: fields.arrays[key].reshape(*batch, -1) for key in dict.fromkeys(keys)}
    spans = dict(zip(parts, consecutive(x.shape[-1] for x in parts.values()), strict=True))
    index = [
        spans[key].start + np.arange(*(place[1:3] if place else [parts[key].shape[-1]]))
        for key, place in zip(keys, places, strict=True)
    ]
    return take(jnp.concatenate(list(parts.values()), -1), np.concatenate(index))
