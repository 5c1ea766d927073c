"""Validation of users' named arrays, and their layout as padded sequences."""

import dataclasses
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from tropism.core.types import HostArray
from tropism.spaces.box import needs_two_floats
from tropism.spaces.leaf import LARGEST
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError, suggest, warn

Arrays = dict[str, HostArray]

_LARGE = 256
FEW_LABELS = 10
"""Up to this many different numbers are accepted as labels without a warning."""
_NUMERIC = re.compile(r"\s*[-+\u2212$€£]?\s?[.,]?\d[\d.,' \u00a0]*(e[-+]?\d+)?\s*[%$€£]?\s*", re.I)


def named_arrays(data: Any, name: str) -> Arrays:
    """Return an array under `name`, or those of a dict or a data frame under `name.key`."""
    arrays = dict(_iter_arrays(data, name))
    if not arrays:
        raise TropismError(f"There is no {name}. Give an array, or a dict of arrays.")
    return arrays


def _iter_arrays(data: Any, name: str) -> Iterator[tuple[str, HostArray]]:
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        keys = Counter(list(getattr(data, "columns", data)))
        if duplicates := [key for key, count in keys.items() if count > 1]:
            raise TropismError(f"Two columns of {name} are called {duplicates[0]!r}. Rename one.")
        for key in keys:
            yield from _iter_arrays(data[key], f"{name}.{key}")
        return
    try:
        array = np.asarray(data)
        array = _from_objects(name, array) if array.dtype.kind in "OST" and array.ndim else array
    except ValueError:
        raise TropismError(
            f"The rows of {name} differ in length. Pad them to one length, and give lengths."
        ) from None
    if not array.ndim or not array.size:
        raise TropismError(f"{name} needs a row for each example, got shape {array.shape}.")
    if array.dtype.kind not in "biufU":
        raise TropismError(f"{name} holds {array.dtype}. Turn it into numbers or text.")
    yield name, array


def _from_objects(name: str, array: HostArray) -> HostArray:
    """Convert an array of Python objects to an array of text or of numbers."""
    is_text = [isinstance(x, str | bytes) for x in array.flat]
    mostly_text = 2 * sum(is_text) >= len(is_text)  # The error names a cell of the rarer kind.
    for i, x in enumerate(array.flat):
        if is_text[i] != mostly_text:
            raise TropismError(
                f"{name} must be all numbers or all text, with no value missing, but has {x!r} at "
                f"row {i * len(array) // array.size}."
            )
    cells = [np.nan if x is None else x for x in array.flat]
    return np.array(cells, str if mostly_text else None).reshape(*array.shape, *np.shape(cells[0]))


def require_names(arrays: Arrays, expected: Any) -> None:
    """Raise an error if an expected array is absent. Extra arrays are allowed."""
    for name in expected:
        if name not in arrays:
            raise TropismError(f"{name} is missing. The model was fitted with {list(expected)}.")


def valid_steps(inputs: Arrays, lengths: Any) -> HostArray:
    """Return `[N, T]` flags for the steps that are not padding. Without lengths, T is 1."""
    name, first = next(iter(inputs.items()))
    if lengths is None:
        return np.ones((len(first), 1), bool)
    counts, longest = np.asarray(lengths), first.shape[1] if first.ndim > 1 else 0
    if counts.shape != (len(first),) or not np.isin(counts, np.arange(1, longest + 1)).all():
        raise TropismError(
            f"lengths must hold a whole number from 1 to {longest} for each of the {len(first)} "
            f"sequences in {name}, whose second axis is time. Got {reprlib.repr(lengths)}."
        )
    return np.arange(longest) < counts[:, None]


def unpad(
    name: str, array: HostArray, valid: HostArray, *, stepwise: bool, finite: bool = True
) -> HostArray:
    """Return the values along one batch axis, without the padding, which may hold anything."""
    prefix = valid.shape if stepwise else valid.shape[:1]
    if array.shape[: len(prefix)] != prefix:
        raise TropismError(f"{name} has shape {array.shape}, which should begin with {prefix}.")
    values = array[valid] if stepwise else array
    if finite and values.dtype.kind == "f" and not (good := abs(values) <= LARGEST).all():
        row = np.argwhere(~good)[0][0]
        place = "example {}, step {}".format(*np.argwhere(valid)[row]) if stepwise else f"row {row}"
        message = f"{name} is NaN, infinite or beyond ±{LARGEST:.0e} at {place}."
        if name.startswith("input"):
            path = name.removeprefix("input.")
            message += f' If that means "no reading", use Network(missing={{{path!r}: None}}).'
        raise TropismError(message)
    return values


def require_shape(name: str, values: HostArray, shape: tuple[int, ...]) -> HostArray:
    if values.shape[1:] != shape and not math.prod(values.shape[1:]) == math.prod(shape) == 1:
        raise TropismError(
            f"Each value of {name} has shape {values.shape[1:]}, but the model has {shape}."
        )
    return values.reshape(len(values), *shape)


