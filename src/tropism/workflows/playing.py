"""Plays whole episodes with an agent, a policy or any function, each from a seed of its own."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tropism.agent.agent import Agent
from tropism.core.errors import TropismError
from tropism.core.reading import located, read_flag, read_reward
from tropism.core.spaces import MASK_KEY, ActionSpace, Problem, Space
from tropism.envs.host import HostEnvs
from tropism.policy.policy import Policy

MAX_STEPS = 10_000


def player_of(actor: Agent | Callable[..., Any], argument: str) -> Callable[..., Any]:
    player = actor.policy() if isinstance(actor, Agent) else actor
    if not callable(player):
        raise TropismError(f"{argument} must be an agent, a policy or a function, got {actor!r}.")
    return player


@dataclasses.dataclass
class Episode:
    total: float = 0.0
    length: int = 0
    ended: bool = False


class Table:
    """Plays one episode in each lane and waits for all, so that short ones are not favoured."""

    def __init__(
        self, player: Callable[..., Any], envs: HostEnvs, max_steps: int, seed: int
    ) -> None:
        if isinstance(player, Policy):
            problem = Problem(Space(player.observation_space), ActionSpace(player.action_space), 1)
            problem.require_spaces(envs.observation_space, envs.action_space)
        self._envs, self._max_steps = envs, max_steps
        self._seed = int(np.random.SeedSequence(seed, spawn_key=(0, 0)).generate_state(1)[0] >> 2)
        self._players = [
            player.copy(seed=self._seed + lane) if isinstance(player, Policy) else player
            for lane in range(envs.size)
        ]
        self._takes_info = "info" in inspect.signature(player).parameters
        self._actions: list[Any] = [None] * envs.size

    def episodes(self, count: int) -> Iterator[tuple[int, Episode]]:
        """Each with its lane, which plays no other until the next is asked for."""
        for played in range(0, count, self._envs.size):
            self.playing = [Episode() for _ in self._players]
            self._envs.reset(self._seed + played, self)
            for _ in range(self._max_steps):
                self._envs.restart(self)
                self._envs.step(self._actions, self)
                if all(episode.ended for episode in self.playing):
                    break
            yield from enumerate(self.playing[: count - played])

    def started(self, lane: int, observation: Any, info: Any, mask: Any) -> None:
        if hasattr(player := self._players[lane], "reset"):
            player.reset()
        self._actions[lane] = self.decide(lane, observation, info, mask)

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
        episode = self.playing[lane]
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
            self._actions[lane] = self.decide(lane, observation, info, mask)

    def decide(self, lane: int, observation: Any, info: Any, mask: Any) -> Any:
        extra = {"info": info if mask is None else {**(info or {}), MASK_KEY: mask}}
        try:
            return self._players[lane](observation, **(extra if self._takes_info else {}))
        except TropismError as error:
            raise located(error, lane, self.playing[lane].length) from None
