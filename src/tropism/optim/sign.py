"""AddSign and PowerSign, from "Neural Optimizer Search" (Bello et al. 2017).

Both keep an average of the gradient, `m <- 0.9 m + 0.1 g`, and take longer steps where the signs
of `g` and `m` agree. `f(t)` decays that effect, with `t` the number of earlier steps:

    constant   1
    linear     1 - t / steps
    cosine     (1 + cos(pi t / steps)) / 2
    restart    the cosine, run `restarts` times within `steps`

After `steps`, a decaying `f` is 0, which leaves plain gradient descent.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from tropism.utils.errors import TropismError, suggest

Decay = Literal["constant", "linear", "cosine", "restart"]


class SignState(NamedTuple):
    steps: Array
    mean: Any


def add_sign(
    learning_rate: optax.ScalarOrSchedule,
    *,
    alpha: float = 1.0,
    decay: Decay = "constant",
    steps: int | None = None,
    restarts: int = 10,
) -> optax.GradientTransformation:
    """Create AddSign, which steps by `learning_rate (alpha + f(t) sign(g) sign(m)) g`."""
    decay_at = _decay_function(decay, steps, restarts)
    return _sign_optimizer(learning_rate, decay_at, lambda agreement: alpha + agreement)


def power_sign(
    learning_rate: optax.ScalarOrSchedule,
    *,
    base: float = math.e,
    decay: Decay = "constant",
    steps: int | None = None,
    restarts: int = 10,
) -> optax.GradientTransformation:
    """Create PowerSign, which steps by `learning_rate base^(f(t) sign(g) sign(m)) g`."""
    decay_at = _decay_function(decay, steps, restarts)
    return _sign_optimizer(learning_rate, decay_at, lambda agreement: base**agreement)


def _decay_function(decay: Decay, steps: int | None, restarts: int) -> Callable[[Array], Any]:
    shapes: dict[str, Callable[[Array], Any]] = {
        "linear": lambda x: 1 - x,
        "cosine": lambda x: (1 + jnp.cos(jnp.pi * x)) / 2,
        "restart": lambda x: (1 + jnp.cos(jnp.pi * (x * restarts % 1))) / 2,
    }
    if decay == "constant":
        return lambda t: 1.0
    if decay not in shapes:
        raise TropismError(f"There is no decay {decay!r}. {suggest(decay, ['constant', *shapes])}")
    if steps is None or steps < 1:
        raise TropismError(f"decay={decay!r} needs steps: the number of gradient steps it lasts.")
    return lambda t: jnp.where(t < steps, shapes[decay](t / steps), 0.0)


def _sign_optimizer(
    rate: optax.ScalarOrSchedule, decay_at: Callable[[Array], Any], gain: Callable[[Array], Array]
) -> optax.GradientTransformation:
    def init(parameters: Any) -> SignState:
        return SignState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.zeros_like, parameters))

    def update(gradients: Any, state: SignState, parameters: Any = None) -> tuple[Any, SignState]:
        f = decay_at(state.steps)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.mean, gradients)
        scaled = jax.tree.map(lambda m, g: gain(f * jnp.sign(g) * jnp.sign(m)) * g, mean, gradients)
        return scaled, SignState(optax.safe_increment(state.steps), mean)

    transformation = optax.GradientTransformation(init, update)
    return optax.chain(transformation, optax.scale_by_learning_rate(rate))
