"""An Optuna study, its folder, and the search that fills it."""

import contextlib
import dataclasses
import math
import random
import sqlite3
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from tropism.cluster.pool import Pool
from tropism.cluster.remote import RemoteError, Reply, last_line
from tropism.experiments import study_config
from tropism.experiments.search_space import SearchSpace
from tropism.experiments.trials import Outcome, TrialRunner
from tropism.storage import migrations
from tropism.storage.runs import RunFolder
from tropism.utils.credentials import redact
from tropism.utils.errors import Diverged, TropismError

RUNGS = (1, 3, 9, 27)
"""The points at which a trial is evaluated, in 27ths of its steps."""
_MAX_ERRORS = 3
"""The number of errors that ends the search if no trial has a score yet."""
_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)


@contextlib.contextmanager
def open_study(
    folder: Path | None, description: Mapping[str, Any], space: SearchSpace
) -> Iterator[optuna.Study]:
    """Create a study, or continue the one in `folder` if its description and space match."""
    with contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        storage = None if folder is None else stack.enter_context(_open_storage(folder))
        study = optuna.create_study(
            storage=storage, study_name="tropism", direction="maximize", load_if_exists=True
        )
        if folder is not None:
            if (saved := study.user_attrs.get("plan")) is not None:
                saved = migrations.upgrade("study", saved, folder)
            reconciled = study_config.reconcile(saved, description, space, folder)
            study.set_user_attr("plan", {**reconciled, "format": migrations.FORMAT})
        # The seed includes the count, so that a continued study does not repeat its samples.
        seed = (description["seed"] * 100_003 + len(study.trials)) % 2**32
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=10)
        yield study


