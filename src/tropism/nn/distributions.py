"""Distributions over the action vector and its parts.

Each covers `size` elements along the last axis; earlier axes are a batch. Sampling is a pure
function of `noise`, uniform between 0 and 1, so that acting needs no random number generator.
"""

import abc
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, digamma
from jaxtyping import Array, Bool, Float

MASKED_LOGIT = -1e9
"""The logit of an illegal option. Minus infinity would make the entropy's gradient NaN."""

_EDGE = 1 - 1e-6
"""Actions are clipped to this magnitude before a density on -1..1 is evaluated."""


def standard_normal(noise: Float[Array, "*B twice"]) -> Float[Array, "*B size"]:
    """Convert pairs of uniform numbers to standard normal ones by the Box-Muller transform."""
    radius, angle = jnp.split(noise, 2, axis=-1)
    return jnp.sqrt(-2 * jnp.log(radius)) * jnp.cos(2 * jnp.pi * angle)


class Distribution(eqx.Module):
    discrete: ClassVar[bool] = False
    """Whether it has `probabilities`, `legal_counts` and `uniform` for each element's options."""

    @property
    def size(self) -> int:
        """The length of a sample. By default it is the last axis of the first parameter."""
        return jax.tree.leaves(self)[0].shape[-1]

    @property
    def noise_size(self) -> int:
        """The number of uniform values that one sample uses. By default, one for each element."""
        return self.size

    @property
    def active_size(self) -> Float[Array, "*B"] | int:
        """The number of elements that count towards its density."""
        return self.size

    @abc.abstractmethod
    def sample(self, noise: Float[Array, "*B noise"]) -> Float[Array, "*B size"]: ...

    @abc.abstractmethod
    def mode(self) -> Float[Array, "*B size"]:
        """Return the action that a deterministic policy takes."""

    @abc.abstractmethod
    def log_prob(self, action: Float[Array, "*B size"]) -> Float[Array, "*B"]: ...

    @abc.abstractmethod
    def entropy(self) -> Float[Array, "*B"]: ...

    @abc.abstractmethod
    def kl(self, other: Self) -> Float[Array, "*B"]:
        """Return the divergence KL(self || other)."""

    def probabilities_by_leaf(self) -> dict[str, Float[Array, "*B size options"]]:
        """Return the probabilities of the options of each discrete leaf of the action."""
        return {}


class Categorical(Distribution):
    """`size` independent categorical distributions, each over its legal options."""

    discrete: ClassVar[bool] = True

    logits: Float[Array, "*B size options"]
    legal: Bool[Array, "*B size options"]

    @property
    def size(self) -> int:
        return self.logits.shape[-2]

    @property
    def noise_size(self) -> int:
        return math.prod(self.logits.shape[-2:])

    @property
    def log_probs(self) -> Float[Array, "*B size options"]:
        return jax.nn.log_softmax(jnp.where(self.legal, self.logits, MASKED_LOGIT))

    def sample(self, noise: Array) -> Array:
        negative_gumbel = jnp.log(-jnp.log(noise)).reshape(*noise.shape[:-1], self.size, -1)
        return self._legal_argmax(self.logits - negative_gumbel)

    def mode(self) -> Array:
        return self._legal_argmax(self.logits)

    @property
    def probabilities(self) -> Float[Array, "*B size options"]:
        return jnp.exp(self.log_probs)

    @property
    def legal_counts(self) -> Array:
        return self.legal.sum(-1)

    @property
    def uniform(self) -> Self:
        """The distribution in which all legal options are equally likely."""
        return type(self)(jnp.zeros_like(self.logits), self.legal)

    def _legal_argmax(self, scores: Array) -> Array:
        # MASKED_LOGIT would not do here: diverged logits can fall below any finite value.
        return jnp.where(self.legal, scores, -jnp.inf).argmax(-1).astype(jnp.float32)

    def log_prob(self, action: Array) -> Array:
        chosen = action[..., None] == np.arange(self.logits.shape[-1], dtype=np.float32)
        return jnp.where(chosen, self.log_probs, 0.0).sum((-2, -1))

    def entropy(self) -> Array:
        log_probs = self.log_probs
        return -(jnp.exp(log_probs) * log_probs).sum((-2, -1))

    def kl(self, other: Self) -> Array:
        log_probs = self.log_probs
        return (jnp.exp(log_probs) * (log_probs - other.log_probs)).sum((-2, -1))


