"""`evaluate`: the return of an agent, a policy or any controller, on reproducible episodes."""

import dataclasses
import inspect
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
from tropism.core.errors import TropismError, TropismWarning
from tropism.core.reading import located, read_flag, read_reward
from tropism.core.spaces import MASK_KEY, ActionSpace, Problem, Space
from tropism.envs.host import HostEnvs
from tropism.envs.opening import Compiled, on_host, open_envs
from tropism.policy.policy import Policy
from tropism.workflows.video import film

MAX_STEPS = 10_000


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
    player = actor.policy() if isinstance(actor, Agent) else actor
    if not callable(player):
        raise TropismError(f"actor must be an agent, a policy or a function, got {actor!r}.")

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
    envs = on_host(opened)
    if isinstance(player, Policy):
        problem = Problem(Space(player.observation_space), ActionSpace(player.action_space), 1)
        problem.require_spaces(envs.observation_space, envs.action_space)
    first_seed = int(np.random.SeedSequence(seed, spawn_key=(0, 0)).generate_state(1)[0] >> 2)
    table, played = _Table(player, envs, max_steps, first_seed), list[_Episode]()
    while len(played) < episodes:
        played += table.play(first_seed + len(played))[: episodes - len(played)]
    returns, lengths = zip(*((e.total, e.length) for e in played), strict=True)
    return Evaluation(np.array(returns), np.array(lengths), sum(not e.ended for e in played))


@dataclasses.dataclass
class _Episode:
    total: float = 0.0
    length: int = 0
    ended: bool = False


class _Table:
    """Plays one episode in each lane and waits for all, so that short ones are not favoured."""

    def __init__(
        self, player: Callable[..., Any], envs: HostEnvs, max_steps: int, seed: int
    ) -> None:
        self._envs = envs
        self._max_steps = max_steps
        self._players = [
            player.copy(seed=seed + lane) if isinstance(player, Policy) else player
            for lane in range(envs.size)
        ]
        self._takes_info = "info" in inspect.signature(player).parameters
        self._actions: list[Any] = [None] * envs.size

    def play(self, seed: int) -> list[_Episode]:
        self._episodes = [_Episode() for _ in self._players]
        self._envs.reset(seed, self)
        for _ in range(self._max_steps):
            self._envs.restart(self)
            self._envs.step(self._actions, self)
            if all(episode.ended for episode in self._episodes):
                break
        return self._episodes

    def started(self, lane: int, observation: Any, info: Any, mask: Any) -> None:
        if hasattr(player := self._players[lane], "reset"):
            player.reset()
        self._decide(lane, observation, info, mask)

    def stepped(
        self,
        lane: int,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        mask: Any,
    ) -> None:
        episode = self._episodes[lane]
        try:
            reward = read_reward(reward)
            done = read_flag("terminated", terminated) | read_flag("truncated", truncated)
        except TropismError as error:
            raise located(error, lane, episode.length + 1) from None
        if not episode.ended:
            episode.total += reward
            episode.length += 1
            episode.ended = done
        if not done:
            self._decide(lane, observation, info, mask)

    def _decide(self, lane: int, observation: Any, info: Any, mask: Any) -> None:
        extra = {"info": info if mask is None else {**(info or {}), MASK_KEY: mask}}
        try:
            self._actions[lane] = self._players[lane](
                observation, **(extra if self._takes_info else {})
            )
        except TropismError as error:
            raise located(error, lane, self._episodes[lane].length) from None
