"""The earlier selves that a team plays against, and their ratings."""

import dataclasses
from collections.abc import Collection

import numpy as np

from tropism.core.jit_arguments import Flattened

RANDOM = 0
"""The number of the untrained policy, which plays at random and is never dropped."""

_MOST = 24
_MIN_INTERVAL, _INTERVAL_SHARE = 5000, 0.1
"""The least steps between two members, and the least share of the steps so far."""


@dataclasses.dataclass
class Pool:
    """Snapshots of every group's actor, numbered in order. The learner has the next number.

    A game's margin is the mean return of one side less that of the other agents. The ratings are
    those whose differences, plus an advantage for each side, fit the margins best (Massey 1997).
    Random play is rated 0, so a rating has the unit of the rewards.
    """

    actors: dict[int, list[Flattened]] = dataclasses.field(default_factory=dict)
    steps: list[int] = dataclasses.field(default_factory=list)
    """The step at which each snapshot was taken, including those that were dropped."""
    games: dict[tuple[int, int, int], tuple[int, float]] = dataclasses.field(default_factory=dict)
    """By the player, its opponent and its side, the number of games and their total margin."""

    def is_due(self, steps: int) -> bool:
        last = self.steps[-1]
        return steps >= last + max(_MIN_INTERVAL, _INTERVAL_SHARE * last)

    def add(self, actors: list[Flattened], steps: int, in_use: Collection[int]) -> None:
        """Add a snapshot. If there are too many, drop the one that is closest to its neighbours."""
        self.actors[len(self.steps)] = actors
        self.steps.append(steps)
        if len(numbers := list(self.actors)) > _MOST:
            times = np.take(self.steps, numbers)
            gaps = dict(zip(numbers[1:-1], times[2:] - times[:-2], strict=True))
            if idle := [number for number in gaps if number not in in_use]:
                del self.actors[min(idle, key=gaps.__getitem__)]

    def add_game(self, opponent: int, side: int, margin: float) -> None:
        count, total = self.games.get(key := (len(self.steps), opponent, side), (0, 0.0))
        self.games[key] = count + 1, total + margin

    def ratings(self) -> dict[int, float]:
        """Return the rating of each player that has played a game."""
        if not self.games:
            return {}
        (player, opponent, side), (count, total) = (
            np.array([*x]).T for x in (self.games, self.games.values())
        )
        players, sides = np.eye(len(self.steps) + 1), np.eye(side.max() + 1)
        # The sides' advantages sum to zero, or they would absorb a lead over every opponent.
        terms = np.hstack(
            [(players[player] - players[opponent])[:, 1:], (sides - 1 / len(sides))[side]]
        )
        weight = np.sqrt(count)
        fitted = np.linalg.lstsq(weight[:, None] * terms, total / weight)[0]
        return {int(number): float(fitted[number - 1]) for number in np.unique(player)}
