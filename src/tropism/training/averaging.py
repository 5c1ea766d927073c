"""Averages of the weights of a run's policies, which fluctuate less than any one of them."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tropism.agent.selection import snapshot
from tropism.agent.team_learner import AnyLearner, learners_of
from tropism.core.pytrees import map_nodes
from tropism.data.buffers import split_buffers
from tropism.nn.network import SoftTree
from tropism.policy.actor import Actor


def can_average(learner: AnyLearner) -> bool:
    """Return False for a tree, since pruning changes what its weights mean."""
    return not isinstance(learner.algorithm.network, SoftTree)


def parameters_of(learner: AnyLearner) -> list[Any]:
    return [x.actor.parameters for x in learners_of(learner)]


def interpolate(first: Any, second: Any, share: float) -> Any:
    """Move the floats of `first` this share of the way to `second`, which gives all else."""

    def moved(old: Any, new: Any) -> Any:
        return old + np.float32(share) * (new - old) if eqx.is_inexact_array(new) else new

    return jax.tree.map(moved, first, second)


def with_parameters(learner: AnyLearner, parameters: list[Any]) -> Any:
    """Return a snapshot whose actors have these parameters."""
    changed = snapshot(learner)
    for own, values in zip(learners_of(changed), parameters, strict=True):
        change = functools.partial(Actor.with_parameters, parameters=values)
        own.state = map_nodes(Actor, change, split_buffers(own.state)[1])
    return changed


def averaged_learner(learner: AnyLearner, parameters: list[Any]) -> Any:
    averaged = with_parameters(learner, parameters)
    averaged.rollouts -= 1  # Its `version` must differ from that of the last policy.
    return averaged
