"""Encoders, which turn an observation's normalised fields into one vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tropism.core import fields, randomness
from tropism.nn.leaf_networks import network_for
from tropism.nn.normalization import Normalizer, missing_flag_fields
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import MASK_KEY, Space


class Encoder(eqx.Module):
    """Concatenates the fields outside sets, each flattened or passed through its own encoder."""

    images: dict[str, Any]
    """The encoders of the fields that have one, which among the built-in leaves are the images."""
    space: Space = eqx.field(static=True)

    def __init__(self, space: Space, key: PRNGKeyArray) -> None:
        self.space = space
        self.images = {
            leaf.name: encoder
            for i, leaf in enumerate(space.plain)
            if (encoder := network_for(leaf).make_encoder(randomness.fold(key, i))) is not None
        }

    @property
    def size(self) -> int:
        return output_size(self, self.space)

    def __call__(self, inputs: Mapping[str, Array], key: PRNGKeyArray | None = None) -> Array:
        features = {name: encoder(inputs[name]) for name, encoder in self.images.items()}
        return _concatenate(self.space, self.space.plain, fields.replace(inputs, features))


class FlattenEncoder(eqx.Module):
    """A tree's encoder, which concatenates the fields unchanged so that each input has a name.

    An action mask among them is left out: it applies at the leaves, and would clutter the rules.
    """

    space: Space = eqx.field(static=True)

    @property
    def leaves(self) -> list[Leaf]:
        rest = [x for x in self.space.leaves if x.name.split(".")[:2] != ["observation", MASK_KEY]]
        return rest or list(self.space.leaves)

    @property
    def widths(self) -> list[int]:
        """The number of inputs for each element: one, or one per option if it is discrete."""
        by_leaf = (network_for(leaf).input_sizes for leaf in self.leaves)
        flag_count = sum(leaf.size for leaf in missing_flag_fields(self.space).values())
        return [int(width) for widths in by_leaf for width in widths] + [1] * flag_count

    def __call__(self, inputs: Mapping[str, Array], key: PRNGKeyArray | None = None) -> Array:
        return _concatenate(self.space, self.leaves, inputs)


def _concatenate(space: Space, leaves: Sequence[Leaf], inputs: Mapping[str, Array]) -> Array:
    """Join a batch of the leaves' inputs, and then the flags of all that may be missing."""
    names = [*(leaf.name for leaf in leaves), *missing_flag_fields(space)]
    batch = jax.tree.leaves(inputs)[0].shape[0] if inputs else 1
    return fields.concatenate(inputs, names, (batch,)) if names else jnp.zeros((batch, 0), "f")


def output_size(encoder: Any, space: Space) -> int:
    """Return the size of the vector that an encoder makes of one observation."""
    example = jax.eval_shape(Normalizer.initial(space, enabled=False).__call__, space.zeros(1))
    return jax.eval_shape(encoder.__call__, example).size
