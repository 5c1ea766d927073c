"""Fits each kind of critic to the returns that followed recorded steps."""

import abc
import dataclasses
import functools
import operator
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.q_critic import QCritic
from tropism.core.moments import RunningMeanStd
from tropism.core.types import HostArray, Scalar
from tropism.data.episodes import EpisodeBatch
from tropism.data.returns import generalized_advantages
from tropism.imitation.cloning import Ranking
from tropism.nn.heads import UniformHead
from tropism.nn.normalization import Normalizer
from tropism.nn.q_head import QHead
from tropism.nn.tree import Tree
from tropism.policy.actor import Actor
from tropism.supervised.predictor import Examples, Loss, Predictor, Terms
from tropism.supervised.trainer import FitConfig, epochs_for, fit_predictor, in_blocks

_BATCH, _FEWEST_SEQUENCES, _RATE, _MOST_EPOCHS = 256, 4, 3e-3, 1000
_PASSES = 3
_CURVATURE = 6.0
"""An action is taken to be worth this many scaled rewards less, per squared distance from the
policy's."""


@dataclasses.dataclass(frozen=True)
class ImitationData:
    """A recording as examples: whole episodes for a network with a memory, else single steps."""

    recording: EpisodeBatch
    recurrent: bool
    held: HostArray
    """For each step, whether it is held out."""

    def _examples(self, inputs: Any, targets: Any, lengths: HostArray) -> Examples:
        lengths = lengths if self.recurrent else np.ones(lengths.sum(), int)
        valid = np.arange(lengths.max()) < lengths[:, None]
        index = (lengths.cumsum() - lengths)[:, None] + valid * np.arange(lengths.max())
        inputs, targets = jax.tree.map(lambda x: x[index], (inputs, targets))
        return Examples(inputs, targets, valid)

    def split(self, targets: Any) -> tuple[Examples, Examples | None]:
        """Those to train on, and those held out, for targets with a row for each step."""
        steps = self.recording.steps
        examples = self._examples(steps.observation, targets, self.recording.lengths)
        held = self.held[steps.first] if self.recurrent else self.held
        return examples.take(~held), examples.take(held) if held.any() else None

    def descent(self, gradient_steps: int) -> FitConfig:
        steps, kept = self.recording.steps, ~self.held
        count = int((kept & steps.first if self.recurrent else kept).sum())
        size = min(max(round(_BATCH * count / kept.sum()), _FEWEST_SEQUENCES), count)
        return FitConfig(min(epochs_for(gradient_steps, count, size), _MOST_EPOCHS), size, _RATE)

    @property
    def _ends(self) -> HostArray:
        return self.recording.lengths.cumsum()

    def at_every_observation(self, function: Any, targets: Any = None) -> tuple[Any, Any]:
        """`function` of examples, at each step and at each episode's final observation.

        `targets` has a row for each of these, in the order in which they were seen.
        """
        steps, ends = self.recording.steps, self._ends
        inputs = {
            name: np.insert(x, ends, steps.next_observation[name][ends - 1], 0)
            for name, x in steps.observation.items()
        }
        examples = self._examples(inputs, targets, self.recording.lengths + 1)
        found = np.concatenate([x[:count] for x, count in in_blocks(function, examples)])
        found, finals = found[examples.valid], ends + np.arange(len(ends))
        return np.delete(found, finals, 0), found[finals]

    def joined(self, at_steps: HostArray, at_finals: HostArray) -> HostArray:
        """The inverse of the parting that `at_every_observation` does."""
        return np.insert(at_steps, self._ends, at_finals, 0)

    def best_actions(self, actor: Actor) -> tuple[HostArray, HostArray]:
        steps = self.recording.steps
        masks = self.joined(steps.mask, steps.next_mask[self._ends - 1])
        return self.at_every_observation(functools.partial(_best, actor), masks)


