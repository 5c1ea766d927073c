"""The settings of a network, and the backbone that is built from them."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tropism.core import randomness
from tropism.core.pytrees import batch_apply
from tropism.core.settings import AnyCase, Count, Positive, Settings, one_of
from tropism.data.trajectory import Trajectory
from tropism.nn.custom import UserModule
from tropism.nn.encoders import Encoder, FlattenEncoder
from tropism.nn.layers import ACTIVATIONS, MLP, Dense
from tropism.nn.normalization import Normalizer
from tropism.nn.recurrent import CELLS, Carries, Carry, Cell, Flags, Outputs
from tropism.nn.tree import Tree
from tropism.spaces.missing import Missing, MissingCodes
from tropism.spaces.space import Problem, Space
from tropism.utils.errors import TropismError

Inputs = Mapping[str, Array]

_FEW_INPUTS, _NARROW, _WIDE = 12, 64, 128
"""The layers of `"auto"` are wide if a critic reads more values than the first number."""
_OVERFITTING_INPUTS = 64
"""A critic that reads more values than this risks overfitting at a high replay ratio."""

_OneOrMany = pydantic.BeforeValidator(lambda x: (x,) if isinstance(x, int | str) else x)
_Sizes = Annotated[tuple[Count, ...], pydantic.Field(max_length=100), _OneOrMany]
_Paths = Annotated[tuple[str, ...], _OneOrMany]


class Network(Settings, static=True, kw_only=False):
    """The shape of an algorithm's networks. Encoders and heads follow from the spaces.

    Attributes:
        hidden: The sizes of the torso's layers. `"auto"` gives two layers, which are wider for a
            problem with many inputs.
        activation: `tanh`, `relu`, `sigmoid`, `elu`, `selu`, `gelu`, `silu` (or `swish`), `mish`,
            `softplus` or `leaky_relu`.
        recurrent: `"lstm"` or `"gru"` adds a recurrent layer, for problems with hidden state.
        recurrent_size: The number of units in the recurrent layer.
        layer_norm: Normalise each layer of the torso before its activation.
        dropout: The share of the torso's units to drop in `fit` and while a critic is fitted. It is
            off for acting, for targets and for likelihood ratios.
        encoder: Your own Equinox module from one normalised observation to a vector, or a function
            `(observation_space, *, key)` that builds one.
        torso: Your own Equinox module from a vector to a vector, or a function
            `(input_size, *, key)` that builds one.
        missing: By the path of a field or of a group, the number that marks a missing value, or
            None if only NaN does. The network then sees a flag and a neutral value.
        ignore: The paths of fields or groups that are never read, and so may be of any type.
        codes: The paths of the Box fields whose whole numbers are labels and not amounts. With
            None, these are the grids of bytes that are too small to be pictures, as in MiniGrid.
        critic_hidden: The sizes of the layers of a critic's torso. None means `hidden`, and
            `"auto"` widens that for a problem with many inputs.
        critic_layer_norm: Normalise each layer of a critic's torso, even without `layer_norm`.
        critic_action_gain: A factor on the continuous actions that a Q-function reads. For a
            problem with many inputs, `"auto"` gives them as much weight as the observation.
    """

    hidden: _Sizes | Literal["auto"] = (64, 64)
    activation: Annotated[str, one_of(ACTIVATIONS)] = "tanh"
    recurrent: Annotated[Literal["lstm", "gru"] | None, AnyCase] = None
    recurrent_size: Count = 64
    layer_norm: bool = False
    dropout: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    encoder: Callable[..., Any] | None = None
    torso: Callable[..., Any] | None = None
    missing: MissingCodes = Missing()
    ignore: _Paths = ()
    codes: _Paths | None = None
    critic_hidden: _Sizes | Literal["auto"] | None = None
    critic_layer_norm: bool = False
    critic_action_gain: Literal["auto"] | Positive = 1.0

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        return (_NARROW, _NARROW) if self.hidden == "auto" else self.hidden

    @property
    def for_critic(self) -> "Network":
        """The settings of a critic's network, which is never a tree."""
        fields = {name: getattr(self, name) for name in Network.__dataclass_fields__}
        hidden = self.critic_hidden if isinstance(self.critic_hidden, tuple) else self.hidden
        layer_norm = self.layer_norm or self.critic_layer_norm
        fields.update(hidden=hidden, layer_norm=layer_norm)
        return Network(**fields)

    def resolve(self, problem: Problem) -> Self:
        """Choose the settings that are `"auto"`, by the number of values that a critic reads."""
        observed, actions = _critic_inputs(problem)
        many, changes = has_many_inputs(problem), dict[str, Any]()
        for name in ("hidden", "critic_hidden"):
            if getattr(self, name) == "auto":
                changes[name] = tuple(max(size, _WIDE * many) for size in self.layer_sizes)
        if self.critic_action_gain == "auto":
            changes["critic_action_gain"] = 1.0
            if many and actions and not (self.recurrent or self.encoder):
                # An observed value has a variance of 1, and a random action one of 1/3.
                changes["critic_action_gain"] = max(round(math.sqrt(3 * observed / actions), 1), 1)
        return self.replace(**changes) if changes else self

    def suits_high_replay_ratio(self, problem: Problem) -> bool:
        """Return whether the critic is small and normalised, and the problem is of medium size.

        Further gradient steps are then cheap, and the normalisation keeps them stable.
        """
        observed, actions = _critic_inputs(problem)
        images = any(leaf.image_axis is not None for leaf in problem.observations.leaves)
        costly = images or self.encoder or self.torso or self.recurrent
        small = not costly and max(self.for_critic.layer_sizes, default=0) <= _WIDE
        medium_problem = actions > 0 and _FEW_INPUTS < observed + actions <= _OVERFITTING_INPUTS
        return self.critic_layer_norm and small and medium_problem

    def read(self, space: Space) -> Space:
        """Return the observation space as this network reads it."""
        own_encoder = self.codes is None and self.encoder is not None
        return space.read_as(self.missing, self.ignore, () if own_encoder else self.codes)

    def with_defaults(self, default: Settings) -> Self:
        """Inherit an algorithm's defaults. An explicit `layer_norm=False` covers its critic too."""
        plain = not self.layer_norm and "layer_norm" not in self._unset
        own = self.replace(critic_layer_norm=self.critic_layer_norm) if plain else self
        return Settings.with_defaults(own, default)

    def with_changes(self, changes: Mapping[str, Any]) -> Any:
        """Apply changes to the settings. The result is a `SoftTree` if they include `depth`."""
        if "layer_norm" in changes and not Network(layer_norm=changes["layer_norm"]).layer_norm:
            changes = {"critic_layer_norm": False, **changes}
        changed = super().with_changes(changes)
        return SoftTree(**changed) if "depth" in changed else changed


