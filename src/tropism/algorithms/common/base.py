"""The base class of all algorithms, and helpers that build their actors and optimisers."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
import optax
import pydantic
from jaxtyping import Array, Float, PRNGKeyArray

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.rewards import RewardTransform
from tropism.core.pytrees import map_nodes
from tropism.core.schedules import Exponential, Fraction, Limit, Weight
from tropism.core.settings import Positive, Settings, one_of
from tropism.core.types import Metrics, Scalar
from tropism.data.buffers import Buffer
from tropism.data.trajectory import Trajectory
from tropism.nn.backbone import Backbone
from tropism.nn.heads import Head
from tropism.nn.network import Network, SoftTree, last_layer
from tropism.nn.normalization import Normalizer
from tropism.optim.optimizer import OPTIMIZERS, Optimizer, OptState
from tropism.policy.actor import Actor
from tropism.policy.exploration import Exploration
from tropism.policy.multipliers import Multipliers
from tropism.policy.novelty import Novelty
from tropism.policy.persistence import Persistence
from tropism.spaces.mappings import ByPath, Changes, Numbers
from tropism.spaces.problem import Problem
from tropism.utils.errors import TropismError

Net = TypeVar("Net", Actor, Critic)

_OWN_LOOP_FADE = 300_000
"""The steps over which the novelty bonus fades if the length of the run is unknown."""


def _require_factory(optimizer: Any) -> Any:
    if isinstance(optimizer, optax.GradientTransformation):
        raise TropismError(
            "optimizer must be a function of the learning rate: pass optax.adam itself, or "
            "lambda rate: optax.chain(...), and set learning_rate separately."
        )
    return optimizer


_IS_FACTORY = pydantic.BeforeValidator(_require_factory)


class Values(NamedTuple):
    """The expected return from each step of a trajectory, in unscaled rewards."""

    value: Float[Array, "T B"] | None
    options: dict[str, Float[Array, "T B elements options"]]
    """By action part: the value of the step's action with one element changed to each option."""


class TeamTraits(NamedTuple):
    """What the defaults for a team depend on."""

    envs: int
    acting: int
    """The most agents that act in one step."""
    discrete: bool
    """Whether any action has a discrete part."""
    game: bool
    """Whether it learns by self-play."""
    hidden_moves: bool


