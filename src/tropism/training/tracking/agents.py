"""What MLflow is told about the training of an agent or a team."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tropism.agent import saving
from tropism.agent.core import Core
from tropism.core.settings import flatten_settings
from tropism.envs import env_spec
from tropism.metrics.accumulator import MetricsRow
from tropism.storage.runs import RunFolder
from tropism.training.tracking.target import Target
from tropism.training.tracking.tracker import TrackedRun, Tracker, status_after

_OPTIONS = ("steps", "eval_every", "eval_episodes", "target_return", "rewards")


def task_parameters(description: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment and the options of a description such as `run.json`."""
    params = {"env": description.get("env") or description.get("env_name")}
    params |= {name: description.get(name) for name in _OPTIONS}
    params["workers"] = description.get("staffing", {}).get("workers")
    params |= {f"simulator.{name}": x for name, x in description.get("simulator", {}).items()}
    for key in ("env_kwargs", "randomize"):
        arguments = env_spec.format_arguments({"env_kwargs": description.get(key, {})})
        params |= {f"{key}.{name}": x for name, x in arguments.items()}
    return {name: str(x) for name, x in params.items() if x is not None}


def parameters(core: Core[Any], description: Mapping[str, Any]) -> dict[str, str]:
    """Return a run's parameters. The settings have the names and the text that `--set` reads."""
    learner, described = core.learner, saving.describe(core.learner)
    own = {"algorithm": described["algorithm"], "seed": learner.seed}
    own["envs"] = description.get("envs", learner.envs)
    return dict(flatten_settings({**described["settings"], **own})) | task_parameters(description)


def finish(run: TrackedRun, core: Core[Any], status: str, first_step: int = 0) -> None:
    """End the run. If it has trained, send its last metrics and the agent with its policy."""
    if core.learner.steps <= first_step:
        run.finish(status)
        return
    if (core.metrics.get("steps") or 0) > first_step:
        run.log(core.metrics, last=True)
    if core.selection is not None:
        run.describe({}, {"selection": str(core.selection)})

    def write(path: Any) -> None:
        saving.save(core.learner, path, core.resume_state(), replay=False)

    run.finish(status, {"agent.safetensors": write})


@dataclasses.dataclass
class Tracking:
    """The tracking of one call of `train` or `resume`."""

    target: Target
    description: Mapping[str, Any]
    arguments: Any
    """The environment's arguments, with their credentials."""
    folder: RunFolder | None
    progress: bool

    @contextlib.contextmanager
    def running(self, core: Core[Any], first_step: int) -> Iterator[Callable[[MetricsRow], None]]:
        """Send the rows that the folder already has, and yield a function that sends another."""
        rows = self.folder.rows() if self.folder else []
        with Tracker(self.target, self.arguments, self.folder, progress=self.progress) as tracker:
            run = TrackedRun(
                tracker,
                parameters(core, self.description),
                name=self.folder.folder.name if self.folder else None,
                folder=self.folder,
                first_step=first_step,
                seconds=max((row.get("seconds") or 0 for row in rows), default=0),
            )
            for row in rows:
                run.log(row)
            try:
                yield run.log
            except BaseException as error:
                finish(run, core, status_after(error), first_step)
                raise
            finish(run, core, status_after(None), first_step)

    def send_finished(self, core: Core[Any]) -> None:
        """Send what MLflow lacks of a run that has no steps left."""
        with self.running(core, first_step=0):
            pass
