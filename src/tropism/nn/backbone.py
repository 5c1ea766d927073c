"""The backbone of every network, from normalised observations to features."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core import fields, randomness
from tropism.core.pytrees import batch_apply
from tropism.data.trajectory import Trajectory
from tropism.nn.custom import UserModule
from tropism.nn.encoders import Encoder, FlattenEncoder, output_size
from tropism.nn.layers import MLP
from tropism.nn.network import Network, SoftTree
from tropism.nn.normalization import Normalizer
from tropism.nn.recurrent import CELLS, Carries, Carry, Cell, Flags
from tropism.nn.sets import Encoded, Features, ItemFeatures, SetEncoder, summary_size
from tropism.spaces.actions import ActionSpace
from tropism.spaces.space import Space

Inputs = Mapping[str, Any]


def reset_carry(carry: Float[Array, "*B carry"], first: Bool[Array, "*B"]) -> Array:
    """Zero the carry at an episode's first step, as both acting and training must."""
    return jnp.where(first[..., None], 0.0, carry)


def build_torso(settings: Network, inputs: int, key: PRNGKeyArray) -> tuple[MLP | UserModule, int]:
    """Build a torso, and return it with the size of its output."""
    torso: MLP | UserModule
    if settings.torso is None:
        torso = MLP(
            (inputs, *settings.layer_sizes),
            activation=settings.activation,
            layer_norm=settings.layer_norm,
            dropout=settings.dropout,
            key=key,
        )
    else:
        torso = UserModule(settings.torso, inputs, key)
    return torso, jax.eval_shape(torso.__call__, jnp.zeros((1, inputs), jnp.float32)).size


class Backbone(eqx.Module):
    """An encoder, an optional recurrent cell and a torso: `(carry, inputs) -> (carry, features)`.

    Without a cell the carry is empty. The torso reads the encoded observation concatenated with the
    cell's output, so the cell is not a bottleneck for the current observation. The features are
    a vector, or `ItemFeatures` after `keeping_items` for an action that refers to items.
    """

    encoder: Encoder | FlattenEncoder | UserModule
    sets: SetEncoder | None
    memory: Cell | None
    torso: MLP | UserModule
    size: int = eqx.field(static=True)
    kept: tuple[str, ...] = eqx.field(static=True)
    """The sets whose items are among the features."""
    constants: dict[str, Array]
    """The inputs that are the same at every step, and that the observation then lacks."""

    def __init__(
        self, settings: Network, space: Space, key: PRNGKeyArray, *, critic: bool = False
    ) -> None:
        """Only the backbone of a `critic` reads the fields that are declared `critic_only`."""
        space, self.constants = space if critic else space.for_policy, {}
        encoder_key, cell_key, torso_key = randomness.split(key, 3)
        if isinstance(settings, SoftTree):  # The tree itself is the last layer.
            self.encoder, settings = FlattenEncoder(space), Network(hidden=())
        elif settings.encoder is None:
            self.encoder = Encoder(space, encoder_key)
        else:
            self.encoder = UserModule(settings.encoder, space, encoder_key)
        size, self.sets, self.kept = output_size(self.encoder, space), None, ()
        if space.sets:
            shape = settings.item_size, settings.item_layers
            self.sets = SetEncoder(space, size, *shape, randomness.fold(key, 3))
            size += len(self.sets.items) * summary_size(settings.item_size)

        self.memory = None
        if settings.recurrent:
            self.memory = CELLS[settings.recurrent](size, settings.recurrent_size, cell_key)
            size += settings.recurrent_size

        self.torso, self.size = build_torso(settings, size, torso_key)

    @property
    def carry_size(self) -> int:
        return 0 if self.memory is None else self.memory.carry_size

    @property
    def item_size(self) -> int:
        return 0 if self.sets is None else self.sets.item_size

    def keeping_items(self, actions: ActionSpace) -> Self:
        """Return the backbone whose features include the items that the action refers to."""
        keeping = copy.copy(self)
        object.__setattr__(keeping, "kept", tuple(sorted(set(actions.pointers.values()))))
        return keeping

    def zero_features(self) -> Features:
        """Return the features of one step, as zeros."""
        items = Encoded(jnp.zeros((1, self.item_size)), jnp.zeros(1, bool))
        return self._features(jnp.zeros(self.size), dict.fromkeys(self.kept, items))

    def _encode(self, inputs: Inputs, key: PRNGKeyArray | None = None) -> ItemFeatures:
        for name, value in self.constants.items():
            batch = len(jax.tree.leaves(inputs)[0])
            inputs = fields.replace(inputs, {name: jnp.broadcast_to(value, (batch, value.size))})
        x = self.encoder(inputs, key)
        return ItemFeatures(x, {}) if self.sets is None else self.sets(x, inputs)

    def _features(self, vector: Array, sets: dict[str, Encoded]) -> Any:
        return ItemFeatures(vector, {x: sets[x] for x in self.kept}) if self.kept else vector

    def __call__(self, carry: Carry, inputs: Inputs) -> tuple[Array, Any]:
        """Run one step, and return the next carry and the features."""
        x, sets = self._encode(inputs)
        if self.memory is not None:
            carry, cell_output = self.memory(carry, x)
            x = jnp.concatenate([x, cell_output], -1)
        return carry, self._features(self.torso(x), sets)

    def unroll_episodes(self, normalizer: Normalizer, steps: Trajectory) -> Any:
        """Return the `[T, B, size]` features of a batch whose columns each start an episode."""
        carry = jnp.zeros((steps.valid.shape[1], self.carry_size), jnp.float32)
        return self.unroll(carry, normalizer(steps.observation), steps.first, steps.valid)[1]

    def unroll(
        self,
        carry: Carry,
        inputs: Inputs,
        first: Flags,
        valid: Flags,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Carries, Any]:
        """Return the carry after each step, and the features, for `[T, B]` inputs.

        The carry is reset at `first` steps and unchanged over padding. A key turns dropout on. Only
        the recurrent cell is scanned; the encoder and the torso take all steps at once.
        """
        shape = first.shape
        encoder_key, torso_key = (None, None) if key is None else randomness.split(key)
        x, sets = batch_apply(lambda x: self._encode(x, encoder_key), shape, inputs)
        carries = jnp.zeros((*shape, 0), jnp.float32)
        if self.memory is not None:
            carries, cell_output = self.memory.unroll(carry, x, first, valid)
            x = jnp.concatenate([x, cell_output], -1)
        x = batch_apply(lambda x: self.torso(x, torso_key), shape, x)
        return carries, self._features(x, sets)
