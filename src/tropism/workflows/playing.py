"""Plays whole episodes with an agent, a policy or any function, each from a seed of its own."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from tropism.agent.agent import Agent
from tropism.core.errors import TropismError
from tropism.core.reading import located, read_flag, read_reward
from tropism.core.spaces import MASK_KEY, ActionSpace, Problem, Space
from tropism.envs.host import EnvList, HostEnvs, Vector
from tropism.envs.opening import Compiled
from tropism.policy.baseline import random_policy
from tropism.policy.policy import Policy

MAX_STEPS = 10_000
"""Episodes are cut here, unless they are known to last longer."""


def time_limit(envs: HostEnvs | Compiled) -> int:
    """Return the environment's declared time limit, or 0 if it has none."""
    env: Any = envs.envs[0] if isinstance(envs, EnvList) else getattr(envs, "env", None)
    holders = [env, getattr(env, "spec", None), getattr(env, "params", None)]
    while isinstance(env, gymnasium.Wrapper):
        holders.append(env := env.env)
    names = "max_episode_steps", "_max_episode_steps", "max_steps_in_episode"
    found = [getattr(holder, name, None) for holder in holders for name in names]
    return max((int(x) for x in found if isinstance(x, int | np.integer)), default=0)


def step_limit(envs: HostEnvs | Compiled, longest: int = 0) -> int:
    """Return the length at which an episode is cut, given the longest one seen in training."""
    return max(MAX_STEPS, time_limit(envs), 2 * longest)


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
    terminated: bool = False
    last_reward: float = 0.0


class Table:
    """Plays one episode in each lane and waits for all, so that short ones are not favoured.

    A controller that may have a memory plays in the first lane alone.
    """

    def __init__(
        self,
        player: Callable[..., Any],
        envs: HostEnvs,
        max_steps: int,
        seed: int,
        budget: float = math.inf,
    ) -> None:
        """The simulators take no more than `budget` steps in all."""
        if isinstance(envs, EnvList) and envs.size > 1:  # Lanes gain nothing if they step in turn.
            envs = EnvList(envs.envs[:1])
        self._envs, self._max_steps, self._budget = envs, max_steps, budget
        self._seed = int(np.random.SeedSequence(seed, spawn_key=(0, 0)).generate_state(1)[0] >> 2)
        self._players, self._lanes, self.steps = [player] * envs.size, envs.size, 0
        if isinstance(player, Policy):
            problem = Problem(Space(player.observation_space), ActionSpace(player.action_space), 1)
            problem.require_spaces(envs.observation_space, envs.action_space)
            self._players = [player.copy(seed=self._seed + lane) for lane in range(envs.size)]
        elif isinstance(envs, Vector) and _may_remember(player):
            idle = random_policy(envs.observation_space, envs.action_space)
            self._players, self._lanes = [player, *[idle] * (envs.size - 1)], 1
        self._takes_info = ["info" in inspect.signature(x).parameters for x in self._players]
        self._actions: list[Any] = [None] * envs.size

    def episodes(self, count: int, first: int = 0) -> Iterator[tuple[int, Episode]]:
        """Each with its lane, which plays no other until the next is asked for."""
        size = self._envs.size
        for played in range(0, count, self._lanes):
            self.playing = [Episode(ended=lane >= self._lanes) for lane in range(size)]
            self._envs.reset(self._seed + first + played, self)
            for _ in range(int(min(self._max_steps, (self._budget - self.steps) / size))):
                self._envs.restart(self)
                self._envs.step(self._actions, self)
                self.steps += size
                if all(episode.ended for episode in self.playing):
                    break
            yield from enumerate(self.playing[: min(self._lanes, count - played)])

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
            terminated = read_flag("terminated", terminated)
            done = terminated | read_flag("truncated", truncated)
        except TropismError as error:
            raise located(error, lane, episode.length + 1) from None
        if not episode.ended:
            episode.total += reward
            episode.length += 1
            episode.ended, episode.terminated, episode.last_reward = done, terminated, reward
        if not done:
            self._actions[lane] = self.decide(lane, observation, info, mask)

    def decide(self, lane: int, observation: Any, info: Any, mask: Any) -> Any:
        extra = {"info": info if mask is None else {**(info or {}), MASK_KEY: mask}}
        try:
            return self._players[lane](observation, **(extra if self._takes_info[lane] else {}))
        except TropismError as error:
            raise located(error, lane, self.playing[lane].length) from None


def _may_remember(player: Callable[..., Any]) -> bool:
    return not inspect.isfunction(player) or bool(player.__closure__) or hasattr(player, "reset")
