"""A team's return and its sums of `info`, from those of its agents."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tropism.spaces.teams import Name
from tropism.spaces.validation import info_scalars


class TeamScore:
    """Turns the values of one episode's agents into single ones, step by step.

    A reward that all agents share counts once. Otherwise the return is the mean of the agents'
    returns, and the sum of a number in `info` is the mean sum of the agents that report it. Each
    step's value is the change in that total, so the steps add up to it however the agents take
    turns, join or leave.
    """

    def __init__(self) -> None:
        self._shared, self._return, self._total = True, 0.0, 0.0
        self._agents: set[Name] = set()
        self._sums: dict[str, tuple[float, set[Name]]] = {}

    def reward(self, rewards: Mapping[Name, float]) -> float:
        if not (values := list(rewards.values())):
            return 0.0
        self._agents.update(rewards)
        self._total += sum(values)
        self._shared = self._shared and values.count(values[0]) == len(values)
        change = values[0] if self._shared else self._total / len(self._agents) - self._return
        self._return += change
        return change

    def info(self, infos: Iterable[tuple[Name, Any]]) -> dict[str, Any]:
        """Return the team's numbers, and its flags, which are true if any agent's is."""
        joined: dict[str, Any] = {}
        for agent, info in infos:
            for name, value in info_scalars(info) if hasattr(info, "items") else ():
                if isinstance(value, bool) or not math.isfinite(value):
                    joined[name] = value or joined.get(name, False)
                    continue
                total, agents = self._sums.get(name) or (0.0, set())
                before = total / max(len(agents), 1)
                agents.add(agent)
                self._sums[name] = total + float(value), agents
                joined[name] = joined.get(name, 0.0) + self._sums[name][0] / len(agents) - before
        return joined
