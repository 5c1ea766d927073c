"""Drops metrics that follow each other too closely to be worth sending or drawing."""

from tropism.metrics.accumulator import MetricsRow

_STEP_SHARE, _SECONDS = 0.01, 5.0
"""A value is kept once the steps have grown by this share, or this much time has passed."""


class Thinner:
    """Keeps a few hundred values of each metric from a fast run, and all from a slow one."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, float]] = {}
        """By the metric's name, the steps and seconds of its latest value that was kept."""

    def thin(self, row: MetricsRow, *, last: bool = False) -> MetricsRow:
        """Return the row's values to keep, with its steps and seconds, or else an empty row.

        Evaluations are always kept, and so is the `last` row. No value is kept twice.
        """
        steps, seconds, kept = row.get("steps") or 0, row.get("seconds") or 0, {}
        for name, value in row.items():
            if name in ("steps", "seconds") or not isinstance(value, int | float):
                continue
            old_steps, old_seconds = self._latest.get(name, (-1, 0))
            due = steps >= old_steps * (1 + _STEP_SHARE) or seconds >= old_seconds + _SECONDS
            if steps > old_steps and (due or last or name == "evaluation"):
                self._latest[name], kept[name] = (steps, seconds), value
        return {"steps": steps, "seconds": seconds, **kept} if kept else {}
