"""The algorithms, one to a file, and the parts that they share."""

from tropism.algorithms.base import Algorithm
from tropism.algorithms.ppo import PPO
from tropism.core.errors import TropismError, suggest

__all__ = ["CATALOG", "Algorithm", "named"]

CATALOG: dict[str, type[Algorithm]] = {"ppo": PPO}


def named(name: str) -> type[Algorithm]:
    """The built-in algorithm of this name, in any case."""
    if (key := name.strip().lower()) not in CATALOG:
        raise TropismError(f"There is no algorithm {name!r}. {suggest(key, CATALOG)}")
    return CATALOG[key]
