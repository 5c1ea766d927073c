"""Chooses who plays each game of self-play, and counts its result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tropism.agent.pool import RANDOM
from tropism.agent.team_learner import TeamLearner
from tropism.drivers.multi_agent.columns import LEARNER
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.spaces.teams import Name

_SELF_SHARE, _RANDOM_SHARE = 0.5, 0.15
"""The shares of games against the present self, and against random play. The pool has the rest.

The present self alone would lead in circles, and never to the positions that poor play reaches.
"""
_OPENING_SHARE, _OPENING_LENGTH = 0.5, 0.8
"""Where no move is hidden: the share of games that open at random, for up to this share of a game.

Sharp play then meets every kind of position, which it would not reach by itself.
"""
_LENGTH_GAMES = 100


class _Match(NamedTuple):
    opponent: int
    side: int
    """The learner's side."""
    opening: int
    """The steps for which every agent acts at random."""


def margin(returns: Mapping[Name, float], side: Sequence[Name], names: Sequence[Name]) -> float:
    """Return the mean return of one side, less that of the other agents."""
    others = [returns[x] for x in names if x not in side]
    return sum(returns[x] for x in side) / len(side) - sum(others) / len(others)


class Matchmaker:
    """Gives one side of a game to the learner, and all others to it or to an earlier self."""

    def __init__(self, team: TeamLearner, envs: int) -> None:
        self._team, self._pool, self._sides = team, team.pool, team.layout.sides
        self._rng = np.random.default_rng([team.env_seed(), 1])
        self._matches = [_Match(LEARNER, 0, 0)] * envs
        self._length = 0.0
        """The mean length of recent games."""
        self.choose_earlier_self()

    def choose_earlier_self(self) -> None:
        """Choose the opponent of the next games. One at a time keeps the calls few."""
        numbers = list(self._pool.actors)
        self._earlier = numbers[int(self._rng.random() ** 0.5 * len(numbers))]

    def start_game(self, env: int) -> dict[Name, int]:
        """Return the player of each agent."""
        draw, side = self._rng.random(), int(self._rng.integers(len(self._sides)))
        earlier = RANDOM if draw > 1 - _RANDOM_SHARE else self._earlier
        opens = not self._team.layout.hidden_moves and self._rng.random() < _OPENING_SHARE
        opening = int(self._rng.random() * _OPENING_LENGTH * self._length) if opens else 0
        self._matches[env] = _Match(LEARNER if draw < _SELF_SHARE else earlier, side, opening)
        return self.after_opening(env, 0) or dict.fromkeys(self._team.layout.names, RANDOM)

    def after_opening(self, env: int, length: int) -> dict[Name, int] | None:
        """Return the player of each agent, if the game's random opening has just ended."""
        opponent, side, opening = self._matches[env]
        if length != opening:
            return None
        own = dict.fromkeys(self._sides[side], LEARNER)
        return dict.fromkeys(self._team.layout.names, opponent) | own

    def end_game(
        self, env: int, returns: Any, length: int, accumulator: MetricsAccumulator
    ) -> None:
        opponent, side, opening = self._matches[env]
        self._length += (length - self._length) / _LENGTH_GAMES
        if opponent != LEARNER and not opening:
            names = self._sides[side]
            self._pool.add_game(opponent, side, margin(returns, names, self._team.layout.names))
            metric = "return/random" if opponent == RANDOM else "return/pool"
            accumulator.add_mean(metric, sum(returns[x] for x in names) / len(names))

    def end_row(self, accumulator: MetricsAccumulator) -> None:
        if ratings := self._pool.ratings():
            accumulator.add_mean("rating", ratings[max(ratings)])
        if self._pool.is_due(self._team.steps):
            self._team.add_to_pool(in_use={self._earlier, *(x.opponent for x in self._matches)})

    def resume_state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "matches": self._matches,
            "earlier": self._earlier,
            "length": self._length,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._rng.bit_generator.state, self._earlier = saved["rng"], saved["earlier"]
        self._matches, self._length = [_Match(*x) for x in saved["matches"]], saved["length"]
