"""`appraise`: an agent's action, probabilities and values for one observation."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tropism.agent.agent import Agent, core_of
from tropism.algorithms.common.rewards import RewardTransform
from tropism.core import randomness
from tropism.core.jit_arguments import Flattened
from tropism.core.schedules import ScheduleTable
from tropism.data.buffers import split_buffers
from tropism.data.trajectory import Trajectory, stack_observations, zero_trajectory
from tropism.policy.actor import Actor
from tropism.policy.host import HostActor
from tropism.spaces.leaf import Leaf
from tropism.spaces.validation import read_observation
from tropism.utils.errors import warn
from tropism.utils.html import html_table

ByPart = dict[str, NDArray[np.float32]]

_SAMPLES = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Appraisal:
    """The result of `appraise`. Each dict is keyed by the action parts to which it applies."""

    action: Any
    """The action of the deterministic policy."""
    value: float | None
    """The expected discounted return, in your unit of reward. None if there is no critic."""
    probabilities: ByPart
    """Each part's probabilities, in its shape plus an axis of options (0 and 1 if binary)."""
    q_values: ByPart
    """Each option's Q-value if only that element of `action` changed, or NaN if it is illegal."""
    std: ByPart
    """The standard deviation of a stochastic policy's continuous actions, in your units."""

    def _repr_html_(self) -> str:
        rows = [("Action", self.action), *([] if self.value is None else [("Value", self.value)])]
        kinds = {"Probabilities": self.probabilities, "Q-values": self.q_values}
        for kind, parts in {**kinds, "Standard deviation": self.std}.items():
            rows += [(f"{kind} of {k}", np.array2string(x, precision=4)) for k, x in parts.items()]
        return html_table((), rows)


def appraise(
    agent: Agent,
    observation: Any,
    info: Mapping[str, Any] | None = None,
    *,
    mask: Any = None,
    history: Iterable[Any] = (),
) -> Appraisal:
    """Return an observation's value, and each action part's probabilities or Q-values.

    `info` and `mask` are as for `Agent.act`. A recurrent agent first processes `history`, the
    earlier observations of the episode. Their number also gives the steps that remain, which
    affects the value if episodes have a fixed length and rewards have a large constant. With
    `max_action_change`, the previous action is the one that the policy takes in that history.
    """
    core_of(agent).require_alone("appraise")
    learner = core_of(agent).selected
    problem, actor = learner.problem, learner.actor
    observations = [read_observation(problem, earlier, None, None, None) for earlier in history]
    observations.append(read_observation(problem, observation, info, mask, learner.masked))
    length = 2 ** (len(observations) - 1).bit_length()  # So that few lengths are compiled.
    trajectory: Any = zero_trajectory(problem, (length, 1), actor.carry_size, np)
    padded = [x.fields for x in observations + observations[-1:] * (length - len(observations))]
    fields = stack_observations(problem.observations, padded)
    trajectory = trajectory.replace(observation=jax.tree.map(lambda x: x[:, None], fields))
    for t, checked in enumerate(observations):
        trajectory.mask[t, 0] = True if checked.mask is None else checked.mask
        trajectory.valid[t, 0] = True
    if problem.actions.rate_limit:
        trajectory = _with_own_actions(actor, trajectory)
    carry = trajectory.carry[len(observations) - 1]

    if (rewards := learner.rewards) is not None:
        _warn_if_values_mislead(jax.device_get(rewards), len(observations) - 1)
    state = split_buffers(learner.state)[1]
    outputs = _appraise(learner.schedule_table, state, trajectory, len(observations) - 1)
    action, value, probabilities, q_values, samples = jax.device_get(outputs)
    action = actor.executed(carry[0], action)
    samples = actor.executed(carry.repeat(len(samples), 0), samples)
    leaves = {leaf.name: leaf for leaf in problem.actions.leaves}
    spreads = zip(leaves.values(), problem.actions.to_user(samples, actor.scaled), strict=True)
    return Appraisal(
        action=problem.actions.write(action[None], actor.scaled)[0],
        value=None if value is None else float(value),
        probabilities={k: _by_option(leaves[k], x, 0.0) for k, x in probabilities.items()},
        q_values={k: _by_option(leaves[k], x, np.nan) for k, x in q_values.items()},
        std={leaf.name: x.std(0) for leaf, x in spreads if leaf.continuous and len(x) > 1},
    )


def _with_own_actions(actor: Actor, steps: Any) -> Trajectory:
    """Complete the observations with the previous actions that the policy would have taken."""
    act, space = HostActor(Flattened.of(actor), 1, noisy=False), actor.normalizer.space
    for t in range(len(steps.carry) - 1):
        fields = [x[t] for x in space.arrays(steps.observation)]
        steps.carry[t + 1] = act(steps.carry[t], fields, steps.mask[t], None)[0]
    return actor.with_previous_actions(steps)


def _by_option(leaf: Leaf, table: Any, absent: float) -> NDArray[np.float32]:
    """Give a table the leaf's shape plus an axis of options. A pair has one for each half."""
    if leaf.single_choice:
        table = np.pad(table.ravel(), (0, leaf.mask_size - table.size), constant_values=absent)
    return table.reshape(*leaf.shape, *[axis.size for axis in leaf.axes[:-1]], -1)


def _warn_if_values_mislead(rewards: RewardTransform, step: int) -> None:
    if rewards.offset and rewards.statistics.shortest and not step:
        message = (
            f"Each step gives about {rewards.offset:.4g} whatever the action, and the values count "
            f"that for a whole episode. For a later step, give the earlier observations as history."
        )
        warn(message, stacklevel=3)
    effect = rewards.effect
    if effect.penalty_scale < 1 and not (rewards.statistics.fixed_length and rewards.unexplained):
        message = (
            "Rare penalties outweigh all other rewards by so much that they were scaled by "
            f"{effect.penalty_scale:.2g} for learning. The values understate them by that factor."
        )
        warn(message, stacklevel=3)


@jax.jit
def _appraise(table: ScheduleTable, state: Any, trajectory: Trajectory, t: int) -> tuple[Any, ...]:
    algorithm = table.at(0)
    actor = algorithm.policy(state)
    policy = actor.distribution(trajectory)
    values = algorithm.values(state, trajectory.replace(action=policy.mode()))
    policy, values = jax.tree.map(lambda x: x[t, 0], (policy, values))
    samples = policy.mode()[None]
    if policy.noise_size:
        key = jax.random.key(0, impl="threefry2x32")
        noise = randomness.uniform(key, (_SAMPLES, policy.noise_size))
        samples = jax.vmap(policy.sample)(noise)
    return policy.mode(), values.value, policy.probabilities_by_leaf(), values.options, samples
