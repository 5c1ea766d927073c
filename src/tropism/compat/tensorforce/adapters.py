"""Adapters that pass a Tensorforce agent's calls to a native agent or to a plain function."""

import collections
import dataclasses
import functools
import random
import secrets
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce.arguments import Arguments
from tropism.compat.tensorforce.constant import PolicyFunction, fixed_policy
from tropism.compat.tensorforce.specs import Flat, Interface
from tropism.compat.tensorforce.translation.settings import Translation
from tropism.data.episodes import EpisodeBatch, read_episodes
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError, TropismWarning

_IGNORED_CONFIG = ("buffer_observe", "create_tf_assertions", "eager_mode", "tf_log_level")
"""Keys that only tune how TensorFlow runs."""


@dataclasses.dataclass
class Episode:
    states: list[Flat] = dataclasses.field(default_factory=list)
    actions: list[Any] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    terminal: int = 0
    final: Flat | None = None
    """The states after the last step. If None, as with `observe`, `states[-1]` is used instead."""


class Adapter:
    """The base adapter, which acts by calling a fixed function and does not learn."""

    native: Any = None

    def __init__(self, interface: Interface, function: PolicyFunction) -> None:
        self.interface, self._function = interface, function

    def _inputs(self, states: Flat) -> tuple[Any, Any]:
        return self.interface.observation(states), self.interface.mask(states)

    def initial_carry(self) -> Any:
        return np.zeros(0, np.float32)

    def act_independently(self, states: Flat, carry: Any, deterministic: bool) -> tuple[Any, Any]:
        """Return an action that is not used for learning, and the next carry."""
        return self._function(*self._inputs(states)), carry

    def act(self, env: int, episode: Episode, states: Flat) -> Any:
        """Return a training action. `states` has not been added to `episode` yet."""
        return self._function(*self._inputs(states))

    def end_episode(self, env: int, episode: Episode) -> None:
        """Handle the end of an episode. A `terminal` of 0 means that it was abandoned."""

    def experience(self, episodes: Sequence[Episode]) -> None:
        raise TropismError("This agent does not learn.")

    def update(self) -> None:
        raise TropismError("This agent does not learn.")

    def _episode_to_native(self, episode: Episode) -> dict[str, Any]:
        states = [*episode.states, episode.final or episode.states[-1]]
        return {
            "observations": list(map(self.interface.observation, states)),
            "masks": list(map(self.interface.mask, states)) if self.interface.masked else None,
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminated": episode.terminal == 1,
        }


