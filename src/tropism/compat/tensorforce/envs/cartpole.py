"""Tensorforce's `"custom_cartpole"`: a cart and pole whose physics is sampled for each episode."""

import math
from typing import Any

import numpy as np

_POSITION, _SPEED, _ANGLE, _SPIN = range(4)
_STEPS_TO_FAIL = 10
"""An episode ends at a speed beyond what the strongest push reaches in this many steps."""


class CartPoleMixin:
    """The cart and pole's dynamics. Each of the first four arguments is a number or a range."""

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
        self._gravity, self._dt = gravity, action_timedelta
        self._num_actions = None if action_continuous else 2 + action_noop
        self._observed = [_ANGLE, _SPIN, _SPEED] if state_velocities else [_ANGLE]
        if state_location:
            self._observed.append(_POSITION)
        spread = state_initial_max_velocity, state_initial_max_angle
        self._spread = np.array([0, *spread, state_initial_max_angle_velocity])

        (light, heavy), (short, long), (small, large), (weak, strong) = self._ranges
        total = small + light
        max_accel = strong * gravity / (total * short * (4 / 3 - heavy / total))
        min_accel = weak * gravity / ((large + heavy) * long * (4 / 3 - light / (large + heavy)))
        seconds = _STEPS_TO_FAIL * action_timedelta
        speed = seconds * (strong * gravity - light * short * min_accel) / total
        position = speed if state_location else math.inf
        self._limits = np.array([position, speed, math.pi / 4, seconds * max_accel])

    def states(self) -> Any:
        limits = self._limits[self._observed]
        return {"type": "float", "shape": limits.shape, "min_value": -limits, "max_value": limits}

    def actions(self) -> Any:
        if self._num_actions:
            return {"type": "int", "num_values": self._num_actions, "shape": ()}
        return {"type": "float", "shape": ()}

    def is_vectorizable(self) -> bool:
        return True

    def reset(self, num_parallel: int | None = None) -> Any:
        draw = np.random.uniform  # Global, so that the seed in an agent's config applies.
        self._physics = draw(*self._ranges.T)
        self._state = draw(-self._spread, self._spread, (num_parallel or 1, 4))
        self._indices = None if num_parallel is None else np.arange(num_parallel)
        states = self._state[:, self._observed]
        return states[0] if self._indices is None else (self._indices.copy(), states)

    def execute(self, actions: Any) -> Any:
        push = np.atleast_1d(actions)
        push = np.array([-1, 1, 0])[push] if self._num_actions else push
        (mass, length, cart, force), (_, speed, angle, spin) = self._physics, self._state.T
        sine, cosine, total = np.sin(angle), np.cos(angle), mass + cart
        drive = (push * force * self._gravity + mass * length * spin**2 * sine) / total
        inertia = length * (4 / 3 - mass * cosine**2 / total)
        angular_accel = (self._gravity * sine - drive * cosine) / inertia
        accel = drive - mass * length * angular_accel * cosine / total
        self._state = self._state + self._dt * np.stack([speed, accel, spin, angular_accel], 1)
        fallen = (abs(self._state) > self._limits).any(1)
        if self._indices is None:
            return self._state[0, self._observed], bool(fallen[0]), 1.0
        self._indices, self._state = self._indices[~fallen], self._state[~fallen]
        return self._indices.copy(), self._state[:, self._observed], fallen, np.ones(len(fallen))
