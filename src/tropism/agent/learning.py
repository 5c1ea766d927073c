"""The pure functions through which every driver initialises, explores and learns."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from tropism.algorithms import Algorithm
from tropism.core.buffers import join_buffers, split_buffers
from tropism.core.distributions import draw_noise
from tropism.core.errors import TropismError
from tropism.core.flat import Flat
from tropism.core.masks import dead_ends
from tropism.core.schedules import Timetable
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory
from tropism.core.trees import all_finite
from tropism.policy.actor import map_actors

INIT, NOISE, UPDATE, ENVS = range(4)
"""What a key is for."""


class Clock(NamedTuple):
    """Where a run stands. All its randomness follows from the first two fields."""

    seed: UInt32[Array, "2"]
    rollouts: UInt32[Array, ""]
    steps: Float[Array, ""]
    """A float, which cannot overflow. It feeds schedules; the exact count stays on the host."""

    def key(self, purpose: int) -> PRNGKeyArray:
        """Threefry's streams are independent even for neighbouring keys, so none needs hashing."""
        data = self.seed + jnp.stack([jnp.uint32(purpose), self.rollouts])
        return jax.random.wrap_key_data(data, impl="threefry2x32")


@functools.partial(jax.jit, static_argnames="problem")
def initial_state(timetable: Timetable, problem: Problem, clock: Clock) -> Any:
    return timetable.at(0).init(problem, clock.key(INIT))


@functools.partial(jax.jit, static_argnames="shape")
def rollout_noise(clock: Clock, shape: tuple[int, int, int]) -> Float[Array, "T B noise"]:
    return draw_noise(clock.key(NOISE), shape)


def learn(
    timetable: Timetable, state: Any, trajectory: Trajectory, clock: Clock
) -> tuple[Any, Flat]:
    """One update and its metrics.

    One that is not finite is not `applied`. That one reports zeros, and so does one that takes no
    `gradient_steps`, as during a warm-up.
    """
    now: Algorithm = timetable.at(clock.steps)
    stuck = dead_ends(now.policy(state).actions, trajectory.next_mask).values()
    terminated = trajectory.terminated | (trajectory.done & sum(stuck, jnp.array(False)))
    trajectory = trajectory.replace(terminated=terminated)

    learned, metrics = now.update(state, trajectory, clock.key(UPDATE))
    for name, metric in metrics.items():
        if jnp.ndim(metric):
            raise TropismError(f"The metric {name!r} has shape {metric.shape}. Return its mean.")
    learned = map_actors(lambda actor: actor.visited(trajectory), learned)
    buffers, learned = split_buffers(learned)
    applied = all_finite(learned) & trajectory.valid.any()
    report = Flat.of({**metrics, "learning_rate": now.learning_rate, "updates": 1.0})
    counts = applied & (metrics.get("gradient_steps", 1) > 0)
    report = jax.tree.map(lambda x: jnp.where(counts, x, 0.0), report)
    kept = jax.lax.cond(applied, lambda: learned, lambda: split_buffers(state)[1])
    return join_buffers(buffers, kept), Flat.of({**report.tree(), "applied": applied})


@functools.partial(jax.jit, donate_argnames="buffers")
def learn_in_place(
    buffers: Any, rest: Any, timetable: Timetable, trajectory: Trajectory, clock: Clock
) -> tuple[Any, Any, Flat]:
    """`learn` on a split state, whose buffers are used up."""
    state, report = learn(timetable, join_buffers(buffers, rest), trajectory, clock)
    return *split_buffers(state), report
