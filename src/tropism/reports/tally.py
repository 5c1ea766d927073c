"""Sums over a stretch of training, from which one row of metrics is made."""

import dataclasses
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any, Self

from tropism.core.limits import INFO_FIELDS

Row = dict[str, float | None]

ROW_STEPS = 1000
"""A row of metrics covers whole rollouts, and at least this many steps."""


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
    times: dict[str, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    """Where the seconds went."""
    info: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """For each numeric field of the environment's `info`, its sum and how often it came."""
    restarts: int | None = None
    """Of simulators and workers, where there are workers."""

    def add_experience(self, other: Self) -> None:
        """All that came of another's steps, which have been counted here already."""
        self.rewards += other.rewards
        self.episodes += other.episodes
        self.returns += other.returns
        self.lengths += other.lengths
        for name, (total, count) in other.info.items():
            self.add_info(name, total, int(count))

    def add_updates(self, count: int, sums: Mapping[str, float]) -> None:
        self.updates += count
        self.metrics.update(sums)

    def add_info(self, name: str, total: float, count: int = 1) -> None:
        if (sums := self.info.get(name)) is not None:
            sums[0] += total
            sums[1] += count
        elif len(self.info) < INFO_FIELDS:
            self.info[name] = [total, count]

    def row(self) -> Row:
        """Means over the stretch. One of nothing, or one that is not finite, is None."""
        return {
            **{f"seconds_{name}": seconds for name, seconds in sorted(self.times.items())},
            **({} if self.restarts is None else {"restarts": self.restarts}),
            "episodes": self.episodes,
            "return": _mean(self.returns, self.episodes),
            "length": _mean(self.lengths, self.episodes),
            "reward": _mean(self.rewards, self.steps),
            **{name: _mean(total, self.updates) for name, total in sorted(self.metrics.items())},
            **{f"info/{name}": _mean(*sums) for name, sums in sorted(self.info.items())},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `vars`."""
        kept = {"metrics": Counter(data["metrics"]), "times": defaultdict(float, data["times"])}
        return cls(**{**data, **kept})


def _mean(total: float, count: float) -> float | None:
    return total / count if count and math.isfinite(total) else None


class Recent:
    """The latest stretches, as few as hold `episodes` episodes between them."""

    def __init__(self, episodes: int, earlier: Any = ()) -> None:
        self._wanted = episodes
        self.stretches: deque[tuple[int, float, float]] = deque(map(tuple, earlier))
        """The episodes of each, and the sums of their returns and lengths."""

    def add(self, tally: Tally) -> None:
        if tally.episodes:
            self.stretches.append((tally.episodes, tally.returns, tally.lengths))
            while self.episodes - self.stretches[0][0] >= self._wanted:
                self.stretches.popleft()

    @property
    def episodes(self) -> int:
        return sum(stretch[0] for stretch in self.stretches)

    @property
    def full(self) -> bool:
        return self.episodes >= self._wanted

    @property
    def mean_return(self) -> float:
        return sum(stretch[1] for stretch in self.stretches) / self.episodes

    @property
    def mean_length(self) -> float:
        return sum(stretch[2] for stretch in self.stretches) / self.episodes
