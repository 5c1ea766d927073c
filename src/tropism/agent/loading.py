"""`load`: read a saved agent or team."""

import os
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, agent_from, require_settings
from tropism.agent.checkpointer import read_best
from tropism.agent.selection import Selection
from tropism.agent.team import Team, any_core
from tropism.agent.team_learner import AnyLearner, TeamLearner
from tropism.algorithms import Algorithm
from tropism.storage.runs import RunFolder


def load(path: str | os.PathLike[str], *, algorithm: Algorithm | None = None) -> Any:
    """Load an `Agent` or a `Team` from a file that its `save` wrote, or from a run folder.

    It acts with the policy that its run selected, and continues training from the last state.

    Files hold no code. If the agent used your own module, optimiser or algorithm, pass its settings
    again as `algorithm`; they are checked against the names and shapes of the saved arrays.
    """
    settings = None if algorithm is None else require_settings(algorithm)
    path = Path(path).expanduser()
    core = any_core(loaded := agent_or_team(*saving.read(path, settings)))
    if path.is_dir() and (best := read_best(RunFolder(path), core.learner)):
        snapshot, details = best
        if details["at"] > loaded.steps:  # The run was killed before its next checkpoint.
            core.selection = Selection.of(snapshot, core.learner, details["reason"])
    core.remember_run(RunFolder(path) if path.is_dir() else None)
    return loaded


def agent_or_team(learner: AnyLearner, saved: saving.ResumeState) -> Agent | Team:
    return Team(learner, saved) if isinstance(learner, TeamLearner) else agent_from(learner, saved)
