"""The ways in which a Tensorforce agent's calls reach a native agent, or a plain function."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce.specs import Flat, Interface
from tropism.compat.tensorforce.translation.settings import Translation
from tropism.data.episodes import EpisodeBatch, read_episodes
from tropism.spaces.space import ActionSpace, Problem, Space
from tropism.utils.errors import TropismError, TropismWarning


@dataclasses.dataclass
class Episode:
    states: list[Flat] = dataclasses.field(default_factory=list)
    actions: list[Any] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    terminal: int = 0
    final: Flat | None = None
    """Tensorforce's `observe` does not pass it, and then the last state stands in."""


class Player:
    """It acts by a function of an observation and a mask, and learns nothing."""

    native: Any = None

    def __init__(self, interface: Interface, function: Callable[[Any, Any], Any]) -> None:
        self.interface, self._function = interface, function

    def seen(self, states: Flat) -> tuple[Any, Any]:
        return self.interface.observation(states), self.interface.mask(states)

    def initial_carry(self) -> Any:
        return np.zeros(0, np.float32)

    def alone(self, states: Flat, carry: Any, deterministic: bool) -> tuple[Any, Any]:
        """An action that nothing is learned from, and the next carry."""
        return self._function(*self.seen(states)), carry

    def act(self, lane: int, episode: Episode, states: Flat) -> Any:
        """The episode does not hold the states yet."""
        return self._function(*self.seen(states))

    def ended(self, lane: int, episode: Episode) -> None:
        """With a `terminal` of 0, the episode was abandoned."""

    def experience(self, episodes: Sequence[Episode]) -> None:
        raise TropismError("This agent does not learn.")

    def update(self) -> None:
        raise TropismError("This agent does not learn.")

    def as_native(self, episode: Episode) -> dict[str, Any]:
        states = [*episode.states, episode.final or episode.states[-1]]
        return {
            "observations": list(map(self.interface.observation, states)),
            "masks": list(map(self.interface.mask, states)) if self.interface.masked else None,
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminated": episode.terminal == 1,
        }


class Learning(Player):
    """Step by step, through the native `act` and `observe`. A step is complete at the next act."""

    def __init__(self, interface: Interface, native: Any, seed: int) -> None:
        self.interface, self.native, self._seed = interface, native, seed
        self._policy = functools.lru_cache(2)(self._frozen)
        self._ahead: set[int] = set()
        """The lanes whose last step the native agent has not been told the end of."""

    def _frozen(self, updates: int, deterministic: bool) -> Any:
        with warnings.catch_warnings(action="ignore", category=TropismWarning):
            return self.native.policy(deterministic=deterministic, seed=self._seed + updates)

    def initial_carry(self) -> Any:
        return np.zeros_like(self._policy(self.native.updates, True).carry)

    def alone(self, states: Flat, carry: Any, deterministic: bool) -> tuple[Any, Any]:
        policy, (observation, mask) = (
            self._policy(self.native.updates, deterministic),
            self.seen(states),
        )
        policy.carry = carry
        return policy(observation, mask=mask), policy.carry

    def act(self, lane: int, episode: Episode, states: Flat) -> Any:
        observation, mask = self.seen(states)
        if lane in self._ahead:
            self.native.observe(observation, episode.rewards[-1], False, False, mask=mask, env=lane)
            self._ahead.remove(lane)
        action = self.native.act(observation, mask=mask, env=lane)
        self._ahead.add(lane)
        return action

    def ended(self, lane: int, episode: Episode) -> None:
        if episode.terminal:
            observation, mask = self.seen(episode.final or episode.states[-1])
            ends = episode.terminal == 1, episode.terminal == 2
            self.native.observe(observation, episode.rewards[-1], *ends, mask=mask, env=lane)
        else:
            self.native.abort_episode(env=lane)
        self._ahead.discard(lane)

    def experience(self, episodes: Sequence[Episode]) -> None:
        self.native.experience(self.all_native(episodes))

    def update(self) -> None:
        replayed = hasattr(self.native.algorithm, "replay_capacity")
        self.native.update(gradient_steps=1 if replayed else None)

    def all_native(self, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        """A mask that first comes in a later episode is filled in for the earlier ones."""
        known, found = len(self.interface.masked), list(map(self.as_native, episodes))
        return found if len(self.interface.masked) == known else self.all_native(episodes)


class Episodic(Learning):
    """Through the native `experience` and `update`, with the latest episodes as each batch."""

    def __init__(self, interface: Interface, native: Any, seed: int, plan: Translation) -> None:
        super().__init__(interface, native, seed)
        self._batch = collections.deque[EpisodeBatch](maxlen=plan.batch_episodes)
        """Each is checked once, though it may be in many batches."""
        self._problem = Problem(
            Space(native.observation_space), ActionSpace(native.action_space), 1
        )
        self._every, self._fresh = plan.update_episodes, 0
        self._latest = collections.deque[Episode](maxlen=plan.batch_episodes)
        """The same episodes as they were given, for saving."""
        self._unlearned = False
        self._carries: dict[int, Any] = {}

    def act(self, lane: int, episode: Episode, states: Flat) -> Any:
        carry = self._carries[lane] if episode.states else self.initial_carry()
        action, self._carries[lane] = self.alone(states, carry, False)
        return action

    def ended(self, lane: int, episode: Episode) -> None:
        if episode.terminal:
            self.experience([episode])
            self._fresh += 1
            if self._fresh >= self._every and len(self._batch) == self._batch.maxlen:
                self.update()

    def experience(self, episodes: Sequence[Episode]) -> None:
        whole = read_episodes(self._problem, self.all_native(episodes), scaled=True, masked=())
        self._batch.extend(whole.episodes())
        self._latest.extend(episodes)
        self._unlearned = True

    def waiting(self) -> tuple[list[Episode], int]:
        """Return the episodes that a coming update needs, and how many count towards it."""
        overlaps = self._every < (self._batch.maxlen or 0)
        return list(self._latest) if self._unlearned or overlaps else [], self._fresh

    def wait_with(self, episodes: Sequence[Episode], fresh: int) -> None:
        """Take back what `waiting` returned."""
        self.experience(episodes)
        self._fresh = fresh

    def update(self) -> None:
        if not self._batch:
            raise TropismError("There is no episode to learn from. Call experience first.")
        self.native.experience(self._batch)
        self.native.update()
        self._fresh, self._unlearned = 0, False


def stretched(plan: Translation) -> Any:
    """The native agent counts a step once for each batch that holds it, and so must schedules."""
    if plan.batch_episodes is None or plan.update_episodes > 1e9:
        return plan.algorithm
    factor, kinds = plan.batch_episodes / plan.update_episodes, (tropism.Linear, tropism.Cosine)
    schedules = {
        name: x.replace(steps=(x.steps or 1) * factor)
        for name, x in vars(plan.algorithm).items()
        if isinstance(x, (*kinds, tropism.Exponential))
    }
    return plan.algorithm.replace(**schedules)
