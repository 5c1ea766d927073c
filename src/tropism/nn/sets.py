"""The encoder in which the items of an observation's sets see each other and the other fields.

Items meet only through a pooled context (Zaheer et al. 2017), so cost is linear in their number.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.nn.items import (
    COUNT_FEATURES,
    ItemEncoder,
    count_features,
    input_layer,
)
from tropism.nn.layers import Dense
from tropism.spaces.space import Space


class Encoded(NamedTuple):
    """A vector for each item of a set. Those of absent items are finite, and mean nothing."""

    embeddings: Float[Array, "*B items size"]
    present: Bool[Array, "*B items"]


class ItemFeatures(NamedTuple):
    """A backbone's features if the action refers to items: its vector, and those sets by name."""

    vector: Float[Array, "*B size"]
    sets: dict[str, Encoded]


Features = Array | ItemFeatures


def vector_of(features: Features) -> Array:
    return features.vector if isinstance(features, ItemFeatures) else features


def summary_size(size: int) -> int:
    return 2 * size + COUNT_FEATURES


@jax.custom_jvp
def _largest(x: Float[Array, "*B items size"]) -> Float[Array, "*B size"]:
    return x.max(-2)


@_largest.defjvp
def _largest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Share the derivative among the items within rounding of the maximum, if that is above 0.

    JAX's own rule tests for equality, and gives NaN if XLA computes `x` twice and rounds otherwise.
    """
    largest = _largest(*primals)
    near = (primals[0] > (1 - 1e-6) * largest[..., None, :]).astype(jnp.float32)
    return largest, (near * tangents[0]).sum(-2) / jnp.maximum(near.sum(-2), 1)


def summarize(x: Float[Array, "*B items size"], present: Bool[Array, "*B items"]) -> Array:
    """Return the mean and the maximum of vectors that are never negative, and their number."""
    weight = present[..., None].astype(jnp.float32)
    count, x = weight.sum(-2), x * weight
    mean = x.sum(-2) / jnp.maximum(count, 1)
    return jnp.concatenate([mean, _largest(x), count_features(count)], -1)


class Modulation(eqx.Module):
    """A dense layer for each item, which a context scales and shifts (Perez et al. 2018)."""

    item: Dense
    context: Dense

    def __init__(self, size: int, context_size: int, key: PRNGKeyArray) -> None:
        keys = randomness.split(key)
        self.item = Dense(size, size, gain=1.0, key=keys[0])
        self.context = Dense(context_size, 2 * size, gain=0.5, key=keys[1])

    def __call__(self, x: Float[Array, "*B items size"], context: Float[Array, "*B n"]) -> Array:
        scale, shift = jnp.split(self.context(context)[..., None, :], 2, -1)
        return jax.nn.relu(self.item(x) * (1 + scale) + shift)


class ContextLayer(eqx.Module):
    """Updates each item from its difference to its set's mean, given a context of everything."""

    fields: Dense
    summaries: dict[str, Dense]
    updates: dict[str, Modulation]

    def __init__(self, names: list[str], fields: int, size: int, key: PRNGKeyArray) -> None:
        keys, gain = iter(randomness.split(key, 1 + 2 * len(names))), len(names) ** -0.5
        self.fields = input_layer(fields, size, next(keys))
        inputs = summary_size(size)
        self.summaries = {name: Dense(inputs, size, gain=gain, key=next(keys)) for name in names}
        self.updates = {name: Modulation(size, size, next(keys)) for name in names}

    def __call__(self, fields: Array, sets: dict[str, Encoded]) -> dict[str, Encoded]:
        summaries = {name: summarize(*encoded) for name, encoded in sets.items()}
        terms = (self.summaries[name](summary) for name, summary in summaries.items())
        context, updated = jax.nn.relu(sum(terms, self.fields(fields))), {}
        for name, (x, present) in sets.items():
            mean = summaries[name][..., None, : x.shape[-1]]
            updated[name] = Encoded(x + self.updates[name](x - mean, context), present)
        return updated


class SetEncoder(eqx.Module):
    """Encodes all sets, given the vector of the other `fields`, and appends their summaries."""

    fields: Dense
    items: dict[str, ItemEncoder]
    layers: tuple[ContextLayer, ...]

    def __init__(
        self,
        space: Space,
        fields: int,
        size: int,
        layers: int,
        key: PRNGKeyArray,
    ) -> None:
        outer = {name: x for name, x in space.sets.items() if not x.inner}
        keys = iter(randomness.split(key, 1 + len(outer) + layers))
        self.fields = input_layer(fields, size, next(keys))
        self.items = {name: ItemEncoder(x, size, layers, next(keys)) for name, x in outer.items()}
        self.layers = tuple(ContextLayer([*outer], fields, size, next(keys)) for _ in range(layers))

    @property
    def item_size(self) -> int:
        return self.fields.bias.shape[0]

    def __call__(self, fields: Array, inputs: Mapping[str, Any]) -> ItemFeatures:
        context = self.fields(fields)[:, None]
        items = sorted(self.items.items())
        sets = {x: Encoded(encode(inputs, context), inputs[x].present) for x, encode in items}
        for layer in self.layers:
            sets = layer(fields, sets)
        summaries = (summarize(*encoded) for encoded in sets.values())
        return ItemFeatures(jnp.concatenate([fields, *summaries], -1), sets)
