"""Encoders, which turn an observation's normalised fields into one vector."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.nn.leaf_networks import network_for
from tropism.nn.normalization import missing_flag_fields
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import MASK_KEY, Space


def missing_flags(space: Space, inputs: dict[str, Array]) -> list[Float[Array, "B size"]]:
    """Return the missing-value flags, which every encoder appends to its output."""
    fields = missing_flag_fields(space)
    return [inputs[name].reshape(-1, leaf.size) for name, leaf in fields.items()]


class Encoder(eqx.Module):
    """Concatenates all fields, each flattened or passed through its leaf's own encoder."""

    images: dict[str, Any]
    """The encoders of the fields that have one, which among the built-in leaves are the images."""
    space: Space = eqx.field(static=True)

    def __init__(self, space: Space, key: PRNGKeyArray) -> None:
        self.space = space
        self.images = {
            leaf.name: encoder
            for i, leaf in enumerate(space.leaves)
            if (encoder := network_for(leaf).make_encoder(randomness.fold(key, i))) is not None
        }

    def __call__(self, inputs: dict[str, Array], key: PRNGKeyArray | None = None) -> Array:
        parts = []
        for leaf in self.space.leaves:
            x = inputs[leaf.name]
            x = self.images[leaf.name](x) if leaf.name in self.images else x
            parts.append(x.reshape(len(x), -1))
        return jnp.concatenate([*parts, *missing_flags(self.space, inputs)], 1)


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

    def __call__(self, inputs: dict[str, Array], key: PRNGKeyArray | None = None) -> Array:
        fields = (inputs[leaf.name] for leaf in self.leaves)
        parts = [x.reshape(len(x), -1) for x in fields]
        return jnp.concatenate([*parts, *missing_flags(self.space, inputs)], 1)
