"""The public `Team` class."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tropism.agent import saving
from tropism.agent.agent import Agent, agent_from, core_of
from tropism.agent.core import Core
from tropism.agent.saving import ResumeState
from tropism.agent.selection import Selection
from tropism.agent.team_learner import TeamLearner
from tropism.algorithms import Algorithm
from tropism.metrics.accumulator import MetricsRow
from tropism.policy.team import TeamPolicy
from tropism.spaces.teams import Name
from tropism.utils.errors import TropismError, suggest
from tropism.utils.parsing import read_count


class UnknownAgent(TropismError, KeyError):
    __str__ = TropismError.__str__


class Team(Mapping[Name, Agent]):
    """The agents that `train` has trained together in a PettingZoo environment.

    `team[name]` is the `Agent` of that name, which alike agents share. Pass the team to `train`
    to train it further.
    """

    def __init__(self, learner: TeamLearner, saved: ResumeState | None = None) -> None:
        self._core = Core(learner, saved)
        self._agents = list(map(agent_from, learner.groups))

    def __getitem__(self, name: Name) -> Agent:
        core = self._core
        for i, members in enumerate(core.learner.layout.groups.values()):
            if name in members:
                own, selection = core_of(self._agents[i]), core.selection
                own.longest_episode = core.longest_episode
                own.selection = selection and Selection.of(
                    core.selected.groups[i], own.learner, selection.reason
                )
                return self._agents[i]
        raise UnknownAgent(f"The team has no agent {name!r} that learns. {suggest(name, self)}")

    def __iter__(self) -> Iterator[Name]:
        return iter(self._core.learner.layout.names)

    def __len__(self) -> int:
        return len(self._core.learner.layout.names)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        groups = ", ".join(f"{name} ({len(x)})" for name, x in self.groups.items())
        play = " of self-play" if self.sides else ""
        return (
            f"<Team: {type(self.algorithm).__name__} for {groups} after {self.steps:,} steps{play}>"
        )

    def _repr_html_(self) -> str:
        groups = [(f"Group {name}", ", ".join(map(str, x))) for name, x in self.groups.items()]
        sides = [("Side", ", ".join(map(str, x))) for x in self.sides]
        return self._core.html(*groups, *sides)

    @property
    def groups(self) -> dict[str, list[Name]]:
        """By the name of each network, the agents that share it."""
        return {name: list(x) for name, x in self._core.learner.layout.groups.items()}

    @property
    def sides(self) -> list[list[Name]]:
        """The agents that play together, if the team learns by self-play. Otherwise empty."""
        layout = self._core.learner.layout
        return list(map(list, layout.sides)) if layout.self_play else []

    @property
    def algorithm(self) -> Algorithm:
        """The team's settings. Each member's `algorithm` has them resolved for its group."""
        return self._core.learner.algorithm

    @property
    def steps(self) -> int:
        """Environment steps so far, however many agents acted in each."""
        return self._core.learner.steps

    @property
    def updates(self) -> int:
        """Updates applied so far."""
        return self._core.learner.updates

    @property
    def metrics(self) -> MetricsRow:
        """The latest row of metrics, as docs/metrics.md lists them. Empty before the first."""
        return dict(self._core.metrics)

    @property
    def selection(self) -> Selection | None:
        """The policy that the last run selected: its `steps`, and the `reason`."""
        return self._core.selection

    @property
    def prices(self) -> dict[str, float]:
        """For each of the `limits`, the reward that one more unit of its cost would buy."""
        return self[next(iter(self.groups.values()))[0]].prices

    def policy(
        self, *, deterministic: bool | None = None, seed: int = 0, last: bool = False
    ) -> TeamPolicy:
        """Return a frozen copy of all agents' policies, with those of any fixed agents.

        By default it is deterministic, except after self-play in a game with simultaneous moves or
        hidden state, where an opponent could exploit that. It then samples, from `seed`.
        """
        core = self._core
        core.warn_if_untrained()
        samples = core.learner.layout.hidden_moves if deterministic is None else not deterministic
        noise_seed = read_count("seed", seed, minimum=0) if samples else None
        policy = (core.learner if last else core.selected).policy(noise_seed)
        policy.longest_episode = core.longest_episode
        return policy

    def save(self, path: str | os.PathLike[str], *, replay: bool = False) -> None:
        """Write the team to one file, atomically. `load` reads it, ready to act or to train on."""
        self._core.warn_if_untrained()
        path = Path(path).expanduser()
        saving.save(self._core.learner, path, self._core.resume_state(), replay=replay)


def any_core(trained: Agent | Team) -> Core[Any]:
    return trained._core
