"""Formats a tree's inputs and gates as text, with the user's names and in the user's units."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tropism.core.robust_moments import CLIP
from tropism.core.types import HostArray
from tropism.nn.backbone import Backbone
from tropism.nn.encoders import FlattenEncoder
from tropism.nn.leaf_networks import network_for
from tropism.nn.normalization import Normalizer, missing_flag_fields
from tropism.spaces.leaf import Leaf
from tropism.utils.errors import TropismError, suggest

Names = Mapping[str, str | Sequence[Any]] | Sequence[str] | None

_CENTERING_THRESHOLD = 10
"""A variable whose mean is this many deviations from 0 is written as its distance from the mean."""


def format_number(x: float, scale: float | None = None) -> str:
    """Format `x` to three significant digits of `scale`, which by default is `x` itself."""
    size = abs(x if scale is None else scale)
    places = 2 - math.floor(math.log10(size)) if size else 0
    return f"{round(float(x), places) + 0.0:.10g}"


class Namer:
    """The user's names for fields, for their elements and for their options."""

    def __init__(self, names: Names, options: Mapping[str, Any] | None = None) -> None:
        if isinstance(names, str):
            raise TropismError(f"names must be a list or a dict, got {names!r}.")
        self._first_field = None if names is None or isinstance(names, Mapping) else list(names)
        self._by_field = dict(names) if isinstance(names, Mapping) else {}
        self._options, self._seen = options or {}, list[str]()

    def __call__(
        self, name: str, shape: tuple[int, ...], options: Sequence[Any] = ()
    ) -> tuple[list[str], list[str]]:
        """Return a name for each element, and the option names if it is a single discrete value."""
        short, size = name.partition(".")[2] or name, math.prod(shape)
        short = name if short[0].isdigit() else short
        self._seen += [short, name]
        custom = self._by_field.get(name, self._by_field.get(short, self._first_field or short))
        self._first_field, labels = None, list(map(str, self._options.get(name, options)))
        if not isinstance(custom, str):
            words, single = list(map(str, custom)), size == 1 and len(options) > 1
            if len(words) != (expected := len(options) if single else size):
                raise TropismError(f"{name} needs a list of {expected} names, got {len(words)}.")
            return ([short], words) if single else (words, labels)
        return [f"{custom}{list(i)}" if size > 1 else custom for i in np.ndindex(shape)], labels

    def of_leaf(self, leaf: Leaf) -> Iterator[tuple[str, list[str]]]:
        """Yield the name of each element, with the names of its options."""
        options = leaf.option_values()
        discrete = leaf.mask_size > leaf.size or leaf.single_choice  # Binary values get no names.
        names, labels = self(leaf.name, leaf.shape, options[0] if discrete else ())
        shared = leaf.single_choice or leaf.name in self._options
        for name, values in zip(names, options, strict=True):
            yield name, labels if shared else list(map(str, values))

    def require_all_used(self) -> None:
        if unused := [name for name in self._by_field if name not in self._seen]:
            hint = suggest(unused[0], self._seen)
            raise TropismError(f"No field is called {unused[0]!r}. {hint}")


@dataclasses.dataclass(frozen=True)
class Variable:
    """One element of the observation. If it is continuous, its input is `(value - mean) / std`."""

    name: str
    columns: slice
    mean: float = 0.0
    std: float = 1.0
    limits: tuple[float, float] = (-math.inf, math.inf)
    """The limits of a continuous input. If it never varied they are equal, and it gets no term."""
    options: Sequence[str] = ()
    """The options of a binary variable (one column) or a discrete one (a column for each)."""

    @property
    def center(self) -> float:
        is_far = abs(self.mean) > _CENTERING_THRESHOLD * self.std
        return float(format_number(self.mean, 10 * self.std)) if is_far else 0.0

    def by_option(self, weight: HostArray) -> HostArray:
        values = weight[self.columns]
        return values if len(values) == len(self.options) else np.append(0.0, values)

    def describe(self, inputs: HostArray) -> str:
        if self.options:
            return f"{self.name} is {self.options[int(self.by_option(inputs).argmax())]}"
        (x,) = inputs[self.columns]
        verb = "counts as" if x in self.limits else "is"
        verb = "is out of range and counts as" if abs(x) == CLIP else verb
        return f"{self.name} {verb} {format_number(self.mean + self.std * x, self.std)}"


