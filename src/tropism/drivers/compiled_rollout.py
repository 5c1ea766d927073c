"""One rollout of a compiled environment, as a scan."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tropism.core import randomness
from tropism.core.devices import max_over_runs
from tropism.core.pytrees import is_key, scan_first, select
from tropism.data.trajectory import Trajectory
from tropism.envs.compiled import base
from tropism.envs.compiled.base import CompiledEnv
from tropism.metrics.action_change import action_changes, measured_parts
from tropism.metrics.info import is_flag
from tropism.nn.backbone import reset_carry
from tropism.policy.actor import Actor
from tropism.policy.host import DIVERGED
from tropism.spaces import capacity, masks
from tropism.spaces.costs import absent_cost_error
from tropism.spaces.leaf import LARGEST
from tropism.spaces.problem import Problem
from tropism.spaces.validation import as_scalar, bad_reward_message
from tropism.utils.limits import INFO_FIELDS


class EnvOutput(NamedTuple):
    """An environment's state, observation and mask. Fields have a batch axis outside `vmap`."""

    state: Any
    observation: dict[str, Array]
    mask: Bool[Array, " options"]
    bad: Bool[Array, " fields"]
    """Whether each observation field, and then the mask, holds an invalid value."""


class EnvStates(NamedTuple):
    """The per-environment state between steps. Checkpoints depend on the order of the fields."""

    output: EnvOutput
    carry: Float[Array, "B carry"]
    episode_length: Int[Array, " B"]
    episode_return: Float[Array, " B"]
    ever: dict[str, Bool[Array, " B"]]
    """For each flag in `info`, whether it has been true in the episode so far."""
    last_action: Float[Array, "B action"] | None
    """The action vector that was executed last, if the change of any part is measured."""


class Outcome(NamedTuple):
    """One step's transition, with the statistics and faults that the driver needs."""

    transition: Trajectory
    episode_length: Int[Array, " B"]
    episode_return: Float[Array, " B"]
    faults: Bool[Array, "B faults"]
    info: dict[str, Float[Array, " B"]]
    flags: dict[str, Float[Array, " B"]]
    ever: dict[str, Bool[Array, " B"]]
    changes: dict[str, Float[Array, " B"]]


def fault_messages(problem: Problem) -> list[tuple[str, int]]:
    """List each fault flag's message, with 1 if it is found after the step and 0 if before."""
    fields = [leaf.bad_value_message("something else") for leaf in problem.observations.leaves]
    fields.append(masks.not_binary_message("action", "something else"))
    discrete_parts = masks.dead_ends(problem.actions, np.ones(problem.actions.mask_size, bool))
    before = [*fields, *map(masks.dead_end_message, discrete_parts), DIVERGED]
    after = [*fields, bad_reward_message("something else")]
    return [(message, 0) for message in before] + [(message, 1) for message in after]


def sort_info_names(info: dict[str, Any]) -> list[str]:
    """Sort the names in an `info`, flags first. The first `INFO_FIELDS` are reported."""
    return sorted(info, key=lambda name: not is_flag(name, info[name]))


def read_output(problem: Problem, observation: Any, mask: Any) -> tuple[Any, ...]:
    """Return the stored fields, whether each leaf is valid, the leaves' masks and the set sizes."""
    space, actions = problem.observations, problem.actions
    fields, valid = dict[str, Any](), list[Any]()
    for leaf, part in zip(space.leaves, space.split(observation), strict=True):
        checks: list[Array] = []
        if leaf.tables:
            fields.update(zip(leaf.stored_names, leaf.read_tables([part], checks), strict=True))
        else:
            fields[leaf.name], *checks = leaf.trace(part)
        valid.append(functools.reduce(jnp.logical_and, checks) if checks else jnp.array(True))
    counts = space.counts(space.arrays(fields)) if space.sets else {}
    fields = capacity.resize(fields, {name: max(counts[name], 1) for name in space.tables})
    return fields, valid, masks.split_mask(actions, mask, jnp, counts), counts


def _make_output(
    problem: Problem, required: Collection[str], state: Any, observation: Any, mask: Any
) -> EnvOutput:
    """Convert an observation and a mask to their stored format, and flag invalid values."""
    actions, (fields, valid, parts, counts) = (
        problem.actions,
        read_output(problem, observation, mask),
    )
    masks.require_parts(parts, required)
    binary = jnp.array([masks.is_binary(flags) for flags in parts.values()], bool).all()
    legal = masks.join_mask(actions, parts, jnp)
    if actions.pointers:
        legal &= masks.checked_options(actions, counts)
    return EnvOutput(state, fields, legal, ~jnp.stack([*valid, binary]))


