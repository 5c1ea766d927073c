"""Finds out what rare, outlying rewards depend on.

A rare large penalty is noise that hides every other reward, and clipping it would hide the risk.
So the part of it that lies beyond the ordinary range, its excess, is replaced by its expectation:

- The mean over all steps, while nothing that the agent sees or does predicts it.
- The mean for the option taken, if it depends on one discrete choice alone.
- The excess itself, if it depends on anything else. The critic then has to learn how.

Each keeps the mean. Dependence is judged by likelihood-ratio tests on a table that crosses the
action's options with simple features of the step. What they cannot tell from noise, a critic
could hardly learn either.
"""

import functools
import math
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from tropism.core.leaves import Box, Choice, HostArray
from tropism.core.normalization import image_axis
from tropism.core.spaces import ActionSpace, Problem
from tropism.core.trajectory import Trajectory

_EVIDENCE = 4.5
"""The log-likelihood ratio that a test needs, beyond the logarithm of the number of such tests."""
_MOST_CELLS = 2**14
"""A problem that needs a larger table, or has images, is not tested, and keeps its outliers."""
_FEATURES_PER_INPUT, _LAGS, _CHECKERS = 4, 3, 16


class _Options(NamedTuple):
    """The options of all elements of the action. A number has two: at most 0, and above it."""

    element: HostArray
    value: HostArray
    continuous: HostArray
    """For each element."""

    def taken(self, action: Float[Array, "*B action"]) -> Bool[Array, "*B options"]:
        return jnp.where(self.continuous, action > 0, action)[..., self.element] == self.value


@functools.lru_cache(maxsize=256)
def _options(actions: ActionSpace) -> _Options:
    each = [x.counts.ravel() if isinstance(x, Choice) else [2] * x.size for x in actions.leaves]
    counts = np.concatenate(each)
    element = np.repeat(np.arange(len(counts)), counts)
    value = np.arange(len(element)) - (counts.cumsum() - counts)[element]
    continuous = np.concatenate([[isinstance(x, Box)] * x.size for x in actions.leaves])
    return _Options(element.astype(np.int32), value.astype(np.float32), continuous)


def option_count(actions: ActionSpace) -> int:
    return len(_options(actions).element)


def expected(by_option: Float[Array, " options"], actions: ActionSpace, action: Array) -> Array:
    """The sum of the entries for the options that each action takes."""
    return jnp.where(_options(actions).taken(action), by_option, 0.0).sum(-1)


class Estimate(NamedTuple):
    """For each sign, the expected size of a step's excess as `common + by_option`."""

    other_cause: Bool[Array, "2"]
    """The table does not account for it, so the excess must be used as it is."""
    common: Float[Array, "2"]
    by_option: Float[Array, "2 options"]


