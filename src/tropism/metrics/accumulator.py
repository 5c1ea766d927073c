"""Sums over an interval of training, from which one row of metrics is made."""

import dataclasses
import functools
import math
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

MetricsRow = dict[str, float | None]

ROW_STEPS = 1000
"""A row of metrics covers whole rollouts, and at least this many steps."""


class EpisodeStats(NamedTuple):
    """Sums over complete episodes. An unknown sum, as from an older checkpoint, is NaN."""

    episodes: int = 0
    returns: float = 0.0
    lengths: float = 0.0
    squared_deviations: float = 0.0
    """The sum of the squared differences between each return and the mean return."""
    terminated: float = 0
    """The number that terminated. The others were truncated."""
    longest: int = 0

    def merge(self, other: "EpisodeStats") -> "EpisodeStats":
        """Pool two sets of episodes without squaring a return (Chan, Golub and LeVeque 1979)."""
        count, between = self.episodes + other.episodes, 0.0
        if self.episodes and other.episodes:
            gap = other.returns / other.episodes - self.returns / self.episodes
            between = gap * gap * self.episodes * other.episodes / count
        return EpisodeStats(
            count,
            self.returns + other.returns,
            self.lengths + other.lengths,
            self.squared_deviations + other.squared_deviations + between,
            self.terminated + other.terminated,
            max(self.longest, other.longest),
        )


_episode_fields = operator.attrgetter(*EpisodeStats._fields)


@dataclasses.dataclass
class MetricsAccumulator:
    """The sums behind one row of metrics, with unscaled rewards. Checkpoints save its fields."""

    steps: int = 0
    rewards: float = 0.0
    episodes: int = 0
    returns: float = 0.0
    lengths: float = 0.0
    squared_deviations: float = 0.0
    terminated: float = 0
    longest: int = 0
    """The six fields from `episodes` to here are those of `EpisodeStats`."""
    seconds: float = 0.0
    updates: int = 0
    """The number of updates that were applied."""
    metrics: Counter[str] = dataclasses.field(default_factory=Counter)
    times: dict[str, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    """The seconds spent in each phase, such as acting or updating."""
    info: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """For each numeric field of the environment's `info`, its sum and its count."""
    flags: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """For each flag in `info`, the episodes in which it was true at the end, and at any step."""
    changes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """For each continuous action part, the sum and the count of its changes between steps."""
    means: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """For each further metric, such as a team's rating, its sum and its count."""
    restarts: int | None = None
    """The restarts of simulators and workers, or None without workers."""

    @property
    def episode_stats(self) -> EpisodeStats:
        """The statistics of the episodes that ended in this interval."""
        return EpisodeStats(*_episode_fields(self))

    def add_episodes(self, stats: EpisodeStats) -> None:
        total = self.episode_stats.merge(stats)
        self.episodes, self.returns, self.lengths = total.episodes, total.returns, total.lengths
        self.squared_deviations = total.squared_deviations
        self.terminated, self.longest = total.terminated, total.longest

    def add_experience(self, other: Self) -> None:
        """Add another accumulator's rewards, episodes and `info`. Its steps are already counted."""
        self.rewards += other.rewards
        self.add_episodes(other.episode_stats)
        for name, (total, count) in other.info.items():
            self.add_info(name, total, int(count))
        for name, sums in other.flags.items():
            self.add_flag(name, *sums)
        for name, sums in other.changes.items():
            self.add_change(name, *sums)

    def add_info(self, name: str, total: float, count: int = 1) -> None:
        if (sums := self.info.get(name)) is not None:
            sums[0] += total
            sums[1] += count
        else:
            self.info[name] = [total, count]

    def add_flag(self, name: str, at_end: float, ever: float) -> None:
        sums = self.flags.setdefault(name, [0.0, 0.0])
        sums[0] += at_end
        sums[1] += ever

    def add_change(self, name: str, total: float, count: float) -> None:
        sums = self.changes.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count

    def add_mean(self, name: str, value: float) -> None:
        sums = self.means.setdefault(name, [0.0, 0.0])
        sums[0] += value
        sums[1] += 1

    def row(self) -> MetricsRow:
        """Return the means over the interval. An empty or non-finite mean is None."""
        row: MetricsRow = {
            **{f"seconds_{name}": seconds for name, seconds in sorted(self.times.items())},
            **({} if self.restarts is None else {"restarts": self.restarts}),
            "episodes": self.episodes,
            "return": _mean(self.returns, self.episodes),
            **{name: _mean(*sums) for name, sums in sorted(self.means.items())},
            "length": _mean(self.lengths, self.episodes),
            "terminated": _mean(self.terminated, self.episodes),
            "reward": _mean(self.rewards, self.steps),
            **{name: _mean(total, self.updates) for name, total in sorted(self.metrics.items())},
            **{f"change/{name}": _mean(*sums) for name, sums in sorted(self.changes.items())},
            **{f"info/{name}": _mean(*sums) for name, sums in sorted(self.info.items())},
        }
        for name, (at_end, ever) in sorted(self.flags.items()):
            # A flag that was counted by step for part of the row has no mean over episodes.
            episodes = 0 if name in self.info else self.episodes
            row[f"info/{name}"] = _mean(at_end, episodes)
            row[f"info/{name}/ever"] = _mean(ever, episodes)
        return row

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild an accumulator from its saved `vars`."""
        typed = {"metrics": Counter(data["metrics"]), "times": defaultdict(float, data["times"])}
        return cls(**{**data, **typed})


Intervals = Iterator[MetricsAccumulator]  # What a driver yields: one item for each row of metrics.


def _mean(total: float, count: float) -> float | None:
    return total / count if count and math.isfinite(total) else None


class EpisodeWindow:
    """The fewest recent intervals of training that together hold `episodes` episodes."""

    def __init__(self, episodes: int, saved: Any = ()) -> None:
        self._min_episodes = episodes
        self.intervals = deque(EpisodeStats(*stats) for stats in saved)

    def add(self, accumulator: MetricsAccumulator) -> None:
        if accumulator.episodes:
            self.intervals.append(accumulator.episode_stats)
            while self.episodes - self.intervals[0].episodes >= self._min_episodes:
                self.intervals.popleft()

    @property
    def total(self) -> EpisodeStats:
        return functools.reduce(EpisodeStats.merge, self.intervals, EpisodeStats())

    @property
    def episodes(self) -> int:
        return sum(stats.episodes for stats in self.intervals)

    @property
    def mean_return(self) -> float:
        return sum(stats.returns for stats in self.intervals) / self.episodes

    @property
    def mean_length(self) -> float:
        return self.total.lengths / self.episodes
