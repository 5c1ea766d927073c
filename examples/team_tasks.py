"""A team problem whose optimum is known, and rivals for PettingZoo's own environments."""

import itertools

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Feeder(ParallelEnv):
    """Three alike workshops fire their kilns from one transformer, for 24 hours.

    Each hour a workshop has no job, or a small, large or rush one, which only it sees. It idles or
    fires at power 1 or 2, as far as its job allows. If the transformer's heat plus the total power
    exceeds 4, the breaker opens and that hour's jobs are lost. All get the same reward.

    OPTIMAL is the best of all policies in which each workshop sees only its own observation. It
    gives them different roles: the best rule that all three share scores 0.79. With `numbered`,
    each observes its own number.
    """

    OPTIMAL, RANDOM = 119.0229, 62.5004
    HORIZON, TRIP, COOLING = 24, 4, 2
    JOBS = (0.1, 0.3, 0.35, 0.25)
    PAY = ((0.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 1.5, 4.0), (0.0, 2.0, 7.0))  # By job and power.
    MASKS = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 1, 1]], np.int8)
    metadata = {"name": "feeder_v0"}  # noqa: RUF012

    def __init__(self, numbered=True):
        self.possible_agents, self.numbered = [f"workshop_{i}" for i in range(3)], numbered
        self._space = spaces.Dict(
            number=spaces.Discrete(3),
            job=spaces.Discrete(4),
            heat=spaces.Box(0, self.TRIP - self.COOLING, (1,)),
            hours_left=spaces.Box(0, self.HORIZON, (1,)),
            action_mask=spaces.MultiBinary(3),
        )
        self._rng = np.random.default_rng()

    @classmethod
    def score(cls, mean_return):
        """Return 0 for random play, and 1 for the optimum."""
        return (mean_return - cls.RANDOM) / (cls.OPTIMAL - cls.RANDOM)

    def observation_space(self, agent):
        return self._space

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([*self._jobs[self._hour], self._heat, self.HORIZON - self._hour], "f")

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents, self._hour, self._heat = self.possible_agents.copy(), 0, 0
        self._jobs = self._rng.choice(4, (self.HORIZON + 1, 3), p=self.JOBS).tolist()
        return self._observe(), {name: {} for name in self.agents}

    def step(self, actions):
        names = self.agents
        moves = [
            (job, int(actions[x])) for x, job in zip(names, self._jobs[self._hour], strict=True)
        ]
        if not all(self.MASKS[move] for move in moves):
            raise ValueError(f"One of the actions {actions} is masked.")
        heat = self._heat + sum(power for _, power in moves)
        pay = sum(self.PAY[job][power] for job, power in moves) if heat <= self.TRIP else 0.0
        self._heat, self._hour = max(min(heat, self.TRIP) - self.COOLING, 0), self._hour + 1
        done = self._hour == self.HORIZON
        self.agents = [] if done else names
        outcome = (dict.fromkeys(names, x) for x in (pay, done, False))
        return self._observe(), *outcome, {name: {} for name in names}

    def _observe(self):
        jobs = self._jobs[self._hour]
        return {
            name: {
                "number": np.int64(i * self.numbered),
                "job": np.int64(jobs[i]),
                "heat": np.array([self._heat], np.float32),
                "hours_left": np.array([self.HORIZON - self._hour], np.float32),
                "action_mask": self.MASKS[jobs[i]].copy(),
            }
            for i, name in enumerate(self.possible_agents)
        }


def _towards(observation, landmark, braking):
    """Return the action of simple_spread that moves an agent to a landmark."""
    aim = observation[4 + 2 * landmark : 6 + 2 * landmark] - braking * observation[:2]
    axis = int(abs(aim).argmax())
    return 0 if abs(aim[axis]) < 0.03 else 1 + 2 * axis + int(aim[axis] > 0)


def own_landmark(observations, braking=0.3):
    """A rule for simple_spread: agent i goes to landmark i."""
    return {name: _towards(x, i, braking) for i, (name, x) in enumerate(observations.items())}


def nearest_landmarks(observations, braking=0.3):
    """A better rule: at each step, the assignment with the least total distance."""
    count = len(observations)
    distances = [np.hypot(*x[4 : 4 + 2 * count].reshape(-1, 2).T) for x in observations.values()]
    orders = itertools.permutations(range(count))
    best = min(orders, key=lambda order: sum(x[i] for x, i in zip(distances, order, strict=True)))
    pairs = zip(observations.items(), best, strict=True)
    return {name: _towards(x, i, braking) for (name, x), i in pairs}


_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def losing_lines(policy, first):
    """Count the games of tic-tac-toe that a policy loses, over every choice of its opponent."""

    def search(own, other, to_move):
        if any(other.issuperset(line) for line in _LINES):
            return 1
        free = [cell for cell in range(9) if cell not in own | other]
        if not free or any(own.issuperset(line) for line in _LINES):
            return 0
        if not to_move:
            return sum(search(own, other | {cell}, True) for cell in free)
        planes = np.array([[cell in own, cell in other] for cell in range(9)], np.int8)
        observation = {"observation": planes.reshape(3, 3, 2), "action_mask": 1 - planes.sum(1)}
        return search(own | {int(policy(observation))}, other, False)

    return search(frozenset(), frozenset(), first)


class TwoMovesAhead:
    """Plays connect four: it wins if it can, and avoids moves after which the opponent can."""

    def __init__(self):
        self.games = 0

    def reset(self):
        self.games += 1
        self._rng = np.random.default_rng(self.games)

    def __call__(self, observation):
        own, other = np.moveaxis(observation["observation"], -1, 0)
        board, legal = own - other, np.flatnonzero(observation["action_mask"])
        after = {column: _dropped(board, column, 1) for column in legal}
        winning = [column for column in legal if _has_four(after[column] == 1)]
        safe = [column for column in legal if not _can_win(after[column], -1)]
        return int(self._rng.choice(winning or safe or legal))


def _dropped(board, column, piece):
    board = board.copy()
    board[np.flatnonzero(board[:, column] == 0)[-1], column] = piece
    return board


def _can_win(board, piece):
    return any(_has_four(_dropped(board, x, piece) == piece) for x in np.flatnonzero(board[0] == 0))


def _has_four(pieces):
    bits = int.from_bytes(np.packbits(pieces, axis=1).tobytes())  # A row has a spare bit.
    pairs = ((bits & bits >> shift, shift) for shift in (1, 7, 8, 9))
    return any(pair & pair >> 2 * shift for pair, shift in pairs)
