"""The policy that an agent acts with, and the earlier states from which it is selected."""

import copy
import dataclasses
from typing import Any, Self

from tropism.agent.learner import Learner
from tropism.agent.saving import ResumeState
from tropism.data.buffers import split_buffers
from tropism.metrics.accumulator import EpisodeStats
from tropism.storage import naming

_COUNTERS = ("steps", "rollouts", "updates")
_PREFIX = "candidates/{}-{}/"


def snapshot(learner: Learner) -> Learner:
    """Keep the learner's present state without copying an array. Its replay must not be read."""
    return copy.copy(learner)


def version(learner: Learner) -> tuple[int, int]:
    """Return a value that changes whenever the learner's weights do."""
    return learner.rollouts, learner.updates


def pack(kept: Learner, learner: Learner, progress: ResumeState) -> dict[str, int]:
    """Add a snapshot's arrays to `progress`, unless the learner has them, and return its counts."""
    if version(kept) != version(learner):
        arrays = naming.name_arrays(split_buffers(kept.state)[1])
        progress |= {_PREFIX.format(*version(kept)) + name: x for name, x in arrays.items()}
    return {"envs": kept.problem.envs, **{name: getattr(kept, name) for name in _COUNTERS}}


def unpack(counts: dict[str, Any], learner: Learner, progress: ResumeState) -> Learner:
    """Return the snapshot that `pack` stored."""
    own = counts["rollouts"], counts["updates"]
    if own == version(learner):
        kept = snapshot(learner)
        kept.steps = counts["steps"]
        return kept
    prefix = _PREFIX.format(*own)
    arrays = {k.removeprefix(prefix): x for k, x in progress.items() if k.startswith(prefix)}
    return from_arrays(counts, learner, arrays)


def from_arrays(counts: dict[str, Any], learner: Learner, arrays: dict[str, Any]) -> Learner:
    """Return a snapshot with the learner's settings, and no replay."""
    problem = dataclasses.replace(learner.problem, envs=counts["envs"])
    kept = dataclasses.replace(learner, problem=problem, **{x: counts[x] for x in _COUNTERS})
    kept.state = naming.fill(split_buffers(kept.require_memory())[1], arrays)
    return kept


@dataclasses.dataclass(frozen=True, repr=False)
class Selection:
    """Says which policy of a run the agent uses, and why. It prints as one sentence."""

    steps: int
    """The steps of training after which the policy was taken."""
    reason: str
    earlier: Learner | None
    """The snapshot that holds the policy, or None if it is the last one."""
    made_for: tuple[int, int]
    """The `version` of the last state. The selection lapses when that learns."""
    training: tuple[EpisodeStats, EpisodeStats] = (EpisodeStats(), EpisodeStats())
    """What this policy and the last one earned in training."""

    def __repr__(self) -> str:
        if self.earlier is None:
            return f"The last policy is used: {self.reason}."
        return f"The best policy, of step {self.steps:,}, is used: {self.reason}."

    @classmethod
    def of(cls, kept: Learner, last: Learner, reason: str, *training: EpisodeStats) -> Self:
        earlier = None
        if version(kept) != version(last):
            earlier = snapshot(kept)
            earlier.state = split_buffers(kept.state)[1]  # Later updates have used its replay up.
        own, final = training or (EpisodeStats(), EpisodeStats())
        return cls(kept.steps, reason, earlier, version(last), (own, final))

    def progress(self, last: Learner) -> ResumeState:
        saved: ResumeState = {}
        counts = pack(self.earlier or last, last, saved)
        about = {"policy": counts, "reason": self.reason, "training": self.training}
        return {**saved, "selection": about}

    @classmethod
    def restore(cls, last: Learner, progress: ResumeState) -> Self | None:
        if (about := progress.get("selection")) is None:
            return None
        training = (EpisodeStats(*x) for x in about["training"])
        return cls.of(unpack(about["policy"], last, progress), last, about["reason"], *training)
