"""Building blocks for custom algorithms. See docs/extending.md."""

from tropism.algorithms.common.base import Algorithm, optimizer_for
from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.on_policy import (
    OnPolicy,
    fit_critic,
    frozen_actor,
    initial_networks,
    over_minibatches,
)
from tropism.core.moments import mean, standardize
from tropism.core.schedules import Fraction, Weight
from tropism.data.replay import Replay
from tropism.data.trajectory import Trajectory
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem

__all__ = [
    "Actor",
    "Algorithm",
    "Critic",
    "Fraction",
    "OnPolicy",
    "Problem",
    "Replay",
    "Trajectory",
    "Weight",
    "fit_critic",
    "frozen_actor",
    "initial_networks",
    "mean",
    "optimizer_for",
    "over_minibatches",
    "standardize",
]
