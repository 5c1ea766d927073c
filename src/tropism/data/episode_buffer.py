"""Regroups rollouts into whole episodes, whichever driver they come from."""

from typing import Self

import jax
import jax.numpy as jnp

from tropism.data.buffers import Buffer
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.spaces.problem import Problem


class EpisodeBuffer(Buffer):
    """Stores each environment's unfinished episode until it ends."""

    held: Trajectory

    @classmethod
    def empty(cls, problem: Problem, carry_size: int, longest: int) -> Self:
        return cls(zero_trajectory(problem, (longest, problem.envs), carry_size, jnp))

    def regroup(self, envs: int) -> Self:
        return jax.tree.map(lambda x: jnp.zeros((len(x), envs, *x.shape[2:]), x.dtype), self)

    def add(self, rollout: Trajectory) -> tuple[Self, Trajectory]:
        """Add a rollout, and return the finished episodes, end to end in their padded columns.

        An episode that was abandoned, or is longer than the buffer, is returned as truncated.
        """
        longest = len(self.held.valid)
        kept = self.held.valid.sum(0)
        total = kept + rollout.valid.sum(0)
        time = jnp.arange(longest + len(rollout.valid))[:, None]
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), self.held, rollout)
        steps = _take(joined, jnp.where(time < kept, time, time - kept + longest))

        valid = time < total
        abandoned = jnp.roll(steps.first, -1, 0) & (time + 1 < total)
        ended = jnp.where(valid & (steps.done | abandoned), time + 1, 0).max(0)
        ended = jnp.where(total - ended > longest, total, ended)
        truncated = (abandoned | (time + 1 == ended)) & ~steps.terminated
        finished = steps.replace(valid=time < ended, truncated=steps.truncated | truncated)
        rest = time[:longest] + ended
        return type(self)(_take(steps, rest).replace(valid=rest < total)), finished


def _take(steps: Trajectory, time: jax.Array) -> Trajectory:
    env_index = jnp.arange(time.shape[1])
    return jax.tree.map(lambda x: x.at[time, env_index].get(mode="clip"), steps)
