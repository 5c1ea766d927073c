"""An ensemble of learned dynamics models."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from tropism.core import randomness
from tropism.core.fields import concatenate
from tropism.core.moments import RunningMeanStd
from tropism.core.pytrees import consecutive
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Inputs
from tropism.nn.heads import ProductHead
from tropism.nn.joint import Product
from tropism.nn.layers import MLP
from tropism.nn.leaf_networks import network_for
from tropism.nn.network import Network
from tropism.nn.normalization import Normalizer, missing_flag_fields
from tropism.nn.recurrent import CELLS, Carries, Carry, Cell, Flags
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Leaf
from tropism.spaces.problem import Problem

_MIN_STD = 0.01


def _concatenate(inputs: Inputs, action: Array) -> Array:
    return jnp.concatenate([concatenate(inputs, sorted(inputs), action.shape[:-1]), action], -1)


def _predict(torso: MLP, head: ProductHead, x: Array) -> Array:
    return head.output(torso(x))


class Dynamics(eqx.Module):
    """Predicts a step's outcome from a normalised observation and an action, once per member.

    An outcome is the next observation's fields, the reward and termination. A continuous field is a
    Gaussian over its change, scaled by `OutcomeScaler`. The members share one recurrent cell, whose
    input includes the action.
    """

    memory: Cell | None
    torsos: MLP
    heads: ProductHead
    """The arrays of `torsos` and `heads` have a first axis over the members."""

    def __init__(
        self,
        network: Network,
        hidden: Sequence[int],
        members: int,
        problem: Problem,
        key: PRNGKeyArray,
    ) -> None:
        space, (cell_key, *keys) = problem.observations, randomness.split(key, 1 + members)
        size = problem.actions.size
        size += sum(sum(network_for(leaf).input_sizes) for leaf in space.leaves)
        size += sum(leaf.size for leaf in missing_flag_fields(space).values())
        self.memory = None
        if network.recurrent:
            self.memory = CELLS[network.recurrent](size, network.recurrent_size, cell_key)
            size += network.recurrent_size
        sizes, reward, end = (size, *hidden), spaces.Box(-np.inf, np.inf, ()), spaces.MultiBinary(1)
        outcome = ActionSpace(spaces.Tuple((*(leaf.space for leaf in space.leaves), reward, end)))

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
        self, carry: Carry, inputs: Inputs, action: Array, first: Flags, valid: Flags
    ) -> Carries:
        """Return the carry after each step, for `[T, B]` inputs and actions."""
        if self.memory is None:
            return jnp.zeros((*first.shape, 0), jnp.float32)
        return self.memory.unroll(carry, _concatenate(inputs, action), first, valid)[0]

    def __call__(
        self, carry: Carry, inputs: Inputs, action: Array, *, split_batch: bool
    ) -> tuple[Array, Product]:
        """Return the next carry and the distribution of the outcome.

        Every member predicts the whole batch, along a new first axis. With `split_batch`, each
        member gets an equal share of the batch instead.
        """
        x = _concatenate(inputs, action)
        if self.memory is not None:
            carry, cell_output = self.memory(carry, x)
            x = jnp.concatenate([x, cell_output], -1)
        x = x.reshape(self.members, -1, x.shape[-1]) if split_batch else x
        outputs = jax.vmap(_predict, (0, 0, 0 if split_batch else None))(self.torsos, self.heads, x)
        outputs = jax.lax.collapse(outputs, 0, 2) if split_batch else outputs
        return carry, self.heads.from_outputs(outputs, jnp.ones(self.heads.actions.mask_size, bool))


class OutcomeScaler(eqx.Module):
    """Converts between steps and a model's outcomes, whose values have about unit scale."""

    normalizer: Normalizer
    changes: dict[str, RunningMeanStd]
    """The statistics of each continuous field's change in one step."""
    rewards: RunningMeanStd

    def field_changes(self, steps: Trajectory) -> dict[str, Array]:
        """Return each continuous field's change in user units, with outliers clipped as inputs."""
        old, new = self.normalizer(steps.observation), self.normalizer(steps.next_observation)
        boxes, scaling = self.normalizer.space.boxes.items(), self.normalizer.input_scaling
        return {name: (new[name] - old[name]) * scaling(leaf).scale for name, leaf in boxes}

    def _rms_change(self, leaf: Leaf) -> Array:
        moments = self.changes[leaf.name]
        return jnp.hypot(moments.mean, moments.std).ravel()

    def outcome(self, steps: Trajectory) -> list[Array]:
        """Return the model's targets: each field, then the reward, then termination."""
        shape, changes = (*steps.valid.shape, -1), self.field_changes(steps)
        fields = [
            changes[leaf.name].reshape(shape) / self._rms_change(leaf)
            if leaf.name in changes
            else steps.next_observation[leaf.name].reshape(shape).astype(jnp.float32)
            for leaf in self.normalizer.space.leaves
        ]
        scalars = self.rewards.standardize(steps.reward), steps.terminated.astype(jnp.float32)
        return [*fields, *(x[..., None] for x in scalars)]

    def sample_step(
        self, inputs: Inputs, outcome: Product, noise: Array
    ) -> tuple[Inputs, Array, Array]:
        """Return a sampled next input, the expected reward and the probability of termination.

        A discrete or binary sample has the gradient of its probabilities (straight-through). No
        sampled value is flagged as missing.
        """
        *fields, reward, end = outcome.parts
        pieces = consecutive(part.noise_size for part in fields)
        new_inputs = {name: 0 * inputs[name] for name in missing_flag_fields(self.normalizer.space)}
        for leaf, part, piece in zip(self.normalizer.space.leaves, fields, pieces, strict=True):
            old, sample = inputs[leaf.name], part.sample(noise[..., piece])
            if leaf.name in self.changes:
                scaling = self.normalizer.input_scaling(leaf)
                x = old + (sample * self._rms_change(leaf)).reshape(old.shape) / scaling.scale
                x = x.clip(scaling.lower, scaling.upper)
            else:
                soft, hard = network_for(leaf).relaxed_input(part, sample)
                x = (soft + jax.lax.stop_gradient(hard - soft)).reshape(old.shape)
            new_inputs[leaf.name] = x
        expected = self.rewards.mean + self.rewards.std * reward.mode()[..., 0]
        return new_inputs, expected, end.probabilities[..., 0, 1]  # type: ignore[attr-defined]


def beta_nll(part: Any, target: Array) -> Array:
    """Return the negative log-likelihood, with continuous terms weighted by their predicted std.

    The unweighted loss stops fitting a mean where it has once been wrong (Seitzer et al. 2022).
    """
    if part.discrete:
        return -part.log_prob(target)
    log_std = jnp.logaddexp(part.log_std, math.log(_MIN_STD))
    nll = ((target - part.mean) * jnp.exp(-log_std)) ** 2 / 2 + log_std
    return (jax.lax.stop_gradient(jnp.exp(log_std)) * nll).sum(-1)
