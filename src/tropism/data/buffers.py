"""Stored experience within an algorithm's state."""

from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

T = TypeVar("T")


class Buffer(eqx.Module):
    """A part of the state that holds experience, and is empty when all its arrays are zero.

    It may be large, so it is updated in place, is not rolled back with an update that fails, and
    is saved only on request.
    """

    def regroup(self, envs: int) -> Self:
        """Adapt the buffer to another number of environments, which all start new episodes."""
        raise NotImplementedError

    def resize_like(self, like: Self) -> Self:
        """Return a buffer shaped as `like`, keeping what experience it can. Episodes restart."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)


def _is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer)


def split_buffers(state: T) -> tuple[T, T]:
    """Partition a state into its buffers and the rest, with None for the missing leaves."""
    return eqx.partition(state, _is_buffer, is_leaf=_is_buffer)


def join_buffers(buffers: T, rest: T) -> T:
    return eqx.combine(buffers, rest, is_leaf=_is_buffer)
