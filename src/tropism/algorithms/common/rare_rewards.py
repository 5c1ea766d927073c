"""Tests what rare, outlying rewards depend on.

A rare large penalty is noise that hides every other reward, and clipping it would hide the risk.
So the part of it that lies beyond the ordinary range, its excess, is replaced by its expectation:

- The mean over all steps, while nothing that the agent sees or does predicts it.
- The mean for the option taken, if it depends on one element of the action alone.
- The excess itself, if it depends on anything else. The critic then has to learn how.

Each keeps the mean. Dependence is judged by likelihood-ratio tests on a table that crosses the
action's options with simple features of the step. Evidence below the threshold of a test counts in
part. Otherwise a policy would converge to a risky action, and collect no evidence against it.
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

from tropism.core.types import HostArray
from tropism.data.trajectory import Trajectory
from tropism.spaces.actions import ActionSpace
from tropism.spaces.problem import Problem

_EVIDENCE = 4.5
"""The log-likelihood ratio that a test needs, beyond the logarithm of the number of such tests."""
_MIN_EVENTS = 8
"""About this many outliers are needed before any test can pass."""
_MAX_CELLS = 2**14
"""A problem that needs a larger table, or has images or sets, is not tested, and keeps outliers."""
_FEATURES_PER_INPUT, _LAGS, _PROJECTIONS = 4, 3, 16
_BINS = 8
_FREQUENT = 0.05
"""Above this rate, a critic locates a risky range of actions more exactly than the bins do."""


class _Options(NamedTuple):
    """The options of all elements of the action. A continuous element has bins over -1..1."""

    element: HostArray
    value: HostArray
    continuous: HostArray
    """Whether each element is continuous."""

    @property
    def ranges(self) -> tuple[HostArray, HostArray]:
        """The sets of low, high or outer bins of each continuous element, and their elements."""
        bins, edges = np.arange(_BINS), np.arange(1, _BINS)[:, None]
        outer = (np.minimum(bins, bins[::-1]) < edges)[: _BINS // 2 - 1]
        sets = np.concatenate([bins < edges, bins >= edges, outer])
        elements = np.repeat(np.flatnonzero(self.continuous), len(sets))
        within = sets[np.arange(len(elements)) % len(sets)][:, self.value.astype(int) % _BINS]
        return within & (self.element == elements[:, None]), elements

    def taken(self, action: Float[Array, "*B action"]) -> Bool[Array, "*B options"]:
        binned = jnp.floor((action + 1) * (_BINS / 2)).clip(0, _BINS - 1)
        return jnp.where(self.continuous, binned, action)[..., self.element] == self.value


@functools.lru_cache(maxsize=256)
def _options(actions: ActionSpace) -> _Options:
    # The position of an item means nothing, so those options are not told apart.
    by_leaf = (x.option_counts(_BINS).clip(0, 1 if x.targets else None) for x in actions.leaves)
    counts = np.concatenate(list(by_leaf))
    element = np.repeat(np.arange(len(counts)), counts)
    value = np.arange(len(element)) - (counts.cumsum() - counts)[element]
    return _Options(element.astype(np.int32), value.astype(np.float32), actions.continuous)


def option_count(actions: ActionSpace) -> int:
    return len(_options(actions).element)


def options_taken(actions: ActionSpace, batch: Trajectory) -> Float[Array, " options"]:
    """Count the steps of the batch that took each option."""
    taken = _options(actions).taken(batch.action) & batch.valid[..., None]
    return taken.sum((0, 1), jnp.float32)


def expectation(by_option: Float[Array, " options"], actions: ActionSpace, action: Array) -> Array:
    """Sum the entries of `by_option` for the options that each action takes."""
    return jnp.where(_options(actions).taken(action), by_option, 0.0).sum(-1)


class Estimate(NamedTuple):
    """For each sign, the expected size of a step's excess as `common + by_option`."""

    other_cause: Float[Array, "2"]
    """From 0 to 1, the share of the excess that is kept because the action does not explain it."""
    common: Float[Array, "2"]
    by_option: Float[Array, "2 options"]


