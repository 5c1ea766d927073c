"""Turns raw observations into network inputs of about unit scale."""

import dataclasses
import functools
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from tropism.core.devices import max_over_runs
from tropism.core.flat import Flat, consecutive
from tropism.core.moments import RunningMeanStd
from tropism.core.pytrees import select
from tropism.core.robust_moments import CLIP, RobustMeanStd, quartiles
from tropism.core.types import AnyArray, HostArray, Scalar
from tropism.nn.convolution import pixels_first
from tropism.nn.leaf_networks import network_for
from tropism.spaces.box import ABSENT, BoxLeaf
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import Space

_NARROW = 0.01
"""A number has barely varied if its range is below this share of its size, or of its bounds."""
_NARROW_CLIP = 4.0
"""The largest input that a number gives which has barely varied, or has had only two values."""


def _is_pixels(leaf: BoxLeaf) -> bool:
    return leaf.image_axis is not None and leaf.has_pixel_values and leaf.missing is None


def _channels(leaf: BoxLeaf) -> tuple[int, ...]:
    """The shape of an image's statistics, which its pixels share."""
    axis = leaf.image_axis or 0
    return (*leaf.shape[:axis], 1, 1, *leaf.shape[axis + 2 :])


def missing_flag_fields(space: Space) -> dict[str, BoxLeaf]:
    """The fields of numbers that may be missing, by the name of their flags among the inputs."""
    boxes = [leaf for leaf in space.boxes.values() if leaf.missing is not None]
    return {f"{leaf.name} is missing": leaf for leaf in boxes}


class Scaling(NamedTuple):
    """An input is `(value - origin - center) / scale`, clipped to `lower` and `upper`."""

    origin: AnyArray
    """Near the values of a wide field, so that what is left fits a float32. Otherwise it is 0."""
    center: AnyArray
    scale: AnyArray
    lower: AnyArray
    upper: AnyArray

    @property
    def mean(self) -> HostArray:
        return np.asarray(self.origin, float) + np.asarray(self.center)

    def __call__(self, nearest: Array, remainder: Array | None) -> Array:
        x = nearest if remainder is None else nearest - self.origin + remainder
        return jnp.minimum(jnp.maximum((x - self.center) / self.scale, self.lower), self.upper)


def is_out_of_range(x: float) -> bool:
    """Return whether a standardised input was clipped as an outlier."""
    return abs(x) == CLIP


class FieldStatistics(NamedTuple):
    """The statistics of all numbers but pixels, end to end. The moments are about the origin."""

    moments: RobustMeanStd
    scaling: Scaling


class _Layout:
    """Where each field of a space has its statistics, and what its declaration says of them."""

    def __init__(self, space: Space) -> None:
        boxes = space.boxes.values()
        self.pixels = [leaf for leaf in boxes if _is_pixels(leaf)]
        self.fields = [leaf for leaf in boxes if not _is_pixels(leaf)]
        sizes = [leaf.size for leaf in self.fields]
        self.places = dict(zip((x.name for x in self.fields), consecutive(sizes), strict=True))
        self.wide = np.repeat([leaf.wide for leaf in self.fields], sizes)
        spans = [np.zeros((2, 0)), *(_span(leaf).reshape(2, -1) for leaf in self.fields)]
        self.middle, self.width = np.concatenate(spans, 1, dtype=np.float32)


_layout = functools.lru_cache(maxsize=256)(_Layout)


def _span(leaf: BoxLeaf) -> HostArray:
    """The middle of each element's bounds, and their width, which is 0 if it lacks one."""
    low, high, limit = leaf.bounds
    return np.where((low > -limit) & (high < limit), [(low + high) / 2, high - low], 0.0)


