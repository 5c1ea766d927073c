"""`tune`: a search for better settings, with a verdict on seeds that it never saw."""

import functools
import io
import json
import math
import os
import sys
import warnings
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
from tropism.experiments.trials import TrialRunner
from tropism.experiments.tune_report import Trial, Tuning
from tropism.metrics.fonts import set_fonts
from tropism.metrics.statistics import Summary
from tropism.training.config import RunConfig
from tropism.utils.credentials import redact
from tropism.utils.errors import Diverged, TropismError, TropismWarning
from tropism.utils.files import write_atomically
from tropism.utils.optional import require_extra
from tropism.utils.parsing import read_count

_ATTEMPTS = 3
_TRIALS_TO_A_FINALIST, _MOST_FINALISTS, _FINAL_SEEDS = 10, 5, 2
_SEARCH_SEEDS = 1_000_000
"""Where the seeds of trials start, far from those that judge them."""
_TEST, _FINAL = 1, 2
"""Each selects episodes of its own. Those of the search are 0."""
_TEST_EPISODES = 5
"""For each episode of an evaluation during the search."""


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
) -> Tuning:
    """Search for the settings that score most after `steps`. The result's `algorithm` has them.

    If the winner does worse than the defaults on fresh seeds, the result has the defaults.

    Args:
        env: As for `train`.
        algorithm: The settings to vary, which are also the defaults that the winner is set beside.
        steps: For each training.
        trials: How many settings to try in all, with those that `out` holds already.
        space: For each setting's name, a list of choices or a range as `(low, high)`. By default,
            the algorithm's own space, without the settings that you have changed.
        seeds: A trial's score is the mean of this many trainings.
        test_seeds: Further seeds, on which the winner and the defaults are trained at the end.
        seed: Seeds the search and its trainings.
        prune: Whether Hyperband stops trials that are behind.
        eval_episodes: The episodes of each evaluation. The final test has five times as many.
        envs: For each training, as for `train`.
        env_kwargs: As for `train`.
        out: A folder for the study and its results. If it holds a study, that goes on.
        cluster: As for `train_many`.
        processes: The most trainings at a time. By default, one for each core.
        device: As for `train`, in each process.
        progress: Whether to show each trial's end on standard error.
        step_seconds: As for `train_many`. A trial that hangs in every attempt has failed.
    """
    require_extra("tune", "Tuning", "optuna")
    from tropism.experiments import study as studies

    search_space = SearchSpace(require_settings(algorithm), space)
    plan, count = RunConfig(env, env_kwargs, steps), read_count("trials", trials)
    first, episodes = (
        read_count("seed", seed, minimum=0),
        read_count("eval_episodes", eval_episodes),
    )
    seen = range(first + _SEARCH_SEEDS, first + _SEARCH_SEEDS + read_count("seeds", seeds))
    final = range(first, first + _FINAL_SEEDS)
    fresh = range(final.stop, final.stop + read_count("test_seeds", test_seeds, minimum=0))
    envs = None if envs is None else read_count("envs", envs)
    most = None if processes is None else read_count("processes", processes)
    folder = None if out is None else Path(out).expanduser().absolute()
    limit = watchdog.read_seconds(step_seconds)
    course = TrialRunner(EnvSource.of(env, env_kwargs), plan.steps, envs, device, limit)
    about = {**env_spec.describe(env, env_kwargs), "steps": plan.steps, "envs": envs}
    about |= {"seed": first, "seeds": len(seen), "eval_episodes": episodes, "prune": bool(prune)}

    def described(found: Any) -> Trial:
        notes, point = found.user_attrs, {name: found.params[name] for name in search_space.axes}
        facts = notes["outcome"], dict(notes.get("scores", ())), notes["steps"]
        return Trial(found.number, *facts, point, redact(notes.get("error", ""), env_kwargs))

    def say(text: object) -> None:
        if progress:
            print(str(text).strip(), file=sys.stderr, flush=True)

    with open_pool(read_cluster(cluster), most, device) as pool:
        pool.submit(None, course.check, algorithm)
        pool.next()[1].result()
        with studies.open_study(folder, about, search_space) as study:
            parts = study, search_space, course, pool, seen, episodes, bool(prune)
            studies.Search(*parts, lambda x: say(described(x))).run(count)
            ranked = _ranked(list(map(described, studies.finished(study))))
            tested = functools.partial(_tested, study, course, pool, _TEST_EPISODES * episodes)
            room = min(len(ranked) // _TRIALS_TO_A_FINALIST, _MOST_FINALISTS)
            if len(finalists := [x for x in ranked[:room] if x.outcome == "complete"]) > 1:
                say(f"Training the best {len(finalists)} trials on {len(final)} more seeds.")
                named = {f"trial {x.number}": search_space.settings(x.settings) for x in finalists}
                means = [np.mean(x.scores) for x in tested(named, final, _FINAL)]
                ranked.insert(0, ranked.pop(int(np.argmax(np.nan_to_num(means, nan=-np.inf)))))
            if folder is not None:
                _write_trials(folder, ranked, search_space)
            if fresh:
                say(f"Training the winner and the defaults on {len(fresh)} fresh seeds.")
            best = search_space.settings(ranked[0].settings)
            pair = {f"trial {ranked[0].number}": best, "the defaults": search_space.base}
            winner, defaults = tested(pair, fresh, _TEST)
            horizon = study.user_attrs.get("horizon")
    if horizon is not None:
        warnings.warn(scoring.cut_message(horizon), TropismWarning, stacklevel=2)
    if tune_report.loses(winner, defaults):
        best = search_space.base
    whole = plan.steps * len(seen)
    unspent = sum(max(whole - trial.steps, 0) for trial in ranked if trial.outcome == "pruned")
    result = Tuning(best, ranked, winner, defaults, unspent / (whole * len(ranked)), horizon)
    if folder is not None:
        _write_best(folder, {**study_config.as_file(best), "steps": plan.steps, "envs": envs})
        write_atomically(folder / "summary.txt", f"{result}\n".encode())
    return result


def _ranked(trials: list[Trial]) -> list[Trial]:
    def merit(trial: Trial) -> tuple[bool, float]:
        return trial.outcome == "complete", trial.score if trial.scores else -math.inf

    ranked = sorted(trials, key=merit, reverse=True)
    if ranked[0].outcome != "complete":
        raise TropismError(f"No trial reached its end, so there is no winner. {ranked[0]}".strip())
    return ranked


def _tested(
    study: Any,
    course: TrialRunner,
    pool: Pool,
    episodes: int,
    named: dict[str, Algorithm],
    seeds: range,
    purpose: int,
) -> list[Summary]:
    """The study keeps each score, so none is earned twice. A run that diverges has None."""
    from tropism.experiments.study import note_horizon

    scores = dict(study.user_attrs.get("tests", {}))
    runs = {f"{label}/{seed}": (x, seed) for label, x in named.items() for seed in seeds}
    for _ in range(_ATTEMPTS):
        for key in [key for key in runs if key not in scores]:
            pool.submit(key, course.run, *runs[key], None, course.steps, episodes, purpose)
        while pool.running:
            key, reply = pool.next()
            if reply.error is None or isinstance(reply.error, Diverged):
                scores[key] = None if reply.error else reply.result().score
                if reply.error is None:
                    note_horizon(study, reply.value)
                study.set_user_attr("tests", scores)
            else:
                failure = redact(last_line(str(reply.error)))
    if missing := [key for key in runs if key not in scores]:
        message = f"The test of {', '.join(missing)} failed, and has no score: {failure}."
        warnings.warn(message, TropismWarning, stacklevel=3)
    known = {
        key: math.nan if score is None else score
        for key, score in (dict.fromkeys(runs) | scores).items()
    }
    horizon = study.user_attrs.get("horizon")
    return [Summary(x.capitalize(), [known[f"{x}/{n}"] for n in seeds], horizon) for x in named]


def _write_best(folder: Path, best: dict[str, Any]) -> None:
    if custom := custom_fields(best):
        warnings.warn(
            f"A file cannot hold your own {' and '.join(custom)}, so best.json only names it. "
            "Train with the result's algorithm.",
            TropismWarning,
            stacklevel=3,
        )
    write_atomically(folder / "best.json", (json.dumps(best, indent=2) + "\n").encode())


def _write_trials(folder: Path, trials: list[Trial], space: SearchSpace) -> None:
    write_atomically(folder / "trials.csv", tune_report.table(trials).encode())
    set_fonts(figure := tune_report.draw(trials, space.to_json()))
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    write_atomically(folder / "trials.png", picture.getvalue())
