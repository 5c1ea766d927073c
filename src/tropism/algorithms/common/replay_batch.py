"""The batch that one off-policy gradient step learns from."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tropism.core.moments import mean
from tropism.core.types import Scalar
from tropism.data.sample import SequenceSample
from tropism.nn.backbone import Backbone, reset_carry
from tropism.nn.normalization import Normalizer
from tropism.nn.q_head import ActionBranches, BranchValues

Selector = Callable[[Any], Any]
"""A function that selects slots from arrays that span a sample's whole window."""


class ReplayBatch(eqx.Module):
    """Sequences drawn from the replay, with scaled rewards and importance weights."""

    sample: SequenceSample
    stored_carries: dict[str, Float[Array, "N carry"]]
    """Each network's carry at the start of the window, by the names in `carry_sizes`."""
    weight: Float[Array, " N"]
    """The importance weights, which undo the bias of prioritised replay."""
    number: Int[Array, ""]
    """The number of gradient steps so far, including this one."""
    sensitivity: Scalar = 0.0
    """About 1 over the size of ordinary rewards if large penalties dominate them, and else 0."""
    offset: Scalar = 0.0
    """The amount by which a constant subtracted from the rewards lowers a typical scaled value."""
    ends_early: Bool[Array, ""] | bool = True
    """Whether an episode has terminated in fewer steps than another one took."""

    def mean(self, x: Float[Array, "L N"]) -> Float[Array, ""]:
        return mean(self.weight * x, self.sample.valid)

    def relevance(self, branches: ActionBranches, values: BranchValues) -> Float[Array, "L N"]:
        """Return a weight for each TD error, which is small for an action far from the best.

        The size and noise of a penalty that the policy avoids then do not hide the ordinary
        rewards. The weight does not depend on the step's outcome, so it biases no value.
        """
        sample, values = self.sample, jax.lax.stop_gradient(values)
        regret = branches.regret(values, sample.action, sample.current(sample.slots.mask))
        return 1 / (1 + (self.sensitivity * regret) ** 2)

    def carries(self, name: str, unroll: Callable[[Array, Selector], Array]) -> Array:
        """Return a network's carry before each step. `unroll` gives the carries after slots."""
        sample, start = self.sample, self._burn_in(name, unroll)
        before = jnp.concatenate([start[None], unroll(start, sample.current)[:-1]])
        return reset_carry(before, sample.current(sample.slots.first))

    def backbone_carries(self, name: str, backbone: Backbone, normalizer: Normalizer) -> Array:
        return self.carries(name, lambda *args: self._unroll(backbone, normalizer, None, *args)[0])

    def features(
        self,
        backbone: Backbone,
        normalizer: Normalizer,
        name: str = "actor",
        key: PRNGKeyArray | None = None,
        selectors: tuple[Selector, ...] = (),
    ) -> list[Array]:
        """Return the features of the steps and of their bootstrap slots, or of `selectors`.

        Dropout is on if a key is given.
        """
        sample = self.sample
        selectors = selectors or (sample.current, sample.bootstrap)
        unroll = functools.partial(self._unroll, backbone, normalizer, key)
        carry = self._burn_in(name, lambda *args: unroll(*args)[0])
        if not backbone.carry_size:  # Then only the slots that are used need computing.
            return [unroll(carry, select)[1] for select in selectors]
        _, features = unroll(carry, _slice_selector(slice(sample.burn_in, None)))
        features = jax.tree.map(
            lambda x: jnp.pad(x, [(sample.burn_in, 0)] + [(0, 0)] * (x.ndim - 1)), features
        )
        return [select(features) for select in selectors]

    def _unroll(
        self, backbone: Backbone, normalizer: Normalizer, key: Any, carry: Array, select: Selector
    ) -> tuple[Array, Array]:
        slots = self.sample.slots
        observation, first, exists = select((slots.observation, slots.first, self.sample.exists))
        return backbone.unroll(carry, normalizer(observation), first, exists, key)

    def _burn_in(self, name: str, unroll: Callable[[Array, Selector], Array]) -> Array:
        carry, steps = self.stored_carries[name], self.sample.burn_in
        if not (steps and carry.size):
            return carry
        return jax.lax.stop_gradient(unroll(carry, _slice_selector(slice(steps)))[-1])


def _slice_selector(part: slice) -> Selector:
    return lambda window: jax.tree.map(lambda x: x[part], window)