class Pointer(Categorical):
    """One choice among items, of which only the first options are given. The rest are illegal.

    A sample takes one noise value, so no cost depends on the size of the action space.
    """

    @property
    def noise_size(self) -> int:
        return 1

    def sample(self, noise: Array) -> Array:
        logits = jnp.where(self.legal, self.logits, -jnp.inf)
        total = jnp.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1)
        threshold = noise[..., None] * jnp.where(self.legal, total, 0.0).max(-1, keepdims=True)
        return self._legal_argmax((total >= threshold).astype(jnp.float32))


class Bernoulli(Distribution):
    """Independent binary elements. A masked element is always 0."""

    discrete: ClassVar[bool] = True

    logits: Float[Array, "*B size"]

    def __init__(self, logits: Array, legal: Array) -> None:
        self.logits = jnp.where(legal, logits, MASKED_LOGIT)

    @property
    def probabilities(self) -> Float[Array, "*B size 2"]:
        return jax.nn.sigmoid(jnp.stack([-self.logits, self.logits], -1))

    @property
    def legal_counts(self) -> Array:
        return 1 + (self.logits > MASKED_LOGIT)

    @property
    def uniform(self) -> Self:
        return type(self)(jnp.zeros_like(self.logits), self.logits > MASKED_LOGIT)

    def sample(self, noise: Array) -> Array:
        return (noise < jax.nn.sigmoid(self.logits)).astype(jnp.float32)

    def mode(self) -> Array:
        return (self.logits > 0).astype(jnp.float32)

    def log_prob(self, action: Array) -> Array:
        """Return the log-probability, or its expectation if `action` holds probabilities."""
        on, off = jax.nn.log_sigmoid(self.logits), jax.nn.log_sigmoid(-self.logits)
        return (action * on + (1 - action) * off).sum(-1)

    def entropy(self) -> Array:
        return -self.log_prob(jax.nn.sigmoid(self.logits))

    def kl(self, other: Self) -> Array:
        return -self.entropy() - other.log_prob(jax.nn.sigmoid(self.logits))


class Gaussian(Distribution):
    """A diagonal Gaussian. Samples are clipped for the environment, but not for the learner."""

    mean: Float[Array, "*B size"]
    log_std: Float[Array, "*B size"]

    @property
    def noise_size(self) -> int:
        return 2 * self.size

    def sample(self, noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * standard_normal(noise)

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return (-(z**2) / 2 - self.log_std - math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> Array:
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum(-1)

    def kl(self, other: Self) -> Array:
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return ((jnp.expm1(2 * log_ratio) + z**2) / 2 - log_ratio).sum(-1)


def _log_tanh_slope(x: Array) -> Array:
    """Compute log(1 - tanh(x)^2) in a form that does not round to log(0)."""
    return 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))


