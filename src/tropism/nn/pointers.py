"""The last layer for an action that refers to items, whose outputs come from those items."""

import math
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.core.pytrees import consecutive
from tropism.nn.layers import Dense, random_weights
from tropism.nn.sets import Encoded, ItemFeatures, Modulation
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Axis

PAIR_RANK = 16
"""A pair's output is the product of two vectors of this length, one from each of its options."""


def with_length(x: Array, axis: int, length: int) -> Array:
    """Cut an axis to `length`, or pad it with zeros. In an export its own length is symbolic."""
    padding = [(0, 0)] * x.ndim
    known = isinstance(x.shape[axis], int)
    padding[axis] = 0, max(length - x.shape[axis], 0) if known else length
    return jax.lax.slice_in_dim(jnp.pad(x, padding), 0, length, axis=axis % x.ndim)


def option_widths(actions: ActionSpace, features: Any) -> dict[str, int]:
    """Return for each choice among items how many of its first options can exist in this batch.

    Heads cut the padded outputs to these widths, and XLA then never computes the padding.
    """
    widths = {}
    for leaf in actions.leaves:
        if leaf.single_choice and leaf.axes and (rows := leaf.axes[0]).target:
            count = features.sets[rows.target].present.shape[-1]
            if isinstance(count, int):
                widths[leaf.name] = (rows.extra + count) * (leaf.mask_size // rows.size)
    return widths


class OptionScorer(eqx.Module):
    """Computes outputs for each option along an axis. One that is no item has a learned vector."""

    options: Float[Array, "extra size"]
    hidden: Modulation
    output: Dense
    target: str | None = eqx.field(static=True)

    def __init__(self, axis: Axis, sizes: Sequence[int], gain: float, key: PRNGKeyArray) -> None:
        """`sizes` are those of the backbone's vector, of an item's, and of an option's outputs."""
        keys, (features, size, outputs) = randomness.split(key, 3), sizes
        self.options = random_weights(keys[0], (axis.extra, size), float(axis.extra > 0))
        self.hidden = Modulation(size, features, keys[1])
        self.output, self.target = Dense(size, outputs, gain=gain, key=keys[2]), axis.target

    def __call__(self, features: ItemFeatures) -> Encoded:
        batch, parts = features.vector.shape[:-1], []
        if extra := len(self.options):
            options = jnp.broadcast_to(self.options, (*batch, *self.options.shape))
            parts.append(Encoded(options, jnp.ones((*batch, extra), bool)))
        if self.target is not None:
            parts.append(features.sets[self.target])
        x, present = (jnp.concatenate(arrays, len(batch)) for arrays in zip(*parts, strict=True))
        return Encoded(self.output(self.hidden(x, features.vector)), present)


class Scorer(eqx.Module):
    """Computes the outputs of one leaf of the action (Vinyals et al. 2015). Absent items get 0."""

    rows: OptionScorer
    columns: OptionScorer | None
    """For a pair, the scorer of its second choice."""
    lengths: tuple[int, ...] = eqx.field(static=True)
    centered: bool = eqx.field(static=True)
    """Whether the mean over the options that exist is subtracted, as a dueling head needs."""

    def __call__(self, features: ItemFeatures) -> Float[Array, "*B outputs"]:
        x, present = self.rows(features)
        weight = present[..., None].astype(jnp.float32)
        if self.columns is not None:
            y, present = self.columns(features)
            x = x[..., -1:] + x[..., :-1] @ y.swapaxes(-1, -2) / math.sqrt(PAIR_RANK)
            weight = weight * present[..., None, :]
        if self.centered:
            count = jnp.maximum(weight.sum((-2, -1), keepdims=True), 1)
            x = x - (x * weight).sum((-2, -1), keepdims=True) / count
        x = x * weight
        for axis, length in enumerate(self.lengths, -2):
            x = with_length(x, axis, length)
        return x.reshape(*x.shape[:-2], -1)

    def affine(self, factor: Array, shift: Array) -> Self:
        """Scale all outputs by the first `factor`, and add the first `shift`."""
        size = len(self.rows.output.bias)
        added = shift[0] * (1.0 if self.columns is None else np.arange(size) == size - 1)
        output = self.rows.output.affine(factor[0], added)
        return eqx.tree_at(lambda scorer: scorer.rows.output, self, output)


class ItemOutput(eqx.Module):
    """Gives the outputs of a head's dense layer in their order, some of them by a `Scorer`."""

    dense: Dense
    """The layer for all other outputs."""
    scorers: dict[str, Scorer]
    pieces: tuple[tuple[str | None, int], ...] = eqx.field(static=True)
    """For each run of outputs, the leaf whose scorer gives it or else None, and its length."""

    def __init__(
        self,
        dense: Dense,
        actions: ActionSpace,
        slices: Sequence[slice],
        item_size: int,
        key: PRNGKeyArray,
        *,
        q_values: bool,
        dueling: bool,
    ) -> None:
        """Take the place of `dense`, in whose outputs the action's leaves have these `slices`."""
        widths = [piece.stop - piece.start for piece in slices]
        parts = list(zip(actions.leaves, widths, strict=True))
        names = [leaf.name if leaf.targets and width else None for leaf, width in parts]
        self.pieces = ((None, slices[0].start), *zip(names, widths, strict=True))
        features, gain = len(dense.weight), 0.1 if q_values else 0.0
        self.dense = Dense(features, len(self.dense_columns), gain=gain, key=key)
        self.scorers = {}
        for i, (leaf, width) in enumerate(parts):
            if not names[i]:
                continue
            keys, (first, *second) = randomness.split(randomness.fold(key, i)), leaf.axes
            outputs = 1 + PAIR_RANK if second else width // first.size
            rows = OptionScorer(first, (features, item_size, outputs), gain, keys[0])
            sizes = features, item_size, PAIR_RANK
            columns = OptionScorer(second[0], sizes, 1.0, keys[1]) if second else None
            lengths = tuple(axis.size for axis in leaf.axes)
            self.scorers[leaf.name] = Scorer(rows, columns, lengths, dueling and leaf.single_choice)

    @property
    def _places(self) -> list[tuple[str | None, slice]]:
        names, lengths = zip(*self.pieces, strict=True)
        return list(zip(names, consecutive(lengths), strict=True))

    @property
    def dense_columns(self) -> Any:
        """The indices of the outputs that `dense` gives."""
        return np.concatenate([np.r_[at] for name, at in self._places if name is None]).astype(int)

    def __call__(self, features: ItemFeatures) -> Float[Array, "*B outputs"]:
        plain, parts = self.dense(features.vector), []
        own = iter(consecutive(length for name, length in self.pieces if name is None))
        for name, _ in self.pieces:
            parts.append(plain[..., next(own)] if name is None else self.scorers[name](features))
        return jnp.concatenate(parts, -1)

    def affine(self, factor: Any, shift: Any) -> Self:
        """Do what `Dense.affine` does. All the outputs of a scorer must change alike."""
        width, columns = self._places[-1][1].stop, self.dense_columns
        factor, shift = (jnp.broadcast_to(x, width) for x in (factor, shift))
        scorers = {x: self.scorers[x].affine(factor[at], shift[at]) for x, at in self._places if x}
        layers = self.dense.affine(factor[columns], shift[columns]), scorers
        return eqx.tree_at(lambda output: (output.dense, output.scorers), self, layers)
