"""`check` for an environment of several agents."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from tropism.agent.team_layout import TeamLayout, group_problems
from tropism.algorithms.ppo import PPO
from tropism.drivers.base import joint_envs
from tropism.drivers.multi_agent.survey import random_players, survey
from tropism.envs.factory import open_envs
from tropism.evaluation.players import single_agent_env
from tropism.nn.network import Network

_MOST_PROBE_STEPS = 4000


def check_team(
    env: Any,
    kwargs: Mapping[str, Any] | None,
    steps: int,
    seconds: float | None,
    network: Network,
    check_one: Callable[..., Any],
) -> tuple[list[str], list[str], list[str]]:
    """Describe the team, and check one agent of each group while the others act at random."""
    with open_envs(env, None, 1, kwargs) as opened:
        spaces: tuple[Any, Any] = opened.observation_space, opened.action_space
        envs, settings = joint_envs(opened, resumable=False), PPO(network=network)
        layout = survey(envs, *spaces, settings, min(steps, _MOST_PROBE_STEPS), seconds=seconds)
    problems = group_problems(network, layout.groups, *spaces)
    others = random_players(layout.groups, [problem for _, problem in problems])
    facts, warnings, errors = describe_team(layout), [], []
    for (name, *_), (own, _) in zip(layout.groups.values(), problems, strict=True):
        view = single_agent_env(env, name, others)
        opener = functools.partial(open_envs, view, None, kwargs=kwargs)
        found = check_one(opener, steps, seconds and seconds / len(problems), own)
        facts += ["", f"For {name}, while the others act at random", *found.facts]
        warnings += [f"For {name}: {text}" for text in found.warnings]
        errors += [f"For {name}: {text}" for text in found.errors]
    return facts, warnings, errors


def describe_team(layout: TeamLayout) -> list[str]:
    order = "take turns" if layout.turn_based else "act at once"
    lines = [f"Agents: {len(layout.names)}, which {order}"]
    lines += [f"  Network {label}: {_listed(x)}" for label, x in layout.groups.items()]
    if layout.self_play:
        sides = " against ".join(map(_listed, layout.sides))
        kind = "samples its actions" if layout.hidden_moves else "is deterministic"
        lines.append(f"Rewards: opposed, for {sides}. Training is self-play, and the policy {kind}")
    else:
        lines.append(f"Rewards: {'shared' if len(layout.sides) == 1 else 'separate'}")
    sources = {"state": "state()", "observations": "all agents' observations"}
    source = (
        f"{layout.state_size:,} values of {sources[layout.state]}" if layout.state else "nothing"
    )
    return [*lines, f"Critics also read: {source}"]


def _listed(names: list[Any]) -> str:
    shown = [*map(str, names[:4]), *([f"and {len(names) - 4} more"] if len(names) > 4 else [])]
    return ", ".join(shown)