class SquashedGaussian(Distribution):
    """The tanh of a Gaussian, on -1..1."""

    inner: Gaussian

    @property
    def noise_size(self) -> int:
        return self.inner.noise_size

    def sample(self, noise: Array) -> Array:
        return jnp.tanh(self.inner.sample(noise))

    def mode(self) -> Array:
        return jnp.tanh(self.inner.mean)

    def log_prob(self, action: Array) -> Array:
        return self._log_prob_pre_tanh(jnp.arctanh(action.clip(-_EDGE, _EDGE)))

    def sample_log_prob(self, noise: Array) -> Array:
        """Compute `log_prob(sample(noise))`, with an exact value and gradient if tanh saturates."""
        return self._log_prob_pre_tanh(self.inner.sample(noise))

    def _log_prob_pre_tanh(self, x: Array) -> Array:
        return self.inner.log_prob(x) - _log_tanh_slope(x).sum(-1)

    def entropy(self) -> Array:
        """Approximate the entropy, which has no closed form, by Gauss-Hermite quadrature."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(16)
        x = self.inner.mean[..., None] + jnp.exp(self.inner.log_std)[..., None] * nodes
        return self.inner.entropy() + (_log_tanh_slope(x) * weights / weights.sum()).sum((-2, -1))

    def kl(self, other: Self) -> Array:
        return self.inner.kl(other.inner)


class Beta(Distribution):
    """Independent Beta distributions, rescaled to -1..1. Both parameters are at least 1."""

    _PROPOSALS: ClassVar[int] = 4

    alpha: Float[Array, "*B size"]
    beta: Float[Array, "*B size"]

    @property
    def noise_size(self) -> int:
        return 2 * self._PROPOSALS * 3 * self.size

    def sample(self, noise: Array) -> Array:
        alpha_noise, beta_noise = jnp.split(noise, 2, axis=-1)
        a, b = self._gamma(self.alpha, alpha_noise), self._gamma(self.beta, beta_noise)
        return (a - b) / (a + b)

    def _gamma(self, shape: Array, noise: Array) -> Array:
        """Sample a Gamma distribution by Marsaglia and Tsang's (2000) rejection method.

        The number of proposals is fixed. Each is accepted with probability above 0.95, so fewer
        than one draw in 100,000 gets the fallback value, which lies between the mode and the mean.
        """
        d = shape - 1 / 3
        sample = d
        for part in jnp.split(noise, self._PROPOSALS, axis=-1):
            x, u = standard_normal(part[..., self.size :]), part[..., : self.size]
            v = jnp.maximum(1 + x / jnp.sqrt(9 * d), 1e-9) ** 3
            accepted = jnp.log(u) < x**2 / 2 + d * (1 - v + jnp.log(v))
            sample = jnp.where(accepted, d * v, sample)
        return sample

    def mode(self) -> Array:
        return (self.alpha - self.beta) / jnp.maximum(self.alpha + self.beta - 2, 1e-6)

    def _expected_log_prob(self, log_x: Array, log_rest: Array) -> Array:
        kernel = (self.alpha - 1) * log_x + (self.beta - 1) * log_rest
        return (kernel - betaln(self.alpha, self.beta) - math.log(2)).sum(-1)

    def _expected_logs(self) -> tuple[Array, Array]:
        total = digamma(self.alpha + self.beta)
        return digamma(self.alpha) - total, digamma(self.beta) - total

    def log_prob(self, action: Array) -> Array:
        action = action.clip(-_EDGE, _EDGE)
        return self._expected_log_prob(jnp.log((1 + action) / 2), jnp.log((1 - action) / 2))

    def entropy(self) -> Array:
        return -self._expected_log_prob(*self._expected_logs())

    def kl(self, other: Self) -> Array:
        return -self.entropy() - other._expected_log_prob(*self._expected_logs())


class Uniform(Distribution):
    """The uniform distribution over -1..1, or over `bins` evenly spaced values in that range."""

    zeros: Float[Array, "*B size"]
    bins: int | None = eqx.field(static=True)

    def sample(self, noise: Array) -> Array:
        if self.bins:
            noise = jnp.minimum(jnp.floor(noise * self.bins) / (self.bins - 1), 1.0)
        return 2 * noise - 1

    def mode(self) -> Array:
        return self.zeros

    def log_prob(self, action: Array) -> Array:
        return -self.entropy()

    def entropy(self) -> Array:
        return (self.zeros + math.log(self.bins or 2)).sum(-1)

    def kl(self, other: Self) -> Array:
        return self.zeros.sum(-1)


class PerItem(Distribution):
    """Independent continuous values for each item of a set. An absent item's values are 0."""

    inner: Any
    """The distribution whose last batch axis is that of the items."""
    present: Bool[Array, "*B items"]

    @property
    def size(self) -> int:
        return self.present.shape[-1] * self.inner.size

    @property
    def active_size(self) -> Array:
        return self.present.sum(-1) * self.inner.size

    @property
    def noise_size(self) -> int:
        return self.present.shape[-1] * self.inner.noise_size

    def _by_item(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.present.shape[-1], -1)

    def _joined(self, values: Array) -> Array:
        return jnp.where(self.present[..., None], values, 0.0).reshape(*values.shape[:-2], -1)

    def _total(self, terms: Array) -> Array:
        return jnp.where(self.present, terms, 0.0).sum(-1)

    def sample(self, noise: Array) -> Array:
        return self._joined(self.inner.sample(self._by_item(noise)))

    def mode(self) -> Array:
        return self._joined(self.inner.mode())

    def log_prob(self, action: Array) -> Array:
        return self._total(self.inner.log_prob(self._by_item(action)))

    def sample_log_prob(self, noise: Array) -> Array:
        return self._total(self.inner.sample_log_prob(self._by_item(noise)))

    def entropy(self) -> Array:
        return self._total(self.inner.entropy())

    def kl(self, other: Self) -> Array:
        return self._total(self.inner.kl(other.inner))


class Deterministic(Distribution):
    """The distribution that always gives one action."""

    action: Float[Array, "*B size"]

    @property
    def noise_size(self) -> int:
        return 0

    def sample(self, noise: Array) -> Array:
        return self.action

    def mode(self) -> Array:
        return self.action

    def log_prob(self, action: Array) -> Array:
        return jnp.where((action == self.action).all(-1), 0.0, -jnp.inf)

    def entropy(self) -> Array:
        return jnp.zeros(self.action.shape[:-1], jnp.float32)

    def kl(self, other: Self) -> Array:
        return -other.log_prob(self.action)
