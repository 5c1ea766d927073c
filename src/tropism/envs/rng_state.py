"""Where an episode came from, as plain data: enough to start it again without pickling."""

import json
import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from tropism.envs.wrappers import layers

Generator = np.random.Generator | np.random.RandomState | random.Random

ResetState = dict[str, Any]
"""The `seed` of the environment's first reset. A later episode also has its number, `episode`, or
the states of the `generators` if its reset had no seed."""


def _generators(env: gymnasium.Env[Any, Any]) -> Iterator[tuple[str, Generator]]:
    """`np_random`, and any other that the environment or a wrapper holds as an attribute."""
    for depth, layer in enumerate(layers(env)):
        for name, value in vars(layer).items():
            if isinstance(value, Generator) and not isinstance(value, random.SystemRandom):
                yield f"{depth}.{name}", value


def generator_states(env: gymnasium.Env[Any, Any]) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for name, generator in _generators(env):
        if isinstance(generator, random.Random):
            states[name] = generator.getstate()
        elif isinstance(generator, np.random.RandomState):
            states[name] = generator.get_state(legacy=False)
        else:
            states[name] = generator.bit_generator.state
    return states


def as_json(origin: ResetState) -> ResetState:
    return json.loads(json.dumps(origin, default=np.ndarray.tolist))


def set_generator_states(env: gymnasium.Env[Any, Any], states: dict[str, Any]) -> None:
    """From the JSON form. One that no longer fits is left, and the replay will then differ."""
    for name, generator in _generators(env):
        try:
            if isinstance(generator, random.Random):
                version, numbers, spare = states[name]
                generator.setstate((version, tuple(numbers), spare))
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(states[name])
            else:
                generator.bit_generator.state = states[name]
        except (KeyError, TypeError, ValueError):
            continue
