"""Tests whether an observation hides state that matters, so that a recurrent policy would help.

If the observation is the whole state, then it and the action say all that can be known about a
step's outcome. So two equal networks are fitted to the outcomes, and only one sees the history.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.core import randomness
from tropism.core.devices import in_float32
from tropism.core.fields import concatenate
from tropism.core.types import HostArray
from tropism.data.trajectory import stack_observations
from tropism.nn.layers import MLP, Dense
from tropism.nn.leaf_networks import network_for
from tropism.nn.normalization import Normalizer
from tropism.optim.optimizer import Optimizer
from tropism.spaces.problem import Problem

MIN_STEPS = 2000
_MAX_INPUTS, _MAX_VARYING_INPUTS = 4096, 256
"""The most inputs, with discrete values one-hot, and the most of them that may vary."""
_BLOCK = 50
"""Steps are held out in whole episodes, or in blocks of this many if episodes are few."""
_FOLDS, _ROUNDS, _ROUND_STEPS, _BATCH, _WIDTH = 4, 15, 100, 128, 64
_DECAYS = (0.0, 0.7, 0.95)
"""The decay rates of the moving averages that summarise the history. 0 gives the last step."""
_MIN_GAIN, _MIN_SHARE, _STANDARD_ERRORS = 0.05, 0.25, 3.0
"""A gain counts if it is this much of the variance, this share of the error, and significant."""


class Step(NamedTuple):
    fields: list[HostArray]
    action: HostArray
    reward: float
    terminated: bool


class HistoryGain(NamedTuple):
    """The share of an outcome's variance that is explained on held-out steps."""

    outcome: str
    without: float
    with_history: float
    matters: bool


def is_small_enough(problem: Problem) -> bool:
    """Return whether the steps of a problem are worth keeping for `history_gain`."""
    if problem.observations.sets:
        return False
    leaves = (*problem.observations.leaves, *problem.actions.leaves)
    return sum(sum(network_for(leaf).input_sizes) for leaf in leaves) <= _MAX_INPUTS


def history_gain(problem: Problem, episodes: Sequence[Sequence[Step]]) -> HistoryGain | None:
    """Return the outcome that history predicts best, or None if that cannot be tested."""
    episodes = [episode for episode in episodes if episode]
    steps, lengths = [x for episode in episodes for x in episode], list(map(len, episodes))
    outcomes = {"rewards": np.array([step.reward for step in steps])}
    if len({len(episode) for episode in episodes if episode[-1].terminated}) > 1:
        # With one length, history would only count the steps, which no action changes.
        outcomes["terminations"] = np.array([float(step.terminated) for step in steps])
    outcomes = {name: x for name, x in outcomes.items() if len(x) and np.ptp(x)}
    if len(steps) < MIN_STEPS or max(lengths) < 2 or not outcomes:
        return None

    present = np.concatenate(_inputs(problem, steps), 1)
    present = _standardize(present[:, np.ptp(present, 0) > 0])
    if not 0 < present.shape[1] <= _MAX_VARYING_INPUTS:
        return None
    past = np.concatenate([_summarize(x) for x in np.split(present, np.cumsum(lengths)[:-1])])
    by_episode = np.repeat(np.arange(len(lengths)), lengths)
    block = by_episode if len(lengths) >= 20 else np.arange(len(steps)) // _BLOCK
    inputs = np.concatenate([present, _standardize(past)], 1)
    blind = inputs * (np.arange(inputs.shape[1]) < present.shape[1])
    targets = _standardize(np.stack(list(outcomes.values()), 1))
    errors = [_cross_validate(x, targets, block % _FOLDS) / targets.var(0) for x in (blind, inputs)]

    gains = []
    for name, without, with_history in zip(outcomes, errors[0].T, errors[1].T, strict=True):
        by_block = np.bincount(block, without - with_history)
        gain = by_block.sum() / len(block)
        noise = by_block.std() * len(by_block) ** 0.5 / len(block)
        matters = gain > max(_MIN_GAIN, _MIN_SHARE * without.mean(), _STANDARD_ERRORS * noise)
        before, after = (max(1 - float(x.mean()), 0.0) for x in (without, with_history))
        gains.append(HistoryGain(name, before, after, bool(matters)))
    return max(gains, key=lambda x: (x.matters, x.with_history - x.without))


