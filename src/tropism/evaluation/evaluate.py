"""`evaluate`: the return of an agent, a policy or any controller, on reproducible episodes."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tropism.agent.agent import Agent
from tropism.envs.factory import CompiledEnvs, on_host, open_envs
from tropism.envs.host import HostEnvs
from tropism.evaluation.runner import EpisodeRunner, as_policy, step_limit
from tropism.evaluation.video import film
from tropism.utils.errors import TropismWarning
from tropism.utils.parsing import read_count


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `evaluate` measured."""

    returns: NDArray[np.float64]
    """The undiscounted sum of raw rewards in each episode. That of a cut one is incomplete."""
    lengths: NDArray[np.int64]
    cut: NDArray[np.bool_]
    """Whether each episode was stopped at `max_steps` before it had ended."""
    horizon: int | None = None
    """`max_steps`, if it was given. The mean is then that of the returns within so many steps."""

    @property
    def unfinished(self) -> int:
        """How many episodes were cut."""
        return int(self.cut.sum())

    @property
    def _counted(self) -> NDArray[np.float64]:
        return self.returns if self.horizon else self.returns[~self.cut]

    @property
    def mean(self) -> float:
        """The mean return. Without a `horizon` it covers whole episodes, and is NaN without any."""
        return float(self._counted.mean()) if len(self._counted) else math.nan

    @property
    def stderr(self) -> float:
        """The standard error of that mean. It is NaN with fewer than two episodes."""
        count = len(self._counted)
        return float(self._counted.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan

    def __repr__(self) -> str:
        whole = len(self._counted)
        error = f" ± {self.stderr:.2g}" if whole > 1 else ""
        text = f"Mean return {self.mean:.6g}{error} over {whole} episodes"
        if not self.unfinished:
            return text
        if self.horizon:
            return (
                f"Mean of the first {self.horizon:,} steps' rewards {self.mean:.6g}{error} over "
                f"{whole} episodes; {self.unfinished} were unfinished, and were cut there"
            )
        rate = self.returns[self.cut].sum() / self.lengths[self.cut].sum()
        return (
            f"{text if whole else 'No episode ended'}; {self.unfinished} unfinished episodes were "
            f"cut after {self.lengths.max():,} steps, with a mean reward of {rate:.4g} per step"
        )


def evaluate(
    actor: Agent | Callable[..., Any],
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    video: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Play whole episodes without learning. Each has its own seed, the same for every actor.

    Args:
        actor: An agent, which plays its deterministic policy; a policy; or any function from an
            observation to an action. A function with a parameter `info` gets that too, with the
            mask in it, and one with a method `reset` has it called before each episode.
        env: As for `train`.
        episodes: How many episodes to play.
        seed: Selects the episodes.
        max_steps: An episode still running after this many steps is cut, with a warning. If
            you give it, the mean is that of the rewards within so many steps. The default is the
            largest of 10,000, the environment's time limit, and twice the longest episode of the
            agent's training, and an episode that is cut there is left out of the mean.
        env_kwargs: Arguments for making the environment.
        video: An `.mp4` or `.gif` file, into which the first episode is played and filmed.
    """
    episodes = read_count("episodes", episodes)
    max_steps = None if max_steps is None else read_count("max_steps", max_steps)
    seed = read_count("seed", seed, minimum=0)
    player = as_policy(actor, "actor")

    if video is not None:
        path = Path(video).expanduser()
        film(lambda envs: play(player, envs, 1, seed, max_steps), env, env_kwargs, path)
    with open_envs(env, None, 1, env_kwargs) as opened:
        result = play(player, opened, episodes, seed, max_steps)
    result = dataclasses.replace(result, horizon=max_steps)
    if result.unfinished:
        counted = "count for those steps alone" if max_steps else "are left out of the mean"
        warnings.warn(
            f"{result.unfinished} of {episodes} episodes had not ended after "
            f"{result.lengths.max()} steps. They were cut there, and {counted}. "
            "Raise max_steps to play on.",
            TropismWarning,
            stacklevel=2,
        )
    return result


def play(
    player: Callable[..., Any],
    opened: HostEnvs | CompiledEnvs,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
) -> Evaluation:
    limit = max_steps or step_limit(opened, getattr(player, "longest_episode", 0))
    played = [e for _, e in EpisodeRunner(player, on_host(opened), limit, seed).episodes(episodes)]
    columns = zip(*((e.total, e.length, not e.ended) for e in played), strict=True)
    returns, lengths, cut = map(np.array, columns)
    return Evaluation(returns, lengths, cut)
