"""The conjugate gradient method, which needs only matrix-vector products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tropism.core.types import Scalar

Vector = Float[Array, " n"]


def conjugate_gradient(
    multiply: Callable[[Vector], Vector], b: Vector, *, damping: Scalar, iterations: int
) -> Vector:
    """Solve `(A + damping I) x = b` approximately, for a positive semi-definite `A`."""

    def unfinished(loop: tuple[Array, ...]) -> Array:
        i, _, residual, _ = loop
        return (i < iterations) & (residual @ residual > 1e-12 * (b @ b))  # 1e-6 of the norm of b.

    def iterate(loop: Any) -> Any:
        i, x, residual, direction = loop
        product = multiply(direction) + damping * direction
        squared_norm = residual @ residual
        alpha = squared_norm / (direction @ product)
        new = residual - alpha * product
        return i + 1, x + alpha * direction, new, new + (new @ new) / squared_norm * direction

    return jax.lax.while_loop(unfinished, iterate, (jnp.array(0), jnp.zeros_like(b), b, b))[1]
