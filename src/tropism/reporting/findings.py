"""The sentences and tables of a report."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tropism.agent.agent import Agent
from tropism.agent.team import Team, any_core
from tropism.core.settings import flatten_settings
from tropism.envs import env_spec
from tropism.evaluation.compare import Comparison, two_digits
from tropism.evaluation.evaluate import Evaluation
from tropism.evaluation.sweep import Sweep
from tropism.metrics.significance import CONFIDENCE, interval
from tropism.spaces.costs import absent_cost_error
from tropism.storage.runs import RunFolder, versions

Table = list[list[str]]
_MOST_SUMS = 12


class Finding(NamedTuple):
    text: str
    tone: str
    """Either good, bad or unclear."""


def _tone(low: float, high: float) -> str:
    return "good" if low > 0 else "bad" if high < 0 else "unclear"


def verdicts(comparison: Comparison, name: str) -> list[Finding]:
    rivals = [x for x in comparison.evaluations if x != name]
    tones = [_tone(*comparison.difference(name, x)[1:]) for x in rivals]
    return list(map(Finding, [comparison.verdict(name, x) for x in rivals], tones))


def cost_interval(result: Evaluation, cost: str) -> tuple[float, float, float]:
    """Return a mean cost with its interval. For an event it is Clopper and Pearson's."""
    from scipy.stats import binomtest

    sums = result.sums.get(cost, 0 * result.returns)
    if np.isin(sums, (0, 1)).all():
        exact = binomtest(int(sums.sum()), len(sums)).proportion_ci(CONFIDENCE)
        return float(sums.mean()), exact.low, exact.high
    return interval(sums)


def limit_findings(comparison: Comparison, name: str, limits: Mapping[str, float]) -> list[Finding]:
    findings, known = [], {x for result in comparison.evaluations.values() for x in result.sums}
    for cost, limit in limits.items():
        if cost not in known:
            raise absent_cost_error(cost, known)
        mean, low, high = cost_interval(comparison[name], cost)
        tone = "good" if high <= limit + 1e-6 * abs(limit) else "bad" if low > limit else "unclear"
        verb = {"good": "keeps", "bad": "breaks", "unclear": "may or may not keep"}[tone]
        if tone == "unclear" and not comparison[name].sums.get(cost, np.zeros(1)).any():
            verb = "was never seen to break"
        text = (
            f"{name} {verb} the limit of {limit:.4g} on {cost}, with {mean:.4g} an episode "
            f"({CONFIDENCE:.0%} interval {low:.4g} to {high:.4g})."
        )
        findings.append(Finding(text, tone))
    return findings


def sweep_findings(sweep: Sweep, name: str, limits: Mapping[str, float]) -> list[Finding]:
    """Say where in a sweep the policy loses to a rival, or breaks a limit."""
    failures = {
        f"loses to {x}": [result.difference(name, x).high < 0 for result in sweep.results]
        for x in sweep.names
        if x != name
    }
    for cost, limit in limits.items():
        lows = [cost_interval(result[name], cost)[1] for result in sweep.results]
        failures[f"breaks the limit on {cost}"] = [low > limit for low in lows]
    findings, rows, width = [], sweep.rows()[1:], len(sweep.grid)
    for failure, flags in failures.items():
        points = [row[:width] for row, flag in zip(rows, flags, strict=True) if flag]
        if points:
            named = [", ".join(map(" = ".join, zip(sweep.grid, x, strict=True))) for x in points]
            listed = "; ".join(named[:4]) + ("; and more" if len(named) > 4 else "")
            text = f"{name} {failure} at {len(points)} of {len(rows)} points swept: {listed}."
            findings.append(Finding(text, "bad"))
    return findings


