"""`repeat`: train the run in a folder again, from where it began."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tropism.agent.agent import Agent
from tropism.agent.loading import load
from tropism.agent.team import Team, any_core
from tropism.agent.team_learner import learners_of
from tropism.algorithms import Algorithm
from tropism.storage.naming import name_arrays
from tropism.storage.runs import RunFolder, versions
from tropism.training.resume import saved_config
from tropism.training.team import fixed_players
from tropism.training.tracking.target import MlflowOption
from tropism.training.train import train
from tropism.utils.errors import TropismError, warn


def repeat(
    folder: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    env: Any = None,
    algorithm: Algorithm | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    cluster: str | None = None,
    device: str | None = None,
    progress: bool = True,
    fixed: Mapping[Any, Any] | None = None,
    mlflow: MlflowOption = None,
) -> Agent | Team:
    """Train a run again into the new folder `out`, and return its agent.

    It has the run's seed, settings, environment and starting agent. On the same CPU and versions
    it reaches the same weights. If it does not, a warning says what is known to differ. The other
    arguments are as for `resume`, except that `mlflow` starts a new run, as for `train`.
    """
    run = RunFolder(Path(folder).expanduser())
    saved, original = run.describe(), load(run.folder, algorithm=algorithm)
    if saved.get("steps") is None:
        raise TropismError(f"{run.folder} was not written by train, so it cannot be repeated.")
    given = {"env": env, "env_kwargs": env_kwargs, "eval_env": eval_env}
    config = saved_config(run, saved, {"cluster": cluster}, command="repeat", **given)
    start: Any = any_core(original).learner.requested
    if saved.get("start"):
        start = load(run.start, algorithm=algorithm)
    elif algorithm is None:  # A default schedule is bound to the budget again.
        start = start.replace(**dict.fromkeys(saved.get("automatic", ())))
    options = {**vars(config), **dataclasses.asdict(config.staffing), "device": device}
    del options["staffing"], options["env"]
    options["steps"] -= getattr(start, "steps", 0)
    options |= {"seed": saved["seed"], "envs": saved["envs"], "out": out, "progress": progress}
    options["fixed"] = fixed_players(original, fixed)
    if isinstance(original, Team) and not saved.get("start"):
        options |= {"groups": original.groups, "sides": original.sides or None}
    agent = train(config.env, start, mlflow=mlflow, **options)

    learners = (learners_of(any_core(x).learner) for x in (original, agent))
    old, new = (name_arrays([x.actor.parameters for x in own]) for own in learners)
    if all(np.array_equal(x, new.get(name, ())) for name, x in old.items()):
        if progress:
            print(f"The weights are the same as those of {folder}.", file=sys.stderr)
    else:
        causes = _differences(saved, RunFolder(Path(out).expanduser()).describe())
        causes += ["the steps taken"] * (original.steps != agent.steps)
        cause = f"These differ: {'; '.join(causes)}." if causes else _UNKNOWN
        warn(f"The weights differ from those of {folder}. {cause}", stacklevel=2)
    return agent


_UNKNOWN = (
    "The processor may differ, or the simulator may not repeat an episode from its seed, or the "
    "run was trained together with other seeds."
)


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    causes = [f"the version of {k}" for k, x in versions().items() if saved["versions"].get(k) != x]
    if "simulator" not in saved:
        causes.append("the run's record, which lacks the simulator and any starting agent")
    elif saved["simulator"] != current["simulator"]:
        causes.append(f"the simulator, which was {saved['simulator']}")
    return causes + [f"{name}, which resume changed" for name in saved.get("changed", ())]
