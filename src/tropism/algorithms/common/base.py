"""What every algorithm is: settings, and three pure functions of a state."""

import abc
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import optax
import pydantic
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.rewards import RewardTransform
from tropism.core.schedules import Fraction, Limit, Weight
from tropism.core.settings import Positive, Settings, one_of
from tropism.core.types import Metrics, Scalar
from tropism.data.buffers import map_buffers
from tropism.data.trajectory import Trajectory
from tropism.nn.heads import Head
from tropism.nn.network import Backbone, Network, last_layer
from tropism.nn.normalization import Normalizer
from tropism.optim.optimizer import OPTIMIZERS, Optimizer
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.spaces.space import Problem
from tropism.utils.errors import TropismError


def _refuse_built(optimizer: Any) -> Any:
    if isinstance(optimizer, optax.GradientTransformation):
        raise TropismError(
            "optimizer must be a function of the learning rate: pass optax.adam itself, or "
            "lambda rate: optax.chain(...), and set learning_rate beside it."
        )
    return optimizer


_NOT_BUILT = pydantic.BeforeValidator(_refuse_built)


class Values(NamedTuple):
    """What an algorithm expects to earn from each row, in the user's unit of reward."""

    value: Float[Array, "T B"] | None
    options: dict[str, Float[Array, "T B elements options"]]
    """By action part: the value if one element of the row's action were changed to an option."""


class Algorithm(Settings, abc.ABC):
    """The settings that all algorithms share. Those marked * also take a schedule.

    An algorithm never sees an environment. Drivers act with `policy(state)`, and hand what happens
    to `update`. In `init` and `update`, each schedule has been replaced by its present value.

    Attributes:
        learning_rate: * The optimiser's step size.
        discount: * The worth of a reward one step later.
        optimizer: `sgd`, `adagrad`, `rmsprop`, `adam`, `adamw`, `addsign` or `powersign`, or a
            function from a learning rate to an Optax transformation.
        max_grad_norm: * Each network's gradient is scaled down to this norm. None turns that off.
        network: The shape of the networks.
        normalize_observations: Standardise each observed number by its running mean and variance.
            With `"bounds"`, a number that has both bounds is instead scaled so that they are ±2.
        normalizer_half_life: For observations that drift: the steps after which an observation has
            half its weight in those statistics. With None, all weigh the same for ever.
        scale_rewards: Make learning independent of the unit of reward, of a large constant in it,
            and of the noise of rare outliers. With False, critics learn from the raw rewards.
        scale_actions: Let the network work in -1..1, and stretch that to each Box's bounds.
    """

    default_envs: ClassVar[int] = 8
    """How many environments `train` makes when it is free to choose."""
    buffer_setting: ClassVar[str] = "replay_capacity"
    """The setting to name when its stored experience does not fit in memory."""
    reads_next_mask: ClassVar[bool] = False
    """Whether its targets depend on which actions are legal after a step."""
    uses_replay: ClassVar[bool] = False
    """Whether it learns from `state.replay`, for as many `gradient_steps` as `update` is given."""
    on_policy: ClassVar[bool] = False
    """Whether recorded episodes must reach it in one update, before the policy changes."""
    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": (1e-4, 5e-3),
        "discount": [0.9, 0.95, 0.98, 0.99, 0.995],
    }
    """What `tune` varies by default. A subclass adds to this, and removes an entry with None."""

    learning_rate: Weight = 1e-3
    discount: Fraction = 0.99
    optimizer: Annotated[str | Callable[..., Any], _NOT_BUILT, one_of(OPTIMIZERS)] = "adam"
    max_grad_norm: Limit | None = 0.5
    network: Network = Network()
    normalize_observations: bool | Literal["bounds"] = True
    normalizer_half_life: Positive | None = None
    scale_rewards: bool = True
    scale_actions: bool = True

    def resolve(self, problem: Problem) -> Self:
        """Fill in the settings left at None that depend on the problem, or refuse the problem."""
        return self

    @abc.abstractmethod
    def rollout_length(self, envs: int) -> int:
        """The steps of each environment that one `update` takes."""

    @abc.abstractmethod
    def init(self, problem: Problem, key: PRNGKeyArray) -> Any:
        """The first state: a pytree of arrays, whose paths become the names in a saved file."""

    @abc.abstractmethod
    def policy(self, state: Any) -> Actor: ...

    @abc.abstractmethod
    def update(self, state: Any, rows: Trajectory, key: PRNGKeyArray, /) -> tuple[Any, Metrics]:
        """The state after learning from the rows, and scalar metrics."""

    def regroup(self, state: Any, envs: int) -> Any:
        """The state for another number of environments, all of which start new episodes."""
        return map_buffers(lambda buffer: buffer.regroup(envs), state)

    def with_exploration(self, amount: float) -> Self:
        """These settings, with any exploration of their own fitted to that of `imitate`."""
        return self

    def after_pretraining(self, state: Any) -> Any:
        """For `imitate`: once the actor and the critics are fitted, what follows from them."""
        return state

    def values(self, state: Any, rows: Trajectory) -> Values:
        """For `appraise`. Each column starts an episode, and the state has no buffers."""
        return Values(None, {})

    def in_raw_rewards(self, values: Values, rewards: RewardTransform) -> Values:
        """For `values`: with any constant that was subtracted from the rewards added back."""
        if values.value is None or not self.scale_rewards:
            return values
        lacking = rewards.offset_value(self.discount, jnp.arange(len(values.value)))[:, None]
        options = {name: x + lacking[..., None, None] for name, x in values.options.items()}
        return Values(values.value + lacking, options)

    def reward_unit(self, state: Any) -> Scalar:
        """Return the reward that the Q-values count as 1."""
        return 1.0

    def end_warmup(self, rewards: RewardTransform) -> RewardTransform:
        """Return the statistics with enough steps counted that no warm-up remains."""
        return rewards

    def batch_slots(self) -> tuple[int, int]:
        """Return the replay slots that a gradient step reads, and the steps that it learns from."""
        return 0, 0

    def for_gradients(self, steps: int, envs: int) -> "Algorithm":
        """Return settings whose update passes one batch of this shape to the optimiser once."""
        if not hasattr(self, "replay_capacity"):
            return self
        return self.replace(replay_capacity=envs * (2 * steps + 3))


