"""Finds out from random play whose rewards are shared or opposed, and whether moves are hidden."""

import collections
import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tropism.agent.team_layout import TeamLayout
from tropism.core.types import HostArray
from tropism.drivers.multi_agent.critic_state import MOST_VALUES
from tropism.envs.multi_agent.batch import JointEnvs
from tropism.envs.multi_agent.joint import TURN
from tropism.envs.multi_agent.pettingzoo import Turn
from tropism.envs.shared_state import flat_arrays
from tropism.spaces.teams import Name
from tropism.spaces.validation import locate_error
from tropism.utils.errors import TropismError, warn

_SEED = 2**31 + 2**20
_EPISODES, _EPISODES_IF_SHARED = 60, 5
_CORRELATION, _RISK = -0.4, 1e-3
"""Rewards are opposed if they correlate below this, and chance would explain that only so often."""
_ALLIED, _STATE_STEPS = 0.7, 5
_REPEATS = 10
"""The times that a move must have come again, to show that it always has the same outcome."""
_WATCHED_EPISODES = 300


def sides_of(rewards: HostArray) -> list[list[int]]:
    """Group the columns that are equal wherever both are present, which is not NaN."""
    sides: list[list[int]] = []
    for i, column in enumerate(rewards.T):
        alike = (x for x in sides if not (abs(rewards[:, x] - column[:, None]) > 0).any())
        if side := next(alike, None):
            side.append(i)
        else:
            sides.append([i])
    return sides


def are_opposed(samples: HostArray, sides: Sequence[Sequence[int]]) -> bool:
    """Return whether one side gains as the others lose, given a row of amounts for each sample."""
    from scipy.special import stdtr

    if len(sides) < 2 or len(samples) < 3:
        return False
    means = np.stack([samples[:, side].mean(1) for side in sides], 1)
    own = means - means.mean(0)
    others = own.sum(1, keepdims=True) - own
    size = np.sqrt((own**2).sum(0) * (others**2).sum(0))
    lowest = ((own * others).sum(0) / np.where(size > 0, size, np.inf)).min()
    if lowest < 1e-9 - 1:  # The sum is constant.
        return True
    freedom = len(samples) - 2
    chance = stdtr(freedom, lowest * np.sqrt(freedom / max(1 - lowest**2, 1e-12))) * len(sides)
    return bool(lowest < _CORRELATION and chance < _RISK)


