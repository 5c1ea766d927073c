"""The parts of an off-policy gradient step that run only on every few steps."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tropism.algorithms.common.off_policy import Networks, OffPolicy
from tropism.algorithms.common.replay_batch import ReplayBatch
from tropism.core.devices import max_over_runs
from tropism.core.pytrees import zeros_like_result
from tropism.core.types import Metrics


def polyak_update(
    settings: OffPolicy, target: Networks, online: Networks, batch: ReplayBatch
) -> Networks:
    """Return the target network after Polyak averaging, which runs every `target_every` steps."""
    rate = jnp.where(batch.number % settings.target_every == 0, settings.target_rate, 0.0)

    def average(old: Any, new: Any) -> Any:
        return old + rate * (new - old) if eqx.is_inexact_array(old) else new

    return jax.tree.map(average, target, online)


def delayed_step(
    step: Callable[[], tuple[Networks, Metrics]],
    networks: Networks,
    number: Array,
    delay: int,
    after: int | None = None,
) -> tuple[Networks, Metrics]:
    """Run `step` on every `delay`th gradient step beyond `after`, or else keep the networks.

    Metrics are averaged over all gradient steps, so those of this one are multiplied by `delay`.
    """
    if delay == 1 and after is None:
        return step()
    step, number = jax.jit(step), max_over_runs(number)
    due = number % delay == 0
    if after is not None:
        due &= number > after
    networks, metrics = jax.lax.cond(due, step, lambda: (networks, zeros_like_result(step)[1]))
    return networks, {name: delay * x for name, x in metrics.items()}
