"""The spaces of several agents, and the fields that training adds to a team member's."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tropism.core.types import HostArray
from tropism.utils.errors import TropismError, suggest

Name = str | int
"""An agent's name, as PettingZoo has it in `possible_agents`."""

MEMBER, STATE = "team.member", "team.state"

NOT_ONE_AGENT = (
    "The environment has several agents. train, resume, evaluate, check, compare, sweep and "
    "report take it as it is. Elsewhere, use tropism.single_agent_env(env, name, others)."
)

NOT_PETTINGZOO = (
    "An environment with dicts by agent has several agents, which Tropism takes in PettingZoo's "
    "form. Derive it from pettingzoo.ParallelEnv, with the lists possible_agents and agents, and "
    "the methods observation_space(agent) and action_space(agent). Its step may return the same "
    "dicts."
)


def find_name(given: object, names: Iterable[Name], problem: str) -> Name:
    """Return the name that is given, which for a number may be written as text."""
    by_text = {str(name): name for name in names}
    if str(given) not in by_text:
        raise TropismError(f"{problem} {suggest(given, by_text)}")
    return by_text[str(given)]


class AgentSpaces(spaces.Dict):
    """A space for each agent, by name. It marks an environment as one of several agents."""

    def __init__(
        self, by_name: Mapping[Any, spaces.Space[Any]], turn_based: bool, fixed: Mapping[Name, Any]
    ) -> None:
        """Pass as `fixed` the observation and action spaces of the agents that are left out."""
        super().__init__(list(by_name.items()))
        self.turn_based, self.fixed = turn_based, fixed


class Membership(NamedTuple):
    """What a network that `members` agents share reads, beside an agent's observation.

    The field `MEMBER` has a flag for an agent that has left its episode, and then one for each
    member but the first. So zeros stand for the first member. Only critics read the field `STATE`.
    """

    members: int
    state_size: int

    @property
    def spaces(self) -> dict[str, spaces.Space[Any]]:
        added: dict[str, spaces.Space[Any]] = {MEMBER: spaces.MultiBinary(self.members)}
        if self.state_size:
            added[STATE] = spaces.Box(-np.inf, np.inf, (self.state_size,))
        return added


def member_flags(members: int) -> HostArray:
    """Return the value of the field `MEMBER` for each member that is present."""
    return np.diag(np.arange(members) > 0)
