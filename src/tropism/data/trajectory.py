"""The record of experience that every driver produces and every algorithm learns from."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from tropism.core.types import HostArray
from tropism.spaces.capacity import capacity_for, with_rows
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)  # Fields of an Equinox module are slow for the host to read.
class Trajectory:
    """`T` consecutive steps of each of `B` environments.

    Column `b` of one trajectory continues in column `b` of the next. Observations are raw, in their
    stored form; actions and masks are the vectors that `ActionSpace` describes.
    """

    observation: Mapping[str, Shaped[Array, "T B ..."]]
    mask: Bool[Array, "T B options"]
    carry: Float[Array, "T B carry"]
    """The policy's recurrent state before the step."""
    first: Bool[Array, "T B"]
    """Whether the step starts an episode. Recurrent states are reset here, and nowhere else."""
    action: Float[Array, "T B action"]
    log_prob: Float[Array, "T B"] | None
    """The action's log-probability under the policy that chose it. With None, an update uses the
    current policy, which either did choose it or is the best guess for recorded data."""
    reward: Float[Array, "T B"]
    terminated: Bool[Array, "T B"]
    """Whether the episode terminated, so that nothing is bootstrapped. It overrides `truncated`."""
    truncated: Bool[Array, "T B"]
    """Whether the episode was truncated, so that it is bootstrapped from `next_observation`."""
    next_observation: Mapping[str, Shaped[Array, "T B ..."]]
    """The observation after the step. At an episode's end it is the final one, not a reset's."""
    next_mask: Bool[Array, "T B options"]
    valid: Bool[Array, "T B"]
    """False on padding, which follows a column's last real step and holds finite values."""
    novelty: Int[Array, "T B"] | None = None
    """For a replay: the bucket of `Novelty`'s counts by which the step gets a bonus."""
    hindsight: "Trajectory | None" = None
    """For a replay: earlier steps with relabelled goals, in a multiple of `B` columns."""
    cost: Float[Array, "T B limits"] | None = None
    """With `limits`: the step's costs, in the order of `Problem.costs`."""

    @property
    def done(self) -> Bool[Array, "T B"]:
        return self.terminated | self.truncated

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def zero_trajectory(
    problem: Problem, shape: tuple[int, int], carry_size: int, xp: ModuleType
) -> Trajectory:
    """Return a trajectory of zeros, in arrays of the module `xp`."""

    def zeros(dtype: Any, *size: int) -> Any:
        return xp.zeros((*shape, *size), dtype)

    return Trajectory(
        observation=problem.observations.zeros(*shape, xp=xp),
        mask=zeros(bool, problem.actions.mask_size),
        carry=zeros("float32", carry_size),
        first=zeros(bool),
        action=zeros("float32", problem.actions.size),
        log_prob=zeros("float32"),
        reward=zeros("float32"),
        terminated=zeros(bool),
        truncated=zeros(bool),
        next_observation=problem.observations.zeros(*shape, xp=xp),
        next_mask=zeros(bool, problem.actions.mask_size),
        valid=zeros(bool),
        cost=zeros("float32", len(problem.costs)) if problem.costs else None,
    )


def stack_observations(space: Space, observed: Sequence[Sequence[HostArray]]) -> Mapping[str, Any]:
    """Join results of `Space.read` along a new first axis, in their stored form."""
    columns = list(zip(*observed, strict=True))
    arrays = [np.array(x, pack.leaf.storage) for pack, x in zip(space.packs, columns, strict=False)]
    for table, values in zip(space.tables.values(), columns[len(arrays) :], strict=True):
        rows = capacity_for(table, max(map(len, values)))
        arrays.append(np.stack([with_rows(x, rows) for x in values]))
    return space.fields(arrays)
