"""A user's own Equinox module in the place of the encoder or the torso."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tropism.core.static import Partitioned
from tropism.nn.encoders import missing_flags
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError


class UserModule(eqx.Module):
    """Calls the module in inference mode, unless there is a key for its dropout."""

    module: Partitioned
    space: Space | None = eqx.field(static=True)
    """For an encoder, which gets its inputs nested as the user's observations are."""

    def __init__(self, source: Callable[..., Any], inputs: Space | int, key: PRNGKeyArray) -> None:
        """`source` is a module, or a function that builds one from the space or the input size."""
        self.space = inputs if isinstance(inputs, Space) else None
        if not isinstance(source, eqx.Module):
            given = self.space.gymnasium if self.space else inputs
            try:
                inspect.signature(source).bind(given, key=key)
            except TypeError as error:
                first = "observation_space" if self.space else "input_size"
                raise TropismError(
                    f"A function that builds a module is called with ({first}, key=key): {error}."
                ) from None
            source = source(given, key=key)
        self.module = Partitioned(source)

    def __call__(self, x: Any, key: PRNGKeyArray | None = None) -> Array:
        """For a batch of rows, which the module sees one at a time."""
        module, missing = self.module.unpack(), []
        if self.space:
            missing = missing_flags(self.space, x)
            x = self.space.join(x[leaf.name] for leaf in self.space.leaves)
        keyed = "key" in inspect.signature(module).parameters
        keys = (
            jax.random.split(key, len(jax.tree.leaves(x)[0])) if keyed and key is not None else None
        )
        module = eqx.nn.inference_mode(module) if keys is None else module

        def call(row: Any, key: PRNGKeyArray | None) -> Array:
            try:
                return (module(row, key=key) if keyed else module(row)).reshape(-1)
            except (TypeError, ValueError) as error:
                shapes = jax.tree.map(lambda leaf: list(leaf.shape), row)
                raise TropismError(
                    f"Your {'encoder' if self.space else 'torso'} failed on one input of shape "
                    f"{shapes}: {error}"
                ) from error

        return jnp.concatenate([jax.vmap(call)(x, keys), *missing], 1)
