"""The algorithms, one to a file, and the parts that they share."""

import re

from tropism.algorithms.a2c import A2C
from tropism.algorithms.common.base import Algorithm
from tropism.algorithms.dqn import DQN
from tropism.algorithms.ppo import PPO
from tropism.algorithms.sac import SAC
from tropism.algorithms.td3 import TD3
from tropism.algorithms.trpo import TRPO
from tropism.algorithms.value_gradient import ValueGradient
from tropism.algorithms.vpg import VPG
from tropism.utils.errors import TropismError, suggest

__all__ = ["CATALOG", "Algorithm", "algorithm_class", "algorithm_name"]

CATALOG: dict[str, type[Algorithm]] = {
    kind.__name__.lower(): kind for kind in (PPO, A2C, VPG, TRPO, DQN, SAC, TD3, ValueGradient)
}


def algorithm_class(name: str) -> type[Algorithm]:
    """Return the built-in algorithm of this name, ignoring case, dashes and underscores."""
    if (key := re.sub(r"[-_\s]", "", name).lower()) not in CATALOG:
        raise TropismError(f"There is no algorithm {name!r}. {suggest(key, CATALOG)}")
    return CATALOG[key]


def algorithm_name(settings: Algorithm) -> str | dict[str, str]:
    """Return the name by which files know an algorithm, or `{"custom": name}` for a user's."""
    names = {kind: name for name, kind in CATALOG.items()}
    return names.get(type(settings), {"custom": type(settings).__name__})
