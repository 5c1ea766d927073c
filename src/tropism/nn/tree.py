"""A soft decision tree (Frosst and Hinton 2017) that replaces a network's last layer."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tropism.core.types import AnyArray
from tropism.nn.layers import random_weights

BETA, GATE_NORM, LEAF_GAIN = 10.0, 0.15, 4.0
"""Scales at which a network's learning rate suits a tree, whose few weights must grow large."""

_RECENT_VISITS = 2**16


def _product(x: Array, y: Array) -> Array:
    """Multiply in full float32, on a GPU too, so that the tree branches as its rules state."""
    return jnp.tensordot(x, y, 1, precision="highest")


def children(node: int) -> tuple[int, int]:
    """Return a gate's children for no and for yes. The root is 0, and the leaves follow the gates.

    A level lists all its no-children and then all its yes-children, so it is one concatenation.
    """
    width = 1 << ((node + 1).bit_length() - 1)
    return node + width, node + 2 * width


def skip_pruned(forced: AnyArray, node: int) -> int:
    """Follow pruned gates from `node`, and return the first leaf or unpruned gate."""
    while node < len(forced) and forced[node]:
        node = children(node)[int(forced[node] > 0)]
    return node


def _route(yes: Float[Array, "*B gates"]) -> list[Array]:
    """Return the probability of reaching each node, by level, given each gate's chance of yes."""
    levels = [jnp.ones((*yes.shape[:-1], 1), yes.dtype)]
    while (width := levels[-1].shape[-1]) <= yes.shape[-1]:
        onward = levels[-1] * yes[..., width - 1 : 2 * width - 1]
        levels.append(jnp.concatenate([levels[-1] - onward, onward], -1))
    return levels


class Tree(eqx.Module):
    """A tree whose gate i takes its yes branch with probability sigmoid(beta (w_i.x + b_i)).

    Calling it gives the outputs of the most probable leaf: the one reached by taking the more
    probable branch at each gate, which is what its rules describe.
    """

    weight: Float[Array, "inputs gates"]
    bias: Float[Array, " gates"]
    beta: Float[Array, ""]
    terms: Bool[Array, "inputs gates"]
    """False where a weight has been dropped for sparsity."""
    forced: Int[Array, " gates"]
    """At a pruned gate, -1 or 1 for always no or always yes. Elsewhere 0."""
    leaf_bias: Float[Array, "leaves outputs"]
    leaf_weight: Float[Array, "inputs leaves outputs"] | None
    visits: Int[Array, " leaves"]
    """How often each leaf has recently been the most probable."""

    @classmethod
    def initial(
        cls, inputs: int, outputs: int, depth: int, linear: bool, cap: int | None, key: PRNGKeyArray
    ) -> Self:
        """Create an untrained tree. With `cap`, only that many leaves are reachable."""
        leaves = 2**depth
        free = np.arange(leaves - 1) < (cap or leaves) - 1  # The gates nearest to the root.
        return cls(
            weight=random_weights(key, (inputs, leaves - 1), GATE_NORM / inputs**0.5),
            bias=jnp.zeros(leaves - 1, jnp.float32),
            beta=jnp.full((), BETA, jnp.float32),
            terms=jnp.ones((inputs, leaves - 1), bool),
            forced=jnp.asarray(np.where(free, 0, -1).astype(np.int8)),
            leaf_bias=jnp.zeros((leaves, outputs), jnp.float32),
            leaf_weight=jnp.zeros((inputs, leaves, outputs), jnp.float32) if linear else None,
            visits=jnp.zeros(leaves, jnp.int32),
        )

    def replace(self, **changes: AnyArray) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def depth(self) -> int:
        return len(self.bias).bit_length()

    def _margins(self, x: Float[Array, "*B inputs"]) -> Float[Array, "*B gates"]:
        free = self.forced == 0
        bias = jnp.where(free, self.bias, 1e3 * self.forced)
        return _product(x, jnp.where(self.terms & free, self.weight, 0.0)) + bias

    def reach_by_level(self, x: Float[Array, "*B inputs"]) -> list[Array]:
        """Return the probability of reaching each node, by level. The last level is the leaves."""
        return _route(jax.nn.sigmoid(jax.lax.stop_gradient(self.beta) * self._margins(x)))

    def leaf_one_hot(self, x: Float[Array, "*B inputs"]) -> Float[Array, "*B leaves"]:
        """Return a one-hot vector for the most probable leaf."""
        return _route((self._margins(x) > 0).astype(jnp.float32))[-1]

    def leaves(self, x: Float[Array, "*B inputs"]) -> Float[Array, "*#B leaves outputs"]:
        """Return every leaf's outputs. Constant leaves have no batch axes."""
        if self.leaf_weight is None:
            return LEAF_GAIN * self.leaf_bias
        return LEAF_GAIN * (self.leaf_bias + _product(x, self.leaf_weight))

    def __call__(self, x: Float[Array, "*B inputs"]) -> Float[Array, "*B outputs"]:
        """Return the most probable leaf's outputs. The gates get the soft mixture's gradient."""
        chosen = _straight_through(self.leaf_one_hot(x), self.reach_by_level(x)[-1])
        if self.leaf_weight is None:
            return _product(chosen, self.leaves(x))
        return (chosen[..., None] * self.leaves(x)).sum(-2)

    def count_visits(self, x: Float[Array, "T B inputs"], valid: Bool[Array, "T B"]) -> Self:
        """Add a batch's leaf visits, halving the old counts if they exceed `_RECENT_VISITS`."""
        earlier = self.visits >> (self.visits.sum() > _RECENT_VISITS)
        counts = (self.leaf_one_hot(x) * valid[..., None]).sum((0, 1))
        return self.replace(visits=earlier + counts.astype(jnp.int32))


@jax.custom_jvp
def _straight_through(hard: Array, soft: Array) -> Array:
    return hard


_straight_through.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