def require_numbers(name: str, values: HostArray) -> HostArray:
    if values.dtype.kind == "U":
        raise TropismError(f"{name} must be numbers, got text such as {str(values.flat[0])!r}.")
    return values


def check_numeric_text(name: str, values: HostArray, label_advice: str) -> None:
    """Reject text that is mostly numbers, such as a CSV column with one malformed cell.

    Text that is all integers may be category codes, so it gives only a warning.
    """
    distinct = np.unique(values).tolist()
    count = sum(bool(_NUMERIC.fullmatch(x)) for x in distinct)
    if count <= max(FEW_LABELS, len(distinct) / 2):
        return
    remedy = f"Convert it to numbers, or if they are labels, {label_advice}."
    message = f"{name} is text, but holds {count} different numbers."
    if all(x.strip().isdigit() for x in distinct):
        warn(f"{message} They are taken as labels. {remedy}", stacklevel=4)
        return
    for i, x in enumerate(values.ravel().tolist()):
        try:
            float(x)
        except ValueError:
            row = i * len(values) // values.size
            raise TropismError(f"{message} At row {row}, {x!r} is not one. {remedy}") from None
    raise TropismError(f"{message} {remedy}")


def encode(name: str, values: HostArray, known: HostArray) -> HostArray:
    """Return each value's index among the known values, which are sorted."""
    if not (seen := np.isin(values, known)).all():
        value = values[~seen].flat[0].item()
        raise TropismError(f"{name} was never {value!r} in training. {suggest(value, known[:20])}")
    return np.searchsorted(known, values)


def pad(values: HostArray, where: HostArray) -> HostArray:
    """Scatter values to the true positions of `[N, T]` flags, with zeros elsewhere."""
    array = np.zeros((*where.shape, *values.shape[1:]), values.dtype)
    array[where] = values
    return array


def _box_space(name: str, values: HostArray) -> spaces.Box:
    """Return the space of a numeric column. Large values stay float64, to keep their precision."""
    shape = values.shape[1:]
    if values.dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    exact = spaces.Box(-np.inf, np.inf, shape, np.float64)
    if values.dtype.itemsize >= 4 and (abs(values) > _LARGE).any():
        if values.dtype != np.float32 and needs_two_floats(exact):
            return exact
        known = np.ma.masked_invalid(values.astype(float))
        if np.any((known.ptp(0) > 0) & (known.std(0) < 1e-6 * abs(known.mean(0)))):
            message = f"{name} varies too little for its size to show in float32."
            warn(f"{message} Subtract its mean.", stacklevel=4)
    return spaces.Box(-np.inf, np.inf, shape)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The layout of a model's inputs. Numbers are standardised, and text is categorical."""

    space: Space
    options: dict[str, HostArray]
    sequences: bool

    @classmethod
    def of(cls, data: Any, lengths: Any, missing: Mapping[str, float | None]) -> Self:
        arrays = named_arrays(data, "input")
        valid, options = valid_steps(arrays, lengths), Arrays()
        parts: dict[str, spaces.Space[Any]] = {}
        for name, array in arrays.items():
            values = unpad(name, array, valid, stepwise=lengths is not None, finite=False)
            key, shape = name.removeprefix("input."), values.shape[1:]
            if values.dtype.kind == "U":
                check_numeric_text(name, values, "put a letter before each")
                count = len(options.setdefault(name, np.unique(values)))
                multi = spaces.MultiDiscrete(np.full(shape or 1, count))
                parts[key] = multi if shape else spaces.Discrete(count)
            elif values.dtype == bool:
                parts[key] = spaces.MultiBinary(shape or 1)
            else:
                parts[key] = _box_space(name, values)
        space = parts["input"] if list(arrays) == ["input"] else spaces.Dict(parts)
        return cls(Space(space, "input", missing), options, lengths is not None)

    def read(self, data: Any, lengths: Any) -> tuple[Arrays, HostArray]:
        """Return the `[N, T, ...]` fields in their stored form, and flags for the valid steps."""
        if self.sequences != (lengths is not None):
            kind = "sequences, so it needs" if self.sequences else "single rows, so it takes no"
            raise TropismError(f"The model was fitted to {kind} lengths.")
        arrays, fields = named_arrays(data, "input"), {}
        require_names(arrays, [leaf.name for leaf in self.space.leaves])
        valid = valid_steps(arrays, lengths)
        for leaf in self.space.leaves:
            name = leaf.name
            finite = leaf.missing is None
            values = unpad(name, arrays[name], valid, stepwise=self.sequences, finite=finite)
            values = require_shape(name, values, leaf.shape)
            if name in self.options:
                values = encode(name, values, self.options[name])
            elif np.all(leaf.accepts(require_numbers(name, values))):
                values = leaf.stored(values)
            else:
                raise TropismError(f"{name} must be {leaf.requirement}, as it was in training.")
            fields[name] = pad(values.astype(leaf.storage), valid)
        return fields, valid