class Algorithm(Settings, abc.ABC):
    """The settings that all algorithms share. Those marked * also take a schedule.

    An algorithm has no access to environments. Drivers act with `policy(state)` and pass the
    trajectories to `update`. In `init` and `update`, each schedule is replaced by its value.

    Attributes:
        learning_rate: * The optimiser's step size.
        discount: * The discount factor, gamma.
        optimizer: `sgd`, `adagrad`, `rmsprop`, `adam`, `adamw`, `addsign` or `powersign`, or a
            function from a learning rate to an Optax transformation.
        max_grad_norm: * Each network's gradient is clipped to this norm. None disables it.
        network: The architecture of the networks.
        normalize_observations: Standardise each observed value by its running mean and variance.
            With `"bounds"`, a value that has both bounds is instead scaled so that they are ±2.
        normalizer_half_life: For observations that drift: the steps after which an observation has
            half its weight in those statistics. With None, all have equal weight.
        scale_rewards: Make learning independent of the unit of reward, of a large constant in it,
            and of the noise of rare outliers. With False, critics learn from the raw rewards.
        scale_actions: Scale the network's actions from -1..1 to the bounds of each Box.
        correlated_noise: Hold the exploration noise for several steps: mostly while rewards give
            no signal, and part of the time for continuous actions or an off-policy algorithm.
        explore: Add a bonus for novel observations to the rewards that the algorithm learns from.
        explore_weight: * The weight of that bonus. At 1, a new observation is worth as much as a
            good reward. None lets it fade from 1 to a thousandth over the budget of `train`.
        limits: By the name of a number or a flag in `info`, the most that its sum over an episode
            may be on average.
        max_action_change: The most that a continuous action may change from one step to the next,
            in its own unit: one number, one for each element, or a dict of either by action part.
    """

    default_envs: ClassVar[int] = 8
    """The number of environments that `train` creates by default."""
    buffer_setting: ClassVar[str] = "replay_capacity"
    """The setting that an error message names if the stored experience is too large."""
    reads_next_mask: ClassVar[bool] = False
    """Whether its targets depend on which actions are legal after a step."""
    uses_replay: ClassVar[bool] = False
    """Whether it learns from `state.replay`, for as many `gradient_steps` as `update` is given."""
    keeps_imitated_steps: ClassVar[bool] = False
    """Whether `imitate` also puts its episodes into the replay."""
    learns_on_policy: ClassVar[bool] = False
    """Whether recorded episodes must reach it in one update, before the policy changes."""
    has_critic: ClassVar[bool] = True
    """Whether it has a network besides the policy, which may read what the policy may not."""
    default_search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": (1e-4, 5e-3),
        "discount": [0.9, 0.95, 0.98, 0.99, 0.995],
    }
    """The default search space of `tune`. A subclass adds entries, or removes one with None."""
    typical_values: ClassVar[dict[str, Any]] = {}
    """For settings that are chosen automatically: the value that `tune` tries first."""

    learning_rate: Weight = 1e-3
    discount: Fraction = 0.99
    optimizer: Annotated[str | Callable[..., Any], _IS_FACTORY, one_of(OPTIMIZERS)] = "adam"
    max_grad_norm: Limit | None = 0.5
    network: Network = Network()
    normalize_observations: bool | Literal["bounds"] = True
    normalizer_half_life: Positive | None = None
    scale_rewards: bool = True
    scale_actions: bool = True
    correlated_noise: bool = True
    explore: bool = False
    explore_weight: Weight | None = None
    limits: Numbers = ByPath()
    max_action_change: Changes = None

    def read(self, problem: Problem) -> Problem:
        """Return the problem as these settings read it."""
        network, change = self.network, self.max_action_change
        if change is not None and (isinstance(network, SoftTree) or network.encoder is not None):
            raise TropismError(
                "With max_action_change the policy also observes its previous action, which "
                "neither a tree nor your own encoder is given. Use a plain Network."
            )
        if change is not None and not self.scale_actions:
            raise TropismError("max_action_change needs scale_actions to be on.")
        problem = network.read(problem).with_max_change(change)
        return dataclasses.replace(problem, costs=tuple(sorted(self.limits)))

    def resolve(self, problem: Problem) -> Self:
        """Fill in the defaults that depend on the problem, or raise if it is unsupported."""
        return self

    def resolve_shared(self, problem: Problem, after: int, steps: int | None) -> Self:
        """Fill in the network's defaults, and the default schedules. It precedes `resolve`.

        Those schedules begin at step `after`, and have `steps` steps to run, if that is known.
        """
        changes: dict[str, Any] = {"network": self.network.resolve(problem)}
        if self.explore and self.explore_weight is None:
            changes["explore_weight"] = Exponential(1.0, 1e-3, steps or _OWN_LOOP_FADE, after)
        return self.replace(**changes)

    def for_team(self, team: TeamTraits) -> Self:
        """Fill in the defaults that differ for a team."""
        return self

    def for_group(self, problem: Problem, members: int, turns: int) -> Self:
        """Return the settings for a group, whose trajectories have a column for each member.

        These settings count the steps of the environments, and the result those of the members. A
        member acts in one of every `turns` steps.
        """
        return self

    def add_bonus(self, steps: Trajectory, bonus: Array, bucket: Array) -> Trajectory:
        """Return the trajectory to learn from, given each step's novelty bonus and its bucket."""
        return steps.replace(reward=steps.reward + bonus)

    def charge_costs(self, steps: Trajectory, charge: Array) -> Trajectory:
        """Return the trajectory to learn from, given the price of each step's costs."""
        return steps.replace(reward=steps.reward - charge)

    @property
    def relabelled_copies(self) -> int:
        """The number of copies of each step that `update` takes in `Trajectory.hindsight`."""
        return 0

    @abc.abstractmethod
    def rollout_length(self, envs: int) -> int:
        """Return the number of steps per environment that one `update` takes."""

    def mergeable_rollouts(self, envs: int) -> int:
        """Return how many rollouts one `update` can take at once, to learn as much as from each."""
        return 1

    @abc.abstractmethod
    def init(self, problem: Problem, key: PRNGKeyArray) -> Any:
        """Return the initial state: a pytree of arrays, which are saved under their paths."""

    @abc.abstractmethod
    def policy(self, state: Any) -> Actor: ...

    @abc.abstractmethod
    def update(self, state: Any, rows: Trajectory, key: PRNGKeyArray, /) -> tuple[Any, Metrics]:
        """Learn from a trajectory, and return the new state and scalar metrics."""

    def regroup(self, state: Any, envs: int) -> Any:
        """Adapt the state to another number of environments, which all start new episodes."""
        return map_nodes(Buffer | Novelty | Multipliers, lambda node: node.regroup(envs), state)

    def with_exploration(self, amount: float) -> Self:
        """Return settings whose exploration matches the `exploration` given to `imitate`."""
        return self

    def for_recorded_steps(self) -> Self:
        """Return the settings to use once it has been given steps that another policy took."""
        return self

    def after_pretraining(self, state: Any) -> Any:
        """Update the rest of the state after `imitate` has fitted the actor and the critics."""
        return state

    def store(self, state: Any, steps: Trajectory) -> Any:
        """Add steps that `imitate` was given to the replay, if any, and change nothing else."""
        return state

    def values(self, state: Any, episodes: Trajectory) -> Values:
        """Estimate values for `appraise`, given one episode per column and no buffers."""
        return Values(None, {})

    def add_reward_offset(self, values: Values, rewards: RewardTransform) -> Values:
        """Add back to the values any constant that was subtracted from the rewards."""
        if values.value is None or not self.scale_rewards:
            return values
        offset = rewards.offset_value(self.discount, jnp.arange(len(values.value)))[:, None]
        options = {name: x + offset[..., None, None] for name, x in values.options.items()}
        return Values(values.value + offset, options)

    def q_value_unit(self, state: Any) -> Scalar:
        """Return the reward that corresponds to a Q-value of 1."""
        return 1.0

    def end_warmup(self, rewards: RewardTransform) -> RewardTransform:
        """Return the reward statistics with their step count raised to the end of any warm-up."""
        return rewards.with_steps(max(rewards.statistics.steps, getattr(self, "warmup_steps", 0)))

    def batch_slots(self) -> tuple[int, int]:
        """Return how many replay slots a gradient step reads, and how many steps it trains on."""
        return 0, 0

    def for_gradients(self, steps: int, envs: int) -> "Algorithm":
        """Return settings whose update passes one batch of this shape to the optimiser once.

        The changes go by name, so that they also apply to the settings of users' algorithms.
        """
        changes: dict[str, Any] = {"priority_exponent": None, "minibatch_size": 2 * steps * envs}
        changes["replay_capacity"] = envs * (2 * steps + 3)
        changes |= dict.fromkeys(("epochs", "update_every", "gradient_steps", "policy_delay"), 1)
        changes |= {"warmup_steps": 0, "model_lead": 0, "target_rate": 0.0, "temperature_rate": 0.0}
        return self.replace(**{name: x for name, x in changes.items() if hasattr(self, name)})


