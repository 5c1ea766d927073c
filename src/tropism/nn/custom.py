"""A user's own Equinox module in the place of the encoder or the torso."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from tropism.core.foreign import Packed
from tropism.core.spaces import Space


class Custom(eqx.Module):
    """Calls the module in inference mode, unless there is a key for its dropout."""

    module: Packed
    space: Space | None = eqx.field(static=True)
    """For an encoder, which gets its inputs nested as the user's observations are."""

    def __init__(self, source: Callable[..., Any], inputs: Space | int, key: PRNGKeyArray) -> None:
        """`source` is a module, or a function that builds one from the space or the input size."""
        self.space = inputs if isinstance(inputs, Space) else None
        if not isinstance(source, eqx.Module):
            source = source(self.space.gymnasium if self.space else inputs, key=key)
        self.module = Packed(source)

    def __call__(self, x: Any, key: PRNGKeyArray | None = None) -> Array:
        """For a batch of rows, which the module sees one at a time."""
        module = self.module.unpack()
        if self.space:
            x = self.space.join(x[leaf.name] for leaf in self.space.leaves)
        if key is None or "key" not in inspect.signature(module).parameters:
            return jax.vmap(lambda row: eqx.nn.inference_mode(module)(row).reshape(-1))(x)
        keys = jax.random.split(key, len(jax.tree.leaves(x)[0]))
        return jax.vmap(lambda row, key: module(row, key=key).reshape(-1))(x, keys)
