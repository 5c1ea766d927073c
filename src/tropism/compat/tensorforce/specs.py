"""Tensorforce's specifications of states and actions, and its values, as Gymnasium's."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tropism.compat.tensorforce.arguments import Arguments, from_file
from tropism.utils.errors import TropismError

Flat = dict[str, Any]
"""Values by names such as `inner/day`."""

_KINDS = {"b": "bool", "i": "int", "u": "int", "f": "float"}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, x in tree.items():
        flat |= flatten(x, f"{prefix}{key}/") if isinstance(x, Mapping) else {f"{prefix}{key}": x}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = name.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return tree


@dataclasses.dataclass(frozen=True)
class Field:
    type: str
    shape: tuple[int, ...]
    num_values: int | None
    min_value: Any
    max_value: Any

    @classmethod
    def read(cls, name: str, given: Mapping[str, Any]) -> "Field":
        spec = Arguments(f"The specification of {name}", given)
        counts = [spec.take(key, None) for key in ("num_values", "num_states", "num_actions")]
        count, shape = next(filter(None, counts), None), spec.take("shape", ())
        kind = spec.take("type", "int" if count else "float")
        bounds = [np.asarray(spec.take(key, None)).tolist() for key in ("min_value", "max_value")]
        spec.finish()
        try:
            sizes = tuple(map(int, np.atleast_1d(shape)))
            return cls(_KINDS[np.dtype(kind).kind], sizes, count and int(count), *bounds)
        except (KeyError, TypeError, ValueError):
            raise TropismError(
                f"{name} needs a type of 'bool', 'int' or 'float', and whole numbers for its shape "
                f"and num_values, got {dict(given)!r}."
            ) from None

    @property
    def space(self) -> spaces.Space[Any]:
        if self.type == "bool":
            return spaces.MultiBinary(self.shape) if self.shape else spaces.Discrete(2)
        if self.type == "int" and self.num_values:
            counts = np.full(self.shape, self.num_values)
            return spaces.MultiDiscrete(counts) if self.shape else spaces.Discrete(self.num_values)
        ends = zip((self.min_value, self.max_value), (-np.inf, np.inf), strict=True)
        low, high = (np.full(self.shape, end if x is None else x, np.float32) for x, end in ends)
        return spaces.Box(low, high, self.shape)

    def typed(self, value: Any) -> Any:
        """As Tensorforce hands it out: a single number as Python's."""
        array = np.asarray(value, {"bool": bool, "int": np.int64, "float": np.float32}[self.type])
        return array if array.ndim else array.item()


def _fields(name: str, spec: Any) -> Iterator[tuple[str, Field]]:
    if not (isinstance(spec, Mapping) and spec):
        raise TropismError(f"{name} must be a dict such as dict(type='float', shape=3): {spec!r}.")
    if not all(isinstance(x, Mapping) for x in spec.values()):
        yield name, Field.read(name, spec)
        return
    for key, inner in spec.items():
        yield from _fields(f"{name}/{key}", inner)


class Spec:
    """Of the states or of the actions. A single field is called `state` or `action`."""

    def __init__(self, name: str, spec: Any) -> None:
        found = dict(_fields(name, from_file(spec)))
        self.name, self.single = name, name in found
        self.fields = {key.removeprefix(f"{name}/"): field for key, field in found.items()}
        try:
            self.space = _space(self.tree({key: x.space for key, x in self.fields.items()}))
        except (AssertionError, ValueError) as error:
            raise TropismError(f"The specification of the {name}s is unsound: {error}") from None

    def to_json(self) -> Any:
        return self.tree({name: dataclasses.asdict(x) for name, x in self.fields.items()})

    def flat(self, value: Any) -> Flat:
        return flatten(value) if isinstance(value, Mapping) else {self.name: value}

    def tree(self, flat: Flat) -> Any:
        """It leaves out what the specification lacks, such as masks."""
        for name in self.fields.keys() - flat.keys():
            raise TropismError(f"The {self.name}s lack {name!r}. They have {list(flat)}.")
        return flat[self.name] if self.single else nest({x: flat[x] for x in self.fields})

    def typed(self, value: Any) -> Any:
        flat = self.flat(value)
        return self.tree({k: x.typed(flat[k]) for k, x in self.fields.items() if k in flat})

    def rows(self, values: Any) -> list[Flat] | None:
        """A batch, as a list or with a first axis on each field, row by row. Otherwise None."""
        if isinstance(values, Sequence) and values and isinstance(values[0], Mapping):
            return list(map(self.flat, values))
        flat, (name, field) = self.flat(values), next(iter(self.fields.items()))
        if name not in flat or np.ndim(flat[name]) != len(field.shape) + 1:
            return None
        return [dict(zip(flat, row, strict=True)) for row in zip(*flat.values(), strict=True)]

    def stacked(self, values: Sequence[Any]) -> Any:
        rows = list(map(self.flat, values))
        return self.tree({name: np.array([row[name] for row in rows]) for name in self.fields})


def _space(tree: Any) -> spaces.Space[Any]:
    return spaces.Dict({k: _space(x) for k, x in tree.items()}) if type(tree) is dict else tree


class Interface:
    """Both specifications, and the masks that come among the states."""

    def __init__(self, states: Any, actions: Any, *, masking: bool = True) -> None:
        self.states, self.actions = Spec("state", states), Spec("action", actions)
        counted = [name for name, x in self.actions.fields.items() if x.type == "int"]
        for name in [name for name in counted if not self.actions.fields[name].num_values]:
            raise TropismError(f"The action {name!r} is an int, so it needs num_values.")
        self._masks = {f"{name}_mask": name for name in counted if masking}
        self.masked: set[str] = set()
        """The actions that have had a mask."""

    def observation(self, flat: Flat) -> Any:
        for name in flat.keys() - self.states.fields.keys():
            if name not in self._masks:
                raise TropismError(
                    f"The states hold {name!r}, which is neither specified nor the mask of an int "
                    f"action. Expected: {', '.join([*self.states.fields, *self._masks])}."
                )
            self.masked.add(self._masks[name])
        return self.states.tree(flat)

    def mask(self, flat: Flat) -> Any:
        """Call `observation` first. Where a mask is missing, every option is legal."""
        parts = {}
        for name in self.masked:
            field = self.actions.fields[name]
            legal = np.ones((*field.shape, field.num_values or 0), bool)
            parts[name] = flat.get(f"{name}_mask", legal)
        return parts.get("action") if self.actions.single else nest(parts) or None
