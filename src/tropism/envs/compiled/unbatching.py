"""What the adapters for libraries of JAX environments share: one environment, with raw keys."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from tropism.core.pytrees import is_key
from tropism.envs import foreign
from tropism.utils.errors import TropismError

Selector = Callable[[Any], bool]


def single(env: Any, attribute: str, batches: Selector, restarts: Selector) -> Any:
    """Remove the wrappers that batch an environment or restart its episodes, and keep the rest.

    Tropism does both itself, and an automatic reset would replace an episode's final observation.
    """
    layers = list(foreign.nested(env, attribute))
    batched = max((depth for depth, layer in enumerate(layers) if batches(layer)), default=0)
    library = {"brax", "jumanji", "mujoco_playground"}
    for layer in layers[:batched]:
        if type(layer).__module__.partition(".")[0] not in library:
            outer, inner = type(layer).__name__, type(layers[batched]).__name__
            raise TropismError(
                f"{outer} wraps a batch of environments, but Tropism makes the batch itself. "
                f"Apply it to one environment, and leave out {inner}."
            )
    return foreign.rewrapped(env, attribute, lambda layer: batches(layer) or restarts(layer))


def raw_key(key: PRNGKeyArray) -> Array:
    """Return a key as an array of integers, the form for which these libraries are written."""
    return jax.random.key_data(key) if is_key(key) else key
