"""Fits each kind of critic to the returns that followed recorded steps."""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.q_critic import QCritic
from tropism.core.moments import RunningMeanStd
from tropism.core.pytrees import map_nodes
from tropism.core.types import HostArray, Scalar
from tropism.data.episodes import EpisodeBatch
from tropism.data.returns import generalized_advantages
from tropism.imitation.cloning import RankingLoss
from tropism.nn.heads import UniformHead
from tropism.nn.q_head import QHead
from tropism.nn.tree import Tree
from tropism.policy.actor import Actor
from tropism.supervised.predictor import Examples, Loss, Predictor, Terms
from tropism.supervised.trainer import FitConfig, epochs_for, fit_predictor, map_blocks

_BATCH, _MIN_SEQUENCES, _RATE, _MAX_EPOCHS = 256, 4, 3e-3, 1000
_PASSES = 3
_CURVATURE = 6.0
"""The assumed drop in scaled Q-value per squared distance from the policy's action."""


@dataclasses.dataclass(frozen=True)
class ImitationData:
    """Recorded episodes as examples: whole episodes for a recurrent network, else single steps."""

    episodes: EpisodeBatch
    recurrent: bool
    held_out: HostArray
    """For each step, whether it is held out."""

    def _examples(self, inputs: Any, targets: Any, lengths: HostArray) -> Examples:
        lengths = lengths if self.recurrent else np.ones(lengths.sum(), int)
        valid = np.arange(lengths.max()) < lengths[:, None]
        index = (lengths.cumsum() - lengths)[:, None] + valid * np.arange(lengths.max())
        inputs, targets = jax.tree.map(lambda x: x[index], (inputs, targets))
        return Examples(inputs, targets, valid)

    def split(self, targets: Any) -> tuple[Examples, Examples | None]:
        """Return the training examples and the held-out ones, given a target for each step."""
        steps = self.episodes.steps
        examples = self._examples(steps.observation, targets, self.episodes.lengths)
        held_out = self.held_out[steps.first] if self.recurrent else self.held_out
        return examples.take(~held_out), examples.take(held_out) if held_out.any() else None

    def fit_config(self, gradient_steps: int) -> FitConfig:
        steps, training = self.episodes.steps, ~self.held_out
        count = int((training & steps.first if self.recurrent else training).sum())
        size = min(max(round(_BATCH * count / training.sum()), _MIN_SEQUENCES), count)
        return FitConfig(min(epochs_for(gradient_steps, count, size), _MAX_EPOCHS), size, _RATE)

    @property
    def _ends(self) -> HostArray:
        return self.episodes.lengths.cumsum()

    def map_observations(self, function: Any, targets: Any = None) -> tuple[Any, Any]:
        """Apply `function` to all observations, and return its outputs for steps and final ones.

        `targets` has an entry for each observation, in the order that `interleave` gives.
        """
        steps, ends = self.episodes.steps, self._ends
        inputs = {
            name: np.insert(x, ends, steps.next_observation[name][ends - 1], 0)
            for name, x in steps.observation.items()
        }
        examples = self._examples(inputs, targets, self.episodes.lengths + 1)
        outputs = np.concatenate([x[:count] for x, count in map_blocks(function, examples)])
        outputs, finals = outputs[examples.valid], ends + np.arange(len(ends))
        return np.delete(outputs, finals, 0), outputs[finals]

    def interleave(self, at_steps: HostArray, at_finals: HostArray) -> HostArray:
        """Insert each episode's entry for its final observation after those for its steps."""
        return np.insert(at_steps, self._ends, at_finals, 0)

    def greedy_actions(self, actor: Actor) -> tuple[HostArray, HostArray]:
        steps = self.episodes.steps
        masks = self.interleave(steps.mask, steps.next_mask[self._ends - 1])
        return self.map_observations(functools.partial(_greedy_actions, actor), masks)


@jax.jit
def _greedy_actions(actor: Actor, block: Examples) -> Array:
    features = Predictor(actor.normalizer, actor.backbone, None).features(block)
    return actor.head(features, block.targets).mode()


