"""The policy as a pure function of its carry, an observation and noise."""

from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tropism.core import fields
from tropism.core.types import AnyArray
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Backbone
from tropism.nn.distributions import Distribution
from tropism.nn.heads import Head
from tropism.nn.layers import Dense
from tropism.nn.leaf_networks import network_for
from tropism.nn.normalization import Normalizer
from tropism.nn.tree import Tree
from tropism.policy.exploration import Exploration
from tropism.policy.multipliers import Multipliers
from tropism.policy.novelty import Novelty
from tropism.policy.persistence import Persistence
from tropism.spaces.actions import ActionSpace
from tropism.spaces.teams import MEMBER, member_flags


class Actor(eqx.Module):
    """A policy's normaliser, backbone and head. Every driver chooses its actions with `act`."""

    normalizer: Normalizer
    backbone: Backbone
    head: Head
    exploration: Exploration | None
    persistence: Persistence | None
    novelty: Novelty | None
    multipliers: Multipliers | None
    """These three guide training. `act` reads none of them."""
    actions: ActionSpace = eqx.field(static=True)
    scaled: bool = eqx.field(static=True)
    """Whether -1..1 in the action vector is mapped to a Box's bounds."""
    sample_noise_size: int = eqx.field(static=True)

    def __init__(
        self,
        normalizer: Normalizer,
        backbone: Backbone,
        head: Head,
        actions: ActionSpace,
        scaled: bool,
        exploration: Exploration | None = None,
        persistence: Persistence | None = None,
        novelty: Novelty | None = None,
        multipliers: Multipliers | None = None,
    ) -> None:
        self.normalizer, self.backbone, self.head = normalizer, backbone, head
        self.actions, self.scaled, self.exploration = actions, scaled, exploration
        self.persistence, self.novelty, self.multipliers = persistence, novelty, multipliers
        features, mask = backbone.zero_features(), jnp.ones(actions.mask_size, bool)
        self.sample_noise_size = jax.eval_shape(head.__call__, features, mask).noise_size

    @property
    def state_size(self) -> int:
        """The size of a deterministic policy's carry: the backbone's, then any rate limit's."""
        limit = self.actions.rate_limit
        return self.backbone.carry_size + (limit.size if limit else 0)

    @property
    def carry_size(self) -> int:
        return self.state_size + (self.exploration.carry_size if self.exploration else 0)

    @property
    def noise_size(self) -> int:
        return self.sample_noise_size + (self.exploration.noise_size if self.exploration else 0)

    @property
    def held_share(self) -> Float[Array, ""] | None:
        """The share of the time for which training holds the noise, or None if it never does."""
        return None if self.persistence is None else self.persistence.share

    def act(
        self,
        carry: Float[Array, "B carry"],
        observation: Mapping[str, Array],
        mask: Bool[Array, "B options"],
        noise: Float[Array, "B noise"] | None,
    ) -> tuple[Float[Array, "B carry"], Float[Array, "B action"], Float[Array, " B"]]:
        """Return the next carry, the action, and the log-probability of the head's own sample.

        Without noise, the action is the distribution's mode, and there is no exploration. The
        action is the one to learn from. `executed` gives the one for the environment.
        """
        state, noise_state = carry[..., : self.backbone.carry_size], carry[..., self.state_size :]
        if limit := self.actions.rate_limit:
            observation = self._with_previous(observation, self._limit_state(carry))
        state, features = self.backbone(state, self.normalizer(observation))
        distribution = self.head(features, mask)
        if noise is None:
            action = proposed = distribution.mode()
        else:
            noise, extra_noise = jnp.split(noise, [self.sample_noise_size], -1)
            action = proposed = distribution.sample(noise)
            if self.exploration is not None:
                noise_state, action = self.exploration(noise_state, proposed, mask, extra_noise)
        if limit:
            state = jnp.concatenate([state, limit.next_state(self._limit_state(carry), action)], -1)
        carry = jnp.concatenate([state, noise_state], -1) if noise_state.size else state
        return carry, action, distribution.log_prob(proposed)

    def executed(self, carry: AnyArray, action: AnyArray) -> AnyArray:
        """Apply any rate limit to the action that `act` chose with this carry."""
        limit = self.actions.rate_limit
        return limit.executed(self._limit_state(carry), action) if limit else action

    def _limit_state(self, carry: AnyArray) -> AnyArray:
        return carry[..., self.backbone.carry_size : self.state_size]

    def _with_previous(self, observation: Mapping[str, Any], state: AnyArray) -> Mapping[str, Any]:
        assert self.actions.rate_limit is not None
        return fields.replace(observation, self.actions.rate_limit.to_fields(state))

    def with_previous_actions(self, steps: Trajectory) -> Trajectory:
        """Complete the observations of steps with the state of any rate limit, from the carries."""
        if not (limit := self.actions.rate_limit):
            return steps
        state = self._limit_state(steps.carry)
        after = limit.next_state(state, steps.action)
        return steps.replace(
            observation=self._with_previous(steps.observation, state),
            next_observation=self._with_previous(steps.next_observation, after),
            hindsight=steps.hindsight and self.with_previous_actions(steps.hindsight),
        )

    def distribution(self, rows: Trajectory) -> Distribution:
        """Return the action distribution at each step, unrolled from the first stored carry."""
        carry = rows.carry[0, :, : self.backbone.carry_size]
        inputs = self.normalizer(rows.observation)
        _, features = self.backbone.unroll(carry, inputs, rows.first, rows.valid)
        return self.head(features, rows.mask)

    @jax.jit
    def carries(self, steps: Trajectory) -> Float[Array, "T B carry"]:
        """Return the carry before each step, for a batch whose columns each start an episode."""
        start = jnp.zeros((steps.valid.shape[1], self.backbone.carry_size), jnp.float32)
        inputs = self.normalizer(steps.observation)
        after, _ = self.backbone.unroll(start, inputs, steps.first, steps.valid)
        carries = jnp.pad(after[:-1], [(1, 0), (0, 0), (0, 0)])
        if limit := self.actions.rate_limit:
            carries = jnp.concatenate([carries, limit.from_fields(steps.observation)], -1)
        return jnp.pad(carries, [(0, 0), (0, 0), (0, self.carry_size - self.state_size)])

    @property
    def tree(self) -> Tree | None:
        return self.head.output if isinstance(self.head.output, Tree) else None

    def with_output(self, output: Dense | Tree) -> Self:
        return eqx.tree_at(lambda actor: actor.head.output, self, output)

    def with_predictor(self, backbone: Backbone, output: Dense | Tree) -> Self:
        return eqx.tree_at(lambda actor: actor.backbone, self.with_output(output), backbone)

    def count_visits(self, steps: Trajectory) -> Self:
        """Add the leaves that these steps reach to the visit counts, if the policy is a tree."""
        if self.tree is None:
            return self
        features = self.backbone.unroll_episodes(self.normalizer, steps)
        return self.with_output(self.tree.count_visits(features, steps.valid))

    @property
    def parameters(self) -> dict[str, Any]:
        """The trainable parameters, which exclude the normaliser."""
        return {"backbone": self.backbone, "head": self.head}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        replacements = parameters["backbone"], parameters["head"]
        return eqx.tree_at(lambda actor: (actor.backbone, actor.head), self, replacements)

    def deployed(self, member: int | None = 0) -> Self:
        """Return the actor that needs none of the fields that only training has.

        In a team it acts as this `member` of its group, or with None keeps that as a field.
        """
        space, actor = self.normalizer.space.for_policy, self
        for leaf in space.added:
            if leaf.name == MEMBER and member is not None:
                flags = network_for(leaf).to_input(jnp.array(member_flags(leaf.size)[member]), None)
                actor = eqx.tree_at(lambda x: x.backbone.constants, self, {MEMBER: flags})
                space = space.without_added(MEMBER)
        same = space == self.normalizer.space
        return actor if same else actor.with_normalizer(self.normalizer.restricted(space))

    def with_normalizer(self, normalizer: Normalizer) -> Self:
        return eqx.tree_at(lambda actor: actor.normalizer, self, normalizer)
