"""Plays whole episodes with an agent, a policy or any function, each from a seed of its own."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from tropism.agent.agent import Agent
from tropism.envs.factory import CompiledEnvs
from tropism.envs.host import EnvList, HostEnvs, single_envs
from tropism.policy.policy import Policy
from tropism.policy.random_policy import random_policy
from tropism.spaces.space import MASK_KEY, Problem
from tropism.spaces.validation import TimeStep, locate_error
from tropism.utils.errors import TropismError

MAX_STEPS = 10_000
"""Episodes are cut here, unless they are known to last longer."""


def time_limit(envs: HostEnvs | CompiledEnvs) -> int:
    """Return the environment's declared time limit, or 0 if it has none."""
    holders = []
    for env in [getattr(envs, "env", None), *single_envs(envs)]:
        holders += [env, getattr(env, "spec", None), getattr(env, "params", None)]
        while isinstance(env, gymnasium.Wrapper):
            holders.append(env := env.env)
    names = "max_episode_steps", "_max_episode_steps", "max_steps_in_episode"
    found = [getattr(holder, name, None) for holder in holders for name in names]
    return max((int(x) for x in found if isinstance(x, int | np.integer)), default=0)


def step_limit(envs: HostEnvs | CompiledEnvs, longest: int = 0) -> int:
    """Return the length at which an episode is cut, given the longest one seen in training."""
    return max(MAX_STEPS, time_limit(envs), 2 * longest)


def as_policy(actor: Agent | Callable[..., Any], argument: str) -> Callable[..., Any]:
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


class EpisodeRunner:
    """Plays episode `i` in lane `i` modulo their number, since the lanes may differ.

    The lanes of a vector play at once and wait for each other, so that short episodes are not
    favoured. A controller that may have a memory plays in one lane at a time.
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
        self._groups: list[HostEnvs] = [envs]
        if isinstance(envs, EnvList) and envs.size > 1:  # They gain nothing by stepping together.
            self._groups = [EnvList([env]) for env in envs.envs]
        size = self._groups[0].size
        self._player, self._max_steps, self._budget, self.steps = player, max_steps, budget, 0
        self._seed = int(np.random.SeedSequence(seed, spawn_key=(0, 0)).generate_state(1)[0] >> 2)
        self._players, self._idle = [player] * size, None
        if isinstance(player, Policy):
            problem = Problem.of(player)
            problem.require_spaces(envs.observation_space, envs.action_space)
            self._players = [player.copy(seed=self._seed + env_index) for env_index in range(size)]
        elif size > 1 and _may_remember(player):
            self._idle = random_policy(envs.observation_space, envs.action_space)
        self._takes_info = "info" in inspect.signature(player).parameters
        self._actions: list[Any] = [None] * size

    def episodes(self, count: int, first: int = 0) -> Iterator[tuple[int, Episode]]:
        """Each with its lane, which plays no other until the next is asked for."""
        number, end = first, first + count
        while number < end:
            envs = self._groups[number % len(self._groups)]
            lanes = range(envs.size)
            if self._idle is not None:
                lanes = range(number % envs.size, number % envs.size + 1)
                self._players = [self._idle] * envs.size
                self._players[lanes.start] = self._player
            self.playing = [Episode(ended=env_index not in lanes) for env_index in range(envs.size)]
            envs.reset(self._seed + number - lanes.start, self)
            for _ in range(int(min(self._max_steps, (self._budget - self.steps) / envs.size))):
                envs.restart(self)
                envs.step(self._actions, self)
                self.steps += envs.size
                if all(episode.ended for episode in self.playing):
                    break
            yield from ((env_index, self.playing[env_index]) for env_index in lanes[: end - number])
            number += len(lanes)

    def started(self, env_index: int, step: TimeStep) -> None:
        if hasattr(player := self._players[env_index], "reset"):
            player.reset()
        self._actions[env_index] = self.decide(env_index, step)

    def stepped(self, env_index: int, step: TimeStep) -> None:
        episode = self.playing[env_index]
        try:
            done = step.check()
        except TropismError as error:
            raise locate_error(error, env_index, episode.length + 1) from None
        if not episode.ended:
            episode.total += step.reward
            episode.length += 1
            episode.ended, episode.terminated = done, step.terminated
            episode.last_reward = step.reward
        if not done:
            self._actions[env_index] = self.decide(env_index, step)

    def decide(self, env_index: int, step: TimeStep) -> Any:
        info = step.info if step.mask is None else {**(step.info or {}), MASK_KEY: step.mask}
        player = self._players[env_index]
        informed = self._takes_info or player is self._idle
        try:
            return player(step.observation, info=info) if informed else player(step.observation)
        except TropismError as error:
            raise locate_error(error, env_index, self.playing[env_index].length) from None


def _may_remember(player: Callable[..., Any]) -> bool:
    return not inspect.isfunction(player) or bool(player.__closure__) or hasattr(player, "reset")