def _repair_terminal(
    after: EnvOutput, before: EnvOutput, terminated: Bool[Array, " B"], problem: Problem
) -> EnvOutput:
    """Keep the last value of a terminal observation's invalid fields, like `read_terminal`."""
    replaced = after.bad & terminated[:, None]
    observation = {
        name: select(replaced[:, i], before.observation[name], after.observation[name])
        for i, leaf in enumerate(problem.observations.leaves)
        for name in leaf.stored_names
    }
    return after._replace(observation=observation, bad=after.bad & ~replaced)


class CompiledRollout(NamedTuple):
    """Runs a compiled environment with stored observations and action vectors."""

    env: CompiledEnv
    problem: Problem
    required: Collection[str]
    """The action leaves that must have a mask."""

    def start(self, keys: PRNGKeyArray) -> EnvOutput:
        def one(key: PRNGKeyArray) -> EnvOutput:
            return _make_output(self.problem, self.required, *base.reset_env(self.env, key))

        return jax.vmap(one)(keys)

    def step(self, state: Any, action: Array, key: PRNGKeyArray, scaled: bool) -> tuple[Any, ...]:
        """Step once. Return `(output, reward, terminated, truncated, cost, info, flags)`."""
        actions = self.problem.actions
        env_action = base.cast_action(actions, actions.to_user(action, scaled))
        results = base.step_env(self.env, state, env_action, key)
        *raw_output, reward, terminated, truncated, info = results
        reported = {name: jnp.float32(info[name]) for name in sort_info_names(info)[:INFO_FIELDS]}
        flags = {name: x for name, x in reported.items() if is_flag(name, info[name])}
        for name in set(self.problem.costs) - info.keys():
            raise absent_cost_error(name, info)
        costs = [jnp.float32(info[name]) for name in self.problem.costs]
        return (
            _make_output(self.problem, self.required, *raw_output),
            as_scalar("reward", reward, jnp).astype(jnp.float32),
            as_scalar("terminated", terminated, jnp).astype(bool),
            as_scalar("truncated", truncated, jnp).astype(bool),
            jnp.stack(costs) if costs else None,
            {name: x for name, x in reported.items() if name not in flags},
            flags,
        )

    def rollout(
        self,
        actor: Actor,
        states: EnvStates,
        noise: Float[Array, "T B noise"],
        key: PRNGKeyArray,
        steps: Array | None,
    ) -> tuple[EnvStates, Outcome]:
        """Take a step for each row of noise, or only the first `steps`, followed by padding."""
        space, parts = self.problem.observations, measured_parts(self.problem.actions)

        def advance(states: EnvStates, inputs: tuple[Array, Array]) -> tuple[EnvStates, Outcome]:
            noise, keys = inputs
            output, first = states.output, states.episode_length == 0
            carry = reset_carry(states.carry, first)
            observation = space.fields(space.arrays(output.observation))
            next_carry, action, log_prob = actor.act(carry, observation, output.mask, noise)
            step = jax.vmap(self.step, (0, 0, 0, None))
            executed = actor.executed(carry, action)
            results = step(output.state, executed, keys[1], actor.scaled)
            after, reward, terminated, truncated, cost, info, flags = results
            after = _repair_terminal(after, output, terminated, self.problem)
            transition = Trajectory(
                observation=observation,
                mask=output.mask,
                carry=carry,
                first=first,
                action=action,
                log_prob=log_prob,
                reward=reward,
                terminated=terminated,
                truncated=truncated,
                next_observation=space.fields(space.arrays(after.observation)),
                next_mask=after.mask,
                valid=jnp.ones_like(first),
                cost=cost,
            )
            dead_ends = masks.dead_ends(actor.actions, output.mask).values()
            faults_before = [output.bad, *dead_ends, ~jnp.isfinite(log_prob)]
            faults = jnp.column_stack([*faults_before, after.bad, ~(abs(reward) <= LARGEST)])
            ever = {name: states.ever[name] | (x > 0) for name, x in flags.items()}
            length, total = states.episode_length + 1, states.episode_return + reward
            last, changes = states.last_action, {}
            if last is not None:
                series, last = jnp.stack([last, executed]), executed
                changes = {k: x[0] for k, x in action_changes(parts, series, actor.scaled).items()}
            outcome = Outcome(transition, length, total, faults, info, flags, ever, changes)

            after = jax.tree.map(lambda x, y: x if is_key(x) else x.astype(y.dtype), after, output)
            # Most steps end no episode, and a reset costs more than a step.
            done = transition.done
            restarted = jax.lax.cond(
                max_over_runs(done.any()),
                lambda: select(done, self.start(keys[0]), after),
                lambda: after,
            )
            length, total = jnp.where(done, 0, length), jnp.where(done, 0, total)
            ever = {name: x & ~done for name, x in ever.items()}
            return EnvStates(restarted, next_carry, length, total, ever, last), outcome

        shape = len(noise), 2, self.problem.envs
        keys = randomness.wrap_key(randomness.bits(key, (*shape, 2)))
        scan = jax.lax.scan if steps is None else functools.partial(scan_first, steps)
        return scan(advance, states, (noise, keys))
