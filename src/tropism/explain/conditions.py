"""A tree's inputs and gates as text, with the user's names and in the user's units."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tropism.core.types import HostArray
from tropism.nn.encoders import FlattenEncoder
from tropism.nn.leaf_networks import network_for
from tropism.nn.network import Backbone
from tropism.nn.normalization import Normalizer, is_out_of_range, missing_flag_fields
from tropism.spaces.leaf import Leaf
from tropism.utils.errors import TropismError, suggest

Names = Mapping[str, str | Sequence[Any]] | Sequence[str] | None

_FAR = 10
"""A number whose mean is this many deviations from 0 is written as its distance from that mean."""


def format_number(x: float, scale: float | None = None) -> str:
    """To three digits of `scale`, which by default is the number itself."""
    size = abs(x if scale is None else scale)
    places = 2 - math.floor(math.log10(size)) if size else 0
    return f"{round(float(x), places) + 0.0:.10g}"


class Namer:
    """The user's names for fields, for their elements and for their options."""

    def __init__(self, names: Names, options: Mapping[str, Any] | None = None) -> None:
        if isinstance(names, str):
            raise TropismError(f"names must be a list or a dict, got {names!r}.")
        self._first = None if names is None or isinstance(names, Mapping) else list(names)
        self._given = dict(names) if isinstance(names, Mapping) else {}
        self._options, self._known = options or {}, list[str]()

    def __call__(
        self, name: str, shape: tuple[int, ...], options: Sequence[Any] = ()
    ) -> tuple[list[str], list[str]]:
        """A name for each element, and the names of a choice's options if it is a single one."""
        short, size = name.partition(".")[2] or name, math.prod(shape)
        short = name if short[0].isdigit() else short
        self._known += [short, name]
        given = self._given.get(name, self._given.get(short, self._first or short))
        self._first, labels = None, list(map(str, self._options.get(name, options)))
        if not isinstance(given, str):
            words, single = list(map(str, given)), size == 1 and len(options) > 1
            if len(words) != (wanted := len(options) if single else size):
                raise TropismError(f"{name} needs a list of {wanted} names, got {len(words)}.")
            return ([short], words) if single else (words, labels)
        return [given + str(list(i)) * (size > 1) for i in np.ndindex(shape)], labels

    def of_leaf(self, leaf: Leaf) -> Iterator[tuple[str, list[str]]]:
        """Yield the name of each element, with the names of its options."""
        options = leaf.option_values()
        chooses = leaf.mask_size > leaf.size or leaf.single_choice  # A bit's 0 and 1 get no names.
        names, labels = self(leaf.name, leaf.shape, options[0] if chooses else ())
        shared = leaf.single_choice or leaf.name in self._options
        for name, own in zip(names, options, strict=True):
            yield name, labels if shared else list(map(str, own))

    def require_all_used(self) -> None:
        if unused := [name for name in self._given if name not in self._known]:
            hint = suggest(unused[0], self._known)
            raise TropismError(f"No field is called {unused[0]!r}. {hint}")


@dataclasses.dataclass(frozen=True)
class Variable:
    """A number, a bit or a choice. A number's input is `(value - mean) / std`."""

    name: str
    columns: slice
    mean: float = 0.0
    std: float = 1.0
    limits: tuple[float, float] = (-math.inf, math.inf)
    """Of a number's input. They are equal if it has never varied, and it then has no term."""
    options: Sequence[str] = ()
    """Of a bit, which has one column, or of a choice, which has one for each."""

    @property
    def center(self) -> float:
        return (
            float(format_number(self.mean, 10 * self.std))
            if abs(self.mean) > _FAR * self.std
            else 0.0
        )

    def by_option(self, weight: HostArray) -> HostArray:
        own = weight[self.columns]
        return own if len(own) == len(self.options) else np.append(0.0, own)

    def reading(self, inputs: HostArray) -> str:
        if self.options:
            return f"{self.name} is {self.options[int(self.by_option(inputs).argmax())]}"
        (x,) = inputs[self.columns]
        verb = "is out of range and counts as" if is_out_of_range(x) else "is"
        verb = "counts as" if verb == "is" and x in self.limits else verb
        return f"{self.name} {verb} {format_number(self.mean + self.std * x, self.std)}"