def has_many_inputs(problem: Problem) -> bool:
    return sum(_critic_inputs(problem)) > _FEW_INPUTS


def _critic_inputs(problem: Problem) -> tuple[int, int]:
    """Count the observed values that are not in an image, and the continuous actions."""
    vectors = (leaf for leaf in problem.observations.leaves if leaf.image_axis is None)
    return sum(leaf.size for leaf in vectors), int(problem.actions.continuous.sum())


class SoftTree(Network, static=True):
    """A soft decision tree (Frosst and Hinton 2017), usable wherever a `Network` is.

    Its gates are linear in the observation. The settings that it shares with `Network` describe an
    algorithm's critic, which is not a tree.

    Attributes:
        depth: The maximum number of gates on a path, up to 12.
        linear_leaves: Each leaf holds a linear model, instead of a constant.
        max_leaves: The maximum number of leaves that can be reached.
        sparsity: In `fit` and `distill`, the penalty on a gate's number of terms. Try 0.02.
        balance: In `fit` and `distill`, the penalty on a gate that sends most inputs one way.
    """

    depth: Annotated[int, pydantic.Field(ge=1, le=12)]
    linear_leaves: bool = False
    max_leaves: Count | None = None
    sparsity: Annotated[float, pydantic.Field(ge=0)] = 0.0
    balance: Annotated[float, pydantic.Field(ge=0)] = 0.1

    def __post_init__(self) -> None:
        if self.recurrent:
            raise TropismError(
                "A tree cannot be recurrent, since rules over hidden state would explain nothing. "
                "Leave recurrent out, and put what the tree needs into the observation."
            )

    def read(self, space: Space) -> Space:
        """Read codes as numbers, which the rules can name."""
        return space.read_as(self.missing, self.ignore, ())


def last_layer(settings: Network, dense: Dense, key: PRNGKeyArray) -> Dense | Tree:
    """Return `dense`, or for `SoftTree` settings a tree with the same inputs and outputs."""
    if not isinstance(settings, SoftTree):
        return dense
    inputs, outputs = dense.weight.shape
    shape = settings.depth, settings.linear_leaves, settings.max_leaves
    return Tree.initial(inputs, outputs, *shape, key)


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
    cell's output, so the cell is not a bottleneck for the current observation.
    """

    encoder: Encoder | FlattenEncoder | UserModule
    memory: Cell | None
    torso: MLP | UserModule
    size: int = eqx.field(static=True)

    def __init__(self, settings: Network, space: Space, key: PRNGKeyArray) -> None:
        encoder_key, cell_key, torso_key = randomness.split(key, 3)
        if isinstance(settings, SoftTree):  # The tree itself is the last layer.
            self.encoder, settings = FlattenEncoder(space), Network(hidden=())
        elif settings.encoder is None:
            self.encoder = Encoder(space, encoder_key)
        else:
            self.encoder = UserModule(settings.encoder, space, encoder_key)
        example = jax.eval_shape(Normalizer.initial(space, enabled=False).__call__, space.zeros(1))
        size = jax.eval_shape(self.encoder.__call__, example).size

        self.memory = None
        if settings.recurrent:
            self.memory = CELLS[settings.recurrent](size, settings.recurrent_size, cell_key)
            size += settings.recurrent_size

        self.torso, self.size = build_torso(settings, size, torso_key)

    @property
    def carry_size(self) -> int:
        return 0 if self.memory is None else self.memory.carry_size

    def __call__(self, carry: Carry, inputs: Inputs) -> tuple[Array, Array]:
        """Run one step, and return the next carry and the features."""
        x = self.encoder(inputs)
        if self.memory is not None:
            carry, cell_output = self.memory(carry, x)
            x = jnp.concatenate([x, cell_output], -1)
        return carry, self.torso(x)

    def unroll_episodes(self, normalizer: Normalizer, steps: Trajectory) -> Array:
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
    ) -> tuple[Carries, Outputs]:
        """Return the carry after each step, and the features, for `[T, B]` inputs.

        The carry is reset at `first` steps and unchanged over padding. A key turns dropout on. Only
        the recurrent cell is scanned; the encoder and the torso take all steps at once.
        """
        shape = first.shape
        encoder_key, torso_key = (None, None) if key is None else randomness.split(key)
        x = batch_apply(lambda x: self.encoder(x, encoder_key), shape, inputs)
        carries = jnp.zeros((*shape, 0), jnp.float32)
        if self.memory is not None:
            carries, cell_output = self.memory.unroll(carry, x, first, valid)
            x = jnp.concatenate([x, cell_output], -1)
        return carries, batch_apply(lambda x: self.torso(x, torso_key), shape, x)
