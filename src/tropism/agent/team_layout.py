"""Which agents of a team share a network, play together, and what their critics read."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from tropism.algorithms import Algorithm
from tropism.algorithms.common.base import TeamTraits
from tropism.nn.network import Network
from tropism.spaces import paths
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.spaces.teams import AgentSpaces, Name, find_name
from tropism.utils.errors import TropismError, suggest

Groups = dict[str, list[Name]]
Rewards = Literal["shared", "separate", "opposed"]

_LISTS_OF_PATHS = ("ignore", "codes", "images", "critic_only", "ordered")


class TeamLayout(NamedTuple):
    """The structure of a team, which its first run settles and its file holds."""

    names: list[Name]
    """The agents that learn."""
    groups: Groups
    turn_based: bool
    sides: list[list[Name]]
    """The agents whose rewards were always equal, or in self-play those that play together."""
    rewards: Rewards | None
    """What the user declared. With None, training goes on to find out who shares a reward."""
    self_play: bool
    hidden_moves: bool
    """Whether a game has simultaneous moves or hidden state, so that a policy must sample."""
    state: Literal["state", "observations"] | None
    """What the critics read besides an agent's observation."""
    state_size: int

    def with_defaults(
        self, settings: Algorithm, envs: int, action_spaces: Iterable[Any]
    ) -> Algorithm:
        """Return the settings with the algorithm's defaults for such a team."""
        discrete = not all(ActionSpace(x).continuous.all() for x in action_spaces)
        acting = 1 if self.turn_based else len(self.names)
        return settings.for_team(
            TeamTraits(envs, acting, discrete, self.self_play, self.hidden_moves)
        )


def group_agents(observations: AgentSpaces, actions: AgentSpaces, given: Any) -> Groups:
    """Return the groups that the user gave, and for all other agents those with equal spaces."""
    spaces: dict[Name, Any] = {name: (x, actions[name]) for name, x in observations.items()}
    groups = _read_groups(given, list(spaces))
    for group, (first, *others) in groups.items():
        for name in (x for x in others if spaces[x] != spaces[first]):
            raise TropismError(
                f"{first} and {name} have different spaces, so they cannot share the network of "
                f"{group!r}. Put them into separate groups."
            )
    alike: list[list[Name]] = []
    for name in (x for x in spaces if not any(x in members for members in groups.values())):
        if same := next((x for x in alike if spaces[x[0]] == spaces[name]), None):
            same.append(name)
        else:
            alike.append([name])
    for members in alike:
        label = _label(members)
        while label in groups:
            label += "_"
        groups[label] = members
    return groups


def _label(members: list[Name]) -> str:
    if len(members) == 1:
        return str(members[0])
    prefix = os.path.commonprefix([str(name) for name in members])  # noqa: RUF071
    return re.sub(r"[\W\d_]+$", "", prefix) or "agents"


def _read_groups(given: Any, names: list[Name], argument: str = "groups") -> Groups:
    """Read lists of agents by group, or the name of a group by agent."""
    if not isinstance(given, Mapping | None):
        example = '{"cranes": ["crane_0", "crane_1"]}'
        raise TropismError(f"groups must be a dict, such as {example}, got {given!r}.")
    groups = Groups()
    for group, members in (given or {}).items():
        if isinstance(members, str | int):
            by_agent = str(group) in map(str, names)
            group, members = (members, [group]) if by_agent else (group, [members])
        for member in members:
            name = find_name(
                member, names, f"{argument} names {member!r}, which is no agent that learns."
            )
            if any(name in x for x in groups.values()):
                raise TropismError(f"{argument} names {member!r} twice. Leave it in one place.")
            groups.setdefault(str(group), []).append(name)
    return {group: sorted(members, key=names.index) for group, members in groups.items()}


def read_rewards(given: Any) -> Rewards | None:
    rewards: Any = given.lower() if isinstance(given, str) else given
    if rewards not in (None, *get_args(Rewards)):
        raise TropismError(f"rewards cannot be {given!r}. {suggest(given, get_args(Rewards))}")
    return rewards


def read_sides(given: Any, names: list[Name], rewards: Rewards | None) -> list[list[Name]]:
    """Read lists of agents, which together must name each agent once."""
    if rewards not in (None, "opposed"):
        raise TropismError(f"Sides oppose each other, so leave rewards={rewards!r} out.")
    lists = given if isinstance(given, list | tuple) else ()
    by_number = {i: x if isinstance(x, list | tuple | set) else [x] for i, x in enumerate(lists)}
    sides = list(_read_groups(by_number, names, "sides").values())
    if len(sides) < 2 or sum(map(len, sides)) < len(names):
        raise TropismError(f"sides must be two or more lists, which together hold {names}.")
    return sides


def networks_for(network: Network, spaces: Sequence[tuple[Any, Any]]) -> list[Network]:
    """Return the network for each pair of spaces, with only the declarations that apply to it.

    A path that applies to none is kept, so that reading the network reports the mistake.
    """
    names = [_names(*pair, network) for pair in spaces]

    def applies(path: str, own: list[str]) -> bool:
        found = [any(paths.covers(path, name) for name in x) for x in (own, *names)]
        return found[0] or not any(found)

    networks = []
    declared: Any = network
    for own in names:
        sets = {k: [x for x in xs if applies(x, own)] for k, xs in declared.sets.items()}
        dropped = {name for name, fields in sets.items() if not fields}
        changes: dict[str, Any] = {"sets": {k: xs for k, xs in sets.items() if xs}}
        for setting in (x for x in (*_LISTS_OF_PATHS, "joint") if getattr(network, x)):
            kept = (x for x in getattr(network, setting) if x not in dropped)
            changes[setting] = tuple(x for x in kept if applies(x, own))
        changes["missing"] = {k: x for k, x in declared.missing.items() if applies(k, own)}
        pointers = ((k, x) for k, x in declared.pointers.items() if x not in dropped)
        changes["pointers"] = {k: x for k, x in pointers if applies(k, own) and applies(x, own)}
        networks.append(network.replace(**changes))
    return networks


def _names(observation_space: Any, action_space: Any, network: Network) -> list[str]:
    space = Space(observation_space, ignore=network.ignore)
    leaves = *space.leaves, *space.all_leaves, *ActionSpace(action_space).leaves
    return [*(leaf.name for leaf in leaves), *space.ignored]


def group_problems(
    network: Network, groups: Groups, observations: AgentSpaces, actions: AgentSpaces
) -> list[tuple[Network, Problem]]:
    """Return each group's network, and its problem as that network reads it."""
    spaces = [(observations[x[0]], actions[x[0]]) for x in groups.values()]  # type: ignore[index]
    return [
        (own, own.read(Problem(Space(pair[0], ignore=own.ignore), ActionSpace(pair[1]), 1)))
        for own, pair in zip(networks_for(network, spaces), spaces, strict=True)
    ]
