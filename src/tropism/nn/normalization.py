"""Turns raw observations into network inputs of about unit scale."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from tropism.core.devices import max_over_runs
from tropism.core.fields import Layout, Place, concatenate, places_of
from tropism.core.moments import RunningMeanStd
from tropism.core.pytrees import Flat, consecutive, select, take
from tropism.core.robust_moments import CLIP, RobustMeanStd, quartiles
from tropism.core.types import AnyArray, HostArray, Scalar
from tropism.nn.convolution import pixels_first
from tropism.nn.leaf_networks import network_for
from tropism.spaces.box import ABSENT, BoxLeaf
from tropism.spaces.leaf import Leaf
from tropism.spaces.packs import Pack
from tropism.spaces.space import Space

_NARROW = 0.01
"""An element has barely varied if its range is below this share of its magnitude or its bounds."""
_NARROW_CLIP = 4.0
"""The largest input from an element that has barely varied, or has had only two values."""
_FEW_SPARSE = 8
"""Beyond this many sparse elements, which are mostly 0, they are scaled by their range."""
_SPARSITY_STEPS = 5000
"""The approximate number of recent values over which the share of zeros is measured."""


def _is_pixels(leaf: BoxLeaf) -> bool:
    return leaf.image_axis is not None and leaf.has_pixel_values and leaf.missing is None


def _channel_shape(leaf: BoxLeaf) -> tuple[int, ...]:
    """Return the shape of an image's statistics, which all its pixels share."""
    axis = leaf.image_axis or 0
    return (*leaf.shape[:axis], 1, 1, *leaf.shape[axis + 2 :])


def missing_flag_fields(space: Space) -> dict[str, BoxLeaf]:
    """Return the continuous fields that may be missing, keyed by the input name of their flags."""
    boxes = [leaf for leaf in space.boxes.values() if leaf.missing is not None]
    return {_flag_name(leaf): leaf for leaf in boxes}


def _flag_name(leaf: Leaf) -> str:
    return f"{leaf.name} is missing"


@functools.lru_cache(maxsize=256)
def _input_layout(space: Space) -> Layout:
    """Return the places of the inputs, which are packed as the fields that they come from."""
    places: dict[str, Place] = {}
    flagged = missing_flag_fields(space)
    for pack in (pack for pack in space.packs if not pack.leaf.in_set):
        places |= places_of({x.name: network_for(x).input_shape for x in pack.members})
        if _flag_name(pack.leaf) in flagged:
            places |= places_of({_flag_name(x): x.shape for x in pack.members})
    return Layout([*(leaf.name for leaf in space.plain), *flagged, *space.sets], places)


class Scaling(NamedTuple):
    """The map to a network input: `(value - origin - center) / scale`, clipped to the limits."""

    origin: AnyArray
    """An offset near a wide field's values, so that the rest fits a float32. Otherwise 0."""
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


def fixed_scaling(leaf: Leaf) -> Scaling:
    """Return the map to the inputs of a field that is not standardised."""
    return Scaling(0, 0, network_for(leaf).fixed_scale, -np.inf, np.inf)


class FieldStatistics(NamedTuple):
    """The concatenated statistics of continuous fields except pixels, relative to the origin."""

    moments: RobustMeanStd
    zero_share: AnyArray
    scaling: Scaling


class _Layout:
    """The slice of each field in `FieldStatistics`, and its declared bounds and precision."""

    def __init__(self, space: Space) -> None:
        boxes = space.boxes.values()
        self.pixels = [leaf for leaf in boxes if _is_pixels(leaf)]
        self.fields = [leaf for leaf in boxes if not _is_pixels(leaf)]
        sizes = [leaf.size for leaf in self.fields]
        self.slices = dict(zip((x.name for x in self.fields), consecutive(sizes), strict=True))
        self.wide = np.repeat([leaf.wide for leaf in self.fields], sizes)
        spans = [np.zeros((2, 0)), *(_bounds_span(leaf).reshape(2, -1) for leaf in self.fields)]
        self.middle, self.width = np.concatenate(spans, 1, dtype=np.float32)


