"""The types of the settings that map paths to values, such as `Network.missing` and `limits`."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import pydantic

from tropism.utils import limits


class ByPath(Mapping[str, Any]):
    """A hashable mapping from the paths of fields or of action parts."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})

    def __getitem__(self, path: str) -> Any:
        return self._values[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(self._values)


def _flatten(values: Any, expected: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted path and its value from nested dicts, as a TOML file gives them."""
    if not isinstance(values, Mapping) or prefix.count(".") > limits.NESTING:
        raise ValueError(f"should be a dict of {expected}")
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, expected, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read_missing(given: Any) -> ByPath:
    """Read each field's code for "no reading". None means only NaN."""
    codes = {}
    for path, code in _flatten(given or {}, 'fields and their codes, such as {"flow": -9999}'):
        try:
            number = math.nan if code is None else float(code)
        except (OverflowError, TypeError, ValueError):
            raise ValueError(f"should give one number for {path}") from None
        codes[path] = number if math.isfinite(number) else None
    return ByPath(codes)


def _read_sets(given: Any) -> ByPath:
    """Read the fields of each set. A path alone is a set of that name."""
    given = [given] if isinstance(given, str) else given
    if isinstance(given, list | tuple) and all(isinstance(path, str) for path in given):
        given = {path: path for path in given}
    sets, expected = {}, 'sets and their fields, as in {"jobs": ("size", "due")}'
    for name, fields in _flatten(given or {}, expected):
        paths = [x.strip() for x in fields.split(",")] if isinstance(fields, str) else fields
        if not (isinstance(paths, list | tuple | set) and paths):
            raise ValueError(f"should give the paths of the fields of {name}")
        sets[name] = tuple(sorted(map(str, paths)))
    return ByPath(sets)


def _read_pointers(given: Any) -> ByPath:
    """Read the set of each action part. A tuple has one, or None, for each element of the part."""
    pointers = dict[str, str]()
    for path, target in _flatten(given or {}, 'action parts and sets, as in {"action": "jobs"}'):
        if isinstance(target, list | tuple):
            pointers |= {f"{path}.{i}": str(x) for i, x in enumerate(target) if x is not None}
        elif isinstance(target, str | int):
            pointers[path] = str(target)
        else:
            raise ValueError(f"should give the path of a set for {path}")
    return ByPath(pointers)


def _read_numbers(given: Any) -> ByPath:
    numbers = {}
    for path, value in _flatten(given or {}, 'names and numbers, such as {"cost": 6.0}'):
        try:
            numbers[path] = float(value)
        except (OverflowError, TypeError, ValueError):
            numbers[path] = math.nan
        if not math.isfinite(numbers[path]):
            raise ValueError(f"should give one finite number for {path}")
    return ByPath(numbers)


def _read_changes(given: Any) -> Any:
    """Read a positive number, a list of them, or a dict of either."""
    if isinstance(given, Mapping):
        changes = {path: _read_changes(x) for path, x in _flatten(given, "numbers")}
        return ByPath(changes) if changes else None
    try:
        values = np.array(given, float)
    except (OverflowError, TypeError, ValueError):
        values = np.array(math.nan)
    if isinstance(given, bool) or not (values.size and np.all((values > 0) & (values < math.inf))):
        raise ValueError("should be a positive number, a list of them, or a dict by action part")
    return tuple(values.ravel().tolist()) if values.ndim else values.item()


Changes = Annotated[Any, pydantic.PlainValidator(lambda x: x if x is None else _read_changes(x))]
Numbers = Annotated[Mapping[str, Any], pydantic.PlainValidator(_read_numbers)]
MissingCodes = Annotated[Mapping[str, Any], pydantic.PlainValidator(_read_missing)]
Sets = Annotated[Mapping[str, Any] | tuple[str, ...] | str, pydantic.PlainValidator(_read_sets)]
Pointers = Annotated[Mapping[str, Any], pydantic.PlainValidator(_read_pointers)]
