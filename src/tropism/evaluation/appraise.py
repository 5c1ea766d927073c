"""`appraise`: what an agent makes of one observation."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tropism.agent.agent import Agent, core_of
from tropism.algorithms.common.rewards import RewardTransform
from tropism.core import randomness
from tropism.core.schedules import ScheduleTable
from tropism.data.buffers import split_buffers
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.spaces.validation import read_observation
from tropism.utils.errors import TropismWarning

ByPart = dict[str, NDArray[np.float32]]

_SAMPLES = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Appraisal:
    """The dicts are by the name of an action's part, and hold the parts that they apply to."""

    action: Any
    """What the deterministic policy plays."""
    value: float | None
    """The expected discounted return, in your unit of reward. None if there is no critic."""
    probabilities: ByPart
    """In the part's shape, with a last axis over its options. A bit's options are 0 and 1."""
    q_values: ByPart
    """Likewise: the value if only this element of `action` changed. NaN for an illegal option."""
    std: ByPart
    """For numbers, the spread of a stochastic policy, in your units."""


def appraise(
    agent: Agent,
    observation: Any,
    info: Mapping[str, Any] | None = None,
    *,
    mask: Any = None,
    history: Iterable[Any] = (),
) -> Appraisal:
    """Each action part's probabilities or Q-values for an observation, and its value.

    `info` and `mask` are as for `Agent.act`. An agent with a memory first sees `history`, the
    earlier observations of the episode. Their number also tells how many steps are left, which
    matters to the value if episodes have a fixed length and rewards have a large constant.
    """
    learner = core_of(agent).selected
    problem, actor = learner.problem, learner.actor
    readings = [read_observation(problem, earlier, None, None, None) for earlier in history]
    readings.append(read_observation(problem, observation, info, mask, learner.masked))
    length = 2 ** (len(readings) - 1).bit_length()  # So that few lengths are compiled.
    rows: Any = zero_trajectory(problem, (length, 1), actor.backbone.carry_size, np)
    for t, reading in enumerate(readings):
        for field, value in zip(rows.observation.values(), reading.fields, strict=True):
            field[t, 0] = value
        rows.mask[t, 0], rows.valid[t, 0] = True if reading.mask is None else reading.mask, True

    if (rewards := learner.rewards) is not None:
        _warn_of_doubt(jax.device_get(rewards), len(readings) - 1)
    state = split_buffers(learner.state)[1]
    found = jax.device_get(_appraise(learner.schedule_table, state, rows, len(readings) - 1))
    action, value, probabilities, q_values, samples = found
    leaves = {leaf.name: leaf for leaf in problem.actions.leaves}
    spreads = zip(leaves.values(), problem.actions.to_user(samples, actor.scaled), strict=True)
    return Appraisal(
        action=problem.actions.write(action[None], actor.scaled)[0],
        value=None if value is None else float(value),
        probabilities={k: x.reshape(*leaves[k].shape, -1) for k, x in probabilities.items()},
        q_values={k: x.reshape(*leaves[k].shape, -1) for k, x in q_values.items()},
        std={leaf.name: x.std(0) for leaf, x in spreads if leaf.continuous and len(x) > 1},
    )


def _warn_of_doubt(rewards: RewardTransform, step: int) -> None:
    if rewards.offset and rewards.statistics.shortest and not step:
        message = (
            f"Each step earns about {rewards.offset:.4g} whatever the action, and the values count "
            f"that for a whole episode. For a later step, give the earlier observations as history."
        )
        warnings.warn(message, TropismWarning, stacklevel=3)
    effect = rewards.effect
    if effect.penalty_scale < 1 and not (rewards.statistics.fixed_length and rewards.unexplained):
        message = (
            "Rare penalties outweigh all other rewards by so much that they were scaled by "
            f"{effect.penalty_scale:.2g} for learning. The values understate them by that factor."
        )
        warnings.warn(message, TropismWarning, stacklevel=3)


@jax.jit
def _appraise(
    schedule_table: ScheduleTable, state: Any, rows: Trajectory, t: int
) -> tuple[Any, ...]:
    algorithm = schedule_table.at(0)
    actor = algorithm.policy(state)
    policy = actor.distribution(rows)
    values = algorithm.values(state, rows.replace(action=policy.mode()))
    policy, values = jax.tree.map(lambda x: x[t, 0], (policy, values))
    samples = policy.mode()[None]
    if policy.noise_size:
        noise = randomness.uniform(
            jax.random.key(0, impl="threefry2x32"), (_SAMPLES, policy.noise_size)
        )
        samples = jax.vmap(policy.sample)(noise)
    return policy.mode(), values.value, policy.probabilities_by_leaf(), values.options, samples
