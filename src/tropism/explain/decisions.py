"""Formats the outputs of a tree's leaves as text, with the user's names and units."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tropism.core.pytrees import consecutive
from tropism.core.types import HostArray
from tropism.explain.conditions import Namer, Variable, format_linear, format_number
from tropism.policy.actor import Actor
from tropism.spaces.box import BoxLeaf


@dataclasses.dataclass(frozen=True)
class DiscreteOutput:
    """An output that is the option of the highest score. A column of None scores 0."""

    name: str
    options: Sequence[str]
    columns: Sequence[int | None]
    masked: bool = False
    certainty: bool = False
    """Whether to show the option's probability."""


@dataclasses.dataclass(frozen=True)
class ContinuousOutput:
    """An output that is `center + radius * link(scores)`, kept within any bounds."""

    name: str
    columns: Sequence[int]
    center: float
    radius: float
    link: str = ""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    whole: bool = False


Output = DiscreteOutput | ContinuousOutput


def _beta_mode(*scores: float) -> float:
    a, b = np.logaddexp(0, np.add(scores, math.log(math.e - 1))) ** 2
    return (a - b) / max(a + b, 1e-6)


_LINKS: dict[str, Callable[..., float]] = {"": float, "tanh": math.tanh, "beta_mode": _beta_mode}
_MAX_FALLBACKS = 3


def format_output(
    output: Output, inputs: list[Variable], weight: Any, bias: HostArray, limit: int | None = None
) -> list[str]:
    """Format one output of a leaf as lines. `weight` is None for a constant leaf."""
    if isinstance(output, ContinuousOutput):
        return _format_continuous(output, inputs, weight, bias, limit)
    scores = np.array([0.0 if i is None else bias[i] for i in output.columns])
    if weight is not None:
        slopes = np.stack([0 * weight[:, 0] if i is None else weight[:, i] for i in output.columns])
        kind = "legal option" if output.masked else "option"
        lines = [f"{output.name} = the {kind} of the highest score"]
        for option, slope, score in zip(output.options, slopes, scores, strict=True):
            terms = format_linear(inputs, slope - slopes[0], score - scores[0], limit)
            lines += [f"| {option}: {' '.join(terms)}"]
        return lines
    first, *rest = (output.options[i] for i in np.argsort(-scores, kind="stable"))
    lines = [f"{output.name} = {first}"]
    if output.certainty:
        lines[0] += f" ({1 / np.exp(scores - scores.max()).sum():.0%} sure)"
    if output.masked and rest and (output.columns[0] is not None or scores.argmax()):
        fallbacks = rest[: _MAX_FALLBACKS if limit is None else 2]
        lines += [f"(if masked: {', then '.join(fallbacks)}{', ...' if fallbacks != rest else ''})"]
    return lines


def _format_continuous(
    output: ContinuousOutput, inputs: list[Variable], weight: Any, bias: Any, limit: int | None
) -> list[str]:
    center, radius, (low, high) = output.center, output.radius, output.bounds
    if weight is None:
        value = np.clip(center + radius * _LINKS[output.link](*bias[output.columns]), low, high)
        return [f"{output.name} = {round(value) if output.whole else format_number(value, radius)}"]
    if output.link:
        scores = [format_linear(inputs, weight[:, i], bias[i], limit) for i in output.columns]
        lines = [f"{center:g} + {radius:g} * {output.link}({', '.join(map(' '.join, scores))})"]
    else:
        (i,) = output.columns
        lines = format_linear(inputs, radius * weight[:, i], center + radius * bias[i], limit)
    notes = ["rounded"] if output.whole else []
    if np.isfinite(output.bounds).any():
        notes.append(f"within {low:g} to {high:g}")
    lines[0] = f"{output.name} = {lines[0]}"
    return [*lines, f"({', '.join(notes)})"] if notes else lines


def action_outputs(actor: Actor, masked: Any, namer: Namer) -> list[Output]:
    """Describe each element of the action, with its columns in the head's last layer."""
    head: Any = actor.head
    outputs: list[Output] = []
    for leaf, piece in zip(actor.actions.leaves, head.output_slices, strict=True):
        columns, box = range(piece.start, piece.stop), actor.actions.boxes.get(leaf.name)
        if box and not head.outputs_q_values:
            link = {"gaussian": "", "squashed": "tanh", "beta": "beta_mode"}[head.family]
            outputs += _continuous_outputs(box, columns, link, actor.scaled, namer)
            continue
        labels = _bin_labels(box, len(columns) // box.size, namer) if box else namer.of_leaf(leaf)
        elements = list(labels)
        sizes = [len(options) for _, options in elements]
        tables: Any = [columns[i] for i in consecutive(sizes)]
        if len(columns) < sum(sizes):  # A Bernoulli distribution has one logit for two options.
            tables = [(None, column) for column in columns]
        pairs = zip(elements, tables, strict=True)
        outputs += [DiscreteOutput(*x, table, leaf.name in masked) for x, table in pairs]
    return outputs


def _bin_labels(leaf: BoxLeaf, count: int, namer: Namer) -> Iterator[tuple[str, list[str]]]:
    bins = np.multiply.outer(np.linspace(-1, 1, count), np.ones(leaf.shape))
    values = leaf.to_user(bins, True).reshape(count, -1).T
    for name, row in zip(namer(leaf.name, leaf.shape)[0], values, strict=True):
        yield name, [f"{value:g}" for value in row]


def _continuous_outputs(
    leaf: BoxLeaf, columns: range, link: str, scaled: bool, namer: Namer
) -> Iterator[ContinuousOutput]:
    center, radius = leaf.scaling if scaled else (np.zeros(leaf.size), np.ones(leaf.size))
    arrays = (np.ravel(x).tolist() for x in (center, radius, leaf.space.low, leaf.space.high))
    elements = zip(namer(leaf.name, leaf.shape)[0], *arrays, strict=True)
    for i, (name, center, radius, low, high) in enumerate(elements):
        indices = columns[i :: leaf.size][: 2 if link == "beta_mode" else 1]
        yield ContinuousOutput(name, indices, center, radius, link, (low, high), leaf.whole)
