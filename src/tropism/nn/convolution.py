"""Convolutional networks for image observations."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.nn.layers import Dense, product, random_weights
from tropism.spaces.leaf import Leaf


def pixels_first(x: Array, rank: int, height_axis: int | None) -> Array:
    """Rearrange images of the given rank as `[..., height, width, *channels]`."""
    height = (height_axis or 0) - rank
    return jnp.moveaxis(x, (height, height + 1), (-rank, 1 - rank))


class Convolution(eqx.Module):
    """A zero-padded convolution whose kernel size is a multiple of its stride.

    It is written as one product with the image's patches, because inside a loop XLA's CPU back end
    differentiates its own convolution by a naive kernel, about a hundred times slower.
    """

    weight: Float[Array, "size size inputs outputs"]
    bias: Float[Array, " outputs"]
    stride: int = eqx.field(static=True)

    def __init__(self, n_in: int, n_out: int, size: int, stride: int, key: PRNGKeyArray) -> None:
        std = math.sqrt(2 / max(size * size * n_in, n_out))
        self.weight = random_weights(key, (size, size, n_in, n_out), std)
        self.bias = jnp.zeros(n_out, jnp.float32)
        self.stride = stride

    def __call__(self, x: Float[Array, "B H W inputs"]) -> Float[Array, "B h w outputs"]:
        stride, taps = self.stride, len(self.weight) // self.stride
        height, width = (-(-side // stride) for side in x.shape[1:3])
        extra = (height + taps - 1) * stride - x.shape[1], (width + taps - 1) * stride - x.shape[2]
        padding = [(0, 0), *((n // 2, n - n // 2) for n in extra), (0, 0)]
        x = self._space_to_depth(jnp.pad(x, padding))
        shifts = itertools.product(range(taps), repeat=2)
        patches = jnp.concatenate([x[:, i : i + height, j : j + width] for i, j in shifts], -1)
        weight = self._space_to_depth(self.weight.reshape(1, *self.weight.shape[:2], -1))
        y = product(patches.reshape(-1, patches.shape[-1]), weight.reshape(-1, len(self.bias)))
        return (y + self.bias).reshape(x.shape[0], height, width, -1)

    def _space_to_depth(self, x: Float[Array, "B H W C"]) -> Float[Array, "B h w depth"]:
        """Fold each square of `stride` by `stride` pixels into the channels of one pixel."""
        (batch, height, width, _), n = x.shape, self.stride
        x = x.reshape(batch, height // n, n, width // n, -1).swapaxes(2, 3)
        return x.reshape(batch, height // n, width // n, -1)


def _architecture(side: int) -> tuple[list[tuple[int, int, int]], int]:
    """Return each layer's (channels, kernel, stride) and the output size, for an image's side."""
    if side >= 64:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 256  # As in Mnih et al. 2015.
    if side > 12:
        return [(16, 4, 2), (32, 4, 2)], 128
    return [(16, 3, 1)], 128


class ImageEncoder(eqx.Module):
    """Convolutions that suit the image's size, then one dense layer, all with ReLU."""

    layers: tuple[Convolution, ...]
    output: Dense
    shape: tuple[int, ...] = eqx.field(static=True)
    axis: int | None = eqx.field(static=True)

    def __init__(self, leaf: Leaf, key: PRNGKeyArray) -> None:
        self.shape, self.axis = leaf.shape, leaf.image_axis
        height, width, channels = self._as_images(jnp.zeros((1, *leaf.shape))).shape[1:]
        shapes, size = _architecture(min(height, width))
        layers = []
        for i, (outputs, kernel, stride) in enumerate(shapes, 1):
            layers += [Convolution(channels, outputs, kernel, stride, randomness.fold(key, i))]
            height, width, channels = -(-height // stride), -(-width // stride), outputs
        self.layers = tuple(layers)
        flat_size = height * width * channels
        self.output = Dense(flat_size, size, gain=math.sqrt(2), key=randomness.fold(key, 0))

    def _as_images(self, x: Array) -> Float[Array, "B H W C"]:
        x = pixels_first(x, len(self.shape), self.axis)
        return x.reshape(*x.shape[:3], -1)

    def __call__(self, x: Float[Array, "B *shape"]) -> Float[Array, "B size"]:
        x = self._as_images(x)
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return jax.nn.relu(self.output(x.reshape(x.shape[0], -1)))
