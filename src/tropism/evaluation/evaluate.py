"""`evaluate`: the return of an agent, a policy or any controller, on reproducible episodes."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tropism.agent.agent import Agent
from tropism.envs.factory import CompiledEnvs, as_host_envs, open_envs
from tropism.envs.host import HostEnvs
from tropism.envs.metadata import SOLVER_FAILED
from tropism.evaluation.players import with_players
from tropism.evaluation.runner import Episode, EpisodeRunner, as_policy, step_limit
from tropism.evaluation.video import record_video
from tropism.utils.errors import TropismError, warn
from tropism.utils.html import html_table
from tropism.utils.limits import INFO_FIELDS
from tropism.utils.parsing import read_count


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate`."""

    returns: NDArray[np.float64]
    """The undiscounted sum of raw rewards in each episode. It is partial if `cut` is set."""
    lengths: NDArray[np.int64]
    cut: NDArray[np.bool_]
    """Whether each episode was truncated at `max_steps` before it had ended."""
    horizon: int | None = None
    """`max_steps`, if it was given. The mean then covers the rewards within that many steps."""
    terminated: NDArray[np.bool_] = dataclasses.field(default_factory=lambda: np.zeros(0, bool))
    """Whether each episode terminated. The others were truncated, or cut."""
    sums: dict[str, NDArray[np.float64]] = dataclasses.field(default_factory=dict)
    """For each number or flag in `info`, its sum over each episode. An absent one counts as 0."""
    last: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    """For each of them, its last value in each episode, or else NaN or False."""
    action_change: dict[str, float] = dataclasses.field(default_factory=dict)
    """For each continuous action part, its elements' mean change between steps, in your units."""
    by_agent: dict[Any, NDArray[np.float64]] = dataclasses.field(default_factory=dict)
    """With several agents: each one's return in each episode, whoever played it."""
    by_side: dict[str, NDArray[np.float64]] = dataclasses.field(default_factory=dict)
    """Against an opponent: by the names of a side's agents, the `returns` from that side."""

    @property
    def success(self) -> float | None:
        """The share of the episodes that ended with `is_success` or `success` in `info`, if any."""
        flags = self.last.get("is_success", self.last.get("success"))
        return None if flags is None else float(np.mean(flags > 0))

    @property
    def _failures(self) -> str:
        """A clause on the episodes that a failing solver has cut short, if there are any."""
        count = np.count_nonzero(self.last.get(SOLVER_FAILED, ()))
        return f"the solver failed in {count} of {len(self.cut)} episodes" if count else ""

    def quantile(self, share: float) -> float:
        """Return the return below which this share of the episodes lies."""
        if not 0 <= share <= 1:
            raise TropismError(f"A quantile needs a share from 0 to 1, such as 0.05, got {share}.")
        return float(np.quantile(self._included, share)) if len(self._included) else math.nan

    @property
    def counted(self) -> NDArray[np.bool_]:
        """Whether each episode enters `mean`."""
        return np.ones_like(self.cut) if self.horizon else ~self.cut

    def details(self) -> str:
        """Describe the quantiles, the episodes' ends, the sums of `info` and the action changes."""
        return "\n".join(f"{name}: {text}" for name, text in self._details())

    def _details(self) -> list[tuple[str, str]]:
        quantiles = ", ".join(f"{x:.0%} {self.quantile(x):.6g}" for x in (0.05, 0.5, 0.95))
        ends = self.terminated.sum(), (~self.terminated & ~self.cut).sum()
        rows = [
            ("Quantiles", quantiles),
            ("Episodes", "{} terminated and {} truncated".format(*ends)),
        ]
        if self.success is not None:
            rows.append(("Success", f"{self.success:.1%}"))
        rows += [(f"Mean return of {name}", f"{x.mean():.6g}") for name, x in self.by_agent.items()]
        rows += [(f"Mean sum of {name}", f"{x.mean():.6g}") for name, x in self.sums.items()]
        rows += [(f"Mean change of {name}", f"{x:.4g}") for name, x in self.action_change.items()]
        return rows

    def _repr_html_(self) -> str:
        error = "" if math.isnan(self.stderr) else f" ± {self.stderr:.2g}"
        rows = [("Mean return", f"{self.mean:.6g}{error}")]
        rows += [(f"Mean return as {side}", f"{x.mean():.6g}") for side, x in self.by_side.items()]
        return html_table((), [*rows, *self._details()], [f"{self}."] if self.unfinished else [])

    @property
    def unfinished(self) -> int:
        """The number of episodes that were truncated at `max_steps`."""
        return int(self.cut.sum())

    @property
    def _included(self) -> NDArray[np.float64]:
        """The returns that enter the mean."""
        return self.returns[self.counted]

    @property
    def mean(self) -> float:
        """The mean return. Without a `horizon` it covers whole episodes, and is NaN without any."""
        return float(self._included.mean()) if len(self._included) else math.nan

    @property
    def stderr(self) -> float:
        """The standard error of `mean`. It is NaN with fewer than two episodes."""
        count = len(self._included)
        return float(self._included.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan

    def __repr__(self) -> str:
        count = len(self._included)
        error = f" ± {self.stderr:.2g}" if count > 1 else ""
        text = f"Mean return {self.mean:.6g}{error} over {count} episodes"
        if sides := [f"{x.mean():.4g} as {side}" for side, x in self.by_side.items()]:
            text += f" ({'; '.join(sides)})"
        if self._failures:
            text += f"; {self._failures}"
        if not self.unfinished:
            return text
        if self.horizon:
            return (
                f"Mean of the first {self.horizon:,} steps' rewards {self.mean:.6g}{error} over "
                f"{count} episodes; {self.unfinished} were unfinished, and were cut there"
            )
        rate = self.returns[self.cut].sum() / self.lengths[self.cut].sum()
        return (
            f"{text if count else 'No episode ended'}; {self.unfinished} unfinished episodes were "
            f"cut after {self.lengths.max():,} steps, with a mean reward of {rate:.4g} per step"
        )


def evaluate(
    actor: Agent | Mapping[Any, Any] | Callable[..., Any] | str,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    opponent: Any = None,
) -> Evaluation:
    """Run a policy for whole episodes without learning, and return their returns.

    Each episode has its own seed, which is the same for every actor.

    Args:
        actor: An agent, which uses its deterministic policy; a policy; `"random"`; or any function
            from an observation to an action. A function with a parameter `info` is passed that too,
            including the mask. A method `reset`, if it has one, is called before each episode. For
            several agents: a team, its policy, a dict of the above by name, or a function from a
            dict of observations to a dict of actions.
        env: As for `train`.
        episodes: How many episodes to run.
        seed: Selects the episodes.
        max_steps: An episode still running after this many steps is truncated, with a warning.
            If you give it, the mean covers the rewards within that many steps. The default is the
            largest of 10,000, the environment's time limit, and twice the longest episode of the
            agent's training, and an episode that is truncated there is left out of the mean.
        env_kwargs: Arguments for making the environment.
        video: An `.mp4` or `.gif` file in which to record the first episode.
        fixed: As for `train`. A team's own fixed agents need not be given again.
        opponent: In a game, who plays every side but one, which changes from episode to episode.
            After self-play the default is `"random"`.
    """
    episodes = read_count("episodes", episodes)
    max_steps = None if max_steps is None else read_count("max_steps", max_steps)
    seed = read_count("seed", seed, minimum=0)
    policy = as_policy(actor, "actor")
    env = with_players(env, [policy], fixed, opponent)

    if video is not None:
        path = Path(video).expanduser()
        record_video(
            lambda envs: evaluate_policy(policy, envs, 1, seed, max_steps), env, env_kwargs, path
        )
    with open_envs(env, None, 1, env_kwargs) as opened:
        result = evaluate_policy(policy, opened, episodes, seed, max_steps)
    result = dataclasses.replace(result, horizon=max_steps)
    warn_if_unfinished(result)
    return result


def warn_if_unfinished(result: Evaluation, owner: str = "") -> None:
    if result._failures:
        warn(
            f"The returns{owner} are partly assumed, because {result._failures}. Each step that "
            "was left counts as the environment's failure_reward.",
            stacklevel=3,
        )
    if result.unfinished:
        treatment = "count for those steps alone" if result.horizon else "are left out of the mean"
        warn(
            f"{result.unfinished} of {len(result.cut)} episodes{owner} had not ended after "
            f"{result.lengths.max()} steps. They were truncated there, and {treatment}. "
            "Raise max_steps to let them finish.",
            stacklevel=3,
        )


def evaluate_policy(
    policy: Callable[..., Any],
    opened: HostEnvs | CompiledEnvs,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
) -> Evaluation:
    limit = max_steps or step_limit(opened, getattr(policy, "longest_episode", 0))
    runner = EpisodeRunner(policy, as_host_envs(opened), limit, seed)
    return evaluation_of([episode for _, episode in runner.episodes(episodes)])


def evaluation_of(episodes: Sequence[Episode]) -> Evaluation:
    rows = [(x.total, x.length, not x.ended, x.terminated) for x in episodes]
    returns, lengths, cut, terminated = map(np.array, zip(*rows, strict=True))
    sums, last, steps = {}, {}, max((lengths - ~cut).sum(), 1)
    for name in list(dict.fromkeys(name for x in episodes for name in x.sums))[:INFO_FIELDS]:
        is_flag = any(isinstance(x.last.get(name), bool) for x in episodes)
        sums[name] = np.array([x.sums.get(name, 0.0) for x in episodes])
        last[name] = np.array([x.last.get(name, False if is_flag else np.nan) for x in episodes])
    parts = dict.fromkeys(name for x in episodes for name in x.changes)
    changes = {name: float(sum(x.changes.get(name, 0) for x in episodes) / steps) for name in parts}
    by_agent = {
        name: np.array([x.by_agent[name] for x in episodes]) for name in episodes[0].by_agent
    }
    sides = np.array([", ".join(map(str, x.side)) for x in episodes])
    by_side = {side: returns[sides == side] for side in sorted(set(sides.tolist())) if side}
    return Evaluation(
        returns, lengths, cut, None, terminated, sums, last, changes, by_agent, by_side
    )
