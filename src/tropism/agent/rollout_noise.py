"""Draws the noise from which a collector's actions are sampled."""

import math

import numpy as np

from tropism.agent.update import Counters
from tropism.core.types import HostArray

_BATCH_SIZE = 4096  # Small rollouts draw about this many noise values at a time.


class RolloutNoise:
    """Draws for all the learner's environments, so that the noise is independent of sharding."""

    def __init__(self, shape: tuple[int, int, int], envs: slice, max_rollouts: int) -> None:
        """Keep the columns `envs` of the noise of a whole rollout, which has `shape`."""
        self._shape, self._envs, self._max_rollouts = shape, envs, max_rollouts
        self.held_share: float | None = None
        self._drawn = range(0)
        """The rollouts whose noise has been drawn."""

    def starting_at(self, rollout: int, counters: Counters, held_share: float | None) -> HostArray:
        """Return the noise by step and environment, for `max_rollouts` rollouts."""
        shape = self._shape
        if rollout not in self._drawn or held_share != self.held_share:
            self.held_share = held_share
            self._drawn = range(rollout, rollout + _BATCH_SIZE // (math.prod(shape) + 1) + 1)
            indices = np.arange(rollout, self._drawn.stop + self._max_rollouts - 1)
            counters = counters._replace(rollouts=indices.astype(np.uint32))
            noise = counters.noise(shape, held_share, np)
            self._noise = noise.reshape(len(indices) * shape[0], *shape[1:])[:, self._envs]
        first = (rollout - self._drawn.start) * shape[0]
        return self._noise[first : first + self._max_rollouts * shape[0]]
