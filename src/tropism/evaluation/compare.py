"""`compare`: several policies on the same episodes, with paired differences."""

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tropism.agent.loading import load
from tropism.envs.factory import as_host_envs, open_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.evaluate import Evaluation, evaluate_policy, warn_if_unfinished
from tropism.evaluation.pairing import repeats_episodes
from tropism.evaluation.players import RANDOM, with_players
from tropism.evaluation.runner import Controller, as_policy, step_limit
from tropism.metrics.significance import CONFIDENCE, interval
from tropism.utils.errors import TropismError, suggest, warn
from tropism.utils.html import html_table
from tropism.utils.optional import require_extra
from tropism.utils.parsing import read_count


class Difference(NamedTuple):
    """A mean difference between two policies, with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.mean:+.4g} ({CONFIDENCE:.0%} interval {self.low:+.4g} to {self.high:+.4g})"

    def _repr_html_(self) -> str:
        interval = f"{self.low:+.4g} to {self.high:+.4g}"
        header = "mean difference", f"{CONFIDENCE:.0%} interval"
        return html_table(header, [[f"{self.mean:+.4g}", interval]])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`, which prints as a table. `result[name]` is an `Evaluation`."""

    evaluations: dict[str, Evaluation]
    paired: bool
    """Whether the environment gave all policies the same episodes."""

    def __getitem__(self, name: str) -> Evaluation:
        if name not in self.evaluations:
            raise TropismError(f"No policy is called {name!r}. {suggest(name, self.evaluations)}")
        return self.evaluations[name]

    def difference(self, first: str, second: str, of: str | None = None) -> Difference:
        """Return the first policy's mean return minus the second's, or that of a sum of `info`."""
        a, b = (self[name] for name in (first, second))
        if of is not None and of not in a.sums | b.sums:
            raise TropismError(f"info has no number {of!r}. {suggest(of, a.sums | b.sums)}")
        x, y = (r.returns if of is None else r.sums.get(of, 0 * r.returns) for r in (a, b))
        if self.paired:
            return Difference(*interval((x - y)[a.counted & b.counted]))
        return Difference(*interval(x[a.counted], y[b.counted]))

    def verdict(self, first: str, second: str) -> str:
        """Say in one sentence which of two policies has the higher return, if that is known."""
        gap = self.difference(first, second)
        within = f"{CONFIDENCE:.0%} interval {gap.low:.4g} to {gap.high:.4g}"
        if math.isnan(gap.low):
            return f"Too few episodes ended to compare {first} with {second}."
        if gap.low > 0:
            return f"{first} beats {second} by {gap.mean:.4g} an episode ({within})."
        if gap.high < 0:
            within = f"{CONFIDENCE:.0%} interval {-gap.high:.4g} to {-gap.low:.4g}"
            return f"{first} loses to {second} by {-gap.mean:.4g} an episode ({within})."
        return (
            f"{first} and {second} cannot be told apart: they differ by {gap.mean:.4g} ({within})."
        )

    def _table_and_notes(self) -> tuple[list[list[str]], list[str]]:
        rows = [["", "return", "5% quantile", "terminated"]]
        for name, x in self.evaluations.items():
            mean = f"{x.mean:.6g} ± {two_digits(x.stderr)}"
            rows.append([name, mean, f"{x.quantile(0.05):.6g}", f"{x.terminated.mean():.0%}"])
        first, *others = self.evaluations
        verdicts = [self.verdict(name, first) for name in others]
        return rows, verdicts if self.paired else [*verdicts, NOT_PAIRED]

    def __repr__(self) -> str:
        rows, notes = self._table_and_notes()
        return "\n".join([format_table(rows), *notes])

    def _repr_html_(self) -> str:
        (header, *rows), notes = self._table_and_notes()
        return html_table(header, rows, notes)


NOT_PAIRED = (
    "The episodes are not paired, because the environment does not repeat an episode from its "
    "seed. The intervals allow for that, and are wider."
)


def two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def format_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(x.ljust(width) for x, width in zip(row, widths, strict=True)) for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def read_policies(policies: Any) -> dict[str, Controller]:
    """Return each entry as a function to call: it may be an agent, a function or a file."""
    if not (isinstance(policies, Mapping) and policies):
        example = '{"rule": rule, "agent": agent}'
        raise TropismError(f"policies must be a dict by name, such as {example}, got {policies!r}.")
    controllers = {}
    for name, policy in policies.items():
        if isinstance(policy, str | os.PathLike) and Path(policy).suffix.lower() == ".onnx":
            require_extra("export", "Running an exported policy", "onnxruntime")
            from tropism.policy.export.exported import ExportedPolicy

            policy = ExportedPolicy(Path(policy).expanduser())
        if isinstance(policy, str | os.PathLike) and policy != RANDOM:
            policy = load(policy)
        controllers[str(name)] = as_policy(policy, f"policies[{name!r}]")
    return controllers


def compare(
    policies: Mapping[str, Any],
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    opponent: Any = None,
) -> Comparison:
    """Run several policies on the same episodes, and return their results and differences.

    Args:
        policies: By name, anything that `evaluate` takes, or the path of a saved agent, a run
            folder or an exported `.onnx` file. The printed table compares each with the first.
        env: As for `train`.
        episodes: How many episodes each policy runs.
        seed: Selects the episodes, which are those that `evaluate` runs.
        max_steps: As for `evaluate`.
        env_kwargs: Arguments for making the environment.
        fixed: As for `evaluate`.
        opponent: As for `evaluate`.
    """
    controllers = read_policies(policies)
    env = with_players(env, controllers.values(), fixed, opponent)
    with open_envs(env, None, 1, env_kwargs) as opened:
        limit = step_limit(opened)
        result = compare_on(controllers, as_host_envs(opened), episodes, seed, max_steps, limit)
    if not result.paired:
        warn(f"{NOT_PAIRED} `tropism check` says how to seed it.", stacklevel=2)
    return result


def compare_on(
    controllers: Mapping[str, Controller],
    envs: HostEnvs,
    episodes: Any,
    seed: Any,
    max_steps: Any,
    limit: int,
) -> Comparison:
    """Compare in open environments, with `limit` steps an episode unless there is `max_steps`."""
    episodes, seed = (
        read_count("episodes", episodes, minimum=2),
        read_count("seed", seed, minimum=0),
    )
    max_steps = None if max_steps is None else read_count("max_steps", max_steps)
    limit = max(limit, *(2 * getattr(x, "longest_episode", 0) for x in controllers.values()))
    evaluations = {}
    for name, policy in controllers.items():
        result = evaluate_policy(policy, envs, episodes, seed, max_steps or limit)
        evaluations[name] = dataclasses.replace(result, horizon=max_steps)
        warn_if_unfinished(evaluations[name], f" of {name}")
    first = next(iter(controllers.values()))
    return Comparison(evaluations, repeats_episodes(first, envs, seed, max_steps or limit))
