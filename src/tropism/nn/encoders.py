"""From the normalised fields of observations to one vector for each."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.nn.layers import Dense, product, random_weights
from tropism.nn.normalization import as_image, image_axis, missing_flag_fields
from tropism.spaces.leaf import BoxLeaf, DiscreteLeaf, Leaf
from tropism.spaces.space import MASK_KEY, Space


class Convolution(eqx.Module):
    """A zero-padded convolution whose kernel size is a multiple of its stride.

    It is written as one product with the image's patches, because inside a loop XLA's CPU back end
    differentiates its own convolution by a naive kernel, about a hundred times slower.
    """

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
        stride, taps = self.stride, len(self.weight) // self.stride
        height, width = (-(-side // stride) for side in x.shape[1:3])
        extra = (height + taps - 1) * stride - x.shape[1], (width + taps - 1) * stride - x.shape[2]
        x = self._blocks(jnp.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in extra), (0, 0)]))
        shifts = itertools.product(range(taps), repeat=2)
        patches = jnp.concatenate([x[:, i : i + height, j : j + width] for i, j in shifts], -1)
        weight = self._blocks(self.weight.reshape(1, *self.weight.shape[:2], -1))
        y = product(patches.reshape(-1, patches.shape[-1]), weight.reshape(-1, len(self.bias)))
        return (y + self.bias).reshape(len(x), height, width, -1)

    def _blocks(self, x: Float[Array, "B H W C"]) -> Float[Array, "B h w depth"]:
        """Each square of `stride` by `stride` pixels as one deeper pixel."""
        (batch, height, width, _), n = x.shape, self.stride
        x = x.reshape(batch, height // n, n, width // n, -1).swapaxes(2, 3)
        return x.reshape(batch, height // n, width // n, -1)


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
            layers += [Convolution(channels, outputs, kernel, stride, randomness.fold(key, i))]
            height, width, channels = -(-height // stride), -(-width // stride), outputs
        self.layers = tuple(layers)
        self.output = Dense(
            height * width * channels, size, gain=math.sqrt(2), key=randomness.fold(key, 0)
        )

    def __call__(self, x: Float[Array, "B H W C"]) -> Float[Array, "B size"]:
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return jax.nn.relu(self.output(x.reshape(len(x), -1)))


def missing_flags(space: Space, inputs: dict[str, Array]) -> list[Float[Array, "B size"]]:
    """The flags of missing readings, which follow the output of every encoder."""
    return [
        inputs[name].reshape(-1, leaf.size) for name, leaf in missing_flag_fields(space).items()
    ]


class Encoder(eqx.Module):
    """Every field side by side: images through convolutions, and the others flattened."""

    images: dict[str, ImageEncoder]
    space: Space = eqx.field(static=True)

    def __init__(self, space: Space, key: PRNGKeyArray) -> None:
        self.space = space
        self.images = {
            leaf.name: ImageEncoder(
                as_image(leaf, jnp.zeros((1, *leaf.shape))).shape[1:], randomness.fold(key, i)
            )
            for i, leaf in enumerate(space.leaves)
            if isinstance(leaf, BoxLeaf) and image_axis(leaf) is not None
        }

    def __call__(self, inputs: dict[str, Array], key: PRNGKeyArray | None = None) -> Array:
        parts = []
        for leaf in self.space.leaves:
            x = inputs[leaf.name]
            if isinstance(leaf, BoxLeaf) and leaf.name in self.images:
                x = self.images[leaf.name](as_image(leaf, x))
            parts.append(x.reshape(len(x), -1))
        return jnp.concatenate([*parts, *missing_flags(self.space, inputs)], 1)


class FlattenEncoder(eqx.Module):
    """For a tree: the fields side by side as they are, so that each input has a name.

    An action mask among them is left out. It applies at the leaves, and would crowd the rules.
    """

    space: Space = eqx.field(static=True)

    @property
    def leaves(self) -> list[Leaf]:
        kept = [x for x in self.space.leaves if x.name.split(".")[:2] != ["observation", MASK_KEY]]
        return kept or list(self.space.leaves)

    @property
    def widths(self) -> list[int]:
        """How many inputs each element makes: one, or for a choice one for each option."""
        each = (x.counts.flat if isinstance(x, DiscreteLeaf) else [1] * x.size for x in self.leaves)
        flag_count = sum(leaf.size for leaf in missing_flag_fields(self.space).values())
        return [int(width) for widths in each for width in widths] + [1] * flag_count

    def __call__(self, inputs: dict[str, Array], key: PRNGKeyArray | None = None) -> Array:
        fields = (inputs[leaf.name] for leaf in self.leaves)
        parts = [x.reshape(len(x), -1) for x in fields]
        return jnp.concatenate([*parts, *missing_flags(self.space, inputs)], 1)