def optimizer_for(settings: Algorithm) -> Optimizer:
    return Optimizer(settings.optimizer, settings.learning_rate, settings.max_grad_norm)


def actor_for(
    settings: Algorithm,
    problem: Problem,
    backbone: Backbone,
    head: Head,
    key: PRNGKeyArray,
    exploration: Exploration | None = None,
) -> Actor:
    """The head's `output` becomes a tree if the settings ask for one."""
    head = eqx.tree_at(
        lambda x: x.output, head, replace_fn=lambda x: last_layer(settings.network, x, key)
    )
    normalizer = Normalizer.initial(problem.observations, enabled=settings.normalize_observations)
    return Actor(normalizer, backbone, head, problem.actions, settings.scale_actions, exploration)


def require_numbers(settings: Algorithm, problem: Problem, who: str) -> None:
    """Refuse an action that is not all bounded numbers."""
    for leaf in problem.actions.leaves:
        if not leaf.continuous:
            raise TropismError(
                f"{who} needs continuous actions, but {leaf.name} is {leaf.space}. Use SAC or PPO."
            )
    require_bounds(settings, problem, who, "use PPO")


def require_bounds(settings: Algorithm, problem: Problem, who: str, remedy: str) -> None:
    """Refuse continuous actions that -1..1 cannot be stretched over."""
    for leaf in problem.actions.boxes.values():
        if not leaf.bounded:
            raise TropismError(
                f"{who} needs bounds on both sides of every number, but {leaf.name} is "
                f"{leaf.space}. Give it bounds, or {remedy}."
            )
        if not settings.scale_actions:
            raise TropismError(f"{who} acts within -1..1. Keep scale_actions on, or {remedy}.")
