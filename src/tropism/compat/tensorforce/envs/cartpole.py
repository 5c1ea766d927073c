"""Tensorforce's `"custom_cartpole"`: a cart and pole whose physics is drawn for each episode."""

import math
from typing import Any

import numpy as np

from tropism.compat.tensorforce.environment import Environment

_POSITION, _SPEED, _ANGLE, _SPIN = range(4)
_STEPS_TO_FAIL = 10
"""A speed fails beyond what the strongest push would build up in this many steps."""


class CartPole(Environment):
    """Each of the first four arguments is a number or a range."""

    def __init__(
        self,
        pole_mass: Any = (0.05, 0.5),
        pole_length: Any = (0.1, 1.0),
        cart_mass: Any = (0.5, 1.5),
        relative_force: Any = (0.75, 1.5),
        gravity: float = 9.8,
        state_velocities: bool = True,
        state_location: bool = False,
        state_initial_max_angle: float = 0.05,
        state_initial_max_angle_velocity: float = 0.05,
        state_initial_max_velocity: float = 0.05,
        action_timedelta: float = 0.02,
        action_continuous: bool = False,
        action_noop: bool = True,
    ) -> None:
        ranges = pole_mass, pole_length, cart_mass, relative_force
        self._ranges = np.array([np.broadcast_to(x, 2) for x in ranges], float)
        self._gravity, self._seconds = gravity, action_timedelta
        self._options = None if action_continuous else 2 + action_noop
        self._shown = [_ANGLE, *[_SPIN, _SPEED] * state_velocities, *[_POSITION] * state_location]
        spread = state_initial_max_velocity, state_initial_max_angle
        self._spread = np.array([0, *spread, state_initial_max_angle_velocity])

        (light, heavy), (short, long), (small, large), (weak, strong) = self._ranges
        total = small + light
        most = strong * gravity / (total * short * (4 / 3 - heavy / total))
        least = weak * gravity / ((large + heavy) * long * (4 / 3 - light / (large + heavy)))
        reach = _STEPS_TO_FAIL * action_timedelta
        speed = reach * (strong * gravity - light * short * least) / total
        limits = speed if state_location else math.inf, speed, math.pi / 4, reach * most
        self._limits = np.array(limits)

    def states(self) -> Any:
        limits = self._limits[self._shown]
        return {"type": "float", "shape": limits.shape, "min_value": -limits, "max_value": limits}

    def actions(self) -> Any:
        kind = {"type": "int", "num_values": self._options} if self._options else {"type": "float"}
        return {**kind, "shape": ()}

    def is_vectorizable(self) -> bool:
        return True

    def reset(self, num_parallel: int | None = None) -> Any:
        draw = np.random.uniform  # Global, so that the seed in an agent's config applies.
        self._physics = draw(*self._ranges.T)
        self._state = draw(-self._spread, self._spread, (num_parallel or 1, 4))
        self._indices = None if num_parallel is None else np.arange(num_parallel)
        seen = self._state[:, self._shown]
        return seen[0] if self._indices is None else (self._indices.copy(), seen)

    def execute(self, actions: Any) -> Any:
        push = np.atleast_1d(actions)
        push = np.array([-1, 1, 0])[push] if self._options else push
        (mass, length, cart, force), (_, speed, angle, spin) = self._physics, self._state.T
        sine, cosine, total = np.sin(angle), np.cos(angle), mass + cart
        drive = (push * force * self._gravity + mass * length * spin**2 * sine) / total
        inertia = length * (4 / 3 - mass * cosine**2 / total)
        turning = (self._gravity * sine - drive * cosine) / inertia
        speeding = drive - mass * length * turning * cosine / total
        self._state = self._state + self._seconds * np.stack([speed, speeding, spin, turning], 1)
        fallen = (abs(self._state) > self._limits).any(1)
        if self._indices is None:
            return self._state[0, self._shown], bool(fallen[0]), 1.0
        self._indices, self._state = self._indices[~fallen], self._state[~fallen]
        return self._indices.copy(), self._state[:, self._shown], fallen, np.ones(len(fallen))
