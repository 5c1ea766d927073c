"""Progress and learning curves in a notebook, as two outputs that are replaced in place."""

import time
import uuid
from collections import defaultdict
from typing import Any

import numpy as np

from tropism.metrics.accumulator import MetricsRow
from tropism.utils.html import html_progress
from tropism.utils.signals import uninterrupted

_BAR_SECONDS, _CURVE_SECONDS = 0.5, 2.0
_CURVE_TIME_SHARE = 0.05
"""The curves are drawn so rarely that drawing takes at most this share of the time."""
_MAX_POINTS, _MAX_CURVES = 200, 10
_METRICS = {"rating": "rating", "return": "return", "reward": "reward per step"}
"""The first of these metrics that has a value is drawn, under this name."""


class Curve:
    """A metric's means over intervals of steps, which widen so that their number is bounded."""

    def __init__(self) -> None:
        self._width = 1
        self._sums: dict[int, Any] = {}
        """By the interval's index, the sums of the steps and of the values, and their count."""

    def add(self, steps: float, value: float) -> None:
        index = int(steps // self._width)
        self._sums[index] = self._sums.get(index, 0) + np.array([steps, value, 1.0])
        while len(self._sums) > _MAX_POINTS:
            narrow, self._sums, self._width = self._sums, {}, 2 * self._width
            for index, sums in narrow.items():
                self._sums[index // 2] = self._sums.get(index // 2, 0) + sums

    def points(self) -> tuple[Any, Any]:
        steps, values, counts = np.transpose([x for _, x in sorted(self._sums.items())])
        return steps / counts, values / counts


class NotebookDisplay:
    """Shows a progress bar, and below it the curves of the rows that it is given."""

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub
        self._ids: dict[str, str] = {}
        self._curves: dict[str, dict[str, Curve]] = defaultdict(lambda: defaultdict(Curve))
        """The curves by metric, and then by label."""
        self._changed = False
        self._next_bar = self._next_curves = 0.0

    def add(self, row: MetricsRow, label: str | None) -> None:
        """Add a row to the curves with this label. With no label, evaluations are drawn too."""
        entries = [(metric, label or "training", row.get(metric)) for metric in _METRICS]
        if label is None:
            entries.append(("return", "evaluation", row.get("evaluation")))
        for metric, name, value in entries:
            if isinstance(value, int | float):
                curves = self._curves[metric]
                if name in curves or len(curves) < _MAX_CURVES:
                    curves[name].add(row["steps"] or 0, value)
                    self._changed = True

    def show(self, share: float, text: str, *, final: bool = False) -> None:
        """Replace the outputs that are due, or with `final` all that have changed."""
        now = time.monotonic()
        if final or now >= self._next_bar:
            self._publish("bar", {"text/html": html_progress(share, text), "text/plain": text})
            self._next_bar = now + _BAR_SECONDS
        if self._changed and (final or now >= self._next_curves):
            with uninterrupted():  # An interrupted import would leave Matplotlib unusable.
                self._draw()

    def _draw(self) -> None:
        from tropism.metrics import curves

        began = time.thread_time()
        metric = next(x for x in _METRICS if x in self._curves)
        points = {name: x.points() for name, x in self._curves[metric].items()}
        picture, size = curves.notebook_png(curves.draw_progress(points, _METRICS[metric]))
        text = f"The {_METRICS[metric]} against the steps"
        self._publish("curves", {"image/png": picture, "text/plain": text}, {"image/png": size})
        pause = max(_CURVE_SECONDS, (time.thread_time() - began) / _CURVE_TIME_SHARE)
        self._next_curves, self._changed = time.monotonic() + pause, False

    def _publish(self, output: str, data: dict[str, str], metadata: Any = None) -> None:
        update = output in self._ids
        transient = {"display_id": self._ids.setdefault(output, uuid.uuid4().hex)}
        self._publisher.publish(data, metadata, transient=transient, update=update)