class RareRewards(eqx.Module):
    """A contingency table, kept from the first outlier on. A first axis of 2 is for the signs.

    Row 0 is all steps, and each later row those that took one option. Column 0 is all steps again,
    the next ones are the options, and the rest are the other features.
    """

    steps: Float[Array, "rows columns"]
    sums: Float[Array, "2 rows columns"]
    """Of the sizes of the excess."""
    norms: Float[Array, "2 rows"]
    """The root of the sum of their squares."""
    actions: ActionSpace = eqx.field(static=True)

    @classmethod
    def initial(cls, problem: Problem, input_size: int) -> Self:
        options = _options(problem.actions)
        rows = 1 + len(options.element)
        columns = 2 + (1 + _LAGS) * len(options.element) + _CHECKERS
        columns += _FEATURES_PER_INPUT * (input_size + int(options.continuous.sum()))
        images = any(image_axis(leaf) is not None for leaf in problem.observations.leaves)
        if images or rows * columns > _MOST_CELLS:
            rows = columns = 0
        steps, sums, norms = (
            jnp.zeros(x, "f") for x in [(rows, columns), (2, rows, columns), (2, rows)]
        )
        return cls(steps, sums, norms, problem.actions)

    def update(
        self, rows: Trajectory, inputs: Float[Array, "T B inputs"], sizes: Float[Array, "2 T B"]
    ) -> Self:
        if not self.steps.size:
            return self
        options = _options(self.actions)
        taken = options.taken(rows.action)
        padded = jnp.pad(taken, [(_LAGS, 0), (0, 0), (0, 0)])
        earlier = [padded[lag : lag + len(taken)] for lag in range(_LAGS)]
        x = jnp.concatenate([inputs, 2 * rows.action[..., options.continuous]], -1)
        features = [rows.valid[..., None], taken, *earlier, rows.done[..., None]]
        features += [x > -1, x > 0, x > 1, abs(x) < 0.5]
        # A product of two random projections shows what depends on several inputs together.
        weights = np.random.default_rng(0).normal(size=(2, x.shape[-1], _CHECKERS)).astype("f")
        features.append((x @ weights[0]) * (x @ weights[1]) > 0)
        columns = jnp.concatenate(features, -1) & rows.valid[..., None]
        columns = jax.lax.collapse(columns, 0, 2).astype(jnp.float32)
        sizes, member = sizes.reshape(2, 1, -1), columns[:, : len(self.steps)].T
        weighted = member * jnp.concatenate([jnp.ones_like(sizes[:1]), sizes])
        table = jnp.matmul(weighted, columns, precision="highest")
        norms = jnp.hypot(self.norms, jnp.sqrt((weighted[1:] ** 2).sum(-1)))
        return type(self)(self.steps + table[0], self.sums + table[1:], norms, self.actions)

    def estimate(self, mean: Float[Array, "2"]) -> Estimate:
        """`mean` is over all steps, with those before the first outlier."""
        options = _options(self.actions)
        if not self.steps.size:
            nothing = jnp.zeros((2, len(options.element)), jnp.float32)
            return Estimate(jnp.ones(2, bool), jnp.zeros(2, jnp.float32), nothing)
        return jax.vmap(self._estimate)(self.sums, self.norms, mean)

    def _estimate(self, sums: Array, norms: Array, mean: Array) -> Estimate:
        options, tiny = _options(self.actions), 1e-30
        events = (sums[:, 0] / jnp.maximum(norms, tiny)) ** 2  # As many of equal size.
        shares = sums / jnp.maximum(sums[:, :1], tiny)
        exposures = self.steps / jnp.maximum(self.steps[:, :1], 1)
        evidence = events * _divergence(shares, exposures).max(1)
        dependent = evidence > _EVIDENCE + math.log(self.steps.size)

        # Each discrete element's options are split into those above the average, and the others.
        own = slice(1, len(self.steps))
        risky = shares[0, own] > exposures[0, own]
        belongs = options.element == np.arange(len(options.continuous))[:, None]
        share, exposure, count = (
            jnp.where(belongs & risky, x, 0.0).sum(1)
            for x in (shares[0, own], exposures[0, own], 1)
        )
        choices = belongs.sum(1)
        splits = jnp.minimum(count, choices - count) * np.log(choices, dtype=np.float32)
        margin = events[0] * _divergence(share, exposure) - splits - _EVIDENCE
        margin = jnp.where(options.continuous, -jnp.inf, margin - math.log(len(choices)))
        best = margin.argmax()
        # Suspicion already counts in part, so that the other options are tried and put to the test.
        belief, chosen = jnp.exp(jnp.minimum(margin[best], 0.0)), options.element == best
        high = share[best] / jnp.maximum(exposure[best], tiny)
        low = (1 - share[best]).clip(0.0) / jnp.maximum(1 - exposure[best], 1e-6)
        return Estimate(
            other_cause=jnp.where(belief == 1, (dependent[1:] & chosen).any(), dependent.any()),
            common=mean * (1 + belief * (low - 1)),
            by_option=jnp.where(risky & chosen, mean * belief * (high - low), 0.0),
        )


def _divergence(p: Array, q: Array) -> Array:
    """The Kullback-Leibler divergence between two coins."""
    p, q = p.clip(0, 1), q.clip(1e-6, 1 - 1e-6)
    return xlogy(p, p / q) + xlogy(1 - p, (1 - p) / (1 - q))