def variables(backbone: Backbone, normalizer: Normalizer, namer: Namer) -> list[Variable]:
    assert isinstance(backbone.encoder, FlattenEncoder)
    found: list[Variable] = []
    names: dict[str, list[str]] = {}

    def add(name: str, width: int, **rest: Any) -> None:
        start = found[-1].columns.stop if found else 0
        found.append(Variable(name, slice(start, start + width), **rest))

    for leaf in backbone.encoder.leaves:
        scaling, elements = normalizer.input_scaling(leaf), list(namer.of_leaf(leaf))
        arrays = scaling.mean, scaling.scale, scaling.lower, scaling.upper
        columns = (np.broadcast_to(x, leaf.shape).ravel().tolist() for x in arrays)
        names[leaf.name] = [name for name, _ in elements]
        rows = zip(elements, network_for(leaf).input_sizes, *columns, strict=True)
        for (name, options), width, mean, std, *limits in rows:
            add(name, width, mean=mean, std=std, limits=tuple(limits), options=options)
    for leaf in missing_flag_fields(normalizer.space).values():
        for name in names[leaf.name]:
            add(name, 1, options=("present", "missing"))
    return found


class Term(NamedTuple):
    influence: float
    """How much it typically moves the sum."""
    coefficient: float
    text: str
    variable: Variable


def _terms(inputs: list[Variable], weight: HostArray, bias: float) -> tuple[list[Term], float]:
    """`weight . x + bias` as terms, the largest first, and its value where numbers are average."""
    terms = []
    for x in inputs:
        if x.options:
            each = x.by_option(weight)
            usual = np.sort(each)[(len(each) - 1) // 2] if len(each) > 2 else each[0]
            bias += usual
            pairs = zip(each - usual, x.options, strict=True)
            terms += [Term(abs(w) / 2, w, f"({x.name} is {option})", x) for w, option in pairs]
        elif x.limits[0] < x.limits[1]:
            centered = f"({x.name} {'-' if x.center > 0 else '+'} {abs(x.center):.10g})"
            (w,) = weight[x.columns]
            terms += [Term(abs(w), w / x.std, centered if x.center else x.name, x)]
    return sorted((t for t in terms if t.influence), key=lambda t: -t.influence), bias


def _sum(terms: list[Term], unit: float, most: int | None) -> tuple[list[str], float]:
    """The terms over `unit`, a signed one to a line, and their sum where numbers are average."""
    rounded = [(float(format_number(term.coefficient / unit)), term) for term in terms]
    lines = [
        f"{'+' if c > 0 else '-'} {f'{abs(c):g} * ' * (abs(c) != 1)}{term.text}"
        for c, term in rounded
    ]
    if most is not None and len(lines) > most + 1:
        lines[most:] = [f"+ {len(lines) - most} smaller terms"]
    return lines, sum(c * (term.variable.mean - term.variable.center) for c, term in rounded)


def question(
    inputs: list[Variable], weight: HostArray, bias: float, most: int | None = None
) -> tuple[list[str], list[Variable]]:
    """`weight . x + bias > 0` as lines, and its variables. The largest term has the factor 1."""
    terms, level = _terms(inputs, weight, bias)
    used = list({id(term.variable): term.variable for term in terms}.values())
    if not terms:
        return [str(bias > 0)], used
    lead = terms[0]
    if len(used) == 1 and (x := lead.variable).options:
        chosen = [o for o, w in zip(x.options, x.by_option(weight), strict=True) if w + bias > 0]
        return [f"{x.name} is {' or '.join(chosen) or 'none of its options'}"], used
    sign, scale = ">" if lead.coefficient > 0 else "<", lead.influence / abs(lead.coefficient)
    lines, average = _sum(terms, lead.coefficient, most)
    limit = average - level / lead.coefficient
    if len(terms) == 1:
        return [
            f"{lead.variable.name} {sign} {format_number(limit + lead.variable.center, scale)}"
        ], used
    return [lines[0].removeprefix("+ "), *lines[1:], f"{sign} {format_number(limit, scale)}"], used


def formula(inputs: list[Variable], weight: HostArray, bias: float, most: int | None) -> list[str]:
    terms, level = _terms(inputs, weight, bias)
    lines, average = _sum(terms, 1.0, most)
    return [format_number(level - average, terms[0].influence if terms else None), *lines]


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.{int(0 < share < 0.0995)}%}"
