"""A team's return and its sums of `info`, from those of its agents."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tropism.spaces.teams import Name
from tropism.spaces.validation import info_scalars


class TeamScore:
    """Turns the values of one episode's agents into single ones, step by step.

    A reward that all agents share counts once. Equal rewards show that only if they vary, since a
    constant may be each agent's own pay for staying. Otherwise the return is the mean of the
    agents' returns, and the sum of a number in `info` is the mean sum of the agents that report it.
    Each step's value is the change in that total, so the steps add up to it however the agents take
    turns, join or leave.
    """

    def __init__(self, declared: str | None = None) -> None:
        """Pass as `declared` the argument `rewards` of `train`."""
        self._declared, self._equal, self._everyone = declared, True, True
        self._return = self._total = self._shared_total = 0.0
        self._values: set[float] = set()
        self._agents: set[Name] = set()
        self._sums: dict[str, tuple[float, set[Name]]] = {}

    def reward(self, rewards: Mapping[Name, float]) -> float:
        if not (values := list(rewards.values())):
            return 0.0
        earlier, total = len(self._agents), sum(values)
        self._agents.update(rewards)
        self._everyone &= len(values) == len(self._agents) and earlier in (0, len(values))
        self._equal = self._equal and values.count(values[0]) == len(values)
        mean = values[0] if self._equal else total / len(values)
        self._total, self._shared_total = self._total + total, self._shared_total + mean
        if len(self._values) < 2:
            self._values.add(mean)
        shared = self._equal and len(self._values) > 1
        shared = self._declared == "shared" if self._declared else shared
        target = self._shared_total if shared else self._total / len(self._agents)
        change = mean if self._everyone else target - self._return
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
