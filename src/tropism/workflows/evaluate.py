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
from tropism.core.counts import read_count
from tropism.core.errors import TropismWarning
from tropism.envs.host import HostEnvs
from tropism.envs.opening import Compiled, on_host, open_envs
from tropism.workflows.playing import MAX_STEPS, Table, player_of
from tropism.workflows.video import film


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """What `evaluate` measured."""

    returns: NDArray[np.float64]
    """The undiscounted sum of raw rewards in each episode."""
    lengths: NDArray[np.int64]
    unfinished: int
    """How many episodes were stopped at `max_steps`."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def stderr(self) -> float:
        """The standard error of the mean. NaN for a single episode."""
        count = len(self.returns)
        return float(self.returns.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan

    def __repr__(self) -> str:
        error = f" ± {self.stderr:.2g}" if len(self.returns) > 1 else ""
        return f"Mean return {self.mean:.6g}{error} over {len(self.returns)} episodes"


def evaluate(
    actor: Agent | Callable[..., Any],
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int = MAX_STEPS,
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
        max_steps: An episode still running after this many steps is stopped, with a warning.
        env_kwargs: Arguments for making the environment.
        video: An `.mp4` or `.gif` file, into which the first episode is played and filmed.
    """
    episodes, max_steps = read_count("episodes", episodes), read_count("max_steps", max_steps)
    seed = read_count("seed", seed, minimum=0)
    player = player_of(actor, "actor")

    if video is not None:
        path = Path(video).expanduser()
        film(lambda envs: play(player, envs, 1, seed, max_steps), env, env_kwargs, path)
    with open_envs(env, None, 1, env_kwargs) as opened:
        result = play(player, opened, episodes, seed, max_steps)
    if result.unfinished:
        warnings.warn(
            f"{result.unfinished} of {episodes} episodes had not ended after {max_steps} steps, "
            "and were stopped there. Their returns cover those steps. Raise max_steps to play on.",
            TropismWarning,
            stacklevel=2,
        )
    return result


def play(
    player: Callable[..., Any],
    opened: HostEnvs | Compiled,
    episodes: int,
    seed: int,
    max_steps: int,
) -> Evaluation:
    played = [e for _, e in Table(player, on_host(opened), max_steps, seed).episodes(episodes)]
    returns, lengths = zip(*((e.total, e.length) for e in played), strict=True)
    return Evaluation(np.array(returns), np.array(lengths), sum(not e.ended for e in played))
