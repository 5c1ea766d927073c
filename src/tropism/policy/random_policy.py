"""The uniformly random policy."""

from typing import Any

import gymnasium
import jax

from tropism.nn.heads import UniformHead
from tropism.nn.network import Backbone, Network
from tropism.nn.normalization import Normalizer
from tropism.policy.actor import Actor
from tropism.policy.policy import Policy
from tropism.spaces.space import ActionSpace, Space
from tropism.utils.parsing import read_count


def random_policy(
    observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any], *, seed: int = 0
) -> Policy:
    """Return a policy that picks uniformly among the legal actions, as a baseline for `evaluate`.

    An unbounded continuous action is drawn within 1 of 0, or within 2 of its only bound.
    """
    space, actions = Space(observation_space), ActionSpace(action_space)
    backbone = Backbone(Network(hidden=()), space, jax.random.key(0, impl="threefry2x32"))
    normalizer = Normalizer.initial(space, enabled=False)
    actor = Actor(normalizer, backbone, UniformHead(actions), actions, scaled=True)
    return Policy(actor, (), read_count("seed", seed, minimum=0))