class _Targets(NamedTuple):
    returns: Any
    action: Any
    mask: Any
    best: Any
    """The policy's greedy action."""
    noise: Any


def _add_bias(layer: Any, amount: Scalar) -> Any:
    if isinstance(layer, Tree):
        return layer.replace(leaf_bias=layer.leaf_bias + amount)
    return layer.affine(1.0, amount)


class ValueLoss(Loss):
    """Half the squared error of standardised returns, plus an optional auxiliary loss."""

    scale: RunningMeanStd

    @abc.abstractmethod
    def value(self, outputs: Any, action: Array) -> Array:
        """Return the unscaled values, with a first axis over the critic's estimates."""

    def auxiliary_loss(self, outputs: Any, step: _Targets) -> Scalar:
        return 0.0

    def shift_output(self, output: Any, amount: float, action: Array) -> Any:
        """Add `amount` to all values of the last layer, which gradient descent does slowly."""
        return output

    def __call__(self, outputs: Any, targets: _Targets) -> Terms:
        error = (self.value(outputs, targets.action) - targets.returns) / self.scale.std
        miss = (error**2).mean(0) / 2
        return {"loss": miss + self.auxiliary_loss(outputs, targets), "miss": miss}


class StateValueLoss(ValueLoss):
    def value(self, outputs: Array, action: Array) -> Array:
        return (self.scale.mean + self.scale.std * outputs[..., 0])[None]


class _QCriticOutput(eqx.Module):
    """A last layer that maps features to a Q-function of the action."""

    critic: QCritic

    def __call__(self, features: Array) -> Any:
        return functools.partial(self.critic, features)


class QCriticLoss(ValueLoss):
    """The loss of a `QCritic`, which also lowers the values of actions far from the policy's.

    The data says nothing about them, and a policy would follow any slope that the network had.
    """

    unit: Scalar
    uniform: UniformHead

    def value(self, outputs: Any, action: Array) -> Array:
        return self.unit * outputs(action)

    def shift_output(self, output: Any, amount: float, action: Array) -> Any:
        def shift(head: QHead) -> QHead:
            gain = 1.0 if head.gain is None else head.gain
            layer = _add_bias(head.output, amount / self.unit / gain)
            return eqx.tree_at(lambda x: x.output, head, layer)

        return map_nodes(QHead, shift, output)

    def auxiliary_loss(self, outputs: Any, step: _Targets) -> Scalar:
        continuous = self.uniform.actions.continuous
        sample = self.uniform(step.best, step.mask).sample(step.noise[..., 1:])
        between = step.best + step.noise[..., :1] * (sample - step.best)
        other = jnp.where(continuous, between, sample)
        distance = jnp.where(continuous, (other - step.best) ** 2, other != step.best).sum(-1)
        return ((outputs(step.best) - outputs(other) - _CURVATURE * distance) ** 2).mean(0)


class QHeadLoss(ValueLoss):
    """The loss of a Q-network that is also the policy, and must rank recorded options first."""

    unit: Scalar
    head: QHead

    def value(self, outputs: Array, action: Array) -> Array:
        shared, tables = self.head.values_from_outputs(outputs)
        return self.unit * (shared + self.head.branches.total(tables, action))[None]

    def shift_output(self, output: Any, amount: float, action: Array) -> Any:
        ones = jnp.ones(1 + self.head.branches.width, jnp.float32)
        return _add_bias(output, amount / self.value(ones, action)[0])

    def auxiliary_loss(self, outputs: Array, step: _Targets) -> Scalar:
        return RankingLoss(self.head)(outputs, (step.action, step.mask))["loss"]


@jax.jit
def _values(predictor: Predictor, loss: ValueLoss, block: Examples) -> Array:
    return loss.value(predictor.output(predictor.features(block)), block.targets).mean(0)


@jax.jit
def _returns_to_go(steps: Any, bootstrap: Array, discount: Scalar) -> Array:
    """Return discounted returns, using `bootstrap` as the value after a truncated episode."""
    flags = steps.terminated, steps.truncated, steps.valid
    return generalized_advantages(steps.reward, 0 * bootstrap, bootstrap, *flags, discount, 1.0)


