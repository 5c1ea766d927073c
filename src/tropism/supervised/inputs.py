"""Users' named arrays, checked and laid out as padded sequences."""

import dataclasses
import math
import re
import reprlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from tropism.core.types import HostArray
from tropism.spaces.box import needs_two_floats
from tropism.spaces.leaf import LARGEST
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError, TropismWarning, suggest

Arrays = dict[str, HostArray]

_LARGE = 256
FEW_LABELS = 10
"""Up to this many different numbers pass for labels without a question."""
_LIKE_A_NUMBER = re.compile(
    r"\s*[-+\u2212$€£]?\s?[.,]?\d[\d.,' \u00a0]*(e[-+]?\d+)?\s*[%$€£]?\s*", re.I
)


def named_arrays(data: Any, name: str) -> Arrays:
    """An array, or those in a dict or a data frame, under `name` or `name.key`."""
    found = dict(_named(data, name))
    if not found:
        raise TropismError(f"There is no {name}. Give an array, or a dict of arrays.")
    return found


def _named(data: Any, name: str) -> Iterator[tuple[str, HostArray]]:
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        keys = Counter(list(getattr(data, "columns", data)))
        if twice := [key for key, count in keys.items() if count > 1]:
            raise TropismError(f"Two columns of {name} are called {twice[0]!r}. Rename one.")
        for key in keys:
            yield from _named(data[key], f"{name}.{key}")
        return
    try:
        array = np.asarray(data)
        array = _unboxed(name, array) if array.dtype.kind in "OST" and array.ndim else array
    except ValueError:
        raise TropismError(
            f"The rows of {name} differ in length. Pad them to one length, and give lengths."
        ) from None
    if not array.ndim or not array.size:
        raise TropismError(f"{name} needs a row for each example, got shape {array.shape}.")
    if array.dtype.kind not in "biufU":
        raise TropismError(f"{name} holds {array.dtype}. Turn it into numbers or text.")
    yield name, array


def _unboxed(name: str, array: HostArray) -> HostArray:
    """An array of Python's objects as one of text or of numbers."""
    text = [isinstance(x, str | bytes) for x in array.flat]
    worded = 2 * sum(text) >= len(text)  # The error names a cell of the rarer kind.
    for place, x in enumerate(array.flat):
        if text[place] != worded:
            raise TropismError(
                f"{name} must be all numbers or all text, with no value missing, but has {x!r} at "
                f"row {place * len(array) // array.size}."
            )
    cells = [np.nan if x is None else x for x in array.flat]
    return np.array(cells, str if worded else None).reshape(*array.shape, *np.shape(cells[0]))


def require_names(found: Arrays, expected: Any) -> None:
    """Further ones do no harm."""
    for name in expected:
        if name not in found:
            raise TropismError(f"{name} is missing. The model was fitted with {list(expected)}.")


def real_steps(inputs: Arrays, lengths: Any) -> HostArray:
    """`[N, T]`: which steps are no padding. Without lengths, T is 1."""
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


def rows_of(
    name: str, array: HostArray, real: HostArray, *, stepwise: bool, finite: bool = True
) -> HostArray:
    """The values that are no padding, which may hold anything, one to a row."""
    lead = real.shape if stepwise else real.shape[:1]
    if array.shape[: len(lead)] != lead:
        raise TropismError(f"{name} has shape {array.shape}, which should begin with {lead}.")
    rows = array[real] if stepwise else array
    if finite and rows.dtype.kind == "f" and not (good := abs(rows) <= LARGEST).all():
        row = np.argwhere(~good)[0][0]
        place = "example {}, step {}".format(*np.argwhere(real)[row]) if stepwise else f"row {row}"
        message = f"{name} is NaN, infinite or beyond ±{LARGEST:.0e} at {place}."
        if name.startswith("input"):
            path = name.removeprefix("input.")
            message += f' If that means "no reading", use Network(missing={{{path!r}: None}}).'
        raise TropismError(message)
    return rows


def require_shape(name: str, rows: HostArray, shape: tuple[int, ...]) -> HostArray:
    if rows.shape[1:] != shape and not math.prod(rows.shape[1:]) == math.prod(shape) == 1:
        raise TropismError(
            f"Each value of {name} has shape {rows.shape[1:]}, but the model has {shape}."
        )
    return rows.reshape(len(rows), *shape)


def require_numbers(name: str, rows: HostArray) -> HostArray:
    if rows.dtype.kind == "U":
        raise TropismError(f"{name} must be numbers, got text such as {str(rows.flat[0])!r}.")
    return rows


