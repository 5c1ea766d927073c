"""An episode's reset state as plain data, which is enough to restart it without pickling."""

import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from tropism.envs.wrappers import Env, layers

Generator = np.random.Generator | np.random.RandomState | random.Random

ResetState = dict[str, Any]
"""The `seed` of the environment's first reset. A later episode also has its number, `episode`, or
the states of the `generators` if its reset had no seed."""


def _generators(env: Env) -> Iterator[tuple[str, Generator]]:
    """Yield every generator that is an attribute of the environment or a wrapper, with a name."""
    for depth, layer in enumerate(layers(env)):
        for name, value in vars(layer).items():
            if isinstance(value, Generator) and not isinstance(value, random.SystemRandom):
                yield f"{depth}.{name}", value


def generator_states(env: Env) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for name, rng in _generators(env):
        if isinstance(rng, random.Random):
            states[name] = rng.getstate()
        elif isinstance(rng, np.random.RandomState):
            states[name] = rng.get_state(legacy=False)
        else:
            states[name] = rng.bit_generator.state
    return states


def as_json(state: ResetState) -> ResetState:
    return json.loads(json.dumps(state, default=np.ndarray.tolist))


def set_generator_states(env: Env, states: dict[str, Any]) -> None:
    """Restore the generators from JSON data. A state that does not fit is skipped."""
    for name, rng in _generators(env):
        try:
            if isinstance(rng, random.Random):
                version, words, spare = states[name]
                rng.setstate((version, tuple(words), spare))
            elif isinstance(rng, np.random.RandomState):
                rng.set_state(states[name])
            else:
                rng.bit_generator.state = states[name]
        except (KeyError, TypeError, ValueError):
            continue  # The replayed episode will then differ.
