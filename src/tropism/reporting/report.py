"""`report`: measure a policy against its rivals, and write the evidence as one HTML file."""

import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tropism.agent.agent import Agent
from tropism.agent.loading import load
from tropism.agent.team import Team, any_core
from tropism.envs import env_spec
from tropism.envs.disturbances import DELAY
from tropism.envs.factory import as_host_envs, open_envs, takes_arguments
from tropism.envs.host import EnvList
from tropism.envs.version import simulator_version
from tropism.evaluation.compare import NOT_PAIRED, Comparison, compare_on, read_policies
from tropism.evaluation.players import with_players
from tropism.evaluation.runner import step_limit
from tropism.evaluation.sweep import Sweep, read_grid
from tropism.evaluation.sweep import sweep as run_sweep
from tropism.policy.policy import Policy, problem_of
from tropism.reporting.traces import team_traces, traces
from tropism.storage.runs import RunFolder
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically
from tropism.utils.parsing import read_number

_SWEEP_EPISODES, _MOST_FIELDS = 30, 20


def report(
    agent: Agent | Team | str | os.PathLike[str],
    env: Any,
    *,
    against: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] = "report.html",
    name: str = "agent",
    limits: Mapping[str, float] | None = None,
    sweep: Mapping[str, Any] | Sweep | None = None,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    opponent: Any = None,
) -> Comparison:
    """Write one self-contained page on a policy, and return the comparison behind it.

    Args:
        agent: An agent or a team, or the path of a saved one or of a run folder.
        env: As for `train`.
        against: The rivals by name, as for `compare`.
        out: The `.html` file to write.
        name: What the page calls the agent.
        limits: Limits to judge by, besides those that the agent was trained with.
        sweep: A grid as for `sweep`, its result, or `{}` for none. By default each range that the
            run randomized is swept, and `action_delay` if the actions are continuous.
        episodes: How many episodes each policy runs. At a point of a sweep it is at most 30.
        seed: Selects the episodes.
        max_steps: As for `evaluate`.
        env_kwargs: Arguments for making the environment.
        fixed: As for `evaluate`.
        opponent: As for `evaluate`.
    """
    from tropism.reporting import figures, findings

    path, agent = (
        Path(out).expanduser(),
        load(agent) if isinstance(agent, str | os.PathLike) else agent,
    )
    if not isinstance(agent, Agent | Team):
        raise TropismError(f"A report is on an agent, a team or a run folder, got {agent!r}.")
    if path.suffix.lower() not in (".html", ".htm"):
        raise TropismError(f"The name of the report {path} must end in .html.")
    policy, rivals = agent.policy(), read_policies(against) if against else {}
    if name in rivals:
        raise TropismError(f"A rival is called {name!r}, as the agent is. Give another name=.")
    if isinstance(sweep, Sweep) and name not in sweep.names:
        raise TropismError(f"The sweep has {sweep.names}. Say which is the agent, with name=.")
    given = {k: read_number(f"limits[{k!r}]", x) or 0.0 for k, x in (limits or {}).items()}
    bounds = {**agent.algorithm.limits, **given}
    policies: dict[str, Any] = {name: policy, **rivals}
    grids = [read_grid(sweep)] if sweep and not isinstance(sweep, Sweep) else []
    run, source = any_core(agent).run_folder, with_players(env, policies.values(), fixed, opponent)
    with open_envs(source, None, 1, env_kwargs) as opened:
        envs, limit = as_host_envs(opened), step_limit(opened, policy.longest_episode)
        comparison = compare_on(policies, envs, episodes, seed, max_steps, limit)
        summary = findings.verdicts(comparison, name)
        summary += findings.limit_findings(comparison, name, bounds)
        repeats = comparison.paired and isinstance(policy, Policy)
        if isinstance(policy, Policy):
            returns = comparison[name].returns if repeats else None
            worst, importance = traces(policy, envs, returns, seed, max_steps or limit)
        simulator = simulator_version(env, opened)
        if sweep is None and isinstance(envs, EnvList):
            grids = _default_grids(policy, run, takes_arguments(env))
    if isinstance(agent, Team):
        players = fixed, opponent
        worst, importance = team_traces(agent, env, env_kwargs, *players, seed, max_steps or limit)
    count = min(len(comparison[name].returns), _SWEEP_EPISODES)
    options: Any = {"episodes": count, "seed": seed, "max_steps": max_steps}
    options |= {"fixed": fixed, "opponent": opponent}
    sweeps = [run_sweep(policies, env, x, env_kwargs=env_kwargs, **options) for x in grids]
    sweeps += [sweep] if isinstance(sweep, Sweep) else []
    summary += [y for x in sweeps for y in findings.sweep_findings(x, name, bounds)]

    colors = {policy: f"C{i}" for i, policy in enumerate(policies)}
    with figures.style():
        pictures = {
            "spread": figures.spread(comparison),
            "worst": [(x, figures.trace(x.problem, x.log, x.fields)) for x in worst],
            "sweeps": [(x.rows(), figures.data_url(x.figure(colors))) for x in sweeps],
            "curves": figures.curves(run.rows() if run else any_core(agent).curve, bounds),
        }
    source = resources.files("tropism.reporting").joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        name=name,
        env=env_spec.format_env(env_spec.describe(env, env_kwargs)),
        simulator=simulator,
        episodes=len(comparison[name].returns),
        seed=seed,
        summary=summary,
        has_rivals=bool(rivals),
        unpaired=None if comparison.paired else NOT_PAIRED,
        repeats=repeats,
        players=findings.players(agent, fixed, opponent) if isinstance(agent, Team) else None,
        results=findings.results_table(comparison),
        limits=findings.limits_table(comparison, bounds, agent) if bounds else None,
        importance=list(importance.items())[:_MOST_FIELDS],
        facts=findings.reproduction(agent, run),
        command=findings.repeat_command(run) if run else None,
        **pictures,
    )
    write_atomically(path, page.encode(errors="replace"))
    return comparison


def _default_grids(policy: Any, run: RunFolder | None, makes_anew: bool) -> list[dict[str, Any]]:
    saved = run.describe().get("randomize", {}) if run and makes_anew else {}
    ranges = env_spec.restore_arguments({"env_kwargs": saved})
    values = {
        k: np.linspace(x[0], x[1], 5) if isinstance(x, tuple) else x[:8] for k, x in ranges.items()
    }
    # A late choice may no longer be legal.
    if isinstance(policy, Policy) and problem_of(policy).actions.continuous.all():
        values.setdefault(DELAY, [0, 1, 2])
    return [{name: x} for name, x in values.items()]
