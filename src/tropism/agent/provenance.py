"""Records the episodes that an agent was given, and the agent that a run began with."""

import hashlib
from typing import Any

import jax
import numpy as np

from tropism.agent import saving
from tropism.agent.team_learner import AnyLearner
from tropism.data.episodes import EpisodeBatch
from tropism.storage import tensor_file
from tropism.storage.runs import RunFolder

Record = dict[str, Any]


def with_data(records: list[Record], use: str, batch: EpisodeBatch) -> list[Record]:
    """Add these episodes' counts and digest. Consecutive ones with the same use share a record."""
    merges = bool(records) and records[-1]["use"] == use
    last: Record = records[-1] if merges else {"episodes": 0, "steps": 0, "sha256": ""}
    digest = hashlib.sha256(last["sha256"].encode())
    for array in jax.tree.leaves(batch.steps):
        digest.update(np.ascontiguousarray(array).tobytes())
    record = {
        "use": use,
        "episodes": last["episodes"] + len(batch.lengths),
        "steps": last["steps"] + len(batch.steps.reward),
        "sha256": digest.hexdigest(),
    }
    return [*records[: len(records) - merges], record]


class Start:
    """A copy of an agent, with its replay, from before a run changes it."""

    def __init__(self, learner: AnyLearner, state: saving.ResumeState) -> None:
        replay = bool(learner.steps or learner.updates)
        arrays, self._header = saving.contents(learner, replay=replay, progress=state)
        self._arrays = {name: np.array(x) for name, x in arrays.items()}

    def write(self, run: RunFolder) -> Record:
        """Write the agent into the folder, and return its entry for the description."""
        tensor_file.write_arrays(run.start, self._arrays, self._header)
        self._arrays = {}
        return {name: self._header[name] for name in ("steps", "updates")}
