"""From the normalised fields of observations to one vector for each."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.core.leaves import Box
from tropism.core.normalization import as_image, image_axis
from tropism.core.spaces import Space
from tropism.nn.layers import Dense, random_weights


class Convolution(eqx.Module):
    weight: Float[Array, "size size inputs outputs"]
    bias: Float[Array, " outputs"]
    stride: int = eqx.field(static=True)

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, key: PRNGKeyArray
    ) -> None:
        std = math.sqrt(2 / max(size * size * inputs, outputs))
        self.weight = random_weights(key, (size, size, inputs, outputs), std)
        self.bias = jnp.zeros(outputs, jnp.float32)
        self.stride = stride

    def __call__(self, x: Float[Array, "B H W inputs"]) -> Float[Array, "B h w outputs"]:
        layout = ("NHWC", "HWIO", "NHWC")
        strides = (self.stride, self.stride)
        y = jax.lax.conv_general_dilated(x, self.weight, strides, "SAME", None, None, layout)
        return y + self.bias


def _plan(side: int) -> tuple[list[tuple[int, int, int]], int]:
    """The (channels, kernel, stride) of each layer and the output size, for an image this large."""
    if side >= 64:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 256  # As in Mnih et al. 2015.
    if side > 12:
        return [(16, 4, 2), (32, 4, 2)], 128
    return [(16, 3, 1)], 128


class ImageEncoder(eqx.Module):
    """Convolutions that suit the image's size, then one dense layer, all with ReLU."""

    layers: tuple[Convolution, ...]
    output: Dense

    def __init__(self, shape: tuple[int, ...], key: PRNGKeyArray) -> None:
        height, width, channels = shape
        plan, size = _plan(min(height, width))
        layers = []
        for i, (outputs, kernel, stride) in enumerate(plan, 1):
            layers += [Convolution(channels, outputs, kernel, stride, jax.random.fold_in(key, i))]
            height, width, channels = -(-height // stride), -(-width // stride), outputs
        self.layers = tuple(layers)
        self.output = Dense(
            height * width * channels, size, gain=math.sqrt(2), key=jax.random.fold_in(key, 0)
        )

    def __call__(self, x: Float[Array, "B H W C"]) -> Float[Array, "B size"]:
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return jax.nn.relu(self.output(x.reshape(len(x), -1)))


class Encoder(eqx.Module):
    """Every field side by side: images through convolutions, and the others flattened."""

    images: dict[str, ImageEncoder]
    space: Space = eqx.field(static=True)

    def __init__(self, space: Space, key: PRNGKeyArray) -> None:
        self.space = space
        self.images = {
            leaf.name: ImageEncoder(
                as_image(leaf, jnp.zeros((1, *leaf.shape))).shape[1:], jax.random.fold_in(key, i)
            )
            for i, leaf in enumerate(space.leaves)
            if isinstance(leaf, Box) and image_axis(leaf) is not None
        }

    def __call__(self, inputs: dict[str, Array], key: PRNGKeyArray | None = None) -> Array:
        parts = []
        for leaf in self.space.leaves:
            x = inputs[leaf.name]
            if isinstance(leaf, Box) and leaf.name in self.images:
                x = self.images[leaf.name](as_image(leaf, x))
            parts.append(x.reshape(len(x), -1))
        return jnp.concatenate(parts, 1)
