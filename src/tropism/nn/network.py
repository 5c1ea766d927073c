"""The settings of a network."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from jaxtyping import PRNGKeyArray

from tropism.core.settings import AnyCase, Count, Positive, Settings, one_of
from tropism.nn.layers import ACTIVATIONS, Dense
from tropism.nn.tree import Tree
from tropism.spaces import paths
from tropism.spaces.mappings import ByPath, MissingCodes, Pointers, Sets
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError

_FEW_INPUTS, _NARROW, _WIDE = 12, 64, 128
"""The layers of `"auto"` are wide if a critic reads more values than the first number."""
_OVERFITTING_INPUTS = 64
"""A critic that reads more values than this risks overfitting at a high replay ratio."""

_OneOrMany = pydantic.BeforeValidator(lambda x: (x,) if isinstance(x, int | str) else x)
_Sizes = Annotated[tuple[Count, ...], pydantic.Field(max_length=100), _OneOrMany]
_AsText = pydantic.BeforeValidator(lambda x: str(x) if type(x) is int else x)
_Paths = Annotated[tuple[Annotated[str, _AsText], ...], _OneOrMany]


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
        critic_only: The paths of fields or groups that only a critic reads, such as a simulator's
            hidden state. Training needs them, and the policy does not.
        codes: The paths of the Box fields whose whole numbers are labels and not amounts. With
            None, these are the grids of bytes that are too small to be pictures, as in MiniGrid.
        critic_hidden: The sizes of the layers of a critic's torso. None means `hidden`, and
            `"auto"` widens that for a problem with many inputs.
        critic_layer_norm: Normalise each layer of a critic's torso, even without `layer_norm`.
        critic_action_gain: A factor on the continuous actions that a Q-function reads. For a
            problem with many inputs, `"auto"` gives them as much weight as the observation.
        images: The paths of exactly those Box fields that are images. None decides by the space.
        sets: By the name of a set, the paths of the fields that share its first axis of items.
            A `Sequence` and a `Graph` are sets without this.
        ordered: The paths of the sets in which the order of the items matters.
        pointers: By the path of an action part, the set that it refers to. A `Discrete` is the
            index of an item, and a `Box` or a `MultiBinary` has a row for each item.
        joint: The two discrete parts that are chosen as a pair, along the rows and the columns of
            its mask. None means those of an observed mask of pairs, or else the only two pointers.
        item_size: The size of the vector that describes each item of a set.
        item_layers: The rounds in which items see each other, and messages cross a graph's edges.
    """

    hidden: _Sizes | Literal["auto"] = (64, 64)
    activation: Annotated[str, one_of(ACTIVATIONS)] = "tanh"
    recurrent: Annotated[Literal["lstm", "gru"] | None, AnyCase] = None
    recurrent_size: Count = 64
    layer_norm: bool = False
    dropout: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    encoder: Callable[..., Any] | None = None
    torso: Callable[..., Any] | None = None
    missing: MissingCodes = ByPath()
    ignore: _Paths = ()
    codes: _Paths | None = None
    critic_hidden: _Sizes | Literal["auto"] | None = None
    critic_layer_norm: bool = False
    critic_action_gain: Literal["auto"] | Positive = 1.0
    images: _Paths | None = None
    sets: Sets = ByPath()
    ordered: _Paths = ()
    pointers: Pointers = ByPath()
    joint: _Paths | None = None
    item_size: Annotated[Count, pydantic.Field(ge=2)] = 32
    item_layers: Annotated[int, pydantic.Field(ge=0, le=100)] = 2
    critic_only: _Paths = ()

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
            if (
                many
                and actions
                and not (self.recurrent or self.encoder or problem.observations.sets)
            ):
                # An observed value has a variance of 1, and a random action one of 1/3.
                changes["critic_action_gain"] = max(round(math.sqrt(3 * observed / actions), 1), 1)
        if self.joint is None and problem.actions.joint:
            changes["joint"] = tuple(map(paths.short, problem.actions.joint))
        return self.replace(**changes) if changes else self

    def suits_high_replay_ratio(self, problem: Problem) -> bool:
        """Return whether the critic is small and normalised, and the problem is of medium size.

        Further gradient steps are then cheap, and the normalisation keeps them stable.
        """
        observed, actions = _critic_inputs(problem)
        images = any(leaf.image_axis is not None for leaf in problem.observations.leaves)
        costly = images or problem.observations.sets or self.encoder or self.torso or self.recurrent
        small = not costly and max(self.for_critic.layer_sizes, default=0) <= _WIDE
        medium_problem = actions > 0 and _FEW_INPUTS < observed + actions <= _OVERFITTING_INPUTS
        return self.critic_layer_norm and small and medium_problem

    def read(self, problem: Problem) -> Problem:
        """Return the problem as this network reads it."""
        if self.encoder is None:
            return self._read(problem, self.codes)
        problem = self._read(problem, self.codes or ())
        for name in problem.observations.sets:
            raise TropismError(
                f"Your encoder gets arrays of fixed shapes, so it cannot read the set {name}. "
                "Leave out the encoder, or that set. A torso of your own works with sets."
            )
        return problem

    def _read(self, problem: Problem, codes: tuple[str, ...] | None) -> Problem:
        names = "missing", "ignore", "images", "sets", "ordered", "pointers", "joint", "critic_only"
        return problem.read_as(codes=codes, **{name: getattr(self, name) for name in names})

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
    """Count the observed values that are not in an image, and the continuous actions.

    Each set counts as one item.
    """
    vectors = (leaf for leaf in problem.observations.all_leaves if leaf.image_axis is None)
    actions = (x.size // (x.mask_size or 1) for x in problem.actions.leaves if x.continuous)
    return sum(leaf.size for leaf in vectors), sum(actions)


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

    def read(self, problem: Problem) -> Problem:
        """Read codes as numbers, which the rules can name."""
        problem = self._read(problem, ())
        for name in problem.observations.sets:
            raise TropismError(
                f"A tree cannot read the set {name}, since its rules name fixed inputs and a set's "
                "items have no names. Use a Network, or observe summaries of the items."
            )
        if problem.actions.pair is not None:
            raise TropismError(
                f"A tree's rules choose each part of the action on its own, so they cannot choose "
                f"the pair {problem.actions.pair.name}. Use a Network, or make it one Discrete."
            )
        return problem


def last_layer(settings: Network, dense: Dense, key: PRNGKeyArray) -> Dense | Tree:
    """Return `dense`, or for `SoftTree` settings a tree with the same inputs and outputs."""
    if not isinstance(settings, SoftTree):
        return dense
    inputs, outputs = dense.weight.shape
    shape = settings.depth, settings.linear_leaves, settings.max_leaves
    return Tree.initial(inputs, outputs, *shape, key)
