"""The inputs and outputs of an exported policy, which docs/export.md lists."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tropism.policy.actor import Actor
from tropism.policy.export.precision import narrow_dtype
from tropism.policy.export.tables import TableInputs
from tropism.spaces import masks
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import MASK_KEY


class Signature:
    """The inputs and outputs of an exported policy, and how its masks are assembled."""

    def __init__(self, actor: Actor, masked: Collection[str], *, noisy: bool, narrow: bool) -> None:
        """With `narrow`, types have at most 32 bits if they can. Else they are the spaces'."""
        self.actor, self.space, self.actions = actor, actor.normalizer.space, actor.actions
        self.masked, self._narrow = masked, narrow
        self.leaves = [leaf for leaf in self.space.given if not leaf.tables]
        """The fields of a fixed size, each of which is one input."""
        parts = actor.normalizer.parts
        self.scalings = {x.name: part.scaling(x) for part in parts for x in part.space.plain}
        """By the name of a field, its scaling or None. In a set it is that of each item."""
        shared = self.space, self.actions, self.dtype, np.int32 if narrow else np.int64
        self.tables = [TableInputs(table, *shared) for table in self.space.tables.values()]
        self._fixed_counts = {x.name: x.count for x in self.space.fixed_sets}
        self.carry_size = actor.carry_size if noisy else actor.state_size
        self.noise_size = actor.noise_size if noisy else 0
        zeros = self.space.zeros()
        observed = jax.eval_shape(self.observed_masks, [zeros[x.name] for x in self.leaves])
        self.mask_inputs = {
            leaf.name: (MASK_KEY + leaf.name.removeprefix(self.actions.name), leaf.mask_size)
            for leaf in self.actions.leaves
            if leaf.name in masked and leaf.name not in observed
        }

    def dtype(self, leaf: Leaf) -> np.dtype[Any]:
        """Return the dtype of a field's input, or of the output for a part of the action."""
        if not self._narrow:
            return leaf.dtype
        is_action = leaf.name not in self.scalings
        return narrow_dtype(leaf, self.scalings.get(leaf.name), is_action=is_action)

    def needs_64_bits(self, leaf: Leaf) -> bool:
        """Return whether a leaf's values are converted in 64 bits."""
        if self._narrow:
            return self.dtype(leaf).itemsize == 8
        return leaf.dtype.name not in ("float16", "float32")

    def observed_masks(self, fields: list[Any], xp: Any = jnp) -> dict[str, Any]:
        """Return the masks that are fields of the observation, and so need no separate input."""
        by_leaf = dict(zip(self.leaves, fields, strict=True))
        observation = self.space.join(map(by_leaf.get, self.space.leaves))
        mask = masks.find_mask(observation, None) if self.space.nested else None
        return masks.split_mask(self.actions, mask, xp, self._fixed_counts)

    def joint_mask(self, parts: dict[str, Any], counts: dict[str, Any], xp: Any) -> tuple[Any, Any]:
        """Return the mask of the whole action, and whether it left every leaf an option."""
        mask = masks.join_mask(self.actions, parts, xp)
        if not self.actions.pointers:
            return masks.without_dead_ends(self.actions, mask, xp)
        exists = masks.existing_options(self.actions, self._fixed_counts | counts, xp)
        mask, legal = masks.without_dead_ends(self.actions, mask & exists, xp)
        return masks.without_dead_ends(self.actions, mask & exists, xp)[0], legal