def results_table(comparison: Comparison) -> Table:
    results = list(comparison.evaluations.values())

    def row(label: str, values: Any, form: str = ".5g") -> list[str]:
        return [label, *("" if x is None else format(x, form) for x in values)]

    rows = [["", *comparison.evaluations]]
    rows.append(["Mean return", *(f"{x.mean:.5g} ± {two_digits(x.stderr)}" for x in results)])
    for label, share in {"Lowest": 0, "5% quantile": 0.05, "Median": 0.5, "Highest": 1}.items():
        rows.append(row(label, [x.quantile(share) for x in results]))
    rows.append(row("Mean length", [x.lengths.mean() for x in results]))
    rows.append(row("Terminated", [x.terminated.mean() for x in results], ".0%"))
    if any(x.unfinished for x in results):
        rows.append(row("Cut off unfinished", [x.cut.mean() for x in results], ".0%"))
    if any(x.success is not None for x in results):
        rows.append(row("Success", [x.success for x in results], ".0%"))
    for side in results[0].by_side:
        rows.append(row(f"Mean return as {side}", [x.by_side[side].mean() for x in results]))
    for name in [] if results[0].by_side else list(results[0].by_agent)[:_MOST_SUMS]:
        rows.append(row(f"Mean return of {name}", [x.by_agent[name].mean() for x in results]))
    for name in dict.fromkeys(name for x in results for name in x.action_change):
        rows.append(
            row(f"Mean change of {name}", [x.action_change.get(name) for x in results], ".3g")
        )
    for name in list(dict.fromkeys(name for x in results for name in x.sums))[:_MOST_SUMS]:
        rows.append(row(f"Mean sum of {name}", [np.mean(x.sums.get(name, 0)) for x in results]))
    return rows


def limits_table(comparison: Comparison, limits: Mapping[str, float], agent: Agent | Team) -> Table:
    rows = [["Cost", "Limit", *comparison.evaluations, "Price"]]
    for cost, limit in limits.items():
        found = (cost_interval(x, cost) for x in comparison.evaluations.values())
        price = f"{agent.prices[cost]:.3g}" if cost in agent.prices else ""
        rows.append(
            [cost, f"{limit:.4g}", *("{:.4g} ({:.4g} to {:.4g})".format(*x) for x in found), price]
        )
    return rows


def players(team: Team, fixed: Any, opponent: Any) -> str:
    """Say whose return the page gives, and who plays the other agents."""
    names = [*map(str, any_core(team).learner.fixed), *map(str, fixed or ())]
    text = (
        f" These agents are fixed, and do not count: {', '.join(dict.fromkeys(names))}."
        if names
        else ""
    )
    if opponent is not None or (team.sides and not fixed):
        rival = "random play" if opponent in (None, "random") else "the given opponent"
        return f"Each policy takes the sides in turn, against {rival}.{text}"
    return f"A return is the mean of the agents' returns, or a shared reward counted once.{text}"


def reproduction(agent: Agent | Team, run: RunFolder | None) -> dict[str, str]:
    """Describe how the agent was made, from its run folder if it has one."""
    core, saved = any_core(agent), run.describe() if run else {}
    kind = type(agent.algorithm).__name__
    facts = {"Algorithm": f"{kind}, {agent.steps:,} steps, seed {core.learner.seed}"}
    if agent.selection:
        facts["Policy"] = str(agent.selection)
    if saved.get("steps"):
        facts["Trained in"] = env_spec.format_env(saved)
        if saved.get("randomize"):
            facts["Randomized"] = _listed(
                env_spec.format_arguments({"env_kwargs": saved["randomize"]})
            )
        facts["Trained simulator"] = _listed(saved.get("simulator", {})) or "not recorded"
        start = saved.get("start")
        facts["Started from"] = (
            f"start.safetensors, after {start['steps']:,} steps and {start['updates']:,} updates"
            if start
            else "a new agent"
            if "simulator" in saved
            else "not recorded"
        )
    for number, data in enumerate(core.data, 1):
        facts[f"Data {number}"] = _listed(data)
    facts["Versions"] = _listed(saved.get("versions") or versions())
    settings = flatten_settings(json.loads(json.dumps(agent.algorithm.to_json())))
    return facts | {"Settings": _listed(dict(settings))}


def repeat_command(run: RunFolder) -> str | None:
    """Return the command that repeats a run. It must name an environment that had no id."""
    saved, command = run.describe(), run.command("repeat")
    if saved.get("env") is None:
        name = saved.get("simulator", {}).get("name", "")
        known = name.endswith(f":{saved.get('env_name')}") and not re.search("<|^__main__", name)
        command += f" --env {shlex.quote(name) if known else 'MODULE:CLASS'}"
    return command if saved.get("steps") else None


def _listed(entries: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={x}" for name, x in entries.items())
