"""Plain layers. Each works on the last axis, and earlier axes are a batch."""

import math
from collections.abc import Callable, Sequence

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
def product(x: Float[Array, "rows inputs"], weight: Float[Array, "inputs outputs"]) -> Array:
    return x @ weight


@product.defjvp
def _product_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (x, weight), (dx, dweight) = primals, tangents
    return x @ weight, dx @ weight + weight_tangent(x, dweight)


def weight_tangent(x: Float[Array, "rows inputs"], dweight: Array) -> Array:
    """`x @ dweight`, such that the weight's gradient is a product with a real transpose.

    XLA would fold that into the product, which then misses its fastest CPU kernel. Of the layer's
    inputs and outputs, the fewer are transposed.
    """
    inputs, outputs = dweight.shape
    if inputs < outputs:
        return jnp.einsum("ir,io->ro", transposed(x), dweight)
    return transposed(jnp.einsum("oi,ri->or", transposed(dweight), x))


def transposed(x: Array) -> Array:
    """In memory too, and so is its gradient."""
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(x).T)


class Dense(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, *, gain: float, key: PRNGKeyArray) -> None:
        # The variance of an orthogonal matrix's entries, without the cost of compiling a QR.
        drawn = random_weights(key, (inputs + 1, outputs), gain / math.sqrt(max(inputs, outputs)))
        # A random bias, or a constant observation would normalise to features that stay at zero.
        self.weight, self.bias = drawn[:-1], drawn[inputs]

    def __call__(self, x: Float[Array, "*B inputs"]) -> Float[Array, "*B outputs"]:
        rows = product(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), self.weight) + self.bias
        return rows.reshape(*x.shape[:-1], len(self.bias))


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
                kept = randomness.uniform(randomness.fold(key, i), x.shape) > self.dropout
                x = jnp.where(kept, x / (1 - self.dropout), 0.0)
        return x
