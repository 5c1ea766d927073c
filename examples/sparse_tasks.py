"""Two small problems whose rewards are rare, and whose optimal expected return is known.

Importing this module registers:

    applied/Stockroom-v0   a distant reward, and an easy decoy
    applied/Crane-v0       a goal to reach, with a continuous action

`score(mean_return)` is 0 for the random policy and 1 for the optimal one.
"""

import gymnasium as gym
import numpy as np
from applied_tasks import Task
from gymnasium import spaces


class Stockroom(Task):
    """A robot must fetch a key card (K), pass a locked door (D) and reach a pallet (G).

    It observes its row, its column and whether it holds the card, and moves up, down, left or
    right. The pallet pays 1, and a parcel (p) near the start pays 0.1. Either ends the episode.
    Random play reaches the pallet about once in a million episodes.
    """

    OPTIMAL, RANDOM, HORIZON = 1.0, 0.063639, 60
    MAP = (
        "###########",
        "#S..p#...K#",
        "#....#....#",
        "#.........#",
        "#....#....#",
        "#######D###",
        "#G...#....#",
        "#....#....#",
        "#.........#",
        "###########",
    )
    MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))

    action_space = spaces.Discrete(4)
    observation_space = spaces.Box(np.zeros(3, np.float32), np.float32([9, 10, 1]))

    def _start(self):
        self._state = 1, 1, 0

    def _observe(self):
        return np.array(self._state, np.float32)

    def step(self, action):
        (row, column, card), (down, right) = self._state, self.MOVES[action]
        cell = self.MAP[row + down][column + right]
        if cell != "#" and (cell != "D" or card):
            self._state = row + down, column + right, card | (cell == "K")
        reward = {"G": 1.0, "p": 0.1}.get(cell, 0.0)
        self._t += 1
        truncated = not reward and self._t == self.HORIZON
        return self._observe(), reward, reward > 0, truncated, {"is_success": cell == "G"}


class Crane(Task):
    """Bring an overhead crane's hook to a given point of a 20 x 12 x 8 m hall, and hold it there.

    The spaces follow Gymnasium-Robotics. "observation" is the hook's position and the load in
    tonnes. The action is each drive's share of its top speed, which a load reduces. The reward is 0
    within 0.4 m of the goal on every axis, and otherwise -1.
    """

    OPTIMAL, RANDOM, HORIZON, TRUNCATES = -9.0216, -49.9873, 50, True
    HALL, SPEEDS = np.array([20.0, 12.0, 8.0]), np.array([1.2, 0.8, 0.6])
    LOADS, HALF_SPEED_LOAD, TOLERANCE = (0.0, 2.0, 5.0), 10.0, 0.4

    action_space = spaces.Box(-1.0, 1.0, (3,))
    observation_space = spaces.Dict(
        observation=spaces.Box(0.0, np.append(HALL, max(LOADS)), dtype=np.float64),
        achieved_goal=spaces.Box(0.0, HALL, dtype=np.float64),
        desired_goal=spaces.Box(0.0, HALL, dtype=np.float64),
    )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal) <= self.TOLERANCE).all(axis=-1) - 1.0

    def _start(self):
        self._hook, self._goal = self.np_random.random((2, 3)) * self.HALL
        self._load = self.LOADS[self.np_random.integers(len(self.LOADS))]

    def _observe(self):
        return {
            "observation": np.append(self._hook, self._load),
            "achieved_goal": self._hook.copy(),
            "desired_goal": self._goal.copy(),
        }

    def _advance(self, action):
        move = self.SPEEDS / (1 + self._load / self.HALF_SPEED_LOAD) * action
        self._hook = np.clip(self._hook + move, 0.0, self.HALL)
        return float(self.compute_reward(self._hook, self._goal, {}))


TASKS = {f"applied/{task.__name__}-v0": task for task in (Stockroom, Crane)}
for _id, _task in TASKS.items():
    if _id not in gym.registry:
        gym.register(_id, entry_point=f"{__name__}:{_task.__name__}")