def optimizer_for(settings: Algorithm) -> Optimizer:
    return Optimizer(settings.optimizer, settings.learning_rate, settings.max_grad_norm)


def optimize(
    settings: Algorithm, loss: Callable[[Any], Any], network: Net, opt_state: OptState, name: str
) -> tuple[Net, OptState, dict[str, Any]]:
    """Take one step of `Optimizer.minimize` on the parameters of an actor or a critic."""
    optimizer = optimizer_for(settings)
    parameters, opt_state, metrics = optimizer.minimize(loss, network.parameters, opt_state, name)
    return network.with_parameters(parameters), opt_state, metrics


def actor_for(
    settings: Algorithm,
    problem: Problem,
    backbone: Backbone,
    head: Head,
    key: PRNGKeyArray,
    exploration: Exploration | None = None,
) -> Actor:
    """Build an actor, replacing the head's last layer for a `SoftTree` or for pointers."""
    head = eqx.tree_at(lambda x: x.output, head, last_layer(settings.network, head.output, key))
    head = head.for_items(problem.actions, backbone.item_size, key)
    backbone = backbone.keeping_items(problem.actions)
    normalizer = Normalizer.initial(problem.observations, enabled=settings.normalize_observations)
    persistence = Persistence.initial() if settings.correlated_noise else None
    novelty = Novelty.initial(problem.envs) if settings.explore else None
    actions = problem.actions, settings.scale_actions
    multipliers = Multipliers.initial(len(problem.costs), problem.envs) if problem.costs else None
    return Actor(
        normalizer, backbone, head, *actions, exploration, persistence, novelty, multipliers
    )


def require_continuous(settings: Algorithm, problem: Problem, name: str) -> None:
    """Raise unless every part of the action is continuous and bounded."""
    for leaf in problem.actions.leaves:
        if not leaf.continuous:
            raise TropismError(
                f"{name} needs continuous actions, but {leaf.name} is {leaf.space}. Use SAC or PPO."
            )
    require_bounds(settings, problem, name, "use PPO")


def require_bounds(settings: Algorithm, problem: Problem, name: str, remedy: str) -> None:
    """Raise if a continuous part of the action cannot be scaled from -1..1 to its bounds."""
    for leaf in problem.actions.boxes.values():
        if not leaf.bounded:
            raise TropismError(
                f"{name} needs bounds on both sides of a continuous action, but {leaf.name} is "
                f"{leaf.space}. Give it bounds, or {remedy}."
            )
        if not settings.scale_actions:
            raise TropismError(f"{name} acts within -1..1. Keep scale_actions on, or {remedy}.")
