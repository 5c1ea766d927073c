"""Plots learning curves, showing the seeds of one experiment as a median and a band."""

import base64
import dataclasses
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from tropism.core.settings import flatten_settings
from tropism.envs import env_spec
from tropism.metrics.fonts import set_fonts
from tropism.utils.errors import TropismError, suggest, warn

_POINTS = 100
_IQR_RUNS = 5
"""With at least this many seeds the band is the interquartile range, and otherwise the range."""
_LEGEND_TITLE = f"Median of the runs, and their range (from {_IQR_RUNS} runs, their middle half)"


@dataclasses.dataclass(frozen=True)
class RunLog:
    """The description and the rows of metrics of a run folder."""

    name: str
    description: Mapping[str, Any]
    rows: Sequence[Mapping[str, Any]]

    @property
    def env(self) -> str:
        return self.description.get("env") or self.description.get("env_name", "")


def _settings(run: RunLog) -> dict[str, str]:
    settings = run.description.get("settings", {})
    return dict(flatten_settings({"envs": run.description.get("envs"), **settings}))


def _algorithm(run: RunLog) -> str:
    name = run.description.get("algorithm")
    return str(name["custom"] if isinstance(name, Mapping) else name).upper()


def _same_experiment(first: RunLog, second: RunLog) -> bool:
    alike = _algorithm(first) == _algorithm(second) and _settings(first) == _settings(second)
    return alike and env_spec.is_same_env(first.description, second.description)


def _label(run: RunLog, others: Sequence[RunLog]) -> str:
    """Return the run's algorithm, and whatever distinguishes it from the other runs."""
    words = [_algorithm(run)]
    if any(other.env != run.env for other in others):
        words.append(run.env)
    peers = [env_spec.format_arguments(x.description) for x in others if x.env == run.env]
    arguments = env_spec.format_arguments(run.description)
    words += [f"{k}={v}" for k, v in arguments.items() if any(x.get(k) != v for x in peers)]
    peers = [_settings(x) for x in others if _algorithm(x) == _algorithm(run)]
    words += [f"{k}={v}" for k, v in _settings(run).items() if any(x.get(k) != v for x in peers)]
    return ", ".join(words)


def group_runs(runs: Sequence[RunLog]) -> dict[str, list[RunLog]]:
    """Group the runs that are known to differ only in seed and budget, and label each group."""
    groups: list[list[RunLog]] = []
    for run in runs:
        # Every run is compared, since two different environments may both equal one with no digest.
        if group := next((x for x in groups if all(_same_experiment(run, y) for y in x)), None):
            group.append(run)
        else:
            groups.append([run])
    firsts = [group[0] for group in groups]
    labels, labelled = [_label(run, firsts) for run in firsts], {}
    for label, group in zip(labels, groups, strict=True):
        if labels.count(label) > 1:  # Their environments differ in what no description shows.
            label = f"{label}, {group[0].name}"
        labelled[f"{label} ({len(group)} runs)" if len(group) > 1 else label] = group
    return labelled


def binned_curve(run: RunLog, metric: str, axis: str, edges: NDArray[Any]) -> NDArray[Any]:
    """Interpolate the metric's binned means at `edges`. Values outside the run are NaN."""
    rows = [row for row in run.rows if None not in (row.get(metric), row.get(axis))]
    x, y = (np.array([row[name] for row in rows], float) for name in (axis, metric))
    weight = np.array([row["episodes"] if metric in ("return", "length") else 1 for row in rows])
    weights, x_sum, y_sum = (np.bincount(np.searchsorted(edges, x), weight * z) for z in (1, x, y))
    used = weights > 0
    values = np.interp(edges, x_sum[used] / weights[used], y_sum[used] / weights[used])
    index = np.arange(len(edges))
    return np.where((index >= used.argmax()) & (index < len(used)), values, np.nan)


def draw(runs: Sequence[RunLog], metric: str, axis: str) -> Figure:
    if any(run.rows for run in runs):
        for name in [run.name for run in runs if not run.rows]:
            warn(f"{name} has no rows yet, and is left out.", stacklevel=2)
        runs = [run for run in runs if run.rows]
    for run in runs:
        if not any(None not in (row.get(metric), row.get(axis)) for row in run.rows):
            known = {name for row in run.rows for name, x in row.items() if x is not None}
            hint = suggest(metric, sorted(known)) if known else "It has no rows yet."
            raise TropismError(f"{run.name} has no values of {metric!r}. {hint}")
    end = max(row.get(axis) or 0 for run in runs for row in run.rows)
    edges = np.linspace(0, end, _POINTS + 1)[1:]
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, lines = figure.subplots(), {}
    groups = group_runs(runs)
    for label, group in groups.items():
        quartiles = [25, 50, 75] if len(group) >= _IQR_RUNS else [0, 50, 100]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All-NaN points.
            curves = [binned_curve(run, metric, axis, edges) for run in group]
            low, median, high = np.nanpercentile(curves, quartiles, axis=0)
        marker = "o" if np.isfinite(median).sum() < 3 else ""
        (lines[label],) = axes.plot(edges, median, marker=marker)
        axes.fill_between(edges, low, high, color=lines[label].get_color(), alpha=0.2, linewidth=0)
    envs = {run.env for run in runs}
    axes.set_title(envs.pop() if len(envs) == 1 else "", parse_math=False)
    axes.set_xlabel(axis)
    axes.set_ylabel(metric, parse_math=False)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    legend = figure.legend(lines.values(), lines, loc="outside lower center", frameon=False)
    if any(len(group) > 1 for group in groups.values()):
        legend.set_title(_LEGEND_TITLE)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def draw_progress(curves: Mapping[str, tuple[Any, Any]], metric: str) -> Figure:
    """Draw the steps and values of each named curve, small enough to sit below a cell."""
    figure = Figure(figsize=(6.4, 2.6))
    axes = figure.subplots()
    lines = [axes.plot(x, y, marker="." if len(x) < 30 else "")[0] for x, y in curves.values()]
    axes.set(xlabel="steps", ylabel=metric, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if list(curves) != ["training"]:
        legend = axes.legend(lines, curves, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def notebook_png(figure: Figure) -> tuple[str, dict[str, int]]:
    """Return a figure as a PNG in base64, and the width at which a notebook should show it."""
    set_fonts(figure)
    figure.savefig(file := io.BytesIO(), format="png", dpi=150, bbox_inches="tight")
    pixels = int.from_bytes(file.getvalue()[16:20])  # The width in the PNG's header.
    return base64.b64encode(file.getvalue()).decode(), {"width": pixels * 96 // 150}


def save(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TropismError(f"The name of the picture {path} must end in .png, .svg or .pdf.")
    set_fonts(figure)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=150, bbox_inches="tight")
    except OSError as error:
        raise TropismError(f"Cannot write {path}: {error.strerror}.") from error