@jax.jit
def _best(actor: Actor, block: Examples) -> Array:
    features = Predictor(actor.normalizer, actor.backbone, None).features(block)
    return actor.head(features, block.targets).mode()


class _Step(NamedTuple):
    returned: Any
    action: Any
    mask: Any
    best: Any
    """The policy's action."""
    noise: Any


def _biased(layer: Any, amount: Scalar) -> Any:
    """With the amount added to every output."""
    name = "leaf_bias" if isinstance(layer, Tree) else "bias"
    return eqx.tree_at(operator.attrgetter(name), layer, replace_fn=lambda x: x + amount)


class _Valuing(Loss):
    """Half the squared error in standard deviations of the returns, and any term of its own."""

    scale: RunningMeanStd

    @abc.abstractmethod
    def value(self, outputs: Any, action: Array) -> Array:
        """In the user's unit, with a first axis over the estimates."""

    def more(self, outputs: Any, step: _Step) -> Scalar:
        return 0.0

    def raised(self, output: Any, amount: float, action: Array) -> Any:
        """The last layer with every value higher by the amount, which descent is slow to do."""
        return output

    def __call__(self, outputs: Any, targets: _Step) -> Terms:
        error = (self.value(outputs, targets.action) - targets.returned) / self.scale.std
        miss = (error**2).mean(0) / 2
        return {"loss": miss + self.more(outputs, targets), "miss": miss}


class _OfStates(_Valuing):
    def value(self, outputs: Array, action: Array) -> Array:
        return (self.scale.mean + self.scale.std * outputs[..., 0])[None]


class _Awaiting(eqx.Module):
    """In the place of a last layer, a critic that still needs the action."""

    critic: QCritic

    def __call__(self, features: Array) -> Any:
        return functools.partial(self.critic, features)


class _OfActions(_Valuing):
    """Recorded steps say nothing of other actions, and a policy would climb whatever slope the
    network happened to have. So those count as worse, until experience shows otherwise."""

    unit: Scalar
    uniform: UniformHead

    def value(self, outputs: Any, action: Array) -> Array:
        return self.unit * outputs(action)

    def raised(self, output: Any, amount: float, action: Array) -> Any:
        def layers(output: _Awaiting) -> list[Any]:
            return [head.output for head in output.critic.heads]

        return eqx.tree_at(layers, output, replace_fn=lambda x: _biased(x, amount / self.unit))

    def more(self, outputs: Any, step: _Step) -> Scalar:
        numbers = self.uniform.actions.continuous
        drawn = self.uniform(step.best, step.mask).sample(step.noise[..., 1:])
        other = jnp.where(numbers, step.best + step.noise[..., :1] * (drawn - step.best), drawn)
        distance = jnp.where(numbers, (other - step.best) ** 2, other != step.best).sum(-1)
        return ((outputs(step.best) - outputs(other) - _CURVATURE * distance) ** 2).mean(0)


class _OfOptions(_Valuing):
    """The policy is the critic too, so it must go on ranking the recorded options first."""

    unit: Scalar
    head: QHead

    def value(self, outputs: Array, action: Array) -> Array:
        shared, tables = self.head.values_given(outputs)
        return self.unit * (shared + self.head.options.total(tables, action))[None]

    def raised(self, output: Any, amount: float, action: Array) -> Any:
        ones = jnp.ones(1 + self.head.options.width, jnp.float32)
        return _biased(output, amount / self.value(ones, action)[0])

    def more(self, outputs: Array, step: _Step) -> Scalar:
        return Ranking(self.head)(outputs, (step.action, step.mask))["loss"]


@jax.jit
def _values(predictor: Predictor, loss: _Valuing, block: Examples) -> Array:
    return loss.value(predictor.output(predictor.features(block)), block.targets).mean(0)


@jax.jit
def _returns_to_go(steps: Any, later: Array, discount: Scalar) -> Array:
    """`later` stands for the rest of an episode that was cut."""
    flags = steps.terminated, steps.truncated, steps.valid
    return generalized_advantages(steps.reward, 0 * later, later, *flags, discount, 1.0)


