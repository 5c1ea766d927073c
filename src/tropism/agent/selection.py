"""The selection of the policy that an agent acts with, and snapshots of earlier learners."""

import copy
import dataclasses
from typing import Any, Self

from tropism.agent.saving import ResumeState, add_prefix, fill_state, strip_prefix
from tropism.agent.team_learner import AnyLearner, TeamLearner
from tropism.data.buffers import split_buffers
from tropism.metrics.accumulator import EpisodeStats
from tropism.storage import naming

_COUNTERS = ("steps", "rollouts", "updates")
_PREFIX = "candidates/{}-{}/"


def snapshot(learner: AnyLearner) -> AnyLearner:
    """Copy the learner without copying any array. The copy's replay must not be read."""
    return copy.copy(learner)


def version(learner: AnyLearner) -> tuple[int, int]:
    """Return a value that changes whenever the learner's weights do."""
    return learner.rollouts, learner.updates


def pack(earlier: AnyLearner, learner: AnyLearner, saved: ResumeState) -> dict[str, int]:
    """Add a snapshot's arrays to `saved`, unless they are the learner's. Return its counters."""
    if version(earlier) != version(learner):
        arrays = naming.name_arrays(split_buffers(earlier.state)[1])
        saved |= add_prefix(_PREFIX.format(*version(earlier)), arrays)
    return {"envs": earlier.envs, **{name: getattr(earlier, name) for name in _COUNTERS}}


def unpack(counters: dict[str, Any], learner: AnyLearner, saved: ResumeState) -> AnyLearner:
    """Return the snapshot that `pack` stored."""
    saved_version = counters["rollouts"], counters["updates"]
    if saved_version == version(learner):
        restored = snapshot(learner)
        restored.steps = counters["steps"]
        return restored
    return from_arrays(counters, learner, strip_prefix(_PREFIX.format(*saved_version), saved))


def from_arrays(counters: dict[str, Any], learner: AnyLearner, arrays: dict[str, Any]) -> Any:
    """Return a snapshot with the learner's settings, and no replay."""
    if isinstance(learner, TeamLearner):
        groups = []
        for i, (group, members) in enumerate(
            zip(learner.groups, learner.layout.groups.values(), strict=True)
        ):
            own = {**counters, "envs": counters["envs"] * len(members)}
            groups.append(from_arrays(own, group, strip_prefix(f"{i}/", arrays)))
        return dataclasses.replace(learner, groups=groups, updates=counters["updates"])
    problem = dataclasses.replace(learner.problem, envs=counters["envs"])
    restored = dataclasses.replace(learner, problem=problem, **{x: counters[x] for x in _COUNTERS})
    restored.state = fill_state(split_buffers(restored.require_memory())[1], arrays)
    return restored


@dataclasses.dataclass(frozen=True, repr=False)
class Selection:
    """Which policy of a run the agent uses, and why. It prints as one sentence."""

    steps: int
    """The steps of training after which the policy was taken."""
    reason: str
    earlier: Any
    """The snapshot that holds the policy, or None if it is the last one."""
    last_version: tuple[int, int]
    """The `version` of the last learner. The selection expires when that changes."""
    training: tuple[EpisodeStats, EpisodeStats] = (EpisodeStats(), EpisodeStats())
    """The statistics of the training episodes of this policy and of the last one."""

    def __repr__(self) -> str:
        if self.earlier is None:
            return f"The last policy is used: {self.reason}."
        return f"The best policy, of step {self.steps:,}, is used: {self.reason}."

    @classmethod
    def of(cls, chosen: AnyLearner, last: AnyLearner, reason: str, *training: EpisodeStats) -> Self:
        earlier = None
        if version(chosen) != version(last):
            earlier = snapshot(chosen)
            earlier.state = split_buffers(chosen.state)[1]  # Its replay was donated to an update.
        selected_stats, last_stats = training or (EpisodeStats(), EpisodeStats())
        return cls(chosen.steps, reason, earlier, version(last), (selected_stats, last_stats))

    def resume_state(self, last: AnyLearner) -> ResumeState:
        saved: ResumeState = {}
        counters = pack(self.earlier or last, last, saved)
        entry = {"policy": counters, "reason": self.reason, "training": self.training}
        return {**saved, "selection": entry}

    @classmethod
    def restore(cls, last: AnyLearner, saved: ResumeState) -> Self | None:
        if (entry := saved.get("selection")) is None:
            return None
        training = (EpisodeStats(*x) for x in entry["training"])
        return cls.of(unpack(entry["policy"], last, saved), last, entry["reason"], *training)