def question_numbers_as_text(name: str, rows: HostArray, for_labels: str) -> None:
    """Refuse text that is mostly numbers, as a CSV reader gives a column with one dirty cell.

    Text that is all whole numbers may well be codes, so it gets only a warning.
    """
    values = np.unique(rows).tolist()
    count = sum(bool(_LIKE_A_NUMBER.fullmatch(x)) for x in values)
    if count <= max(FEW_LABELS, len(values) / 2):
        return
    remedy = f"Convert it to numbers, or if they are labels, {for_labels}."
    message = f"{name} is text, but holds {count} different numbers."
    if all(x.strip().isdigit() for x in values):
        message = f"{message} They are taken as labels. {remedy}"
        warnings.warn(message, TropismWarning, stacklevel=4)
        return
    for place, x in enumerate(rows.ravel().tolist()):
        try:
            float(x)
        except ValueError:
            row = place * len(rows) // rows.size
            raise TropismError(f"{message} At row {row}, {x!r} is none. {remedy}") from None
    raise TropismError(f"{message} {remedy}")


def encode(name: str, rows: HostArray, known: HostArray) -> HostArray:
    """Each value's place among the known ones, which are sorted."""
    if not (seen := np.isin(rows, known)).all():
        value = rows[~seen].flat[0].item()
        raise TropismError(f"{name} was never {value!r} in training. {suggest(value, known[:20])}")
    return np.searchsorted(known, rows)


def padded(rows: HostArray, where: HostArray) -> HostArray:
    """The rows in the true places of `[N, T]` flags, and zeros elsewhere."""
    array = np.zeros((*where.shape, *rows.shape[1:]), rows.dtype)
    array[where] = rows
    return array


def _box(name: str, rows: HostArray) -> spaces.Box:
    """Return the space of a column of numbers. Large ones stay float64, to keep their digits."""
    shape = rows.shape[1:]
    if rows.dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    exact = spaces.Box(-np.inf, np.inf, shape, np.float64)
    if rows.dtype.itemsize >= 4 and (abs(rows) > _LARGE).any():
        if rows.dtype != np.float32 and needs_two_floats(exact):
            return exact
        known = np.ma.masked_invalid(rows.astype(float))
        if np.any((known.ptp(0) > 0) & (known.std(0) < 1e-6 * abs(known.mean(0)))):
            message = f"{name} varies too little for its size to show in float32."
            warnings.warn(f"{message} Subtract its mean.", TropismWarning, stacklevel=4)
    return spaces.Box(-np.inf, np.inf, shape)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a model takes. Numbers are standardised, and text is a choice among those seen."""

    space: Space
    options: dict[str, HostArray]
    sequences: bool

    @classmethod
    def of(cls, data: Any, lengths: Any, missing: Mapping[str, float | None]) -> Self:
        arrays = named_arrays(data, "input")
        real, options = real_steps(arrays, lengths), Arrays()
        parts: dict[str, spaces.Space[Any]] = {}
        for name, array in arrays.items():
            rows = rows_of(name, array, real, stepwise=lengths is not None, finite=False)
            key, shape = name.removeprefix("input."), rows.shape[1:]
            if rows.dtype.kind == "U":
                question_numbers_as_text(name, rows, "put a letter before each")
                count = len(options.setdefault(name, np.unique(rows)))
                many = spaces.MultiDiscrete(np.full(shape or 1, count))
                parts[key] = many if shape else spaces.Discrete(count)
            elif rows.dtype == bool:
                parts[key] = spaces.MultiBinary(shape or 1)
            else:
                parts[key] = _box(name, rows)
        whole = parts["input"] if list(arrays) == ["input"] else spaces.Dict(parts)
        return cls(Space(whole, "input", missing), options, lengths is not None)

    def read(self, data: Any, lengths: Any) -> tuple[Arrays, HostArray]:
        """The fields `[N, T, ...]` in their stored form, and which steps are real."""
        if self.sequences != (lengths is not None):
            kind = "sequences, so it needs" if self.sequences else "single rows, so it takes no"
            raise TropismError(f"The model was fitted to {kind} lengths.")
        arrays, fields = named_arrays(data, "input"), {}
        require_names(arrays, [leaf.name for leaf in self.space.leaves])
        real = real_steps(arrays, lengths)
        for leaf in self.space.leaves:
            name = leaf.name
            finite = leaf.missing is None
            rows = rows_of(name, arrays[name], real, stepwise=self.sequences, finite=finite)
            rows = require_shape(name, rows, leaf.shape)
            if name in self.options:
                rows = encode(name, rows, self.options[name])
            elif np.all(leaf.accepts(require_numbers(name, rows))):
                rows = leaf.stored(rows)
            else:
                raise TropismError(f"{name} must be {leaf.requirement}, as it was in training.")
            fields[name] = padded(rows.astype(leaf.storage), real)
        return fields, real
