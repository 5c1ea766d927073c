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
from tropism.utils.credentials import redact
from tropism.utils.errors import Diverged, TropismError
from tropism.utils.files import writing

RUNGS = (1, 3, 9, 27)
"""A trial is evaluated after these shares of its steps, of which the last is all."""
_FAILURES = 3
"""So many errors, before any trial has had a score, end the search."""
_OVER = (TrialState.COMPLETE, TrialState.PRUNED)


@contextlib.contextmanager
def open_study(
    folder: Path | None, plan: Mapping[str, Any], space: SearchSpace
) -> Iterator[optuna.Study]:
    """A folder that holds a study goes on with it, if its `plan` and its `space` are the same."""
    with contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        storage = None if folder is None else stack.enter_context(_storage(folder))
        study = optuna.create_study(
            storage=storage, study_name="tropism", direction="maximize", load_if_exists=True
        )
        if folder is not None:
            if (saved := study.user_attrs.get("plan")) is not None:
                saved = migrations.upgrade("study", saved, folder)
            agreed = study_config.agree(saved, plan, space, folder)
            study.set_user_attr("plan", {**agreed, "format": migrations.FORMAT})
        # Seeded by the count too, so that a study that goes on does not draw the same again.
        seed = (plan["seed"] * 100_003 + len(study.trials)) % 2**32
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=10)
        yield study


def _connect(file: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(file)
    connection.execute("PRAGMA secure_delete = ON")  # A plan that is replaced leaves no trace.
    return connection


@contextlib.contextmanager
def _storage(folder: Path) -> Iterator[Any]:
    import filelock

    file, lock = folder / "study.db", filelock.FileLock(folder / ".lock")
    if not file.exists() and any(x.name != ".lock" for x in folder.glob("*")):
        raise TropismError(f"{folder} is in use, and holds no study. Choose another folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise TropismError(f"Another process is tuning in {folder}.") from None
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        opening = {"creator": lambda: _connect(file)}  # A URL could not hold every name.
        try:
            storage = optuna.storages.RDBStorage("sqlite:///study.db", opening)
        except Exception as error:
            raise TropismError(f"Optuna cannot open {file}: {error}") from error
        stack.callback(storage.engine.dispose)
        stack.callback(storage.remove_session)
        yield storage


def finished(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=_OVER)


def note_horizon(study: optuna.Study, outcome: Outcome) -> None:
    """Have the study remember that one of its scores is not of whole episodes."""
    if outcome.horizon is not None:
        study.set_user_attr("horizon", max(outcome.horizon, study.user_attrs.get("horizon", 0)))


@dataclasses.dataclass
class _Running:
    trial: optuna.Trial
    settings: Any
    outcomes: dict[int, Outcome | None]
    """The latest of each seed."""
    rung: int = 0
    waiting: int = 0
    error: Exception | None = None


@dataclasses.dataclass
class Search:
    """Between two rungs a training belongs to no process, so none needs to reach the study."""

    study: optuna.Study
    space: SearchSpace
    course: TrialRunner
    pool: Pool
    seeds: range
    """The first trial's. Each has its own, so that one unlucky seed cannot spoil them all."""
    episodes: int
    prune: bool
    told: Callable[[optuna.trial.FrozenTrial], None]

    def run(self, trials: int) -> None:
        # Not the study's own pruner, or Optuna would sample each bracket from its trials alone.
        self._hyperband = optuna.pruners.HyperbandPruner(RUNGS[0], RUNGS[-1], RUNGS[1] // RUNGS[0])
        if not self.study.trials:
            self.study.enqueue_trial(self.space.nearest_to_base())
        self._take_up_the_interrupted()
        self._errors = 0
        self._left = trials - len(finished(self.study))
        while self._left > 0 or self.pool.running:
            if self._left > 0 and self.pool.running < self.pool.size:
                self._left -= 1
                self._begin()
            else:
                (running, seed), reply = self.pool.next()
                self._hear(running, seed, reply)

    def _take_up_the_interrupted(self) -> None:
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            self.study.enqueue_trial(trial.params)
            self.study.tell(trial.number, state=TrialState.FAIL)

    def _begin(self) -> None:
        trial = self.study.ask()
        seeds = [seed + trial.number * len(self.seeds) for seed in self.seeds]
        running = _Running(trial, None, dict.fromkeys(seeds))
        try:
            running.settings = self.space.settings(self.space.suggest(trial))
        except TropismError as error:
            running.error = error
            self._judge(running)
        else:
            self._go_on(running)

    def _steps_to(self, rung: int) -> int:
        return math.ceil(self.course.steps * rung / RUNGS[-1])

    def _go_on(self, running: _Running) -> None:
        until = self._steps_to(RUNGS[running.rung])
        for seed, outcome in running.outcomes.items():
            arguments = running.settings, seed, outcome and outcome.saved, until, self.episodes, 0
            self.pool.submit((running, seed), self.course.run, *arguments)
            running.waiting += 1

    def _hear(self, running: _Running, seed: int, reply: Reply) -> None:
        running.waiting -= 1
        try:
            running.outcomes[seed] = outcome = reply.result()
            note_horizon(self.study, outcome)
        except (RemoteError, TropismError) as error:
            running.error = error
        if not running.waiting:
            self._judge(running)

    def _judge(self, running: _Running) -> None:
        trial, outcomes = running.trial, list(filter(None, running.outcomes.values()))
        trial.set_user_attr("steps", sum(outcome.steps for outcome in outcomes))
        if (error := running.error) is not None:
            self._fail(trial, error)
            return
        score = statistics.fmean(outcome.score for outcome in outcomes)
        taken = min(outcome.steps for outcome in outcomes)  # A long rollout may pass several rungs.
        running.rung = sum(self._steps_to(rung) <= taken for rung in RUNGS)
        trial.set_user_attr("scores", [*trial.user_attrs.get("scores", ()), (taken, score)])
        # Hyperband spares all who tie, as those do that have learned nothing. So ties go by lot.
        lot = 1e-9 * (1 + abs(score)) * random.Random(trial.number).random()
        trial.report(score + lot, RUNGS[running.rung - 1])
        if running.rung == len(RUNGS):
            self._end(trial, "complete", score)
        elif self._behind(trial.number):
            self._end(trial, "pruned")
        else:
            self._go_on(running)

    def _behind(self, number: int) -> bool:
        """The first trial stands for the defaults, and is always played out."""
        trial = self.study.get_trials(deepcopy=False)[number]
        return self.prune and self._hyperband.prune(self.study, trial) and number > 0

    def _fail(self, trial: optuna.Trial, error: Exception) -> None:
        """It is told as "pruned", since the sampler learns nothing from one that "failed"."""
        trial.set_user_attr("error", redact(last_line(str(error))))
        scored = any(x.intermediate_values for x in self.study.get_trials(deepcopy=False))
        if scored or isinstance(error, Diverged):
            self._end(trial, "diverged" if isinstance(error, Diverged) else "failed")
            return
        self.study.tell(trial, state=TrialState.FAIL)  # The settings are hardly to blame.
        self._left, self._errors = self._left + 1, self._errors + 1
        if self._errors == _FAILURES:
            error.add_note(f"The first {_FAILURES} trials failed, so the search has stopped.")
            raise error

    def _end(self, trial: optuna.Trial, outcome: str, score: float | None = None) -> None:
        trial.set_user_attr("outcome", outcome)
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        with warnings.catch_warnings(action="ignore"):
            self.told(self.study.tell(trial, score, state))
