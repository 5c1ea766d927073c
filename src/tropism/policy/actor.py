"""The policy as a pure function of its carry, an observation and noise."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tropism.data.trajectory import Trajectory
from tropism.nn.distributions import Distribution
from tropism.nn.heads import Head
from tropism.nn.layers import Dense
from tropism.nn.network import Backbone
from tropism.nn.normalization import Normalizer
from tropism.nn.tree import Tree
from tropism.policy.exploration import Exploration
from tropism.spaces.space import ActionSpace


class Actor(eqx.Module):
    """A normaliser, a network and a head. Every driver acts through `act`, and nothing else."""

    normalizer: Normalizer
    backbone: Backbone
    head: Head
    exploration: Exploration | None
    actions: ActionSpace = eqx.field(static=True)
    scaled: bool = eqx.field(static=True)
    """Whether -1..1 in the action vector stands for a Box's bounds."""
    sample_noise_size: int = eqx.field(static=True)

    def __init__(
        self,
        normalizer: Normalizer,
        backbone: Backbone,
        head: Head,
        actions: ActionSpace,
        scaled: bool,
        exploration: Exploration | None = None,
    ) -> None:
        self.normalizer = normalizer
        self.backbone = backbone
        self.head = head
        self.actions = actions
        self.scaled = scaled
        features, mask = jnp.zeros(backbone.size), jnp.ones(actions.mask_size, bool)
        self.exploration = exploration
        self.sample_noise_size = jax.eval_shape(head.__call__, features, mask).noise_size

    @property
    def carry_size(self) -> int:
        return self.backbone.carry_size + (self.exploration.carry_size if self.exploration else 0)

    @property
    def noise_size(self) -> int:
        return self.sample_noise_size + (self.exploration.noise_size if self.exploration else 0)

    def act(
        self,
        carry: Float[Array, "B carry"],
        observation: dict[str, Array],
        mask: Bool[Array, "B options"],
        noise: Float[Array, "B noise"] | None,
    ) -> tuple[Float[Array, "B carry"], Float[Array, "B action"], Float[Array, " B"]]:
        """The next carry, the action, and the head's log-probability of what it proposed.

        Without noise, the action is the head's best, and there is no exploration.
        """
        memory, drift = jnp.split(carry, [self.backbone.carry_size], -1)
        memory, features = self.backbone(memory, self.normalizer(observation))
        distribution = self.head(features, mask)
        if noise is None:
            action = proposed = distribution.mode()
        else:
            noise, more = jnp.split(noise, [self.sample_noise_size], -1)
            action = proposed = distribution.sample(noise)
            if self.exploration is not None:
                drift, action = self.exploration(drift, proposed, mask, more)
        carry = jnp.concatenate([memory, drift], -1) if drift.size else memory
        return carry, action, distribution.log_prob(proposed)

    def distribution(self, rows: Trajectory) -> Distribution:
        """What the policy would now do at each row, unrolled from the first row's stored carry."""
        carry, inputs = (
            rows.carry[0, :, : self.backbone.carry_size],
            self.normalizer(rows.observation),
        )
        _, features = self.backbone.unroll(carry, inputs, rows.first, rows.valid)
        return self.head(features, rows.mask)

    @jax.jit
    def carries(self, rows: Trajectory) -> Float[Array, "T B carry"]:
        """What `act` would have carried into rows whose columns each start an episode."""
        start = jnp.zeros((rows.valid.shape[1], self.backbone.carry_size), jnp.float32)
        inputs = self.normalizer(rows.observation)
        after, _ = self.backbone.unroll(start, inputs, rows.first, rows.valid)
        return jnp.pad(after[:-1], [(1, 0), (0, 0), (0, self.carry_size - start.shape[1])])

    @property
    def tree(self) -> Tree | None:
        return self.head.output if isinstance(self.head.output, Tree) else None

    def with_output(self, output: Dense | Tree) -> Self:
        return eqx.tree_at(lambda actor: actor.head.output, self, output)

    def with_predictor(self, backbone: Backbone, output: Dense | Tree) -> Self:
        return eqx.tree_at(lambda actor: actor.backbone, self.with_output(output), backbone)

    def count_visits(self, rows: Trajectory) -> Self:
        """If it is a tree, it counts the leaves that the rows lead to."""
        if self.tree is None:
            return self
        features = self.backbone.unroll_episodes(self.normalizer, rows)
        return self.with_output(self.tree.count_visits(features, rows.valid))

    @property
    def parameters(self) -> dict[str, Any]:
        """What an optimiser may change, which leaves the normaliser out."""
        return {"backbone": self.backbone, "head": self.head}

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        replacements = parameters["backbone"], parameters["head"]
        return eqx.tree_at(lambda actor: (actor.backbone, actor.head), self, replacements)

    def with_normalizer(self, normalizer: Normalizer) -> Self:
        return eqx.tree_at(lambda actor: actor.normalizer, self, normalizer)


def map_actors(function: Callable[[Actor], Actor], state: Any) -> Any:
    """The state with `function(actor)` in the place of each actor."""

    def is_actor(node: Any) -> bool:
        return isinstance(node, Actor)

    return jax.tree.map(lambda x: function(x) if is_actor(x) else x, state, is_leaf=is_actor)
