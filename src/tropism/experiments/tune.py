"""`tune`: search for better settings, and test the winner on seeds outside the search."""

import contextlib
import functools
import io
import json
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tropism.agent.agent import require_settings
from tropism.algorithms import Algorithm
from tropism.algorithms.ppo import PPO
from tropism.cluster.factory import open_pool, read_cluster
from tropism.cluster.pool import Pool
from tropism.cluster.remote import last_line
from tropism.core.settings import custom_fields
from tropism.envs import env_spec, watchdog
from tropism.envs.source import EnvSource
from tropism.experiments import scoring, study_config, tune_report
from tropism.experiments.search_space import SearchSpace
from tropism.experiments.tracking import TrackedStudy
from tropism.experiments.trials import TrialRunner
from tropism.experiments.tune_report import Trial, Tuning
from tropism.metrics.fonts import set_fonts
from tropism.metrics.statistics import Summary
from tropism.storage.runs import RunFolder
from tropism.training.tracking.target import MlflowOption, read_target
from tropism.training.tracking.tracker import Tracker
from tropism.utils.credentials import redact
from tropism.utils.errors import Diverged, TropismError, warn
from tropism.utils.files import write_atomically
from tropism.utils.optional import require_extra
from tropism.utils.parsing import read_count

_ATTEMPTS = 3
_TRIALS_PER_FINALIST, _MAX_FINALISTS, _FINAL_SEEDS = 10, 5, 2
_SEARCH_SEEDS = 1_000_000
"""The first seed of the trials, far from the seeds of the final tests."""
_TEST_OFFSET, _FINAL_OFFSET = 1, 2
"""The offsets of the episode seeds for the test and the finalists. The search uses 0."""
_TEST_MULTIPLE = 5
"""The final tests use this many times `eval_episodes`."""


