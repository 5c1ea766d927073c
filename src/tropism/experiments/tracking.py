"""Sends `train_many` and `tune` to MLflow, each as one run with further runs nested in it."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tropism.algorithms import Algorithm
from tropism.core.settings import flatten_settings
from tropism.experiments.runs import RunState
from tropism.experiments.study_config import settings_to_json
from tropism.experiments.tune_report import Trial, Tuning, table
from tropism.metrics.statistics import Summary
from tropism.storage.runs import RunFolder
from tropism.training.tracking import agents
from tropism.training.tracking.target import Target
from tropism.training.tracking.tracker import TrackedRun, Tracker, status_after


@contextlib.contextmanager
def tracking_runs(
    target: Target | None,
    runs: Sequence[RunState],
    description: Mapping[str, Any],
    arguments: Any,
    *,
    progress: bool,
) -> Iterator[None]:
    """Send each run's rows as they are reported, and its score and agent at the end."""
    if target is None:
        yield
        return
    folder = runs[0].folder and RunFolder(runs[0].folder.folder.parent)
    with Tracker(target, arguments, folder, progress=progress) as tracker:
        name = folder.folder.name if folder else None
        parent, children = TrackedRun(tracker, agents.task_parameters(description), name=name), []
        for run in runs:
            params = agents.parameters(run.core, description)
            name = f"{run.label}, seed {run.learner.seed}"
            child = TrackedRun(tracker, params, name=name, folder=run.folder, parent=parent)
            run.listeners.append(child.log)
            children.append(child)
        error = None
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            for run, child in zip(runs, children, strict=True):
                if error is None:
                    child.log_results({"score": run.score.mean}, run.learner.steps)
                agents.finish(child, run.core, "FAILED" if run.failure else status_after(error))


class TrackedStudy:
    """Sends each trial as it ends, and then the result. A study's folder continues its run."""

    def __init__(
        self, tracker: Tracker, description: Mapping[str, Any], base: Algorithm, folder: Path | None
    ) -> None:
        self._tracker, self._task = tracker, agents.task_parameters(description)
        self._steps: int = description["steps"]
        options = {x: description[x] for x in ("seed", "seeds", "prune")}
        params = dict(flatten_settings({**settings_to_json(base), **options})) | self._task
        name, run = (folder.name, RunFolder(folder)) if folder else (None, None)
        self._run = TrackedRun(tracker, params, name=name, folder=run)

    def add(self, trial: Trial, settings: Algorithm) -> None:
        params = dict(flatten_settings(settings_to_json(settings))) | self._task
        run = TrackedRun(self._tracker, params, name=f"trial {trial.number}", parent=self._run)
        run.describe(
            {}, {"outcome": trial.outcome, **({"error": trial.error} if trial.error else {})}
        )
        for steps, score in trial.scores.items():
            run.log_results({"score": score}, steps)
        run.finish("FINISHED" if trial.outcome in ("complete", "pruned") else "FAILED")
        self._tracker.warn_if_failing()

    def finish(self, result: Tuning, best: Mapping[str, Any]) -> None:
        tested: dict[str, Summary] = {"winner": result.winner, "defaults": result.defaults}
        scores = {f"score/{name}": x.interquartile_mean for name, x in tested.items() if x.scores}
        self._run.log_results(scores, self._steps)
        texts = {"best.json": json.dumps(best, indent=2), "trials.csv": table(result.trials)}
        texts["summary.txt"] = str(result)
        writers = {
            name: functools.partial(Path.write_text, data=x, encoding="utf-8")
            for name, x in texts.items()
        }
        self._run.finish(status_after(None), writers)
