"""How networks read and produce each kind of leaf. `network_for` finds the class for a leaf."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from tropism.core.types import AnyArray, HostArray
from tropism.nn import distributions
from tropism.nn.convolution import ImageEncoder
from tropism.nn.distributions import Distribution
from tropism.spaces.box import BoxLeaf, CodeLeaf
from tropism.spaces.discrete import BinaryLeaf, DiscreteLeaf
from tropism.spaces.leaf import Leaf
from tropism.spaces.pointers import ItemBoxLeaf
from tropism.utils.errors import TropismError


class LeafNetwork:
    """The parts of a network that depend on the kind of a leaf. It holds no parameters.

    A leaf that is only observed needs the members up to `relaxed_input`, and one that is only
    in actions needs those after it. A learned model needs both, since it predicts observations.
    """

    fixed_scale = 1.0
    """The divisor that `to_input` applies to a value that has no `scaling`."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf

    @property
    def input_sizes(self) -> Sequence[int]:
        """The number of inputs that each element gives."""
        return [1] * self.leaf.size

    @property
    def input_labels(self) -> list[tuple[Any, Any]]:
        """For each input, its element's index and its meaning, which `transfer` matches."""
        pairs = zip(np.ndindex(self.leaf.shape), self._input_roles(), strict=True)
        return [(index, (type(self), role)) for index, roles in pairs for role in roles]

    def _input_roles(self) -> Sequence[Sequence[Any]]:
        return [range(size) for size in self.input_sizes]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the inputs, for a leaf that is `packable`."""
        return self.leaf.shape

    def to_input(self, stored: Array, scaling: Any) -> Array:
        """Convert stored observations, with any batch axes, to floats of about unit scale."""
        return stored.astype(jnp.float32)

    def make_encoder(self, key: PRNGKeyArray) -> Any:
        """Make a module from a batch of inputs to features. With None, the inputs are flattened."""
        return None

    def relaxed_input(self, distribution: Any, sample: Array) -> tuple[Array, Array]:
        """Return a predicted discrete observation as inputs: its probabilities, and the sample."""
        raise NotImplementedError

    @property
    def output_size(self) -> int:
        """The number of outputs for one parameter of the leaf's distribution."""
        return self.leaf.mask_size or self.leaf.size

    def distribution(self, x: Array, mask: Array, family: str, log_std: Any) -> Distribution:
        """Make the policy's distribution from the outputs `x`. `log_std` may be a parameter."""
        raise TropismError(f"{self.leaf.name} is {self.leaf.space}, which cannot be an action.")

    def uniform(self, mask: Array, bins: int | None) -> Distribution:
        """Make the uniform distribution over the legal actions."""
        return self.distribution(jnp.zeros(mask.shape, jnp.float32), mask, "", None)

    def prior_outputs(self, actions: HostArray) -> HostArray | None:
        """Return logits halfway between the frequencies in `actions` and uniform, if discrete."""
        return None

    def legal_options(self, mask: Array, bins: int | None) -> Bool[Array, "*B elements options"]:
        """Flag the legal options of each element, for a head of Q-values."""
        raise NotImplementedError

    def option_to_action(self, index: Array, count: int) -> Array:
        return index

    def action_to_option(self, action: Array, count: int) -> Array:
        return action


class BoxNetwork(LeafNetwork):
    """Reads standardised values or images, and outputs a Gaussian or a Beta distribution."""

    def __init__(self, leaf: BoxLeaf) -> None:
        super().__init__(leaf)
        self.fixed_scale = 255 if leaf.image_axis is not None and leaf.dtype == np.uint8 else 1

    def make_encoder(self, key: PRNGKeyArray) -> ImageEncoder | None:
        return None if self.leaf.image_axis is None else ImageEncoder(self.leaf, key)

    def to_input(self, stored: Array, scaling: Any) -> Array:
        x, remainder = self.leaf.parts(stored)
        if scaling is not None:
            return scaling(x, remainder)
        return x if self.fixed_scale == 1 else x / self.fixed_scale

    def distribution(self, x: Array, mask: Array, family: str, log_std: Any) -> Distribution:
        if family == "beta":
            # Starts as Beta(2, 2), and grows fast enough to become as narrow as a Gaussian can.
            concentrations = 1 + jax.nn.softplus(x + math.log(math.e - 1)) ** 2
            return distributions.Beta(*jnp.split(concentrations, 2, -1))
        if log_std is None:
            x, log_std = jnp.split(x, 2, -1)
            log_std = log_std.clip(-10.0, 2.0)
        else:
            log_std = jnp.broadcast_to(log_std.clip(-20.0, 20.0), x.shape)
        gaussian = distributions.Gaussian(x, log_std)
        return distributions.SquashedGaussian(gaussian) if family == "squashed" else gaussian

    def uniform(self, mask: Array, bins: int | None) -> Distribution:
        zeros = jnp.zeros((*mask.shape[:-1], self.leaf.size), jnp.float32)
        return distributions.Uniform(zeros, bins)

    def legal_options(self, mask: Array, bins: int | None) -> AnyArray:
        return np.ones((self.leaf.size, bins or 0), bool)

    def option_to_action(self, index: Array, count: int) -> Array:
        return index * (2 / (count - 1)) - 1

    def action_to_option(self, action: Array, count: int) -> Array:
        return ((action.clip(-1, 1) + 1) * (count - 1) / 2).round()


