"""Decides what follows for an agent that leaves its episode before the others do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tropism.agent.team_layout import TeamLayout
from tropism.envs.multi_agent.pettingzoo import Turn
from tropism.spaces.teams import Name


class Outcome(NamedTuple):
    """The agents whose steps are complete, besides those that act next or were truncated."""

    terminated: Sequence[Name] = ()

    absent: Sequence[Name] = ()
    """They have left, and their episodes go on with those of their side."""
    absent_truncated: Sequence[Name] = ()


class Departures:
    """Gives an agent that has left the rewards of its side, for which it is partly responsible.

    Otherwise it would never give itself up for its team, and would leave to escape a penalty
    (Cohen et al. 2021). Two agents are on one side for as long as their rewards have been equal.
    A constant shows nothing, since it may be each agent's own pay for staying.
    """

    def __init__(self, layout: TeamLayout, envs: int, *, charged: bool) -> None:
        """If agents are `charged` for the team's costs, they stay even without a side."""
        self._names, self._turn_based, self._charged = layout.names, layout.turn_based, charged
        self._index = {name: i for i, name in enumerate(layout.names)}
        side = {name: i for i, names in enumerate(layout.sides) for name in names}
        labels = np.array([side[name] for name in layout.names])
        self._same_side = labels[:, None] == labels
        self._may_split = layout.rewards != "shared"
        self._pairs = np.count_nonzero(self._same_side) - len(labels)
        self._constants: dict[Name, float] = {}
        self._varied = set() if self._may_split else set(layout.names)
        self.absent: list[list[Name]] = [[] for _ in range(envs)]

    def rewards(self, env: int, turn: Turn) -> list[float]:
        """Return the step's reward for each of the team's agents."""
        given, values = turn.rewards, list(turn.rewards.values())
        if self._may_split and self._pairs and values and values.count(values[0]) < len(values):
            at = np.ix_(*[[self._index[name] for name in given]] * 2)
            self._same_side[at] &= np.equal.outer(values, values)
            self._pairs = np.count_nonzero(self._same_side) - len(self._names)
        if len(self._varied) < len(self._names) and self._pairs:
            self._varied.update(
                k for k, x in given.items() if self._constants.setdefault(k, x) != x
            )
        rewards = values if [*given] == self._names else [given.get(x, 0.0) for x in self._names]
        for name in self.absent[env]:
            side = [given[x] for x in self._on_its_side(name, given) if x in self._varied]
            rewards[self._index[name]] = sum(side) / len(side) if side else 0.0
        return rewards

    def _on_its_side(self, name: Name, others: Any) -> list[Name]:
        same = self._same_side[self._index[name]].tolist()
        return [x for x in others if same[self._index[x]]]

    def outcome(self, env: int, turn: Turn, has_begun: Any) -> Outcome:
        """Sort the agents that have left. `has_begun(name)` says whether one has had a turn."""
        earlier, present = self.absent[env], turn.present
        left = {name: last for name, last in turn.left.items() if has_begun(name)}
        cut = [name for name, last in turn.left.items() if last.truncated]
        terminated, absent, absent_truncated, self.absent[env] = [], [], [], []
        # In a turn-based environment, they take one step for each round of the others.
        first = next((x for x in self._names if x in present), None) if self._turn_based else None
        due = first is None or first in turn.observations
        for name in (*earlier, *(x for x, last in left.items() if last.terminated)):
            if name in present:  # It has joined again, which starts a new episode for it.
                absent_truncated.append(name)
            elif present and (self._charged or self._on_its_side(name, present)):
                self.absent[env].append(name)
                absent += [name] if due or name in left else []
            elif cut and (self._charged or self._on_its_side(name, cut)):
                absent_truncated.append(name)
            else:
                terminated.append(name)
        return Outcome(terminated, absent, absent_truncated)

    def resume_state(self) -> dict[str, Any]:
        seen = {"constants": [*self._constants.items()], "varied": sorted(self._varied, key=str)}
        return {"same_side": self._same_side, "absent": self.absent, **seen}

    def restore(self, saved: dict[str, Any]) -> None:
        self._same_side[:], self.absent = saved["same_side"], saved["absent"]
        self._constants, self._varied = dict(saved["constants"]), set(saved["varied"])
        self._pairs = np.count_nonzero(self._same_side) - len(self._names)
