"""Turns raw observations into network inputs of about unit scale."""

import dataclasses
from typing import Literal, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from tropism.core.leaves import Box, Choice, Leaf
from tropism.core.moments import Moments
from tropism.core.schedules import Scalar
from tropism.core.spaces import Space
from tropism.core.trees import select

CLIP = 10.0
"""No input strays further than this many standard deviations."""

_SMALLEST_SIDE = 7


def _holds_pixels(leaf: Box) -> bool:
    """Whether its elements are alike, unlike those of a table of different quantities."""
    low, high = leaf.space.low, leaf.space.high
    return leaf.dtype.itemsize == 1 or (not low.any() and np.unique(high).tolist() in ([1], [255]))


def image_axis(leaf: Leaf) -> int | None:
    """If the leaf is an image, the axis of its height. Its width is next; other axes are channels.

    An image has two neighbouring axes of at least 7, and of several such pairs the squarest counts.
    At rank 2 it must also hold pixels.
    """
    if not isinstance(leaf, Box) or len(leaf.shape) < (2 if _holds_pixels(leaf) else 3):
        return None
    pairs = np.array([leaf.shape[:-1], leaf.shape[1:]])
    squareness = (pairs.min(0) >= _SMALLEST_SIDE) * pairs.min(0) / pairs.max(0)
    return int(squareness.argmax()) if squareness.any() else None


def _pixels_first(leaf: Box, x: Array) -> Array:
    """`[..., *shape]` as `[..., height, width, *channels]`. Other leaves stay as they are."""
    if (axis := image_axis(leaf)) is None:
        return x
    start = -len(leaf.shape)
    return jnp.moveaxis(x, (start + axis, start + axis + 1), (start, start + 1))


def as_image(leaf: Box, x: Array) -> Array:
    """A batch of images as `[batch, height, width, channels]`."""
    x = _pixels_first(leaf, x)
    return x.reshape(*x.shape[:3], -1)


def _statistics_shape(leaf: Box) -> tuple[int, ...]:
    """An image of pixels has statistics for each channel, and any other Box for each element."""
    if (axis := image_axis(leaf)) is None or not _holds_pixels(leaf):
        return leaf.shape
    return (*leaf.shape[:axis], 1, 1, *leaf.shape[axis + 2 :])


def _from_bounds(leaf: Box, running: Moments) -> Moments:
    """Statistics that take the bounds to ±2, for each element that has both."""
    low, high, limit = leaf.bounds
    if running.mean.shape != leaf.shape:
        low, high = low.min(), high.max()
    bounded = (low > -limit) & (high < limit) & (low < high)
    mean = jnp.where(bounded, np.float32((low + high) / 2), running.mean)
    variance = jnp.where(bounded, np.float32(((high - low) / 4) ** 2), running.variance)
    return Moments(running.count, mean, variance)


class Normalizer(eqx.Module):
    """Standardises numbers by their running statistics, and spells choices out as one-hot vectors.

    The statistics are part of the policy, but no optimiser touches them.
    """

    statistics: dict[str, Moments]
    space: Space = eqx.field(static=True)
    by_bounds: bool = eqx.field(static=True)

    @classmethod
    def initial(cls, space: Space, *, enabled: bool | Literal["bounds"]) -> Self:
        boxes = [leaf for leaf in space.leaves if isinstance(leaf, Box) and enabled]
        statistics = {leaf.name: Moments.initial(_statistics_shape(leaf)) for leaf in boxes}
        return cls({}, space, enabled == "bounds")._holding(statistics)

    def _holding(self, statistics: dict[str, Moments]) -> Self:
        for leaf in self.space.leaves:
            if self.by_bounds and isinstance(leaf, Box):
                statistics[leaf.name] = _from_bounds(leaf, statistics[leaf.name])
        return dataclasses.replace(self, statistics=statistics)

    def __call__(self, observation: dict[str, Array]) -> dict[str, Array]:
        """Float inputs by leaf name, for stored observations with any batch axes."""
        return {leaf.name: self._input(leaf, observation[leaf.name]) for leaf in self.space.leaves}

    def _input(self, leaf: Leaf, x: Array) -> Array:
        if isinstance(leaf, Choice):
            counts = leaf.counts.ravel()
            x = x.reshape(*x.shape[: x.ndim - len(leaf.shape)], leaf.size)
            options = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
            if leaf.size > 1:
                x = x[..., np.repeat(np.arange(leaf.size), counts)]
            return (x == options).astype(jnp.float32)
        x = x.astype(jnp.float32)
        if leaf.name in self.statistics:
            return self.statistics[leaf.name].standardize(x).clip(-CLIP, CLIP)
        return x / 255 if leaf.dtype == np.uint8 and image_axis(leaf) is not None else x

    def update(
        self, observation: dict[str, Array], valid: Bool[Array, "*rows"], half_life: Scalar | None
    ) -> Self:
        """Take in a batch. Old observations lose half their weight every `half_life` steps."""
        keep = 1.0 if half_life is None else 0.5 ** (valid.sum() / half_life)
        statistics = {}
        for leaf in self.space.leaves:
            if isinstance(leaf, Box) and leaf.name in self.statistics:
                x = observation[leaf.name].astype(jnp.float32)
                x = _pixels_first(leaf, x) if _holds_pixels(leaf) else x
                statistics[leaf.name] = self.statistics[leaf.name].update(x, valid, keep)
        return self._holding(statistics)

    def or_else(self, other: Self) -> Self:
        """These statistics if they have seen any data, and otherwise the other's."""
        chosen = {
            name: select(ours.count > 0, ours, other.statistics[name])
            for name, ours in self.statistics.items()
        }
        return dataclasses.replace(self, statistics=chosen)
