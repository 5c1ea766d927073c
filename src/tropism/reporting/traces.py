"""Records the episodes that a report draws, and from which it finds the fields that matter."""

from typing import Any, NamedTuple

import numpy as np

from tropism.agent.team import Team
from tropism.envs.factory import as_host_envs, open_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.importance import field_importance
from tropism.evaluation.players import RANDOM, read_fixed, single_agent_env
from tropism.evaluation.record import Recorder
from tropism.evaluation.runner import first_seed
from tropism.nn.network import Network
from tropism.policy.policy import Policy, problem_of
from tropism.spaces.problem import Problem

_WORST, _TYPICAL, _UNPAIRED = 3, 5, 20
"""The episodes that are traced, that show the fields' importance, and that are run if unpaired."""


class Trace(NamedTuple):
    agent: str
    """In a team, whose episode it is."""
    seed: int
    total: float
    log: dict[str, Any]
    problem: Problem
    fields: list[str]
    """The policy's fields, from the most important on."""


Traces = tuple[list[Trace], dict[str, float]]
"""The worst episodes, and the importance of each field."""


def traces(policy: Policy, envs: HostEnvs, returns: Any, seed: int, limit: int) -> Traces:
    """Repeat the worst of the episodes that had these `returns`, or with None run further ones."""
    problem = problem_of(policy)
    recorder = Recorder(policy, envs, limit, seed, Network(**problem.reading))
    ordinary = range(_UNPAIRED if returns is None else min(len(returns), _TYPICAL))
    lowest = [] if returns is None else np.argsort(returns, kind="stable")[:_WORST].tolist()
    logs = {
        number: (first_seed(seed) + number, episode.total, recorder.episode_log(i))
        for number in dict.fromkeys([*ordinary, *lowest])
        for i, episode in recorder.episodes(1, number)
    }
    importance = field_importance(policy, [logs[i][2] for i in ordinary])
    worst = sorted(logs.values(), key=lambda x: x[1])[:_WORST]
    return [Trace("", *x, problem, [*importance]) for x in worst], importance


def team_traces(
    team: Team, env: Any, kwargs: Any, fixed: Any, opponent: Any, seed: int, limit: int
) -> Traces:
    """Follow one agent of each group through further episodes, among the players of the report."""
    policy, given = team.policy(), {str(k): x for k, x in read_fixed(fixed).items()}
    opponent = RANDOM if opponent is None and team.sides and not given else opponent
    worst, importance = [], dict[str, float]()
    for label, members in team.groups.items():
        for name in [x for x in members if str(x) not in given][:1]:
            side = next((x for x in team.sides if name in x), [name])
            rivals = [x for x in team if x not in side] if opponent is not None else []
            others = {**policy, **dict.fromkeys(rivals, opponent)}
            others = {x: given.get(str(x), others.get(x)) for x in (*others, *policy.fixed)}
            with open_envs(single_agent_env(env, name, others), None, 1, kwargs) as opened:
                own, shares = traces(policy[name], as_host_envs(opened), None, seed, limit)
            worst += [
                x._replace(agent=str(name)) for x in own[: max(_WORST // len(team.groups), 1)]
            ]
            importance |= {f"{label}: {field}": x for field, x in shares.items()}
    return worst, dict(sorted(importance.items(), key=lambda x: -x[1]))