def _inputs(problem: Problem, steps: Sequence[Step]) -> list[HostArray]:
    """Return the observations and the actions as matrices, with discrete values one-hot."""
    space, actions = problem.observations, problem.actions
    fields = stack_observations(space, [step.fields for step in steps])
    vectors = np.array([step.action for step in steps])

    def convert(fields: Mapping[str, Array], vectors: Array) -> list[Array]:
        inputs = Normalizer.initial(space, enabled=False)(fields)
        parts = [concatenate(inputs, list(inputs), (len(steps),))]
        for leaf, piece in zip(actions.leaves, actions.slices, strict=True):
            x = vectors[:, piece].reshape(-1, *leaf.shape)
            parts.append(x if leaf.continuous else network_for(leaf).to_input(x, None))
        return parts

    return [np.reshape(x, (len(steps), -1)) for x in jax.jit(convert)(fields, vectors)]


def _standardize(x: HostArray) -> HostArray:
    x = x.astype(float)
    return ((x - x.mean(0)) / (x.std(0) + 1e-30)).clip(-10, 10).astype(np.float32)


def _summarize(episode: HostArray) -> HostArray:
    """Return for each step the episode's first inputs, and how it differs from earlier ones."""
    decay = np.array(_DECAYS)[:, None]
    earlier = np.empty((len(episode), len(_DECAYS), *episode.shape[1:]))
    earlier[0] = episode[0]
    for t in range(1, len(episode)):
        earlier[t] = decay * earlier[t - 1] + (1 - decay) * episode[t - 1]
    changes = (episode[:, None] - earlier).reshape(len(episode), -1)
    return np.concatenate([np.broadcast_to(episode[0], episode.shape), changes], 1)


@in_float32
def _cross_validate(inputs: HostArray, targets: HostArray, fold: HostArray) -> HostArray:
    """Return each step's squared errors, from a network that was not fitted to that step."""
    errors = np.zeros_like(targets)
    for held_out in (fold == i for i in range(_FOLDS)):
        rows = np.random.default_rng(0).choice(
            np.flatnonzero(~held_out), (_ROUNDS, _ROUND_STEPS, _BATCH)
        )
        by_round = np.asarray(_fit(inputs, targets, rows))[:, held_out]
        errors[held_out] = by_round[by_round.mean((1, 2)).argmin()]
    return errors


@jax.jit
def _fit(inputs: Array, targets: Array, rows: Array) -> Array:
    """Fit a network to the given batches of rows. Return all squared errors after each round."""
    key = randomness.wrap_key(jnp.zeros(2, jnp.uint32))
    sizes = inputs.shape[1], _WIDTH, _WIDTH
    torso = MLP(sizes, activation="silu", layer_norm=False, dropout=0.0, key=key)
    network = torso, Dense(_WIDTH, targets.shape[1], gain=0.0, key=key)
    optimizer = Optimizer("adam", 2e-3, None)

    def errors(network: Any, at: Any) -> Array:
        return (network[1](network[0](inputs[at])) - targets[at]) ** 2

    def step(state: Any, at: Array) -> tuple[Any, None]:
        network, moments = state
        result = optimizer.minimize(lambda x: (errors(x, at).mean(), {}), network, moments, "")
        return result[:2], None

    def one_round(state: Any, batches: Array) -> tuple[Any, Array]:
        state, _ = jax.lax.scan(step, state, batches)
        return state, errors(state[0], slice(None))

    return jax.lax.scan(one_round, (network, optimizer.init(network)), rows)[1]
