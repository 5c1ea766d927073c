"""The results of a search, as text, as a table and as a picture."""

import csv
import dataclasses
import io
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tropism.algorithms import Algorithm
from tropism.metrics.statistics import Summary
from tropism.utils.html import html_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TRIALS, _COLUMNS = 10, 3
_COLORS = {"pruned": "0.65", "diverged": "C3", "failed": "C3", "complete": "C0"}


@dataclasses.dataclass(frozen=True)
class Trial:
    number: int
    outcome: str
    """`"complete"`, `"pruned"`, `"diverged"` or `"failed"`."""
    scores: dict[int, float]
    """The mean return at each evaluation, by the steps of each seed."""
    steps: int
    """The steps of training, summed over the seeds."""
    settings: dict[str, Any]
    """The values of the varied settings. A choice is given as text."""
    error: str = ""

    @property
    def score(self) -> float:
        """The last score, or NaN if there is none."""
        return self.scores[max(self.scores)] if self.scores else math.nan

    def __str__(self) -> str:
        score = f" with {self.score:.5g}" if self.scores else ""
        settings = ", ".join(f"{name}={_format_value(x)}" for name, x in self.settings.items())
        return f"Trial {self.number}: {self.outcome}{score}. {settings}. {self.error}"

    def _repr_html_(self) -> str:
        header, row = _trial_rows([self])
        return html_table(header, [row], filter(None, [self.error]))


def _trial_rows(trials: list[Trial]) -> list[list[str]]:
    """Return a header, and a row of text for each trial."""
    rows = [["trial", "outcome", "score", *trials[0].settings]]
    for trial in trials:
        cells = map(_format_value, trial.settings.values())
        rows.append([str(trial.number), trial.outcome, f"{trial.score:.5g}", *cells])
    return rows


def _format_value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def winner_is_worse(winner: Summary, defaults: Summary) -> bool:
    """Return whether the winner did worse. Fewer failed seeds outrank a higher score."""

    def rank(summary: Summary) -> tuple[int, float]:
        scores = [x for x in summary.scores if not math.isnan(x)]
        return len(scores), Summary("", scores).interquartile_mean if scores else 0.0

    return rank(winner) < rank(defaults)


def _verdict(winner: Summary, defaults: Summary) -> str:
    if winner_is_worse(winner, defaults):
        return "The winner did worse there, so the result holds the defaults."
    # Two margins in quadrature make a margin for the difference, which errs on the wide side.
    gain = winner.interquartile_mean - defaults.interquartile_mean
    if gain > math.hypot(winner.margin, defaults.margin):
        return "The winner did better there, beyond the noise, and the result holds its settings."
    return (
        "The result holds the winner's settings, but these seeds do not show that they beat the "
        "defaults."
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The result of `tune`. Printing it gives the best trials and the verdict."""

    algorithm: Algorithm
    """The winner's settings, or the defaults if those did better on the fresh seeds."""
    trials: list[Trial]
    """The trials: the winner, the other complete ones by score, and then the rest by score."""
    winner: Summary
    defaults: Summary
    """The scores of the winner and the defaults, on seeds and episodes outside the search."""
    saved: float
    """The share of the steps that trials did not take because they were pruned."""
    horizon: int | None = None
    """The step limit, if any episode was truncated at it. Returns cover the steps within it."""

    def __repr__(self) -> str:
        rows = _trial_rows(self.trials[:_MAX_TRIALS])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        header, *rows = _trial_rows(self.trials[:_MAX_TRIALS])
        return html_table(header, rows, self._notes())

    def _notes(self) -> list[str]:
        lines = [f"{len(self.trials)} trials. Pruning saved {self.saved:.0%} of their steps."]
        if self.horizon is not None:
            lines.append(f"Episodes that had not ended were cut at {self.horizon:,} steps.")
        if self.winner.scores:
            lines += ["On fresh seeds:", f"  {self.winner}", f"  {self.defaults}"]
            lines.append(_verdict(self.winner, self.defaults))
        return lines


def table(trials: list[Trial]) -> str:
    """Return the trials as CSV. Text that a spreadsheet would run gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky and not value[1:].replace(".", "", 1).isdigit() else value

    writer = csv.writer(text := io.StringIO())
    writer.writerow(["trial", "outcome", "score", "steps", *trials[0].settings, "error"])
    for x in trials:
        score = x.score if x.scores else ""
        values = [x.number, x.outcome, score, x.steps, *x.settings.values(), x.error]
        writer.writerow(map(cell, values))
    return text.getvalue()


def draw(trials: list[Trial], space: Mapping[str, Any]) -> "Figure":
    """Plot each trial's learning curve, and its last score against each setting."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = math.ceil((len(space) + 1) / _COLUMNS)
    figure = Figure(figsize=(4 * _COLUMNS, 3 * rows + 0.4), layout="constrained")
    first = figure.add_subplot(rows, _COLUMNS, 1, xlabel="steps", ylabel="return", xscale="log")
    first.tick_params("x", which="minor", labelbottom=False)
    colors = ["C1", *(_COLORS[trial.outcome] for trial in trials[1:])]
    lowest = min(score for trial in trials for score in trial.scores.values())
    drawn = list(zip(trials, colors, strict=True))[::-1]
    for trial, color in drawn:
        first.plot(list(trial.scores), list(trial.scores.values()), ".-", color=color, linewidth=1)
    for position, (name, axis) in enumerate(space.items(), 2):
        axes = figure.add_subplot(rows, _COLUMNS, position, sharey=first)
        axes.set_xlabel(name, parse_math=False)
        if listed := isinstance(axis, list):
            axes.set_xticks(range(len(axis)), [x[:16] for x in axis], parse_math=False)
            axes.set_xlim(-0.5, len(axis) - 0.5)
        elif axis["log"]:
            axes.set(xscale="log", xlim=(axis["low"] / 1.3, axis["high"] * 1.3))
            axes.tick_params("x", which="minor", labelbottom=axis["high"] < 5 * axis["low"])
        for trial, color in drawn:
            x = axis.index(trial.settings[name]) if listed else trial.settings[name]
            # A trial without a score is drawn as a cross at the bottom.
            y, marker = (trial.score, "o") if trial.scores else (lowest, "x")
            axes.plot(x, y, marker, c=color)
    labels = {"winner": "C1", "complete": "C0", "pruned": "0.65", "diverged or failed": "C3"}
    marks = [Line2D([], [], color=x, marker="o", linestyle="", label=k) for k, x in labels.items()]
    figure.legend(handles=marks, loc="outside lower center", ncols=len(marks), frameon=False)
    return figure
