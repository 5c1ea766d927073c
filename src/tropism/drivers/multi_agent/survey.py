"""Settles the layout of a new team, from the spaces and from random play."""

from typing import Any

from tropism.agent.team_layout import Groups, TeamLayout, group_agents, group_problems, read_sides
from tropism.algorithms import Algorithm
from tropism.drivers.multi_agent import critic_state
from tropism.drivers.multi_agent.probe import Probe
from tropism.envs.multi_agent.batch import JointEnvs
from tropism.policy.policy import Policy, uniform_policy
from tropism.policy.team import TeamPolicy
from tropism.spaces.problem import Problem
from tropism.spaces.teams import Name
from tropism.utils.errors import TropismError


def random_players(groups: Groups, problems: list[Problem]) -> dict[Name, Policy]:
    policies = [uniform_policy(problem, 0) for problem in problems]
    return {
        x: policy for names, policy in zip(groups.values(), policies, strict=True) for x in names
    }


def survey(
    envs: JointEnvs,
    observations: Any,
    actions: Any,
    settings: Algorithm,
    steps: int,
    groups: Any = None,
    rewards: Any = None,
    sides: Any = None,
    seconds: float | None = None,
) -> TeamLayout:
    """Return the layout, after at most `steps` steps of random play."""
    names, groups = list(observations), group_agents(observations, actions, groups)
    if sides is not None:
        sides, rewards = read_sides(sides, names, rewards), "opposed"
    if rewards == "opposed" and len(names) < 2:
        raise TropismError("Self-play needs two agents that learn. Leave rewards out.")
    problems = [x for _, x in group_problems(settings.network, groups, observations, actions)]
    probe = Probe(names, observations.turn_based)
    plays = rewards in (None, "opposed") and len(names) > 1
    probe.run(
        envs, TeamPolicy([], random_players(groups, problems), 0), steps if plays else 0, seconds
    )

    self_play = rewards == "opposed" or (plays and probe.opposed)
    sides = sides or [[names[i] for i in x] for x in (probe.allies if self_play else probe.sides)]
    if rewards == "separate" or (self_play and len(sides) == 1):
        sides = [[name] for name in names]
    sizes = {"state": probe.state_size}
    if len(names) > 1 and not probe.perfect_information:
        spaces, members = [x.observations for x in problems], [len(x) for x in groups.values()]
        sizes["observations"] = critic_state.observed_size(spaces, members)
    if sizes.get("observations") == probe.state_size and set(probe.same_states) == {True}:
        del sizes["state"]  # Asking for it would only make the simulator observe twice.
    usable = [x for x in sizes.items() if 0 < x[1] <= critic_state.MOST_VALUES]
    state: Any = usable[0] if usable and settings.has_critic else (None, 0)
    hidden_moves = self_play and not probe.perfect_information
    return TeamLayout(
        names, groups, observations.turn_based, sides, rewards, self_play, hidden_moves, *state
    )
