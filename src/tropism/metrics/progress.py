"""The progress bar, on standard error or in a notebook."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from tropism.metrics.accumulator import EpisodeWindow, MetricsAccumulator, MetricsRow
from tropism.metrics.notebook import NotebookDisplay
from tropism.utils.notebook import kernel_shell

_LOG_INTERVAL = 15.0
_RECENT_EPISODES = 50


class ProgressBar:
    """Shows steps, recent return, speed and time left. In a log file, it prints periodic lines."""

    def __init__(self, total: int, done: int, *, enabled: bool) -> None:
        shell = kernel_shell() if enabled else None
        self._notebook = None if shell is None else NotebookDisplay(shell)
        enabled = enabled and shell is None
        console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=console,
            refresh_per_second=4,
            disable=not (enabled and console.is_terminal),
            redirect_stdout=False,  # What the user prints belongs on standard output.
        )
        self._task = self._bar.add_task("compiling", total=total, completed=done)
        self._total = total
        self._recent = EpisodeWindow(_RECENT_EPISODES)
        self._score = ""
        self._next_line = time.monotonic() + _LOG_INTERVAL

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        self._show_in_notebook()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._notebook:
            self._show_in_notebook(final=True)
        elif self._bar.disable:
            self._print_line()
        else:
            self._bar.stop()

    def add(self, accumulator: MetricsAccumulator) -> None:
        """Update the recent return. Until an episode ends, the mean reward is shown instead."""
        self._recent.add(accumulator)
        if "rating" in accumulator.means:
            self._score = f"  rating {accumulator.means['rating'][0]:.3g}"
        elif self._recent.episodes:
            self._score = f"  return {self._recent.mean_return:.5g}"
        elif accumulator.steps:
            self._score = f"  reward per step {accumulator.rewards / accumulator.steps:.4g}"

    def plot(self, row: MetricsRow, label: str | None = None) -> None:
        """In a notebook, add a row to the learning curve. Runs with one label are averaged."""
        if self._notebook:
            self._notebook.add(row, label)

    def advance(self, steps: int) -> None:
        self.set_steps(int(self._bar.tasks[0].completed) + steps)

    def set_steps(self, steps: int) -> None:
        self._bar.update(self._task, completed=min(steps, self._total))
        speed = self._bar.tasks[0].speed
        rate = f"  {speed:,.{0 if speed >= 10 else 2}f} steps/s" if speed else ""
        text = f"{steps:,}/{self._total:,}{self._score}{rate}"
        self._bar.update(self._task, description=text)
        if self._notebook:
            self._show_in_notebook()
        elif self._bar.disable and time.monotonic() >= self._next_line:
            self._print_line()

    def _time_left(self) -> str:
        seconds = self._bar.tasks[0].time_remaining
        return f"  {seconds:.0f} s left" if seconds else ""

    def _show_in_notebook(self, *, final: bool = False) -> None:
        if self._notebook:
            task = self._bar.tasks[0]
            text = task.description + ("" if final else self._time_left())
            self._notebook.show(task.percentage / 100, text, final=final)

    def _print_line(self) -> None:
        task = self._bar.tasks[0]
        if task.completed:
            self._bar.console.print(task.description + self._time_left(), soft_wrap=True)
        self._next_line = time.monotonic() + _LOG_INTERVAL