def _scaling(moments: RobustMeanStd, origin: Array, layout: _Layout) -> Scaling:
    """A number that has barely varied is held to the range in which the network has seen it."""
    size = abs(origin + moments.mean)
    narrow = moments.highest - moments.lowest <= _NARROW * jnp.maximum(size, layout.width)
    reach = jnp.maximum(moments.most - moments.mean, moments.mean - moments.least)
    largest = jnp.where(narrow | (moments.varied == 0), _NARROW_CLIP, CLIP)
    rounding = np.where(layout.wide, 1e-13, 1e-6).astype(np.float32) * size
    scale = jnp.maximum(jnp.maximum(moments.std, reach / largest), jnp.maximum(rounding, 1e-12))
    lower, upper = (
        jnp.where(narrow, ((end - moments.mean) / scale).clip(-CLIP, CLIP), clip)
        for end, clip in [(moments.lowest, -CLIP), (moments.highest, CLIP)]
    )
    return Scaling(origin, moments.mean, scale, lower, upper)


def _with_origin(
    origin: Array, moments: RobustMeanStd, x: Array, inexact: Array
) -> tuple[Array, RobustMeanStd]:
    """A number's origin is among the middle ones of its first readings that float32 cannot hold.

    So a code such as -9999, which it does hold, never becomes the origin.
    """
    first = (origin == 0) & (inexact.sum(1) >= min(3, x.shape[1]))
    change = jax.lax.cond(
        max_over_runs(first.any()),
        lambda: jnp.where(first, quartiles(x, inexact, inexact.sum(1))[0], 0.0),
        lambda: 0 * origin,
    )
    places = ("mean", "least", "most", "lowest", "highest")
    moved = {name: getattr(moments, name) - change for name in places}
    return origin + change, dataclasses.replace(moments, **moved)


def _from_bounds(scaling: Scaling, middle: AnyArray, width: AnyArray) -> Scaling:
    """A scaling that takes the bounds to ±2, for each element that has both."""
    bounded = scaling.origin, middle - scaling.origin, width / 4, -CLIP, CLIP
    return Scaling(*(jnp.where(width > 0, *pair) for pair in zip(bounded, scaling, strict=True)))


