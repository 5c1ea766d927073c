"""Sums over a stretch of training, from which one row of metrics is made."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping

Row = dict[str, float | None]


@dataclasses.dataclass
class Tally:
    """Rewards and returns are raw, in the user's unit."""

    steps: int = 0
    rewards: float = 0.0
    episodes: int = 0
    returns: float = 0.0
    lengths: float = 0.0
    seconds: float = 0.0
    updates: int = 0
    """Those that were applied."""
    metrics: Counter[str] = dataclasses.field(default_factory=Counter)

    def add_updates(self, count: int, sums: Mapping[str, float]) -> None:
        self.updates += count
        self.metrics.update(sums)

    def row(self) -> Row:
        """Means over the stretch. One of nothing, or one that is not finite, is None."""
        return {
            "episodes": self.episodes,
            "return": _mean(self.returns, self.episodes),
            "length": _mean(self.lengths, self.episodes),
            "reward": _mean(self.rewards, self.steps),
            **{name: _mean(total, self.updates) for name, total in sorted(self.metrics.items())},
        }


def _mean(total: float, count: int) -> float | None:
    return total / count if count and math.isfinite(total) else None