class RareRewards(eqx.Module):
    """A contingency table, kept from the first outlier on. Axes of 2 are for the two signs.

    Row 0 is all steps, and each later row those that took one option. Column 0 is all steps again,
    the next ones are the options, and the rest are the other features.
    """

    steps: Float[Array, "rows columns"]
    sums: Float[Array, "2 weights rows columns"]
    """The sums over the outliers, weighted by their size and unweighted."""
    norms: Float[Array, "2 weights rows"]
    """The root of the sum of the squared weights."""
    actions: ActionSpace = eqx.field(static=True)

    @classmethod
    def initial(cls, problem: Problem, input_size: int) -> Self:
        options = _options(problem.actions)
        rows = 1 + len(options.element)
        columns = 2 + (1 + _LAGS) * len(options.element) + _PROJECTIONS
        columns += _FEATURES_PER_INPUT * (input_size + int(options.continuous.sum()))
        images = any(leaf.image_axis is not None for leaf in problem.observations.leaves)
        if images or problem.observations.sets or rows * columns > _MAX_CELLS:
            rows = columns = 0
        shapes = (rows, columns), (2, 2, rows, columns), (2, 2, rows)
        steps, sums, norms = (jnp.zeros(shape, jnp.float32) for shape in shapes)
        return cls(steps, sums, norms, problem.actions)

    def update(
        self,
        batch: Trajectory,
        inputs: Float[Array, "T B inputs"],
        sizes: Float[Array, "2 weights T B"],
    ) -> Self:
        if not self.steps.size:
            return self
        options = _options(self.actions)
        taken = options.taken(batch.action)
        padded = jnp.pad(taken, [(_LAGS, 0), (0, 0), (0, 0)])
        earlier = [padded[lag : lag + len(taken)] for lag in range(_LAGS)]
        x = jnp.concatenate([inputs, 2 * batch.action[..., options.continuous]], -1)
        features = [batch.valid[..., None], taken, *earlier, batch.done[..., None]]
        features += [x > -1, x > 0, x > 1, abs(x) < 0.5]
        # A product of two random projections shows what depends on several inputs together.
        weights = np.random.default_rng(0).normal(size=(2, x.shape[-1], _PROJECTIONS)).astype("f")
        features.append((x @ weights[0]) * (x @ weights[1]) > 0)
        columns = jnp.concatenate(features, -1) & batch.valid[..., None]
        columns = jax.lax.collapse(columns, 0, 2).astype(jnp.float32)
        sizes, member = sizes.reshape(4, 1, -1), columns[:, : len(self.steps)].T
        weighted = member * jnp.concatenate([jnp.ones_like(sizes[:1]), sizes])
        table = jnp.matmul(weighted, columns, precision="highest")
        norms = jnp.hypot(self.norms, jnp.sqrt((weighted[1:] ** 2).sum(-1)).reshape(2, 2, -1))
        sums = self.sums + table[1:].reshape(self.sums.shape)
        return type(self)(self.steps + table[0], sums, norms, self.actions)

    def estimate(self, mean: Float[Array, "2"], usage: Float[Array, " options"]) -> Estimate:
        """Estimate the expected excess from the table.

        `mean` (the excess per step) and `usage` (each option's share) cover all steps of the run.
        """
        if not self.steps.size:
            nothing = jnp.zeros((2, len(usage)), jnp.float32)
            return Estimate(jnp.ones(2, jnp.float32), jnp.zeros(2, jnp.float32), nothing)
        return jax.vmap(self._estimate, (0, 0, 0, None))(self.sums, self.norms, mean, usage)

    def _estimate(self, sums: Array, norms: Array, mean: Array, usage: Array) -> Estimate:
        options, eps, taken = _options(self.actions), 1e-30, slice(1, len(self.steps))
        events = (sums[..., 0] / jnp.maximum(norms, eps)) ** 2  # Effective sample size.
        shares = sums / jnp.maximum(sums[..., :1], eps)
        exposures = self.steps / jnp.maximum(self.steps[:, :1], 1)
        evidence = (events[..., None] * _bernoulli_kl(shares, exposures)).max((0, 2))
        repeats = jnp.maximum(events[1] / _MIN_EVENTS, 1.0)  # Each event repeats the tests.
        evidence -= _EVIDENCE + jnp.log(self.steps.size * repeats)

        # A risky set is a discrete element's above-average options, or a continuous one's range.
        discrete, (ranges, binned) = np.flatnonzero(~options.continuous), options.ranges
        belongs = options.element == discrete[:, None]
        above = belongs & (shares[0, 0, taken] > usage)
        count, choices = above.sum(1), belongs.sum(1)
        penalty = jnp.minimum(count, choices - count) * np.log(choices, dtype=np.float32)
        penalty = jnp.concatenate([penalty, np.full(len(ranges), math.log(2 * _BINS), np.float32)])
        sets, elements = jnp.concatenate([above, ranges]), jnp.concatenate([discrete, binned])
        share, exposure = (jnp.where(sets, x, 0.0).sum(1) for x in (shares[0, 0, taken], usage))
        margin = jnp.where(share > exposure, events[0, 0] * _bernoulli_kl(share, exposure), 0.0)
        margin += share > 0.999  # It is usual for a risk to be absent from the other options.
        margin -= penalty + _EVIDENCE + math.log(len(options.continuous))

        best = margin.argmax()
        belief, chosen = jnp.exp(jnp.minimum(margin[best], 0.0)), options.element == elements[best]
        high = share[best] / jnp.maximum(exposure[best], eps)
        low = (1 - share[best]).clip(0.0) / jnp.maximum(1 - exposure[best], 1e-6)
        # Once the options are known to matter, only what differs within one is another cause.
        other = jnp.where(chosen | (belief < 1), evidence[1:], -jnp.inf).max()
        other = jnp.maximum(other, jnp.where(belief < 1, evidence[0], -jnp.inf))
        rate = high * sums[1, 0, 0] / jnp.maximum(self.steps[0, 0], 1)
        frequent = (best >= len(discrete)) & (belief == 1) & (rate > _FREQUENT)
        return Estimate(
            other_cause=jnp.where(frequent, 1.0, jnp.exp(jnp.minimum(other, 0.0))),
            common=mean * (1 + belief * (low - 1)),
            by_option=jnp.where(sets[best], mean * belief * (high - low), 0.0),
        )


def _bernoulli_kl(p: Array, q: Array) -> Array:
    p, q = p.clip(0, 1), q.clip(1e-6, 1 - 1e-6)
    return xlogy(p, p / q) + xlogy(1 - p, (1 - p) / (1 - q))
