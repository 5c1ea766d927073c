"""The parts from which to build an algorithm of your own. docs/extending.md is the guide."""

from tropism.algorithms.base import Algorithm, optimizer_for
from tropism.algorithms.critic import Critic
from tropism.algorithms.on_policy import (
    OnPolicy,
    fit_critic,
    frozen_actor,
    initial_networks,
    over_minibatches,
)
from tropism.core.moments import mean, standardize
from tropism.core.schedules import Fraction, Weight
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory
from tropism.policy.actor import Actor
from tropism.replay.ring import Replay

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
