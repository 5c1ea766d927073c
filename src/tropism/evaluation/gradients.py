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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Gradients:
    """What `gradients` found. Printing it gives a table."""

    terms: dict[str, float]
    """The algorithm's metrics for the batch: its losses, the entropy and so on."""
    layers: dict[str, NDArray[Any]]
    """Before clipping, by names such as `actor/backbone/torso/layers/0/weight`."""

    def __repr__(self) -> str:
        norms = {f"norm of {name}": np.linalg.norm(x) for name, x in self.layers.items()}
        lines = {**self.terms, **norms}
        width = max(map(len, lines))
        return "\n".join(f"{name:{width}}  {value:.4g}" for name, value in lines.items())


class _Noted(NamedTuple):
    noted_sum: Any
    noted_count: Array


def _noting(learning_rate: Any) -> optax.GradientTransformation:
    """An optimiser that adds its gradients up, and changes nothing."""

    def init(parameters: Any) -> _Noted:
        return _Noted(jax.tree.map(jnp.zeros_like, parameters), jnp.zeros((), jnp.float32))

    def update(slope: Any, noted: _Noted, parameters: Any = None) -> tuple[Any, _Noted]:
        total = jax.tree.map(jnp.add, noted.noted_sum, slope)
        return jax.tree.map(jnp.zeros_like, slope), _Noted(total, noted.noted_count + 1)

    return optax.GradientTransformation(init, update)


def gradients(agent: Agent, episodes: Any) -> Gradients:
    """What an update on these episodes would measure, and its gradients. The agent is unchanged.

    The episodes are as for `imitate`. An algorithm with a replay averages over random draws from
    them.
    """
    learner = core_of(agent).learner
    actor = learner.actor
    given = open_episodes(episodes)
    recording = read_episodes(learner.problem, given, scaled=actor.scaled, masked=learner.masked)
    rows = recording.to_trajectory(len(recording.lengths))
    rows = rows.replace(carry=actor.carries(rows))
    twin = _twin(learner, *rows.valid.shape)
    twin.learn(rows, accumulator := MetricsAccumulator())
    if not accumulator.updates:
        raise TropismError("The losses or gradients for these episodes are not finite.")

    layers, noted = {}, naming.name_arrays(split_buffers(twin.state)[1])
    for name, total in noted.items():
        owner, found, path = name.partition("/noted_sum/")
        if found:
            network = owner.rpartition("/")[2].removesuffix("optimizer").rstrip("_") or "actor"
            layers[f"{network}/{path}"] = total / noted[f"{owner}/noted_count"]
    skipped = ("learning_rate", "gradient_steps")
    return Gradients(
        {k: x for k, x in sorted(accumulator.metrics.items()) if k not in skipped}, layers
    )


def _twin(learner: Learner, length: int, columns: int) -> Learner:
    """A learner with the same networks, whose update takes one batch and holds them still."""
    settings = learner.algorithm.for_gradients(length, columns)
    settings = settings.replace(optimizer=_noting, max_grad_norm=None)
    problem = dataclasses.replace(learner.problem, envs=columns)
    twin = dataclasses.replace(learner, requested=settings, problem=problem)
    buffers, fresh = split_buffers(twin.initial_state())
    arrays = naming.name_arrays(fresh)
    for name, trained in naming.name_arrays(split_buffers(learner.state)[1]).items():
        if name in arrays and arrays[name].shape == trained.shape:
            arrays[name] = trained
    twin.state = join_buffers(buffers, naming.fill(fresh, arrays))
    return twin
