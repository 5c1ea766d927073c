"""A network with its inputs' statistics, and its loss on a batch of examples."""

import abc
import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from tropism.core.moments import mean
from tropism.core.types import AnyArray
from tropism.nn.backbone import Backbone
from tropism.nn.normalization import Normalizer
from tropism.nn.tree import Tree

Terms = dict[str, Array]


class Examples(NamedTuple):
    """`N` sequences, each from its start, padded to `T` steps. Without sequences, T is 1."""

    inputs: dict[str, Shaped[AnyArray, "N T ..."]]
    targets: Any
    """Arrays `[N, T, ...]` that only the loss reads."""
    valid: Bool[AnyArray, "N T"]

    def take(self, index: Any) -> Self:
        return jax.tree.map(lambda x: x[index], self)


class Loss(eqx.Module):
    @abc.abstractmethod
    def __call__(self, outputs: Float[Array, "*#B outputs"], targets: Any) -> Terms:
        """Return for each step the `loss` to minimise, the decision error `miss`, and any metrics.

        A tree's outputs have an axis over its leaves, and the targets then have size 1 on it.
        """


class Predictor(eqx.Module):
    normalizer: Normalizer
    backbone: Backbone
    output: Any
    """A dense layer, a tree, or another module whose results the loss can read."""

    @property
    def parameters(self) -> dict[str, Any]:
        return {"backbone": self.backbone, "output": self.output}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **parameters)

    def features(self, data: Examples, key: PRNGKeyArray | None = None) -> Float[Array, "N T size"]:
        """Run the normaliser and the backbone. Dropout is applied only if a key is given."""
        inputs, valid = jax.tree.map(lambda x: x.swapaxes(0, 1), (data.inputs, data.valid))
        carry = jnp.zeros((valid.shape[1], self.backbone.carry_size), jnp.float32)
        first = jnp.zeros_like(valid)
        _, features = self.backbone.unroll(carry, self.normalizer(inputs), first, valid, key)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), features)

    def objective(
        self, loss: Loss, examples: Examples, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], list[Array]]:
        """Return the mean training loss, and for a tree the mean probability of each node.

        A tree's loss is the sum of its leaves' losses, weighted by their path probabilities.
        """
        features, valid = self.features(examples, key), examples.valid
        if not isinstance(self.output, Tree):
            return mean(loss(self.output(features), examples.targets)["loss"], valid), []
        levels = self.output.reach_by_level(features)
        expected = (levels[-1] * leaf_losses(self.output, features, loss, examples)["loss"]).sum(-1)
        share = valid / jnp.maximum(valid.sum(), 1)
        return mean(expected, valid), [jnp.tensordot(share, level, 2) for level in levels]


def leaf_losses(tree: Tree, features: Array, loss: Loss, examples: Examples) -> Terms:
    """Return the `[N, T, leaves]` loss terms that each step would have at each leaf."""
    return loss(tree.leaves(features), jax.tree.map(lambda x: x[:, :, None], examples.targets))
