"""Encodes the items of each set on their own, and along the edges of a graph."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tropism.core import randomness
from tropism.core.pytrees import batch_apply
from tropism.nn.encoders import Encoder
from tropism.nn.layers import Dense
from tropism.spaces.sets import Items, ItemSet

Embeddings = Float[Array, "B items size"]
Present = Bool[Array, "B items"]

_VALID: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
"""The options for indices that were checked as the observation was read."""

COUNT_FEATURES = 2
_RATES = np.array([1, 1 / 4, 1 / 16], np.float32)
ORDER_FEATURES = 1 + 6 * len(_RATES)


def input_layer(inputs: int, outputs: int, key: PRNGKeyArray) -> Dense:
    """Make a layer whose outputs start with about the variance of its inputs, however few."""
    return Dense(inputs, outputs, gain=math.sqrt(max(outputs / (inputs + 1), 1)), key=key)


def count_features(count: Float[Array, "*B 1"]) -> Float[Array, "*B 2"]:
    """Describe a number of items, which a mean does not show, by inputs that grow slowly."""
    return jnp.concatenate([jnp.log1p(count) - 2, 4 / (1 + count) - 1], -1)


def _flat_index(index: Int[Array, "B m"], rows: int) -> Array:
    offset = 0 if len(index) == 1 else rows * np.arange(len(index), dtype=np.int32)[:, None]
    return (index + offset).reshape(-1)


def take_rows(x: Embeddings, index: Int[Array, "B m"]) -> Float[Array, "B m size"]:
    flat = x.reshape(-1, x.shape[-1])
    return flat.at[_flat_index(index, x.shape[1])].get(**_VALID).reshape(*index.shape, -1)


def sum_rows(x: Float[Array, "B m size"], index: Int[Array, "B m"], rows: int) -> Embeddings:
    """Add each row of `x` to the row that `index` names."""
    total = jnp.zeros((len(x) * rows, x.shape[-1]), x.dtype)
    total = total.at[_flat_index(index, rows)].add(x.reshape(-1, x.shape[-1]), **_VALID)
    return total.reshape(len(x), rows, -1)


def _summarize_by(x: Array, present: Present, index: Array, rows: int) -> Embeddings:
    """Return for each of `rows` the mean and the number of the items whose `index` it is."""
    weight = present[..., None].astype(jnp.float32)
    sums = sum_rows(jnp.concatenate([weight, x * weight], -1), index, rows)
    count = sums[..., :1]
    return jnp.concatenate([sums[..., 1:] / jnp.maximum(count, 1), count_features(count)], -1)


def _with_order(x: Array, items: Items, owners: int) -> Array:
    """Append to each item's inputs those of its two neighbours, and its place in the order."""
    weight = items.present[..., None].astype(jnp.float32)
    row = jnp.maximum(weight.cumsum(1) - 1, 0)
    if (owner := items.indices.get("owner")) is None:
        position, count = row, weight.sum(1, keepdims=True)
    else:
        counts = sum_rows(weight, owner, owners)
        position = row - take_rows(counts.cumsum(1) - counts, owner)
        count = take_rows(counts, owner)
    ends = [jnp.maximum(end, 0) * weight for end in (position, count - 1 - position)]
    parts = [x]
    for step, distance in zip((-1, 1), ends, strict=True):
        exists = jnp.minimum(distance, 1)
        parts.append(exists * take_rows(x, (row + step * exists)[..., 0].astype(jnp.int32)))
    angles = jnp.concatenate([distance * _RATES for distance in ends], -1)
    share = 2 * ends[0] / jnp.maximum(count - 1, 1) - 1
    return jnp.concatenate([*parts, jnp.sin(angles), jnp.cos(angles), jnp.exp(-angles), share], -1)


class MessageLayer(eqx.Module):
    """A round of message passing (Gilmer et al. 2017), both along each edge and against it."""

    source: Dense
    target: Dense
    update: Dense

    def __init__(self, size: int, key: PRNGKeyArray) -> None:
        keys = randomness.split(key, 3)
        self.source, self.target = (Dense(size, size, gain=1.0, key=keys[i]) for i in (0, 1))
        self.update = Dense(size + 2 * COUNT_FEATURES, size, gain=1.0, key=keys[2])

    def __call__(self, nodes: Embeddings, edges: Embeddings, links: Items) -> Embeddings:
        ends = links.indices["source"], links.indices["target"]
        sums = take_rows(self.source(nodes), ends[0]) + take_rows(self.target(nodes), ends[1])
        halves = jnp.split(jax.nn.relu(sums + edges), [nodes.shape[-1] // 2], -1)
        pairs = zip(halves, ends, strict=True)
        received = [_summarize_by(x, links.present, end, nodes.shape[1]) for x, end in pairs]
        return nodes + jax.nn.relu(self.update(jnp.concatenate(received, -1)))


class ItemEncoder(eqx.Module):
    """Maps each item of a set to a vector, from its fields, the sets within it and its edges."""

    encoder: Encoder
    children: dict[str, "ItemEncoder"]
    input: Dense
    edges: "ItemEncoder | None"
    messages: tuple[MessageLayer, ...]
    name: str = eqx.field(static=True)
    ordered: bool = eqx.field(static=True)

    def __init__(self, items: ItemSet, size: int, layers: int, key: PRNGKeyArray) -> None:
        keys = iter(randomness.split(key, 3 + layers + len(items.children)))
        self.name, self.ordered = items.name, items.ordered
        self.encoder = Encoder(items.item, next(keys))
        self.children = {x.name: ItemEncoder(x, size, layers, next(keys)) for x in items.children}
        inputs = self.encoder.size + len(self.children) * (size + COUNT_FEATURES)
        inputs = 3 * inputs + ORDER_FEATURES if self.ordered else inputs
        self.input = input_layer(inputs, size, next(keys))
        self.edges = ItemEncoder(items.edges, size, layers, next(keys)) if items.edges else None
        self.messages = tuple(MessageLayer(size, next(keys)) for _ in range(layers) if self.edges)

    def __call__(self, inputs: Mapping[str, Any], context: Any = 0, owners: int = 1) -> Embeddings:
        """`context` is added before the activation. `owners` is the capacity of an outer set."""
        items: Items = inputs[self.name]
        shape = items.present.shape
        parts = [jnp.zeros((*shape, 0), jnp.float32)]
        if self.encoder.space.plain:
            parts = [batch_apply(self.encoder.__call__, shape, items.fields)]
        for name in sorted(self.children):
            inner, embedded = inputs[name], self.children[name](inputs, owners=shape[1])
            parts.append(_summarize_by(embedded, inner.present, inner.indices["owner"], shape[1]))
        x = jnp.concatenate(parts, -1)
        x = jax.nn.relu(self.input(_with_order(x, items, owners) if self.ordered else x) + context)
        if self.edges is not None:
            edges = self.edges(inputs)
            for layer in self.messages:
                x = layer(x, edges, inputs[self.edges.name])
        return x
