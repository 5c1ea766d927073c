"""The balance and sparsity penalties on a tree's gates."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core.types import HostArray, Scalar
from tropism.nn.tree import Tree

_BALANCE_END, _BALANCE_SLOPE = 0.5, 4
"""The balance penalty decays linearly with this slope, to reach 0 at this share of training."""


class TreePenalties(NamedTuple):
    """The weights of the two penalties, and the gates' beta at the start and at the end."""

    balance: Scalar
    sparsity: Scalar
    first_beta: Scalar
    last_beta: Scalar

    def anneal(self, tree: Tree, progress: Array) -> Tree:
        """Set the tree's beta. Soft gates train well, and hard ones match the extracted rules."""
        return tree.replace(beta=self.first_beta * (self.last_beta / self.first_beta) ** progress)


def _depth_weights(gates: int) -> HostArray:
    """Return `2 ** -depth` for each gate."""
    return np.exp2(-np.floor(np.log2(1 + np.arange(gates))), dtype=np.float32)


class Traffic(NamedTuple):
    """Running means of the probability of reaching each gate, and of then taking its yes branch.

    A gate at depth d receives about one example in 2^d, so its window is 2^d minibatches.
    """

    arrived: Float[Array, " gates"]
    yes: Float[Array, " gates"]

    @classmethod
    def initial(cls, tree: Tree) -> Self:
        return cls(jnp.zeros_like(tree.bias), jnp.zeros_like(tree.bias))

    def update(self, reach: list[Array]) -> Self:
        """Update the means with `reach`, a minibatch's mean of `Tree.reach_by_level`."""
        yes = [level[len(level) // 2 :] for level in reach[1:]]
        latest, rate = map(jnp.concatenate, (reach[:-1], yes)), _depth_weights(len(self.yes))
        means = (old + rate * (new - old) for old, new in zip(self, latest, strict=True))
        return type(self)(*means)


def penalty(tree: Tree, traffic: Traffic, penalties: TreePenalties, progress: Scalar) -> Array:
    """Return the total penalty of the gates that are not pruned.

    Each adds `-balance 2^-depth (log a + log(1 - a)) / 2 + sparsity 2^-depth |w|_1 / |w|_2`, where
    `a` is the share of its examples that go to yes. The second term roughly counts the gate's
    inputs, whatever its sharpness. The first decays to 0 with the training `progress`, so that a
    gate can finally isolate a rare case.
    """
    share = ((traffic.yes + 1e-9) / (traffic.arrived + 2e-9)).clip(1e-6, 1 - 1e-6)
    imbalance = -(jnp.log(share) + jnp.log1p(-share)) / 2
    weight = jnp.where(tree.terms, tree.weight, 0.0)
    spread = abs(weight).sum(0) / jnp.sqrt((weight**2).sum(0) + 1e-12)
    balance = penalties.balance * jnp.clip(_BALANCE_SLOPE * (_BALANCE_END - progress), 0, 1)
    per_gate = balance * imbalance + penalties.sparsity * spread
    return jnp.where(tree.forced == 0, _depth_weights(len(share)) * per_gate, 0.0).sum()
