"""Learning curves, with the seeds of one experiment as a median and a band."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from tropism.core.errors import TropismError, TropismWarning, suggest
from tropism.core.settings import flattened

_POINTS = 100
_FOR_QUARTILES = 5
"""From this many seeds the band is the middle half, and below it the whole range."""


@dataclasses.dataclass(frozen=True)
class Logged:
    """What a run folder says."""

    name: str
    description: Mapping[str, Any]
    rows: Sequence[Mapping[str, Any]]

    @property
    def env(self) -> str:
        return self.description.get("env") or self.description.get("env_name", "")


def experiments(runs: Sequence[Logged]) -> dict[str, list[Logged]]:
    """Runs that differ only in seed and budget, under a label that tells them from the others."""
    groups: dict[tuple[tuple[str, str], ...], list[Logged]] = {}
    for run in runs:
        about = run.description
        facts = {name: about.get(name) for name in ("algorithm", "envs", "env_kwargs")}
        facts["env"] = run.env
        groups.setdefault(tuple(flattened({**facts, **about.get("settings", {})})), []).append(run)
    labels = {}
    for key, members in groups.items():
        facts = dict(key)
        name = str(facts.get("algorithm") or facts["algorithm.custom"])
        peers = [dict(other) for other in groups if other[0] == key[0]]
        words = [name.upper()]
        words += [str(facts["env"])] * any(dict(other)["env"] != facts["env"] for other in groups)
        words += [
            f"{setting}={value}"
            for setting, value in key
            if setting != "env" and any(peer.get(setting) != value for peer in peers)
        ]
        count = f" ({len(members)} runs)" if len(members) > 1 else ""
        labels[", ".join(words) + count] = members
    return labels


def curve(run: Logged, metric: str, axis: str, edges: NDArray[Any]) -> NDArray[Any]:
    """The metric at the edges, from its means between them. NaN beyond the run."""
    rows = [row for row in run.rows if None not in (row.get(metric), row.get(axis))]
    x, y = (np.array([row[name] for row in rows], float) for name in (axis, metric))
    weight = np.array([row["episodes"] if metric in ("return", "length") else 1 for row in rows])
    total, at, mean = (np.bincount(np.searchsorted(edges, x), weight * z) for z in (1, x, y))
    used = total > 0
    values = np.interp(edges, at[used] / total[used], mean[used] / total[used])
    place = np.arange(len(edges))
    return np.where((place >= used.argmax()) & (place < len(used)), values, np.nan)


def draw(runs: Sequence[Logged], metric: str, axis: str) -> Figure:
    if any(run.rows for run in runs):
        for name in [run.name for run in runs if not run.rows]:
            warnings.warn(f"{name} has no rows yet, and is left out.", TropismWarning, stacklevel=2)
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
    for label, members in experiments(runs).items():
        quartiles = [25, 50, 75] if len(members) >= _FOR_QUARTILES else [0, 50, 100]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Where none ran.
            curves = [curve(run, metric, axis, edges) for run in members]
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
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def save(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TropismError(f"The name of the picture {path} must end in .png, .svg or .pdf.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=150, bbox_inches="tight")
    except OSError as error:
        raise TropismError(f"Cannot write {path}: {error.strerror}.") from error
