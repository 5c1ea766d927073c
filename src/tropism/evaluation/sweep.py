"""`sweep`: policies over a grid of the environment's arguments, delays and noise."""

import dataclasses
import itertools
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tropism.envs import disturbances
from tropism.envs.factory import as_host_envs, open_envs, resolve_env
from tropism.envs.host import EnvList, HostEnvs
from tropism.evaluation.compare import (
    NOT_PAIRED,
    Comparison,
    compare_on,
    format_table,
    read_policies,
    two_digits,
)
from tropism.evaluation.players import with_players
from tropism.evaluation.runner import step_limit
from tropism.spaces.space import Space
from tropism.utils.credentials import redact
from tropism.utils.errors import TropismError
from tropism.utils.html import html_table
from tropism.utils.limits import require_at_most

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_POINTS = 10_000
Point = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The result of `sweep`. It prints as a table of mean returns."""

    grid: dict[str, list[Any]]
    points: list[Point]
    """Every combination of the grid's values. The last name varies fastest."""
    results: list[Comparison]
    """The `Comparison` at each point."""

    @property
    def names(self) -> list[str]:
        """The names of the policies."""
        return list(self.results[0].evaluations)

    def means(self, name: str) -> np.ndarray[Any, Any]:
        """Return a policy's mean returns, with an axis for each name of the grid."""
        return np.reshape([x[name].mean for x in self.results], [*map(len, self.grid.values())])

    def worst(self, name: str) -> tuple[Point, float]:
        """Return the point at which a policy's mean return is lowest, and that return."""
        means = self.means(name).ravel()
        return self.points[means.argmin()], float(means.min())

    def rows(self) -> list[list[str]]:
        """Return the table as text, with its header first."""
        rows = [[*self.grid, *self.names]]
        for point, result in zip(self.points, self.results, strict=True):
            means = (f"{x.mean:.5g} ± {two_digits(x.stderr)}" for x in result.evaluations.values())
            rows.append([*map(_label, point.values()), *means])
        return rows

    def _notes(self) -> list[str]:
        return [] if all(result.paired for result in self.results) else [NOT_PAIRED]

    def __repr__(self) -> str:
        return "\n".join([format_table(self.rows()), *self._notes()])

    def _repr_html_(self) -> str:
        header, *rows = self.rows()
        return html_table(header, rows, self._notes())

    def figure(self, colors: Mapping[str, str] | None = None) -> "Figure":
        """Draw the returns against each name, with their mean and range over the other names."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.2 * len(self.grid) + 0.6, 3.2), layout="constrained")
        panels = figure.subplots(1, len(self.grid), sharey=True, squeeze=False)[0]
        for axis, (axes, (name, values)) in enumerate(zip(panels, self.grid.items(), strict=True)):
            numeric = all(isinstance(x, numbers.Real) for x in values)
            places = np.array(values, float) if numeric else np.arange(len(values))
            lines: list[Any] = []
            for policy in self.names:
                means = np.moveaxis(self.means(policy), axis, 0).reshape(len(values), -1)
                color = (colors or {}).get(policy, f"C{len(lines) + len(colors or ())}")
                lines += axes.plot(places, means.mean(1), marker="o", color=color)
                axes.fill_between(places, means.min(1), means.max(1), color=color, alpha=0.15)
            if not numeric or len(values) < 7:
                axes.set_xticks(places, map(_label, values), parse_math=False)
            axes.set_xlabel(name, parse_math=False)
        panels[0].set_ylabel("mean return")
        for text in panels[0].legend(lines, self.names).get_texts():
            text.set_parse_math(False)
        return figure

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write `figure` to a `.png`, `.svg` or `.pdf` file."""
        from tropism.metrics.curves import save

        save(self.figure(), Path(path).expanduser())


def _label(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else redact(str(value))


def sweep(
    policies: Mapping[str, Any],
    env: Any,
    grid: Mapping[str, Any],
    *,
    episodes: int = 30,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    opponent: Any = None,
) -> Sweep:
    """Compare policies at every combination of some of the environment's arguments.

    Args:
        policies: As for `compare`.
        env: As for `train`. A finished environment can be swept only by delay and noise.
        grid: By the name of an argument, its values. `action_delay` is a number of steps by which
            actions arrive late. `observation_noise` is the standard deviation of noise on every
            Box of floats, and `observation_noise.FIELD` that on one, in its own units.
        episodes: How many episodes each policy runs at each point. They have the same seeds.
        seed: Selects the episodes.
        max_steps: As for `evaluate`.
        env_kwargs: The environment's other arguments.
        fixed: As for `evaluate`.
        opponent: As for `evaluate`.
    """
    controllers, values = read_policies(policies), read_grid(grid)
    points = [dict(zip(values, x, strict=True)) for x in itertools.product(*values.values())]
    source = resolve_env(env) if isinstance(env, str) else env
    added = [name for name in values if disturbances.is_disturbance(name, source)]
    source, results = with_players(source, controllers.values(), fixed, opponent), []
    for point in points:
        arguments = {name: x for name, x in point.items() if name not in added}
        with open_envs(source, None, 1, {**(env_kwargs or {}), **arguments}) as opened:
            envs = _disturbed(as_host_envs(opened), {name: point[name] for name in added})
            options = episodes, seed, max_steps, step_limit(opened)
            results.append(compare_on(controllers, envs, *options))
    return Sweep(values, points, results)


def read_grid(grid: Any) -> dict[str, list[Any]]:
    if not (isinstance(grid, Mapping) and grid):
        raise TropismError(f'The grid must be a dict, such as {{"mass": [1, 2, 4]}}, got {grid!r}.')
    several = list, tuple, range, np.ndarray
    lists = {name: x if isinstance(x, several) else [x] for name, x in grid.items()}
    count = math.prod(map(len, lists.values()))
    require_at_most("Points in the grid", count, _MAX_POINTS, "Sweep fewer arguments at once.")
    if not count:
        raise TropismError("Each name in the grid needs at least one value.")
    return {name: x.tolist() if isinstance(x, np.ndarray) else list(x) for name, x in lists.items()}


def _disturbed(envs: HostEnvs, values: Point) -> HostEnvs:
    if not values:
        return envs
    if not isinstance(envs, EnvList):
        raise TropismError("A delay or noise needs single environments, and not a vector of them.")
    for name, value in values.items():
        disturbances.check_disturbance(name, value, Space(envs.observation_space))
    return EnvList([disturbances.Disturbed(env, values) for env in envs.envs])