def variables(backbone: Backbone, normalizer: Normalizer, namer: Namer) -> list[Variable]:
    assert isinstance(backbone.encoder, FlattenEncoder)
    result: list[Variable] = []
    names: dict[str, list[str]] = {}

    def add(name: str, width: int, **rest: Any) -> None:
        start = result[-1].columns.stop if result else 0
        result.append(Variable(name, slice(start, start + width), **rest))

    for leaf in backbone.encoder.leaves:
        scaling, elements = normalizer.input_scaling(leaf), list(namer.of_leaf(leaf))
        arrays = scaling.mean, scaling.scale, scaling.lower, scaling.upper
        columns = (np.broadcast_to(x, leaf.shape).ravel().tolist() for x in arrays)
        names[leaf.name] = [name for name, _ in elements]
        entries = zip(elements, network_for(leaf).input_sizes, *columns, strict=True)
        for (name, options), width, mean, std, *limits in entries:
            add(name, width, mean=mean, std=std, limits=tuple(limits), options=options)
    for leaf in missing_flag_fields(normalizer.space).values():
        for name in names[leaf.name]:
            add(name, 1, options=("present", "missing"))
    return result


class Term(NamedTuple):
    influence: float
    """The term's typical contribution to the sum."""
    coefficient: float
    text: str
    variable: Variable


def _to_terms(inputs: list[Variable], weight: HostArray, bias: float) -> tuple[list[Term], float]:
    """Return the terms of `weight . x + bias`, largest first, and its value at average inputs."""
    terms = []
    for x in inputs:
        if x.options:
            weights = x.by_option(weight)
            baseline = np.sort(weights)[(len(weights) - 1) // 2] if len(weights) > 2 else weights[0]
            bias += baseline
            pairs = zip(weights - baseline, x.options, strict=True)
            terms += [Term(abs(w) / 2, w, f"({x.name} is {option})", x) for w, option in pairs]
        elif x.limits[0] < x.limits[1]:
            centered = f"({x.name} {'-' if x.center > 0 else '+'} {abs(x.center):.10g})"
            (w,) = weight[x.columns]
            terms += [Term(abs(w), w / x.std, centered if x.center else x.name, x)]
    return sorted((t for t in terms if t.influence), key=lambda t: -t.influence), bias


def _format_terms(terms: list[Term], unit: float, limit: int | None) -> tuple[list[str], float]:
    """Return a signed line for each term divided by `unit`, and their sum at average inputs."""
    rounded = [(float(format_number(term.coefficient / unit)), term) for term in terms]
    lines = []
    for c, term in rounded:
        factor = "" if abs(c) == 1 else f"{abs(c):g} * "
        lines.append(f"{'+' if c > 0 else '-'} {factor}{term.text}")
    if limit is not None and len(lines) > limit + 1:
        lines[limit:] = [f"+ {len(lines) - limit} smaller terms"]
    return lines, sum(c * (term.variable.mean - term.variable.center) for c, term in rounded)


def format_condition(
    inputs: list[Variable], weight: HostArray, bias: float, max_terms: int | None = None
) -> tuple[list[str], list[Variable]]:
    """Format `weight . x + bias > 0`, with a leading factor of 1, and list the variables used."""
    terms, level = _to_terms(inputs, weight, bias)
    used = list({id(term.variable): term.variable for term in terms}.values())
    if not terms:
        return [str(bias > 0)], used
    lead = terms[0]
    if len(used) == 1 and (x := lead.variable).options:
        chosen = [o for o, w in zip(x.options, x.by_option(weight), strict=True) if w + bias > 0]
        return [f"{x.name} is {' or '.join(chosen) or 'none of its options'}"], used
    sign, scale = ">" if lead.coefficient > 0 else "<", lead.influence / abs(lead.coefficient)
    lines, average = _format_terms(terms, lead.coefficient, max_terms)
    limit = average - level / lead.coefficient
    if len(terms) == 1:
        threshold = format_number(limit + lead.variable.center, scale)
        return [f"{lead.variable.name} {sign} {threshold}"], used
    return [lines[0].removeprefix("+ "), *lines[1:], f"{sign} {format_number(limit, scale)}"], used


def format_linear(inputs: list[Variable], weight: Any, bias: float, limit: int | None) -> list[str]:
    """Format `weight . x + bias` as its constant and then its terms, abridged beyond `limit`."""
    terms, level = _to_terms(inputs, weight, bias)
    lines, average = _format_terms(terms, 1.0, limit)
    return [format_number(level - average, terms[0].influence if terms else None), *lines]


def format_percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.{int(0 < share < 0.0995)}%}"
