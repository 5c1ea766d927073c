"""The pictures of a report. Each is an SVG image in a data URL, in which no script can run."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tropism.evaluation.compare import Comparison
from tropism.evaluation.importance import named_elements
from tropism.spaces import paths
from tropism.spaces.problem import Problem
from tropism.spaces.space import MASK_KEY, Space

_MOST_TRACES, _CURVE_POINTS, _WIDTH = 6, 80, 8.6
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 9}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "text.usetex": False}


def style() -> Any:
    """Return the context in which to draw. The browser sets the text, so any language shows."""
    return matplotlib.rc_context(_STYLE)


def data_url(figure: Figure) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph|.*constrained_layout|Matplotlib currently does not"
        )
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def spread(comparison: Comparison) -> str:
    """Draw the share of each policy's episodes that have at most a given return."""
    figure = Figure(figsize=(_WIDTH, 2.8), layout="constrained")
    axes, counted = (
        figure.subplots(),
        {k: x.returns[x.counted] for k, x in comparison.evaluations.items()},
    )
    lines = {
        name: axes.ecdf(x, color=f"C{i}") for i, (name, x) in enumerate(counted.items()) if len(x)
    }
    axes.set(xlabel="return", ylabel="share of episodes at or below")
    axes.legend(lines.values(), lines, frameon=False)
    return data_url(figure)


def _series(space: Space, values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each element's values by name. A set has its size, and a large field its mean."""
    columns = zip(*(Space.split(space, x) for x in values), strict=True)
    for leaf, column in zip(getattr(space, "parts", space.given), columns, strict=False):
        for name, index in () if paths.covers(MASK_KEY, leaf.name) else named_elements(leaf):
            if leaf.tables:
                sizes = [len(leaf.read_tables([x], None)[0]) for x in column]
                yield f"size of {name}", sizes
                continue
            if any(np.size(x) != leaf.size for x in column):  # It has a value for each item.
                yield f"mean of {name}", [np.mean(x) if np.size(x) else np.nan for x in column]
                continue
            array = np.array(column, float).reshape(len(column), *leaf.shape)
            if leaf.missing is not None:
                array = np.where(leaf.is_missing(array), np.nan, array)
            if index is not None:
                yield name, array[:, *index]
            else:
                yield (
                    f"mean of {name}" if leaf.size > 1 else name,
                    array.reshape(len(array), -1).mean(1),
                )


def trace(problem: Problem, episode: Mapping[str, Any], ranked: Sequence[str]) -> str:
    """Draw an episode's observations, those in `ranked` first, then its actions and rewards."""
    place = {name: i for i, name in enumerate(ranked)}
    seen = [*_series(problem.observations, episode["observations"])]
    seen.sort(key=lambda x: place.get(x[0].removeprefix("mean of "), len(place)))
    taken = [*_series(problem.actions, episode["actions"])]
    rows = [(*x, "C0") for x in seen[:_MOST_TRACES]] + [(*x, "C1") for x in taken[:_MOST_TRACES]]
    rows.append(("reward", episode["rewards"], "C2"))
    height = -(-len(rows) // 3)
    figure = Figure(figsize=(_WIDTH, 0.3 + 1.25 * height), layout="constrained")
    for i, (name, values, color) in enumerate(rows):
        axes = figure.add_subplot(height, 3, i + 1)
        axes.plot(values, color=color, linewidth=1, marker="." if len(values) < 30 else "")
        axes.set_title(name[:40], loc="left", fontsize=9)
        axes.set_xlabel("step" if i >= len(rows) - 3 else "")
    return data_url(figure)


def curves(rows: Sequence[Mapping[str, Any]], limits: Mapping[str, float]) -> str | None:
    """Draw the return of training, and each limited cost."""
    rated = any("rating" in row for row in rows)  # In self-play the mean return says nothing.
    names = [
        *(["rating", "return/random"] if rated else ["return"]),
        *(f"cost/{name}" for name in limits),
    ]
    names = [name for name in names if any(row.get(name) is not None for row in rows)]
    if not names:
        return None
    figure = Figure(figsize=(_WIDTH, 2.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        points = np.array([(x["steps"], x[name]) for x in rows if x.get(name) is not None])
        means = [x.mean(0) for x in np.array_split(points, min(len(points), _CURVE_POINTS))]
        axes.plot(*np.transpose(means), marker="o" if len(means) < 3 else "")
        if name.startswith("cost/"):
            axes.axhline(limits[name.removeprefix("cost/")], color="C3", linestyle="--")
        axes.set(xlabel="steps", ylabel=name.removeprefix("cost/"))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return data_url(figure)
