"""Stored experience within an algorithm's state."""

from typing import Any, TypeVar

import equinox as eqx

T = TypeVar("T")


class Buffer(eqx.Module):
    """A part of the state that holds experience, and is empty when all its arrays are zero.

    It may be large, so it is updated in place, is not rolled back with an update that fails, and
    is saved only on request.
    """


def _is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer)


def split_buffers(state: T) -> tuple[T, T]:
    """The buffers and the rest, each with None in the other's places."""
    return eqx.partition(state, _is_buffer, is_leaf=_is_buffer)


def join_buffers(buffers: T, rest: T) -> T:
    return eqx.combine(buffers, rest, is_leaf=_is_buffer)
