"""Four classic control problems, with the dynamics, limits and spaces of Gymnasium's."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from tropism.utils.parsing import read_count


class State(NamedTuple):
    physics: Float[Array, " size"]
    time: Int[Array, ""]


def _box(high: list[float], low: list[float] | None = None) -> spaces.Box:
    top = np.array(high, np.float32)
    return spaces.Box(-top if low is None else np.array(low, np.float32), top)


def _wrap_angle(angle: Array) -> Array:
    return (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi


@dataclasses.dataclass(frozen=True)
class _Classic:
    """A control problem with a uniform initial state, deterministic dynamics and a time limit."""

    observation_space: ClassVar[spaces.Box]
    action_space: ClassVar[spaces.Space[Any]]
    _initial_range: ClassVar[spaces.Box]

    max_episode_steps: int

    def __post_init__(self) -> None:
        limit = read_count("max_episode_steps", self.max_episode_steps)
        object.__setattr__(self, "max_episode_steps", limit)

    def reset(self, key: PRNGKeyArray) -> tuple[State, Array, dict[str, Any]]:
        box = self._initial_range
        physics = jax.random.uniform(key, box.low.shape, jnp.float32, box.low, box.high)
        return State(physics, jnp.zeros((), jnp.int32)), self._observe(physics), {}

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> tuple[Any, ...]:
        physics, reward, terminated = self._dynamics(state.physics, action)
        time = state.time + 1
        truncated = time >= self.max_episode_steps
        return State(physics, time), self._observe(physics), reward, terminated, truncated, {}

    def _observe(self, physics: Array) -> Array:
        return physics

    def _dynamics(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        """Return the next physical state, the reward, and whether the episode has terminated."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class CartPole(_Classic):
    """Balance a pole by pushing its cart left or right (Barto, Sutton and Anderson 1983)."""

    _TRACK, _TILT = 2.4, math.radians(12)
    observation_space = _box([2 * _TRACK, np.inf, 2 * _TILT, np.inf])
    action_space = spaces.Discrete(2)
    _initial_range = _box([0.05] * 4)

    max_episode_steps: int = 500

    def _dynamics(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        gravity, pole_mass, total_mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
        _, speed, angle, spin = physics
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        lever = pole_mass * half_length / total_mass
        push = jnp.where(action == 1, 10.0, -10.0) / total_mass + lever * spin**2 * sin
        angular = (gravity * sin - cos * push) / (half_length * 4 / 3 - lever * cos**2)
        physics += dt * jnp.stack([speed, push - lever * angular * cos, spin, angular])
        return physics, 1.0, (abs(physics[0]) > self._TRACK) | (abs(physics[2]) > self._TILT)


@dataclasses.dataclass(frozen=True)
class Pendulum(_Classic):
    """Swing a pendulum up with a weak motor, and hold it there."""

    observation_space = _box([1, 1, 8])
    action_space = _box([2])
    _initial_range = _box([math.pi, 1])

    max_episode_steps: int = 200
    g: float = 10.0

    def _observe(self, physics: Array) -> Array:
        return jnp.stack([jnp.cos(physics[0]), jnp.sin(physics[0]), physics[1]])

    def _dynamics(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        (angle, spin), torque, dt = physics, action[0].clip(-2, 2), 0.05
        cost = _wrap_angle(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + dt * (1.5 * self.g * jnp.sin(angle) + 3 * torque)).clip(-8, 8)
        return jnp.stack([_wrap_angle(angle + dt * spin), spin]), -cost, False


@dataclasses.dataclass(frozen=True)
class Acrobot(_Classic):
    """Swing a two-link arm above a line, with a motor only at the elbow (Sutton 1996)."""

    observation_space = _box([1, 1, 1, 1, 4 * math.pi, 9 * math.pi])
    action_space = spaces.Discrete(3)
    _initial_range = _box([0.1] * 4)

    max_episode_steps: int = 500

    def _observe(self, physics: Array) -> Array:
        circles = jnp.stack([jnp.cos(physics[:2]), jnp.sin(physics[:2])], 1)
        return jnp.concatenate([circles.reshape(4), physics[2:]])

    def _dynamics(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        dt, torque = 0.2, action - 1.0
        k1 = self._derivatives(physics, torque)
        k2 = self._derivatives(physics + dt / 2 * k1, torque)
        k3 = self._derivatives(physics + dt / 2 * k2, torque)
        k4 = self._derivatives(physics + dt * k3, torque)
        physics += dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        limit = self.observation_space.high[4:]
        physics = jnp.concatenate([_wrap_angle(physics[:2]), physics[2:].clip(-limit, limit)])
        reached = -jnp.cos(physics[0]) - jnp.cos(physics[0] + physics[1]) > 1
        return physics, jnp.where(reached, 0.0, -1.0), reached

    @staticmethod
    def _derivatives(physics: Array, torque: Array) -> Array:
        """Return d(physics)/dt for links of unit mass, length and inertia, with centred mass."""
        shoulder, elbow, shoulder_spin, elbow_spin = physics
        sin, cos = jnp.sin(elbow), jnp.cos(elbow)
        inertia, coupling, lower_inertia = 3.5 + cos, 1.25 + cos / 2, 1.25
        lower_weight = 4.9 * jnp.sin(shoulder + elbow)
        coriolis = sin * elbow_spin * (elbow_spin / 2 + shoulder_spin)
        upper = 14.7 * jnp.sin(shoulder) + lower_weight - coriolis
        lower = torque - sin * shoulder_spin**2 / 2 - lower_weight
        elbow_rate = (lower + coupling / inertia * upper) / (lower_inertia - coupling**2 / inertia)
        shoulder_rate = -(coupling * elbow_rate + upper) / inertia
        return jnp.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate])


@dataclasses.dataclass(frozen=True)
class MountainCar(_Classic):
    """Rock an underpowered car out of a valley (Moore 1990)."""

    observation_space = _box([0.6, 0.07], low=[-1.2, -0.07])
    action_space = spaces.Discrete(3)
    _initial_range = _box([-0.4, 0], low=[-0.6, 0])

    max_episode_steps: int = 200

    def _dynamics(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        position, speed = physics
        speed = (speed + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * position)).clip(-0.07, 0.07)
        position = (position + speed).clip(-1.2, 0.6)
        speed = jnp.where((position <= -1.2) & (speed < 0), 0.0, speed)
        return jnp.stack([position, speed]), -1.0, (position >= 0.5) & (speed >= 0)
