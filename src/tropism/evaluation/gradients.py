"""`gradients`: the loss terms on a batch of episodes, and each layer's gradient."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from numpy.typing import NDArray

from tropism.agent.agent import Agent, core_of
from tropism.agent.learner import Learner
from tropism.data.buffers import join_buffers, split_buffers
from tropism.data.episodes import read_episodes
from tropism.metrics.accumulator import MetricsAccumulator
from tropism.storage import naming
from tropism.storage.datasets import open_episodes
from tropism.utils.errors import TropismError
from tropism.utils.html import html_table


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Gradients:
    """The result of `gradients`. Printing it gives a table."""

    terms: dict[str, float]
    """The algorithm's metrics for the batch: its losses, the entropy and so on."""
    layers: dict[str, NDArray[Any]]
    """The gradients before clipping, by names such as `actor/backbone/torso/layers/0/weight`."""

    def _rows(self) -> dict[str, str]:
        norms = {f"norm of {name}": np.linalg.norm(x) for name, x in self.layers.items()}
        return {name: f"{x:.4g}" for name, x in {**self.terms, **norms}.items()}

    def __repr__(self) -> str:
        width = max(map(len, rows := self._rows()))
        return "\n".join(f"{name:{width}}  {text}" for name, text in rows.items())

    def _repr_html_(self) -> str:
        return html_table((), self._rows().items())


class _GradientSum(NamedTuple):
    gradient_sum: Any
    gradient_count: Array


def _gradient_recorder(learning_rate: Any) -> optax.GradientTransformation:
    """Return an optimiser that sums the gradients and leaves the parameters unchanged."""

    def init(parameters: Any) -> _GradientSum:
        return _GradientSum(jax.tree.map(jnp.zeros_like, parameters), jnp.zeros((), jnp.float32))

    def update(grads: Any, state: _GradientSum, parameters: Any = None) -> tuple[Any, _GradientSum]:
        total = jax.tree.map(jnp.add, state.gradient_sum, grads)
        return jax.tree.map(jnp.zeros_like, grads), _GradientSum(total, state.gradient_count + 1)

    return optax.GradientTransformation(init, update)


def gradients(agent: Agent, episodes: Any) -> Gradients:
    """Return the metrics and gradients of an update on these episodes, without changing the agent.

    `episodes` is as for `imitate`. An algorithm with a replay averages over samples from them.
    """
    core_of(agent).require_alone("gradients")
    learner = core_of(agent).learner
    actor = learner.actor
    source = open_episodes(episodes)
    batch = read_episodes(learner.problem, source, scaled=actor.scaled, masked=learner.masked)
    trajectory = batch.to_trajectory(len(batch.lengths))
    trajectory = trajectory.replace(carry=actor.carries(trajectory))
    probe = _probe_learner(learner, *trajectory.valid.shape)
    probe.learn(trajectory, accumulator := MetricsAccumulator())
    if not accumulator.updates:
        raise TropismError("The losses or gradients for these episodes are not finite.")

    layers, arrays = {}, naming.name_arrays(split_buffers(probe.state)[1])
    for name, total in arrays.items():
        owner, is_gradient, path = name.partition("/gradient_sum/")
        if is_gradient:
            network = owner.rpartition("/")[2].removesuffix("optimizer").rstrip("_") or "actor"
            layers[f"{network}/{path}"] = total / arrays[f"{owner}/gradient_count"]
    skipped = ("learning_rate", "gradient_steps")
    metrics = sorted(accumulator.metrics.items())
    return Gradients({name: x for name, x in metrics if name not in skipped}, layers)


def _probe_learner(learner: Learner, length: int, num_envs: int) -> Learner:
    """Return a learner with the same weights, whose update only records one batch's gradients."""
    settings = learner.algorithm.for_gradients(length, num_envs)
    settings = settings.replace(optimizer=_gradient_recorder, max_grad_norm=None)
    problem = dataclasses.replace(learner.problem, envs=num_envs)
    probe = dataclasses.replace(learner, requested=settings, problem=problem)
    buffers, fresh = split_buffers(probe.initial_state())
    arrays = naming.name_arrays(fresh)
    for name, trained in naming.name_arrays(split_buffers(learner.state)[1]).items():
        if name in arrays and arrays[name].shape == trained.shape:
            arrays[name] = trained
    probe.state = join_buffers(buffers, naming.fill(fresh, arrays))
    return probe