class ItemBoxNetwork(BoxNetwork):
    """Outputs the same kind of distribution for each item that is present."""

    @property
    def output_size(self) -> int:
        return self.leaf.size

    def distribution(self, x: Array, mask: Array, family: str, log_std: Any) -> Distribution:
        by_item = x.reshape(*x.shape[:-1], self.leaf.mask_size, -1)
        return distributions.PerItem(super().distribution(by_item, mask, family, log_std), mask)

    def uniform(self, mask: Array, bins: int | None) -> Distribution:
        zeros = jnp.zeros((*mask.shape, self.leaf.size // self.leaf.mask_size), jnp.float32)
        return distributions.PerItem(distributions.Uniform(zeros, bins), mask)


class CodeNetwork(LeafNetwork):
    """Reads each code's binary digits. Unlike one-hot vectors, they stay few for any range."""

    @property
    def input_sizes(self) -> Sequence[int]:
        return [self.leaf.bits] * self.leaf.size

    @property
    def input_labels(self) -> list[tuple[Any, Any]]:
        return sorted(super().input_labels, key=lambda label: label[1][1])  # Digit by digit.

    def to_input(self, stored: Array, scaling: Any) -> Array:
        batch = stored.shape[: stored.ndim - len(self.leaf.shape)]
        codes = stored.astype(jnp.float32).reshape(*batch, 1, self.leaf.size)
        shifted = jnp.floor(codes * 0.5 ** np.arange(self.leaf.bits, dtype=np.float32)[:, None])
        return shifted - 2 * jnp.floor(shifted * 0.5)


class DiscreteNetwork(LeafNetwork):
    """Reads one-hot vectors, and outputs a categorical distribution for each element."""

    @property
    def input_sizes(self) -> Sequence[int]:
        return self.leaf.option_counts().tolist()

    def _input_roles(self) -> Sequence[Sequence[Any]]:
        return [self.leaf.labels] if self.leaf.labels else self.leaf.option_values()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.leaf.mask_size,)

    def to_input(self, stored: Array, scaling: Any) -> Array:
        leaf, counts = self.leaf, self.input_sizes
        x = stored.reshape(*stored.shape[: stored.ndim - len(leaf.shape)], leaf.size)
        options = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        if leaf.size > 1:
            x = x[..., np.repeat(np.arange(leaf.size), counts)]
        return (x == options).astype(jnp.float32)

    def relaxed_input(self, distribution: Any, sample: Array) -> tuple[Array, Array]:
        options = np.arange(self.leaf.counts.max())
        exists = np.flatnonzero(options < self.leaf.counts.reshape(-1, 1))
        soft, hard = distribution.probabilities, (sample[..., None] == options).astype(jnp.float32)
        return soft.reshape(len(soft), -1)[:, exists], hard.reshape(len(hard), -1)[:, exists]

    def distribution(self, x: Array, mask: Array, family: str, log_std: Any) -> Distribution:
        logits = option_table(self.leaf.option_counts(), x, 0.0)
        kind = distributions.Pointer if self.leaf.targets else distributions.Categorical
        return kind(logits, self.legal_options(mask, None))

    def prior_outputs(self, actions: HostArray) -> HostArray:
        columns = zip(actions.T.astype(int), self.leaf.option_counts(), strict=True)
        shares = [np.bincount(x, minlength=count) / len(x) + 1 / count for x, count in columns]
        return np.log(np.concatenate(shares))

    def legal_options(self, mask: Array, bins: int | None) -> Array:
        return option_table(self.leaf.option_counts(), mask, False)


class BinaryNetwork(LeafNetwork):
    """Reads zeros and ones, and outputs a Bernoulli distribution for each element."""

    def relaxed_input(self, distribution: Any, sample: Array) -> tuple[Array, Array]:
        return distribution.probabilities[..., 1], sample

    def distribution(self, x: Array, mask: Array, family: str, log_std: Any) -> Distribution:
        return distributions.Bernoulli(x, mask)

    def prior_outputs(self, actions: HostArray) -> HostArray:
        return np.log((0.5 + actions.mean(0)) / (1.5 - actions.mean(0)))

    def legal_options(self, mask: Array, bins: int | None) -> Array:
        return mask[..., None] | np.array([True, False])


LEAF_NETWORKS: dict[type[Leaf], type[LeafNetwork]] = {
    BoxLeaf: BoxNetwork,
    ItemBoxLeaf: ItemBoxNetwork,
    CodeLeaf: CodeNetwork,
    DiscreteLeaf: DiscreteNetwork,
    BinaryLeaf: BinaryNetwork,
}


def network_for(leaf: Leaf) -> LeafNetwork:
    for base in type(leaf).__mro__:
        if base in LEAF_NETWORKS:
            return LEAF_NETWORKS[base](leaf)
    raise NotImplementedError(f"{type(leaf).__name__} needs an entry in LEAF_NETWORKS.")


def option_table(counts: HostArray, x: Array, fill: float | bool) -> Array:
    """Reshape `[..., options]` to `[..., elements, most options]`, padding the shorter rows."""
    widest = counts.max()
    if (counts == widest).all():
        return x.reshape(*x.shape[:-1], len(counts), widest)
    exists = np.arange(widest) < counts[:, None]
    index = (counts.cumsum() - counts)[:, None] + np.arange(widest)
    return jnp.where(exists, x[..., np.where(exists, index, 0)], fill)
