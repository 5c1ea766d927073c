"""Delays an environment's actions and adds noise to its readings, for `randomize` and `sweep`."""

import collections
import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from tropism.envs.wrappers import Env
from tropism.spaces import paths
from tropism.spaces.space import MASK_KEY, Space
from tropism.utils.errors import TropismError
from tropism.utils.limits import require_at_most

DELAY, NOISE = "action_delay", "observation_noise"
_MAX_DELAY = 1000


def is_disturbance(name: str, factory: Any) -> bool:
    """Return whether a name is one of Tropism's own, and no parameter of the environment."""
    own = callable(factory) and name in inspect.signature(factory).parameters
    return not own and (name in (DELAY, NOISE) or name.startswith(f"{NOISE}."))


def check_disturbance(name: str, value: Any, space: Space) -> None:
    """Raise if a delay or a noise level is invalid, or names no field that can take noise."""
    if (
        isinstance(value, str)
        or not isinstance(value, int | float | np.number)
        or not 0 <= value < np.inf
    ):
        raise TropismError(f"{name} must be a number from 0 up, got {value!r}.")
    if name == DELAY:
        if value != int(value):
            raise TropismError(f"{name} is a whole number of steps, got {value}.")
        require_at_most("Steps of action_delay", int(value), _MAX_DELAY, "Lower it.")
    elif not noise_levels({name: value}, space):
        known = ", ".join(map(paths.short, noise_levels({NOISE: 1}, space))) or "none"
        raise TropismError(f"{name} names no Box of floats in the observation. These are: {known}.")


def noise_levels(values: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """Return each Box of floats' standard deviation, from the longest path that covers it."""
    levels = {}
    for name in sorted((name for name in values if name.startswith(NOISE)), key=len):
        path = name.removeprefix(NOISE).removeprefix(".") or space.name
        for leaf in space.boxes.values():
            if (
                not leaf.whole
                and paths.covers(path, leaf.name)
                and not paths.covers(MASK_KEY, leaf.name)
            ):
                levels[leaf.name] = values[name]
    return levels


def with_fields(value: Any, node: Any, change: Any) -> Any:
    """Return an observation in which `change(leaf, part)` replaces each part. Other keys stay."""
    if isinstance(node, dict) and isinstance(value, Mapping):
        return {key: with_fields(x, node.get(key), change) for key, x in value.items()}
    if isinstance(node, tuple) and isinstance(value, tuple | list) and len(value) == len(node):
        return tuple(with_fields(x, child, change) for x, child in zip(value, node, strict=True))
    is_leaf = hasattr(node, "name") and value is not None
    return change(node, value) if is_leaf else value


class Disturbance(NamedTuple):
    delay: int
    noise: dict[str, float]

    @classmethod
    def of(cls, values: Mapping[str, Any], space: Space) -> Self:
        return cls(int(values.get(DELAY, 0)), noise_levels(values, space))


class Disturbed(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Executes each action `delay` steps late, and adds Gaussian noise in the fields' own units.

    Until an episode's first action is due, that action is held.
    """

    def __init__(self, env: Env, values: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._disturbance = self._read(values)
        self._rng = np.random.default_rng(0)
        self._queue = collections.deque[Any]()

    @functools.cached_property
    def _space(self) -> Space:
        return Space(self.observation_space)

    def _read(self, values: Mapping[str, Any]) -> Disturbance:
        return Disturbance.of(values, self._space) if values else Disturbance(0, {})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:  # The stream differs from the one that the environment draws from.
            self._rng = np.random.default_rng([seed, 1])
        self._queue.clear()
        observation, info = self.env.reset(seed=seed, **({"options": options} if options else {}))
        return self._noisy(observation), info

    def step(self, action: Any) -> Any:
        if self._disturbance.delay:
            self._queue.append(copy.deepcopy(action))
            due = len(self._queue) > self._disturbance.delay
            action = self._queue.popleft() if due else copy.deepcopy(self._queue[0])
        observation, *outcome = self.env.step(action)
        return self._noisy(observation), *outcome

    def _noisy(self, observation: Any) -> Any:
        def add(leaf: Any, value: Any) -> Any:
            if not (level := self._disturbance.noise.get(leaf.name)):
                return value
            return np.asarray(value + level * self._rng.normal(size=leaf.shape), leaf.dtype)

        return (
            with_fields(observation, self._space.tree, add)
            if self._disturbance.noise
            else observation
        )
