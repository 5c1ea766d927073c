"""Trains the runs of `train_many` in a pool of processes, one run per job."""

import dataclasses
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, agent_from
from tropism.agent.learner import Learner
from tropism.cluster.pool import Pool
from tropism.cluster.remote import WorkerContext, to_picklable
from tropism.envs import watchdog
from tropism.envs.factory import open_envs
from tropism.envs.randomized import randomized
from tropism.envs.source import EnvSource
from tropism.experiments import scoring
from tropism.experiments.runs import RunState
from tropism.metrics.accumulator import MetricsAccumulator, MetricsRow
from tropism.metrics.progress import ProgressBar
from tropism.metrics.thinning import Thinner
from tropism.storage.runs import RunFolder
from tropism.training.config import RunConfig
from tropism.training.resume import resume
from tropism.training.train import train
from tropism.utils.errors import Diverged


def take_agent(error: BaseException) -> Agent | None:
    """Remove the agent that `train` attached to the error, and the note that mentions it."""
    notes = [x for x in getattr(error, "__notes__", ()) if not x.startswith("The agent is kept")]
    error.__notes__ = notes
    names = [x for x in ("agent", "tropism_agent") if isinstance(vars(error).get(x), Agent)]
    return vars(error).pop(names[0]) if names else None


@dataclasses.dataclass
class _Result:
    """The result of a job. After an error, it holds what was learned until then."""

    contents: Any = None
    metrics: MetricsRow = dataclasses.field(default_factory=dict)
    score: scoring.Score | None = None
    failure: str | None = None
    error: Exception | None = None
    files: dict[str, bytes] | None = None
    rows: list[MetricsRow] = dataclasses.field(default_factory=list)
    """The thinned metrics of a run that has no folder."""


@dataclasses.dataclass
class _Job:
    """Trains one run in another process."""

    learner_fields: dict[str, Any]
    source: EnvSource
    config: RunConfig
    device: str | None
    step_seconds: float
    folder: Path | dict[str, bytes] | None
    """The run folder, or its files if there may be no shared file system."""

    def __call__(self, context: WorkerContext) -> _Result:
        with watchdog.time_limit(self.step_seconds):
            if not isinstance(self.folder, dict):
                return self._run(self.folder)
            with tempfile.TemporaryDirectory() as folder:
                RunFolder(Path(folder)).put_files(self.folder)
                result = self._run(Path(folder))
                result.files = RunFolder(Path(folder)).files()
                return result

    def _run(self, out: Path | None) -> _Result:
        run, result = RunState(agent_from(Learner(**self.learner_fields)), None), _Result()
        env, kwargs = self.source.load()
        try:
            try:
                self._train(run, env, kwargs, out, result.rows)
            except Diverged as error:
                run.agent, result.failure = take_agent(error) or run.agent, str(error)
            if self.config.eval_episodes:
                with open_envs(randomized(env, self.config.randomize), None, 1, kwargs) as envs:
                    run.evaluate(envs, self.config.eval_episodes)
        except Exception as error:
            run.agent = take_agent(error) or run.agent
            if out is not None:
                error.__notes__ = []  # They name this run's folder, which may be a temporary one.
            result.error = to_picklable(error)
        if result.error is None or run.learner.steps:
            progress = run.core.resume_state()
            result.contents = saving.contents(run.learner, replay=True, progress=progress)
            result.metrics, result.score = run.core.metrics, run.score
        return result

    def _train(
        self,
        run: RunState,
        env: Any,
        kwargs: dict[str, Any],
        out: Path | None,
        rows: list[MetricsRow],
    ) -> None:
        thinner = Thinner()

        def record_row(row: Any) -> None:
            if out is None and (kept := thinner.thin(row)):
                rows.append(kept)
            total = row["episodes"] * (row["return"] or 0)
            run.recent.add(MetricsAccumulator(episodes=row["episodes"], returns=total))

        learner, config = run.learner, self.config
        options: dict[str, Any] = {"callback": record_row, "progress": False, "device": self.device}
        options |= {"env": env, "env_kwargs": kwargs}
        learner.state = learner.initial_state()
        if out is None:
            options |= {"envs": learner.problem.envs, "eval_episodes": config.eval_episodes}
            train(algorithm=run.agent, steps=config.steps, randomize=config.randomize, **options)
        else:
            resumed = resume(out, algorithm=learner.requested, mlflow=False, **options)
            assert isinstance(resumed, Agent)
            run.agent = resumed


def train_in_pool(
    runs: Sequence[RunState],
    config: RunConfig,
    pool: Pool,
    devices: Sequence[str | None],
    step_seconds: float,
    bar: ProgressBar,
) -> None:
    """Train the runs, assigning the devices in turn. An error in one run stops the others."""
    source = EnvSource.of(config.env, config.env_kwargs)
    config = dataclasses.replace(config, env=None, env_kwargs=None)
    waiting = list(zip(runs, itertools.cycle(devices)))
    while waiting or pool.running:
        while waiting and pool.running < pool.size:
            run, device = waiting.pop(0)
            fields = {x: getattr(run.learner, x) for x in ("requested", "problem", "seed")}
            folder = None
            if run.folder is not None:
                folder = run.folder.folder if pool.shares_files else run.folder.files()
            pool.submit(run, _Job(fields, source, config, device, step_seconds, folder))
        run, reply = pool.next()
        result = reply._replace(warned=[]).result()
        if result.files is not None:
            with run.folder.locked():
                run.folder.put_files(result.files)
        if result.contents is not None:
            arrays, header = result.contents
            restored = saving.restore(Path(), arrays, header, run.learner.requested)
            run.agent = agent_from(*restored)
            run.core.metrics, run.evaluated = result.metrics, result.score
        for row in result.rows if run.folder is None else run.folder.rows():
            run.report(row)
        if result.error is not None:
            raise result.error
        run.failure, run.findings = result.failure, [text for text, _ in reply.warned]
        bar.advance(config.steps)