@dataclasses.dataclass
class Probe:
    """What random play has shown."""

    names: list[Name]
    turn_based: bool
    state_size: int = 0
    """The size of the environment's `state()`, or 0 if it has none of a fixed size."""
    rewards: list[list[float]] = dataclasses.field(default_factory=list)
    returns: list[list[float]] = dataclasses.field(default_factory=list)
    outcomes: dict[bytes, bytes] = dataclasses.field(default_factory=dict)
    same_states: list[bool] = dataclasses.field(default_factory=list)
    """For a few steps, whether the state was just the agents' observations, joined."""
    repeats: int = 0
    predictable: bool = True
    """Whether each observation and action has always had the same outcome."""

    def run(
        self, envs: JointEnvs, policy: Callable[..., Any], most_steps: int, seconds: float | None
    ) -> None:
        """Play episodes in the first environment. With no steps, only look at its state."""
        sizes, deadline = set(), time.monotonic() + (seconds or np.inf)
        while True:
            envs.reads_state = True
            turn, length = _turn(envs.reset({0: {"seed": _SEED + len(self.returns)}})), 0
            sizes.add(0 if turn.state is None else len(turn.state))
            self.state_size = max(sizes) * (len(sizes) == 1)
            while turn.present and len(self.rewards) < most_steps and time.monotonic() < deadline:
                try:
                    actions = policy(turn.observations, turn.infos)
                except TropismError as error:
                    raise locate_error(error, 0, length) from None
                move = _digest([*actions], turn.observations, actions) if self.turn_based else b""
                envs.reads_state = length < _STATE_STEPS and 0 < self.state_size <= MOST_VALUES
                turn, length = _turn(envs.step({0: actions})), length + 1
                self._add_step(move, turn)
            if turn.present or not length:
                return
            assert turn.returns is not None
            self.returns.append([turn.returns[name] for name in self.names])
            shared = len(self.returns) == _EPISODES_IF_SHARED and len(self.sides) == 1
            if len(self.returns) == _EPISODES or (shared and np.ptp(self.returns) > 0):
                return

    def _add_step(self, move: bytes, turn: Turn) -> None:
        self.rewards.append([turn.rewards.get(name, np.nan) for name in self.names])
        if turn.state is not None and turn.observations:
            observed = np.concatenate([np.zeros(0), *flat_arrays(turn.observations)])
            self.same_states.append(np.array_equal(turn.state, observed.astype(np.float32)))
        if self.turn_based:
            outcome = _digest(turn.present, turn.observations, turn.rewards)
            self.repeats += move in self.outcomes
            self.predictable &= self.outcomes.setdefault(move, outcome) == outcome

    @property
    def _steps(self) -> HostArray:
        return np.reshape(self.rewards, (-1, len(self.names)))

    @property
    def sides(self) -> list[list[int]]:
        return sides_of(self._steps)

    @property
    def allies(self) -> list[list[int]]:
        """The `sides`, joined where their returns rise and fall together."""
        joined: list[list[int]] = []
        returns = np.reshape(self.returns, (-1, len(self.names)))
        for side in self.sides:
            pairs = ((x, returns[:, [x[0], side[0]]]) for x in joined if len(returns) >= _REPEATS)
            varied = ((x, pair) for x, pair in pairs if np.ptp(pair, 0).all())
            if ally := next((x for x, pair in varied if np.corrcoef(pair.T)[0, 1] > _ALLIED), None):
                ally += side
            else:
                joined.append(side)
        return joined if len(joined) > 1 else self.sides

    @property
    def opposed(self) -> bool:
        """Whether the returns are opposed, or else the changes in reward from round to round."""
        steps, turns = np.nan_to_num(self._steps), len(self.names) if self.turn_based else 1
        rounds = steps[: len(steps) // turns * turns].reshape(-1, turns, len(self.names)).sum(1)
        changes, returns = np.diff(rounds, axis=0)[::2], np.array(self.returns)
        return are_opposed(returns, self.sides) or are_opposed(changes, self.sides)

    @property
    def perfect_information(self) -> bool:
        """Whether agents take turns, and what one observes and does decides what follows."""
        return self.turn_based and self.predictable and self.repeats >= _REPEATS


def _turn(results: Mapping[int, Any]) -> Turn:
    if results[0] is None:
        raise TropismError("The environment failed in its first episodes, under random actions.")
    return results[0].info[TURN]


def _digest(names: list[Name], *values: Any) -> bytes:
    data = repr(names).encode() + b"".join(x.tobytes() for x in flat_arrays(values))
    return hashlib.blake2b(data, digest_size=16).digest()


class OppositionWatch:
    """Warns if rewards prove to be opposed, which random play was too poor to show."""

    def __init__(self, layout: TeamLayout) -> None:
        self._names, self._active = layout.names, layout.rewards is None and not layout.self_play
        self._returns = collections.deque[list[float]](maxlen=_WATCHED_EPISODES)

    def add(self, returns: Mapping[Name, float]) -> None:
        if self._active:
            self._returns.append([returns[name] for name in self._names])

    def warn_once(self) -> None:
        if len(self._returns) < _WATCHED_EPISODES:
            return
        returns = np.array(self._returns)
        self._returns.clear()
        if np.ptp(returns.sum(1)) < 0.1 * np.ptp(returns, 0).max() and are_opposed(
            returns, sides_of(returns)
        ):
            self._active = False
            warn(
                "The agents' returns oppose each other, which random play did not show. Their "
                "mean then says nothing, and training against only the newest opponent may go in "
                "circles. Train a new team with rewards='opposed'."
            )
