"""Basic layers. Each works on the last axis, and earlier axes are a batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.core import randomness

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": jax.nn.softplus,
    "leaky_relu": jax.nn.leaky_relu,
}


def random_weights(key: PRNGKeyArray, shape: tuple[int, ...], std: float) -> Array:
    if std == 0:
        return jnp.zeros(shape, jnp.float32)
    limit = math.sqrt(3) * std
    return limit * (2 * randomness.uniform(key, shape) - 1)


@jax.custom_jvp
def product(x: Float[Array, "B inputs"], weight: Float[Array, "inputs outputs"]) -> Array:
    """Compute `x @ weight`, with the faster weight gradient of `weight_tangent`."""
    return x @ weight


@product.defjvp
def _product_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (x, weight), (dx, dweight) = primals, tangents
    return x @ weight, dx @ weight + weight_tangent(x, dweight)


def weight_tangent(x: Float[Array, "B inputs"], dweight: Array) -> Array:
    """Compute `x @ dweight` so that the weight's gradient uses a materialised transpose.

    XLA would otherwise fold the transpose into the product, which then misses its fastest CPU
    kernel. The layer's input is transposed, unless its output is smaller.
    """
    inputs, outputs = dweight.shape
    if inputs <= outputs:
        return jnp.einsum("ir,io->ro", transposed(x), dweight)
    return transposed(jnp.einsum("oi,ri->or", transposed(dweight), x))


def transposed(x: Array) -> Array:
    """Transpose `x` and its gradient by copying, behind barriers that stop XLA from fusing it."""
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(x).T)


class Dense(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, *, gain: float, key: PRNGKeyArray) -> None:
        # The variance of an orthogonal matrix's entries, without the cost of compiling a QR.
        values = random_weights(key, (inputs + 1, outputs), gain / math.sqrt(max(inputs, outputs)))
        # The bias is random too, or the features of a constant observation would stay at zero.
        self.weight, self.bias = values[:-1], values[inputs]

    def __call__(self, x: Float[Array, "*B inputs"]) -> Float[Array, "*B outputs"]:
        y = product(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), self.weight) + self.bias
        return y.reshape(*x.shape[:-1], len(self.bias))

    def affine(self, factor: Any, shift: Any) -> Self:
        """Return the layer whose outputs are `factor` times this one's, plus `shift`."""
        changed = factor * self.weight, factor * self.bias + shift
        return eqx.tree_at(lambda layer: (layer.weight, layer.bias), self, changed)


class LayerNorm(eqx.Module):
    scale: Float[Array, " size"]
    bias: Float[Array, " size"]

    def __init__(self, size: int) -> None:
        self.scale = jnp.ones(size, jnp.float32)
        self.bias = jnp.zeros(size, jnp.float32)

    def __call__(self, x: Float[Array, "*B size"]) -> Float[Array, "*B size"]:
        x = x - x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * self.scale + self.bias


class MLP(eqx.Module):
    """Dense layers, each followed by normalisation, the activation and, given a key, dropout."""

    layers: tuple[Dense, ...]
    norms: tuple[LayerNorm, ...]
    activation: str = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        activation: str,
        layer_norm: bool,
        dropout: float,
        key: PRNGKeyArray,
    ) -> None:
        shapes = zip(sizes[:-1], sizes[1:], randomness.split(key, len(sizes) - 1), strict=True)
        self.layers = tuple(Dense(i, o, gain=math.sqrt(2), key=k) for i, o, k in shapes)
        self.norms = tuple(LayerNorm(size) for size in sizes[1:] if layer_norm)
        self.activation = activation
        self.dropout = dropout

    def __call__(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        for i, layer in enumerate(self.layers):
            x = layer(x)
            x = ACTIVATIONS[self.activation](self.norms[i](x) if self.norms else x)
            if self.dropout and key is not None:
                keep = randomness.uniform(randomness.fold(key, i), x.shape) > self.dropout
                x = jnp.where(keep, x / (1 - self.dropout), 0.0)
        return x