class Normalizer(eqx.Module):
    """Standardises numbers by their running statistics, and spells choices out as one-hot vectors.

    A missing reading becomes 0, and sets a flag among the inputs. The statistics are part of the
    policy, but no optimiser touches them.
    """

    numbers: Flat | None
    """`FieldStatistics`, as one vector, so that the cost of an update does not grow with the fields."""
    pixels: dict[str, RunningMeanStd]
    """For each channel of an image. Pixels are bounded, and so have no outliers."""
    space: Space = eqx.field(static=True)
    by_bounds: bool = eqx.field(static=True)

    @classmethod
    def initial(cls, space: Space, *, enabled: bool | Literal["bounds"]) -> Self:
        layout, blank = _layout(space), cls(None, {}, space, enabled == "bounds")
        if not enabled:
            return blank
        pixels = {leaf.name: RunningMeanStd.initial(_channels(leaf)) for leaf in layout.pixels}
        size = len(layout.wide)
        scaling = Scaling(*(jnp.full(size, x, jnp.float32) for x in (0, 0, 1, -CLIP, CLIP)))
        return blank._holding(FieldStatistics(RobustMeanStd.initial(size), scaling), pixels)

    def _holding(self, numbers: FieldStatistics, pixels: dict[str, RunningMeanStd]) -> Self:
        layout = _layout(self.space)
        if self.by_bounds:  # Bounds that are far wider than the data would flatten it.
            moments = numbers.moments
            loose = (moments.varied > 0) & (moments.most - moments.least < _NARROW * layout.width)
            scaling = _from_bounds(
                numbers.scaling, layout.middle, jnp.where(loose, 0, layout.width)
            )
            numbers = numbers._replace(scaling=scaling)
        vector = Flat.of(numbers) if layout.fields else None
        return dataclasses.replace(self, numbers=vector, pixels=pixels)

    def statistics(self, leaf: Leaf) -> FieldStatistics | None:
        """A field's own, in its shape. Pixels have none, nor has what is not standardised."""
        place = _layout(self.space).places.get(leaf.name)
        if self.numbers is None or place is None:
            return None
        return jax.tree.map(lambda x: x[place].reshape(leaf.shape), self.numbers.tree())

    def scaling(self, leaf: Leaf) -> Scaling | None:
        """How a field is standardised, in arrays that broadcast to its shape, if it is."""
        if (moments := self.pixels.get(leaf.name)) is not None:
            scaling = Scaling(0.0, moments.mean, moments.std, -CLIP, CLIP)
            middle, width = (
                _span(self.space.boxes[leaf.name]).reshape(2, -1).max(1).astype(np.float32)
            )
            return _from_bounds(scaling, middle, width) if self.by_bounds else scaling
        place = _layout(self.space).places.get(leaf.name)
        if self.numbers is None or place is None:
            return None
        # The scaling ends the vector. Slicing it alone keeps tracing quick with many fields.
        rows = self.numbers.vector.reshape(len(self.numbers.shapes), -1)[-len(Scaling._fields) :]
        return Scaling(*(rows[i, place].reshape(leaf.shape) for i in range(len(rows))))

    def input_scaling(self, leaf: Leaf) -> Scaling:
        """Return the map from a field's values to its inputs, even if it is not standardised."""
        return self.scaling(leaf) or Scaling(0, 0, network_for(leaf).fixed_scale, -np.inf, np.inf)

    def __call__(self, observation: dict[str, Array]) -> dict[str, Array]:
        """Float inputs by leaf name, for stored observations with any batch axes."""
        inputs = {
            leaf.name: network_for(leaf).to_input(observation[leaf.name], self.scaling(leaf))
            for leaf in self.space.leaves
        }
        for name, leaf in missing_flag_fields(self.space).items():
            absent = leaf.parts(observation[leaf.name])[0] == ABSENT
            inputs[leaf.name] = jnp.where(absent, 0.0, inputs[leaf.name])
            inputs[name] = absent.astype(jnp.float32)
        return inputs

    def update(
        self, observation: dict[str, Array], valid: Bool[Array, "*rows"], half_life: Scalar | None
    ) -> Self:
        """Take in a batch. Old observations lose half their weight every `half_life` steps."""
        keep = 1.0 if half_life is None else 0.5 ** (valid.sum() / half_life)
        layout, pixels = _layout(self.space), {}
        for leaf in layout.pixels if self.pixels else ():
            x = observation[leaf.name].astype(jnp.float32)
            x = pixels_first(x, len(leaf.shape), leaf.image_axis)
            pixels[leaf.name] = self.pixels[leaf.name].update(x, valid, keep)
        if self.numbers is None:
            return dataclasses.replace(self, pixels=pixels)

        def joined(parts: list[Array]) -> Array:
            return jnp.concatenate([x.reshape(valid.size, -1) for x in parts], 1).T

        moments, scaling = self.numbers.tree()
        parts = [leaf.parts(observation[leaf.name]) for leaf in layout.fields]
        x, origin = joined([nearest for nearest, _ in parts]), scaling.origin
        present = valid.reshape(-1) & (x != ABSENT)
        if layout.wide.any():
            remainder = joined([0 * a if b is None else b for a, b in parts])
            origin, moments = _with_origin(origin, moments, x, present & (remainder != 0))
            x = x - origin[:, None] + remainder
        moments = moments.update(x, present, keep)
        scaling = select(moments.seen > 0, _scaling(moments, origin, layout), scaling)
        return self._holding(FieldStatistics(moments, scaling), pixels)

    def or_if_empty(self, other: Self) -> Self:
        """These statistics if they have seen any data, and otherwise the other's."""
        counts = [moments.count for moments in self.pixels.values()]
        if self.numbers is not None:
            counts.append(self.numbers.tree().moments.seen.max())
        return select(jnp.stack(counts).max() > 0, self, other) if counts else self
