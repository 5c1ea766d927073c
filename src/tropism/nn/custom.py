"""A user's own Equinox module as the encoder or the torso."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tropism.core.jit_arguments import Partitioned
from tropism.nn.normalization import missing_flag_fields
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError


class UserModule(eqx.Module):
    """Wraps a user's module. It runs in inference mode unless there is a key for its dropout."""

    module: Partitioned
    space: Space | None = eqx.field(static=True)
    """The observation space by which an encoder's inputs are nested. None for a torso."""

    def __init__(self, source: Callable[..., Any], inputs: Space | int, key: PRNGKeyArray) -> None:
        """Wrap `source`: a module, or a function that builds one from the space or input size."""
        self.space = inputs if isinstance(inputs, Space) else None
        if not isinstance(source, eqx.Module):
            argument = self.space.gymnasium if self.space else inputs
            try:
                inspect.signature(source).bind(argument, key=key)
            except TypeError as error:
                name = "observation_space" if self.space else "input_size"
                raise TropismError(
                    f"A function that builds a module is called with ({name}, key=key): {error}."
                ) from None
            source = source(argument, key=key)
        self.module = Partitioned(source)

    def __call__(self, x: Any, key: PRNGKeyArray | None = None) -> Array:
        """Apply the module to each example of a batch."""
        module, appended = self.module.unpack(), []
        if self.space:
            flagged = missing_flag_fields(self.space).items()
            appended = [x[name].reshape(-1, leaf.size) for name, leaf in flagged]
            appended += [x[leaf.name] for leaf in self.space.added]
            x = self.space.join(x[leaf.name] for leaf in self.space.leaves)
        takes_key = "key" in inspect.signature(module).parameters
        batch_size = len(jax.tree.leaves(x)[0])
        keys = jax.random.split(key, batch_size) if takes_key and key is not None else None
        module = eqx.nn.inference_mode(module) if keys is None else module

        def call(example: Any, key: PRNGKeyArray | None) -> Array:
            try:
                return (module(example, key=key) if takes_key else module(example)).reshape(-1)
            except (TypeError, ValueError) as error:
                shapes = jax.tree.map(lambda leaf: list(leaf.shape), example)
                raise TropismError(
                    f"Your {'encoder' if self.space else 'torso'} failed on one input of shape "
                    f"{shapes}: {error}"
                ) from error

        return jnp.concatenate([jax.vmap(call)(x, keys), *appended], 1)