_layout = functools.lru_cache(maxsize=256)(_Layout)


def _bounds_span(leaf: BoxLeaf) -> HostArray:
    """Return the middle and the width of each element's bounds, or zeros if it is unbounded."""
    low, high, limit = leaf.bounds
    return np.where((low > -limit) & (high < limit), [(low + high) / 2, high - low], 0.0)


def _fit_scaling(
    moments: RobustMeanStd, zero_share: Array, origin: Array, layout: _Layout
) -> Scaling:
    """Derive a scaling from moments. An element that barely varied is clipped to its seen range."""
    magnitude = abs(origin + moments.mean)
    narrow = moments.highest - moments.lowest <= _NARROW * jnp.maximum(magnitude, layout.width)
    radius = jnp.maximum(moments.most - moments.mean, moments.mean - moments.least)
    largest = jnp.where(narrow | (moments.varied == 0), _NARROW_CLIP, CLIP)
    rounding = np.where(layout.wide, 1e-13, 1e-6).astype(np.float32) * magnitude
    scale = jnp.maximum(jnp.maximum(moments.std, radius / largest), jnp.maximum(rounding, 1e-12))
    if len(layout.wide) > _FEW_SPARSE:
        scale *= jnp.maximum(radius / scale, 1) ** _range_weight(moments.varied * zero_share)
    lower, upper = (
        jnp.where(narrow, ((end - moments.mean) / scale).clip(-CLIP, CLIP), clip)
        for end, clip in [(moments.lowest, -CLIP), (moments.highest, CLIP)]
    )
    return Scaling(origin, moments.mean, scale, lower, upper)


def _range_weight(zero_share: Array) -> Array:
    """Return how far each scale moves to the range, so that contact sensors do not drown the rest.

    It is gradual, since a threshold would make the scale of an element near it jump.
    """
    sparsity = (4 * zero_share - 1).clip(0, 1)
    return sparsity * (sparsity.sum() / _FEW_SPARSE - 1).clip(0, 1)


def _update_origin(
    origin: Array, moments: RobustMeanStd, x: Array, inexact: Array
) -> tuple[Array, RobustMeanStd]:
    """Set each unset origin to a central one of the first values that float32 cannot represent.

    A missing-value code such as -9999 is exact in float32, so it never becomes the origin.
    """
    first = (origin == 0) & (inexact.sum(1) >= min(3, x.shape[1]))
    shift = jax.lax.cond(
        max_over_runs(first.any()),
        lambda: jnp.where(first, quartiles(x, inexact, inexact.sum(1))[0], 0.0),
        lambda: 0 * origin,
    )
    names = ("mean", "least", "most", "lowest", "highest")
    shifted = {name: getattr(moments, name) - shift for name in names}
    return origin + shift, dataclasses.replace(moments, **shifted)


def _bounds_scaling(scaling: Scaling, middle: AnyArray, width: AnyArray) -> Scaling:
    """Return a scaling that maps the bounds to ±2, for each element that has both."""
    bounded = scaling.origin, middle - scaling.origin, width / 4, -CLIP, CLIP
    return Scaling(*(jnp.where(width > 0, *pair) for pair in zip(bounded, scaling, strict=True)))


