"""Runs environments with a fixed policy, and hands over what happened."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tropism.agent.learner import Learner
from tropism.algorithms import Algorithm
from tropism.core.distributions import Certain, Distribution
from tropism.core.minibatches import Metrics
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory, blank_trajectory
from tropism.drivers import driver_for
from tropism.envs.host import HostEnvs
from tropism.envs.opening import Compiled
from tropism.nn.heads import Head
from tropism.policy.actor import Actor


class _Best(Head):
    inner: Head

    def __call__(self, features: Array, mask: Array) -> Distribution:
        return Certain(self.inner(features, mask).mode())


class _Watching(Algorithm):
    """Its state is an actor and the last trajectory, so any driver can do the gathering."""

    length: int

    def rollout_length(self, envs: int) -> int:
        return self.length

    def init(self, problem: Problem, key: PRNGKeyArray) -> Any:
        raise NotImplementedError

    def policy(self, state: tuple[Actor, Trajectory]) -> Actor:
        return state[0]

    def update(self, state: Any, trajectory: Trajectory, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        return (state[0], trajectory), {}


def deterministic(actor: Actor) -> Actor:
    """One that plays its best whatever the noise."""
    return Actor(actor.normalizer, actor.backbone, _Best(actor.head), actor.actions, actor.scaled)


def gather(
    actor: Actor, envs: HostEnvs | Compiled, masked: set[str], length: int, seed: int
) -> Trajectory:
    """`length` steps of each environment from new episodes, in NumPy. It adds to `masked`."""
    problem = Problem(actor.normalizer.space, actor.actions, envs.size)
    learner = Learner(_Watching(length=length), problem, seed, masked=masked)
    learner.state = actor, blank_trajectory(problem, (length, envs.size), actor.carry_size, np)
    driver = driver_for(learner, envs, resumable=False)
    driver.start()
    list(driver.run(1, 1, lambda: False))
    masked.update(learner.masked)
    return jax.device_get(learner.state[1])
