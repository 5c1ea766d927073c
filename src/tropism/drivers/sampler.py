"""Collects trajectories with a fixed policy, without learning."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tropism.agent.learner import Learner
from tropism.algorithms import Algorithm
from tropism.core.types import Metrics
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.drivers.base import driver_for
from tropism.envs.factory import CompiledEnvs
from tropism.envs.host import HostEnvs
from tropism.nn.distributions import Deterministic, Distribution
from tropism.nn.heads import Head
from tropism.nn.network import Network
from tropism.policy.actor import Actor
from tropism.spaces.problem import Problem


class _ModeHead(Head):
    """Wraps a head so that it always gives its distribution's mode."""

    inner: Head

    def from_outputs(self, features: Array, mask: Array) -> Distribution:
        return Deterministic(self.inner(features, mask).mode())


class _CollectOnly(Algorithm):
    """An algorithm that only stores the last trajectory, so that any driver can collect it."""

    length: int

    def rollout_length(self, envs: int) -> int:
        return self.length

    def init(self, problem: Problem, key: PRNGKeyArray) -> Any:
        raise NotImplementedError

    def policy(self, state: tuple[Actor, Trajectory]) -> Actor:
        return state[0]

    def update(self, state: Any, trajectory: Trajectory, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        return (state[0], trajectory.replace(log_prob=None)), {}


def as_deterministic(actor: Actor) -> Actor:
    """Return an actor that always takes the most likely action, whatever the noise."""
    head = _ModeHead(actor.head)
    return Actor(actor.normalizer, actor.backbone, head, actor.actions, actor.scaled)


class Sampler:
    """Runs `length` steps of each environment in each call. Episodes continue in the next call.

    The actors passed to it may differ in their weights, but not in their structure.
    """

    def __init__(
        self, actor: Actor, envs: HostEnvs | CompiledEnvs, masked: set[str], length: int, seed: int
    ) -> None:
        """Start the environments. Action parts found to have a mask are added to `masked`."""
        problem = Problem(actor.normalizer.space, actor.actions, envs.size)
        network = Network(**problem.reading)
        settings = _CollectOnly(length=length, network=network)
        self._learner = Learner(settings, problem, seed, masked=masked)
        blank = zero_trajectory(problem, (length, envs.size), actor.carry_size, np)
        self._blank = blank.replace(log_prob=None)
        self._learner.state, self._masked = (actor, self._blank), masked
        self._driver = driver_for(self._learner, envs, resumable=False)
        self._driver.start()

    def __call__(self, actor: Actor) -> Trajectory:
        """Collect one trajectory with the actor, as NumPy arrays."""
        self._learner.state = actor, self._blank
        list(self._driver.run(1, 1, lambda: False))
        self._masked.update(self._learner.masked)
        return jax.device_get(self._learner.state[1])
