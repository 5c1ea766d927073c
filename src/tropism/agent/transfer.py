"""`transfer`: a new agent for a changed environment, which keeps what an agent has learned."""

from collections.abc import Iterator, Mapping
from typing import Any

from tropism.agent.agent import Agent, agent_from, core_of
from tropism.agent.learner import Learner
from tropism.agent.weight_matching import matched_state
from tropism.envs.factory import open_envs
from tropism.nn.network import Network
from tropism.spaces import paths
from tropism.spaces.leaf import Leaf
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError, warn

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
        env: The changed environment, in any form that `train` accepts.
        network: Declares new sets, pointers, missing values and the like. Each setting that it
            gives replaces the agent's. Otherwise paths that no longer exist are dropped.
        env_kwargs: Arguments for making the environment.
        report: Whether to print what was kept.
    """
    if not isinstance(agent, Agent):
        raise TropismError(f"transfer needs an Agent, got {agent!r}.")
    old = core_of(agent).selected
    with open_envs(env, None, 1, env_kwargs) as opened:
        kept = _without_stale_paths(old.algorithm.network, Problem.of(opened))
        if network is not None:
            kept = network.with_saved({name: getattr(kept, name) for name in kept.to_json()})
        problem = Problem.of(opened, old.problem.envs, ignore=kept.ignore)
    problem.observations.warn_of_unreadable()
    counters: Any = {
        name: getattr(old, name) for name in ("steps", "rollouts", "updates", "budget")
    }
    settings = old.requested.replace(network=kept)
    new = Learner(settings, problem, old.seed, planned_after=old.steps, **counters)
    new.state, unfit = matched_state(old, new)
    new.masked = {leaf.name for leaf in new.problem.actions.leaves if leaf.name in old.masked}
    if unfit:
        warn(
            f"These weights no longer fit and start anew, so the policy has changed: "
            f"{_listed(unfit)}. A module of your own is kept only while its shapes stay the same.",
            stacklevel=2,
        )
    elif not _leaves(old.problem)["Fields"].keys() & _leaves(new.problem)["Fields"].keys():
        warn("No field has kept its name, so the policy is as good as untrained.", stacklevel=2)
    if report:
        print("\n".join(_report(old, new)))
    return agent_from(new, {"longest_episode": core_of(agent).longest_episode})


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


def _leaves(problem: Problem) -> dict[str, dict[str, Leaf]]:
    groups = {"Fields": problem.observations.all_leaves, "Actions": problem.actions.parts}
    return {title: {leaf.name: leaf for leaf in leaves} for title, leaves in groups.items()}


def _report(old: Learner, new: Learner) -> Iterator[str]:
    for title, now in _leaves(new.problem).items():
        before = _leaves(old.problem)[title]
        changed = [x for x in now if x in before and now[x].to_json() != before[x].to_json()]
        groups = {
            "kept": [name for name in now if name in before and name not in changed],
            "added": [name for name in now if name not in before],
            "removed": [name for name in before if name not in now],
        }
        yield from (f"{title} {verb}: {_listed(names)}" for verb, names in groups.items() if names)
        for name in changed:
            change = f"from {before[name].space} to {now[name].space}"
            yield f"{title} kept where they fit: {name}, {change}"
    anew = ["the optimisers"]
    if new.algorithm.uses_replay:
        anew.append("the replay")
    yield f"Started anew: {', '.join(anew)}"


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_NAMES])
    return f"{text} and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else text
