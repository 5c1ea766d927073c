"""Converts Tensorforce's state and action specifications, and their values, to Gymnasium's."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tropism.compat.tensorforce.arguments import Arguments, from_file
from tropism.utils.errors import TropismError

Flat = dict[str, Any]
"""A flat dict of values, with keys such as `inner/day`."""

_KINDS = {"b": "bool", "i": "int", "u": "int", "f": "float"}


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, x in tree.items():
        flat |= _flatten(x, f"{prefix}{key}/") if isinstance(x, Mapping) else {f"{prefix}{key}": x}
    return flat


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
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
    def read(cls, name: str, arguments: Mapping[str, Any]) -> "Field":
        spec = Arguments(f"The specification of {name}", arguments)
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
                f"and num_values, got {dict(arguments)!r}."
            ) from None

    @property
    def space(self) -> spaces.Space[Any]:
        if self.type == "bool":
            return spaces.MultiBinary(self.shape) if self.shape else spaces.Discrete(2)
        if self.type == "int" and self.num_values:
            counts = np.full(self.shape, self.num_values)
            return spaces.MultiDiscrete(counts) if self.shape else spaces.Discrete(self.num_values)
        bounds = zip((self.min_value, self.max_value), (-np.inf, np.inf), strict=True)
        low, high = (np.full(self.shape, end if x is None else x, np.float32) for x, end in bounds)
        return spaces.Box(low, high, self.shape)

    def cast(self, value: Any) -> Any:
        """Convert to the field's dtype. A scalar becomes a Python number, as in Tensorforce."""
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
    """The specification of the states or actions. A single field is named `state` or `action`."""

    def __init__(self, name: str, spec: Any) -> None:
        fields = dict(_fields(name, from_file(spec)))
        self.name, self.single = name, name in fields
        self.fields = {key.removeprefix(f"{name}/"): field for key, field in fields.items()}
        try:
            self.space = _space(self.unflatten({key: x.space for key, x in self.fields.items()}))
        except (AssertionError, ValueError) as error:
            raise TropismError(f"The specification of the {name}s is invalid: {error}") from None

    def to_json(self) -> Any:
        return self.unflatten({name: dataclasses.asdict(x) for name, x in self.fields.items()})

    def flatten(self, value: Any) -> Flat:
        return _flatten(value) if isinstance(value, Mapping) else {self.name: value}

    def unflatten(self, flat: Flat) -> Any:
        """Nest the specified fields of a flat dict, and drop other entries such as masks."""
        for name in self.fields.keys() - flat.keys():
            raise TropismError(f"The {self.name}s lack {name!r}. They have {list(flat)}.")
        return flat[self.name] if self.single else _nest({x: flat[x] for x in self.fields})

    def cast(self, value: Any) -> Any:
        flat = self.flatten(value)
        return self.unflatten({k: x.cast(flat[k]) for k, x in self.fields.items() if k in flat})

    def unstack(self, values: Any) -> list[Flat] | None:
        """Split a batch (a list, or fields with a leading axis). Return None for one value."""
        if isinstance(values, Sequence) and values and isinstance(values[0], Mapping):
            return list(map(self.flatten, values))
        flat, (name, field) = self.flatten(values), next(iter(self.fields.items()))
        if name not in flat or np.ndim(flat[name]) != len(field.shape) + 1:
            return None
        return [dict(zip(flat, item, strict=True)) for item in zip(*flat.values(), strict=True)]

    def stack(self, values: Sequence[Any]) -> Any:
        items = list(map(self.flatten, values))
        return self.unflatten({name: np.array([x[name] for x in items]) for name in self.fields})


def _space(tree: Any) -> spaces.Space[Any]:
    return spaces.Dict({k: _space(x) for k, x in tree.items()}) if type(tree) is dict else tree


class Interface:
    """The state and action specifications, and the action masks that are passed in the states."""

    def __init__(self, states: Any, actions: Any, *, masking: bool = True) -> None:
        self.states, self.actions = Spec("state", states), Spec("action", actions)
        discrete = [name for name, x in self.actions.fields.items() if x.type == "int"]
        for name in [name for name in discrete if not self.actions.fields[name].num_values]:
            raise TropismError(f"The action {name!r} is an int, so it needs num_values.")
        self._masks = {f"{name}_mask": name for name in discrete if masking}
        self.masked: set[str] = set()
        """The names of the actions for which a mask has been seen."""

    def observation(self, flat: Flat) -> Any:
        """Return the states without their masks, and record which actions have one."""
        for name in flat.keys() - self.states.fields.keys():
            if name not in self._masks:
                raise TropismError(
                    f"The states hold {name!r}, which is neither specified nor the mask of an int "
                    f"action. Expected: {', '.join([*self.states.fields, *self._masks])}."
                )
            self.masked.add(self._masks[name])
        return self.states.unflatten(flat)

    def mask(self, flat: Flat) -> Any:
        """Return the masks, all True where one is missing. Call after `observation`."""
        parts = {}
        for name in self.masked:
            field = self.actions.fields[name]
            legal = np.ones((*field.shape, field.num_values or 0), bool)
            parts[name] = flat.get(f"{name}_mask", legal)
        return parts.get("action") if self.actions.single else _nest(parts) or None
