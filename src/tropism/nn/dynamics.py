"""An ensemble of learned models of what a step leads to."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.core.flat import consecutive
from tropism.core.moments import RunningMeanStd
from tropism.data.trajectory import Trajectory
from tropism.nn.heads import ProductHead
from tropism.nn.joint import Product
from tropism.nn.layers import MLP
from tropism.nn.leaf_networks import network_for
from tropism.nn.network import Inputs, Network
from tropism.nn.normalization import Normalizer, missing_flag_fields
from tropism.nn.recurrent import CELLS, Cell
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import ActionSpace, Problem

_LEAST_STD = 0.01


def _joined(inputs: Inputs, action: Array) -> Array:
    rows = action.shape[:-1]
    return jnp.concatenate(
        [*(inputs[name].reshape(*rows, -1) for name in sorted(inputs)), action], -1
    )


def _predict(torso: MLP, head: ProductHead, x: Array) -> Array:
    return head.output(torso(x))


class Dynamics(eqx.Module):
    """From a normalised observation and an action, each member's distribution of the outcome.

    Its parts are the observation's fields, the reward and termination. For numbers it is a Gaussian
    over their change, in `OutcomeScaler`. The members share one memory, which sees the actions too.
    """

    memory: Cell | None
    torsos: MLP
    heads: ProductHead
    """The arrays of these two have a first axis over the members."""

    def __init__(
        self,
        network: Network,
        hidden: tuple[int, ...],
        members: int,
        problem: Problem,
        key: PRNGKeyArray,
    ) -> None:
        space, (memory_key, *keys) = problem.observations, randomness.split(key, 1 + members)
        size = problem.actions.size
        size += sum(sum(network_for(leaf).input_sizes) for leaf in space.leaves)
        size += sum(leaf.size for leaf in missing_flag_fields(space).values())
        self.memory = None
        if network.recurrent:
            self.memory = CELLS[network.recurrent](size, network.recurrent_size, memory_key)
            size += network.recurrent_size
        sizes, ending = (size, *hidden), (spaces.Box(-np.inf, np.inf, ()), spaces.MultiBinary(1))
        outcome = ActionSpace(spaces.Tuple((*(leaf.space for leaf in space.leaves), *ending)))

        def member(key: PRNGKeyArray) -> tuple[MLP, ProductHead]:
            torso = MLP(sizes, activation="silu", layer_norm=False, dropout=0.0, key=key)
            return torso, ProductHead(sizes[-1], outcome, "gaussian", None, key)

        self.torsos, self.heads = jax.tree.map(lambda *xs: jnp.stack(xs), *map(member, keys))

    @property
    def members(self) -> int:
        return len(self.heads.output.bias)

    @property
    def carry_size(self) -> int:
        return 0 if self.memory is None else self.memory.carry_size

    def carries(
        self,
        carry: Float[Array, "B carry"],
        inputs: Inputs,
        action: Float[Array, "T B action"],
        first: Bool[Array, "T B"],
        valid: Bool[Array, "T B"],
    ) -> Float[Array, "T B carry"]:
        """The carry after each step."""
        if self.memory is None:
            return jnp.zeros((*first.shape, 0), jnp.float32)
        return self.memory.unroll(carry, _joined(inputs, action), first, valid)[0]

    def __call__(
        self, carry: Float[Array, "B carry"], inputs: Inputs, action: Array, *, dealt: bool
    ) -> tuple[Array, Product]:
        """The next carry, and the outcome.

        Every member predicts every row, along a new first axis. If the rows are `dealt`, each
        member takes an equal share of them instead.
        """
        x = _joined(inputs, action)
        if self.memory is not None:
            carry, recalled = self.memory(carry, x)
            x = jnp.concatenate([x, recalled], -1)
        x = x.reshape(self.members, -1, x.shape[-1]) if dealt else x
        outputs = jax.vmap(_predict, (0, 0, 0 if dealt else None))(self.torsos, self.heads, x)
        outputs = jax.lax.collapse(outputs, 0, 2) if dealt else outputs
        return carry, self.heads.given(outputs, jnp.ones(self.heads.actions.mask_size, bool))


class OutcomeScaler(eqx.Module):
    """Converts between steps and a model's outcomes, whose numbers are of about unit size."""

    normalizer: Normalizer
    changes: dict[str, RunningMeanStd]
    """The statistics of each number's change in one step."""
    rewards: RunningMeanStd

    def changes_in(self, rows: Trajectory) -> dict[str, Array]:
        """In the user's units, but between inputs, so that an outlier's change is bounded."""
        now, then = self.normalizer(rows.observation), self.normalizer(rows.next_observation)
        boxes, scaling = self.normalizer.space.boxes.items(), self.normalizer.input_scaling
        return {name: (then[name] - now[name]) * scaling(leaf).scale for name, leaf in boxes}

    def _typical(self, leaf: Leaf) -> Array:
        moments = self.changes[leaf.name]
        return jnp.hypot(moments.mean, moments.std).ravel()

    def outcome(self, rows: Trajectory) -> list[Array]:
        """What happened, part by part."""
        shape, changes = (*rows.valid.shape, -1), self.changes_in(rows)
        fields = [
            changes[leaf.name].reshape(shape) / self._typical(leaf)
            if leaf.name in changes
            else rows.next_observation[leaf.name].reshape(shape).astype(jnp.float32)
            for leaf in self.normalizer.space.leaves
        ]
        ending = self.rewards.standardize(rows.reward), rows.terminated.astype(jnp.float32)
        return [*fields, *(x[..., None] for x in ending)]

    def follow(self, inputs: Inputs, outcome: Product, noise: Array) -> tuple[Inputs, Array, Array]:
        """A drawn next observation, normalised; the expected reward; the chance of termination.

        A drawn choice or bit has the gradient of its probabilities. No drawn reading is missing.
        """
        *fields, reward, end = outcome.parts
        pieces = consecutive(part.noise_size for part in fields)
        later = {name: 0 * inputs[name] for name in missing_flag_fields(self.normalizer.space)}
        for leaf, part, piece in zip(self.normalizer.space.leaves, fields, pieces, strict=True):
            now, drawn = inputs[leaf.name], part.sample(noise[..., piece])
            if leaf.name in self.changes:
                scaling = self.normalizer.input_scaling(leaf)
                x = now + (drawn * self._typical(leaf)).reshape(now.shape) / scaling.scale
                x = x.clip(scaling.lower, scaling.upper)
            else:
                soft, hard = network_for(leaf).relaxed_input(part, drawn)
                x = (soft + jax.lax.stop_gradient(hard - soft)).reshape(now.shape)
            later[leaf.name] = x
        earned = self.rewards.mean + self.rewards.std * reward.mode()[..., 0]
        return later, earned, end.probabilities[..., 0, 1]  # type: ignore[attr-defined]


def beta_nll(part: Any, happened: Array) -> Array:
    """The negative log-likelihood, but with each number's weighted by its own predicted deviation.

    The plain one stops fitting a mean where it has once been wrong (Seitzer et al. 2022).
    """
    if part.discrete:
        return -part.log_prob(happened)
    log_std = jnp.logaddexp(part.log_std, math.log(_LEAST_STD))
    plain = ((happened - part.mean) * jnp.exp(-log_std)) ** 2 / 2 + log_std
    return (jax.lax.stop_gradient(jnp.exp(log_std)) * plain).sum(-1)