class StepAdapter(Adapter):
    """An adapter that uses the native `act` and `observe`. A step is completed by the next act."""

    def __init__(self, interface: Interface, native: Any, seed: int) -> None:
        self.interface, self.native, self._seed = interface, native, seed
        self._policy = functools.lru_cache(2)(self._frozen_policy)
        self._pending: set[int] = set()
        """The environments whose latest step has not been passed to the native `observe` yet."""

    def _frozen_policy(self, updates: int, deterministic: bool) -> Any:
        with warnings.catch_warnings(action="ignore", category=TropismWarning):
            return self.native.policy(deterministic=deterministic, seed=self._seed + updates)

    def initial_carry(self) -> Any:
        return np.zeros_like(self._policy(self.native.updates, True).carry)

    def act_independently(self, states: Flat, carry: Any, deterministic: bool) -> tuple[Any, Any]:
        policy = self._policy(self.native.updates, deterministic)
        observation, mask = self._inputs(states)
        policy.carry = carry
        return policy(observation, mask=mask), policy.carry

    def act(self, env: int, episode: Episode, states: Flat) -> Any:
        observation, mask = self._inputs(states)
        if env in self._pending:
            self.native.observe(observation, episode.rewards[-1], False, False, mask=mask, env=env)
            self._pending.remove(env)
        action = self.native.act(observation, mask=mask, env=env)
        self._pending.add(env)
        return action

    def end_episode(self, env: int, episode: Episode) -> None:
        if episode.terminal:
            observation, mask = self._inputs(episode.final or episode.states[-1])
            ends = episode.terminal == 1, episode.terminal == 2
            self.native.observe(observation, episode.rewards[-1], *ends, mask=mask, env=env)
        else:
            self.native.abort_episode(env=env)
        self._pending.discard(env)

    def experience(self, episodes: Sequence[Episode]) -> None:
        self.native.experience(self.to_native(episodes))

    def update(self) -> None:
        uses_replay = hasattr(self.native.algorithm, "replay_capacity")
        self.native.update(gradient_steps=1 if uses_replay else None)

    def to_native(self, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        """Convert episodes to native form. A mask first seen in one is filled in for all."""
        num_masks = len(self.interface.masked)
        converted = list(map(self._episode_to_native, episodes))
        return converted if len(self.interface.masked) == num_masks else self.to_native(episodes)


class EpisodeAdapter(StepAdapter):
    """An adapter that uses the native `experience` and `update` on the latest whole episodes."""

    def __init__(self, interface: Interface, native: Any, seed: int, translation: Translation):
        super().__init__(interface, native, seed)
        self._batch = collections.deque[EpisodeBatch](maxlen=translation.batch_episodes)
        """The latest episodes, each validated once although it may be in many batches."""
        self._latest = collections.deque[Episode](maxlen=translation.batch_episodes)
        """The episodes of `_batch` in their original form, for saving."""
        spaces = Space(native.observation_space), ActionSpace(native.action_space)
        self._problem = Problem(*spaces, 1)
        self._update_every, self._since_update = translation.update_episodes, 0
        self._has_new_data = False
        self._carries: dict[int, Any] = {}

    def act(self, env: int, episode: Episode, states: Flat) -> Any:
        carry = self._carries[env] if episode.states else self.initial_carry()
        action, self._carries[env] = self.act_independently(states, carry, False)
        return action

    def end_episode(self, env: int, episode: Episode) -> None:
        if episode.terminal:
            self.experience([episode])
            self._since_update += 1
            if self._since_update >= self._update_every and len(self._batch) == self._batch.maxlen:
                self.update()

    def experience(self, episodes: Sequence[Episode]) -> None:
        batch = read_episodes(self._problem, self.to_native(episodes), scaled=True, masked=())
        self._batch.extend(batch.episodes())
        self._latest.extend(episodes)
        self._has_new_data = True

    def pending_batch(self) -> tuple[list[Episode], int]:
        """Return the episodes that the next update needs, and how many count towards it."""
        overlaps = self._update_every < (self._batch.maxlen or 0)
        return list(self._latest) if self._has_new_data or overlaps else [], self._since_update

    def restore_batch(self, episodes: Sequence[Episode], count: int) -> None:
        """Restore what `pending_batch` returned."""
        self.experience(episodes)
        self._since_update = count

    def update(self) -> None:
        if not self._batch:
            raise TropismError("There is no episode to learn from. Call experience first.")
        self.native.experience(self._batch)
        self.native.update()
        self._since_update, self._has_new_data = 0, False


def make_adapter(
    kind: Any,
    interface: Interface,
    translation: Translation | None,
    config: Arguments,
    action_values: Any,
    envs: int,
    weights: Path | None,
) -> Adapter:
    """Return the adapter for a fixed policy, or for a native agent that is new or loaded."""
    seed, device = _apply_config(config)
    if translation is None:
        return Adapter(interface, fixed_policy(kind, interface, action_values, seed))
    spaces = interface.states.space, interface.actions.space
    algorithm, envs = _rescale_schedules(translation), translation.batch_episodes or envs
    if weights is None:
        native = tropism.Agent(algorithm, *spaces, seed=seed, envs=envs, device=device)
    else:
        native = tropism.load(weights, algorithm=algorithm)
        if (native.observation_space, native.action_space) != spaces:
            raise TropismError(f"{weights} was trained with other states or actions.")
        native.envs = envs
    if translation.batch_episodes is None:
        return StepAdapter(interface, native, seed)
    return EpisodeAdapter(interface, native, seed, translation)


def _apply_config(config: Arguments) -> tuple[int, Any]:
    """Consume the remaining keys, seed the global generators, and return the seed and device."""
    seed, device = config.take("seed", None), config.take("device", None)
    for name in _IGNORED_CONFIG:
        config.take(name, None)
    config.refuse("always_apply_exploration", "Act with deterministic=False", False)
    config.refuse("always_apply_variable_noise", "Act with deterministic=False", False)
    config.finish()
    if seed is not None:  # As in Tensorforce, whose environments use the global generators.
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
    seed = secrets.randbits(31) if seed is None else seed
    return seed, device and str(device).strip("/").removeprefix("device:")


def _rescale_schedules(translation: Translation) -> Any:
    """Rescale the algorithm's schedules: the native agent counts a step in each of its batches."""
    if translation.batch_episodes is None or translation.update_episodes > 1e9:
        return translation.algorithm
    factor = translation.batch_episodes / translation.update_episodes
    schedules = {
        name: x.replace(steps=(x.steps or 1) * factor)
        for name, x in vars(translation.algorithm).items()
        if isinstance(x, tropism.Linear | tropism.Cosine | tropism.Exponential)
    }
    return translation.algorithm.replace(**schedules)