@dataclasses.dataclass
class CriticFitter:
    """Regression on returns-to-go. One pass's values complete the next's truncated returns."""

    data: ImitationData
    actor: Actor
    discount: float
    gradient_steps: int
    random: np.random.Generator
    unit: float = 1.0
    """The reward that action values count as 1."""
    explained_variance: float | None = None
    """Of the latest fit, on the steps held out."""

    def critic(self, critic: Critic | QCritic) -> Critic | QCritic:
        normalizer: Normalizer = self.actor.normalizer
        if isinstance(critic, Critic):
            predictor = Predictor(normalizer, critic.backbone, critic.output)
            predictor, scale = self._fit(predictor, _OfStates)
            return dataclasses.replace(critic, **predictor.parameters, scale=scale)
        rest = _Awaiting(eqx.tree_at(lambda x: x.backbone, critic, None))
        uniform, unit = UniformHead(critic.actions), np.float32(self.unit)
        predictor, _ = self._fit(
            Predictor(normalizer, critic.backbone, rest), lambda x: _OfActions(x, unit, uniform)
        )
        fitted = predictor.backbone, predictor.output.critic.torsos, predictor.output.critic.heads
        return eqx.tree_at(lambda x: (x.backbone, x.torsos, x.heads), critic, fitted)

    def q_network(self) -> Actor:
        """For an actor that is its own critic."""
        actor, head, unit = self.actor, cast(QHead, self.actor.head), np.float32(self.unit)
        predictor, _ = self._fit(
            Predictor(actor.normalizer, actor.backbone, head.output),
            lambda scale: _OfOptions(scale, unit, head),
        )
        return actor.with_predictor(predictor.backbone, predictor.output)

    def _fit(self, predictor: Predictor, loss_for: Any) -> tuple[Predictor, RunningMeanStd]:
        data, steps = self.data, self.data.recording.steps
        best = data.best_actions(self.actor)
        fading = 1 - self.discount * (1 - steps.terminated.mean())
        later = steps.truncated * np.float32(steps.reward.mean() / max(fading, 1e-3))
        passes = _PASSES if steps.truncated.any() else 1
        descent = data.descent(-(-self.gradient_steps // passes))
        noise_shape = len(later), 1 + UniformHead(self.actor.actions).noise_size
        bare = steps.replace(observation={}, next_observation={})
        actions = data.joined(steps.action, best[1])

        def valued(predictor: Predictor, loss: _Valuing) -> tuple[HostArray, HostArray]:
            valuing = functools.partial(_values, predictor, loss)
            return data.at_every_observation(valuing, actions)

        for _ in range(passes):
            returns = np.asarray(_returns_to_go(bare, later, self.discount))
            # Returns that hardly vary must not make small errors seem large.
            variance = max(returns.var(dtype=float), np.square(steps.reward, dtype=float).mean())
            numbers = returns.size, returns.mean(dtype=float), variance or 1.0
            loss = loss_for(RunningMeanStd(*map(jnp.float32, numbers)))
            noise = self.random.random(noise_shape, np.float32) + np.float32(2.0**-26)
            examples = data.split(_Step(returns, steps.action, steps.mask, best[0], noise))
            gap = returns.mean() - valued(predictor, loss)[0].mean()
            output = loss.raised(predictor.output, gap, steps.action[0])
            predictor = predictor.with_parameters({"output": output})
            predictor, _ = fit_predictor(predictor, loss, *examples, descent, self.random)
            values, finals = valued(predictor, loss)
            later[steps.truncated] = finals[steps.truncated[steps.done]]
        if (held := data.held).any() and returns[held].var() > 0:
            missed = np.square(values - returns)[held].mean() / returns[held].var()
            self.explained_variance = float(1 - missed)
        return predictor, loss.scale
