"""What shapes a tree's gates while it is fitted, beside the loss."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core.types import HostArray, Scalar
from tropism.nn.tree import Tree

_BALANCED, _FADE = 0.5, 4
"""Balance ends at this share of training, after fading for the inverse of the second."""


class TreePenalties(NamedTuple):
    """The weights of the two penalties, and the gates' beta at the start and at the end."""

    balance: Scalar
    sparsity: Scalar
    first_beta: Scalar
    last_beta: Scalar

    def at(self, tree: Tree, done: Array) -> Tree:
        """Soft gates can find their places, and hard ones act as the rules say."""
        return tree.replace(beta=self.first_beta * (self.last_beta / self.first_beta) ** done)


def _fading(gates: int) -> HostArray:
    """2 to the power of minus each gate's depth."""
    return np.exp2(-np.floor(np.log2(1 + np.arange(gates))), dtype=np.float32)


class Traffic(NamedTuple):
    """Running means of the probability of reaching each gate, and of leaving it by yes.

    A gate at depth d sees about one example in 2^d, so its window is 2^d minibatches.
    """

    arrived: Float[Array, " gates"]
    yes: Float[Array, " gates"]

    @classmethod
    def initial(cls, tree: Tree) -> Self:
        return cls(jnp.zeros_like(tree.bias), jnp.zeros_like(tree.bias))

    def update(self, reach: list[Array]) -> Self:
        """`reach` is a minibatch's mean of `Tree.levels`."""
        yes = [level[len(level) // 2 :] for level in reach[1:]]
        latest, rate = map(jnp.concatenate, (reach[:-1], yes)), _fading(len(self.yes))
        return type(self)(
            *(old + rate * (new - old) for old, new in zip(self, latest, strict=True))
        )


def penalty(tree: Tree, traffic: Traffic, shaping: TreePenalties, done: Scalar) -> Float[Array, ""]:
    """The sum over the gates that are not pruned of

        -balance 2^-depth (log a + log(1 - a)) / 2  +  sparsity 2^-depth |w|_1 / |w|_2

    where a is the share of the gate's traffic that goes to yes. The second term counts a gate's
    terms, roughly, and does not depend on its sharpness. The first fades out as training is `done`,
    so that a gate can in the end single out a rare case.
    """
    share = ((traffic.yes + 1e-9) / (traffic.arrived + 2e-9)).clip(1e-6, 1 - 1e-6)
    imbalance = -(jnp.log(share) + jnp.log1p(-share)) / 2
    weight = jnp.where(tree.terms, tree.weight, 0.0)
    spread = abs(weight).sum(0) / jnp.sqrt((weight**2).sum(0) + 1e-12)
    balance = shaping.balance * jnp.clip(_FADE * (_BALANCED - done), 0, 1)
    each = balance * imbalance + shaping.sparsity * spread
    return jnp.where(tree.forced == 0, _fading(len(share)) * each, 0.0).sum()