class Normalizer(eqx.Module):
    """Standardises continuous fields by running statistics, and one-hot encodes discrete ones.

    A missing value becomes 0, and sets a flag among the inputs. The statistics are part of the
    policy, but no optimiser changes them.
    """

    numbers: Flat | None
    """`FieldStatistics` as one vector, so that an update's cost does not grow with the fields."""
    pixels: dict[str, RunningMeanStd]
    """The statistics of each image, by channel. Pixels are bounded, and so have no outliers."""
    space: Space = eqx.field(static=True)
    by_bounds: bool = eqx.field(static=True)
    items: dict[str, "Normalizer"] = eqx.field(default_factory=dict)
    """For each set, the normaliser that all its items share."""

    @classmethod
    def initial(cls, space: Space, *, enabled: bool | Literal["bounds"]) -> Self:
        items: Any = {name: cls.initial(x.item, enabled=enabled) for name, x in space.sets.items()}
        layout, empty = _layout(space), cls(None, {}, space, enabled == "bounds", items)
        if not enabled:
            return empty
        pixels = {leaf.name: RunningMeanStd.initial(_channel_shape(leaf)) for leaf in layout.pixels}
        size = len(layout.wide)
        scaling = Scaling(*(jnp.full(size, x, jnp.float32) for x in (0, 0, 1, -CLIP, CLIP)))
        stats = FieldStatistics(RobustMeanStd.initial(size), jnp.zeros(size, jnp.float32), scaling)
        return empty._with_statistics(stats, pixels)

    def _with_statistics(self, stats: FieldStatistics, pixels: dict[str, RunningMeanStd]) -> Self:
        layout = _layout(self.space)
        if self.by_bounds:  # Bounds far wider than the data are ignored: inputs would barely vary.
            moments = stats.moments
            loose = (moments.varied > 0) & (moments.most - moments.least < _NARROW * layout.width)
            width = jnp.where(loose, 0, layout.width)
            stats = stats._replace(scaling=_bounds_scaling(stats.scaling, layout.middle, width))
        vector = Flat.of(stats) if layout.fields else None
        return dataclasses.replace(self, numbers=vector, pixels=pixels)

    def statistics(self, leaf: Leaf) -> FieldStatistics | None:
        """Return a field's statistics in its shape, or None for pixels or if unstandardised."""
        piece = _layout(self.space).slices.get(leaf.name)
        if self.numbers is None or piece is None:
            return None
        return jax.tree.map(lambda x: x[piece].reshape(leaf.shape), self.numbers.tree())

    def scaling(self, leaf: Leaf) -> Scaling | None:
        """Return a field's scaling, broadcastable to its shape, or None if it is unstandardised."""
        if (moments := self.pixels.get(leaf.name)) is not None:
            scaling = Scaling(0.0, moments.mean, moments.std, -CLIP, CLIP)
            bounds = _bounds_span(self.space.boxes[leaf.name])
            middle, width = bounds.reshape(2, -1).max(1).astype(np.float32)
            return _bounds_scaling(scaling, middle, width) if self.by_bounds else scaling
        return self._joined_scaling([leaf], leaf.shape)

    def _joined_scaling(self, leaves: Sequence[Leaf], shape: tuple[int, ...]) -> Scaling | None:
        slices = _layout(self.space).slices
        if self.numbers is None or leaves[0].name not in slices:
            return None
        index = np.concatenate([np.r_[slices[leaf.name]] for leaf in leaves])
        # The scaling is last in the vector, and slicing only that keeps tracing fast.
        table = self.numbers.vector.reshape(len(self.numbers.shapes), -1)[-len(Scaling._fields) :]
        return Scaling(*(take(table[i], index).reshape(shape) for i in range(len(table))))

    def pack_scaling(self, pack: Pack) -> Scaling | None:
        """Return the `scaling` of a pack's merged leaf."""
        if len(pack.members) == 1:
            return self.scaling(pack.leaf)
        return self._joined_scaling(pack.members, pack.leaf.shape)

    def input_scaling(self, leaf: Leaf) -> Scaling:
        """Return the map from a field's values to its inputs, even if it is not standardised."""
        return self.scaling(leaf) or fixed_scaling(leaf)

    @property
    def standardized(self) -> list[BoxLeaf]:
        """The fields whose elements have the statistics in `numbers`, in their order."""
        return _layout(self.space).fields

    @property
    def parts(self) -> list["Normalizer"]:
        """This normaliser, and those of the items."""
        return [self, *self.items.values()]

    def __call__(self, observation: Mapping[str, Array]) -> Mapping[str, Any]:
        """Convert stored observations, with any batch axes, to float inputs by leaf name.

        A set's inputs are `Items` under its name.
        """
        space, inputs = self.space, dict[str, Any]()
        for name, normalizer in self.items.items():
            items = space.sets[name].unpack(observation)
            inputs[name] = items._replace(fields=normalizer(items.fields))
        for pack, stored in space.packed(observation):
            leaf: Any = pack.leaf
            inputs[leaf.name] = network_for(leaf).to_input(stored, self.pack_scaling(pack))
            if leaf.missing is not None and leaf.name in space.boxes:
                absent = leaf.parts(stored)[0] == ABSENT
                inputs[leaf.name] = jnp.where(absent, 0.0, inputs[leaf.name])
                inputs[_flag_name(leaf)] = absent.astype(jnp.float32)
        layout = _input_layout(space)
        return layout.fields({name: inputs[name] for name in layout.names if name in inputs})

    def update(
        self, observation: Mapping[str, Array], valid: Bool[Array, "*B"], half_life: Scalar | None
    ) -> Self:
        """Add a batch to the statistics. Old data loses half its weight every `half_life` steps."""
        keep = 1.0 if half_life is None else 0.5 ** (valid.sum() / half_life)
        items = {}
        for name, normalizer in self.items.items():
            fields, present, _ = self.space.sets[name].unpack(observation)
            items[name] = normalizer._update_plain(fields, valid[..., None] & present, keep)
        return dataclasses.replace(self._update_plain(observation, valid, keep), items=items)

    def _update_plain(self, observation: Mapping[str, Array], valid: Array, keep: Scalar) -> Self:
        layout, pixels = _layout(self.space), {}
        for leaf in layout.pixels if self.pixels else ():
            x = observation[leaf.name].astype(jnp.float32)
            x = pixels_first(x, len(leaf.shape), leaf.image_axis)
            pixels[leaf.name] = self.pixels[leaf.name].update(x, valid, keep)
        if self.numbers is None:
            return dataclasses.replace(self, pixels=pixels)

        arrays: list[Any] = [(pack.leaf, x) for pack, x in self.space.packed(observation)]
        parts = {leaf.name: leaf.parts(x) for leaf, x in arrays if leaf.name in layout.slices}

        def join(by_pack: dict[str, Array]) -> Array:
            fields = self.space.layout.fields(by_pack)
            return concatenate(fields, list(layout.slices), (valid.size,)).T

        moments, zero_share, scaling = self.numbers.tree()
        x, origin = join({name: nearest for name, (nearest, _) in parts.items()}), scaling.origin
        present, is_zero = valid.reshape(-1) & (x != ABSENT), x == 0
        if layout.wide.any():
            remainder = join({name: 0 * a if b is None else b for name, (a, b) in parts.items()})
            origin, moments = _update_origin(origin, moments, x, present & (remainder != 0))
            x = x - origin[:, None] + remainder
        moments = moments.update(x, present, keep)
        if len(layout.wide) > _FEW_SPARSE:
            window = jnp.maximum(moments.seen.clip(1, _SPARSITY_STEPS), present.sum(1))
            zero_share += (is_zero - zero_share[:, None]).sum(1, where=present) / window
        fitted = _fit_scaling(moments, zero_share, origin, layout)
        scaling = select(moments.seen > 0, fitted, scaling)
        return self._with_statistics(FieldStatistics(moments, zero_share, scaling), pixels)

    def restricted(self, space: Space) -> Self:
        """Return the normaliser of a space that has only some of these fields."""
        slices, numbers = _layout(self.space).slices, None
        if self.numbers is not None and (kept := _layout(space).fields):
            index = np.concatenate([np.r_[slices[leaf.name]] for leaf in kept])
            numbers = Flat.of(jax.tree.map(lambda x: x[index], self.numbers.tree()), np)
        pixels = {name: x for name, x in self.pixels.items() if name in space.boxes}
        items = {name: self.items[name].restricted(x.item) for name, x in space.sets.items()}
        return type(self)(numbers, pixels, space, self.by_bounds, items)

    def or_if_empty(self, other: Self) -> Self:
        """Return this normaliser if it has seen any data, and otherwise `other`, set by set."""
        counts = [moments.count for moments in self.pixels.values()]
        if self.numbers is not None:
            counts.append(self.numbers.tree().moments.seen.max())
        chosen = select(jnp.stack(counts).max() > 0, self, other) if counts else self
        items = {name: x.or_if_empty(other.items[name]) for name, x in self.items.items()}
        return dataclasses.replace(chosen, items=items)
