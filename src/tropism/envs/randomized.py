"""Environments whose arguments are drawn anew for each episode (Tobin et al. 2017)."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from tropism.envs import disturbances, factory
from tropism.envs.compiled.base import CompiledEnv
from tropism.envs.disturbances import DELAY, Disturbed
from tropism.envs.metadata import SEED_EVERY_RESET
from tropism.envs.wrappers import Env
from tropism.spaces.problem import Problem
from tropism.spaces.space import MASK_KEY, Space
from tropism.utils.errors import TropismError

Ranges = dict[str, tuple[float, float] | list[Any]]
"""By name, the ends of a uniform range, or a list of equally likely values."""


def read_ranges(given: Any) -> Ranges:
    """Validate the argument `randomize`."""
    if not isinstance(given, Mapping | None):
        raise TropismError(f'randomize must be a dict, as in {{"mass": (0.5, 2)}}, got {given!r}.')
    ranges: Ranges = {}
    for name, values in (given or {}).items():
        if isinstance(values, tuple):
            ends = [x for x in values if isinstance(x, numbers.Real) and math.isfinite(x)]
            if not (len(ends) == len(values) == 2 and values[0] <= values[1]):
                raise TropismError(
                    f"The range of {name} must be two numbers, the lower one first, got {values}. "
                    "For a choice among values, give a list."
                )
            low, high = map(float, values)
            ranges[name] = [*range(math.ceil(low), int(high) + 1)] if name == DELAY else (low, high)
        elif isinstance(values, list | range | np.ndarray):
            ranges[name] = values.tolist() if isinstance(values, np.ndarray) else list(values)
        else:
            ranges[name] = [values]
        if not ranges[name]:
            raise TropismError(f"randomize gives no value for {name}.")
    return ranges


def randomized(source: Any, ranges: Ranges) -> Any:
    """Return a source of environments that draw from the ranges, or `source` if there are none."""
    if not ranges:
        return source
    if isinstance(source, str) or factory.is_factory(source):
        return functools.partial(_make, source, ranges)
    if fixed := [name for name in ranges if not disturbances.is_disturbance(name, None)]:
        raise TropismError(
            f"To draw {fixed[0]}, Tropism makes the environment anew with that argument. Pass its "
            "id, its class or a function, and not a finished environment."
        )
    return _wrap(factory.adapted(source), None, ranges, [])


def _make(source: Any, ranges: Ranges, /, **kwargs: Any) -> Any:
    source = factory.resolve_env(source) if isinstance(source, str) else source
    names = [name for name in ranges if not disturbances.is_disturbance(name, source)]

    def make(values: Mapping[str, Any]) -> Any:
        return factory.call_factory(source, {**kwargs, **values})

    return _wrap(make({name: ranges[name][0] for name in names}), make, ranges, names)


def _wrap(env: Any, make: Any, ranges: Ranges, names: list[str]) -> Any:
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise TropismError("randomize needs single environments. Pass a function that makes one.")
    is_host = factory.is_host_env(env)
    env = env if is_host else factory.as_compiled(env)
    for name in ranges.keys() - names:
        for value in ranges[name]:
            disturbances.check_disturbance(name, value, Space(env.observation_space))
    return (Randomized if is_host else RandomizedCompiled)(env, make, ranges, names)


class Randomized(Disturbed):
    """Makes a Gymnasium environment anew at each reset, with values that follow from the seed."""

    def __init__(
        self, env: Env, make: Callable[..., Env], ranges: Ranges, names: list[str]
    ) -> None:
        """`names` are those of the ranges that are arguments of `make`."""
        super().__init__(env, {})
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = {**env.metadata, SEED_EVERY_RESET: True} if names else env.metadata
        self._make, self._ranges, self._names = make, ranges, names
        self._draws = np.random.default_rng(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        rng = self._draws = self._draws if seed is None else np.random.default_rng([seed, 2])
        values = {
            name: float(rng.uniform(*x)) if isinstance(x, tuple) else x[rng.integers(len(x))]
            for name, x in sorted(self._ranges.items())
        }
        if arguments := {name: values.pop(name) for name in self._names}:
            self.env.close()
            self.env = self._make(arguments)
            self._require_same_spaces(arguments)
            seed = int(rng.integers(2**30)) if seed is None else seed
        self._disturbance = self._read(values)
        return super().reset(seed=seed, options=options)

    def _require_same_spaces(self, arguments: dict[str, Any]) -> None:
        spaces = self.env.observation_space, self.env.action_space
        if spaces != (self.observation_space, self.action_space):
            try:
                Problem.of(self).require_spaces(*spaces)
            except TropismError:
                raise TropismError(
                    f"With {arguments}, the environment has other spaces: {spaces[0]} and "
                    f"{spaces[1]}. Randomize only arguments that keep the shapes and the actions."
                ) from None


class RandomizedCompiled:
    """A compiled environment that is made inside the program, from the values in its state."""

    def __init__(self, env: CompiledEnv, make: Any, ranges: Ranges, names: list[str]) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = getattr(env, "max_episode_steps", None)
        for name in ("compute_reward", "compute_terminated"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))
        self.unwrapped, self._make, self._ranges, self._names = env, make, ranges, names
        self._space = Space(env.observation_space)
        self._longest_delay = 0 if DELAY in names else int(max(ranges.get(DELAY, [0])))
        try:
            key = jax.random.key(0)
            jax.eval_shape(lambda key: self.step(self.reset(key)[0], self._no_action(), key), key)
        except (jax.errors.JAXTypeError, TypeError, ValueError) as error:
            raise TropismError(
                f"A compiled environment gets {', '.join(names)} as traced numbers, which this one "
                "cannot take. They must not decide a shape, a space or a Python branch. "
                f"{str(error).splitlines()[0]}"
            ) from None

    def _no_action(self) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(jnp.asarray(x)), self.action_space.sample())

    def _env_for(self, values: dict[str, Any]) -> Any:
        arguments = {name: values[name] for name in self._names}
        return factory.as_compiled(self._make(arguments)) if arguments else self.unwrapped

    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any, dict[str, Any]]:
        key, noise_key, *keys = jax.random.split(key, 2 + len(self._ranges))
        ranges = zip(sorted(self._ranges.items()), keys, strict=True)
        values = {name: _draw(x, own_key) for (name, x), own_key in ranges}
        env = self._env_for(values)
        state, observation, info = env.reset(key)
        queue = jax.tree.map(
            lambda x: jnp.stack([x] * (self._longest_delay + 1)), self._no_action()
        )
        observation, info = self._observed(env, values, state, observation, info, noise_key)
        return (values, state, queue, jnp.array(True)), observation, info

    def step(self, state: Any, action: Any, key: PRNGKeyArray) -> tuple[Any, ...]:
        (values, state, queue, first), (key, noise_key) = state, jax.random.split(key)
        if self._longest_delay:

            def pushed(earlier: Any, x: Any) -> Any:
                return jnp.where(first, x, jnp.concatenate([x[None], earlier[:-1]]))

            queue = jax.tree.map(pushed, queue, action)
            action = jax.tree.map(lambda x: x[values[DELAY].astype(jnp.int32)], queue)
        env = self._env_for(values)
        state, observation, *outcome, info = env.step(state, action, key)
        observation, info = self._observed(env, values, state, observation, info, noise_key)
        return (values, state, queue, jnp.array(False)), observation, *outcome, info

    def _observed(
        self, env: Any, values: Any, state: Any, observation: Any, info: Any, key: PRNGKeyArray
    ) -> tuple[Any, Any]:
        own = {name: x for name, x in values.items() if name not in self._names}
        levels = disturbances.noise_levels(own, self._space)

        def add(leaf: Any, value: Any) -> Any:
            if leaf.name not in levels:
                return value
            own_key = jax.random.fold_in(key, list(levels).index(leaf.name))
            return value + levels[leaf.name] * jax.random.normal(own_key, leaf.shape)

        if hasattr(env, "action_masks"):
            info = {MASK_KEY: env.action_masks(state), **(info or {})}
        return disturbances.with_fields(observation, self._space.tree, add), info


def _draw(values: tuple[float, float] | list[Any], key: PRNGKeyArray) -> Any:
    if isinstance(values, tuple):
        return jax.random.uniform(key, (), jnp.float32, *values)
    return jnp.asarray(values)[jax.random.randint(key, (), 0, len(values))]
