"""Regroups rollouts into whole episodes, whichever driver they come from."""

from typing import Self

import jax
import jax.numpy as jnp

from tropism.data.buffers import Buffer
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.spaces.space import Problem


class EpisodeBuffer(Buffer):
    """Holds each environment's unfinished episode back until it ends."""

    held: Trajectory

    @classmethod
    def empty(cls, problem: Problem, carry_size: int, longest: int) -> Self:
        return cls(zero_trajectory(problem, (longest, problem.envs), carry_size, jnp))

    def regroup(self, envs: int) -> Self:
        return jax.tree.map(lambda x: jnp.zeros((len(x), envs, *x.shape[2:]), x.dtype), self)

    def add(self, rollout: Trajectory) -> tuple[Self, Trajectory]:
        """The episodes that have now ended, end to end in their columns, then padding.

        One that was abandoned, or has outgrown the buffer, is released as truncated.
        """
        longest = len(self.held.valid)
        kept = self.held.valid.sum(0)
        total = kept + rollout.valid.sum(0)
        time = jnp.arange(longest + len(rollout.valid))[:, None]
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), self.held, rollout)
        rows = _take(joined, jnp.where(time < kept, time, time - kept + longest))

        valid = time < total
        abandoned = jnp.roll(rows.first, -1, 0) & (time + 1 < total)
        ended = jnp.where(valid & (rows.done | abandoned), time + 1, 0).max(0)
        ended = jnp.where(total - ended > longest, total, ended)
        cut = (abandoned | (time + 1 == ended)) & ~rows.terminated
        finished = rows.replace(valid=time < ended, truncated=rows.truncated | cut)
        rest = time[:longest] + ended
        return type(self)(_take(rows, rest).replace(valid=rest < total)), finished


def _take(rows: Trajectory, time: jax.Array) -> Trajectory:
    lanes = jnp.arange(time.shape[1])
    return jax.tree.map(lambda x: x.at[time, lanes].get(mode="clip"), rows)
