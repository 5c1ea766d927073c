"""The inputs and outputs of an exported policy, which docs/export.md lists."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from tropism.policy.actor import Actor
from tropism.spaces import masks
from tropism.spaces.space import MASK_KEY


class Signature:
    """The inputs and outputs of an exported policy, and how its masks are assembled."""

    def __init__(self, actor: Actor, masked: Collection[str], noisy: bool, valid: bool) -> None:
        self.actor, self.space, self.actions = actor, actor.normalizer.space, actor.actions
        self.masked, self.valid = masked, valid
        self.means = {x.name: actor.normalizer.input_scaling(x).mean for x in self.space.leaves}
        self.carry_size = actor.carry_size if noisy else actor.backbone.carry_size
        self.noise_size = actor.noise_size if noisy else 0
        observed = jax.eval_shape(self.observed_masks, list(self.space.zeros().values()))
        self.mask_inputs = {
            leaf.name: (MASK_KEY + leaf.name.removeprefix(self.actions.name), leaf.mask_size)
            for leaf in self.actions.leaves
            if leaf.name in masked and leaf.name not in observed
        }

    def observed_masks(self, fields: list[Any], xp: Any = jnp) -> dict[str, Any]:
        """Return the masks that are fields of the observation, and so need no separate input."""
        mask = masks.find_mask(self.space.join(fields), None) if self.space.nested else None
        return masks.split_mask(self.actions, mask, xp)

    def joint_mask(self, parts: dict[str, Any], xp: Any) -> tuple[Any, Any]:
        """Return the mask of the whole action, and whether it left every leaf an option."""
        return masks.without_dead_ends(self.actions, masks.join_mask(self.actions, parts, xp), xp)
