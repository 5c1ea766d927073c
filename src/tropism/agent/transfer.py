"""`transfer`: a new agent for a changed environment, which keeps what an agent has learned."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium

from tropism.agent.agent import Agent, agent_from, core_of
from tropism.agent.learner import Learner
from tropism.agent.weight_matching import Match, matched_state
from tropism.envs.factory import as_host_envs, open_envs
from tropism.nn.network import Network
from tropism.spaces import paths
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Leaf
from tropism.spaces.problem import Problem
from tropism.spaces.validation import TimeStep
from tropism.utils.errors import TropismError, UndeclaredPair, warn

_MAX_NAMES = 20


def transfer(
    agent: Agent,
    env: Any,
    *,
    network: Network | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    report: bool = True,
) -> Agent:
    """Return a new agent for an environment whose fields or actions differ from the agent's.

    Weights and statistics are kept by the names of the fields and of the action's parts. An added
    field has no influence until the agent is trained further. The given agent is not changed.

    Args:
        agent: The agent to start from. Its selected policy is used.
        env: The changed environment, in any form that `train` accepts. It is reset once.
        network: Declares new sets, pointers, missing values and the like. They are added to the
            agent's own declarations, less those whose paths no longer exist.
        env_kwargs: Arguments for making the environment.
        report: Whether to print what was kept.
    """
    if not isinstance(agent, Agent):
        raise TropismError(f"transfer needs an Agent, got {agent!r}.")
    if not isinstance(network, Network | None):
        raise TropismError(f"network must be a Network, got {network!r}.")
    core_of(agent).require_one_role()
    old, first = core_of(agent).selected, _FirstStep()
    with open_envs(env, None, 1, env_kwargs) as opened:
        declared = _merged(_without_stale_paths(old.algorithm.network, Problem.of(opened)), network)
        problem = Problem.of(opened, old.problem.envs, ignore=declared.ignore)
        as_host_envs(opened).reset(0, first)
    problem.observations.warn_of_unreadable()
    try:
        masked = first.masked(declared.read(problem))
    except UndeclaredPair as error:
        declared = declared.replace(joint=error.parts)
        masked = first.masked(declared.read(problem))
    counters: Any = {x: getattr(old, x) for x in ("steps", "rollouts", "updates", "budget")}
    settings = old.requested.replace(network=declared)
    new = Learner(settings, problem, old.seed, planned_after=old.steps, masked=masked, **counters)
    match = matched_state(old, new)
    new.state, lines = match.state, list(_report(old, new, match))
    if report:
        print("\n".join(lines))
    core = core_of(agent)
    return agent_from(new, {"longest_episode": core.longest_episode, "data": core.data})


class _FirstStep:
    """Keeps an environment's first observation, which shows whether it gives masks."""

    def started(self, env_index: int, step: TimeStep) -> None:
        self._step = step

    stepped = started

    def masked(self, problem: Problem) -> set[str]:
        return set(self._step.read(problem, (), ()).masked)


def _merged(own: Network, given: Network | None) -> Network:
    """Return the agent's settings with those that are given. Declarations are added to its own."""
    if given is None:
        return own
    merged = given.with_saved({name: getattr(own, name) for name in own.to_json()})
    both = {x: {**getattr(own, x), **getattr(merged, x)} for x in ("missing", "sets", "pointers")}
    listed = {
        x: [*dict.fromkeys(getattr(own, x) + getattr(merged, x))] for x in ("ignore", "ordered")
    }
    return merged.replace(**both, **listed)


def _without_stale_paths(network: Network, problem: Problem) -> Network:
    """Drop the paths that name nothing in the problem's spaces."""
    space, actions = problem.observations, problem.actions
    fields = [*(leaf.name for leaf in (*space.leaves, *space.all_leaves)), *space.ignored]
    parts = [*(leaf.name for leaf in actions.leaves), *actions.choices]

    def exists(path: str) -> bool:
        return any(paths.covers(path, name) for name in fields)

    declared: Any = network.sets
    sets = {name: x for name, given in declared.items() if (x := tuple(filter(exists, given)))}
    names = [f"{space.name}.{name}" for name in sets]
    changes: dict[str, Any] = {
        "sets": sets,
        "missing": {path: code for path, code in network.missing.items() if exists(path)},
        "ordered": [x for x in network.ordered if exists(x) or paths.find(x, names)],
        "pointers": {
            part: target
            for part, target in network.pointers.items()
            if paths.find(part, parts) and (exists(target) or paths.find(target, names))
        },
    }
    for name in ("ignore", "codes", "images"):
        changes[name] = getattr(network, name) and tuple(filter(exists, getattr(network, name)))
    if not all(paths.find(part, parts) for part in network.joint or ()):
        changes["joint"] = None
    return network.replace(**changes)


def _fields(problem: Problem) -> dict[str, Leaf]:
    """Return the fields by name. A text and a field of a declared set have their own spaces."""
    space = problem.observations
    whole = [x for x in space.leaves if x.in_set or isinstance(x.space, gymnasium.spaces.Text)]
    return {leaf.name: leaf for leaf in (*space.all_leaves, *whole) if leaf not in space.added}


def _parts(problem: Problem) -> dict[str, Leaf]:
    return {leaf.name: leaf for leaf in ActionSpace(problem.actions.gymnasium).leaves}


def _kept_names(old: Learner, new: Learner, match: Match) -> set[str]:
    """Return the names of the fields and of the user's action parts that have kept weights."""
    kept, actions = set(match.kept), new.problem.actions
    if new.algorithm.network.encoder is not None:
        kept.update(_fields(new.problem))
    if actions.pair is not None and actions.pair.name in kept:
        formed = actions.pair.targets and actions.joint != old.problem.actions.joint
        kept.update(actions.joint[: 1 if formed else 2])
    return kept | {x for x in _parts(new.problem) if any(paths.covers(x, name) for name in kept)}


def _report(old: Learner, new: Learner, match: Match) -> Iterator[str]:
    """Yield the lines of the report, and warn of whatever remains but has lost its weights."""
    kept, lost = _kept_names(old, new, match), list(match.unfit)
    for title, leaves in (("Fields", _fields), ("Actions", _parts)):
        before, now = leaves(old.problem), leaves(new.problem)
        shared = [name for name in now if name in before and name in kept]
        changed = [name for name in shared if now[name].to_json() != before[name].to_json()]
        groups = {
            "kept": [name for name in shared if name not in changed],
            "added": [name for name in now if name not in before],
            "removed": [name for name in before if name not in now],
            "started anew": [name for name in now if name in before and name not in kept],
        }
        lost += groups["started anew"]
        yield from (f"{title} {verb}: {_listed(names)}" for verb, names in groups.items() if names)
        for name in changed:
            change = f"from {before[name].space} to {now[name].space}"
            yield f"{title} kept where they fit: {name}, {change}"
    replay = ", the replay" if new.algorithm.uses_replay else ""
    yield f"Started anew: the optimisers{replay}"
    if lost:
        warn(
            f"The weights for {_listed(lost)} no longer fit and start anew, so the policy has "
            "changed. That happens when a field joins or leaves a set, a part becomes or ceases to "
            "be a pointer, a pair changes, or a module of your own changes its shape.",
            stacklevel=3,
        )
    elif not _fields(old.problem).keys() & _fields(new.problem).keys():
        warn("No field has kept its name, so the policy is as good as untrained.", stacklevel=3)


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_NAMES])
    return f"{text} and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else text