def _connect(file: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(file)
    connection.execute("PRAGMA secure_delete = ON")  # Erase a description that is replaced.
    return connection


@contextlib.contextmanager
def _open_storage(folder: Path) -> Iterator[Any]:
    file = folder / "study.db"
    if not file.exists() and any(x.name != ".lock" for x in folder.glob("*")):
        raise TropismError(f"{folder} is in use, and holds no study. Choose another folder.")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(RunFolder(folder).locked())
        except TropismError as error:
            if isinstance(error.__cause__, OSError):  # The folder cannot be written.
                raise
            raise TropismError(f"Another process is tuning in {folder}.") from None
        engine_kwargs = {"creator": lambda: _connect(file)}  # Not every path fits in a URL.
        try:
            storage = optuna.storages.RDBStorage("sqlite:///study.db", engine_kwargs)
        except Exception as error:
            raise TropismError(f"Optuna cannot open {file}: {error}") from error
        stack.callback(storage.engine.dispose)
        stack.callback(storage.remove_session)
        yield storage


def finished_trials(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=_FINISHED)


def record_horizon(study: optuna.Study, outcome: Outcome) -> None:
    """Record in the study that a score includes truncated episodes, if it does."""
    if outcome.horizon is not None:
        study.set_user_attr("horizon", max(outcome.horizon, study.user_attrs.get("horizon", 0)))


@dataclasses.dataclass
class _RunningTrial:
    trial: optuna.Trial
    settings: Any
    outcomes: dict[int, Outcome | None]
    """The latest outcome of each seed."""
    rung: int = 0
    pending: int = 0
    error: Exception | None = None


@dataclasses.dataclass
class Search:
    """Runs trials in a pool, one rung per job, so that only this process accesses the study."""

    study: optuna.Study
    space: SearchSpace
    runner: TrialRunner
    pool: Pool
    seeds: range
    """The first trial's seeds. Each trial has its own, so one unlucky seed cannot affect all."""
    episodes: int
    prune: bool
    on_trial_end: Callable[[optuna.trial.FrozenTrial], None]

    def run(self, trials: int) -> None:
        # Not the study's own pruner, or Optuna would sample each bracket from its trials alone.
        self._hyperband = optuna.pruners.HyperbandPruner(RUNGS[0], RUNGS[-1], RUNGS[1] // RUNGS[0])
        if not self.study.trials:
            self.study.enqueue_trial(self.space.nearest_to_base())
        self._requeue_interrupted()
        self._errors = 0
        self._remaining = trials - len(finished_trials(self.study))
        while self._remaining > 0 or self.pool.running:
            if self._remaining > 0 and self.pool.running < self.pool.size:
                self._remaining -= 1
                self._start_trial()
            else:
                (running, seed), reply = self.pool.next()
                self._receive(running, seed, reply)

    def _requeue_interrupted(self) -> None:
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            self.study.enqueue_trial(trial.params)
            self.study.tell(trial.number, state=TrialState.FAIL)

    def _start_trial(self) -> None:
        trial = self.study.ask()
        seeds = [seed + trial.number * len(self.seeds) for seed in self.seeds]
        running = _RunningTrial(trial, None, dict.fromkeys(seeds))
        try:
            running.settings = self.space.settings(self.space.suggest(trial))
        except TropismError as error:
            running.error = error
            self._finish_rung(running)
        else:
            self._submit_rung(running)

    def _steps_to(self, rung: int) -> int:
        return math.ceil(self.runner.steps * rung / RUNGS[-1])

    def _submit_rung(self, running: _RunningTrial) -> None:
        until = self._steps_to(RUNGS[running.rung])
        for seed, outcome in running.outcomes.items():
            arguments = running.settings, seed, outcome and outcome.saved, until, self.episodes, 0
            self.pool.submit((running, seed), self.runner.run, *arguments)
            running.pending += 1

    def _receive(self, running: _RunningTrial, seed: int, reply: Reply) -> None:
        running.pending -= 1
        try:
            running.outcomes[seed] = outcome = reply.result()
            record_horizon(self.study, outcome)
        except (RemoteError, TropismError) as error:
            running.error = error
        if not running.pending:
            self._finish_rung(running)

    def _finish_rung(self, running: _RunningTrial) -> None:
        trial, outcomes = running.trial, list(filter(None, running.outcomes.values()))
        trial.set_user_attr("steps", sum(outcome.steps for outcome in outcomes))
        if (error := running.error) is not None:
            self._fail(trial, error)
            return
        score = statistics.fmean(outcome.score for outcome in outcomes)
        taken = min(outcome.steps for outcome in outcomes)  # A long rollout may pass several rungs.
        running.rung = sum(self._steps_to(rung) <= taken for rung in RUNGS)
        trial.set_user_attr("scores", [*trial.user_attrs.get("scores", ()), (taken, score)])
        # Hyperband keeps all trials that tie, such as untrained ones, so break ties at random.
        jitter = 1e-9 * (1 + abs(score)) * random.Random(trial.number).random()
        trial.report(score + jitter, RUNGS[running.rung - 1])
        if running.rung == len(RUNGS):
            self._end(trial, "complete", score)
        elif self._should_prune(trial.number):
            self._end(trial, "pruned")
        else:
            self._submit_rung(running)

    def _should_prune(self, number: int) -> bool:
        """Return whether to prune a trial. The first represents the defaults, and never is."""
        trial = self.study.get_trials(deepcopy=False)[number]
        return self.prune and self._hyperband.prune(self.study, trial) and number > 0

    def _fail(self, trial: optuna.Trial, error: Exception) -> None:
        """End a trial that raised. Optuna is told "pruned", since its sampler ignores failures."""
        trial.set_user_attr("error", redact(last_line(str(error))))
        scored = any(x.intermediate_values for x in self.study.get_trials(deepcopy=False))
        if scored or isinstance(error, Diverged):
            self._end(trial, "diverged" if isinstance(error, Diverged) else "failed")
            return
        self.study.tell(trial, state=TrialState.FAIL)  # The settings are unlikely to be the cause.
        self._remaining, self._errors = self._remaining + 1, self._errors + 1
        if self._errors == _MAX_ERRORS:
            error.add_note(f"The first {_MAX_ERRORS} trials failed, so the search has stopped.")
            raise error

    def _end(self, trial: optuna.Trial, outcome: str, score: float | None = None) -> None:
        trial.set_user_attr("outcome", outcome)
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        with warnings.catch_warnings(action="ignore"):
            self.on_trial_end(self.study.tell(trial, score, state))
