"""Solves a linear system that is known only through its products."""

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
    """Approximately the `x` with `(A + damping I) x = b`, for a positive semi-definite `A`.

    It stops early once the residual is a millionth of `b`.
    """

    def unfinished(loop: tuple[Array, ...]) -> Array:
        i, _, residual, _ = loop
        return (i < iterations) & (residual @ residual > 1e-12 * (b @ b))

    def improve(loop: Any) -> Any:
        i, x, residual, direction = loop
        pushed = multiply(direction) + damping * direction
        size = residual @ residual
        length = size / (direction @ pushed)
        left = residual - length * pushed
        return i + 1, x + length * direction, left, left + (left @ left) / size * direction

    return jax.lax.while_loop(unfinished, improve, (jnp.array(0), jnp.zeros_like(b), b, b))[1]