def tune(
    env: Any,
    algorithm: Algorithm = PPO(),  # noqa: B008
    *,
    steps: int,
    trials: int = 40,
    space: Mapping[str, Any] | None = None,
    seeds: int = 1,
    test_seeds: int = 5,
    seed: int = 0,
    prune: bool = True,
    eval_episodes: int = 20,
    envs: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    processes: int | None = None,
    device: str | None = None,
    progress: bool = True,
    step_seconds: float | None = None,
    mlflow: MlflowOption = None,
) -> Tuning:
    """Search for the settings that score best after `steps`. The result's `algorithm` has them.

    If the winner does worse than the defaults on fresh seeds, the result has the defaults.

    Args:
        env: As for `train`.
        algorithm: The settings to vary, which are also the defaults to compare the winner with.
        steps: The steps of each run.
        trials: How many settings to try in all, including those that `out` holds already.
        space: For each setting's name, a list of choices or a range as `(low, high)`. By default,
            the algorithm's own space, without the settings that you have changed.
        seeds: A trial's score is the mean of this many runs.
        test_seeds: Further seeds, on which the winner and the defaults are trained at the end.
        seed: Seeds the search and its runs.
        prune: Whether Hyperband stops trials that are behind.
        eval_episodes: The episodes of each evaluation. The final test has five times as many.
        envs: The environments of each run, as for `train`.
        env_kwargs: As for `train`.
        out: A folder for the study and its results. A study that it holds is continued.
        cluster: As for `train_many`.
        processes: The most runs at a time. By default, one for each core.
        device: As for `train`, in each process.
        progress: Whether to show each trial's end on standard error.
        step_seconds: As for `train_many`. A trial that hangs in every attempt has failed.
        mlflow: As for `train`. Each trial has an MLflow run, nested in one for the study.
    """
    require_extra("tune", "Tuning", "optuna")
    from tropism.experiments import study as studies

    search_space = SearchSpace(require_settings(algorithm), space)
    steps, count = read_count("steps", steps), read_count("trials", trials)
    first = read_count("seed", seed, minimum=0)
    episodes = read_count("eval_episodes", eval_episodes)
    seeds, prune = read_count("seeds", seeds), bool(prune)
    search_seeds = range(first + _SEARCH_SEEDS, first + _SEARCH_SEEDS + seeds)
    final_seeds = range(first, first + _FINAL_SEEDS)
    test_seeds = read_count("test_seeds", test_seeds, minimum=0)
    fresh_seeds = range(final_seeds.stop, final_seeds.stop + test_seeds)
    envs = None if envs is None else read_count("envs", envs)
    max_processes = None if processes is None else read_count("processes", processes)
    folder = None if out is None else Path(out).expanduser().absolute()
    limit = watchdog.read_seconds(step_seconds)
    target = read_target(mlflow, None if folder is None else RunFolder(folder))
    runner = TrialRunner(EnvSource.of(env, env_kwargs), steps, envs, device, limit)
    description = {**env_spec.describe(env, env_kwargs), "steps": steps, "envs": envs}
    description |= {"seed": first, "seeds": seeds, "eval_episodes": episodes, "prune": prune}

    def to_trial(optuna_trial: Any) -> Trial:
        attrs = optuna_trial.user_attrs
        point = {name: optuna_trial.params[name] for name in search_space.axes}
        scores, error = dict(attrs.get("scores", ())), redact(attrs.get("error", ""), env_kwargs)
        return Trial(optuna_trial.number, attrs["outcome"], scores, attrs["steps"], point, error)

    def log(text: object) -> None:
        if progress:
            print(str(text).strip(), file=sys.stderr, flush=True)

    def report(optuna_trial: Any) -> None:
        log(trial := to_trial(optuna_trial))
        if tracked is not None:
            tracked.add(trial, search_space.settings(trial.settings))

    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(open_pool(read_cluster(cluster), max_processes, device))
        pool.submit(None, runner.check, algorithm)
        pool.next()[1].result()
        with studies.open_study(folder, description, search_space) as study:
            tracked = None
            if target is not None:
                tracker = stack.enter_context(Tracker(target, env_kwargs, None, progress=progress))
                tracked = TrackedStudy(tracker, description, search_space.base, folder)
            parts = study, search_space, runner, pool, search_seeds, episodes, prune
            studies.Search(*parts, report).run(count)
            ranked = _rank_trials(list(map(to_trial, studies.finished_trials(study))))
            test = functools.partial(_test_settings, study, runner, pool, _TEST_MULTIPLE * episodes)
            max_finalists = min(len(ranked) // _TRIALS_PER_FINALIST, _MAX_FINALISTS)
            if len(finalists := [x for x in ranked[:max_finalists] if x.outcome == "complete"]) > 1:
                log(f"Training the best {len(finalists)} trials on {len(final_seeds)} more seeds.")
                named = {f"trial {x.number}": search_space.settings(x.settings) for x in finalists}
                means = [np.mean(x.scores) for x in test(named, final_seeds, _FINAL_OFFSET)]
                ranked.insert(0, ranked.pop(int(np.argmax(np.nan_to_num(means, nan=-np.inf)))))
            if folder is not None:
                _write_trials(folder, ranked, search_space)
            if fresh_seeds:
                log(f"Training the winner and the defaults on {len(fresh_seeds)} fresh seeds.")
            best = search_space.settings(ranked[0].settings)
            pair = {f"trial {ranked[0].number}": best, "the defaults": search_space.base}
            winner, defaults = test(pair, fresh_seeds, _TEST_OFFSET)
            horizon = study.user_attrs.get("horizon")
        if horizon is not None:
            warn(scoring.truncation_message(horizon), stacklevel=2)
        if tune_report.winner_is_worse(winner, defaults):
            best = search_space.base
        budget = steps * seeds
        unspent = sum(max(budget - trial.steps, 0) for trial in ranked if trial.outcome == "pruned")
        result = Tuning(best, ranked, winner, defaults, unspent / (budget * len(ranked)), horizon)
        best_config = {**study_config.settings_to_json(best), "steps": steps, "envs": envs}
        if folder is not None:
            _write_best(folder, best_config)
            write_atomically(folder / "summary.txt", f"{result}\n".encode())
        if tracked is not None:
            tracked.finish(result, best_config)
    return result


def _rank_trials(trials: list[Trial]) -> list[Trial]:
    def rank(trial: Trial) -> tuple[bool, float]:
        return trial.outcome == "complete", trial.score if trial.scores else -math.inf

    ranked = sorted(trials, key=rank, reverse=True)
    if ranked[0].outcome != "complete":
        raise TropismError(f"No trial reached its end, so there is no winner. {ranked[0]}".strip())
    return ranked


def _test_settings(
    study: Any,
    runner: TrialRunner,
    pool: Pool,
    episodes: int,
    named: dict[str, Algorithm],
    seeds: range,
    seed_offset: int,
) -> list[Summary]:
    """Train and score each setting on each seed, reusing the scores that the study has saved."""
    from tropism.experiments.study import record_horizon

    scores = dict(study.user_attrs.get("tests", {}))
    runs = {f"{label}/{seed}": (x, seed) for label, x in named.items() for seed in seeds}
    for _ in range(_ATTEMPTS):
        for key in [key for key in runs if key not in scores]:
            pool.submit(key, runner.run, *runs[key], None, runner.steps, episodes, seed_offset)
        while pool.running:
            key, reply = pool.next()
            if reply.error is None or isinstance(reply.error, Diverged):
                scores[key] = None if reply.error else reply.result().score  # None if it diverged.
                if reply.error is None:
                    record_horizon(study, reply.value)
                study.set_user_attr("tests", scores)
            else:
                failure = redact(last_line(str(reply.error)))
    if missing := [key for key in runs if key not in scores]:
        message = f"The test of {', '.join(missing)} failed, and has no score: {failure}."
        warn(message, stacklevel=3)
    known = {key: math.nan if scores.get(key) is None else scores[key] for key in runs}
    horizon = study.user_attrs.get("horizon")
    return [Summary(x.capitalize(), [known[f"{x}/{n}"] for n in seeds], horizon) for x in named]


def _write_best(folder: Path, best: dict[str, Any]) -> None:
    if custom := custom_fields(best):
        message = (
            f"A file cannot hold your own {' and '.join(custom)}, so best.json only names it. "
            "Train with the result's algorithm."
        )
        warn(message, stacklevel=3)
    write_atomically(folder / "best.json", (json.dumps(best, indent=2) + "\n").encode())


def _write_trials(folder: Path, trials: list[Trial], space: SearchSpace) -> None:
    write_atomically(folder / "trials.csv", tune_report.table(trials).encode())
    set_fonts(figure := tune_report.draw(trials, space.to_json()))
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    write_atomically(folder / "trials.png", picture.getvalue())