@dataclasses.dataclass
class CriticFitter:
    """Fits critics to returns-to-go. Truncated episodes bootstrap from the previous fit."""

    data: ImitationData
    actor: Actor
    discount: float
    gradient_steps: int
    rng: np.random.Generator
    unit: float = 1.0
    """The reward that corresponds to a Q-value of 1."""
    explained_variance: float | None = None
    """The explained variance of the latest fit, on the held-out steps."""

    def fit_critic(self, critic: Critic | QCritic) -> Critic | QCritic:
        normalizer = self.actor.normalizer
        if isinstance(critic, Critic):
            predictor = Predictor(normalizer, critic.backbone, critic.output)
            predictor, scale = self._fit(predictor, StateValueLoss)
            return dataclasses.replace(critic, **predictor.parameters, scale=scale)
        output = _QCriticOutput(eqx.tree_at(lambda x: x.backbone, critic, None))
        uniform, unit = UniformHead(critic.actions), np.float32(self.unit)
        predictor = Predictor(normalizer, critic.backbone, output)
        predictor, _ = self._fit(predictor, lambda scale: QCriticLoss(scale, unit, uniform))
        fitted, is_none = predictor.output.critic, lambda node: node is None
        return eqx.tree_at(lambda x: x.backbone, fitted, predictor.backbone, is_leaf=is_none)

    def fit_q_network(self) -> Actor:
        """Fit an actor that is its own critic, as in DQN."""
        actor, head, unit = self.actor, cast(QHead, self.actor.head), np.float32(self.unit)
        predictor = Predictor(actor.normalizer, actor.backbone, head.output)
        predictor, _ = self._fit(predictor, lambda scale: QHeadLoss(scale, unit, head))
        return actor.with_predictor(predictor.backbone, predictor.output)

    def _fit(self, predictor: Predictor, loss_for: Any) -> tuple[Predictor, RunningMeanStd]:
        data, steps = self.data, self.data.episodes.steps
        greedy = data.greedy_actions(self.actor)
        decay = 1 - self.discount * (1 - steps.terminated.mean())
        bootstrap = steps.truncated * np.float32(steps.reward.mean() / max(decay, 1e-3))
        passes = _PASSES if steps.truncated.any() else 1
        config = data.fit_config(-(-self.gradient_steps // passes))
        noise_shape = len(bootstrap), 1 + UniformHead(self.actor.actions).noise_size
        rewards_only = steps.replace(observation={}, next_observation={})
        actions = data.interleave(steps.action, greedy[1])

        def predict(predictor: Predictor, loss: ValueLoss) -> tuple[HostArray, HostArray]:
            return data.map_observations(functools.partial(_values, predictor, loss), actions)

        for _ in range(passes):
            returns = np.asarray(_returns_to_go(rewards_only, bootstrap, self.discount))
            # Returns that hardly vary must not make small errors seem large.
            variance = max(returns.var(dtype=float), np.square(steps.reward, dtype=float).mean())
            moments = returns.size, returns.mean(dtype=float), variance or 1.0
            loss = loss_for(RunningMeanStd(*map(jnp.float32, moments)))
            noise = self.rng.random(noise_shape, np.float32) + np.float32(2.0**-26)
            examples = data.split(_Targets(returns, steps.action, steps.mask, greedy[0], noise))
            gap = returns.mean() - predict(predictor, loss)[0].mean()
            output = loss.shift_output(predictor.output, gap, steps.action[0])
            predictor = predictor.with_parameters({"output": output})
            predictor, _ = fit_predictor(predictor, loss, *examples, config, self.rng)
            values, finals = predict(predictor, loss)
            bootstrap[steps.truncated] = finals[steps.truncated[steps.done]]
        if (held_out := data.held_out).any() and returns[held_out].var() > 0:
            unexplained = np.square(values - returns)[held_out].mean() / returns[held_out].var()
            self.explained_variance = float(1 - unexplained)
        return predictor, loss.scale
