"""Makes a new team for an environment of several agents, or prepares an existing one."""

from collections.abc import Mapping
from typing import Any

from tropism.agent.agent import Agent
from tropism.agent.team import Team, any_core
from tropism.agent.team_learner import RandomAgent, TeamLearner
from tropism.algorithms import Algorithm
from tropism.drivers.base import joint_envs
from tropism.drivers.multi_agent.survey import survey
from tropism.evaluation.players import read_fixed
from tropism.spaces.teams import Name, find_name
from tropism.utils.errors import TropismError

_PROBE_STEPS, _PROBE_SHARE = (300, 4000), 0.05
"""The least and the most steps of random play before training, and their share of its steps."""


def prepare_team(
    source: Algorithm | Agent | Team,
    envs: Any,
    declared: Mapping[str, Any],
    steps: int,
    seed: int | None,
    device: Any,
) -> Team:
    """Return the team to train. `declared` has the arguments `groups`, `rewards` and `sides`."""
    if isinstance(source, Agent):
        raise TropismError(
            "The environment has several agents, and an Agent acts for one. Pass settings or a "
            "Team, and give this agent a place with fixed={name: agent}."
        )
    if isinstance(source, Team):
        learner: TeamLearner = any_core(source).learner
        for name in (
            name for name, x in declared.items() if x not in (None, getattr(learner.layout, name))
        ):
            raise TropismError(f"A team keeps the {name} of its first run. Leave {name} out.")
        learner.require_spaces(envs.observation_space, envs.action_space)
        learner.set_device(device)
        learner.reseed(learner.seed if seed is None else seed)
        return source
    probe_steps = int(min(max(_PROBE_STEPS[0], _PROBE_SHARE * steps), _PROBE_STEPS[1]))
    spaces = envs.observation_space, envs.action_space
    layout = survey(joint_envs(envs, resumable=False), *spaces, source, probe_steps, **declared)
    settings = layout.with_defaults(source, envs.size, envs.action_space.values())
    return Team(TeamLearner.create(settings, layout, envs, seed or 0, device))


def keep_players(team: TeamLearner, players: Mapping[Name, Any], spaces: Any) -> None:
    """Give the team its fixed players, under the names that the environment has for them."""
    team.fixed = {find_name(name, spaces.fixed, ""): x for name, x in players.items()}
    for name in (name for name, x in team.fixed.items() if isinstance(x, str)):
        team.fixed[name] = RandomAgent.of(*spaces.fixed[name])


def fixed_players(source: Any, given: Any) -> dict[Name, Any]:
    """Return the players that are given, and any others that a team already has."""
    own = any_core(source).learner.fixed if isinstance(source, Team) else {}
    players = read_fixed(given)
    if not isinstance(source, Team):
        return players
    problem = "A team keeps its agents, so {!r} cannot become fixed. Train a new team beside it."
    if players and not own:
        raise TropismError(problem.format(next(iter(players))))
    return own | {find_name(name, own, problem.format(name)): x for name, x in players.items()}
