"""Turns what users give for the agents of a PettingZoo environment into players."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tropism.agent.agent import Agent, core_of
from tropism.agent.loading import load
from tropism.agent.selection import snapshot
from tropism.agent.team import Team, any_core
from tropism.agent.team_learner import FixedAgent, RandomAgent
from tropism.data.buffers import split_buffers
from tropism.envs.lineup import SingleAgentEnv, require_joint, with_lineup, wrapped_source
from tropism.envs.multi_agent.joint import JointEnv, Lineup, PlayerMaker
from tropism.policy.policy import Policy, problem_of, random_policy
from tropism.policy.team import Player, TeamPolicy, missing_player_message
from tropism.spaces.teams import Name
from tropism.utils.errors import TropismError, suggest

RANDOM = "random"


def read_fixed(fixed: Any) -> dict[Name, Any]:
    """Return a `FixedAgent`, a controller or `RANDOM` for each name."""
    if not isinstance(fixed, Mapping | None):
        raise TropismError(f'fixed must be a dict, such as {{"player_2": rule}}, got {fixed!r}.')
    if isinstance(fixed, Team):
        return {name: _read_player(name, fixed) for name in fixed}
    return {name: _read_player(name, x) for name, x in (fixed or {}).items()}


def _is_random(player: Any) -> bool:
    return isinstance(player, str) and player.lower() == RANDOM


def _read_player(name: Name, given: Any) -> Any:
    if _is_random(given) or isinstance(given, FixedAgent | RandomAgent):
        return RANDOM if _is_random(given) else given
    player = load(given) if isinstance(given, str | os.PathLike) else given
    if isinstance(player, Team):
        team = any_core(player).selected
        for learner, members in zip(team.groups, team.layout.groups.values(), strict=True):
            if str(name) in (names := list(map(str, members))):
                return _frozen(learner, names.index(str(name)), team.layout.hidden_moves)
        raise TropismError(f"That team has no agent {name!r} that learns. {suggest(name, player)}")
    if isinstance(player, Agent):
        core_of(player).require_one_role()
        return _frozen(core_of(player).selected, 0, False)
    if isinstance(player, Mapping):
        return _read_player(name, player[name])
    if not callable(player):
        raise TropismError(
            f"{name} must be played by a function, a policy, an agent, a team, the path of one, "
            f'or "random", got {given!r}.'
        )
    return player


def _frozen(learner: Any, member: int, samples: bool) -> FixedAgent:
    frozen: Any = snapshot(learner)
    frozen.state = split_buffers(learner.state)[1]
    return FixedAgent(frozen, member, samples)


def controller_for(name: Name, player: Any) -> Any:
    """Return a policy, a function or `RANDOM`, all of which can be sent to another process."""
    if player is None:
        raise TropismError(missing_player_message(name))
    player = _read_player(name, player)
    return player.policy() if isinstance(player, FixedAgent | RandomAgent) else player


def _make_player(controller: Any, name: Name, observation_space: Any, action_space: Any) -> Player:
    if isinstance(controller, Mapping):
        if name not in controller:
            if name in getattr(controller, "fixed", ()):
                raise TropismError(
                    f"{name} was fixed to a function, which no file holds. Give it again with "
                    "--fixed, or pass tropism.single_agent_env with a player for each other agent."
                )
            raise TropismError(f"No player is given for {name}. Add one under that name.")
        controller = controller_for(name, controller[name])
    if _is_random(controller):
        controller = random_policy(observation_space, action_space)
    if isinstance(controller, Policy):
        problem_of(controller).require_spaces(observation_space, action_space)
    return Player(controller)


def _maker(controller: Any) -> PlayerMaker:
    return functools.partial(_make_player, controller)


def lineup_of(
    fixed: Mapping[Name, Any], opponent: Any = None, sides: Any = (), rewards: str | None = None
) -> Lineup:
    makers = {name: _maker(controller_for(name, x)) for name, x in fixed.items()}
    if isinstance(opponent, str | os.PathLike) and not _is_random(opponent):
        opponent = load(opponent)
    if isinstance(opponent, Team):
        opponent = opponent.policy()
    elif not isinstance(opponent, Mapping | None):
        opponent = controller_for("opponent", opponent)
    return Lineup(makers, None if opponent is None else _maker(opponent), sides, rewards)


def with_players(env: Any, controllers: Iterable[Any], fixed: Any, opponent: Any) -> Any:
    """Return the environment in which to measure these controllers.

    By default it has the fixed agents of the first team among them, and after self-play a random
    opponent, since against itself a team's return says nothing.
    """
    team = next(
        (x for x in controllers if isinstance(x, TeamPolicy) and (x.fixed or x.sides or x.rewards)),
        None,
    )
    players = (
        {name: team.get(name) if name in team else None for name in team.fixed} if team else {}
    )
    given = read_fixed(fixed)
    if team and team.sides and opponent is None and not given.keys() - players.keys():
        opponent = RANDOM
    players = {k: x for k, x in players.items() if str(k) not in map(str, given)} | given
    return with_lineup(
        env, lineup_of(players, opponent, *((team.sides, team.rewards) if team else ()))
    )


def single_agent_env(env: Any, name: Name, others: Any = RANDOM) -> Any:
    """Return a Gymnasium environment in which you play one agent of a PettingZoo environment.

    Everything that takes a single agent then works for that one, such as `record` and `tune`.

    Args:
        env: As for `train`. For an id or a function, the result is a function too.
        name: The agent that is left to play.
        others: Who plays the other agents: a team, its policy, a dict by name as for `fixed`, or
            one function or policy for all. By default they act at random.
    """
    maker = lineup_of({}, RANDOM if others is None else others).opponent
    assert maker is not None
    return wrapped_source(env, functools.partial(_single_agent_view, name, maker))


def own_view(policy: Policy, env: Any) -> Any:
    """Return the environment as the policy sees it: for a member of a team, among the others."""
    if policy.team is None:
        return env
    name, team = policy.team
    others = team.replace({}, 0) if team.sides else team  # A fixed opponent would show one game.
    view = functools.partial(_view_if_several, name, _maker(others))
    return wrapped_source(env, view)


def _view_if_several(name: Name, others: PlayerMaker, env: Any) -> Any:
    return _single_agent_view(name, others, env) if isinstance(env, JointEnv) else env


def _single_agent_view(name: Name, others: PlayerMaker, env: Any) -> SingleAgentEnv:
    joint: JointEnv = require_joint(env)
    joint.set_lineup(Lineup({x: others for x in joint.names if x != joint.name(name)}))
    return SingleAgentEnv(joint)
