"""One rollout of a compiled environment, as a scan."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tropism.core import randomness
from tropism.core.devices import max_over_runs
from tropism.core.pytrees import is_key, select
from tropism.data.trajectory import Trajectory
from tropism.envs.compiled import base
from tropism.envs.compiled.base import CompiledEnv
from tropism.metrics.info import is_flag
from tropism.nn.network import reset_carry
from tropism.policy.actor import Actor
from tropism.policy.host import DIVERGED
from tropism.spaces import masks
from tropism.spaces.leaf import LARGEST
from tropism.spaces.space import Problem
from tropism.spaces.validation import as_scalar, bad_reward_message
from tropism.utils.limits import INFO_FIELDS


class EnvOutput(NamedTuple):
    """An environment's state and what it shows. Fields have a batch axis outside `vmap`."""

    state: Any
    observation: dict[str, Array]
    mask: Bool[Array, " options"]
    bad: Bool[Array, " fields"]
    """For each field, and then the mask."""


class EnvStates(NamedTuple):
    """What lasts from one step to the next in each environment."""

    seen: EnvOutput
    carry: Float[Array, "B carry"]
    age: Int[Array, " B"]
    earned: Float[Array, " B"]
    ever: dict[str, Bool[Array, " B"]]
    """For each flag in `info`, whether it has been true in the episode so far."""


class Outcome(NamedTuple):
    """A step, with what the driver needs beside the trajectory's row."""

    row: Trajectory
    age: Int[Array, " B"]
    earned: Float[Array, " B"]
    faults: Bool[Array, "B faults"]
    info: dict[str, Float[Array, " B"]]
    flags: dict[str, Float[Array, " B"]]
    ever: dict[str, Bool[Array, " B"]]


def fault_messages(problem: Problem) -> list[tuple[str, int]]:
    """For each flag in `Outcome.faults`: what went wrong, and 1 if after the step, 0 if before."""
    fields = [leaf.bad_value_message("something else") for leaf in problem.observations.leaves]
    fields.append(masks.not_binary_message("action", "something else"))
    choices = masks.dead_ends(problem.actions, np.ones(problem.actions.mask_size, bool))
    before = [*fields, *map(masks.dead_end_message, choices), DIVERGED]
    after = [*fields, bad_reward_message("something else")]
    return [(message, 0) for message in before] + [(message, 1) for message in after]


def by_precedence(info: dict[str, Any]) -> list[str]:
    """The names of the numbers in an `info`, flags first. The first `INFO_FIELDS` are reported."""
    return sorted(info, key=lambda name: not is_flag(name, info[name]))


def _see(
    problem: Problem, required: Collection[str], state: Any, observation: Any, mask: Any
) -> EnvOutput:
    space = problem.observations
    traced = [leaf.trace(x) for leaf, x in zip(space.leaves, space.split(observation), strict=True)]
    fields = {leaf.name: value for leaf, (value, _) in zip(space.leaves, traced, strict=True)}
    parts = masks.split_mask(problem.actions, mask, jnp)
    masks.require_parts(parts, required)
    binary = jnp.array([masks.is_binary(flags) for flags in parts.values()], bool).all()
    bad = ~jnp.stack([*(good for _, good in traced), binary])
    return EnvOutput(state, fields, masks.join_mask(problem.actions, parts, jnp), bad)


def _mended(
    after: EnvOutput, before: EnvOutput, terminated: Bool[Array, " B"], problem: Problem
) -> EnvOutput:
    """As `read_terminal` does on the host: after a termination a bad field keeps its last value."""
    replaced = after.bad & terminated[:, None]
    names = [leaf.name for leaf in problem.observations.leaves]
    observation = {
        name: select(replaced[:, i], before.observation[name], after.observation[name])
        for i, name in enumerate(names)
    }
    return after._replace(observation=observation, bad=after.bad & ~replaced)


class CompiledRollout(NamedTuple):
    """A compiled environment in Tropism's terms: stored observations and action vectors."""

    env: CompiledEnv
    problem: Problem
    required: Collection[str]
    """The action leaves that must have a mask."""

    def start(self, keys: PRNGKeyArray) -> EnvOutput:
        def one(key: PRNGKeyArray) -> EnvOutput:
            return _see(self.problem, self.required, *base.begin(self.env, key))

        return jax.vmap(one)(keys)

    def step(self, state: Any, action: Array, key: PRNGKeyArray, scaled: bool) -> tuple[Any, ...]:
        """For one environment: `(seen, reward, terminated, truncated, numbers, flags)`."""
        actions = self.problem.actions
        played = base.cast_action(actions, actions.to_user(action, scaled))
        *shown, reward, terminated, truncated, info = base.advance(self.env, state, played, key)
        reported = {name: jnp.float32(info[name]) for name in by_precedence(info)[:INFO_FIELDS]}
        flags = {name: x for name, x in reported.items() if is_flag(name, info[name])}
        return (
            _see(self.problem, self.required, *shown),
            as_scalar("reward", reward, jnp).astype(jnp.float32),
            as_scalar("terminated", terminated, jnp).astype(bool),
            as_scalar("truncated", truncated, jnp).astype(bool),
            {name: x for name, x in reported.items() if name not in flags},
            flags,
        )

    def rollout(
        self, actor: Actor, lanes: EnvStates, noise: Float[Array, "T B noise"], key: PRNGKeyArray
    ) -> tuple[EnvStates, Outcome]:
        def advance(lanes: EnvStates, given: tuple[Array, Array]) -> tuple[EnvStates, Outcome]:
            noise, keys = given
            seen, first = lanes.seen, lanes.age == 0
            carry = reset_carry(lanes.carry, first)
            next_carry, action, log_prob = actor.act(carry, seen.observation, seen.mask, noise)
            step = jax.vmap(self.step, (0, 0, 0, None))
            after, reward, terminated, truncated, info, flags = step(
                seen.state, action, keys[1], actor.scaled
            )
            after = _mended(after, seen, terminated, self.problem)
            row = Trajectory(
                observation=seen.observation,
                mask=seen.mask,
                carry=carry,
                first=first,
                action=action,
                log_prob=log_prob,
                reward=reward,
                terminated=terminated,
                truncated=truncated,
                next_observation=after.observation,
                next_mask=after.mask,
                valid=jnp.ones_like(first),
            )
            stuck = masks.dead_ends(actor.actions, seen.mask).values()
            before = [seen.bad, *stuck, ~jnp.isfinite(log_prob)]
            faults = jnp.column_stack([*before, after.bad, ~(abs(reward) <= LARGEST)])
            ever = {name: lanes.ever[name] | (x > 0) for name, x in flags.items()}
            outcome = Outcome(row, lanes.age + 1, lanes.earned + reward, faults, info, flags, ever)

            after = jax.tree.map(
                lambda x, old: x if is_key(x) else x.astype(old.dtype), after, seen
            )
            # Most steps end no episode, and drawing first states costs more than a step does.
            done = row.done
            restarted = jax.lax.cond(
                max_over_runs(done.any()),
                lambda: select(done, self.start(keys[0]), after),
                lambda: after,
            )
            age, earned = (jnp.where(done, 0, x) for x in (outcome.age, outcome.earned))
            ever = {name: x & ~done for name, x in ever.items()}
            return EnvStates(restarted, next_carry, age, earned, ever), outcome

        shape = len(noise), 2, self.problem.envs
        keys = randomness.key_of(randomness.bits(key, (*shape, 2)))
        return jax.lax.scan(advance, lanes, (noise, keys))
